"""Ranks the lists for an encoded request."""

import numbers
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from listrec_jax._internal import csr
from listrec_jax._internal.logs import logger
from listrec_jax._internal.resources import check_memory
from listrec_jax.coverage import reranking
from listrec_jax.data.interactions import Histories
from listrec_jax.data.tasks import Task
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.models import operations
from listrec_jax.models.base import Model
from listrec_jax.retrieval.caps import rank_with_caps
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking
from listrec_jax.serving.encoding import EncodedRequest
from listrec_jax.serving.fallback import rank_with_fallback
from listrec_jax.serving.snapshot import Snapshot

_BYTES_PER_RESULT = 100


class RankingResult(NamedTuple):
    ranking: Ranking
    pool: Ranking  # The model's own ranking, before any reranking.
    pool_columns: np.ndarray | None  # [n, k] each result's column in `pool`, if it was reranked
    is_personalized: np.ndarray  # [n] False where the popularity fallback ranked


class UserResults(NamedTuple):
    """One user's part of a `RankingResult`."""

    row: int  # in the request
    history: Histories
    is_personalized: bool
    # A coverage model's score depends on the lists ranked before, so a prefix of the pool is explained.
    pool_prefix: np.ndarray
    pool_columns: np.ndarray  # [results] each result's position in `pool_prefix`

    @property
    def lists(self) -> np.ndarray:
        return self.pool_prefix[self.pool_columns]


def iter_user_results(histories: Histories, result: RankingResult) -> Iterator[UserResults]:
    """Yields the results of each user who has any."""
    result_counts = np.count_nonzero(result.ranking.lists != PADDING_INDEX, axis=1)
    for row in np.flatnonzero(result_counts).tolist():
        if result.pool_columns is None:
            columns = np.arange(result_counts[row])
        else:
            columns = result.pool_columns[row, : result_counts[row]]
        history, pool_prefix = (
            histories.take_rows(np.array([row])),
            result.pool.lists[row, : columns.max() + 1],
        )
        yield UserResults(row, history, bool(result.is_personalized[row]), pool_prefix, columns)


def rank_request(snapshot: Snapshot, request: EncodedRequest, k: int, variety: float = 0.0) -> RankingResult:
    """Returns the best `k` lists for each user of `request`, reranked if `variety` is above 0."""
    model, histories = snapshot.model, request.histories
    scores_each_list = operations.scores_each_list(model)
    if not (isinstance(variety, numbers.Real) and 0 <= variety <= 1):
        raise ListrecError(f"`variety` must be between 0 and 1, got {variety!r}")
    if histories.objective_weights is not None and scores_each_list:
        raise UnsupportedError(
            f"`novelty` and `diversity` apply only to the coverage models; with {model.name}, use `variety`"
        )
    if histories.popularity_weight != 1 and not operations.has_popularity_term(model):
        raise UnsupportedError(f"the scores of {model.name} have no term for `popularity_weight` to scale")
    is_personalized = operations.find_usable_histories(model, histories)
    if not is_personalized.all():
        _log_unused_histories(model, snapshot.catalog.task, histories, is_personalized)

    def rank_rows(rows: np.ndarray, mask: Mask, depth: int) -> Ranking:
        return rank_with_fallback(model, snapshot.prepared_state, histories.take_rows(rows), mask, depth)

    k = limit_result_count(model, k, len(histories))
    pool_size = limit_result_count(model, reranking.get_pool_size(k), len(histories)) if variety else k
    # Caps apply to the pool, so every subset that reranking selects keeps them.
    pool = rank_with_caps(rank_rows, request.mask, request.caps, pool_size, scores_each_list=scores_each_list)
    if not variety:
        return RankingResult(pool, pool, None, is_personalized)

    columns, gains = reranking.rerank_for_variety(
        pool, model.data.list_items, histories.lists, k, variety=variety
    )
    lists = np.where(columns == PADDING_INDEX, PADDING_INDEX, np.take_along_axis(pool.lists, columns, axis=1))
    return RankingResult(Ranking(lists, gains), pool, columns, is_personalized)


def limit_result_count(model: Model, k: int, user_count: int) -> int:
    """Validates `k` and returns it, limited to the number of lists."""
    if not isinstance(k, numbers.Integral) or k < 1:
        raise ListrecError(f"`k` must be an integer of at least 1, got {k!r}")
    k = min(int(k), model.data.list_count)
    check_memory(_BYTES_PER_RESULT * user_count * k, f"{k:,} results for each of {user_count:,} queries")
    return k


def _log_unused_histories(
    model: Model, task: Task, histories: Histories, is_personalized: np.ndarray
) -> None:
    history_sizes = csr.count_per_row(histories.items) + csr.count_per_row(histories.lists)
    if history_sizes[~is_personalized].any():
        logger.warning(
            "%s reads only a %s's %s; %ss without any get popular %ss",
            model.name,
            task.query,
            " and ".join(f"{task.target if role == 'lists' else task.feature}s" for role in model.reads),
            task.query,
            task.target,
        )
