"""The stages of a run: training with validation, the test, and the refit on all feedback."""

import contextlib
import dataclasses
import functools
import time
from typing import NamedTuple, Self

from ml_collections import ConfigDict
from scipy.sparse import csr_array

from listrec_jax._internal import csr, distributed, parallel
from listrec_jax._internal.logs import logger
from listrec_jax.data import sequences, splits
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.interactions import Feedback
from listrec_jax.evaluation.evaluator import Evaluator
from listrec_jax.evaluation.significance import estimate_gain
from listrec_jax.experiments import fitting, inputs, recording, workdirs
from listrec_jax.experiments.updating import StageStart, Update
from listrec_jax.models import registry
from listrec_jax.models.abilities import Calibrates
from listrec_jax.models.base import Model
from listrec_jax.reporting.tensorboard import EventLog
from listrec_jax.storage import files, run_directory
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.checkpoints import Checkpoint
from listrec_jax.storage.files import JsonObject
from listrec_jax.storage.finished_run import RECORD_METRICS_KEY, RunRecord, save_record
from listrec_jax.storage.run_directory import RunDirectory
from listrec_jax.training.loop import TrainState
from listrec_jax.types import PyTree


@dataclasses.dataclass(frozen=True)
class _Progress:
    """What a stage starts from. It has no state of an earlier stage, whose memory is therefore freed."""

    metrics: JsonObject | None = None  # Of the finished stages. The test adds the key "refit".
    calibration: PyTree = None  # Chosen on validation.
    resumed_state: TrainState | None = None  # From a checkpoint of this stage.
    final_state: PyTree = None  # Set by the last stage.


