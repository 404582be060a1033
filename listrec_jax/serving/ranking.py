"""Ranks the lists for an encoded request."""

import numbers
import weakref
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
from listrec_jax.retrieval.caps import Ranker, rank_with_caps
from listrec_jax.retrieval.distinct import rank_distinct
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking
from listrec_jax.serving.encoding import EncodedRequest
from listrec_jax.serving.fallback import rank_with_fallback
from listrec_jax.serving.request import ResultFilter
from listrec_jax.serving.snapshot import Snapshot

_BYTES_PER_RESULT = 100
_logged_models = weakref.WeakSet[Model]()  # A server must not repeat the warning for every request.


class RankingResult(NamedTuple):
    ranking: Ranking
    pool: Ranking  # The model's own ranking, before any reranking.
    pool_columns: np.ndarray  # [n, k] each result's column in `pool`
    is_personalized: np.ndarray  # [n] False where the popularity fallback ranked
    is_reranked: bool = False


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
        columns = result.pool_columns[row, : result_counts[row]]
        history, pool_prefix = (
            histories.take_rows(np.array([row])),
            result.pool.lists[row, : columns.max() + 1],
        )
        yield UserResults(row, history, bool(result.is_personalized[row]), pool_prefix, columns)


def rank_request(
    snapshot: Snapshot, request: EncodedRequest, page: ResultFilter, variety: float = 0.0
) -> RankingResult:
    """Returns the `page` of each user of `request`, reranked if `variety` is above 0."""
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
    rank_lists = operations.rank_lists
    if not is_personalized.all():
        rank_lists = rank_with_fallback
        _log_unused_histories(model, snapshot.catalog.task, histories, is_personalized)

    def rank_rows(rows: np.ndarray, mask: Mask, depth: int) -> Ranking:
        return rank_lists(model, snapshot.prepared_state, histories.take_rows(rows), mask, depth)

    end = count_ranks(model, page, len(histories))
    pool_size = min(reranking.get_pool_size(end), model.data.list_count) if variety else end
    # Caps apply to the pool, so every subset that reranking selects keeps them.
    pool = rank_with_filters(rank_rows, request.mask, request, pool_size, scores_each_list=scores_each_list)
    if not variety:
        columns = np.arange(end)[None, page.offset :].repeat(len(histories), axis=0)
        return RankingResult(pool.skip_ranks(page.offset), pool, columns, is_personalized)

    reranked = reranking.rerank_in_stages(pool, model.data.list_items, histories.lists, end, variety=variety)
    columns, gains = reranked.skip_ranks(page.offset)
    lists = np.where(columns == PADDING_INDEX, PADDING_INDEX, np.take_along_axis(pool.lists, columns, axis=1))
    return RankingResult(Ranking(lists, gains), pool, columns, is_personalized, is_reranked=True)


def rank_with_filters(
    rank: Ranker, mask: Mask, request: EncodedRequest, k: int, *, scores_each_list: bool = True
) -> Ranking:
    """Returns the top `k` of `rank` that keep the caps of `request`, without its near-duplicates."""

    def rank_capped(rows: np.ndarray, rows_mask: Mask) -> Ranking:
        if not request.caps:
            return rank(rows, rows_mask, k)
        return rank_with_caps(
            lambda subset, *arguments: rank(rows[subset], *arguments),
            rows_mask,
            request.caps,
            k,
            scores_each_list=scores_each_list,
        )

    return rank_distinct(rank_capped, mask, request.duplicates, k)


def count_ranks(model: Model, page: ResultFilter, query_count: int) -> int:
    """Validates `k` and `offset`, and returns their sum, limited to the number of lists."""
    for name, value, minimum in (("k", page.k, 1), ("offset", page.offset, 0)):
        if not isinstance(value, numbers.Integral) or value < minimum:
            raise ListrecError(f"`{name}` must be an integer of at least {minimum}, got {value!r}")
    count = min(int(page.k) + int(page.offset), model.data.list_count)
    check_memory(
        _BYTES_PER_RESULT * query_count * count, f"{count:,} results for each of {query_count:,} queries"
    )
    return count


def _log_unused_histories(
    model: Model, task: Task, histories: Histories, is_personalized: np.ndarray
) -> None:
    history_sizes = csr.count_per_row(histories.items) + csr.count_per_row(histories.lists)
    if history_sizes[~is_personalized].any() and model not in _logged_models:
        _logged_models.add(model)
        logger.warning(
            "%s reads only a %s's %s; %ss without any get popular %ss",
            model.name,
            task.query,
            " and ".join(f"{task.target if role == 'lists' else task.feature}s" for role in model.reads),
            task.query,
            task.target,
        )
