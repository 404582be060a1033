"""ASGI middleware that runs before a request's body is read."""

import time
import traceback
from collections.abc import Callable

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from listrec_jax._internal.logs import logger
from listrec_jax.serving.http.access import TOKEN_VARIABLE, Access, AccessPolicy, get_required_access
from listrec_jax.serving.http.metrics import Metrics
from listrec_jax.serving.http.responses import VERSION_HEADER, make_error_response

ACCESS_KEY = "listrec.access"  # In the scope of a request.


class TokenMiddleware:
    """Rejects a request whose bearer token does not allow it, and names the model's version to the others."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy, get_version: Callable[[], int | None]) -> None:
        self._app = app
        self._policy = policy
        self._get_version = get_version

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        policy, authorization = self._policy, dict(scope["headers"]).get(b"authorization", b"")
        access, required_access = (
            policy.get_access(authorization),
            get_required_access(scope["method"], scope["path"]),
        )
        scope[ACCESS_KEY] = access

        async def add_version(message: Message) -> None:
            if message["type"] == "http.response.start" and access:
                MutableHeaders(scope=message).setdefault(VERSION_HEADER, str(self._get_version() or 0))
            await send(message)

        handler = self._app
        if access < required_access:
            if required_access is Access.WRITE and policy.token is None:
                handler = make_error_response(403, f"edits are disabled: the server has no {TOKEN_VARIABLE}")
            elif access and policy.read_token:
                handler = make_error_response(403, "the token allows only reading")
            else:
                handler = make_error_response(
                    401, "the header `Authorization: Bearer TOKEN` is missing or wrong"
                )
                handler.headers["WWW-Authenticate"] = "Bearer"
        await handler(scope, receive, add_version)


class MonitoringMiddleware:
    """Records each request in the metrics, and logs an unexpected error without the request's data."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time, status = time.perf_counter(), None

        async def record_and_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                # The endpoint's name, since a label that holds the path would be unbounded and hold ids.
                endpoint = getattr(scope.get("endpoint"), "__name__", "none")
                self._metrics.record_request(endpoint, status, time.perf_counter() - start_time)
                if status == 413:
                    logger.warning("refused a request whose body is too large")
            await send(message)

        try:
            await self._app(scope, receive, record_and_send)
        except Exception as error:
            # The exception's message is left out, because it can quote a history.
            stack = "".join(traceback.format_tb(error.__traceback__))
            logger.error("a request failed with %s:\n%s", type(error).__name__, stack)
            if status is None:
                await make_error_response(500, "internal error")(scope, receive, record_and_send)
