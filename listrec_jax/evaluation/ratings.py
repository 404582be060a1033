"""Evaluates predicted ratings."""

import dataclasses

import numpy as np
import pandas as pd

from listrec_jax.data.interactions import Histories
from listrec_jax.evaluation.evaluator import EvaluationResult, Evaluator, Ranker
from listrec_jax.evaluation.metric_registry import ERROR_METRICS
from listrec_jax.evaluation.significance import WEIGHT_COLUMNS


@dataclasses.dataclass(frozen=True, eq=False)
class RatingEvaluator(Evaluator):
    """Computes RMSE and MAE over the held-out ratings. Each rating has the same weight."""

    def list_selectable_metrics(self, scores_each_list: bool) -> list[str]:
        return list(ERROR_METRICS)

    def list_reported_metrics(self) -> list[str]:
        return list(ERROR_METRICS)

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
        errors = predictions - pairs.values
        means = {"rmse": float(np.sqrt(np.mean(errors**2))), "mae": float(np.abs(errors).mean())}

        rows = np.searchsorted(histories.users, pairs.users)
        rating_counts = np.bincount(rows)
        columns = self.describe_users(histories) | {
            "rmse": np.sqrt(np.bincount(rows, errors**2) / rating_counts),
            "mae": np.bincount(rows, np.abs(errors)) / rating_counts,
            WEIGHT_COLUMNS["rmse"]: rating_counts,
        }
        means |= self.count_users(histories, eligible_count)
        return EvaluationResult(means, pd.DataFrame(columns), histories.users, None, (pairs, predictions))
