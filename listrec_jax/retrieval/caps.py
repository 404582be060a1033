"""Ranks under limits on the number of results from one category."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.categories import NO_CATEGORY, Categories
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking

EXTRA_DEPTH = 30  # Lists ranked beyond `k`, so that most queries need one pass.
BLOCK_CELL_COUNT = 2**23  # Bounds queries × lists in a block of later passes, whose masks can be dense.

type Ranker = Callable[[np.ndarray, Mask, int], Ranking]
"""(rows of the queries, the mask of those rows, k) → their ranking."""


class Cap(NamedTuple):
    categories: Categories  # Lists without a category are not limited.
    limit: int


def rank_with_caps(
    rank: Ranker, mask: Mask, caps: Sequence[Cap], k: int, *, scores_each_list: bool = True
) -> Ranking:
    """Returns the ranking in which each position has the best list that keeps every cap.

    A query that is short of `k` results is ranked again without the categories that it has filled.

    Args:
        rank: Ranks without caps.
        mask: The eligible lists of every query.
        caps: The limits.
        k: The number of results for each query.
        scores_each_list: False if a score depends on the lists before it, which skipping one invalidates.
    """
    query_count, list_count = mask.excluded.shape
    if not caps:
        return rank(np.arange(query_count), mask, k)
    ranking = Ranking.make_empty(query_count, k)
    depth = min(k + EXTRA_DEPTH, list_count) if scores_each_list else k

    def run_pass(rows: np.ndarray, rows_mask: Mask) -> np.ndarray:
        """Stores the results of `rows`, and returns whether each needs another pass."""
        pool = rank(rows, rows_mask, depth)
        is_kept = _apply_caps(pool.lists, caps)
        has_unranked_lists = pool.lists[:, -1] != PADDING_INDEX
        if not scores_each_list:
            is_kept = np.logical_and.accumulate(is_kept, axis=1)
            has_unranked_lists = (is_kept != (pool.lists != PADDING_INDEX)).any(axis=1)
        ranking.set_rows(rows, _take_first(pool, is_kept, k))
        return has_unranked_lists & (is_kept.sum(axis=1) < k)

    pending_rows = np.flatnonzero(run_pass(np.arange(query_count), mask))
    for block in csr.split_by_cost(np.full(len(pending_rows), list_count), BLOCK_CELL_COUNT):
        rows = pending_rows[block]
        rows_mask = mask.take_rows(rows)
        while len(rows):
            excluded = rows_mask.excluded + _find_blocked_lists(ranking.lists[rows], caps)
            rows_mask = rows_mask._replace(excluded=excluded)
            pending = np.flatnonzero(run_pass(rows, rows_mask))
            rows, rows_mask = rows[pending], rows_mask.take_rows(pending)
    return ranking


def _apply_caps(lists: np.ndarray, caps: Sequence[Cap]) -> np.ndarray:
    """Returns [queries, depth] whether each of `lists` is kept, deciding from left to right."""
    is_kept = lists != PADDING_INDEX
    counter_indices = []
    remaining = np.zeros(0, int)  # One counter for each cap, query and category.
    for categories, limit in caps:
        codes = categories.codes[lists].astype(np.int64)
        keys = np.where(codes == NO_CATEGORY, -1, codes * len(lists) + np.arange(len(lists))[:, None])
        distinct_keys, indices = np.unique(keys, return_inverse=True)
        counter_indices.append(len(remaining) + indices.reshape(lists.shape))
        remaining = np.append(remaining, np.where(distinct_keys < 0, lists.size, limit))
    for position, counters in enumerate(np.transpose(counter_indices)):
        is_kept[:, position] &= (remaining[counters] > 0).all(axis=1)
        remaining[counters[is_kept[:, position]]] -= 1
    return is_kept


def _take_first(pool: Ranking, is_kept: np.ndarray, k: int) -> Ranking:
    columns = np.argsort(~is_kept, axis=1, kind="stable")[:, :k]
    lists = np.where(is_kept, pool.lists, PADDING_INDEX)
    return Ranking(np.take_along_axis(lists, columns, 1), np.take_along_axis(pool.scores, columns, 1))


def _find_blocked_lists(selected_lists: np.ndarray, caps: Sequence[Cap]) -> csr_array:
    """Returns [queries, lists] ones at the unselected lists of the categories that are at their limit."""
    is_selected = selected_lists != PADDING_INDEX
    list_count = len(caps[0].categories.codes)
    selected = csr.build_csr(is_selected.sum(axis=1), selected_lists[is_selected], list_count)
    blocked = csr.make_empty(*selected.shape)
    for categories, limit in caps:
        counts = selected @ categories.members.T
        blocked += csr.filter_entries(counts, counts.data >= limit) @ categories.members
    return csr.to_binary((blocked - blocked.multiply(selected)).sorted_indices())
