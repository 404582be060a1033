"""The sentences that open a report: whether a model is better than popularity, and by how much."""

import math
from typing import NamedTuple

from listrec_jax.data.tasks import Task
from listrec_jax.evaluation.metric_registry import format_metric_name, is_lower_better
from listrec_jax.evaluation.significance import CONFIDENCE_LEVEL, MeanEstimate
from listrec_jax.reporting.tables import format_interval, format_number, format_p_value


class Verdict(NamedTuple):
    headline: str
    details: str


def describe_gain(
    label: str, metric_name: str, baseline_value: float, gain: MeanEstimate, user_count: int, task: Task
) -> Verdict:
    """Returns the verdict on the model `label`, whose metric exceeds popularity's by `gain`."""
    baseline = "the biases alone" if task.prediction else task.baseline
    if gain.p >= 1 - CONFIDENCE_LEVEL:
        relation = "is not significantly different from"
    else:
        relation = "is better than" if (gain.mean < 0) == is_lower_better(metric_name) else "is worse than"
    value = format_number(baseline_value + gain.mean)
    details = f"{format_metric_name(metric_name)} is {value}, against {format_number(baseline_value)}"
    if baseline_value > 0 and gain.mean:
        details += f" ({gain.mean / baseline_value:+.1%})"
    if gain.mean and not math.isnan(gain.low):
        details += (
            f". The difference is {gain.mean:+.4f}, with a {CONFIDENCE_LEVEL:.0%} confidence interval of "
            f"{format_interval(gain.low, gain.high)} (p {format_p_value(gain.p, prefix='= ')})"
        )
    return Verdict(f"{label} {relation} {baseline}", f"{details}, over {user_count:,} {task.query}s.")
