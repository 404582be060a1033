"""The training loop: it runs rounds, validates each, keeps the best state and stops early."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np

from listrec_jax._internal import distributed, parallel
from listrec_jax.training.divergence import check_parameter_bounds
from listrec_jax.types import Key, PyTree, Scalar

FORECAST_ROUNDS = 3

type RoundMetrics = dict[str, float]
"""A round's number (`round`), its training diagnostics and its validation metrics."""

type Advance = Callable[[Key, PyTree], tuple[PyTree, Mapping[str, Scalar]]]
"""Returns the next state and the round's diagnostics. It must not modify or donate its input."""


@dataclasses.dataclass(frozen=True)
class TrainState:
    """The progress of training. A round's key depends only on its number, so this is enough to resume."""

    state: PyTree  # After the latest round.
    best_state: PyTree = None  # After `best_round`, without optimizer state.
    round: int = 0
    best_round: int = 0
    curve: tuple[RoundMetrics, ...] = ()
    seconds: float = 0.0  # Of training and validation.

    @property
    def best_metrics(self) -> RoundMetrics:
        return self.curve[self.best_round - 1]


@dataclasses.dataclass(frozen=True)
class Validation:
    """How to evaluate a state, and when to stop early."""

    # It gets a state and the metrics of the earlier rounds.
    compute_metrics: Callable[[PyTree, Sequence[RoundMetrics]], Mapping[str, float]]
    metric_name: str
    patience: int
    min_relative_gain: float = 0.0
    is_lower_better: bool = False
    # Training stops if `FORECAST_ROUNDS` more like the last would stay below it.
    min_forecast: float = -np.inf

    def get_value(self, metrics: RoundMetrics) -> float:
        """Returns the metric, negated if lower values are better."""
        return -metrics[self.metric_name] if self.is_lower_better else metrics[self.metric_name]

    def should_stop_early(self, curve: Sequence[RoundMetrics]) -> bool:
        """Returns whether the last `patience` rounds together gained at most `min_relative_gain`."""
        values = [self.get_value(metrics) for metrics in curve]
        if (
            len(values) > 1
            and max(values) + FORECAST_ROUNDS * max(values[-1] - values[-2], 0) < self.min_forecast
        ):
            return True
        earlier, recent = values[: -self.patience], values[-self.patience :]
        if not earlier:
            return False
        best = max(earlier)
        # A metric that is near its maximum of 1 cannot gain much relative to itself.
        return max(recent) <= best + self.min_relative_gain * min(abs(best), abs(1 - best))

    def is_best(self, metrics: RoundMetrics, curve: Sequence[RoundMetrics]) -> bool:
        """Returns whether `metrics` are better than those of every round in `curve`."""
        return all(self.get_value(metrics) > self.get_value(earlier) for earlier in curve)

    def evaluate_state(self, state: PyTree, curve: Sequence[RoundMetrics]) -> RoundMetrics:
        """Returns the metrics of `state`. All hosts get the same `metric_name`, so they stop together."""
        metrics = dict(self.compute_metrics(state, curve))
        metrics[self.metric_name] = distributed.broadcast_from_leader(metrics.get(self.metric_name, 0))
        return metrics


def iterate_rounds(
    key: Key,
    train_state: TrainState,
    advance: Advance,
    *,
    max_rounds: int,
    validation: Validation | None = None,
    strip_optimizer_state: Callable[[PyTree], PyTree] = lambda state: state,
) -> Iterator[TrainState]:
    """Continues from `train_state`, and yields the progress after each round.

    The state stays where `advance` puts it. Only scalars are copied to the host, and explicitly, so the loop
    runs under `jax.transfer_guard("disallow")`.

    Args:
        key: round n, counted from 1, gets `fold_in(key, n)`.
        advance: runs one round.
        validation: selects the best round and stops early. Without it, the latest round is the best.

    Raises:
        ListrecError: if the state or a diagnostic is not finite.
    """
    for round_number in range(train_state.round + 1, max_rounds + 1):
        if validation and validation.should_stop_early(train_state.curve):
            return
        start_time = time.perf_counter()
        round_key = jax.random.fold_in(key, jax.device_put(np.uint32(round_number)))
        state, diagnostics = advance(round_key, train_state.state)
        check_parameter_bounds(state, limit=np.inf)
        diagnostics = parallel.copy_to_host(dict(diagnostics))
        check_parameter_bounds(diagnostics, limit=np.inf)
        metrics = {"round": round_number} | {name: float(value) for name, value in diagnostics.items()}
        if validation:
            metrics |= validation.evaluate_state(state, train_state.curve)

        is_best = validation is None or validation.is_best(metrics, train_state.curve)
        train_state = TrainState(
            state=state,
            best_state=strip_optimizer_state(state) if is_best else train_state.best_state,
            round=round_number,
            best_round=round_number if is_best else train_state.best_round,
            curve=(*train_state.curve, metrics),
            seconds=train_state.seconds + time.perf_counter() - start_time,
        )
        yield train_state
