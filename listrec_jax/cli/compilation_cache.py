"""Enables, bounds and repairs JAX's persistent compilation cache. JAX is not imported here."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_CACHE_BYTES = 64 * 2**20  # JAX scans every entry on each write, so a larger cache slows compilation.
_DIRECTORY_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_READ_ERROR = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


def enable_cache() -> None:
    """Sets JAX's environment variables, unless they are set. Call it before JAX is imported."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if _DIRECTORY_VARIABLE in os.environ:  # A directory of the user's may hold other programs' entries.
        return
    with contextlib.suppress(RuntimeError):  # Without a home directory, there is no cache.
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ[_DIRECTORY_VARIABLE] = str(cache_home / "listrec" / "jax")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_CACHE_BYTES))


@contextlib.contextmanager
def repair_on_read_error() -> Iterator[None]:
    """Deletes a function's entries when JAX warns that one is unreadable, so that JAX writes it again.

    JAX itself never overwrites an entry, so a truncated one would cost a compilation on every run.
    """
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        match = _READ_ERROR.match(str(message))
        if not (match and _delete_entries(match[1])):
            show_warning(message, *args, **kwargs)

    warnings.showwarning = handle_warning
    try:
        yield
    finally:
        warnings.showwarning = show_warning


def _delete_entries(module_name: str) -> bool:
    """Deletes the cache files of one compiled function, and returns whether that succeeded."""
    try:
        for path in Path(os.environ[_DIRECTORY_VARIABLE]).iterdir():
            if path.name.startswith(f"{module_name}-"):
                path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
