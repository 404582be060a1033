"""Selects the top lists from a dense block of scores, in NumPy."""

import numpy as np

from listrec_jax.retrieval.scores import Ranking

MAX_SEGMENT_SIZE = 32
SEGMENTS_PER_RESULT = 8  # Two results then seldom share a segment, so the threshold is nearly exact.
MAX_EXTRA_FINALISTS = 256  # For each row. Beyond it, dropping ties is faster than sorting them.
LOWEST_SCORE = np.finfo(np.float32).min


def _compute_thresholds(scores: np.ndarray, k: int) -> np.ndarray:
    """Returns [rows, 1] a finite score that each row's top `k` reach.

    It is the `k`th largest of the maxima of segments, which cost far less than a selection.
    """
    row_count, width = scores.shape
    segment_size = min(max(width // (SEGMENTS_PER_RESULT * k), 1), MAX_SEGMENT_SIZE)
    maxima = scores[:, : width - width % segment_size].reshape(row_count, segment_size, -1).max(axis=1)
    column = max(maxima.shape[1] - k, 0)
    maxima.partition(column)
    return np.maximum(maxima[:, column, None], LOWEST_SCORE)


def select_top_lists(scores: np.ndarray, order: np.ndarray, k: int) -> Ranking:
    """Returns the `k` largest finite `scores` [rows, lists]. A tie goes to the list first in `order`."""
    row_count, width = scores.shape
    thresholds = _compute_thresholds(scores, k)
    is_finalist = scores >= thresholds
    if np.count_nonzero(is_finalist) > row_count * (2 * k + MAX_EXTRA_FINALISTS):
        is_tie = (scores == thresholds).take(order, axis=1)
        for row_finalists, row_ties in zip(is_finalist, is_tie, strict=True):
            row_finalists[order.compress(row_ties)[k:]] = False

    rows, lists = np.divmod(is_finalist.ravel().nonzero()[0], width)
    values = scores[rows, lists]
    by_score = np.lexsort((-values, rows))
    if ((sorted_values := values.take(by_score))[1:] == sorted_values[:-1]).any():
        tie_ranks = np.empty(width, np.int32)
        tie_ranks[order] = np.arange(width, dtype=np.int32)
        by_score = np.lexsort((tie_ranks.take(lists), -values, rows))
    ranks = np.arange(len(rows)) - rows.searchsorted(rows)

    is_result = ranks < k
    results, cells = by_score[is_result], (rows[is_result], ranks[is_result])
    ranking = Ranking.make_empty(row_count, k)
    ranking.lists[cells], ranking.scores[cells] = lists.take(results), values.take(results)
    return ranking
