"""Builds the relations of the tables `friends` and `impressions`."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from listrec_jax._internal import csr
from listrec_jax._internal.logs import logger
from listrec_jax.data import relations
from listrec_jax.data.attributes import read_attribute
from listrec_jax.data.dataset import NO_PAIRS, Pairs
from listrec_jax.data.features import Attributes, hash_attributes
from listrec_jax.data.indexing import UNKNOWN_INDEX, IdIndex
from listrec_jax.data.table import MISSING_FLAG, Table
from listrec_jax.errors import ListrecError

FRIEND_IDS = "friend_ids"  # The table `friends` again, since it has two columns of user ids.


def select_friends(tables: Mapping[str, Table], user_columns: Mapping[str, str]) -> dict[str, Table]:
    """Returns `tables` with `FRIEND_IDS` or, if no friend is a user of another table, without `friends`."""
    others = {name: table for name, table in tables.items() if name != "friends"}
    if "friends" not in tables:
        return others
    friend_ids = tables["friends"].get_ids("friend_id", optional=True).dictionary
    for name in others.keys() & user_columns.keys():
        user_ids = tables[name].get_ids(user_columns[name], optional=True).dictionary
        if pc.is_in(friend_ids.filter(pc.not_equal(friend_ids, "")), user_ids).true_count:
            return {**tables, FRIEND_IDS: tables["friends"]}
    logger.warning("ignoring %s: no friend_id is a user of another table", tables["friends"].source)
    return others


def build_friends(table: Table, users: IdIndex, notes: Counter[str]) -> Pairs:
    rows = relations.parse_rows(table, users.indices["friends"], users.indices[FRIEND_IDS])
    is_known, is_other = rows.targets != UNKNOWN_INDEX, rows.targets != rows.users
    notes["friends who are no known user, left out"] = int((~is_known).sum())
    notes["users who are their own friend, left out"] = int((~is_other).sum())
    rows = rows.select_rows(is_known & is_other)
    return (
        relations.build_pairs("friends", rows, min_rating=None, notes=notes)[0]
        if len(rows.users)
        else NO_PAIRS
    )


def find_impression_target(table: Table) -> str:
    """Returns whether the table `impressions` is of lists or of items."""
    kinds = [kind for kind in ("list", "item") if table.has_column(f"{kind}_id")]
    if len(kinds) != 1:
        raise ListrecError(
            f"{table.source} needs item_id or list_id, but has {'both' if kinds else 'neither'}; "
            "data.names.impressions:list_id maps another name, and the name - ignores the column"
        )
    return kinds[0]


def read_context(table: Table, names: Sequence[str], separator: str | None = None) -> Attributes:
    return hash_attributes({name: read_attribute(table, name, separator) for name in names})


def build_impressions(table: Table, users: np.ndarray, targets: np.ndarray, context: Attributes) -> Pairs:
    """Returns the rows with a known target. Their order does not depend on that of `table`."""
    clicks = table.get_flags("clicked")
    table.check_rows("clicked", clicks == MISSING_FLAG, "is empty")
    if clicks.min() == clicks.max():
        raise ListrecError(
            f"{table.source} needs rows both with and without a click, but clicked is always {clicks[0]}"
        )
    rows = relations.parse_rows(table, users, targets)._replace(
        values=clicks.astype(np.float32), split_indices=relations.parse_splits(table), context=context
    )
    context_keys = [
        np.bincount(csr.get_entry_rows(column), column.data * (column.indices + 1.0), len(table))
        for column in context.values()
    ]
    keys = [rows.split_indices, *context_keys, rows.values, rows.times, targets, users]
    order = np.lexsort([key for key in keys if key is not None])
    return rows.select_rows(order[targets[order] != UNKNOWN_INDEX])
