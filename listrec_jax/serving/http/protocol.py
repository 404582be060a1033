"""Limits what one connection can hold. uvicorn has no limit on headers, and no timeout for a request."""

import asyncio
import math
import sys
from typing import ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

REQUEST_TIMEOUT_SECONDS = 10  # From connecting, or from a later request's first byte, to its last byte.
MAX_HEADER_BYTES = 2**16
RESERVED_DESCRIPTOR_COUNT = 64  # For the log, a new model, and connections that are being accepted.


def get_connection_limit() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if limit == resource.RLIM_INFINITY else max(limit - RESERVED_DESCRIPTOR_COUNT, limit // 2)


class LimitedProtocol(HttpToolsProtocol):
    """Near the limit on file descriptors, a new connection replaces the one that has waited the longest."""

    _waiting: ClassVar[dict["LimitedProtocol", None]] = {}  # For a request, or for the rest of one.
    _timeout: asyncio.TimerHandle | None = None
    _is_receiving = True
    _header_byte_count = 0  # Received since the last byte of a body.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > get_connection_limit() and self._waiting:
            next(iter(self._waiting))._abort_connection()
        self._waiting[self] = None
        self._start_timeout()

    def connection_lost(self, exc: Exception | None) -> None:
        self._waiting.pop(self, None)
        self._cancel_timeout()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._is_receiving = True
        self._header_byte_count += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._header_byte_count > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are larger than {MAX_HEADER_BYTES} bytes.")
        elif self._is_receiving:
            self._start_timeout()

    def on_message_begin(self) -> None:
        self._is_receiving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEADER_BYTES:
            raise httptools.HttpParserError("the headers are too large")
        self._header_byte_count = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_receiving = False
        self._cancel_timeout()
        if self.cycle.response_complete:  # It was refused early, and its data has canceled the keep-alive.
            self._start_timeout()
        else:
            self._waiting.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._waiting[self] = None
        super().on_response_complete()

    def _start_timeout(self) -> None:
        self._timeout = self._timeout or self.loop.call_later(REQUEST_TIMEOUT_SECONDS, self._abort_connection)

    def _cancel_timeout(self) -> None:
        if self._timeout:
            self._timeout.cancel()
            self._timeout = None

    def _abort_connection(self) -> None:
        self._waiting.pop(self, None)
        self.transport.abort()
