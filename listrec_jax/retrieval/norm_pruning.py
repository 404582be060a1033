"""Exact top-k over a large catalog that skips the lists whose norms are too small to reach the top.

For any center c, a score q·v is at most q·c + ‖q‖ · ‖v − c‖. The lists are ranked in bands of descending
distance from c, and a user is finished once their k-th score exceeds that bound for the next band. With c = 0
this is LEMP (Teflioudi et al., 2015).
"""

import functools
from collections.abc import Callable

import numpy as np

from listrec_jax._internal import parallel
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking, Scores

MIN_USER_COUNT = 2048  # For fewer users, computing and sorting the norms costs more than it saves.
BAND_SIZE_PER_RESULT = 1024  # Selection then costs little beside the product of a band.
MIN_BAND_SIZE = 16_384
# The center is this multiple of the mean embedding, a direction that learned embeddings tend to share.
CENTER_SCALE = 0.5
CENTER_SAMPLE_SIZE = 4096
MIN_LARGE_GROUP_SIZE = 512  # Switching to the table of a smaller group takes a notable part of its time.

type BandRanker = Callable[[Scores, Mask, np.ndarray, int, np.ndarray], Ranking]
"""(scores, mask, tie-break order, k, each user's minimum score) → the ranking of one band."""


def count_bands(user_count: int, list_count: int, k: int) -> int:
    """Returns the number of bands for a job. With fewer than two, pruning does not pay."""
    if user_count < MIN_USER_COUNT:
        return 1
    return list_count // max(MIN_BAND_SIZE, BAND_SIZE_PER_RESULT * k)


def _compute_row_norms(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix))


