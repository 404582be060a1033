"""Ranks under limits on the number of results from one category."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack

from listrec_jax._internal import csr
from listrec_jax.data.categories import Categories
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking

EXTRA_DEPTH = 30  # Lists ranked beyond `k`, so that most queries need one pass.
BLOCK_CELL_COUNT = 2**23  # Bounds queries × lists in a block of later passes, whose masks can be dense.

type Ranker = Callable[[np.ndarray, Mask, int], Ranking]
"""(rows of the queries, the mask of those rows, k) → their ranking."""


class Cap(NamedTuple):
    categories: Categories  # A list counts toward each of its categories, and is not limited if it has none.
    limit: int


def rank_with_caps(
    rank: Ranker, mask: Mask, caps: Sequence[Cap], k: int, *, scores_each_list: bool = True
) -> Ranking:
    """Returns the ranking in which each position has the best list that keeps every cap.

    A query that is short of `k` results is ranked again without the categories that it has filled.

    Args:
        rank: Ranks without caps.
        mask: The eligible lists of every query.
        caps: At least one limit.
        k: The number of results for each query.
        scores_each_list: False if a score depends on the lists before it, which skipping one invalidates.
    """
    query_count, list_count = mask.excluded.shape
    if not query_count:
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
    # There is one counter for each cap, query and category. The rows of `counters` go by position.
    blocks, limits = [], []
    for categories, limit in caps:
        memberships = csr.take_rows(categories.memberships, lists.T.ravel())
        queries = csr.get_entry_rows(memberships) % len(lists)
        keys, columns = np.unique(
            memberships.indices.astype(np.int64) * len(lists) + queries, return_inverse=True
        )
        blocks.append(csr.build_csr(csr.count_per_row(memberships), columns, len(keys)))
        limits.append(np.full(len(keys), limit))
    counters, remaining = hstack(blocks, format="csr"), np.concatenate(limits)
    entry_queries = csr.get_entry_rows(counters) % len(lists)
    for position, entries in enumerate(
        itertools.starmap(slice, itertools.pairwise(counters.indptr[:: len(lists)]))
    ):
        queries, indices = entry_queries[entries], counters.indices[entries]
        is_kept[queries[remaining[indices] == 0], position] = False
        remaining[indices[is_kept[queries, position]]] -= 1
    return is_kept


def _take_first(pool: Ranking, is_kept: np.ndarray, k: int) -> Ranking:
    columns = np.argsort(~is_kept, axis=1, kind="stable")[:, :k]
    lists = np.where(is_kept, pool.lists, PADDING_INDEX)
    return Ranking(np.take_along_axis(lists, columns, 1), np.take_along_axis(pool.scores, columns, 1))


def _find_blocked_lists(selected_lists: np.ndarray, caps: Sequence[Cap]) -> csr_array:
    """Returns [queries, lists] ones at the unselected lists of the categories that are at their limit."""
    is_selected = selected_lists != PADDING_INDEX
    list_count = caps[0].categories.memberships.shape[0]
    selected = csr.build_csr(is_selected.sum(axis=1), selected_lists[is_selected], list_count)
    blocked = csr.make_empty(*selected.shape)
    for categories, limit in caps:
        counts = selected @ categories.memberships
        blocked += csr.filter_entries(counts, counts.data >= limit) @ categories.members
    return csr.to_binary((blocked - blocked.multiply(selected)).sorted_indices())
