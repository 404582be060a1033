"""Grid and random search on the validation split, for `sweep` and for `compare --trials`."""

import dataclasses
import itertools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from listrec_jax._internal.logs import logger
from listrec_jax.config import check_training_config, load_config
from listrec_jax.config.blends import is_blend
from listrec_jax.config.overrides import expand_key
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.splits import Split
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.evaluation.metric_registry import is_lower_better
from listrec_jax.experiments import blending, fitting, inputs, resuming
from listrec_jax.experiments.members import MemberTrainer
from listrec_jax.models import registry
from listrec_jax.storage import files, mirror
from listrec_jax.storage.files import JsonObject

type Grid = Mapping[str, Sequence[object]]
type Ranges = Mapping[str, tuple[float | str, float | str]]

HISTORY_FILENAME = "trials.json"
BEST_CONFIG_FILENAME = "best.json"
_MAX_DRAWS_PER_TRIAL = 20  # A small search space has fewer distinct points than trials.


class SearchResult(NamedTuple):
    trials: pd.DataFrame  # One row per trial, the best first. The index is that of the points.
    best_point: JsonObject
    best_config: ConfigDict


@dataclasses.dataclass(frozen=True)
class _History:
    """The content of trials.json."""

    data: dict[str, str]
    settings: JsonObject
    trials: dict[str, JsonObject]  # The result of each finished trial, by its settings as JSON.


def run_search(
    config: ConfigDict, points: Sequence[JsonObject], dataset: Dataset, split: Split, directory: Path
) -> SearchResult:
    """Runs the trials that `directory` does not hold yet, and writes their table and the best config."""
    history = read_history(directory) or _History(
        dataset.fingerprint, resuming.get_resume_settings(config), trials={}
    )
    resuming.check_same_data(directory, history.data, dataset.fingerprint, history.settings)
    config = resuming.get_resume_config(directory, history.settings, config)
    rows = []
    for point in points:
        trial_key = json.dumps(point, sort_keys=True)
        if trial_key not in history.trials:
            history.trials[trial_key] = _run_trial(load_config(config, point), dataset, split)
            logger.info("%s: %s", point, history.trials[trial_key])
            files.write_json(directory / HISTORY_FILENAME, dataclasses.asdict(history))
            mirror.upload_changes()
        rows.append(point | history.trials[trial_key])

    table = _sort_trials(pd.DataFrame(rows), config)
    best_point = points[table.index[0]]
    best_config = load_config(config, best_point)
    files.write_table(directory / "trials.csv", table)
    files.write_json(directory / BEST_CONFIG_FILENAME, best_config.to_dict())
    return SearchResult(table, best_point, best_config)


def list_declared_points(
    config: ConfigDict, trial_count: int, fixed_keys: Collection[str]
) -> list[JsonObject]:
    """Returns the config's own values, and then random points of its model's `search_space`.

    A setting in `fixed_keys` is not searched. The result is empty if no setting is left.
    """
    if is_blend(config):
        return []
    space = registry.get_model_class(config.model.name).search_space
    space = space.filter_settings(lambda name: f"model.{name}" not in fixed_keys)
    grid = {f"model.{name}": values for name, values in space.grid.items()}
    ranges = {f"model.{name}": bounds for name, bounds in space.ranges.items()}
    if not (grid or ranges):
        return []
    sampled_points = list_points(config, grid, ranges, trial_count)
    own_point = {key: config[key] for key in sampled_points[0]}
    return [own_point, *(point for point in sampled_points if point != own_point)][:trial_count]


def list_changed_settings(config: ConfigDict) -> set[str]:
    """Returns the keys of the `model` section whose values differ from the model's defaults."""
    defaults = {} if is_blend(config) else registry.get_default_settings(config.model.name)
    return {f"model.{name}" for name, value in config.model.items() if defaults.get(name, value) != value}


def read_history(directory: Path) -> _History | None:
    """Returns the history of the sweep in `directory`, or None if it has no trials.json of a sweep."""
    try:
        return _History(**files.read_json(directory / HISTORY_FILENAME))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def _get_metric_column(config: ConfigDict) -> str:
    return f"validation {config.eval.select}"


def _run_trial(config: ConfigDict, dataset: Dataset, split: Split) -> JsonObject:
    try:
        check_training_config(config)
        evaluator = fitting.make_evaluator(split, dataset.catalog, config)
        trainer = MemberTrainer(config, inputs.list_suitable_members(config, dataset), split.train, evaluator)
        train_states = trainer.fit_members().train_states
        selection, metrics = blending.select_members(config, train_states, evaluator, None)
    except ListrecError as error:  # A trial that diverges, for example, does not end the search.
        return {"failed": str(error)}
    return {
        _get_metric_column(config): metrics[config.eval.select],
        "rounds": next(iter(selection.rounds.values())),
        "seconds": sum(train_state.seconds for train_state in train_states.values()),
    }


def _sort_trials(table: pd.DataFrame, config: ConfigDict) -> pd.DataFrame:
    if _get_metric_column(config) not in table:
        raise UnsupportedError(f"every trial failed: {table['failed'][0]}")
    return table.sort_values(
        _get_metric_column(config), ascending=is_lower_better(config.eval.select), kind="stable"
    )


def list_points(config: ConfigDict, grid: Grid, ranges: Ranges, trial_count: int | None) -> list[JsonObject]:
    """Returns the settings of each trial."""
    choices = {key: _parse_values(config, key, values) for key, values in grid.items()}
    bounds = {key: _parse_bounds(config, key, values) for key, values in ranges.items()}
    if not (choices or bounds):
        raise ListrecError("give a grid, a range or a number of trials")
    if (trial_count is None and bounds) or (trial_count is not None and trial_count < 1):
        raise ListrecError(f"a random search needs trials to be at least 1, got {trial_count}")
    grid_size = math.prod(map(len, choices.values()))
    if trial_count is None or (not bounds and trial_count >= grid_size):
        return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]

    rng = np.random.default_rng(config.seed)
    points: list[JsonObject] = []
    for _ in range(_MAX_DRAWS_PER_TRIAL * trial_count):
        point = {key: values[rng.integers(len(values))] for key, values in choices.items()}
        point |= {key: _sample_value(rng, low, high) for key, (low, high) in bounds.items()}
        if point not in points:
            points.append(point)
        if len(points) == trial_count:
            break
    return points


def _parse_values(config: ConfigDict, key: str, values: Sequence[object]) -> list[object]:
    """Returns the distinct `values`, converted to the type of the setting `key`."""
    if key.startswith(("data.", "eval.", "task")):
        raise ListrecError(f"{key} changes what is evaluated, so trials that differ in it are not comparable")
    if not len(values):
        raise ListrecError(f"there are no values to try for {key}")
    full_key = (expand_key(config, key) or [key])[0]
    return list(dict.fromkeys(load_config(config, {key: value})[full_key] for value in values))


def _parse_bounds(config: ConfigDict, key: str, values: Sequence[object]) -> tuple[float, float]:
    bounds = _parse_values(config, key, values)
    low, high = bounds[0], bounds[-1]
    if not (
        isinstance(low, int | float) and isinstance(high, int | float) and -math.inf < low <= high < math.inf
    ):
        raise ListrecError(f"the range of {key} must be two finite numbers in increasing order, got {values}")
    return low, high


def _sample_value(rng: np.random.Generator, low: float, high: float) -> float:
    """Returns an integer if `low` is one, and otherwise a number with three significant digits."""
    value = low * (high / low) ** rng.random() if low > 0 else rng.uniform(low, high)
    return round(value) if isinstance(low, int) else float(f"{value:.3g}")
