"""The `sweep` command. Trials use only the validation split, and only the best trial is tested."""

import dataclasses
from pathlib import Path

import pandas as pd

from listrec_jax._internal import forking
from listrec_jax._internal.buckets import BucketPath
from listrec_jax.config import ConfigLike, Settings, check_training_config, load_config
from listrec_jax.config.loading import get_label
from listrec_jax.errors import ListrecError
from listrec_jax.experiments import fitting, inputs, search, workdirs
from listrec_jax.experiments.training_run import complete_run
from listrec_jax.serving.recommender import Recommender
from listrec_jax.storage import mirror, run_directory
from listrec_jax.storage.output_directory import check_output_directory


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The result of `sweep`."""

    trials: pd.DataFrame  # One row per trial, the best first.
    winner: Recommender
    best_config: Path | BucketPath


def sweep(
    config: ConfigLike,
    data: inputs.DataLike = None,
    *,
    grid: search.Grid | None = None,
    ranges: search.Ranges | None = None,
    trials: int | None = None,
    workdir: workdirs.WorkdirLike = None,
    settings: Settings = None,
) -> Sweep:
    """Tries every point of `grid`, or `trials` random points, and trains the best as a full run.

    With `trials` alone, it searches the model's `search_space`, except for the settings that were changed.

    Args:
        grid: the values to try, by dotted key.
        ranges: (low, high) by dotted key. Sampling is log-uniform if low > 0, and uniform otherwise.
        workdir: the output directory. If it holds a sweep, its finished trials are reused.
    """
    forking.check_usable("train", forking.JAX, forking.TENSORSTORE)
    config = inputs.record_data_source(given_config := load_config(config, settings), data)
    check_training_config(config)
    if config.hosts.enabled:
        raise ListrecError("a sweep runs on one host, so hosts.enabled must be false")
    if grid or ranges or trials is None:
        points = search.list_points(config, grid or {}, ranges or {}, trials)
    else:
        points = search.list_declared_points(
            config, trials, {*search.list_changed_settings(config), *(settings or ())}
        )
    if not points:
        raise ListrecError(
            f"{config.model.name} declares no further setting to search; give a grid or a range"
        )
    if config.train.init_from or "train.init_from" in points[0]:
        raise ListrecError("a sweep trains every trial from scratch, so train.init_from must not be set")

    dataset = inputs.load_dataset(given_config, data)
    inputs.list_suitable_members(config, dataset)
    split = inputs.make_split(config, dataset)
    if "validation" not in fitting.make_evaluator(split, dataset.catalog, config).split_names:
        raise ListrecError(f"a sweep needs validation data, but the split is {split.description}")

    with workdirs.open_workdir(workdir, f"sweep-{get_label(config)}") as directory:
        check_output_directory(directory, is_resumable=search.read_history(directory) is not None)
        with run_directory.lock_directory(directory):
            table, best_point, best_config = search.run_search(config, points, dataset, split, directory)
            description = "-".join(f"{key.rpartition('.')[2]}={value}" for key, value in best_point.items())
            winner = complete_run(
                best_config, dataset, directory / f"winner-{workdirs.to_directory_name(description)}"
            )
        return Sweep(
            table.reset_index(drop=True), winner, mirror.get_location(directory / search.BEST_CONFIG_FILENAME)
        )
