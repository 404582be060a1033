"""The atomic writer: a file or directory is either complete or absent."""

import contextlib
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

TEMPORARY_SUFFIX = ".partial"
_PRIVATE_FILE_MODE = 0o600


class _Terminated(BaseException):
    """Unwinds the stack after SIGTERM."""


@contextlib.contextmanager
def write_atomically(path: Path, *, is_directory: bool = False) -> Iterator[Path]:
    """Yields a temporary path, whose content is flushed to disk and moved to `path` if the block succeeds.

    A symbolic link is followed, and an existing file keeps its mode and group. An existing directory must be
    empty. It may be a mount point or the working directory, so it is kept and the entries move into it.
    """
    if not is_directory and path.exists() and not path.is_file():
        yield path  # A device or a named pipe cannot be replaced.
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    parent = target if target.is_dir() else target.parent
    temporary = parent / f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}"
    with _unwind_on_sigterm():
        try:
            if is_directory:
                temporary.mkdir()
            elif target.exists():
                temporary.touch(_PRIVATE_FILE_MODE)
            yield temporary
            _flush_to_disk(temporary)
            _move_to_target(temporary, target)
            _flush_directory(parent)
        finally:
            remove_path(temporary)


def remove_incomplete_writes(directory: Path) -> None:
    """Removes the temporary paths that a killed process left in `directory`."""
    for path in directory.glob(f".{'[0-9a-f]' * 16}*{TEMPORARY_SUFFIX}"):
        remove_path(path)


def remove_path(path: Path) -> None:
    """Removes the file or directory tree at `path`, if there is one."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush_to_disk(path: Path) -> None:
    for entry in [path, *path.rglob("*")]:
        if entry.is_dir():
            _flush_directory(entry)
        elif entry.is_file():
            with entry.open("rb+") as stream:
                os.fsync(stream.fileno())


def _flush_directory(directory: Path) -> None:
    """Makes the directory's entries durable. Windows and some file systems do not support it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _move_to_target(temporary: Path, target: Path) -> None:
    if temporary.parent == target:
        for entry in list(temporary.iterdir()):
            entry.rename(target / entry.name)
        return
    if target.is_file():
        if (group := target.stat().st_gid) != temporary.stat().st_gid:
            with contextlib.suppress(PermissionError):
                os.chown(temporary, -1, group)
        shutil.copymode(target, temporary)
    temporary.replace(target)


@contextlib.contextmanager
def _unwind_on_sigterm() -> Iterator[None]:
    """Lets the `finally` clauses in the block run before SIGTERM ends the process.

    It does nothing if the application has its own handler, or outside the main thread.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def raise_terminated(*_: object) -> None:
        raise _Terminated

    signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM) from None  # Process 1 of a container ignores the signal.
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
