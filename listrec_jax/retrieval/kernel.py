"""Scores, masks and selects the top k for a block of users, inside `jit`.

A block is processed in tiles of users, which reuse one buffer of scores. A tile's scores are laid out as
[positions, users]: XLA's product is faster with the small operand on the right, and a maximum over lists is
then a vector operation. A position is a list's rank in the tie-break order, so the lower position wins a tie.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.sparse import csr_array

from listrec_jax._internal import arrays, csr
from listrec_jax.types import Array

MAX_SEGMENT_SIZE = 32
ENTRIES_PER_ROW = 64  # The smallest capacity of padded entries. Nearly all blocks fit, so share one shape.


class Entries(NamedTuple):
    """The coordinates of a sparse matrix's entries, grouped into tiles of consecutive rows."""

    rows: Array  # [tiles, capacity] row within the tile
    columns: Array  # [tiles, capacity]

    @classmethod
    def from_csr(cls, matrix: csr_array, tile_count: int, tile_size: int) -> "Entries":
        """Returns the entries of each `tile_size` rows. Padding is out of range, so a scatter drops it."""
        tile_starts = np.minimum(np.arange(tile_count + 1) * tile_size, matrix.shape[0])
        entry_counts = np.diff(matrix.indptr[tile_starts])
        capacity = arrays.round_up_to_bucket(entry_counts.max(), ENTRIES_PER_ROW * tile_size, growth=8)
        is_entry = np.arange(capacity) < entry_counts[:, None]
        rows = np.full(is_entry.shape, tile_size, np.int32)
        rows[is_entry] = csr.get_entry_rows(matrix) % tile_size
        columns = np.zeros(is_entry.shape, np.int32)
        columns[is_entry] = matrix.indices
        return cls(rows, columns)


class ListLayout(NamedTuple):
    """The candidate lists in tie-break order, padded to a length that does not depend on the mask."""

    lists: Array  # [positions] the list at each position
    positions: Array  # [lists] the position of each list; `candidate_count` if it is no candidate
    candidate_count: Array  # () the positions from here on are padding

    @classmethod
    def from_order(cls, order: np.ndarray, candidate_mask: np.ndarray) -> "ListLayout":
        """Returns the layout of the lists in `order` for which `candidate_mask` is True."""
        candidates = order[candidate_mask[order]]
        lists = np.zeros((len(order) // MAX_SEGMENT_SIZE + 1) * MAX_SEGMENT_SIZE, np.int32)
        lists[: len(candidates)] = candidates
        positions = np.full(len(order), len(candidates), np.int32)
        positions[candidates] = np.arange(len(candidates), dtype=np.int32)
        return cls(lists, positions, np.array(len(candidates), np.int32))


class ListInputs(NamedTuple):
    """The inputs that all users of a block have in common."""

    table: Array  # [positions, d]
    layout: ListLayout


class UserInputs(NamedTuple):
    """The inputs of each user of a block."""

    queries: Array  # [users, d]
    excluded: Entries  # pairs of a user and a list
    min_scores: Array  # [users] a list with a lower score need not be returned


def _mask_padding(scores: Array, positions: Array, candidate_count: Array) -> Array:
    return jnp.where(positions < candidate_count, scores, np.float32(-np.inf))


def _compute_segment_maxima(scores: Array, segment_size: int) -> Array:
    """Returns [users, segments] for `scores` [positions, users]."""
    segments = scores.reshape(-1, segment_size, scores.shape[1])
    # On a CPU, `max` makes a second pass to propagate NaN.
    return lax.reduce(segments, np.float32(-np.inf), lambda a, b: jnp.where(a > b, a, b), [1]).T


def _mask_low_scores(scores: Array, min_scores: Array) -> Array:
    return jnp.where(scores < min_scores[:, None], np.float32(-np.inf), scores)


def select_top_positions(
    scores: Array, min_scores: Array, candidate_count: Array, k: int
) -> tuple[Array, Array]:
    """Returns the `k` largest of each user's first `candidate_count` scores, and their positions.

    The top k all lie in the k segments with the largest maxima, and a maximum costs far less than a
    selection. One more segment is searched, because the one that spans `candidate_count` may owe its
    maximum to padding.

    Args:
        scores: [positions, users], where positions is a multiple of `MAX_SEGMENT_SIZE`.
        min_scores: [users]. Lower scores may be returned as −∞, so that they need no ordering.
        candidate_count: The number of positions that are not padding.
        k: The number of results. Ties go to the lower position.

    Returns:
        Scores [users, k] in descending order, and positions [users, k].
    """
    position_count, user_count = scores.shape
    if position_count < 64 * k:
        return lax.top_k(_mask_padding(scores.T, jnp.arange(position_count), candidate_count), k)

    # Both selections have about the same width if the segment size is √(position_count / k).
    segment_size = min(arrays.round_up_to_bucket(int((position_count / k) ** 0.5)), MAX_SEGMENT_SIZE)
    maxima = _mask_low_scores(_compute_segment_maxima(scores, segment_size), min_scores)
    maxima = _mask_padding(maxima, jnp.arange(0, position_count, segment_size), candidate_count)
    top_maxima, segments = lax.top_k(maxima, k + 1)
    min_scores = jnp.maximum(min_scores, top_maxima.min(axis=1))  # At least k candidates reach this.

    segment_starts = jnp.sort(segments, axis=1) * segment_size
    positions = (segment_starts[:, :, None] + jnp.arange(segment_size)).reshape(user_count, -1)
    users = jnp.arange(user_count)[:, None]
    finalists = arrays.gather_rows(scores.reshape(-1), positions * user_count + users)
    masked_finalists = _mask_padding(_mask_low_scores(finalists, min_scores), positions, candidate_count)
    top_scores, columns = lax.top_k(masked_finalists, k)
    return top_scores, positions[users, columns]


def rank_tile(lists: ListInputs, users: UserInputs, k: int) -> tuple[Array, Array]:
    """Returns [users, k] scores, −∞ once no list is left, and their lists. `users.excluded` has one tile."""
    layout = lists.layout
    scores = arrays.multiply_matrices(users.queries, lists.table.T).astype(np.float32).T
    excluded_positions = arrays.gather_rows(layout.positions, users.excluded.columns)
    scores = arrays.set_at(scores, (excluded_positions, users.excluded.rows), -np.inf)
    top_scores, top_positions = select_top_positions(scores, users.min_scores, layout.candidate_count, k)
    return top_scores, arrays.gather_rows(layout.lists, top_positions)


def rank_tiles(lists: ListInputs, users: UserInputs, is_active: jax.Array, *, k: int) -> tuple[Array, Array]:
    """Ranks a block tile by tile. `is_active` [tiles] is true for a prefix, and the other results are 0."""
    user_count, tile_count = len(users.queries), len(is_active)
    if tile_count == 1:
        return rank_tile(lists, users, k)

    def rank_next_tile(tile: jax.Array, result: tuple[Array, Array]) -> tuple[Array, Array]:
        def slice_tile(array: jax.Array) -> jax.Array:
            size = len(array) // tile_count
            return lax.dynamic_slice_in_dim(array, tile * size, size)

        def update_tile(array: jax.Array, update: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(array, update, tile * len(update), axis=0)

        return jax.tree.map(update_tile, result, rank_tile(lists, jax.tree.map(slice_tile, users), k))

    empty_result = jnp.zeros((user_count, k), np.float32), jnp.zeros((user_count, k), np.int32)
    return lax.fori_loop(0, is_active.sum(), rank_next_tile, empty_result)
