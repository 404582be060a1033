"""The stages of a run: training with validation, the test, and the refit on all feedback."""

import dataclasses
import functools
import time
from typing import Self

from ml_collections import ConfigDict
from scipy.sparse import csr_array

from listrec_jax._internal import csr, distributed, parallel
from listrec_jax._internal.logs import logger
from listrec_jax.config.blends import is_blend
from listrec_jax.config.loading import get_label
from listrec_jax.data import sequences, splits
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.interactions import Feedback
from listrec_jax.evaluation.evaluator import Evaluator
from listrec_jax.evaluation.significance import estimate_gain
from listrec_jax.experiments import blending, fitting, inputs, recording, workdirs
from listrec_jax.experiments.blending import Selection
from listrec_jax.experiments.members import MemberFits, MemberTrainer, TrainStates
from listrec_jax.experiments.updating import Update
from listrec_jax.models.blend import build_stored_model
from listrec_jax.reporting.tensorboard import EventLog
from listrec_jax.storage import files, mirror, run_directory
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.checkpoints import Checkpoint
from listrec_jax.storage.files import JsonObject
from listrec_jax.storage.finished_run import RECORD_METRICS_KEY, RunRecord, save_record
from listrec_jax.storage.run_directory import RunDirectory
from listrec_jax.training.loop import TrainState
from listrec_jax.types import PyTree

_PROGRESS_FIELDS = ("round", "best_round", "curve", "seconds")


