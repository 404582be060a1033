"""Connects a model, its config and an evaluator to the training loop."""

import functools
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from listrec_jax._internal import parallel
from listrec_jax.data.dataset import Catalog
from listrec_jax.data.splits import Split
from listrec_jax.errors import make_unknown_name_error
from listrec_jax.evaluation.evaluator import EvaluationResult, Evaluator, Ranker
from listrec_jax.evaluation.metric_registry import is_lower_better
from listrec_jax.evaluation.ratings import RatingEvaluator
from listrec_jax.models import operations
from listrec_jax.models.base import Model
from listrec_jax.models.hyperparameters import ModelConfig
from listrec_jax.models.popularity import Glb
from listrec_jax.models.ratings.base import RatingModel
from listrec_jax.models.ratings.clicks import ClickModel
from listrec_jax.serving.fallback import rank_with_fallback
from listrec_jax.training.loop import TrainState, Validation, iterate_rounds
from listrec_jax.types import Key, PyTree


def make_ranker(model: Model, state: PyTree) -> Ranker:
    """Returns the ranker that evaluates `model` at `state`."""
    return make_prepared_ranker(model, prepare_state(model, state))


def prepare_state(model: Model, state: PyTree) -> PyTree:
    """Returns what `model` scores from, given a training state."""
    return model.prepare_state(parallel.copy_to_host(model.strip_optimizer_state(state)))


def make_prepared_ranker(model: Model, prepared: PyTree) -> Ranker:
    predict = functools.partial(model.predict_ratings, prepared) if isinstance(model, RatingModel) else None
    return Ranker(
        functools.partial(rank_with_fallback, model, prepared), operations.scores_each_list(model), predict
    )


def make_evaluator(split: Split, catalog: Catalog, config: ConfigDict) -> Evaluator:
    return (RatingEvaluator if catalog.task.prediction else Evaluator)(split, catalog, config)


def make_baseline_ranker(evaluator: Evaluator) -> Ranker:
    """Returns what a run's metrics are shown beside: popularity or, for predictions, the biases."""
    data = evaluator.split.train
    bias_classes = [cls for cls in (RatingModel, ClickModel) if evaluator.catalog.task in cls.tasks]
    model = bias_classes[0](data, ModelConfig()) if bias_classes else Glb(data)
    return make_ranker(model, model.init(_make_key(evaluator.config)))


def evaluate_split(evaluator: Evaluator, ranker: Ranker, split_name: str) -> EvaluationResult:
    """Returns the result on one of `evaluator.split_names`, each of which has users to evaluate."""
    result = evaluator.evaluate_ranker(ranker, split_name)
    assert result is not None
    return result


def init_train_state(config: ConfigDict, init_state: Callable[[Key], PyTree]) -> TrainState:
    """Returns the progress before the first round."""
    start_time = time.perf_counter()
    return TrainState(init_state(_make_key(config)), seconds=time.perf_counter() - start_time)


def run_rounds(
    model: Model,
    config: ConfigDict,
    max_rounds: int,
    validation: Validation | None,
    train_state: TrainState | None = None,
) -> Iterator[TrainState]:
    """Trains `model` from `train_state`, or from its initial state, and yields after each round."""
    if train_state is None:
        train_state = init_train_state(config, model.init)
    progress_bar = tqdm(
        total=max_rounds, initial=train_state.round, desc=model.name, unit="round", leave=False, disable=None
    )
    rounds = iterate_rounds(
        _make_key(config),
        train_state,
        model.advance,
        max_rounds=max_rounds,
        validation=validation,
        strip_optimizer_state=model.strip_optimizer_state,
    )
    with progress_bar:
        for train_state in rounds:  # Rebinding the name frees the initial state.
            if validation:
                progress_bar.set_postfix(
                    {validation.metric_name: train_state.curve[-1][validation.metric_name]}
                )
            progress_bar.update()
            yield train_state


def _make_key(config: ConfigDict) -> Key:
    return jax.random.PRNGKey(jax.device_put(np.int32(config.seed)))


def make_validation(model: Model, config: ConfigDict, evaluator: Evaluator) -> Validation | None:
    """Returns how `config` validates `model`, or None if the split has no validation."""
    metric_names = evaluator.list_selectable_metrics(operations.scores_each_list(model))
    if config.eval.select not in metric_names:
        raise make_unknown_name_error("metric in eval.select", config.eval.select, metric_names)
    if "validation" not in evaluator.split_names:
        return None
    return Validation(
        lambda state, _: evaluate_split(evaluator, make_ranker(model, state), "validation").means,
        metric_name=config.eval.select,
        patience=config.train.patience,
        min_relative_gain=config.train.least_gain,
        is_lower_better=is_lower_better(config.eval.select),
    )
