"""Ranks without the lists that have a preferred near-duplicate among a query's eligible lists."""

from collections.abc import Callable

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.duplicates import DuplicateIndex
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Ranking

BLOCK_CELL_COUNT = 2**22


def rank_distinct(
    rank: Callable[[np.ndarray, Mask], Ranking], mask: Mask, duplicates: DuplicateIndex, k: int
) -> Ranking:
    """Most queries share one mask of the outranked lists. One that cannot see a preferred list gets its own.

    Args:
        rank: (rows of the queries, the mask of those rows) → their top `k`.
    """
    all_rows, lists = np.arange(mask.excluded.shape[0]), duplicates.lists
    if not (len(lists) and len(all_rows)):
        return rank(all_rows, mask)
    (is_outranked,) = duplicates.find_outranked(mask.candidate_mask[None, lists])
    ranking, is_shared = Ranking.make_empty(len(all_rows), k), np.ones(len(all_rows), bool)

    may_differ = np.zeros(len(all_rows), bool) if mask.restricted is None else mask.restricted.copy()
    may_differ[csr.get_entry_rows(mask.excluded)[duplicates.list_groups[mask.excluded.indices] >= 0]] = True
    checked_rows = np.flatnonzero(may_differ)
    block_size = max(BLOCK_CELL_COUNT // max(len(mask.candidate_mask), duplicates.neighbors.nnz), 1)
    for start in range(0, len(checked_rows), block_size):
        rows = checked_rows[start : start + block_size]
        is_eligible = mask.take_rows(rows).to_dense()[:, lists]
        is_excluded = duplicates.find_outranked(is_eligible)
        differs = (is_excluded != (is_eligible & is_outranked)).any(axis=1)
        if len(rows := rows[differs]):
            rows_mask, (entry_rows, columns) = mask.take_rows(rows), np.nonzero(is_excluded[differs])
            excluded = rows_mask.excluded + csr.from_pairs(
                entry_rows, lists[columns], rows_mask.excluded.shape
            )
            ranking.set_rows(rows, rank(rows, rows_mask._replace(excluded=excluded)))
            is_shared[rows] = False

    candidate_mask = mask.candidate_mask.copy()
    candidate_mask[lists[is_outranked]] = False
    if len(rows := np.flatnonzero(is_shared)):
        ranking.set_rows(rows, rank(rows, mask.take_rows(rows)._replace(candidate_mask=candidate_mask)))
    return ranking
