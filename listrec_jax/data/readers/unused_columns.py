"""Rejects input in which a mapped column is absent, or a column that restricts results would be ignored."""

import difflib
import re
from collections.abc import Mapping

from listrec_jax.data.readers.columns import (
    IGNORE_COLUMN,
    OPTIONAL_TABLES,
    TABLE_SPECS,
    ColumnSpec,
    normalize_name,
)
from listrec_jax.data.table import Table
from listrec_jax.errors import ListrecError

# The patterns match names from `normalize_name`.
_PUBLIC_NAME = re.compile(r"(list|item)?(is)?(public|visible|visibility|privacy)")
_PRIVATE_NAME = re.compile(
    r"(list|item)?(is)?(private|hidden|unlisted|deleted|removed|withdrawn|banned|(un|not|non)recommendable)(at)?"
)
_OWNER_NAME = re.compile(r"(list)?(owners?|ownedby)(user)?(ids?)?")
_MIN_NAME_SIMILARITY = 0.85


def check_mapped_columns(tables: Mapping[str, Table], names: Mapping[str, str]) -> None:
    """Raises unless every column that `names` maps is in a table that can have it."""
    for key, mapped_name in names.items():
        if key in TABLE_SPECS or mapped_name == IGNORE_COLUMN:
            continue
        table_name, _, column = key.rpartition(":")
        candidates = [name for name, spec in TABLE_SPECS.items() if column in spec.columns]
        if table_name:
            candidates = [table_name]
        header = [
            name for candidate in candidates if candidate in tables for name in tables[candidate].header
        ]
        if normalize_name(mapped_name) not in map(normalize_name, header):
            raise ListrecError(
                f"data.names.{key} is {mapped_name!r}, but there is no such column in "
                f"{' or '.join(candidates)}; found {header or 'no such table'}"
            )
        if column == "recommendable" and _PRIVATE_NAME.fullmatch(normalize_name(mapped_name)):
            raise ListrecError(
                f"data.names.{key} is {mapped_name!r}, which has the opposite meaning, so only the private "
                "ones would be recommended; add a column recommendable that is false for them"
            )


def check_restrictions(tables: Mapping[str, Table], specs: Mapping[str, ColumnSpec]) -> None:
    """Raises if an unused column seems to hold `recommendable` or `owner_id`.

    It does not if `data.names` maps that column, or if it is in `lists` or `items` beside the column itself.
    """
    for table_name, table in tables.items():
        if table_name in OPTIONAL_TABLES:
            continue
        kind = "item" if table_name == "items" else "list"
        target_spec = specs[f"{kind}s"]
        found_columns = tables[f"{kind}s"].columns.column_names if f"{kind}s" in tables else ()
        declared = {*table.columns.column_names} | {
            column
            for column, name in target_spec.renamed.items()
            if name == IGNORE_COLUMN or column in found_columns
        }
        for name in specs[table_name].list_unused_names(table.header):
            column = match_restriction(name)
            is_ambiguous = table_name.startswith("user_") and normalize_name(name) != "recommendable"
            if column not in target_spec.columns or column in declared or is_ambiguous:
                continue
            key = f"data.names.items:{column}" if kind == "item" else f"data.names.{column}"
            raise ListrecError(
                f"{table.source}: the column {name!r} seems to restrict which {kind}s are recommended, but "
                f"only the column {column} of the {kind}s table is applied. Provide that column, map it with "
                f"{key}=NAME, or ignore it with {key}={IGNORE_COLUMN}"
            )


def match_restriction(name: str) -> str | None:
    """Returns `recommendable` or `owner_id` if the column name is a synonym or misspelling of one.

    >>> [match_restriction(name) for name in ("is_private", "recomendable", "Owner", "owner_count")]
    ['recommendable', 'recommendable', 'owner_id', None]
    """
    key = normalize_name(name)
    if "recommendable" in key or _PUBLIC_NAME.fullmatch(key) or _PRIVATE_NAME.fullmatch(key):
        return "recommendable"
    if _OWNER_NAME.fullmatch(key):
        return "owner_id"
    for column in ("recommendable", "owner_id"):
        if difflib.SequenceMatcher(a=key, b=normalize_name(column)).ratio() >= _MIN_NAME_SIMILARITY:
            return column
    return None
