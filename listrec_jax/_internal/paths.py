"""Converts the paths that users give, and recognizes what a file system puts in a directory."""

import os
import re
from pathlib import Path

from listrec_jax.errors import ListrecError

SYSTEM_ENTRY_NAMES = ("lost+found", "$RECYCLE.BIN", "System Volume Information", "Thumbs.db", "desktop.ini")
# `Path` collapses the two slashes to one. A single letter is a Windows drive.
_URL_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def to_local_path(path: str | os.PathLike[str], argument: str, expected: str = "a local path") -> Path:
    """Returns `path` with `~` expanded. Raises `ListrecError` for a URL, without repeating any password."""
    if url := _URL_SCHEME.match(os.fspath(path)):
        raise ListrecError(f"`{argument}` must be {expected}, got a URL with the scheme {url[1]}")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` raises without a home directory)
