"""What a comparison has measured, before it is aggregated."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from listrec_jax.evaluation.evaluator import EvaluationResult, Evaluator
from listrec_jax.storage.files import JsonObject


class RunResult(NamedTuple):
    """One model with one seed."""

    label: str
    seed: int
    metrics: JsonObject  # The run's metrics.json.
    test: EvaluationResult
    slices: Mapping[str, EvaluationResult | None]  # None for a slice without users.


class Tuning(NamedTuple):
    """The outcome of one model's search. Index 0 is the config's own settings."""

    trial_count: int = 1
    best_index: int = 0
    best_point: JsonObject = {}  # noqa: RUF012 (it is never modified)


class TableOptions(NamedTuple):
    """The arguments of `compare` that affect only its tables."""

    baseline: str | None
    metrics: Sequence[str]
    published: Mapping[str, Mapping[str, float]]
    note: str


@dataclasses.dataclass
class ComparisonResults:
    evaluator: Evaluator
    test_name: str
    popularity: RunResult  # For ratings, the biases.
    runs: list[RunResult] = dataclasses.field(default_factory=list)
    tunings: dict[str, Tuning] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
