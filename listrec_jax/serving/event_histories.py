"""Applies the users' events to the histories of a request."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Catalog
from listrec_jax.storage.log.entries import ModelVersion
from listrec_jax.storage.log.events import EventIndex, Relation


class MatrixChanges(NamedTuple):
    """The events on one matrix [users, targets], by user and then oldest first."""

    rows: np.ndarray
    columns: np.ndarray
    seconds: np.ndarray
    is_added: np.ndarray  # The others are removed.

    def apply_changes(self, matrix: csr_array) -> csr_array:
        """Returns `matrix`, which is sorted, as ones."""
        cells = csr.get_entry_rows(matrix).astype(np.int64) << 32 | matrix.indices
        changed_cells = self.rows << 32 | self.columns
        is_kept = np.ones(matrix.nnz, bool)
        if matrix.nnz:
            entries = cells.searchsorted(changed_cells).clip(max=matrix.nnz - 1)
            is_kept[entries[cells[entries] == changed_cells]] = False
        cells = np.sort(np.concatenate([cells[is_kept], changed_cells[self.is_added]]))
        return csr.build_csr(
            np.bincount(cells >> 32, minlength=matrix.shape[0]), cells & 2**32 - 1, matrix.shape[1]
        )

    def order_additions(self, shape: tuple[int, int]) -> csr_array:
        """Returns the added entries as an ordered matrix."""
        counts = np.bincount(self.rows[self.is_added], minlength=shape[0])
        return csr.build_csr(counts, self.columns[self.is_added], shape[1], self.seconds[self.is_added])


class EncodedEvents(NamedTuple):
    has_events: np.ndarray  # [users]
    items: MatrixChanges | None = None
    lists: MatrixChanges | None = None
    dislikes: MatrixChanges | None = None


class EventView(NamedTuple):
    """The events that one model does not reflect."""

    events: EventIndex
    version: ModelVersion

    def list_new_users(self, catalog: Catalog) -> list[str]:
        """Returns the sorted ids that only events have."""
        unknown_ids = self.events.copy().keys() - catalog.users.index.keys() if self.events else ()
        return sorted(
            user_id for user_id in unknown_ids if self.events.list_current_events(user_id, self.version)
        )

    def encode_events(self, catalog: Catalog, user_ids: Sequence[str]) -> EncodedEvents:
        """Leaves out the lists and items that `catalog` lacks. Their events count once a model knows them."""
        has_events = np.zeros(len(user_ids), bool)
        changes = defaultdict(list)
        for row, user_id in enumerate(user_ids):
            for (kind, target_id), event in self.events.list_current_events(user_id, self.version):
                has_events[row], is_target = True, kind == catalog.task.target
                if (column := (catalog.lists if is_target else catalog.items).find_index(target_id)) is None:
                    continue
                cell = row, column, event.order / 1e9
                changes["lists" if is_target else "items"].append((*cell, event.relation is Relation.PRESENT))
                if is_target and event.relation is not Relation.ABSENT:
                    changes["dislikes"].append((*cell, event.relation is Relation.DISLIKED))
        return EncodedEvents(
            has_events,
            **{
                name: MatrixChanges._make(map(np.array, zip(*rows, strict=True)))
                for name, rows in changes.items()
            },
        )
