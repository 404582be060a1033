"""Compares the test results of a candidate with those of the live model and of the baseline."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data import splits
from listrec_jax.data.dataset import Pairs
from listrec_jax.data.interactions import Histories
from listrec_jax.data.sequences import take_order_rows
from listrec_jax.data.tasks import Task
from listrec_jax.evaluation import metrics
from listrec_jax.evaluation.ratings import compute_losses, convert_mean_loss
from listrec_jax.evaluation.significance import compute_paired_p_value, compute_signed_rank_test
from listrec_jax.experiments.gate.check import Check
from listrec_jax.experiments.gate.retest import MIN_USER_COUNT, retest_on_new_pairs
from listrec_jax.experiments.stored_ranker import make_stored_ranker
from listrec_jax.experiments.unseen_pairs import MatchedRun
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.finished_run import FinishedRun, Holdout, RankingHoldout, RatingHoldout

CUTOFF = 10  # The stored rankings are at least twice as long, which leaves room to remove lists from them.
LIVE_MODEL, POPULARITY, BIASES = "live model", "popularity", "biases"


class _TestSet(NamedTuple):
    """The users on whom rankings are compared, one per row."""

    rows: np.ndarray  # Indices into the rows of `RankingHoldout`.
    ground_truth: csr_array  # [n, lists]
    mask: Mask
    task: Task

    @property
    def description(self) -> str:
        return f"{self.ground_truth.nnz:,} pairs of {len(self.rows):,} {self.task.query}s"


def check_quality(
    candidate: FinishedRun, live: MatchedRun | None, *, is_hidden: np.ndarray, significance: float
) -> list[Check]:
    """Compares the candidate's test results with those of the live model, if any, and of the baseline.

    Both comparisons use the test pairs that the live model has not seen. If those are too few, the comparison
    with the baseline uses all test pairs.
    """
    artifact = candidate.artifact
    checks = _check_holdout(artifact, candidate.record.holdout, live, is_hidden, significance)
    if (
        live is not None
        and checks[0].result != "passed"
        and (holdout := retest_on_new_pairs(candidate, live))
    ):
        check = _check_holdout(artifact, holdout, live, is_hidden, significance)[0]
        if check.result != "skipped":
            checks[0] = check._replace(details=f"{check.details}, after a fit without the new pairs")
    return checks


def _check_holdout(
    artifact: ModelArtifact,
    holdout: Holdout | None,
    live: MatchedRun | None,
    is_hidden: np.ndarray,
    significance: float,
) -> list[Check]:
    if holdout is None:
        details = f"too few unseen pairs: the run has no test results (split: {artifact.metrics['split']})"
        baseline = artifact.catalog.task.baseline
        return [Check(name, "skipped", details) for name in ([LIVE_MODEL] if live else []) + [baseline]]
    if isinstance(holdout, RatingHoldout):
        return _check_ratings(holdout, live, artifact.catalog.task, significance)

    checks, test_set = [], _select_test_set(artifact, holdout, is_hidden)
    if live is not None:
        unseen_set = _select_test_set(artifact, holdout, is_hidden, live)
        if len(unseen_set.rows) < MIN_USER_COUNT:
            checks.append(_skip_comparison(LIVE_MODEL, unseen_set.description, test_set.task.query))
        else:
            test_set = unseen_set
            live_ranking = _rank_with_live_model(live, artifact, holdout, test_set)
            checks.append(_compare_rankings(LIVE_MODEL, live_ranking, holdout, test_set, significance))
    if len(test_set.rows) < MIN_USER_COUNT:
        return [*checks, _skip_comparison(POPULARITY, test_set.description, test_set.task.query)]
    popularity_ranking = holdout.popularity_ranking[test_set.rows]
    return [*checks, _compare_rankings(POPULARITY, popularity_ranking, holdout, test_set, significance)]


def _select_test_set(
    artifact: ModelArtifact, holdout: RankingHoldout, is_hidden: np.ndarray, live: MatchedRun | None = None
) -> _TestSet:
    """Returns the test pairs that `live` has not seen. Every other list that a user follows is masked.

    Without that mask, a model would lose ranks to correct predictions that are not in the ground truth.
    """
    data, held_out = artifact.data, holdout.held_out
    followed = data.follows + artifact.unseen_lists + artifact.disliked_lists
    if live is not None:
        followed += live.trained_follows
        held_out = live.select_unseen_pairs(held_out, data.list_items, are_items=holdout.holds_out_items)
    if holdout.holds_out_items:
        held_out = splits.derive_ground_truth(held_out, data, artifact.disliked_lists)
    candidate_mask = holdout.candidate_mask & ~is_hidden
    ground_truth = csr.filter_entries(held_out, candidate_mask[held_out.indices])[holdout.users]
    rows = np.flatnonzero(csr.count_per_row(ground_truth))
    excluded = csr.remove_entries(followed[holdout.users[rows]], ground_truth[rows])
    return _TestSet(rows, ground_truth[rows], Mask(candidate_mask, excluded), artifact.catalog.task)


def _rank_with_live_model(
    live: MatchedRun, candidate: ModelArtifact, holdout: RankingHoldout, test_set: _TestSet
) -> np.ndarray:
    """Ranks from the histories that the candidate had, so that neither model has more recent input."""
    rows = test_set.rows
    histories = Histories(
        holdout.users[rows],
        holdout.history_items[rows],
        holdout.history_lists[rows],
        np.ones(len(rows), bool),
        _item_order=take_order_rows(candidate.item_order, holdout.users[rows]),
        _list_order=take_order_rows(candidate.list_order, holdout.users[rows]),
        profiles=candidate.data.get_profiles(holdout.users[rows]),
    )
    depth = holdout.model_ranking.shape[1]
    return make_stored_ranker(live).rank_lists(histories, test_set.mask, depth, None).lists


def _skip_comparison(name: str, description: str, query_kind: str) -> Check:
    details = f"too few unseen pairs: {description}; the test needs {MIN_USER_COUNT} {query_kind}s"
    return Check(name, "skipped", details)


def _check_ratings(
    holdout: RatingHoldout, live: MatchedRun | None, task: Task, significance: float
) -> list[Check]:
    checks, rows = [], np.arange(len(holdout.users))
    if live is not None:
        pairs = Pairs(holdout.users, holdout.items, holdout.times, context=holdout.context)
        shape = len(live.catalog.users), len(live.catalog.lists)
        unseen_rows = np.flatnonzero(
            live.select_unseen_follows(pairs.to_csr(shape))[pairs.users, pairs.targets]
        )
        predict_ratings = make_stored_ranker(live).predict_ratings
        assert predict_ratings is not None
        live_ratings = predict_ratings(pairs.select_rows(unseen_rows))
        checks.append(_compare_ratings(LIVE_MODEL, live_ratings, holdout, unseen_rows, task, significance))
        if checks[0].result != "skipped":
            rows = unseen_rows
    return [
        *checks,
        _compare_ratings(BIASES, holdout.baseline_ratings[rows], holdout, rows, task, significance),
    ]


def _compare_ratings(
    name: str,
    other_ratings: np.ndarray,
    holdout: RatingHoldout,
    rows: np.ndarray,
    task: Task,
    significance: float,
) -> Check:
    """Tests each user's sum of losses on `rows`, since one user's errors are not independent.

    The test is on ranks: one huge error would inflate the variance of a t-test, and hide every other.
    """
    users, user_rows = np.unique(holdout.users[rows], return_inverse=True)
    description = f"{len(rows):,} {task.pairs} of {len(users):,} users"
    if len(users) < MIN_USER_COUNT:
        return _skip_comparison(name, description, "user")
    metric_name = task.default_metric
    error_sums = [
        np.bincount(user_rows, compute_losses(metric_name, predictions, holdout.ratings[rows]))
        for predictions in (holdout.model_ratings[rows], other_ratings)
    ]
    candidate_value, other_value = convert_mean_loss(metric_name, np.sum(error_sums, axis=1) / len(rows))
    statistic, p_value = compute_signed_rank_test(error_sums[0] - error_sums[1])
    is_worse = statistic > 0 and p_value < significance
    details = (
        f"{metric_name} {candidate_value:.4f} against {other_value:.4f}, p = {p_value:.2g}, on {description}"
    )
    return Check(name, "failed" if is_worse else "passed", details)


def _compare_rankings(
    name: str, other_ranking: np.ndarray, holdout: RankingHoldout, test_set: _TestSet, significance: float
) -> Check:
    rankings = holdout.model_ranking[test_set.rows], other_ranking
    candidate_ndcg, other_ndcg = compute_paired_ndcg(rankings, test_set.ground_truth, test_set.mask)
    p_value = compute_paired_p_value(candidate_ndcg, other_ndcg)
    is_worse = candidate_ndcg.mean() < other_ndcg.mean() and p_value < significance
    details = (
        f"ndcg@{CUTOFF} {candidate_ndcg.mean():.4f} against {other_ndcg.mean():.4f}, "
        f"p = {p_value:.2g}, on {test_set.description}"
    )
    return Check(name, "failed" if is_worse else "passed", details)


def compute_paired_ndcg(
    rankings: tuple[np.ndarray, ...], ground_truth: csr_array, mask: Mask
) -> list[np.ndarray]:
    """Returns each ranking's NDCG by user, after removing the lists that `mask` excludes.

    If the removal leaves a user fewer than `CUTOFF` ranks in one ranking, all are cut to that length.
    """
    is_masked = [
        (ranking != PADDING_INDEX)
        & ((metrics.gather_relevance(ranking, mask.excluded) > 0) | ~mask.candidate_mask[ranking])
        for ranking in rankings
    ]
    remaining_counts = np.min([(~flags).sum(axis=1) for flags in is_masked], axis=0)
    ndcgs = []
    for ranking, flags in zip(rankings, is_masked, strict=True):
        compacted = np.take_along_axis(ranking, np.argsort(flags, axis=1, kind="stable"), axis=1)
        compacted[np.arange(ranking.shape[1]) >= remaining_counts[:, None]] = PADDING_INDEX
        ndcgs.append(metrics.compute_metrics_at_k(compacted, ground_truth, CUTOFF)["ndcg"])
    return ndcgs
