"""Infers what the tables `lists` and `items` stated, for runs of formats 1 and 2, which did not store it."""

import numpy as np

from listrec_jax.data.dataset import NO_OWNER, Catalog, TableRows
from listrec_jax.data.table import MISSING_FLAG
from listrec_jax.storage.lineage import hash_ids
from listrec_jax.types import PyTree


def infer_table_rows(catalog: Catalog, lineage: PyTree | None) -> dict[str, TableRows]:
    """Returns the rows by kind. `lineage` is that of a format 2 record; format 1 had none."""
    rows = {}
    for kind in ("list", "item"):
        vocabulary, is_private = catalog.get_restrictions(kind)
        if kind != catalog.task.target:
            is_private = has_row = is_private & (kind == "list")
        elif lineage is None:  # A list that has a value from `lists` had a row there.
            has_title = vocabulary.titles.to_numpy(zero_copy_only=False) != ""
            has_row = has_title | (catalog.owners != NO_OWNER) | is_private
        else:
            hashes = hash_ids(vocabulary.ids.to_pylist())
            is_deleted = np.isin(hashes, lineage["deleted_lists"])
            # With a row here, a list that was deleted is found to be deleted again by the next tables.
            has_row = np.isin(hashes, lineage["described_lists"]) | is_deleted
            is_private = is_private & ~is_deleted
        flags = np.where(is_private, 0, MISSING_FLAG).astype(np.int8)
        rows[kind] = TableRows(vocabulary.ids.filter(has_row), flags[has_row])
    return rows
