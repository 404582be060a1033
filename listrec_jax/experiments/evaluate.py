"""The `evaluate` command: the metrics of a finished run on the pairs that it has never seen."""

import dataclasses
import os

import numpy as np
import pandas as pd
from ml_collections import ConfigDict
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.buckets import to_location
from listrec_jax.config import Settings, check_config, load_config
from listrec_jax.data import splits
from listrec_jax.data.dataset import Dataset
from listrec_jax.errors import ListrecError
from listrec_jax.experiments import fitting, inputs
from listrec_jax.experiments.restrictions import restrict_dataset
from listrec_jax.experiments.stored_ranker import make_stored_ranker
from listrec_jax.experiments.unseen_pairs import MatchedRun
from listrec_jax.storage import run_directory
from listrec_jax.storage.files import JsonObject
from listrec_jax.storage.finished_run import FinishedRun
from listrec_jax.storage.live_directory import SourceRun
from listrec_jax.storage.log.reconciliation import Tables, reconcile_tables
from listrec_jax.storage.log_access import use_store

_ALL_PAIRS, _KNOWN_PAIRS = "unseen", "known"


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        metrics: As in `metrics.json`, for one split named `unseen`. Its one slice leaves out the users and
            lists that the run does not know.
        per_user: Each evaluated user's metrics on the `unseen` split.
    """

    metrics: JsonObject
    per_user: pd.DataFrame


def evaluate(
    workdir: str | os.PathLike[str],
    data: inputs.DataLike = None,
    *,
    settings: Settings = None,
    store: str | None = None,
) -> Evaluation:
    """Evaluates a run on the follows in `data` that neither it nor a run that it started from has seen.

    Each user is ranked from the history that the run was trained on, so no new follow is an input. A user
    whom the run does not know gets popular lists, and a follow of a list that it does not know is a miss.
    In data without follows, the ground truth is the lists that contain a user's unseen items.

    Args:
        workdir: a run directory or a live directory.
        data: a data set or a path. The default is what the run's config names.
        settings: `data.` and `eval.` values that override the run's, such as `{"eval.ks": [5, 50]}`.
        store: the database of the log; see `load`.
    """
    with use_store(store):
        source = SourceRun.load(to_location(workdir, "workdir"))
    run = source.run
    config = _load_run_config(run, dict(settings or {}))
    dataset = inputs.load_dataset(config, data)
    tables = Tables.from_dataset(dataset)
    dataset = restrict_dataset(
        dataset, [*source.entries, *reconcile_tables(source.entries, (), run.get_tables(0), tables)]
    )
    matched, task = MatchedRun(run, dataset.catalog), dataset.catalog.task
    split = _make_unseen_split(matched, dataset)
    evaluator = fitting.make_evaluator(split, dataset.catalog, config)
    if _ALL_PAIRS not in evaluator.split_names:
        raise ListrecError(
            f"the data has no pair of a recommendable {task.target} that {workdir} has not been trained on; "
            "set data.path to newer data"
        )

    ranker = make_stored_ranker(matched)
    result = fitting.evaluate_split(evaluator, ranker, _ALL_PAIRS)
    popularity = fitting.evaluate_split(evaluator, fitting.make_baseline_ranker(evaluator), _ALL_PAIRS)
    slices = {}
    if _KNOWN_PAIRS in evaluator.split_names:
        known_result = fitting.evaluate_split(evaluator, ranker, _KNOWN_PAIRS)
        slices[f"known_{task.query}s_and_{task.target}s"] = known_result.means
    metrics = {
        "model": run.artifact.metrics["model"],
        "task": task.name,
        "split": split.description,
        _ALL_PAIRS: result.means,
        "popularity": {_ALL_PAIRS: {name: popularity.means[name] for name in result.means}},
        "slices": slices,
    }
    return Evaluation(metrics, result.per_user)


def _load_run_config(run: FinishedRun, settings: JsonObject) -> ConfigDict:
    for key in settings:
        if not key.startswith(("data.", "eval.")):
            raise ListrecError(f"evaluate takes only data. and eval. settings, got {key}")
    if settings.keys() & {"data.path", "data.name"}:
        settings = {
            "data.path": None,
            "data.name": None,
            "data.in_memory": False,
            "data.exported_at": None,
        } | settings
    config = load_config(run.directory.path / run_directory.CONFIG_FILENAME, settings)
    check_config(config)
    return config


def _make_unseen_split(matched: MatchedRun, dataset: Dataset) -> splits.Split:
    """Returns the run's training data in the indices of `dataset`, with the unseen pairs as ground truth."""
    mapping, list_count, task = matched.mapping, len(dataset.catalog.lists), dataset.catalog.task
    train = dataclasses.replace(
        splits.build_feedback(dataset),
        follows=matched.trained_follows,
        consumed=matched.trained_consumed,
        popularity=mapping.lists.map_table(matched.run.artifact.data.popularity, np.zeros(list_count, int)),
    )
    unseen = matched.select_unseen_targets(dataset)
    if splits.has_followers(dataset):
        ground_truth, unit = unseen, task.pairs
    else:
        ground_truth, unit = (
            splits.derive_ground_truth(unseen, train, splits.get_dislikes(dataset)),
            "consumed items",
        )
    known = _select_known_pairs(matched, ground_truth)
    description = (
        f"the {unseen.nnz:,} {unit} that the run has not been trained on, "
        f"by {np.count_nonzero(csr.count_per_row(unseen)):,} {task.query}s"
    )
    ground_truths, held_out_pairs = {_ALL_PAIRS: ground_truth, _KNOWN_PAIRS: known}, {}
    if task.prediction:
        ratings = dataset.follows
        is_held_out = {
            name: pairs[ratings.users, ratings.targets] > 0 for name, pairs in ground_truths.items()
        }
        held_out_pairs = {name: ratings.select_rows(rows) for name, rows in is_held_out.items()}
        # The baseline is fitted on the ratings of the run, since `dataset` may have only new ones.
        trained_ratings = mapping.map_follows(matched.run.artifact.data.follow_values)
        train = dataclasses.replace(
            train, follow_values=trained_ratings, follow_times=None, follow_context=None
        )
    return splits.Split(
        train,
        ground_truths,
        description,
        held_out_pairs=held_out_pairs,
        hidden_lists=splits.get_dislikes(dataset),
    )


def _select_known_pairs(matched: MatchedRun, pairs: csr_array) -> csr_array:
    has_known_user = csr.repeat_per_entry(pairs, matched.mapping.users.is_matched)
    return csr.filter_entries(pairs, has_known_user & matched.mapping.lists.is_matched[pairs.indices])
