"""Reads a table of lists to add to a trained run, or to replace in it."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from listrec_jax.data.attributes import read_attribute
from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.readers.formats import read_table
from listrec_jax.data.readers.unused_columns import match_restriction
from listrec_jax.data.table import MISSING_FLAG, Table
from listrec_jax.errors import ListrecError

_COLUMNS = ColumnSpec(
    ("list_id", "item_id"),
    ("position", "title", "description", "owner_id", "recommendable"),
    keeps_empty_lists=True,
)


@dataclasses.dataclass(frozen=True)
class ListEdits:
    """Each field is keyed by normalized list id. All but `items` omit lists whose cells are all empty."""

    items: dict[str, list[str]]  # in list order; empty for a list that has only text
    titles: dict[str, str]
    descriptions: dict[str, str]
    owners: dict[str, str]
    recommendable: dict[str, bool]
    attributes: dict[str, dict[str, str]]


def read_list_edits(path: Path, attribute_names: Sequence[str] = ()) -> ListEdits:
    """Reads a `list_items` table that may also have the optional columns of `lists`, and attributes.

    These describe the list, so they may be given in any of its rows, and its rows must agree. A row may
    leave `item_id` empty if its list has a title or a description.
    """
    table = read_table(path, _COLUMNS.with_attributes(attribute_names))
    for name in _COLUMNS.list_unused_names(table.header):
        column = match_restriction(name)
        if name not in attribute_names and column is not None and column not in table.columns.column_names:
            raise ListrecError(
                f"{path}: the column {name!r} seems to restrict which lists are recommended, but only the "
                f"column {column} is applied; provide that column, or remove this one"
            )
    list_ids = table.get_ids("list_id").to_pylist()

    def group_cells(column: str, cells: pa.Array | pa.ChunkedArray) -> dict[str, str]:
        return _group_by_list(table, column, list_ids, [cell or None for cell in cells.to_pylist()])

    titles = group_cells("title", table.get_text("title"))
    descriptions = group_cells("description", table.get_text("description"))
    owners = group_cells("owner_id", table.get_ids("owner_id", optional=True))
    flags = [None if flag == MISSING_FLAG else bool(flag) for flag in table.get_flags("recommendable")]
    attributes: dict[str, dict[str, str]] = defaultdict(dict)
    for name in attribute_names:
        for list_id, value in group_cells(name, read_attribute(table, name)).items():
            attributes[list_id][name] = value
    return ListEdits(
        _read_items(table, list_ids, lists_with_text=titles.keys() | descriptions.keys()),
        titles,
        descriptions,
        owners,
        _group_by_list(table, "recommendable", list_ids, flags),
        dict(attributes),
    )


def _read_items(table: Table, list_ids: list[str], lists_with_text: set[str]) -> dict[str, list[str]]:
    item_ids = table.get_ids("item_id", optional=True).to_pylist()
    has_item = np.array([bool(item_id) for item_id in item_ids], bool)
    has_text = np.array([list_id in lists_with_text for list_id in list_ids], bool)
    table.check_rows("item_id", ~has_item & ~has_text, "is an empty id")
    rows = np.flatnonzero(has_item).tolist()
    if table.has_column("position"):
        positions = table.get_numbers("position", optional=True)
        table.check_rows("position", has_item & np.isnan(positions), "is not a number")
        rows.sort(key=lambda row: (positions[row], item_ids[row]))
    items: dict[str, list[str]] = {list_id: [] for list_id in list_ids}
    for row in rows:
        items[list_ids[row]].append(item_ids[row])
    return items


def _group_by_list[T](table: Table, column: str, list_ids: list[str], values: list[T | None]) -> dict[str, T]:
    value_by_list: dict[str, T] = {}
    is_contradiction = [
        value is not None and value_by_list.setdefault(list_id, value) != value
        for list_id, value in zip(list_ids, values, strict=True)
    ]
    table.check_rows(column, np.array(is_contradiction), "contradicts an earlier row with the same list_id")
    return value_by_list
