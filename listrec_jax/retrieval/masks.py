"""The lists that each user may be recommended."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import arrays, csr


class Mask(NamedTuple):
    """A list is eligible if it is a candidate, is not excluded and, for a restricted user, is allowed."""

    candidate_mask: np.ndarray  # [lists] bool, the same for all users
    excluded: csr_array  # [users, lists]
    allowed: csr_array | None = None  # [users, lists]; applies to the restricted users only
    restricted: np.ndarray | None = None  # [users] bool; given together with `allowed`

    def take_rows(self, rows: np.ndarray) -> "Mask":
        """Returns the mask of the users at `rows`."""
        if arrays.selects_all_rows(rows, self.excluded.shape[0]):
            return self
        if self.allowed is None or self.restricted is None:
            return Mask(self.candidate_mask, self.excluded[rows])
        return Mask(self.candidate_mask, self.excluded[rows], self.allowed[rows], self.restricted[rows])

    def reorder_lists(self, order: np.ndarray) -> "Mask":
        """Returns the mask whose column i is the list `order[i]`."""
        allowed = None if self.allowed is None else self.allowed[:, order]
        return Mask(self.candidate_mask[order], self.excluded[:, order], allowed, self.restricted)

    def to_dense(self) -> np.ndarray:
        """Returns [users, lists] bool, True for eligible lists."""
        is_eligible = self.candidate_mask[None].repeat(self.excluded.shape[0], axis=0)
        is_eligible[csr.get_entry_rows(self.excluded), self.excluded.indices] = False
        if self.allowed is not None:
            is_eligible[self.restricted] &= self.allowed[self.restricted].toarray() > 0
        return is_eligible

    def apply_to_scores(self, scores: np.ndarray) -> None:
        """Overwrites the finite `scores` [users, lists] with −∞ where a list is not eligible."""
        if self.allowed is not None:
            scores[~self.to_dense()] = -np.inf
            return
        if not self.candidate_mask.all():
            scores += np.where(self.candidate_mask, np.float32(0), np.float32(-np.inf))
        scores[csr.get_entry_rows(self.excluded), self.excluded.indices] = -np.inf
