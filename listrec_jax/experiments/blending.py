"""Chooses, on validation, which trained members make up a run's model, and with what weights and offsets."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
from ml_collections import ConfigDict

from listrec_jax._internal import distributed
from listrec_jax.config.blends import get_blend_config, is_blend, list_member_configs
from listrec_jax.data.interactions import Feedback
from listrec_jax.evaluation.evaluator import Evaluator
from listrec_jax.evaluation.metric_registry import format_metric_name, is_lower_better
from listrec_jax.experiments import fitting
from listrec_jax.models import blend, blend_weights, calibration, operations, registry
from listrec_jax.models.base import Model
from listrec_jax.models.calibration import GROUP_COUNT, NO_OFFSETS, OFFSET_NAMES
from listrec_jax.storage.files import JsonObject
from listrec_jax.training.loop import RoundMetrics, TrainState
from listrec_jax.types import PyTree

METRICS_KEY = "blend"
# Validation may have no user who has only friends or attributes. A member that can score them stays anyway.
PROFILE_MEMBER_WEIGHT = 1e-4


@dataclasses.dataclass(frozen=True)
class Selection:
    """All that validation chose. With it, the same model can be fitted on other data."""

    weights: dict[str, float]  # By the label of a member. The first is 1.
    rounds: dict[str, int]
    offsets: Sequence[float] = NO_OFFSETS

    @classmethod
    def from_metrics(cls, metrics: JsonObject, config: ConfigDict) -> Self:
        if METRICS_KEY in metrics:
            return cls(**metrics[METRICS_KEY])
        return cls({config.model.name: 1.0}, {config.model.name: metrics["best_round"]})

    def to_metrics(self, config: ConfigDict) -> JsonObject:
        return {METRICS_KEY: dataclasses.asdict(self)} if is_blend(config) or any(self.offsets) else {}

    def join_states(
        self, config: ConfigDict, data: Feedback, train_states: Mapping[str, TrainState]
    ) -> tuple[JsonObject, PyTree]:
        """Returns the settings and the state to store."""
        configs = list_member_configs(config)
        members = {
            label: blend.StoredMember(configs[label].model.to_dict(), train_states[label].best_state, weight)
            for label, weight in self.weights.items()
        }
        first = next(iter(members.values()))
        if self.to_metrics(config) and operations.has_additive_scores(
            registry.build_model(first.settings, data)
        ):
            return blend.join_members(members, self.offsets)
        return dict(first.settings), first.state


def get_offsets(metrics: RoundMetrics) -> list[float]:
    return [metrics.get(name, 0.0) for name in OFFSET_NAMES]


def make_calibrated_metrics(
    model: Model, evaluator: Evaluator, initial_offsets: Sequence[float]
) -> Callable[[PyTree, Sequence[RoundMetrics]], RoundMetrics]:
    """Returns `Validation.compute_metrics` with offsets, which it chooses in rounds 1, 4, 16, …."""
    members = {model.name: blend.Member(model.data, model)}

    def compute_metrics(state: PyTree, curve: Sequence[RoundMetrics]) -> RoundMetrics:
        prepared, round_number = {model.name: fitting.prepare_state(model, state)}, len(curve) + 1
        calibrated = blend.Blend(model.data, members, get_offsets(curve[-1]) if curve else initial_offsets)
        if round_number.bit_count() == 1 and round_number.bit_length() % 2 == 1:
            calibrated = _tune_blend(
                calibrated, prepared, evaluator, calibrates=True, needs_significance=True
            )
        ranker = fitting.make_prepared_ranker(calibrated, prepared)
        offsets = dict(zip(OFFSET_NAMES, calibrated.offsets, strict=True)) if any(calibrated.offsets) else {}
        return fitting.evaluate_split(evaluator, ranker, "validation").means | offsets

    return compute_metrics


def _tune_blend(
    model: blend.Blend, prepared: PyTree, evaluator: Evaluator, *, calibrates: bool, needs_significance: bool
) -> blend.Blend:
    """Returns `model` with the weights and offsets that suit the validation split."""
    histories, mask, ground_truth, _ = evaluator.select_users("validation")
    groups = calibration.assign_groups(model.data.popularity)
    adjustable_groups = (
        calibration.find_adjustable_groups(groups, mask, ground_truth) if calibrates else np.arange(0)
    )
    rows = np.flatnonzero(model.has_usable_history(histories))
    if not (len(rows) and (len(adjustable_groups) or len(model.members) > 1)):
        return model
    histories, mask, ground_truth = histories.take_rows(rows), mask.take_rows(rows), ground_truth[rows]
    all_scores = [
        dataclasses.replace(member, weight=1).score(prepared[label], histories)
        for label, member in model.members.items()
    ]
    pool = blend_weights.collect_candidates(all_scores, mask, ground_truth, groups)
    initial = np.array([*(member.weight for member in model.members.values()), *model.offsets])
    chosen = blend_weights.choose_weights(
        pool, initial, adjustable_groups, needs_significance=needs_significance
    )
    weights = [float(f"{distributed.broadcast_from_leader(weight):.3g}") for weight in chosen.tolist()]
    members = {
        label: dataclasses.replace(member, weight=weight)
        for (label, member), weight in zip(model.members.items(), weights, strict=False)
        if weight
    }
    return blend.Blend(model.data, members, weights[-GROUP_COUNT:])


def select_members(
    config: ConfigDict,
    train_states: Mapping[str, TrainState],
    evaluator: Evaluator,
    previous: Selection | None,
) -> tuple[Selection, RoundMetrics]:
    """Returns the selection and its validation metrics. It starts from `previous`, or the best member."""
    settings, data, metric_name = get_blend_config(config), evaluator.split.train, config.eval.select
    rounds = {label: train_state.best_round for label, train_state in train_states.items()}
    if previous and not previous.weights.keys() <= train_states.keys():
        previous = None
    if "validation" not in evaluator.split_names:
        labels = list(rounds)[:1] if settings.select_members else rounds
        weights = previous.weights if previous else dict.fromkeys(labels, 1.0)
        offsets = previous.offsets if previous else NO_OFFSETS
        return Selection(weights, {label: rounds[label] for label in weights}, offsets), {}

    values = {label: train_state.best_metrics[metric_name] for label, train_state in train_states.items()}
    find_best = min if is_lower_better(metric_name) else max
    weights = previous.weights if previous else {find_best(values, key=values.__getitem__): 1.0}
    first_label = next(iter(weights))
    metrics = train_states[first_label].best_metrics
    configs = list_member_configs(config)
    models = {label: registry.build_model(configs[label].model, data) for label in weights | rounds}
    members = {
        label: blend.Member(data, model, weights.get(label, 0.0))
        for label, model in models.items()
        if operations.has_additive_scores(model)
    }
    if len(members) < 2 or first_label not in members:
        return Selection(
            {first_label: 1.0}, {first_label: rounds[first_label]}, get_offsets(metrics)
        ), metrics

    model = blend.Blend(data, members, get_offsets(metrics))
    prepared = model.prepare_state({label: train_states[label].best_state for label in members})
    needs_significance = settings.select_members or previous is not None
    model = _tune_blend(
        model, prepared, evaluator, calibrates=settings.calibration, needs_significance=needs_significance
    )
    if len(model.members) > 1 or model.offsets != get_offsets(metrics):
        metrics = fitting.evaluate_split(
            evaluator, fitting.make_prepared_ranker(model, prepared), "validation"
        ).means
    weights = {label: member.weight for label, member in model.members.items()}
    readers = [
        label for label in members if np.any(operations.find_usable_profiles(models[label], data.profiles))
    ]
    if readers and weights.keys().isdisjoint(readers):
        weights[readers[0]] = PROFILE_MEMBER_WEIGHT
    return Selection(weights, {label: rounds[label] for label in weights}, model.offsets), metrics


def describe_selection(
    selection: Selection, train_states: Mapping[str, TrainState], metrics: RoundMetrics, metric_name: str
) -> str:
    """Returns one sentence on what was chosen, and why."""
    terms = [label if weight == 1 else f"{weight:g} × {label}" for label, weight in selection.weights.items()]
    terms += ["an offset for the least popular"] if any(selection.offsets) else []
    if metric_name not in metrics:
        return f"{' + '.join(terms)}, since there is no validation data to choose by"
    values = {label: train_state.best_metrics[metric_name] for label, train_state in train_states.items()}
    labels = sorted(values, key=values.__getitem__, reverse=not is_lower_better(metric_name))
    alone = ", ".join(f"{label} {values[label]:.4f}" for label in labels)
    value = f"{format_metric_name(metric_name)} is {metrics[metric_name]:.4f}"
    return f"{' + '.join(terms)}: its validation {value}; alone, {alone}"
