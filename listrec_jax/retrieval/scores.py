"""What a model hands to top-k selection, and the ranking that comes back."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from listrec_jax._internal import arrays, forking
from listrec_jax.errors import ListrecError
from listrec_jax.types import Array

PADDING_INDEX = -1  # Fills the ranks after the last list that the mask allows.
BLOCK_CELLS = 3_500_000  # Above 32 MiB for two such arrays, glibc maps fresh pages for every block.
MIN_COMPILED_CELLS = 2**20  # A smaller product in float64 takes less time than compiling one in float32.


type ScoreCallback = Callable[[np.ndarray, np.ndarray], None]
"""Receives row indices [rows] and their scores [rows, lists], which are −∞ where masked and which it may
overwrite. It is called from several threads."""


def to_host(array: Array) -> np.ndarray:
    """Returns a NumPy view or copy of `array`, which may be replicated over several hosts."""
    if isinstance(array, jax.Array):
        return jax.device_get(array.addressable_data(0) if array.is_fully_replicated else array)
    return array


def split_into_blocks(rows: np.ndarray, list_count: int) -> list[np.ndarray]:
    """Returns the blocks for `Scores.compute_block`. A model may cache by block, so all callers agree."""
    size = arrays.round_down_to_power_of_two(BLOCK_CELLS // list_count)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def check_finite(scores: np.ndarray) -> None:
    """Raises if `scores` has NaN or an infinity. Selection would silently leave those lists out."""
    if scores.size and not -np.inf < scores.min() <= scores.max() < np.inf:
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
        """Returns the scores [rows, lists] of the users at `rows`, as a new NumPy array."""
        queries, table = to_host(self.queries)[rows], to_host(self.table)
        if self.table_rows is not None:
            groups = np.zeros(len(rows), int) if self.groups is None else self.groups[rows]
            block = np.empty((len(rows), len(self.table_rows(int(groups[0])))), np.float32)
            for group in set(groups.tolist()):
                group_table = table.take(self.table_rows(group), axis=0)
                block[groups == group] = _compute_products(queries[groups == group], group_table)
        elif self.local is None or queries.any():
            block = _compute_products(queries, table)
        else:
            return np.array(to_host(self.local(rows)), np.float32)
        if self.local is None:
            return np.require(block, np.float32, "W")
        return np.add(block, to_host(self.local(rows)), dtype=np.float32)


@jax.jit
def _multiply_on_device(queries: jax.Array, table: jax.Array) -> Array:
    return arrays.multiply_matrices(queries, table.T)


def _compute_products(queries: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Returns `queries @ table.T`, with exactly equal scores for equal rows of `table`.

    BLAS sums the last rows of a float32 product in another order, which would break their ties.
    """
    if table.shape[1] == 1:
        return queries * table.T
    if len(queries) <= 4:
        return np.vecdot(queries[:, None], table)
    if len(queries) * len(table) < MIN_COMPILED_CELLS or not forking.is_usable(forking.JAX):
        return (queries.astype(np.float64) @ table.T.astype(np.float64)).astype(np.float32)
    padded = np.resize(queries, (arrays.round_up_to_bucket(len(queries)), queries.shape[1]))
    with jax.transfer_guard("allow"):
        return np.asarray(_multiply_on_device(padded, table))[: len(queries)]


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
