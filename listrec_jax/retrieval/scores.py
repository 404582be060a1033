"""What a model hands to top-k selection, and the ranking that comes back."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np
from numpy.typing import DTypeLike

from listrec_jax.errors import ListrecError
from listrec_jax.types import Array

PADDING_INDEX = -1  # Fills the ranks after the last list that the mask allows.


@dataclasses.dataclass(frozen=True)
class DeviceScores:
    """A block of scores that stays on the devices unless it is converted to a NumPy array."""

    padded: jax.Array  # [padded rows, lists], with the rows divided among this host's devices
    row_count: int  # The rows from here on are padding, which gives every block the same shape.

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(jax.device_get(self.padded)[: self.row_count], dtype, copy=copy)


type ScoreBlock = np.ndarray | DeviceScores
"""Scores [rows, lists], with −∞ for masked lists."""

type ScoreCallback = Callable[[np.ndarray, ScoreBlock], None]
"""Receives row indices [rows] and their scores. It is called from several threads."""


def check_finite(scores: Array) -> None:
    """Raises if a host array has NaN or an infinity. Selection would silently leave those lists out."""
    if isinstance(scores, np.ndarray) and scores.size and not -np.inf < scores.min() <= scores.max() < np.inf:
        raise ListrecError("the model gave a score that is NaN or infinite; check its score and its loss")


class Scores(NamedTuple):
    """score(u, l) = queries[u] · table[l] + local(u)[l], kept in factors until a block is needed.

    Attributes:
        queries: [users, d] float32.
        table: [lists, d] float32, or any number of rows if `table_rows` is given.
        local: Maps row indices to an additive term [rows, lists], as a NumPy or device array.
        groups: [users] integers on the host. The users of one group see the same vector for each list.
        table_rows: Maps a group to its row of `table` for every list, as a NumPy array [lists].
    """

    queries: Array
    table: Array
    local: Callable[[np.ndarray], Array] | None = None
    groups: np.ndarray | None = None
    table_rows: Callable[[int], np.ndarray] | None = None

    @classmethod
    def from_blocks(cls, user_count: int, list_count: int, local: Callable[[np.ndarray], Array]) -> Self:
        """Returns the scores of a model without embeddings, which `local` computes in full."""
        return cls(np.zeros((user_count, 1), np.float32), np.zeros((list_count, 1), np.float32), local)

    def compute_block(self, rows: np.ndarray) -> np.ndarray:
        """Returns the scores [rows, lists] of the users at `rows`, on the host."""
        queries, table = jax.device_get((self.queries, self.table))
        if self.groups is None or self.table_rows is None:
            is_zero = self.local is not None and not queries[rows].any()
            block = 0 if is_zero else queries[rows] @ table.T
        else:
            groups = self.groups[rows]
            block = np.empty((len(rows), len(self.table_rows(int(groups[0])))), np.float32)
            for group in np.unique(groups).tolist():
                block[groups == group] = queries[rows[groups == group]] @ table[self.table_rows(group)].T
        return np.asarray(
            block if self.local is None else jax.device_get(self.local(rows)) + block, np.float32
        )


class Ranking(NamedTuple):
    """The top lists of each user, in descending order of score."""

    lists: np.ndarray  # [users, k] int32 list indices, then PADDING_INDEX
    scores: np.ndarray  # [users, k] float32

    @classmethod
    def make_empty(cls, user_count: int, k: int) -> Self:
        """Returns a ranking that holds only padding."""
        return cls(np.full((user_count, k), PADDING_INDEX, np.int32), np.zeros((user_count, k), np.float32))

    def skip_ranks(self, count: int) -> "Ranking":
        return Ranking(self.lists[:, count:], self.scores[:, count:])

    def set_rows(self, rows: np.ndarray, source: "Ranking") -> None:
        """Overwrites `rows` with the rows of `source`."""
        self.lists[rows] = source.lists
        self.scores[rows] = source.scores
