"""Evaluates any ranker on one split of the data."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from ml_collections import ConfigDict
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Catalog, Pairs
from listrec_jax.data.interactions import Histories
from listrec_jax.data.splits import Split
from listrec_jax.data.topics import compute_item_topics
from listrec_jax.evaluation import metrics, set_metrics
from listrec_jax.evaluation.metric_registry import (
    ACCURACY_METRICS,
    CUSTOM_METRICS,
    SET_METRICS,
    compute_custom_metrics,
)
from listrec_jax.evaluation.significance import WEIGHT_COLUMNS
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Ranking, ScoreCallback

POPULARITY_BANDS = ("tail", "middle", "head")  # Each band of lists has a third of the training follows.
BAND_CUTOFF = 20  # The k of the recall that is reported for each band.


class Ranker(NamedTuple):
    """A trained model, or the stored results of another framework."""

    rank_lists: Callable[[Histories, Mask, int, ScoreCallback | None], Ranking]
    scores_each_list: bool = False  # Whether `rank_lists` passes scores to the callback, which gives AUC.
    predict_ratings: Callable[[Pairs], np.ndarray] | None = None


class EvaluationResult(NamedTuple):
    means: dict[str, float]  # By metric, such as "recall@20", with the number of "users".
    per_user: pd.DataFrame
    users: np.ndarray  # [users] the index of each row's user
    ranked: np.ndarray | None  # [users, k] list indices; None for ratings
    ratings: tuple[Pairs, np.ndarray] | None = None  # The evaluated pairs, and the prediction of each.


class EvaluationSet(NamedTuple):
    """The users to evaluate, one per row."""

    histories: Histories
    mask: Mask
    ground_truth: csr_array  # [users, lists]
    eligible_count: int  # The number of users before `eval.max_users` sampled them.

    def remove_followed_lists(self) -> "EvaluationSet":
        """Returns the users who have items, as if they followed no list. The mask is unchanged."""
        rows = np.flatnonzero(csr.count_per_row(self.histories.items))
        histories = dataclasses.replace(
            self.histories,
            lists=csr.make_empty(*self.ground_truth.shape),
            has_trained_embedding=np.zeros(len(self.histories), bool),
        )
        return EvaluationSet(
            histories.take_rows(rows), self.mask.take_rows(rows), self.ground_truth[rows], self.eligible_count
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluator:
    """Computes the metrics that `config.eval` asks for, on the held-out lists of `split`."""

    split: Split
    catalog: Catalog
    config: ConfigDict

    @property
    def cutoffs(self) -> list[int]:
        """Every k at which metrics are reported."""
        return sorted({*self.config.eval.ks, 10, 20})

    @functools.cached_property
    def split_names(self) -> list[str]:
        """The held-out splits that have a user to evaluate."""
        ground_truth = self.split.ground_truth
        return [name for name in ground_truth if self.candidate_mask[ground_truth[name].indices].any()]

    @functools.cached_property
    def candidate_mask(self) -> np.ndarray:
        """[lists] the lists that are ranked."""
        train = self.split.train
        is_candidate = self.catalog.recommendable & (train.list_lengths > 0)
        return (
            is_candidate & (train.popularity == 0) if self.config.eval.candidates == "cold" else is_candidate
        )

    @functools.cached_property
    def list_topics(self) -> np.ndarray:
        """[lists, topics] from the evaluator's own topic model, which is the same for every model."""
        train = self.split.train
        seed = self.config.seed % 2**31
        return train.list_items @ compute_item_topics(train.corpus, self.config.eval.topics, seed)

    @functools.cached_property
    def popularity_bands(self) -> np.ndarray:
        """[lists] indices into `POPULARITY_BANDS`."""
        popularity = self.split.train.popularity
        ascending = np.sort(popularity)
        follow_counts = ascending.sum() * np.array([1, 2]) / 3
        thresholds = ascending[np.searchsorted(np.cumsum(ascending), follow_counts)]
        return np.searchsorted(thresholds, popularity)

    def list_selectable_metrics(self, scores_each_list: bool) -> list[str]:
        """Returns the metrics that `eval.select` may name."""
        names = [*ACCURACY_METRICS, *CUSTOM_METRICS]
        if self.config.eval.sets:
            names += [name for name in SET_METRICS if name != "topic_cosine" or self.list_topics.size]
        names_at_k = [f"{name}@{k}" for name in names for k in self.cutoffs]
        return ["auc", *names_at_k] if scores_each_list else names_at_k

    def list_reported_metrics(self) -> list[str]:
        """Returns every metric that a model can get."""
        others = [f"{name}@{k}" for name in ("mean_popularity", "coverage") for k in self.cutoffs]
        return self.list_selectable_metrics(scores_each_list=True) + others

    def evaluate_ranker(
        self, ranker: Ranker, split_name: str, *, cold: bool = False, without_lists: bool = False
    ) -> EvaluationResult | None:
        """Returns the metrics of `ranker`, or None if no user has a held-out list in `split_name`.

        Args:
            ranker: The model to evaluate.
            split_name: A key of `split.ground_truth`.
            cold: Whether to rank only the lists that have no follower in training.
            without_lists: Whether to hide each user's followed lists from the ranker.
        """
        evaluation_set = self.select_users(split_name, cold=cold)
        if without_lists:
            evaluation_set = evaluation_set.remove_followed_lists()
        if not len(evaluation_set.histories):
            return None

        ranked, ordered_counts, pair_counts = self._rank_with_auc(ranker, evaluation_set)
        ground_truth = evaluation_set.ground_truth
        hits = metrics.gather_relevance(ranked, ground_truth) > 0
        columns = self.describe_users(evaluation_set.histories)
        means = {}
        if pair_counts.any():
            means["auc"] = float(ordered_counts.sum() / pair_counts.sum())
            columns["auc"] = ordered_counts / np.where(pair_counts, pair_counts, np.nan)
            columns[WEIGHT_COLUMNS["auc"]] = pair_counts
        for k in self.cutoffs:
            for name, values in self._compute_user_metrics(ranked[:, :k], hits, ground_truth, k).items():
                if not np.isnan(values).all():
                    columns[f"{name}@{k}"] = values
                    means[f"{name}@{k}"] = float(np.nanmean(values))
            means[f"coverage@{k}"] = metrics.compute_catalog_coverage(
                ranked[:, :k], evaluation_set.mask.candidate_mask
            )
        columns |= self._compute_band_recalls(ranked, hits, ground_truth)
        means |= self.count_users(evaluation_set.histories, evaluation_set.eligible_count)
        return EvaluationResult(
            means, pd.DataFrame(columns, copy=False), evaluation_set.histories.users, ranked
        )

    def _compute_user_metrics(
        self, ranked: np.ndarray, hits: np.ndarray, ground_truth: csr_array, k: int
    ) -> dict[str, np.ndarray]:
        train = self.split.train
        values = metrics.compute_metrics_from_hits(hits, csr.count_per_row(ground_truth), k)
        values["mean_popularity"] = metrics.compute_mean_popularity(ranked, train.popularity)
        if self.config.eval.sets:
            values |= self._compute_set_metrics(ranked, ground_truth)
        return values | compute_custom_metrics(ranked, ground_truth, train)

    def evaluate_cold_start_slices(
        self, ranker: Ranker, split_name: str
    ) -> dict[str, EvaluationResult | None]:
        """Returns the results with each user's lists hidden, and among the lists that have no follower."""
        task = self.catalog.task
        cold_targets = "lists_without_followers" if task.target == "list" else "items_not_trained_on"
        return {
            f"{task.query}s_without_{task.target}s": self.evaluate_ranker(
                ranker, split_name, without_lists=True
            ),
            cold_targets: self.evaluate_ranker(ranker, split_name, cold=True),
        }

    def count_users(self, histories: Histories, eligible_count: int) -> dict[str, float]:
        """Returns the sample sizes that are stored with the metrics."""
        is_sampled = eligible_count > self.config.eval.max_users > 0
        history_lengths = csr.count_per_row(histories.lists) + csr.count_per_row(histories.items)
        counts = {
            "users": len(histories),
            "users_without_history": int(np.count_nonzero(history_lengths == 0)),
        }
        return counts | ({"sampled_from": eligible_count} if is_sampled else {})

    def select_users(self, split_name: str, *, cold: bool = False) -> EvaluationSet:
        """Returns the users who have a held-out candidate, or a seeded sample of `eval.max_users` of them."""
        train = self.split.train
        candidate_mask = self.candidate_mask & (train.popularity == 0) if cold else self.candidate_mask
        ground_truth = self.split.ground_truth.get(split_name, csr.make_empty(*train.follows.shape))
        ground_truth = csr.filter_entries(ground_truth, candidate_mask[ground_truth.indices])
        users = np.flatnonzero(csr.count_per_row(ground_truth))
        eligible_count = len(users)
        if 0 < self.config.eval.max_users < eligible_count:
            rng = np.random.default_rng(self.config.data.split_seed)
            users = np.sort(rng.choice(users, self.config.eval.max_users, replace=False))
        histories = train.get_histories(users)
        if split_name == "test":
            histories = self._append_validation(histories)
        # In the thesis protocol the input is the ground truth, so followed lists stay eligible.
        excluded = self.catalog.owned[users] if split_name == "thesis" else histories.lists
        if self.split.hidden_lists is not None and self.split.hidden_lists.nnz:
            excluded = excluded + self.split.hidden_lists[users]
        return EvaluationSet(histories, Mask(candidate_mask, excluded), ground_truth[users], eligible_count)

    def _append_validation(self, histories: Histories) -> Histories:
        """Continues each history by its validation pairs, if those come before the test pairs."""
        has_positions = self.catalog.task.has_positions
        if (validation := self.split.order_validation(by_value=has_positions)) is None:
            return histories
        later = validation[histories.users]
        histories = histories.append_entries("items" if self.split.holds_out_items else "lists", later)
        # One more item of a list does not justify a fold-in for every list.
        is_trained = has_positions | (csr.count_per_row(later) == 0)
        return dataclasses.replace(histories, has_trained_embedding=is_trained)

    def _rank_with_auc(
        self, ranker: Ranker, evaluation_set: EvaluationSet
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the ranked lists, and each user's correctly ordered pairs and all pairs, for AUC."""
        histories, mask, ground_truth, _ = evaluation_set
        held_out = [pairs[histories.users] for pairs in self.split.ground_truth.values()]
        known = sum(held_out[1:], start=held_out[0])
        pair_counts = np.zeros((len(histories), 2), np.int64)

        def count_pairs(rows: np.ndarray, scores: np.ndarray) -> None:
            pair_counts[rows] = metrics.count_auc_pairs(scores, ground_truth[rows], known[rows])

        k = min(max(self.cutoffs), self.split.train.list_count)
        ranking = ranker.rank_lists(histories, mask, k, count_pairs if ranker.scores_each_list else None)
        return ranking.lists, pair_counts[:, 0], pair_counts[:, 1]

    def describe_users(self, histories: Histories) -> dict[str, np.ndarray | pd.arrays.ArrowStringArray]:
        """Returns the id and the history length of each user."""
        history = histories.lists if self.split.train.follows.nnz else histories.items
        return {
            self.catalog.task.query_column: self.catalog.users.get_id_column(histories.users),
            "history": csr.count_per_row(history),
        }

    def _compute_band_recalls(
        self, ranked: np.ndarray, hits: np.ndarray, ground_truth: csr_array
    ) -> dict[str, np.ndarray]:
        """Returns each user's recall of the held-out lists in each popularity band."""
        result_bands = self.popularity_bands[ranked[:, :BAND_CUTOFF]]
        held_out_bands = self.popularity_bands[ground_truth.indices]
        recalls = {}
        for band, name in enumerate(POPULARITY_BANDS):
            band_hits = hits[:, :BAND_CUTOFF] & (result_bands == band)
            held_out_counts = csr.count_per_row(csr.filter_entries(ground_truth, held_out_bands == band))
            recalls[f"recall@{BAND_CUTOFF} on {name}"] = metrics.compute_recall(band_hits, held_out_counts)
        return recalls

    def _compute_set_metrics(self, ranked: np.ndarray, ground_truth: csr_array) -> dict[str, np.ndarray]:
        values = {
            "jaccard": set_metrics.compute_jaccard(ranked, ground_truth),
            "nested_jaccard": set_metrics.compute_nested_jaccard(
                ranked, ground_truth, self.split.train.list_items, overlap=self.config.eval.overlap
            ),
            "graded_ndcg": set_metrics.compute_graded_ndcg(ranked, ground_truth),
        }
        if self.list_topics.size:
            values["topic_cosine"] = set_metrics.compute_topic_cosine(ranked, ground_truth, self.list_topics)
        return values