def _bound_distances(table: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Returns each row's distance from `center`, plus a margin for the rounding of it and of a score."""
    norms, center_norm = _compute_row_norms(table), np.linalg.norm(center)
    margins = 16 * (table.shape[1] + 1) * np.finfo(np.float32).eps * (norms + center_norm) ** 2
    return np.sqrt(norms**2 - 2 * np.einsum("ij,j->i", table, center) + center_norm**2 + margins)


def _compute_list_norms(scores: Scores, row_norms: np.ndarray) -> np.ndarray:
    """Returns the largest of `row_norms` that each list has in any group."""
    if scores.table_rows is None:
        return row_norms
    groups = [0] if scores.groups is None else np.unique(scores.groups).tolist()
    return functools.reduce(np.maximum, (row_norms.take(scores.table_rows(group)) for group in groups))


def _find_group_dependent_lists(scores: Scores) -> np.ndarray:
    """Returns [lists] whether the row of a list differs among the groups of `scores`."""
    assert scores.groups is not None and scores.table_rows is not None
    first_group, *other_groups = np.unique(scores.groups).tolist()
    first_rows = scores.table_rows(first_group)
    differences = (scores.table_rows(group) != first_rows for group in other_groups)
    return functools.reduce(np.logical_or, differences, np.zeros(len(first_rows), bool))


def _order_candidates(
    scores: Scores, mask: Mask, list_norms: np.ndarray, has_small_groups: bool
) -> tuple[np.ndarray, int]:
    """Returns the candidates by descending norm, and the number of leading ones that need a table per group.

    With `has_small_groups`, the lists that depend on the group come first, so later bands have one group.
    """
    candidates = np.flatnonzero(mask.candidate_mask)
    candidates = candidates[np.argsort(-list_norms[candidates])]
    if not has_small_groups:
        return candidates, len(candidates)
    is_dependent = _find_group_dependent_lists(scores)[candidates]
    return np.concatenate([candidates[is_dependent], candidates[~is_dependent]]), int(is_dependent.sum())


def _select_users(scores: Scores, users: np.ndarray) -> Scores:
    groups = None if scores.groups is None else scores.groups[users]
    return scores._replace(queries=scores.queries[users], groups=groups)


def _select_lists(scores: Scores, lists: np.ndarray, *, merge_groups: bool) -> Scores:
    """Returns the scores of `lists`, renumbered from 0. With `merge_groups`, all users get one group."""
    groups, table_rows = scores.groups, scores.table_rows
    return scores._replace(
        groups=np.full_like(groups, groups[0]) if merge_groups and groups is not None else groups,
        table_rows=lambda group: lists if table_rows is None else table_rows(group).take(lists),
    )


def _merge_rankings(ranking: Ranking, users: np.ndarray, update: Ranking, tie_ranks: np.ndarray) -> None:
    """Sets the rows `users` of `ranking` to the top lists of their union with `update`."""
    k = ranking.lists.shape[1]
    is_empty = ranking.lists[users, 0] == PADDING_INDEX
    ranking.set_rows(users[is_empty], Ranking(update.lists[is_empty], update.scores[is_empty]))
    is_changed = ~is_empty & (update.scores[:, 0] >= ranking.scores[users, -1])
    rows = users[is_changed]
    lists = np.hstack([ranking.lists[rows], update.lists[is_changed]])
    scores = np.hstack([ranking.scores[rows], update.scores[is_changed]])
    top = np.lexsort((tie_ranks[lists], -scores))[:, :k]
    ranking.set_rows(rows, Ranking(np.take_along_axis(lists, top, 1), np.take_along_axis(scores, top, 1)))


def rank_in_bands(rank_band: BandRanker, scores: Scores, mask: Mask, order: np.ndarray, k: int) -> Ranking:
    """Returns each user's top `k`, for host `scores` without a `local` term."""
    user_count, list_count = mask.excluded.shape
    band_size = -(-list_count // count_bands(user_count, list_count, k))
    tie_ranks = np.argsort(order)
    queries, table = np.asarray(scores.queries), np.asarray(scores.table)
    center = CENTER_SCALE * table[:: 1 + len(table) // CENTER_SAMPLE_SIZE].mean(axis=0)
    row_norms = _bound_distances(table, center)
    center_scores, query_norms = np.einsum("ij,j->i", queries, center), _compute_row_norms(queries)
    ranking = Ranking.make_empty(user_count, k)
    ranking.scores[:] = -np.inf

    def rank_users(users: np.ndarray, has_small_groups: bool) -> None:
        user_scores = _select_users(scores, users)
        list_norms = _compute_list_norms(user_scores, row_norms)
        candidates, grouped_count = _order_candidates(user_scores, mask, list_norms, has_small_groups)
        for start in range(0, len(candidates), band_size):
            bounds = center_scores[users] + query_norms[users] * list_norms[candidates[start:]].max()
            users = users[~(ranking.scores[users, -1] > bounds)]
            if not len(users):
                break
            # The last band repeats lists as padding, so that all bands have one shape.
            lists = np.resize(candidates[start : start + band_size], band_size)
            is_candidate = np.arange(band_size) < len(candidates) - start
            band_mask = mask.take_rows(users).reorder_lists(lists)._replace(candidate_mask=is_candidate)
            band_scores = _select_lists(
                _select_users(scores, users), lists, merge_groups=start >= grouped_count
            )
            top = rank_band(
                band_scores, band_mask, np.argsort(tie_ranks[lists]), k, ranking.scores[users, -1]
            )
            is_padding = top.lists == PADDING_INDEX
            update = Ranking(
                np.where(is_padding, PADDING_INDEX, lists[top.lists]),
                np.where(is_padding, -np.inf, top.scores),
            )
            _merge_rankings(ranking, users, update, tie_ranks)

    is_in_small_group = np.zeros(user_count, bool)
    if scores.groups is not None and scores.table_rows is not None:
        _, group_indices, group_sizes = np.unique(scores.groups, return_inverse=True, return_counts=True)
        is_in_small_group = group_sizes[group_indices] < MIN_LARGE_GROUP_SIZE
    parallel.map_in_threads(
        lambda is_small: rank_users(np.flatnonzero(is_in_small_group == is_small), is_small),
        np.unique(is_in_small_group).tolist(),
    )
    return ranking
