"""Finds the items and lists that an explanation must not name."""

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Histories
from listrec_jax.models.explanations import Contribution, make_term
from listrec_jax.serving.snapshot import Snapshot

REDACTED_TERM = "other history"


class Redactor:
    """Keeps private and withdrawn lists, and the items derived only from them, out of one user's reasons."""

    def __init__(self, snapshot: Snapshot, history: Histories) -> None:
        data = snapshot.model.data
        self._recommendable = snapshot.catalog.recommendable
        self._is_private_item = snapshot.context.is_private_item
        self._private_items = np.zeros(0, int)
        followed = history.lists.indices
        is_public = self._recommendable[followed]
        if not is_public.all():
            private_items = csr.take_rows(data.item_positions, followed[~is_public]).indices
            public_items = csr.take_rows(data.item_positions, followed[is_public]).indices
            self._private_items = np.setdiff1d(private_items, np.union1d(public_items, history.items.indices))
        # With derived items, the list side shows which of a result's items the followed lists also hold.
        self._item_sides = ("user", "list") if data.uses_derived_items(history)[0] else ("user",)

    def redact_contributions(self, contributions: list[Contribution]) -> list[Contribution]:
        """Returns `contributions` with the private terms of each summed into one unnamed term."""
        redacted = []
        for contribution in contributions:
            side, kind, values, indices = contribution
            if indices is None or not (is_private := self.find_private(side, kind, indices)).any():
                redacted.append(contribution)
                continue
            redacted.append(make_term(side, REDACTED_TERM, values[is_private].sum()))
            redacted.append(Contribution(side, kind, values[~is_private], indices[~is_private]))
        return redacted

    def find_private(self, side: str, kind: str, indices: np.ndarray) -> np.ndarray:
        """Returns whether each of `indices`, which are items or lists according to `kind`, is private."""
        if kind != "item":
            return ~self._recommendable[indices]
        is_private = np.zeros(len(indices), bool)
        if side in self._item_sides and len(self._private_items):
            is_private = np.isin(indices, self._private_items)
        return is_private | self._is_private_item[indices]
