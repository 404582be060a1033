"""Reads the bundle benchmark and AttList layouts, whose splits are published with the data."""

import dataclasses
import difflib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax.data.readers.delimited import read_headerless
from listrec_jax.data.table import Table, concatenate_tables
from listrec_jax.errors import ListrecError

BUNDLE_FOLLOWS = {
    "train": "user_bundle_train.txt",
    "validation": "user_bundle_tune.txt",
    "test": "user_bundle_test.txt",
}
_ATTLIST_FOLLOWS = {"train": "train.txt", "validation": "validation.txt", "test": "test.txt"}
_BUNDLE_ITEMS = "bundle_item.txt"
_ATTLIST_ITEMS = "listItem_*.txt"
_MIN_NAME_SIMILARITY = 0.75


def is_research_layout(directory: Path) -> bool:
    return (directory / _BUNDLE_ITEMS).exists() or any(directory.glob(_ATTLIST_ITEMS))


def read_tables(directory: Path) -> dict[str, Table]:
    paths = [*directory.glob(_BUNDLE_ITEMS), *sorted(directory.glob(_ATTLIST_ITEMS))]
    if len(paths) > 1:
        raise ListrecError(f"{directory} has both {paths[0].name} and {paths[1].name}; keep one")
    return (
        _read_bundle_tables(directory) if paths[0].name == _BUNDLE_ITEMS else _read_attlist_tables(paths[0])
    )


def _read_bundle_tables(directory: Path) -> dict[str, Table]:
    tables = {"list_items": read_headerless(directory / _BUNDLE_ITEMS, ("list_id", "item_id"))}
    if _has_optional_file(directory, "user_item.txt"):
        tables["user_items"] = read_headerless(directory / "user_item.txt", ("user_id", "item_id"))
    tables["user_lists"] = _read_follows(directory, BUNDLE_FOLLOWS)
    return tables


def _read_attlist_tables(path: Path) -> dict[str, Table]:
    """Ignores `userList_*.txt`, which is the union of the three splits and would leak the held-out ones."""
    table = read_headerless(path, ("list_id", "items"))
    cells = table.get_text("items").combine_chunks()
    is_list = np.asarray(pc.match_substring_regex(cells, r"^\[.*\]$"))
    table.check_rows("items", ~is_list, "is not a list such as [1, 2]")
    item_lists = pc.split_pattern(pc.utf8_trim(cells, "[]"), ",")
    list_ids = table.get_text("list_id").take(pc.list_parent_indices(item_lists))
    item_ids = pc.utf8_trim(item_lists.flatten(), " '")
    list_items = pa.table({"list_id": list_ids, "item_id": item_ids}).filter(pc.not_equal(item_ids, ""))
    return {
        "list_items": Table(str(path), list_items),
        "lists": dataclasses.replace(table, columns=table.columns.select(["list_id"])),
        "user_lists": _read_follows(path.parent, _ATTLIST_FOLLOWS),
    }


def _read_follows(directory: Path, file_names: Mapping[str, str]) -> Table:
    tables = []
    for split, file_name in file_names.items():
        if split == "validation" and not _has_optional_file(directory, file_name):
            continue
        if not (directory / file_name).exists():
            raise ListrecError(f"{directory} has no {file_name}")
        table = read_headerless(directory / file_name, ("user_id", "list_id"))
        columns = table.columns.append_column("split", pa.repeat(split, len(table)))
        tables.append(dataclasses.replace(table, columns=columns))
    return concatenate_tables(str(directory / file_names["train"]), tables)


def _has_optional_file(directory: Path, file_name: str) -> bool:
    """Returns whether the file exists. Raises if it is absent and another file has nearly its name."""
    if (directory / file_name).exists():
        return True
    other_names = {path.name for path in directory.iterdir()} - {*BUNDLE_FOLLOWS.values(), _BUNDLE_ITEMS}
    if matches := difflib.get_close_matches(file_name, other_names, n=1, cutoff=_MIN_NAME_SIMILARITY):
        raise ListrecError(
            f"{directory / matches[0]} resembles {file_name}, but would not be read; rename it"
        )
    return False