@dataclasses.dataclass(frozen=True)
class _Progress:
    """What a stage starts from. It has no state of an earlier stage, whose memory is therefore freed."""

    metrics: JsonObject | None = None  # Of the finished stages. The test adds the key "refit".
    resumed: TrainStates | None = None  # From a checkpoint of this stage.
    final_states: TrainStates | None = None  # Set by the last stage.


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    directory: RunDirectory
    config: ConfigDict
    dataset: Dataset
    split: splits.Split
    update: Update | None  # Set if the run has `train.init_from`.

    @classmethod
    def from_config(cls, directory: RunDirectory, config: ConfigDict, dataset: Dataset) -> Self:
        if not config.train.init_from:
            split = inputs.make_split(config, dataset)
            return cls(directory, config, dataset, split, None)
        update = Update.load(config, dataset, directory)
        return cls(directory, config, update.dataset, update.make_split(), update)

    @functools.cached_property
    def all_feedback(self) -> Feedback:
        return self.split.train if self.split.trains_on_all else splits.build_feedback(self.dataset)

    @property
    def final_feedback(self) -> Feedback:
        """The training data of the saved model."""
        return self.all_feedback if self.should_refit() else self.split.tested.train

    def train_artifact(self) -> ModelArtifact:
        """Runs the remaining stages, and saves and returns the result."""
        logger.info("data: %s\nsplit: %s", self.dataset, self.split.description)
        progress = self.load_progress()
        if progress.metrics is None:
            progress = self.select_state(progress)
        assert progress.metrics is not None
        if "refit" not in progress.metrics:
            train_states = self.fit_members(self.split.tested.train, progress).train_states
            progress = self.test_states(train_states, progress.metrics)
        assert progress.metrics is not None
        selection = Selection.from_metrics(progress.metrics, self.config)
        if progress.metrics["refit"]:
            round_counts = ", ".join(map(str, selection.rounds.values()))
            logger.info("refitting on all the data, for as many rounds as validation chose: %s", round_counts)
            final_states = self.fit_members(self.all_feedback, progress).train_states
            progress = _Progress(progress.metrics, final_states=final_states)
        assert progress.metrics is not None and progress.final_states is not None
        all_feedback, data = self.all_feedback, self.final_feedback
        settings, state = selection.join_states(self.config, data, progress.final_states)
        unseen_items = csr.to_binary(all_feedback.consumed - data.consumed)
        unseen_lists = csr.to_binary(all_feedback.follows - data.follows)
        artifact = ModelArtifact(
            settings=settings,
            state=state,
            data=dataclasses.replace(data, profiles=all_feedback.profiles),  # No friend is cut by time.
            unseen_items=unseen_items,
            unseen_lists=unseen_lists,
            unseen_item_order=_order_unseen(unseen_items, all_feedback.item_order),
            unseen_list_order=_order_unseen(unseen_lists, all_feedback.list_order),
            disliked_lists=self.dataset.disliked_lists.to_csr(all_feedback.follows.shape),
            catalog=self.dataset.catalog,
            metrics=progress.metrics,
            export=self.directory.read_header().export,
        )
        if distributed.is_leader():
            self.directory.save_artifact(artifact)
        return artifact

    def select_state(self, progress: _Progress) -> _Progress:
        """Trains with validation. It also tests the result, unless the test needs a fit on more data."""
        evaluator = fitting.make_evaluator(self.split, self.dataset.catalog, self.config)
        train_states, retrain_reason = self.fit_members(self.split.train, progress, evaluator)
        start_time = time.perf_counter()
        previous = self.update.parent_selection if self.update else None
        selection, best = blending.select_members(self.config, train_states, evaluator, previous)
        seconds = time.perf_counter() - start_time + sum(state.seconds for state in train_states.values())
        train_state = train_states[next(iter(selection.weights))]
        metrics: JsonObject = {
            "model": get_label(self.config),
            "task": self.config.task,
            "split": self.describe_split(),
            "popularity": {},
        }
        if "validation" in evaluator.split_names:
            baseline = fitting.evaluate_split(
                evaluator, fitting.make_baseline_ranker(evaluator), "validation"
            ).means
            metrics["validation"] = {name: best[name] for name in baseline if name in best}
            metrics["popularity"]["validation"] = baseline
        metrics |= {
            "best_round": train_state.best_round,
            "seconds": seconds,
            "curve": list(train_state.curve),
            "data": self.dataset.original.counts | self.dataset.notes,
            RECORD_METRICS_KEY: self.update
            and {
                "warm_start": retrain_reason is None,
                "retrain_reason": retrain_reason,
                "new_fraction": self.update.new_fraction,
            },
        }
        metrics |= selection.to_metrics(self.config)
        if is_blend(self.config):
            metrics["choice"] = blending.describe_selection(
                selection, train_states, best, self.config.eval.select
            )
            logger.info("%s chose %s", metrics["model"], metrics["choice"])
        return (
            self.test_states(train_states, metrics) if self.split.tested is self.split else _Progress(metrics)
        )

    def fit_members(
        self, data: Feedback, progress: _Progress, evaluator: Evaluator | None = None
    ) -> MemberFits:
        """Trains on `data`, with checkpoints: until `evaluator` stops it, or for the rounds that it chose."""
        configs = (
            self.update.list_member_configs()
            if self.update
            else inputs.list_suitable_members(self.config, self.dataset)
        )
        round_counts = (
            Selection.from_metrics(progress.metrics, self.config).rounds if progress.metrics else None
        )
        checkpoint_time = time.monotonic()
        event_logs: dict[str, EventLog] = {}

        def record_round(train_states: TrainStates) -> None:
            nonlocal checkpoint_time
            *_, (label, train_state) = train_states.items()
            if evaluator and label not in event_logs:
                subdirectory = workdirs.to_directory_name(label) if is_blend(self.config) else ""
                event_logs[label] = EventLog(
                    self.directory.path / "tensorboard" / subdirectory, train_state.curve[:-1]
                )
            if evaluator:
                event_logs[label].write_round(train_state.curve[-1])
            if time.monotonic() - checkpoint_time >= self.config.train.checkpoint_seconds:
                self.save_checkpoint(train_states, progress.metrics)
                checkpoint_time = time.monotonic()

        trainer = MemberTrainer(self.config, configs, data, evaluator, round_counts, self.update)
        try:
            return trainer.fit_members(
                progress.resumed, record_round if distributed.is_leader() else lambda _: None
            )
        finally:
            for event_log in event_logs.values():
                event_log.close()

    def save_checkpoint(self, train_states: TrainStates, metrics: JsonObject | None) -> None:
        """The current member is at the top level of the checkpoint, and the others are under "finished"."""
        *finished, (label, train_state) = train_states.items()
        tree = {"state": train_state.state, "finished": {key: state.best_state for key, state in finished}}
        if train_state.best_round != train_state.round:
            tree["best_state"] = train_state.best_state
        metadata = _describe_progress(train_state) | {"member": label, "metrics": metrics}
        metadata["finished"] = {key: _describe_progress(state) for key, state in finished}
        self.directory.save_round_checkpoint(Checkpoint(tree, metadata))
        mirror.upload_changes()

    def load_progress(self) -> _Progress:
        checkpoint = self.directory.load_round_checkpoint(self.config.model.to_dict())
        distributed.wait_for_hosts()  # The leader must not replace the checkpoint before all have read it.
        if checkpoint is None:
            return _Progress()
        tree, metadata = checkpoint.tree, checkpoint.metadata
        logger.info("resuming after round %d", metadata["round"])
        resumed = {
            label: _restore_progress(None, parallel.copy_to_host(tree["finished"][label]), fields)
            for label, fields in metadata["finished"].items()
        }
        resumed[metadata["member"]] = _restore_progress(tree["state"], tree.get("best_state"), metadata)
        return _Progress(metadata["metrics"], resumed)

    def test_states(self, train_states: TrainStates, metrics: JsonObject) -> _Progress:
        """Completes `metrics`, and saves the record. This is the only use of the test split."""
        data, selection = self.split.tested.train, Selection.from_metrics(metrics, self.config)
        settings, state = selection.join_states(self.config, data, train_states)
        model = build_stored_model(settings, data)
        evaluator = fitting.make_evaluator(self.split.tested, self.dataset.catalog, self.config)
        slices, holdout = {}, None
        for split_name in set(evaluator.split_names) - {"validation"}:
            baseline = fitting.evaluate_split(evaluator, fitting.make_baseline_ranker(evaluator), split_name)
            ranker = fitting.make_ranker(model, state)
            result = fitting.evaluate_split(evaluator, ranker, split_name)
            metrics[split_name], metrics["popularity"][split_name] = result.means, baseline.means
            metrics["gain"] = estimate_gain(result.per_user, baseline.per_user, self.config.eval.select)
            if split_name in self.split.held_out:
                holdout = recording.build_holdout(evaluator, result, baseline)
            if distributed.is_leader():
                files.write_table(self.directory.path / run_directory.PER_USER_FILENAME, result.per_user)
            if self.config.eval.slices:
                slice_results = evaluator.evaluate_cold_start_slices(ranker, split_name)
                slices = {name: result.means for name, result in slice_results.items() if result}
        metrics |= {"slices": slices, "refit": self.should_refit()}
        if distributed.is_leader():
            parent = self.update.parent if self.update else None
            lineage = recording.build_lineage(self.dataset, self.split, self.final_feedback, parent)
            item_texts = None if self.update else self.dataset.corpus.texts
            save_record(self.directory, RunRecord(lineage, self.dataset.table_rows, holdout, item_texts))
        return _Progress(metrics, final_states=None if metrics["refit"] else train_states)

    def should_refit(self) -> bool:
        if self.split.trains_on_all:
            return False
        if self.config.refit is not None:
            return self.config.refit
        return not (self.dataset.is_research_layout and self.split.is_predefined)

    def describe_split(self) -> str:
        if self.split.trains_on_all or self.should_refit():
            return self.split.description
        held_out = self.dataset.catalog.task.pairs if self.dataset.counts["user_lists"] else "items"
        return (
            f"{self.split.description}; held-out {held_out} were not trained on (refit=true trains on them)"
        )


def _describe_progress(train_state: TrainState) -> JsonObject:
    return {name: getattr(train_state, name) for name in _PROGRESS_FIELDS}


def _restore_progress(state: PyTree, best_state: PyTree, fields: JsonObject) -> TrainState:
    return TrainState(
        state, best_state, fields["round"], fields["best_round"], tuple(fields["curve"]), fields["seconds"]
    )


def _order_unseen(unseen: csr_array, order: csr_array | None) -> csr_array | None:
    return sequences.apply_order(unseen, order) if unseen.nnz and order is not None else None
