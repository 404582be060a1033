"""The stages of a run: training with validation, the test, and the refit on all feedback."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Self

from ml_collections import ConfigDict

from listrec_jax._internal import csr, distributed, parallel
from listrec_jax._internal.logs import logger
from listrec_jax.data import splits
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.interactions import Feedback
from listrec_jax.evaluation.evaluator import Evaluator
from listrec_jax.evaluation.significance import estimate_gain
from listrec_jax.experiments import fitting, inputs, recording, workdirs
from listrec_jax.experiments.updating import StageStart, Update
from listrec_jax.models import registry
from listrec_jax.models.base import Model
from listrec_jax.models.calibration import CalibratedModel
from listrec_jax.reporting.tensorboard import EventLog
from listrec_jax.storage import files, run_directory
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.checkpoints import Checkpoint
from listrec_jax.storage.files import JsonObject
from listrec_jax.storage.finished_run import RECORD_METRICS_KEY, RunRecord, save_record
from listrec_jax.storage.run_directory import RunDirectory
from listrec_jax.training.loop import TrainState
from listrec_jax.types import PyTree


@dataclasses.dataclass
class Trainer:
    directory: RunDirectory
    config: ConfigDict
    dataset: Dataset
    split: splits.Split
    update: Update | None  # Set if the run has `train.init_from`.
    on_round_end: Callable[[], object]
    metrics: JsonObject | None = None  # Set once validation has ended, and completed by the test.
    train_state: TrainState | None = None  # From which the next stage continues.
    checkpoint_time: float = dataclasses.field(default_factory=time.monotonic)

    @classmethod
    def from_config(
        cls, directory: RunDirectory, config: ConfigDict, dataset: Dataset, on_round_end: Callable[[], object]
    ) -> Self:
        if not config.train.init_from:
            split = inputs.make_split(config, dataset)
            return cls(directory, config, dataset, split, None, on_round_end)
        update = Update.load(config, dataset, directory)
        return cls(directory, config, update.dataset, update.make_split(), update, on_round_end)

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
        self.restore_checkpoint()
        model = state = None
        if self.metrics is None:
            model, state = self.select_state()
        assert self.metrics is not None
        if "refit" not in self.metrics:
            if model is None or self.split.tested is not self.split:
                model = self.start_refit(self.split.tested.train, model, state)
                state = self.train_stage(model, self.metrics["best_round"]).best_state
            self.test_state(model, state)
        if self.metrics["refit"]:
            round_count = self.metrics["best_round"]
            logger.info("refitting on all the data, for as many rounds as validation chose: %d", round_count)
            model = self.start_refit(self.all_feedback, model, state)
            state = None  # Frees the earlier stage.
            state = self.train_stage(model, round_count).best_state
        all_feedback, data = self.all_feedback, self.final_feedback
        artifact = ModelArtifact(
            settings=self.config.model.to_dict(),
            state=parallel.copy_to_host(state),
            data=data,
            unseen_items=csr.to_binary(all_feedback.consumed - data.consumed),
            unseen_lists=csr.to_binary(all_feedback.follows - data.follows),
            disliked_lists=self.dataset.disliked_lists.to_csr(all_feedback.follows.shape),
            catalog=self.dataset.catalog,
            metrics=self.metrics,
            export=self.directory.read_header().export,
        )
        if distributed.is_leader():
            self.directory.save_artifact(artifact)
        return artifact

    def select_state(self) -> tuple[Model, PyTree]:
        """Trains with validation, and returns the model and its best state."""
        evaluator = fitting.make_evaluator(self.split, self.dataset.catalog, self.config)
        model, max_rounds, _, retrain_reason = self.start_stage(
            registry.build_model(self.config.model, self.split.train)
        )
        if retrain_reason:
            logger.warning("training from scratch, not from train.init_from: %s", retrain_reason)
        train_state = self.train_stage(model, max_rounds, evaluator)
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
        self.metrics = metrics | {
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
        return model, train_state.best_state

    def start_refit(self, data: Feedback, earlier_model: Model | None, earlier_state: PyTree) -> Model:
        """Starts a stage on more data. Without `earlier_model`, that stage resumes from a checkpoint."""
        model = registry.build_model(self.config.model, data)
        if earlier_model is None:
            return self.start_stage(model).model
        model = self.start_stage(model.reuse_first_stage(earlier_model.data, earlier_state)).model
        if isinstance(model, CalibratedModel):
            assert self.train_state is not None
            calibrated = model.copy_calibration(self.train_state.state, earlier_state)
            self.train_state = dataclasses.replace(self.train_state, state=calibrated)
        return model

    def start_stage(self, model: Model) -> StageStart:
        """Sets `train_state` unless it was restored. The result does not refer to it."""
        start = self.update.start_stage(model) if self.update else StageStart(model, self.config.train.rounds)
        if self.train_state is None:
            self.train_state = start.train_state or fitting.init_train_state(self.config, start.model.init)
        if self.train_state.best_state is None and self.train_state.round:  # A checkpoint stores it once.
            best_state = model.strip_optimizer_state(self.train_state.state)
            self.train_state = dataclasses.replace(self.train_state, best_state=best_state)
        return start._replace(train_state=None)

    def train_stage(self, model: Model, max_rounds: int, evaluator: Evaluator | None = None) -> TrainState:
        train_state, self.train_state = self.train_state, None  # The loop can then free the initial state.
        rounds = fitting.run_rounds(model, self.config, max_rounds, evaluator, train_state)
        with contextlib.ExitStack() as stack:
            event_log = None
            if evaluator and distributed.is_leader():
                earlier_rounds = train_state.curve if train_state else ()
                event_log = EventLog(self.directory.path / "tensorboard", earlier_rounds)
                stack.callback(event_log.close)
            for train_state in rounds:
                self.on_round_end()
                if event_log:
                    event_log.write_round(train_state.curve[-1])
                is_due = time.monotonic() - self.checkpoint_time >= self.config.train.checkpoint_seconds
                if is_due and distributed.is_leader():
                    self.save_checkpoint(train_state)
        assert train_state is not None
        return train_state

    def save_checkpoint(self, train_state: TrainState) -> None:
        tree = {"state": train_state.state}
        if train_state.best_round != train_state.round:
            tree["best_state"] = train_state.best_state
        metadata = {name: getattr(train_state, name) for name in ("round", "best_round", "curve", "seconds")}
        self.directory.save_round_checkpoint(Checkpoint(tree, metadata | {"metrics": self.metrics}))
        self.checkpoint_time = time.monotonic()

    def restore_checkpoint(self) -> None:
        checkpoint = self.directory.load_round_checkpoint(self.config.model.name)
        distributed.wait_for_hosts()  # The leader must not replace the checkpoint before all have read it.
        if checkpoint is None:
            return
        tree, metadata = checkpoint.tree, checkpoint.metadata
        logger.info("resuming after round %d", metadata["round"])
        self.metrics = metadata["metrics"]
        self.train_state = TrainState(
            state=tree["state"],
            best_state=tree.get("best_state"),
            round=metadata["round"],
            best_round=metadata["best_round"],
            curve=tuple(metadata["curve"]),
            seconds=metadata["seconds"],
        )

    def test_state(self, model: Model, state: PyTree) -> None:
        """Completes `metrics`, and saves the record. This is the only use of the test split."""
        assert self.metrics is not None
        evaluator = fitting.make_evaluator(self.split.tested, self.dataset.catalog, self.config)
        metrics, slices, holdout = self.metrics, {}, None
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
