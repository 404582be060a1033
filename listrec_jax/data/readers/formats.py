"""Reads one table from a file in any supported format, or from a directory of such files."""

import dataclasses
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from listrec_jax._internal.logs import logger
from listrec_jax._internal.paths import SYSTEM_ENTRY_NAMES
from listrec_jax._internal.resources import check_memory
from listrec_jax.data.readers import columnar, delimited, json_lines
from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.readers.streams import convert_read_errors, get_format_suffix, is_compressed
from listrec_jax.data.table import Table, concatenate_tables
from listrec_jax.errors import ListrecError

_JSON_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES, *columnar.FORMAT_CLASS_NAMES)
_NON_DATA_SUFFIX = re.compile(
    r"\.(md|rst|html?|pdf|docx?|py|ipynb|r|sh|sql|ya?ml|toml|log|png|jpe?g|gif|svg|webp)"
)
# How Spark, Hive, DuckDB, Dask and BigQuery name the parts of one table.
_PART_NAME = re.compile(r"(part|data|chunk|shard|list_?items)[-_. ]?\d|\d{6}_\d|0{8}", re.IGNORECASE)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_table(path: Path, spec: ColumnSpec) -> Table:
    """Reads the columns that `spec` selects. A file with an unknown suffix is read as CSV."""
    with convert_read_errors(path):
        table = _read_directory(path, spec) if path.is_dir() else _read_file(path, spec)
    log_unused_columns(table, spec)
    return table


def read_header(path: Path, spec: ColumnSpec) -> Sequence[str]:
    """Returns the column names of a file without reading its rows."""
    suffix = get_format_suffix(path)
    with convert_read_errors(path):
        if suffix in columnar.FORMAT_CLASS_NAMES:
            return columnar.read_header(path)
        return json_lines.read_header(path) if suffix in _JSON_SUFFIXES else delimited.read_header(path, spec)


def check_header(path: Path, spec: ColumnSpec) -> None:
    """Raises unless the file, or the first file of the directory, has the required columns."""
    for file in list_data_files(path)[:1] if path.is_dir() else [path]:
        spec.select_columns(read_header(file, spec), str(file))


def log_unused_columns(table: Table, spec: ColumnSpec) -> None:
    if unused_names := spec.list_unused_names(table.header):
        logger.warning("%s: ignoring the columns %s", table.source, ", ".join(unused_names))


def can_hold_data(path: Path) -> bool:
    """Returns False for hidden files, writers' markers such as `_SUCCESS`, documents, code and images."""
    is_hidden = path.name.startswith((".", "_", "~$")) and "=" not in path.name
    is_hidden |= path.name in SYSTEM_ENTRY_NAMES
    return not is_hidden and not _NON_DATA_SUFFIX.fullmatch(get_format_suffix(path))


def list_data_files(directory: Path) -> list[Path]:
    """Returns the files under `directory` that can hold data, with `part-2` before `part-10`."""
    paths = sorted(filter(can_hold_data, directory.iterdir()), key=_make_sort_key)
    return [file for path in paths for file in (list_data_files(path) if path.is_dir() else [path])]


def get_modification_time(path: Path) -> int:
    """Returns the nanoseconds since 1970 at which the file, or a directory's oldest, was written."""
    return min(file.stat().st_mtime_ns for file in (list_data_files(path) if path.is_dir() else [path]))


def check_format(path: Path) -> None:
    if get_format_suffix(path) not in SUFFIXES:
        raise ListrecError(f"{path} is in a format that is not read; save it as one of {', '.join(SUFFIXES)}")


def _make_sort_key(path: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name), path.name


def _read_file(path: Path, spec: ColumnSpec) -> Table:
    suffix = get_format_suffix(path)
    with convert_read_errors(path):
        check_memory(3 * path.stat().st_size, f"reading {path}")
        if suffix in columnar.FORMAT_CLASS_NAMES:
            return columnar.read_table(path, spec)
        return (json_lines if suffix in _JSON_SUFFIXES else delimited).read_table(path, spec)


def _read_directory(directory: Path, spec: ColumnSpec) -> Table:
    if (directory / "_delta_log").exists() or (directory / ".hoodie").exists():
        raise ListrecError(
            f"{directory} is a versioned table, whose files can include deleted rows; export it as Parquet"
        )
    paths = [path for path in list_data_files(directory) if path.stat().st_size]
    if not paths:
        raise ListrecError(f"{directory} holds no table files")
    check_memory(3 * sum(path.stat().st_size for path in paths), f"reading {directory}")
    if _has_file_per_list(directory, paths, spec):
        return _read_list_files(directory, paths, spec)
    return concatenate_tables(str(directory), [_read_partition(directory, path, spec) for path in paths])


def _has_file_per_list(directory: Path, paths: Sequence[Path], spec: ColumnSpec) -> bool:
    """Returns whether `paths` hold lists' items, and neither a column nor a partition names the list."""
    if tuple(spec.required) != ("list_id", "item_id"):
        return False
    if any("=" in str(path.parent.relative_to(directory)) or _PART_NAME.match(path.name) for path in paths):
        return False
    return not any(spec.find_columns(read_header(path, spec)).keys() >= {*spec.required} for path in paths)


def _read_list_files(directory: Path, paths: Sequence[Path], spec: ColumnSpec) -> Table:
    """Reads each file as one list, whose id is the file's name without suffixes."""
    optional_columns = [column for column in spec.optional if column != "list_id"]
    item_spec = dataclasses.replace(
        spec, required=["item_id"], optional=optional_columns, skips_metadata=True
    )
    tables: dict[str, Table] = {}
    for path in paths:
        check_format(path)
        list_id = Path(path.stem).stem if is_compressed(path) else path.stem
        if list_id in tables:
            raise ListrecError(f"{tables[list_id].source} and {path} would both be the list {list_id!r}")
        table = _read_file(path, item_spec)
        columns = table.columns.append_column("list_id", pa.repeat(list_id, len(table)))
        tables[list_id] = dataclasses.replace(table, columns=columns)
    logger.warning("%s has no list_id column, so each of its %d files is one list", directory, len(tables))
    return concatenate_tables(str(directory), list(tables.values()))


def _read_partition(directory: Path, path: Path, spec: ColumnSpec) -> Table:
    """Reads one file, and adds a text column for each `key=value` directory above it."""
    check_format(path)
    segments = [name.split("=", 1) for name in path.parent.relative_to(directory).parts if "=" in name]
    keys = [urllib.parse.unquote(key) for key, _ in segments]
    key_indices = spec.find_columns(keys)
    table = _read_file(path, spec.with_optional(key_indices))
    columns = table.columns
    for column, (index, *_) in key_indices.items():
        if column not in columns.column_names:
            value = urllib.parse.unquote(segments[index][1])
            columns = columns.append_column(
                column, pa.repeat("" if value == _NULL_PARTITION else value, len(table))
            )
    return Table(table.source, columns, [*table.header, *keys], table.locate_row)
