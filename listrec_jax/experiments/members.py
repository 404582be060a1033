"""Trains the members of a config, one after another. The config of one model has one member."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ml_collections import ConfigDict

from listrec_jax._internal import parallel
from listrec_jax._internal.logs import logger
from listrec_jax.config.blends import get_blend_config, is_blend
from listrec_jax.data.interactions import Feedback
from listrec_jax.errors import UnsupportedError
from listrec_jax.evaluation.evaluator import Evaluator
from listrec_jax.evaluation.metric_registry import is_lower_better
from listrec_jax.experiments import blending, fitting
from listrec_jax.experiments.updating import StageStart, Update
from listrec_jax.models import operations, registry
from listrec_jax.models.base import Model
from listrec_jax.models.calibration import NO_OFFSETS
from listrec_jax.training.loop import TrainState, Validation

MIN_FORECAST_FRACTION = 0.75  # Of the best metric so far. With `select_members`, a slower member stops.

type TrainStates = dict[str, TrainState]


class MemberFits(NamedTuple):
    train_states: TrainStates  # By label. Each has only its best state, on the host.
    retrain_reason: str | None  # Why the run of `train.init_from` supplied no state.


@dataclasses.dataclass(frozen=True, eq=False)
class MemberTrainer:
    """Trains on `data`: until `evaluator` stops each member, or else for its `round_counts`."""

    config: ConfigDict
    member_configs: Mapping[str, ConfigDict]
    data: Feedback
    evaluator: Evaluator | None = None
    round_counts: Mapping[str, int] | None = None
    update: Update | None = None

    def fit_members(
        self, resumed: TrainStates | None = None, on_round: Callable[[TrainStates], None] = lambda _: None
    ) -> MemberFits:
        """`on_round` gets the states of the finished members and, last, that of the current one.

        `resumed` is such an argument. It is emptied, which frees its states.
        """
        resumed = resumed if resumed is not None else {}
        finished: TrainStates = {}
        reasons, errors = [], []
        for label in self.round_counts or self.member_configs:
            try:
                start = self.start_member(label)
                if label in resumed and len(resumed) > 1:
                    finished[label] = resumed.pop(label)
                else:
                    finished[label] = self.fit_member(label, start, resumed, finished, on_round)
                reasons.append(start.retrain_reason)
            except UnsupportedError as error:
                if self.round_counts or not get_blend_config(self.config).select_members:
                    raise
                errors.append(str(error))
        if not finished:
            raise UnsupportedError("; ".join(errors))
        return MemberFits(finished, reasons[0] if all(reasons) else None)

    def start_member(self, label: str) -> StageStart:
        config = self.member_configs[label]
        model = registry.build_model(config.model, self.data)
        is_sum = is_blend(self.config) and not get_blend_config(self.config).select_members
        if is_sum and not operations.has_additive_scores(model):
            raise UnsupportedError(
                f"{model.name} does not rank by a score for each list, so cannot be blended"
            )
        return (
            self.update.start_stage(label, model, config)
            if self.update
            else StageStart(model, config.train.rounds)
        )

    def fit_member(
        self,
        label: str,
        start: StageStart,
        resumed: TrainStates,
        finished: TrainStates,
        on_round: Callable[[TrainStates], None],
    ) -> TrainState:
        config, model = self.member_configs[label], start.model
        learns_in_rounds = type(model).advance is not Model.advance
        if start.retrain_reason and self.evaluator and (learns_in_rounds or not is_blend(self.config)):
            logger.warning("training from scratch, not from train.init_from: %s", start.retrain_reason)
        train_state = (
            resumed.pop(label, None) or start.train_state or fitting.init_train_state(config, model.init)
        )
        if train_state.round and train_state.best_state is None:  # A checkpoint stores it once.
            train_state = dataclasses.replace(
                train_state, best_state=model.strip_optimizer_state(train_state.state)
            )
        max_rounds = self.round_counts[label] if self.round_counts else start.max_rounds
        rounds = fitting.run_rounds(
            model, config, max_rounds, self.make_validation(label, model, finished), train_state
        )
        for train_state in rounds:  # Rebinding the name frees the initial state.
            on_round(finished | {label: train_state})
        return dataclasses.replace(
            train_state, state=None, best_state=parallel.copy_to_host(train_state.best_state)
        )

    def make_validation(self, label: str, model: Model, finished: TrainStates) -> Validation | None:
        validation = self.evaluator and fitting.make_validation(
            model, self.member_configs[label], self.evaluator
        )
        if not (validation and self.evaluator):
            return None
        settings = get_blend_config(self.config)
        if settings.select_members and finished and not is_lower_better(validation.metric_name):
            best_value = max(validation.get_value(other.best_metrics) for other in finished.values())
            validation = dataclasses.replace(validation, min_forecast=MIN_FORECAST_FRACTION * best_value)
        if not (settings.calibration and operations.has_additive_scores(model)):
            return validation
        offsets = self.update.get_offsets(label) if self.update else NO_OFFSETS
        return dataclasses.replace(
            validation, compute_metrics=blending.make_calibrated_metrics(model, self.evaluator, offsets)
        )
