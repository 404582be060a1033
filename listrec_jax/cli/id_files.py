"""Reads the ids of `--NAME` and `--NAME_file` flags."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from listrec_jax.data.readers import formats
from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.readers.streams import get_format_suffix, iter_lines
from listrec_jax.data.tasks import Task
from listrec_jax.errors import ListrecError

type FlagIds = list[str] | dict[str, list[str]]
"""Ids for every user, or by user id."""

_TEXT_SUFFIXES = (".txt", "")
_ID_COLUMNS = {"users": "user_id", "items": "item_id", "lists": "list_id", "friends": "friend_id"}


def collect_ids(name: str, flag_ids: list[str] | None, paths: Sequence[Path], task: Task) -> FlagIds | None:
    """Returns the union of `--name` and of every `--name_file`, or None if neither was given."""
    column = _ID_COLUMNS.get(name, task.target_column)
    sources = [_read_id_file(path, column, task.query_column) for path in paths]
    if flag_ids is not None:
        sources.append(flag_ids)
    if not sources:
        return None
    shared_sources = [source for source in sources if isinstance(source, list)]
    shared_ids = [value for source in shared_sources for value in source]
    if len(shared_sources) == len(sources):
        return shared_ids

    ids_by_user: dict[str, list[str]] = defaultdict(list)
    for source in sources:
        for user_id, ids in source.items() if isinstance(source, dict) else ():
            ids_by_user[user_id] += ids
    if name in ("withdraw", "similar_to"):  # These are never per user.
        return shared_ids + [value for ids in ids_by_user.values() for value in ids]
    if shared_sources:
        raise ListrecError(
            f"--{name} and --{name}_file mix ids for every {task.query} with ids per {task.query} "
            f"(a {task.query_column} column); give only one kind"
        )
    return dict(ids_by_user)


def _read_id_file(path: Path, column: str, query_column: str) -> FlagIds:
    suffix = get_format_suffix(path)
    if suffix in _TEXT_SUFFIXES and not path.is_dir():
        return _read_id_lines(path, column)
    if suffix not in formats.SUFFIXES and not path.is_dir():
        raise ListrecError(
            f"{path}: cannot read ids from a {suffix} file; use .txt, {', '.join(formats.SUFFIXES)}"
        )
    optional_columns = [] if column == query_column else [query_column]
    table = formats.read_table(path, ColumnSpec([column], optional_columns))
    ids = table.get_ids(column).to_pylist()
    if not (optional_columns and table.has_column(query_column)):
        return ids
    ids_by_user = defaultdict(list)
    for user_id, value in zip(table.get_ids(query_column).to_pylist(), ids, strict=True):
        ids_by_user[user_id].append(value)
    return ids_by_user


def _read_id_lines(path: Path, column: str) -> list[str]:
    """Returns the lines that are not blank, without a header that names `column`."""
    lines = [line.strip() for line in iter_lines(path) if line.strip()]
    if any("\0" in line for line in lines):
        raise ListrecError(f"{path} contains NUL bytes; save it as UTF-8 text")
    header = re.findall(r"\w+", lines[0].lower()) if lines else []
    if column in header and len(header) > 1:
        raise ListrecError(
            f"{path}, line 1: {lines[0]!r} is the header of a table; name the file .csv or .tsv"
        )
    return lines[1:] if header == [column] else lines
