"""Opens plain and compressed files."""

import contextlib
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa

from listrec_jax.errors import ListrecError

_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".br": "brotli"}
COMPRESSION_SUFFIXES = (*_ARROW_CODECS, ".xz", ".zip")
# `zipfile` raises RuntimeError for an encrypted member or an unsupported compression method.
_READ_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSION_SUFFIXES


def get_format_suffix(path: Path) -> str:
    """Returns the lowercase suffix that precedes any compression suffix.

    >>> get_format_suffix(Path("lists.CSV.zst"))
    '.csv'
    """
    return Path(path.stem if is_compressed(path) else path.name).suffix.lower()


@contextlib.contextmanager
def convert_read_errors(path: os.PathLike[str]) -> Iterator[None]:
    """Raises a `ListrecError` that names `path` if the file cannot be opened or decoded."""
    try:
        yield
    except MemoryError:
        raise
    except _READ_ERRORS as error:
        raise ListrecError(f"{path} cannot be read: {error}") from error


def open_binary(path: Path) -> IO[bytes]:
    """Opens a file for reading, and decompresses it according to its suffix."""
    suffix = path.suffix.lower()
    if suffix in _ARROW_CODECS:
        return pa.input_stream(path, compression=_ARROW_CODECS[suffix])
    if suffix == ".xz":
        return lzma.open(path)
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.", name)]
            if len(members) != 1:
                raise ListrecError(f"{path} must hold one file, but holds {members}; extract it")
            return archive.open(members[0])
    return path.open("rb")


def iter_lines(path: Path) -> Iterator[str]:
    """Yields the lines of a UTF-8 file, with their line endings."""
    with (
        convert_read_errors(path),
        io.TextIOWrapper(open_binary(path), "utf-8-sig", "surrogateescape", newline="") as stream,
    ):
        for line_number, line in enumerate(stream, 1):
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise ListrecError(
                    f"{path}, line {line_number}: the text is not UTF-8; save the file as UTF-8"
                )
            yield line
