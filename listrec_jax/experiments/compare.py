"""Compares several models on one split: tunes each with the same budget, and tests it over several seeds."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from listrec_jax._internal import forking
from listrec_jax._internal.logs import logger
from listrec_jax.config import Settings, check_config, check_training_config, load_config
from listrec_jax.config.loading import Configs
from listrec_jax.data.dataset import Dataset
from listrec_jax.errors import ListrecError, UnsupportedError, make_unknown_name_error
from listrec_jax.evaluation.evaluator import Evaluator, Ranker
from listrec_jax.experiments import comparison_configs, external, fitting, inputs, search, workdirs
from listrec_jax.experiments.training_run import complete_artifact
from listrec_jax.models.blend import build_stored_model
from listrec_jax.reporting.comparison import (
    Comparison,
    add_fold_table,
    build_comparison,
    write_comparison_tables,
)
from listrec_jax.reporting.comparison_results import ComparisonResults, RunResult, TableOptions, Tuning
from listrec_jax.storage import mirror, run_directory
from listrec_jax.storage.files import JsonObject
from listrec_jax.storage.output_directory import check_output_directory, list_visible_entries

DEFAULT_SEEDS = (0, 1, 2)
MARKER_FILENAME = ".listrec-comparison"
_RUNS_DIRECTORY, _TRIALS_DIRECTORY, _FOLDS_DIRECTORY = "models", "trials", "folds"


def compare(
    configs: Configs,
    data: inputs.DataLike = None,
    *,
    seeds: Sequence[int] = DEFAULT_SEEDS,
    trials: int = 1,
    folds: int = 1,
    baseline: str | None = None,
    metrics: Sequence[str] = (),
    rankings: Mapping[str, str | os.PathLike[str]] | None = None,
    published: Mapping[str, Mapping[str, float]] | None = None,
    workdir: workdirs.WorkdirLike = None,
    settings: Settings = None,
) -> Comparison:
    """Trains each config with each seed, without refitting, and tabulates the test metrics.

    Args:
        configs: names, files or loaded configs. The keys of a dict are their labels.
        data: a data set or a path. The default is what the configs name.
        trials: the number of settings that each model may try on validation: its own, and then random points
            of its `search_space`. The best is trained with each seed.
        folds: the number of splits by time, each one test period before the last. The tables are those of
            the latest, plus one with a column for each fold. An earlier fold's are in `folds/N`.
        baseline: the label against which the others are tested. The default is the best on validation.
        metrics: the columns of the tables, such as `["recall@20", "auc"]`. `p` belongs to the first.
        rankings: files with the rankings of other frameworks, by label; see `export`.
        published: figures from elsewhere to show beside the results, by label and then by metric. Name their
            source in the setting `report.note`.
        workdir: the output directory. If it holds a comparison, its finished trials and runs are reused.
        settings: values by dotted key. A `model.` setting applies to the configs that have it.
    """
    forking.check_usable("train", forking.JAX, forking.TENSORSTORE)
    settings, rankings, seeds = dict(settings or {}), rankings or {}, list(dict.fromkeys(seeds))
    has_slices = load_config("default", {"eval.slices": settings.pop("eval.slices", True)}).eval.slices
    if not (isinstance(folds, int) and folds >= 1) or (folds > 1 and rankings):
        raise ListrecError(f"folds must be an integer of at least 1, and 1 with rankings, got {folds!r}")
    if folds > 1:
        settings = {"data.split": "time"} | settings
    given_configs = comparison_configs.load_configs(configs, settings, data)
    model_configs = {
        label: inputs.record_data_source(config, data) for label, config in given_configs.items()
    }
    common_config = next(iter(model_configs.values()))
    options = TableOptions(baseline, _parse_metric_names(metrics), published or {}, common_config.report.note)
    _check_arguments(model_configs, rankings, seeds, trials, baseline)
    earlier_folds = range(common_config.data.fold + 1, common_config.data.fold + folds)
    for fold in earlier_folds:
        check_config(load_config(common_config, {"data.fold": fold}))

    dataset = inputs.load_dataset(next(iter(given_configs.values())), data)
    validator = _make_evaluator(common_config, dataset, options.metrics)
    tester = dataclasses.replace(validator, split=validator.split.tested)
    if trials > 1 and "validation" not in validator.split_names:
        raise ListrecError(f"trials needs validation data, but the split is {validator.split.description}")
    if baseline in model_configs:
        inputs.list_suitable_members(model_configs[baseline], dataset)
    rankers = {label: external.read_rankings(Path(path), dataset.catalog) for label, path in rankings.items()}

    with workdirs.open_workdir(workdir, "compare") as directory, _claim_directory(directory):
        runner = _Runner(dataset, validator, tester, directory, has_slices)
        results = ComparisonResults(tester, runner.test_name, runner.evaluate_fixed_ranker("popularity"))
        for label, config in model_configs.items():
            fixed_keys = comparison_configs.list_fixed_keys(config, model_configs.values(), settings)
            try:
                inputs.list_suitable_members(config, dataset)
                tuning = runner.tune_config(load_config(config, {"seed": seeds[0]}), trials, fixed_keys)
                results.runs += [runner.train_run(config, tuning, seed) for seed in seeds]
            except UnsupportedError as error:
                results.skipped[label] = str(error)
            else:
                results.tunings[label] = tuning
        results.runs += [runner.evaluate_fixed_ranker(label, ranker) for label, ranker in rankers.items()]
        if not results.runs or baseline in results.skipped:
            raise UnsupportedError("; ".join(results.skipped.values()))
        comparison = build_comparison(results, options, directory)
        earlier_comparisons = [
            compare(
                configs,
                data,
                seeds=seeds,
                trials=trials,
                baseline=baseline,
                metrics=metrics,
                workdir=directory / _FOLDS_DIRECTORY / str(fold),
                settings=settings | {"data.fold": fold, "eval.slices": has_slices},
            )
            for fold in earlier_folds
        ]
        comparison = add_fold_table(comparison, earlier_comparisons)
        write_comparison_tables(comparison, directory)
        if common_config.report.enabled:
            from listrec_jax.reporting import report

            report.write_comparison_report(directory, comparison, results.runs, dataset, common_config)
        return dataclasses.replace(comparison, workdir=mirror.get_location(directory))


def run_comparison_config(
    config: ConfigDict, data: inputs.DataLike, *, workdir: workdirs.WorkdirLike, settings: Settings
) -> Comparison:
    """Runs the comparison in `config.compare`. Its top-level keys are arguments of `compare`."""
    settings = dict(settings or {})
    defaults = {"seeds": DEFAULT_SEEDS, "trials": 1, "folds": 1, "baseline": "", "metrics": ("",)}
    overrides = {name: settings.pop(name, config.get(name, default)) for name, default in defaults.items()}
    arguments = load_config(ConfigDict(defaults), overrides)
    return compare(
        comparison_configs.load_members(config),
        data,
        seeds=arguments.seeds,
        trials=arguments.trials,
        folds=arguments.folds,
        baseline=arguments.baseline or None,
        metrics=arguments.metrics,
        published=dict(config.get("published", ())),
        workdir=workdir,
        settings=settings,
    )


@dataclasses.dataclass(frozen=True)
class _Runner:
    dataset: Dataset
    validator: Evaluator
    evaluator: Evaluator  # Of the test split.
    directory: Path
    has_slices: bool

    @property
    def test_name(self) -> str:
        return next(name for name in self.evaluator.split_names if name != "validation")

    def tune_config(self, config: ConfigDict, trial_count: int, fixed_keys: set[str]) -> Tuning:
        points = search.list_declared_points(config, trial_count, fixed_keys) if trial_count > 1 else []
        if len(points) < 2:
            return Tuning()
        logger.info("%s, %d trials", config.label, len(points))
        directory = self.directory / _TRIALS_DIRECTORY / workdirs.to_directory_name(config.label)
        result = search.run_search(config, points, self.dataset, self.validator.split, directory)
        return Tuning(len(points), int(result.trials.index[0]), result.best_point)

    def train_run(self, config: ConfigDict, tuning: Tuning, seed: int) -> RunResult:
        """Evaluates the stored model, so a finished run also gets metrics that were asked for later."""
        logger.info("%s, seed %d", config.label, seed)
        trial_suffix = f"-trial{tuning.best_index + 1}" if tuning.best_index else ""
        name = f"{workdirs.to_directory_name(config.label)}{trial_suffix}-{seed}"
        config = load_config(config, tuning.best_point | {"seed": seed})
        artifact = complete_artifact(config, self.dataset, self.directory / _RUNS_DIRECTORY / name)
        ranker = fitting.make_ranker(build_stored_model(artifact.settings, artifact.data), artifact.state)
        test = fitting.evaluate_split(self.evaluator, ranker, self.test_name)
        slices = self.evaluator.evaluate_cold_start_slices(ranker, self.test_name) if self.has_slices else {}
        return RunResult(config.label, seed, artifact.metrics, test, slices)

    def evaluate_fixed_ranker(self, label: str, ranker: Ranker | None = None) -> RunResult:
        """Evaluates a file of rankings, or else popularity. A file cannot answer the cold-start slices."""
        results = {}
        for name in self.validator.split_names:
            evaluator = self.validator if name == "validation" else self.evaluator
            results[name] = fitting.evaluate_split(
                evaluator, ranker or fitting.make_baseline_ranker(evaluator), name
            )
        metrics: JsonObject = {name: result.means for name, result in results.items()}
        return RunResult(label, 0, metrics, results[self.test_name], {})


def _parse_metric_names(metrics: Sequence[str]) -> list[str]:
    names = metrics.split(",") if isinstance(metrics, str) else metrics
    return list(dict.fromkeys(filter(None, map(str.strip, names))))


def _check_arguments(
    configs: dict[str, ConfigDict],
    rankings: Mapping[str, object],
    seeds: list[int],
    trials: int,
    baseline: str | None,
) -> None:
    if duplicate_labels := configs.keys() & rankings.keys():
        raise ListrecError(f"a config and a file of rankings are both called {duplicate_labels.pop()!r}")
    if baseline is not None and baseline not in (labels := [*configs, *rankings]):
        raise make_unknown_name_error("baseline", baseline, labels)
    if not (isinstance(trials, int) and trials >= 1):
        raise ListrecError(f"trials must be an integer of at least 1, got {trials!r}")
    if not seeds:
        raise ListrecError("seeds is empty; give at least one seed")
    for seed in seeds:
        check_training_config(load_config(next(iter(configs.values())), {"seed": seed}))


def _make_evaluator(config: ConfigDict, dataset: Dataset, metric_names: Sequence[str]) -> Evaluator:
    """Returns the evaluator of all runs, with the cutoffs of `metric_names` added. Checks those names."""
    cutoffs = [int(cutoff) for name in metric_names if (cutoff := name.partition("@")[2]).isdecimal()]
    config = load_config(config, {"eval.ks": sorted({*config.eval.ks, *cutoffs})})
    check_config(config)
    split = inputs.make_split(config, dataset)
    evaluator = fitting.make_evaluator(split, dataset.catalog, config)
    if not set(evaluator.split_names) - {"validation"}:
        raise ListrecError(f"there is nothing to compare on; the split is {split.description}")
    for name in metric_names:
        if name not in evaluator.list_reported_metrics():
            raise make_unknown_name_error("metric", name, evaluator.list_reported_metrics())
    return evaluator


@contextlib.contextmanager
def _claim_directory(directory: Path) -> Iterator[None]:
    check_output_directory(directory, is_resumable=_is_comparison_directory(directory))
    with run_directory.lock_directory(directory):
        (directory / MARKER_FILENAME).touch()
        yield


def _is_comparison_directory(directory: Path) -> bool:
    if (directory / MARKER_FILENAME).exists():
        return True
    # A format 1 comparison has no marker.
    runs = list_visible_entries(directory / _RUNS_DIRECTORY)
    has_only_runs = bool(runs) and all((run / run_directory.HEADER_FILENAME).is_file() for run in runs)
    return has_only_runs and (directory / run_directory.LOCK_FILENAME).exists()
