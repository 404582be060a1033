"""Finds the tables in a directory, and rejects files that are meant as tables but would not be read."""

import difflib
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from listrec_jax._internal.logs import logger
from listrec_jax.data.readers import formats
from listrec_jax.data.readers.columns import (
    IGNORE_COLUMN,
    OPTIONAL_TABLES,
    TABLE_SPECS,
    ColumnSpec,
    normalize_name,
)
from listrec_jax.data.readers.streams import get_format_suffix
from listrec_jax.data.readers.unused_columns import match_restriction
from listrec_jax.data.validation import needs_list_items
from listrec_jax.errors import ListrecError

# One suffix, or a chain such as `.snappy.parquet` or `.csv.gz`.
_SUFFIX_CHAIN = re.compile(
    r"(\.(snappy|gz|gzip|zstd?|lz4|br|brotli|zlib))?(\.[a-z][a-z0-9]*)?$", re.IGNORECASE
)
_MIN_NAME_SIMILARITY = 0.85
_CORE_TABLES = [table for table in TABLE_SPECS if table not in OPTIONAL_TABLES]


def find_tables(
    directory: Path, names: Mapping[str, str], specs: Mapping[str, ColumnSpec]
) -> dict[str, Path]:
    """Returns the file or directory of each table of `specs` that is present."""
    entries = _list_entries(directory)
    paths = {}
    for table, spec in specs.items():
        name = names.get(table, table)
        if table in OPTIONAL_TABLES and name == IGNORE_COLUMN:
            continue
        if table in OPTIONAL_TABLES and table not in names and not spec.attributes:
            path = _find_optional_table(directory, entries, table, spec)
        else:
            path = _find_table(directory, entries, name)
        if path:
            paths[table] = path
        elif table in names:
            raise ListrecError(f"data.names.{table} is {name!r}, but {directory} has no such table")

    # A table that `names` maps was chosen explicitly, so similar files are not mistakes.
    unmapped_tables = [table for table in _CORE_TABLES if table not in names]
    used_keys = {_get_name_key(path) for path in paths.values()}
    for entry in entries:
        if _get_name_key(entry) not in used_keys:
            _check_unused_entry(entry, unmapped_tables, paths, specs)
    if needs_list_items(paths):
        raise ListrecError(f"{directory} has no list_items table ({', '.join(formats.SUFFIXES)})")
    return paths


def may_be_table(key: str, names: Mapping[str, str]) -> bool:
    """Returns whether `find_tables` could look at the file with the relative path `key`."""
    entry, *nested_names = map(Path, key.split("/"))
    table_names = [*TABLE_SPECS, *names.values()]
    return formats.can_hold_data(entry) and (not nested_names or _match_name(entry, table_names) is not None)


def check_no_tables(directory: Path, layout: str) -> None:
    """Raises if a directory that is read in another layout also has a table, which would be ignored."""
    if entries := list_table_entries(directory):
        raise ListrecError(f"{directory} is read as {layout}, so {entries[0].name} would be ignored; move it")


def list_table_entries(directory: Path) -> list[Path]:
    """Returns the entries that have the name of a table."""
    table_keys = set(map(normalize_name, _CORE_TABLES))
    return [entry for entry in _list_entries(directory) if _get_name_key(entry) in table_keys]


def _list_entries(directory: Path) -> list[Path]:
    return sorted(filter(formats.can_hold_data, directory.iterdir()))


def _get_name_key(path: Path) -> str:
    """Returns the normalized name without format and compression suffixes."""
    suffix_start = path.name.lower().rfind(get_format_suffix(path))
    name = path.name[:suffix_start] + get_format_suffix(path)
    return normalize_name(_SUFFIX_CHAIN.sub("", name, count=1))


def _is_unrelated_directory(path: Path) -> bool:
    """Returns whether `path` is a directory of files that cannot hold data, such as images of the items."""
    return path.is_dir() and any(path.glob("[!._]*")) and not formats.list_data_files(path)


def _find_table(directory: Path, entries: list[Path], name: str) -> Path | None:
    if (directory / name).is_file() and get_format_suffix(Path(name)) in formats.SUFFIXES:
        return directory / name
    keys = {normalize_name(name), _get_name_key(Path(name))}
    matches = [path for path in entries if _get_name_key(path) in keys and not _is_unrelated_directory(path)]
    readable = [path for path in matches if path.is_dir() or get_format_suffix(path) in formats.SUFFIXES]
    if len(readable) > 1:
        raise ListrecError(f"{directory} has both {readable[0].name} and {readable[1].name}; keep one")
    if matches and not readable:
        formats.check_format(matches[0])
    return readable[0] if readable else None


def _find_optional_table(directory: Path, entries: list[Path], table: str, spec: ColumnSpec) -> Path | None:
    """Returns None, with a warning, if what has the name `table` lacks its columns or cannot be read."""
    try:
        if (path := _find_table(directory, entries, table)) is not None:
            formats.check_header(path, spec)
    except ListrecError as error:
        logger.warning("not read as the table %s: %s", table, error)
        return None
    return path


def _check_unused_entry(
    entry: Path, tables: Collection[str], paths: Mapping[str, Path], specs: Mapping[str, ColumnSpec]
) -> None:
    """Raises if `entry` seems to be one of `tables`, by its name alone or by its name and header."""
    table = _match_name(entry, tables)
    is_readable = entry.is_dir() or get_format_suffix(entry) in formats.SUFFIXES
    if table is not None and (_is_unrelated_directory(entry) or (table in paths and not is_readable)):
        return  # The second case is a backup such as `lists.csv.bak`.
    if table is None and is_readable and entry.is_file():
        table = _match_header(entry, paths, specs)
    if table in tables:
        raise ListrecError(
            f"{entry} resembles the table {table}, but would not be read. If it is that table, name it "
            f"{table} or set data.names.{table}; otherwise move it, or start its name with an underscore"
        )


def _match_name(entry: Path, tables: Collection[str]) -> str | None:
    """Returns the table of which the name is a misspelling, a copy or a numbered part."""
    stem = entry.name.partition(".")[0]
    letters = re.sub(r"\d|copy(of)?", "", normalize_name(stem))
    table_by_key = {normalize_name(table): table for table in tables}
    matches = difflib.get_close_matches(letters, table_by_key, n=1, cutoff=_MIN_NAME_SIMILARITY)
    return table_by_key[matches[0]] if matches else None


def _match_header(file: Path, paths: Mapping[str, Path], specs: Mapping[str, ColumnSpec]) -> str | None:
    """Returns the table whose columns `file` has, if its name or a restriction shows that it is meant as one.

    The columns alone do not show it, because a file of request ids or of list edits has the same ones.
    """
    try:
        header = formats.read_header(file, specs["list_items"])
    except ListrecError:
        return None
    if "rank" in map(normalize_name, header) and "score" in map(normalize_name, header):
        return None  # the output of `recommend`
    for table in _CORE_TABLES:
        spec = specs[table]
        columns = spec.find_columns(header)
        if not columns.keys() >= set(spec.required):
            continue
        if table == "lists" and any(map(match_restriction, header)):
            return table
        key, table_key = _get_name_key(file), normalize_name(table)
        if table in paths:
            has_similar_name = key.startswith(table_key)
        else:
            has_words = all(word.removesuffix("s") in key for word in table.split("_"))
            has_similar_name = has_words or sorted(key) == sorted(table_key)
        return table if has_similar_name and len(columns) > 1 else None
    return None
