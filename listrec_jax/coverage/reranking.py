"""Reranks any model's top lists, trading its scores against items that are not yet covered."""

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr, parallel
from listrec_jax.coverage.credit import FirstCredit
from listrec_jax.coverage.pruning import select_from_sparse_weights
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking

STAGE_SIZE, STAGE_POOL_SIZE = 10, 50
FIXED_POINT_SCALE = 2**30
MAX_EXPANDED_LENGTH = 2048  # A longer followed list is expanded once for each block, not for each follower.
BLOCK_ENTRY_COUNT = 2**19
USER_ENTRY_COUNT = 4096  # The size of one user's dense arrays, in entries.


def get_pool_size(k: int) -> int:
    """Returns the number of top lists from which `rerank_in_stages` selects `k`."""
    return STAGE_POOL_SIZE * -(-k // STAGE_SIZE)


def _scale_scores(pool: Ranking) -> np.ndarray:
    """Returns each user's scores scaled to the range from 0 to 1."""
    is_result = pool.lists != PADDING_INDEX
    scores = np.where(is_result, pool.scores, 0).astype(np.float64)
    highest = scores[:, :1]
    lowest = np.where(is_result, scores, highest).min(axis=1, keepdims=True)
    return (scores - lowest) / np.maximum(highest - lowest, 1e-30)


def _find_covered_items(
    users: np.ndarray, items: np.ndarray, followed: csr_array, list_items: csr_array
) -> np.ndarray:
    """Returns whether a followed list contains each pair of `users` (ascending) and `items`."""
    item_count = list_items.shape[1]
    is_long = csr.count_per_row(list_items)[followed.indices] > MAX_EXPANDED_LENGTH
    expanded = csr.expand_product_terms(csr.filter_entries(followed, ~is_long), list_items)
    expanded_keys = csr.get_entry_rows(expanded).astype(np.int64) * item_count + expanded.indices
    is_covered = np.isin(users * item_count + items, expanded_keys)

    pair_counts = np.bincount(users, minlength=followed.shape[0])
    pairs_by_user = csr.build_csr(pair_counts, np.arange(len(users)), len(users))
    followers = csr.get_entry_rows(followed)
    for long_list in np.unique(followed.indices[is_long]):
        is_member = np.zeros(item_count, bool)
        is_member[csr.get_row(list_items, long_list)[0]] = True
        pairs = pairs_by_user[followers[followed.indices == long_list]].indices
        is_covered[pairs] |= is_member[items[pairs]]
    return is_covered


def _build_weights(
    pool: Ranking, list_items: csr_array, followed: csr_array, variety: float
) -> tuple[csr_array, np.ndarray]:
    """Returns the fixed-point weights [item rows, pool columns], and the number of rows of each user.

    The model's score of a list is the weight of one more item, which only that list contains.
    """
    user_count, width = pool.lists.shape
    is_result = pool.lists != PADDING_INDEX
    users, columns = np.nonzero(is_result)
    candidates = list_items[pool.lists[is_result]]
    entry_users = csr.repeat_per_entry(candidates, users)
    is_covered = _find_covered_items(entry_users, candidates.indices, followed, list_items)
    uncovered = csr.filter_entries(candidates, ~is_covered)

    # One sort key orders the entries by user, item and column. The scores are the first `width` items.
    item_count = width + list_items.shape[1]
    item_keys = csr.repeat_per_entry(uncovered, (users * item_count + width) * width + columns)
    item_keys += uncovered.indices.astype(np.int64) * width
    score_keys = (users * item_count + columns) * width + columns
    row_keys, entry_columns = np.divmod(np.sort(np.concatenate([item_keys, score_keys])), width)
    entry_users, entry_items = np.divmod(row_keys, item_count)

    item_weights = np.zeros((user_count, width), np.int32)
    item_weights[is_result] = variety * FIXED_POINT_SCALE / csr.count_per_row(candidates).clip(min=1)
    # The added 1 keeps every gain positive, so that ties follow the model's order.
    score_weights = 1 + (1 - variety) * FIXED_POINT_SCALE * np.where(is_result, _scale_scores(pool), 0)
    weights = np.stack([item_weights, score_weights.astype(np.int32)])
    values = weights[(entry_items < width).view(np.int8), entry_users, entry_columns]

    row_starts = np.flatnonzero(np.diff(row_keys, prepend=-1))
    matrix = csr.build_csr(np.diff(row_starts, append=len(values)), entry_columns, width, values)
    return matrix, np.bincount(entry_users[row_starts], minlength=user_count)


def rerank_for_variety(
    pool: Ranking, list_items: csr_array, followed: csr_array, k: int, *, variety: float
) -> Ranking:
    """Greedily selects `k` of each user's lists in `pool`, by the gain

        (1 − variety) · the score, scaled to the range from 0 to 1 over the pool
        + variety · the fraction of the list's items that no followed or selected list contains

    Args:
        pool: The model's top lists.
        list_items: [lists, items] ones.
        followed: [users, lists] ones.
        k: The number of lists to select.
        variety: From 0 to 1.

    Returns:
        Columns of `pool` in their new order, with their gains.
    """
    reranked = Ranking.make_empty(len(pool.lists), k)
    is_result = pool.lists != PADDING_INDEX

    def rerank_block(block: slice) -> None:
        block_pool = Ranking(pool.lists[block], pool.scores[block])
        weights, item_counts = _build_weights(block_pool, list_items, followed[block], variety)
        columns, gains = select_from_sparse_weights(weights, item_counts, is_result[block], k, FirstCredit())
        reranked.lists[block] = columns
        reranked.scores[block] = gains / FIXED_POINT_SCALE

    lengths = csr.count_per_row(list_items)
    costs = (lengths[pool.lists] * is_result).sum(axis=1) + followed @ np.minimum(
        lengths, MAX_EXPANDED_LENGTH
    )
    parallel.map_in_threads(rerank_block, csr.split_by_cost(costs + USER_ENTRY_COUNT, BLOCK_ENTRY_COUNT))
    return reranked


def rerank_in_stages(
    pool: Ranking, list_items: csr_array, followed: csr_array, k: int, *, variety: float
) -> Ranking:
    """Like `rerank_for_variety`, but the result for a smaller `k` is a prefix, so pages fit together.

    Each stage admits `STAGE_POOL_SIZE` more lists of `pool`, and selects `STAGE_SIZE` of those that remain.
    """
    is_remaining, stages = pool.lists != PADDING_INDEX, []
    for start in range(0, k, STAGE_SIZE):
        width = get_pool_size(start + 1)
        columns = np.argsort(~is_remaining[:, :width], axis=1, kind="stable")
        lists, scores, is_result = (
            np.take_along_axis(array, columns, axis=1) for array in (*pool, is_remaining)
        )
        stage_pool = Ranking(np.where(is_result, lists, PADDING_INDEX), scores)
        picks, gains = rerank_for_variety(
            stage_pool, list_items, followed, min(STAGE_SIZE, k - start), variety=variety
        )
        picks = np.where(picks == PADDING_INDEX, PADDING_INDEX, np.take_along_axis(columns, picks, axis=1))
        stages.append(Ranking(picks, gains))
        if start + STAGE_SIZE < k:
            rows, ranks = np.nonzero(picks != PADDING_INDEX)
            is_remaining[rows, picks[rows, ranks]] = False
            followed = followed + csr.from_pairs(rows, pool.lists[rows, picks[rows, ranks]], followed.shape)
    return Ranking(*map(np.hstack, zip(*stages, strict=True)))
