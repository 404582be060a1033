"""Runs the HTTP server. Nothing heavy is imported here, so a new worker answers its supervisor at once."""

import contextlib
import dataclasses
import importlib.util
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from listrec_jax._internal.buckets import Location, to_location
from listrec_jax._internal.logs import logger
from listrec_jax._internal.plugins import load_plugins
from listrec_jax.errors import ListrecError
from listrec_jax.serving.http.access import READ_TOKEN_VARIABLE, TOKEN_VARIABLE, AccessPolicy, format_host

if TYPE_CHECKING:
    import fastapi

SHUTDOWN_TIMEOUT_SECONDS = 8  # The command's process is ended 10 seconds after SIGTERM.
_METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_MAX_PORT = 65535
_UVICORN_OPTIONS: dict[str, Any] = {
    "access_log": False,  # A URL can hold ids.
    "log_config": None,
    "log_level": "warning",
    "proxy_headers": False,
    "server_header": False,
    "lifespan": "on",
    "ws": "none",
    "http": "listrec_jax.serving.http.protocol:LimitedProtocol",
    "timeout_graceful_shutdown": SHUTDOWN_TIMEOUT_SECONDS,
    "timeout_worker_healthcheck": 60,  # Loading a large model can hold the interpreter for seconds.
}


def serve(
    workdir: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
    keep_alive: int = 75,
    plugins: Iterable[str | os.PathLike[str]] = (),
    store: str | None = None,
) -> None:
    """Serves a run or a live directory over HTTP, and returns after SIGINT or SIGTERM.

    It needs the `serve` extra. Edits need the bearer token in the environment variable `LISTREC_TOKEN`.
    The one in `LISTREC_READ_TOKEN` allows only reading.

    Args:
        workdir: A run directory, or a live directory, whose every published model is loaded.
        host: The address to bind. With any but a loopback address, every request needs the token.
        port: The port to bind. With 0 the system selects one, which is logged.
        workers: The number of processes. With more than one, call this in the main thread, under
            `if __name__ == "__main__"`.
        keep_alive: The seconds for which an idle connection stays open. A proxy's timeout must be shorter.
        plugins: Python files that register a model. Each worker executes them.
        store: The `postgresql://` URL of the log, if it is in a database; see `load`.
    """
    _check_arguments(port, workers, keep_alive)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.
    options = _UVICORN_OPTIONS | {"workers": workers, "timeout_keep_alive": keep_alive}
    family, socket_type, protocol, _, address = _resolve_address(host, port)
    policy = AccessPolicy.from_address(
        str(address[0]), os.environ.get(TOKEN_VARIABLE), os.environ.get(READ_TOKEN_VARIABLE)
    )
    worker = _Worker(to_location(workdir, "workdir").absolute(), policy, tuple(map(Path, plugins)), store)
    app = worker.create_app()  # Reports a mistake once, before any process starts.
    with socket.socket(family, socket_type, protocol) as listener:
        _bind_listener(listener, address)
        bound_address, bound_port = listener.getsockname()[:2]
        logger.info("serving %s on http://%s:%d", workdir, format_host(bound_address), bound_port)
        if workers == 1:
            _run_in_process(app, listener, options)
        else:
            del app
            _run_workers(worker, listener, options)


@dataclasses.dataclass(frozen=True)
class _Worker:
    """What a process needs to build the application."""

    workdir: Location
    policy: AccessPolicy
    plugins: tuple[Path, ...]
    store: str | None = dataclasses.field(repr=False)

    def create_app(self, metrics_directory: str | None = None) -> "fastapi.FastAPI":
        from listrec_jax.serving import recommender
        from listrec_jax.serving.http import app

        load_plugins(self.plugins)
        return app.create_app(
            recommender.load(self.workdir, store=self.store), self.policy, metrics_directory
        )

    def start_process(self) -> "fastapi.FastAPI":
        """Sets up a spawned worker. If it exits, the supervisor starts another."""
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
            logger.setLevel(logging.INFO)
        threading.Thread(target=_terminate_with_parent, daemon=True).start()
        try:
            return self.create_app(os.environ[_METRICS_VARIABLE])
        except ListrecError as error:
            sys.exit(f"error: {error}")


def _check_arguments(port: int, workers: int, keep_alive: int) -> None:
    if missing := [
        name
        for name in ("fastapi", "httptools", "uvicorn", "prometheus_client")
        if not importlib.util.find_spec(name)
    ]:
        raise ListrecError(f"serving needs {', '.join(missing)}: install the extra `listrec-jax[serve]`")
    if not (isinstance(port, int) and 0 <= port <= _MAX_PORT):
        raise ListrecError(f"`port` must be an integer from 0 to {_MAX_PORT}, got {port!r}")
    for name, value in (("workers", workers), ("keep_alive", keep_alive)):
        if not (isinstance(value, int) and value >= 1):
            raise ListrecError(f"`{name}` must be an integer of at least 1, got {value!r}")


def _resolve_address(host: str, port: int) -> tuple[int, int, int, str, tuple[Any, ...]]:
    """Returns the one address that is both checked and bound. IPv4 is preferred."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ListrecError(f"`host` must be an address of this machine, got {host!r}: {error}") from error
    return min(addresses, key=lambda entry: entry[0] != socket.AF_INET)


def _bind_listener(listener: socket.socket, address: tuple[Any, ...]) -> None:
    """`socket.create_server` leaves the protocol unset, and asyncio then does not set TCP_NODELAY."""
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        raise ListrecError(f"cannot listen on {address[0]} port {address[1]}: {error.strerror}") from error


def _run_in_process(app: "fastapi.FastAPI", listener: socket.socket, options: dict[str, Any]) -> None:
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, **options))
    # uvicorn raises the signal again after its shutdown. With this handler, that has no further effect.
    with _handle_signals([signal.SIGINT, signal.SIGTERM], server.handle_exit):
        server.run([listener])


def _run_workers(worker: _Worker, listener: socket.socket, options: dict[str, Any]) -> None:
    import uvicorn
    from uvicorn.supervisors import multiprocess

    class Supervisor(multiprocess.Multiprocess):
        def terminate_all(self) -> None:
            listener.close()  # While it is open, the system accepts connections that no worker will answer.
            super().terminate_all()

    config = uvicorn.Config(worker.start_process, factory=True, **options)
    with (
        tempfile.TemporaryDirectory(prefix="listrec-metrics-") as metrics_directory,
        _set_environment_variable(_METRICS_VARIABLE, metrics_directory),
        _handle_signals(multiprocess.SIGNALS, signal.SIG_DFL),  # The supervisor does not remove its handlers.
    ):
        Supervisor(config, [listener]).run()


def _terminate_with_parent() -> None:
    """A worker whose supervisor was killed would keep the port, and prevent a restart."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


@contextlib.contextmanager
def _handle_signals(signal_numbers: Iterable[int], handler: Callable[..., None] | int) -> Iterator[None]:
    """Installs `handler` for the block, if this is the main thread, and then restores the earlier ones."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal_numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


@contextlib.contextmanager
def _set_environment_variable(name: str, value: str) -> Iterator[None]:
    previous_value = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        if previous_value is not None:
            os.environ[name] = previous_value
