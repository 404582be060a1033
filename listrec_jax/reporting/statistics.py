"""The means, confidence intervals and paired tests of a comparison."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from listrec_jax.evaluation.significance import (
    MeanEstimate,
    apply_holm_correction,
    compute_user_values,
    estimate_mean,
)
from listrec_jax.reporting.comparison_results import RunResult
from listrec_jax.reporting.tables import SAMPLE_SIZE_KEYS


def average_over_seeds(runs: Sequence[RunResult], metric_name: str) -> dict[str, np.ndarray]:
    """Returns each model's value for each user. A model without per-user values of the metric is absent."""
    values = defaultdict(list)
    for run in runs:
        if metric_name in run.test.per_user:
            values[run.label].append(compute_user_values(run.test.per_user, metric_name))
    return {label: np.mean(seed_values, axis=0) for label, seed_values in values.items()}


def build_mean_table(runs: Sequence[RunResult]) -> pd.DataFrame:
    """Returns, by model, each metric's mean, "sd" over seeds, and "low" and "high" confidence bounds."""
    rows = pd.DataFrame({"model": run.label, **run.test.means} for run in runs)
    by_model = rows.drop(columns=SAMPLE_SIZE_KEYS, errors="ignore").groupby("model", sort=False)
    means, bounds = by_model.mean(), {}
    for name in means:
        estimates = {label: estimate_mean(values) for label, values in average_over_seeds(runs, name).items()}
        if estimates:
            bounds[f"{name} low"] = {label: estimate.low for label, estimate in estimates.items()}
            bounds[f"{name} high"] = {label: estimate.high for label, estimate in estimates.items()}
    seconds = pd.Series([run.metrics.get("seconds", np.nan) for run in runs]).groupby(rows["model"]).mean()
    return means.assign(seconds=seconds).join([by_model.std().add_suffix(" sd"), pd.DataFrame(bounds)])


def build_difference_table(
    runs: Sequence[RunResult], metric_names: Sequence[str], baseline: str
) -> pd.DataFrame:
    """Returns each other model's paired difference from `baseline`. Holm's correction is within a metric."""
    rows = []
    for name in metric_names:
        values = average_over_seeds(runs, name)
        if (baseline_values := values.pop(baseline, None)) is None:
            continue
        estimates = [estimate_mean(model_values - baseline_values) for model_values in values.values()]
        p_values = apply_holm_correction(np.array([estimate.p for estimate in estimates]))
        for label, estimate, p_value in zip(values, estimates, p_values, strict=True):
            rows.append((label, baseline, name, *estimate._replace(p=p_value)))
    return pd.DataFrame(
        rows, columns=["model", "baseline", "metric", "difference", *MeanEstimate._fields[1:]]
    )
