"""Scores, masks and selects the top k for a block of users, in NumPy or JAX.

A block is processed in tiles of users, which reuse one buffer of scores. A tile's scores are laid out as
[positions, users]: XLA's product is faster with the small operand on the right, and a maximum over lists is
then a vector operation. A position is a list's rank in the tie-break order, so the lower position wins a tie.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from listrec_jax._internal import arrays
from listrec_jax.retrieval.scores import check_finite
from listrec_jax.retrieval.sharding import Entries
from listrec_jax.types import Array

MAX_SEGMENT_SIZE = 32
# Lists transposed at once. XLA's CPU transpose is slow unless they fit in the cache.
CPU_TRANSPOSE_SIZE = 256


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

    table: Array  # [positions, d], or [lists, d]: one user's scores are cheaper to reorder than the table
    layout: ListLayout


class UserInputs(NamedTuple):
    """The inputs of each user of a block."""

    queries: Array  # [users, d]
    local: Array | None  # [users, lists]
    is_eligible: Array | None  # [users, lists] bool, if the mask restricts some users
    excluded: Entries  # pairs of a user and a list
    min_scores: Array  # [users] a list with a lower score need not be returned


class BlockResult(NamedTuple):
    top_scores: Array  # [users, k], −∞ once no list is left
    top_lists: Array  # [users, k]
    all_scores: Array | None  # [users, lists], −∞ where masked


def _mask_padding(scores: Array, positions: Array, candidate_count: Array) -> Array:
    return arrays.get_namespace(scores).where(positions < candidate_count, scores, np.float32(-np.inf))


def _compute_segment_maxima(scores: Array, segment_size: int) -> Array:
    """Returns [users, segments] for `scores` [positions, users]."""
    segments = scores.reshape(-1, segment_size, scores.shape[1])
    if isinstance(segments, np.ndarray):
        return segments.max(axis=1).T
    # On a CPU, `max` makes a second pass to propagate NaN.
    return lax.reduce(segments, np.float32(-np.inf), lambda a, b: jnp.where(a > b, a, b), [1]).T


def _mask_low_scores(scores: Array, min_scores: Array) -> Array:
    return arrays.get_namespace(scores).where(scores < min_scores[:, None], np.float32(-np.inf), scores)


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
    xp = arrays.get_namespace(scores)
    position_count, user_count = scores.shape
    if position_count < 64 * k:
        return arrays.select_top_k(_mask_padding(scores.T, xp.arange(position_count), candidate_count), k)

    # Both selections have about the same width if the segment size is √(position_count / k).
    segment_size = min(arrays.round_up_to_bucket(int((position_count / k) ** 0.5)), MAX_SEGMENT_SIZE)
    maxima = _mask_low_scores(_compute_segment_maxima(scores, segment_size), min_scores)
    maxima = _mask_padding(maxima, xp.arange(0, position_count, segment_size), candidate_count)
    top_maxima, segments = arrays.select_top_k(maxima, k + 1)
    min_scores = xp.maximum(min_scores, top_maxima.min(axis=1))  # At least k candidates reach this.

    segment_starts = xp.sort(segments, axis=1) * segment_size
    positions = (segment_starts[:, :, None] + xp.arange(segment_size)).reshape(user_count, -1)
    users = xp.arange(user_count)[:, None]
    finalists = arrays.gather_rows(scores.reshape(-1), positions * user_count + users)
    masked_finalists = _mask_padding(_mask_low_scores(finalists, min_scores), positions, candidate_count)
    top_scores, columns = arrays.select_top_k(masked_finalists, k)
    return top_scores, positions[users, columns]


def _transpose_to_list_order(scores: Array, layout: ListLayout) -> Array:
    """Returns [users, lists] for `scores` [positions, users], with −∞ for a list that is no candidate."""

    def transpose_lists(positions: Array) -> Array:
        return _mask_padding(arrays.gather_rows(scores, positions).T, positions, layout.candidate_count)

    list_count = len(layout.positions)
    if isinstance(scores, np.ndarray) or not arrays.is_cpu_backend() or list_count <= CPU_TRANSPOSE_SIZE:
        return transpose_lists(layout.positions)

    def transpose_chunk(chunk: jax.Array, transposed: jax.Array) -> jax.Array:
        start = chunk * CPU_TRANSPOSE_SIZE  # Both dynamic slices clamp it alike in the last chunk.
        positions = lax.dynamic_slice_in_dim(layout.positions, start, CPU_TRANSPOSE_SIZE)
        return lax.dynamic_update_slice_in_dim(transposed, transpose_lists(positions), start, axis=1)

    zeros = jnp.zeros((scores.shape[1], list_count), scores.dtype)
    return lax.fori_loop(0, -(-list_count // CPU_TRANSPOSE_SIZE), arrays.fuse_on_cpu(transpose_chunk), zeros)


def rank_tile(lists: ListInputs, users: UserInputs, *, k: int, keep_all_scores: bool) -> BlockResult:
    """Ranks all of `users` at once. `users.excluded` must have one tile."""
    xp = arrays.get_namespace(users.queries)
    layout = lists.layout
    scores = arrays.compute_dot_products(users.queries, lists.table).astype(np.float32, copy=False).T
    if len(lists.table) != len(layout.lists):
        scores = scores.take(layout.lists, axis=0)
    if users.local is not None:
        scores = scores + arrays.gather_rows(users.local.T, layout.lists)
    check_finite(scores)
    if users.is_eligible is not None:
        scores = xp.where(arrays.gather_rows(users.is_eligible.T, layout.lists), scores, np.float32(-np.inf))
    excluded_positions = arrays.gather_rows(layout.positions, users.excluded.columns)
    scores = arrays.set_at(scores, (excluded_positions, users.excluded.rows), -np.inf)

    top_scores, top_positions = select_top_positions(scores, users.min_scores, layout.candidate_count, k)
    all_scores = _transpose_to_list_order(scores, layout) if keep_all_scores else None
    return BlockResult(top_scores, arrays.gather_rows(layout.lists, top_positions), all_scores)


def rank_tiles(
    lists: ListInputs, block: tuple[UserInputs, jax.Array], *, k: int, keep_all_scores: bool
) -> BlockResult:
    """Ranks a block in a loop on the device. Rows of the result are 0 in the tiles that are not active."""
    users, is_active = block  # is_active is [tiles] bool, True for a prefix
    user_count = len(users.queries)
    tile_count = len(is_active)
    tile_size = user_count // tile_count

    def rank_next_tile(tile: jax.Array, result: BlockResult) -> BlockResult:
        def slice_tile(array: jax.Array) -> jax.Array:
            size = len(array) // tile_count
            return lax.dynamic_slice_in_dim(array, tile * size, size)

        def update_tile(array: jax.Array, update: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(array, update, tile * tile_size, axis=0)

        tile_result = rank_tile(lists, jax.tree.map(slice_tile, users), k=k, keep_all_scores=keep_all_scores)
        return jax.tree.map(update_tile, result, tile_result)

    if tile_count == 1:
        return rank_tile(lists, users, k=k, keep_all_scores=keep_all_scores)
    list_count = len(lists.layout.positions)
    empty_result = BlockResult(
        jnp.zeros((user_count, k), np.float32),
        jnp.zeros((user_count, k), np.int32),
        jnp.zeros((user_count, list_count), np.float32) if keep_all_scores else None,
    )
    return lax.fori_loop(0, is_active.sum(), rank_next_tile, empty_result)
