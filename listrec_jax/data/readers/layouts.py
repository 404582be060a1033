"""The entry points for reading: `read` recognizes the layout of a path, and `from_frames` takes frames."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from listrec_jax.data.build import build_dataset
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.readers import discovery, formats, research, stack_exchange
from listrec_jax.data.readers.columns import TABLE_SPECS, make_table_specs, parse_attribute_names
from listrec_jax.data.readers.frames import read_frame
from listrec_jax.data.readers.streams import convert_read_errors
from listrec_jax.data.readers.unused_columns import check_mapped_columns, check_restrictions
from listrec_jax.data.table import Table
from listrec_jax.errors import ListrecError, make_unknown_name_error


def read(
    path: str | os.PathLike[str],
    names: Mapping[str, str] | None = None,
    *,
    min_rating: float | None = None,
    list_attributes: Sequence[str] = (),
    item_attributes: Sequence[str] = (),
) -> Dataset:
    """Reads a directory of tables, a bundle benchmark or AttList directory, or a Stack Exchange dump.

    Args:
        path: The directory, or the dump's `Posts.xml` or `.7z` file.
        names: Maps table and column names to those in the input, as in
            `{"user_lists": "follows", "list_id": "shelf"}`. A key such as `"lists:list_id"` maps a column
            of one table, and the value `"-"` ignores an optional column.
        min_rating: The lowest `rating` of a positive pair. By default, any rating above 0 is positive.
        list_attributes: Further columns of `lists` to keep, for `where` and `max_per`.
        item_attributes: Likewise of `items`, for the tasks that recommend items.
    """
    attribute_names = parse_attribute_names(list_attributes), parse_attribute_names(item_attributes, "item")
    path = Path(path).expanduser()
    with convert_read_errors(path):
        if not path.exists():
            raise ListrecError(f"there is no file or directory at {path}")
        is_research_layout = research.is_research_layout(path)
        if is_research_layout or stack_exchange.is_dump(path):
            layout = "a research layout" if is_research_layout else "a Stack Exchange dump"
            if names:
                raise ListrecError(f"{path} is read as {layout}, to which data.names does not apply: {names}")
            if path.is_dir():
                discovery.check_no_tables(path, layout)
            tables = (research if is_research_layout else stack_exchange).read_tables(path)
        elif path.is_dir():
            tables = _read_user_tables(path, names or {}, *attribute_names)
        else:
            raise ListrecError(f"{path} is one file; give the directory of list_items and the user tables")
    dataset = build_dataset(tables, min_rating, *attribute_names)
    return dataclasses.replace(dataset, is_research_layout=is_research_layout)


def from_frames(
    *,
    names: Mapping[str, str] | None = None,
    min_rating: float | None = None,
    list_attributes: Sequence[str] = (),
    item_attributes: Sequence[str] = (),
    **frames: object,
) -> Dataset:
    """Builds a data set from pandas or Polars frames, Arrow tables, or dicts of columns.

    Args:
        names: Maps column names, as in `read`.
        min_rating: The lowest `rating` of a positive pair. By default, any rating above 0 is positive.
        list_attributes: Further columns of `lists` to keep, for `where` and `max_per`.
        item_attributes: Likewise of `items`, for the tasks that recommend items.
        **frames: The tables `list_items`, `user_items`, `user_lists`, `items` and `lists`.

    >>> from_frames(list_items={"list_id": ["space"], "item_id": ["dune"]},
    ...             user_items={"user_id": ["ann"], "item_id": ["dune"]})
    1 users, 1 lists, 1 items, 1 list_items, 1 user_items, 0 user_lists
    """
    attribute_names = parse_attribute_names(list_attributes), parse_attribute_names(item_attributes, "item")
    specs = make_table_specs(names or {}, *attribute_names)
    tables = {}
    for name, frame in frames.items():
        if name not in TABLE_SPECS:
            raise make_unknown_name_error("table", name, TABLE_SPECS)
        if frame is not None:
            tables[name] = read_frame(frame, specs[name], name)
            formats.log_unused_columns(tables[name], specs[name])
    check_mapped_columns(tables, names or {})
    check_restrictions(tables, make_table_specs(names or {}))
    return build_dataset(tables, min_rating, *attribute_names)


def _read_user_tables(
    directory: Path, names: Mapping[str, str], *attribute_names: Sequence[str]
) -> dict[str, Table]:
    specs = make_table_specs(names, *attribute_names)
    paths = discovery.find_tables(directory, names, specs)
    tables = {name: formats.read_table(path, specs[name]) for name, path in paths.items()}
    check_mapped_columns(tables, names)
    check_restrictions(tables, make_table_specs(names))  # Keeping `is_private` as an attribute hides no list.
    return tables
