"""Each user's top k lists, computed in blocks of bounded memory."""

import jax
import numpy as np

from listrec_jax._internal import forking, parallel
from listrec_jax.retrieval import device_ranking, norm_pruning
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import (
    Ranking,
    ScoreCallback,
    Scores,
    check_finite,
    split_into_blocks,
    to_host,
)
from listrec_jax.retrieval.selection import select_top_lists


def _rank_on_host(
    scores: Scores, mask: Mask, order: np.ndarray, k: int, callback: ScoreCallback | None = None
) -> Ranking:
    def rank_block(rows: np.ndarray) -> Ranking:
        block = scores.compute_block(rows)
        check_finite(block)
        mask.take_rows(rows).apply_to_scores(block)
        ranking = select_top_lists(block, order, k)
        if callback is not None:
            callback(rows, block)
        return ranking

    user_count, list_count = mask.excluded.shape
    if user_count == 1:
        return rank_block(np.arange(1))
    users = np.arange(user_count) if scores.groups is None else np.argsort(scores.groups, kind="stable")
    ranking = Ranking.make_empty(user_count, k)
    parallel.map_in_threads(
        lambda rows: ranking.set_rows(rows, rank_block(rows)), split_into_blocks(users, list_count)
    )
    return ranking


def _rank_products(scores: Scores, mask: Mask, order: np.ndarray, k: int, min_scores: np.ndarray) -> Ranking:
    """Ranks `scores` without a `local` term. A list below a user's `min_scores` may be left out."""
    user_count, list_count = mask.excluded.shape
    if mask.allowed is None and parallel.should_use_device(user_count * list_count):
        return device_ranking.rank_on_devices(scores, mask, order, k, min_scores)
    return _rank_on_host(scores, mask, order, k)


def _should_prune(mask: Mask, k: int) -> bool:
    """Returns whether to prune by norm. Pruning is host work, for which an accelerator would wait."""
    user_count, list_count = mask.excluded.shape
    if norm_pruning.count_bands(user_count, list_count, k) < 2:
        return False
    return not forking.is_usable(forking.JAX) or jax.default_backend() == "cpu"


def rank_top_k(
    scores: Scores, mask: Mask, order: np.ndarray, k: int, callback: ScoreCallback | None = None
) -> Ranking:
    """Returns each user's `k` highest-scoring lists among those that `mask` allows.

    A large job on dot products alone runs on this host's devices. If an input or an output has a value for
    each user and list, it is on the host, and so the lists are selected there.

    Args:
        scores: The scores of every user and list.
        mask: The eligible lists of every user.
        order: [lists] a permutation. An exact tie goes to the list that comes first in it.
        k: The number of results for each user.
        callback: Receives every block of masked scores.
    """
    queries, table = to_host(scores.queries), to_host(scores.table)
    scores = scores._replace(queries=queries, table=table)
    if len(queries) == 1 or scores.local is not None or callback is not None:
        return _rank_on_host(scores, mask, order, k, callback)
    check_finite(queries)  # The host checks each score, but devices and pruning do not.
    check_finite(table)
    if _should_prune(mask, k):
        return norm_pruning.rank_in_bands(_rank_products, scores, mask, order, k)
    return _rank_products(scores, mask, order, k, np.full(len(queries), -np.inf, np.float32))
