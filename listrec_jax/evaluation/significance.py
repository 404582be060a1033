"""Confidence intervals and paired significance tests over users."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special  # `scipy.stats` takes half a second longer to import.

CONFIDENCE_LEVEL = 0.95
# A pooled metric weighs each user by this column of the per-user table.
WEIGHT_COLUMNS = {"auc": "auc pairs", "rmse": "ratings", "mae": "ratings", "log_loss": "impressions"}


class MeanEstimate(NamedTuple):
    mean: float
    low: float  # The bounds of the confidence interval; NaN for a single value.
    high: float
    p: float  # Of the two-sided t-test against a mean of 0.


def estimate_mean(values: np.ndarray) -> MeanEstimate:
    """Returns the mean of independent `values`, with Student's interval and test."""
    mean, degrees_of_freedom = float(values.mean()), len(values) - 1
    if not degrees_of_freedom:
        return MeanEstimate(mean, np.nan, np.nan, 1.0)
    standard_error = float(values.std(ddof=1) / np.sqrt(len(values)))
    if not standard_error:
        return MeanEstimate(mean, mean, mean, float(mean == 0))
    margin = standard_error * float(special.stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2))
    p_value = 2 * float(special.stdtr(degrees_of_freedom, -abs(mean) / standard_error))
    return MeanEstimate(mean, mean - margin, mean + margin, p_value)


def compute_paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the p-value of a two-sided paired t-test on one metric of the same users."""
    return estimate_mean(first - second).p


def compute_signed_rank_test(differences: np.ndarray) -> tuple[float, float]:
    """Returns Wilcoxon's z statistic, which is positive for positive differences, and its two-sided p."""
    differences = differences[differences != 0]
    if not len(differences):
        return 0.0, 1.0
    ranks = pd.Series(abs(differences)).rank().to_numpy()
    statistic = float(np.sign(differences) @ ranks / np.linalg.norm(ranks))
    return statistic, 2 * float(special.ndtr(-abs(statistic)))


def compute_user_values(per_user: pd.DataFrame, metric_name: str) -> np.ndarray:
    """Returns one value for each user, whose mean is the reported metric and has its sampling variance.

    For a plain mean, these are the users' own values. A metric that is pooled over pairs or ratings, or that
    leaves out users, is a ratio of two sums. Its values then linearize the ratio (the delta method).
    """
    values = per_user[metric_name].to_numpy(float)
    weights = per_user[WEIGHT_COLUMNS[metric_name]].to_numpy() if metric_name in WEIGHT_COLUMNS else 1
    weights = weights * ~np.isnan(values)
    if (weights == 1).all():
        return values
    exponent = 2 if metric_name == "rmse" else 1
    powers = np.nan_to_num(values) ** exponent
    pooled = np.average(powers, weights=weights)
    deviations = weights * (powers - pooled) / weights.mean()
    metric = pooled ** (1 / exponent)
    return metric + deviations / (2 * metric) if exponent == 2 and metric else metric + deviations


def estimate_gain(
    per_user: pd.DataFrame, baseline: pd.DataFrame, metric_name: str
) -> dict[str, str | float] | None:
    """Returns the paired difference of two per-user tables, or None if it cannot be estimated."""
    if len(per_user) < 2 or metric_name not in per_user or metric_name not in baseline:
        return None
    differences = compute_user_values(per_user, metric_name) - compute_user_values(baseline, metric_name)
    return {"metric": metric_name} | estimate_mean(differences)._asdict()


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Returns `p_values` with Holm's correction for the number of comparisons.

    >>> apply_holm_correction(np.array([0.04, 0.01, 0.03])).round(2).tolist()
    [0.06, 0.03, 0.06]
    """
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)
