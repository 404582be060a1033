"""Protects a directory's other files from a command's output."""

from pathlib import Path

from listrec_jax._internal.paths import SYSTEM_ENTRY_NAMES
from listrec_jax.errors import ListrecError


def list_visible_entries(directory: Path) -> list[Path]:
    """Returns the entries of `directory`, if it exists, that are neither hidden nor the file system's own."""
    return sorted(path for path in directory.glob("[!.]*") if path.name not in SYSTEM_ENTRY_NAMES)


def check_output_directory(directory: Path, *, is_resumable: bool = False) -> None:
    """Raises `ListrecError` unless `directory` is new or empty, or holds the same kind of experiment."""
    if directory.exists() and not directory.is_dir():
        raise ListrecError(f"{directory} is a file; choose a new or empty directory")
    if not is_resumable and (entries := list_visible_entries(directory)):
        raise ListrecError(
            f"{directory} is not empty: it holds other files, such as {entries[0].name}; "
            "choose a new or empty directory"
        )
