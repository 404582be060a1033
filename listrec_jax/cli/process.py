"""Process-wide setup of a command: logging, signals, exit status, the allocator and the garbage collector."""

import atexit
import contextlib
import ctypes
import gc
import logging
import os
import platform
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from listrec_jax._internal.logs import logger
from listrec_jax.cli import compilation_cache
from listrec_jax.errors import ListrecError

CLEANUP_TIMEOUT_SECONDS = 10
_SIGNAL_STATUS_BASE = 128  # A shell reports a process that signal n ended as 128 + n.
_BROKEN_PIPE_STATUS = _SIGNAL_STATUS_BASE + 13
_RESUME_HINT = "the same command with the same --workdir resumes"
_XLA_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory|bad_alloc")
_GC_ALLOCATION_COUNT = 50_000  # Between collections. Tracing and lazy imports also create little garbage.
_MALLOC_OPTIONS = {  # By their numbers in malloc.h.
    -1: 2**30,  # M_TRIM_THRESHOLD
    -2: 2**29,  # M_TOP_PAD
    -3: 2**25,  # M_MMAP_THRESHOLD
    -8: 2,  # M_ARENA_MAX. Each arena retains its own memory; with one, the compiler's threads contend for it.
}


class _SigtermExit(SystemExit):
    """Unwinds the stack after SIGTERM. asyncio propagates `SystemExit`, and logs other exceptions."""


def run_program(program: Callable[[], object]) -> int:
    """Calls `program` and returns the exit status. A user's mistake prints one message, not a traceback."""
    try:
        with _log_to_stderr(), _raise_on_sigterm(), compilation_cache.repair_on_read_error():
            program()
    except BrokenPipeError:  # The reader has exited, as `head` does.
        return _BROKEN_PIPE_STATUS
    except MemoryError as error:
        print("error: out of memory", *filter(None, [str(error)]), sep=": ", file=sys.stderr)
        return 1
    except RuntimeError as error:  # `JaxRuntimeError`, without importing JAX.
        if not _XLA_OUT_OF_MEMORY.search(first_line := str(error).partition("\n")[0]):
            raise
        print(f"error: out of memory: {first_line}", file=sys.stderr)
        return 1
    except (ListrecError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"interrupted; {_RESUME_HINT}", file=sys.stderr)
        return _SIGNAL_STATUS_BASE + signal.SIGINT
    except _SigtermExit:
        print(f"terminated; {_RESUME_HINT}", file=sys.stderr, flush=True)
        _exit_after_sigterm()
    return 0


@contextlib.contextmanager
def prepare_imports() -> Iterator[None]:
    """Configures the process for JAX. The body imports the heavy libraries."""
    compilation_cache.enable_cache()
    _retain_freed_memory()
    # OpenBLAS's threads spin for 2ⁿ cycles after a call. With its default n, they delay our own threads.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    atexit.register(gc.freeze)  # Collecting the libraries at exit would take half a second.
    gc.disable()  # Imports allocate many objects and free almost none.
    try:
        import tqdm

        # tqdm's default lock is a semaphore, which Python reports as leaked after an exit on SIGTERM.
        tqdm.tqdm.set_lock(threading.RLock())
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_GC_ALLOCATION_COUNT)
        gc.enable()


@contextlib.contextmanager
def _log_to_stderr() -> Iterator[None]:
    handler = logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


@contextlib.contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into `_SigtermExit`, so that `finally` blocks remove partial files."""

    def raise_exit(signal_number: int, frame: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second SIGTERM must not interrupt the cleanup.
        raise _SigtermExit

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    previous_handler = signal.signal(signal.SIGTERM, raise_exit)
    previous_descriptor = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=_enforce_cleanup_timeout, args=[reader], daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        signal.signal(signal.SIGTERM, previous_handler)
        writer.close()


def _enforce_cleanup_timeout(signal_numbers: socket.socket) -> None:
    """Ends the process some time after SIGTERM. Python handlers cannot run while a native call blocks."""
    with signal_numbers:
        while received := signal_numbers.recv(1):
            if received[0] == signal.SIGTERM:
                time.sleep(CLEANUP_TIMEOUT_SECONDS)
                _exit_after_sigterm()


def _exit_after_sigterm() -> NoReturn:
    """Skips the exit handlers, in which a multi-host run would wait for the other hosts."""
    os._exit(_SIGNAL_STATUS_BASE + signal.SIGTERM)


def _retain_freed_memory() -> None:
    """Stops glibc from returning XLA's scratch buffers to the system after every call.

    Faulting them in again can take half of a training step. The library does not do this on import, because
    it affects the whole process.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
