"""A comparison's accuracy on subsets of the users and of the lists."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from listrec_jax.data.tasks import Task
from listrec_jax.evaluation.evaluator import POPULARITY_BANDS
from listrec_jax.evaluation.metric_registry import format_metric_name
from listrec_jax.reporting.comparison_results import RunResult


class SliceTable(NamedTuple):
    means: pd.DataFrame  # A row for each model, and a column for each slice that has users.
    user_counts: dict[str, int]  # By slice.
    caption: str


def build_slice_table(runs: Sequence[RunResult], task: Task) -> SliceTable:
    is_rating = bool(task.prediction)
    metric_name = task.default_metric if is_rating else "recall@20"
    rows = []
    user_counts: dict[str, int] = {}
    for run in runs:
        values = _slice_users(run, metric_name, task)
        user_counts |= {name: int(user_values.count()) for name, user_values in values.items()}
        rows.append({"model": run.label} | {name: user_values.mean() for name, user_values in values.items()})
    means = pd.DataFrame(rows).groupby("model", sort=False).mean().dropna(axis="columns", how="all")

    caption = f"Mean {format_metric_name(metric_name)} of n {task.query}s, by the length of their history"
    caption += "." if is_rating else f", and on each third of the training {task.pairs} by popularity."
    if runs[0].slices and not is_rating:
        without_history, cold_targets = map(_format_slice_name, runs[0].slices)
        caption += (
            f' "{without_history}" hides each {task.query}\'s {task.target}s from the model, and'
            f' "{cold_targets}" ranks only those {task.target}s.'
        )
    if empty_slices := [name for name in map(_format_slice_name, runs[0].slices) if not user_counts[name]]:
        caption += f" n = 0: {', '.join(empty_slices)}."
    return SliceTable(means.reset_index(), user_counts, caption)


def _format_slice_name(key: str) -> str:
    return key.replace("_", " ")


def _slice_users(run: RunResult, metric_name: str, task: Task) -> dict[str, pd.Series]:
    """Returns the per-user values of each slice. NaN is a user outside it."""
    per_user = run.test.per_user
    lengths = per_user["history"]
    lower, upper = lengths.quantile([1 / 3, 2 / 3], interpolation="lower")
    user_masks = {
        f"history ≤ {lower}": lengths <= lower,
        f"history {lower + 1}–{upper}": lengths.between(lower, upper, "right"),
        f"history > {upper}": lengths > upper,
    }
    values = {name: per_user[metric_name].where(mask) for name, mask in user_masks.items()}
    if not task.prediction:
        values |= {
            f"{band} {task.target}s": per_user[f"{metric_name} on {band}"] for band in POPULARITY_BANDS
        }
    for key, result in run.slices.items():
        values[_format_slice_name(key)] = result.per_user[metric_name] if result else pd.Series(dtype=float)
    return values
