"""Tests a run from scratch on equal terms with the live model.

Such a run is tested after training on 80% of the pairs, of which the live model had nearly all, and few of
its test pairs are new. So its model is fitted once more, without the new pairs, and tested on all of those.
"""

import dataclasses

import numpy as np
import pyarrow as pa

from listrec_jax._internal import csr
from listrec_jax._internal.logs import logger
from listrec_jax.config import load_config
from listrec_jax.config.blends import list_member_configs
from listrec_jax.data import splits
from listrec_jax.data.dataset import Dataset, Pairs
from listrec_jax.data.text import Corpus
from listrec_jax.experiments import fitting, recording
from listrec_jax.experiments.blending import Selection
from listrec_jax.experiments.members import MemberTrainer
from listrec_jax.experiments.unseen_pairs import MatchedRun
from listrec_jax.models.blend import build_stored_model
from listrec_jax.storage import run_directory
from listrec_jax.storage.finished_run import FinishedRun, Holdout

MIN_USER_COUNT = 20  # With fewer, a test on a metric that is mostly zero is unreliable.


def retest_on_new_pairs(candidate: FinishedRun, live: MatchedRun) -> Holdout | None:
    """Returns the test results, or None if the run's own test was fair or too few pairs are new."""
    artifact, item_texts = candidate.artifact, candidate.record.item_texts
    if item_texts is None or not artifact.metrics["refit"]:  # Without a refit, the tested model is served.
        return None
    dataset = _rebuild_dataset(candidate, item_texts)
    new_pairs = live.select_unseen_targets(dataset)
    has_old_pairs = new_pairs.nnz < splits.get_holdout_candidates(dataset).nnz / 2
    if np.count_nonzero(csr.count_per_row(new_pairs)) < MIN_USER_COUNT or not has_old_pairs:
        return None
    if splits.has_followers(dataset):  # A new row of another table can reveal a new pair.
        consumed = artifact.data.consumed.multiply(live.trained_consumed)
        dataset = dataclasses.replace(dataset, consumed=Pairs.from_csr(consumed))
    split = splits.hold_out_pairs(dataset, new_pairs)
    train = dataclasses.replace(split.train, item_order=artifact.item_order, list_order=artifact.list_order)
    split = dataclasses.replace(split, train=train)

    logger.info(
        "fitting %s without the %s new pairs, to compare it fairly",
        artifact.metrics["model"],
        f"{new_pairs.nnz:,}",
    )
    config = load_config(candidate.directory.path / run_directory.CONFIG_FILENAME, {"eval.sets": False})
    selection = Selection.from_metrics(artifact.metrics, config)
    trainer = MemberTrainer(config, list_member_configs(config), split.train, round_counts=selection.rounds)
    settings, state = selection.join_states(config, split.train, trainer.fit_members().train_states)
    model = build_stored_model(settings, split.train)
    evaluator = fitting.make_evaluator(split, dataset.catalog, config)
    if "test" not in evaluator.split_names:
        return None
    rankers = fitting.make_ranker(model, state), fitting.make_baseline_ranker(evaluator)
    return recording.build_holdout(
        evaluator, *(fitting.evaluate_split(evaluator, ranker, "test") for ranker in rankers)
    )


def _rebuild_dataset(run: FinishedRun, item_texts: pa.Array) -> Dataset:
    artifact, data = run.artifact, run.artifact.data
    follows = Pairs.from_csr(data.follows)
    if data.follow_values is not None and artifact.catalog.task.repeats_pairs:
        rows = csr.get_entry_rows(data.follow_values)
        follows = Pairs(
            rows, data.follow_values.indices, values=data.follow_values.data, context=data.follow_context
        )
    elif data.follow_values is not None:
        follows = follows._replace(values=data.follow_values[follows.users, follows.targets])
    consumed, dislikes = Pairs.from_csr(data.consumed), Pairs.from_csr(artifact.disliked_lists)
    return Dataset(artifact.catalog, data.item_positions, consumed, follows, Corpus(item_texts), {}, dislikes)
