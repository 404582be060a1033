"""Evaluates predicted ratings and clicks."""

import dataclasses

import numpy as np
import pandas as pd

from listrec_jax.data.interactions import Histories
from listrec_jax.evaluation.evaluator import EvaluationResult, Evaluator, Ranker
from listrec_jax.evaluation.significance import WEIGHT_COLUMNS


def compute_losses(metric_name: str, predictions: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns each pair's term of one of `ERROR_METRICS`."""
    errors = np.abs(predictions - values.astype(np.float64))
    if metric_name == "log_loss":
        return -np.log1p(-errors)
    return errors**2 if metric_name == "rmse" else errors


def convert_mean_loss[Value: (np.ndarray, float)](metric_name: str, mean_loss: Value) -> Value:
    """Returns the metric, given the mean of `compute_losses`."""
    return mean_loss**0.5 if metric_name == "rmse" else mean_loss


def compute_auc(predictions: np.ndarray, clicks: np.ndarray) -> float:
    """Returns the chance that a click has a higher prediction than a non-click. A tie counts half.

    >>> compute_auc(np.array([0.1, 0.4, 0.4, 0.8]), np.array([0, 0, 1, 1]))
    0.875
    """
    clicked, others = predictions[clicks > 0], np.sort(predictions[clicks == 0])
    if not (len(clicked) and len(others)):
        return 0.5
    return float(
        (others.searchsorted(clicked, "left") + others.searchsorted(clicked, "right")).mean()
        / (2 * len(others))
    )


@dataclasses.dataclass(frozen=True, eq=False)
class RatingEvaluator(Evaluator):
    """Computes the task's `prediction_metrics` over the held-out pairs. Each pair has the same weight."""

    def list_selectable_metrics(self, scores_each_list: bool) -> list[str]:
        return list(self.catalog.task.prediction_metrics)

    def list_reported_metrics(self) -> list[str]:
        return list(self.catalog.task.prediction_metrics)

    def _append_validation(self, histories: Histories) -> Histories:
        """A prediction reads no history beyond the training ratings."""
        return histories

    def evaluate_ranker(
        self, ranker: Ranker, split_name: str, *, cold: bool = False, without_lists: bool = False
    ) -> EvaluationResult | None:
        """With `cold`, only items without a training rating count. `without_lists` gives None."""
        histories, mask, _, eligible_count = self.select_users(split_name, cold=cold)
        if without_lists or not len(histories):
            return None
        pairs = self.split.held_out_pairs[split_name]
        pairs = pairs.select_rows(np.isin(pairs.users, histories.users) & mask.candidate_mask[pairs.targets])
        assert ranker.predict_ratings is not None and pairs.values is not None
        predictions = ranker.predict_ratings(pairs._replace(values=None))
        rows = np.searchsorted(histories.users, pairs.users)
        pair_counts = np.bincount(rows)
        means, columns = {}, self.describe_users(histories)
        for name in self.list_reported_metrics():
            if name == "auc":  # It compares the pairs of different users, and so has no value for one.
                means[name] = compute_auc(predictions, pairs.values)
                continue
            losses = compute_losses(name, predictions, pairs.values)
            means[name] = convert_mean_loss(name, float(losses.mean()))
            columns[name] = convert_mean_loss(name, np.bincount(rows, losses) / pair_counts)
        columns[WEIGHT_COLUMNS[self.catalog.task.default_metric]] = pair_counts
        means |= self.count_users(histories, eligible_count)
        return EvaluationResult(means, pd.DataFrame(columns), histories.users, None, (pairs, predictions))