class _Fit(NamedTuple):
    model: Model
    train_state: TrainState
    retrain_reason: str | None  # Why the run of `train.init_from` did not supply the state.

    def get_calibration(self) -> PyTree:
        model = self.model
        return model.get_calibration(self.train_state.best_state) if isinstance(model, Calibrates) else None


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
            progress = self.test_state(self.fit_model(self.split.tested.train, progress), progress.metrics)
        assert progress.metrics is not None
        if progress.metrics["refit"]:
            round_count = progress.metrics["best_round"]
            logger.info("refitting on all the data, for as many rounds as validation chose: %d", round_count)
            final_state = self.fit_model(self.all_feedback, progress).train_state.best_state
            progress = _Progress(progress.metrics, final_state=final_state)
        assert progress.metrics is not None
        all_feedback, data = self.all_feedback, self.final_feedback
        unseen_items = csr.to_binary(all_feedback.consumed - data.consumed)
        unseen_lists = csr.to_binary(all_feedback.follows - data.follows)
        artifact = ModelArtifact(
            settings=self.config.model.to_dict(),
            state=parallel.copy_to_host(progress.final_state),
            data=data,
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
        fit = self.fit_model(self.split.train, progress, evaluator)
        train_state, retrain_reason = fit.train_state, fit.retrain_reason
        metrics: JsonObject = {
            "model": workdirs.get_label(self.config),
            "task": self.config.task,
            "split": self.describe_split(),
            "popularity": {},
        }
        if "validation" in evaluator.split_names:
            baseline = fitting.evaluate_split(
                evaluator, fitting.make_baseline_ranker(evaluator), "validation"
            ).means
            best = train_state.best_metrics
            metrics["validation"] = {name: best[name] for name in baseline if name in best}
            metrics["popularity"]["validation"] = baseline
        metrics |= {
            "best_round": train_state.best_round,
            "seconds": train_state.seconds,
            "curve": list(train_state.curve),
            "data": self.dataset.original.counts | self.dataset.notes,
            RECORD_METRICS_KEY: self.update
            and {
                "warm_start": retrain_reason is None,
                "retrain_reason": retrain_reason,
                "new_fraction": self.update.new_fraction,
            },
        }
        if self.split.tested is self.split:
            return self.test_state(fit, metrics)
        return _Progress(metrics, fit.get_calibration())

    def fit_model(self, data: Feedback, progress: _Progress, evaluator: Evaluator | None = None) -> _Fit:
        """Trains on `data`, with checkpoints: until `evaluator` stops it, or for the rounds that it chose."""
        model, max_rounds, train_state, retrain_reason = self.start_stage(data, progress)
        assert train_state is not None
        if retrain_reason and evaluator:
            logger.warning("training from scratch, not from train.init_from: %s", retrain_reason)
        if progress.metrics is not None:
            max_rounds = progress.metrics["best_round"]
        rounds = fitting.run_rounds(model, self.config, max_rounds, evaluator, train_state)
        checkpoint_time = time.monotonic()
        with contextlib.ExitStack() as stack:
            event_log = None
            if evaluator and distributed.is_leader():
                event_log = EventLog(self.directory.path / "tensorboard", train_state.curve)
                stack.callback(event_log.close)
            for train_state in rounds:  # Rebinding the name frees the initial state.
                if event_log:
                    event_log.write_round(train_state.curve[-1])
                is_due = time.monotonic() - checkpoint_time >= self.config.train.checkpoint_seconds
                if is_due and distributed.is_leader():
                    self.save_checkpoint(train_state, progress.metrics)
                    checkpoint_time = time.monotonic()
        return _Fit(model, train_state, retrain_reason)

    def start_stage(self, data: Feedback, progress: _Progress) -> StageStart:
        """Returns the model, and its state from the checkpoint, `train.init_from` or `Model.init`."""
        model = registry.build_model(self.config.model, data)
        start = self.update.start_stage(model) if self.update else StageStart(model, self.config.train.rounds)
        if (train_state := progress.resumed_state) is None:
            train_state = start.train_state or fitting.init_train_state(self.config, start.model.init)
            if progress.metrics is not None and isinstance(model, Calibrates):
                state = model.replace_calibration(train_state.state, progress.calibration)
                train_state = dataclasses.replace(train_state, state=state)
        elif train_state.best_state is None:  # A checkpoint stores it once.
            best_state = model.strip_optimizer_state(train_state.state)
            train_state = dataclasses.replace(train_state, best_state=best_state)
        return start._replace(train_state=train_state)

    def save_checkpoint(self, train_state: TrainState, metrics: JsonObject | None) -> None:
        tree = {"state": train_state.state}
        if train_state.best_round != train_state.round:
            tree["best_state"] = train_state.best_state
        metadata = {name: getattr(train_state, name) for name in ("round", "best_round", "curve", "seconds")}
        self.directory.save_round_checkpoint(Checkpoint(tree, metadata | {"metrics": metrics}))

    def load_progress(self) -> _Progress:
        checkpoint = self.directory.load_round_checkpoint(self.config.model.name)
        distributed.wait_for_hosts()  # The leader must not replace the checkpoint before all have read it.
        if checkpoint is None:
            return _Progress()
        tree, metadata = checkpoint.tree, checkpoint.metadata
        logger.info("resuming after round %d", metadata["round"])
        train_state = TrainState(
            state=tree["state"],
            best_state=tree.get("best_state"),
            round=metadata["round"],
            best_round=metadata["best_round"],
            curve=tuple(metadata["curve"]),
            seconds=metadata["seconds"],
        )
        return _Progress(metadata["metrics"], resumed_state=train_state)

    def test_state(self, fit: _Fit, metrics: JsonObject) -> _Progress:
        """Completes `metrics`, and saves the record. This is the only use of the test split."""
        model, state = fit.model, fit.train_state.best_state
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
        return _Progress(metrics, fit.get_calibration(), final_state=None if metrics["refit"] else state)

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


def _order_unseen(unseen: csr_array, order: csr_array | None) -> csr_array | None:
    return sequences.apply_order(unseen, order) if unseen.nnz and order is not None else None
