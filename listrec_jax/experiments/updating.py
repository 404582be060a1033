"""What `train.init_from` changes in a run: its catalog, split, initial state, rounds and lineage."""

import dataclasses
import functools
import math
import shutil
from pathlib import Path
from typing import NamedTuple, Self

from ml_collections import ConfigDict

from listrec_jax._internal import csr
from listrec_jax.data import splits
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.tasks import Task
from listrec_jax.errors import ListrecError
from listrec_jax.experiments import deleted_lists, fitting, inputs
from listrec_jax.experiments.unseen_pairs import MatchedRun
from listrec_jax.models import registry, warm_start
from listrec_jax.models.base import Model
from listrec_jax.storage import atomic, edit_merging, live_directory
from listrec_jax.storage.finished_run import FinishedRun, RunRecord, load_record, save_record
from listrec_jax.storage.run_directory import RunDirectory
from listrec_jax.training.loop import TrainState


class StageStart(NamedTuple):
    """How a stage of training begins."""

    model: Model
    max_rounds: int
    train_state: TrainState | None = None  # None for the model's own initial state.
    retrain_reason: str | None = None  # Why the run of `train.init_from` does not supply the state.


def copy_parent_run(init_from: Path, directory: RunDirectory, task: Task) -> None:
    """Copies the run to start from into `directory`, so that resuming does not depend on `init_from`."""
    atomic.remove_path(directory.parent_run.path)
    if init_from.resolve() == directory.path.resolve():
        raise ListrecError(f"train.init_from and workdir are both {init_from}; choose a new workdir")
    try:
        parent = FinishedRun.load(live_directory.resolve_run_path(init_from))
    except ListrecError as error:
        raise ListrecError(f"train.init_from: {error}") from error
    if (parent_task := parent.artifact.catalog.task) is not task:
        raise ListrecError(f"train.init_from has the task {parent_task.name}, but this run has {task.name}")
    lineage = deleted_lists.add_stored_deletions(parent.record.lineage, init_from)
    with atomic.write_atomically(directory.parent_run.path, is_directory=True) as temporary:
        copy = RunDirectory(temporary)
        for path in filter(Path.is_file, parent.directory.final_checkpoint.rglob("*")):
            target = temporary / path.relative_to(parent.directory.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        save_record(copy, RunRecord(lineage))
    edit_merging.copy_withdrawals(init_from, directory.path)


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """A run on `dataset` that starts from the run `parent`."""

    config: ConfigDict
    dataset: Dataset  # With the deleted lists hidden.
    parent: MatchedRun

    @classmethod
    def load(cls, config: ConfigDict, dataset: Dataset, directory: RunDirectory) -> Self:
        """Returns the update of the run in `directory`, which `copy_parent_run` has prepared."""
        copy = directory.parent_run
        parent = FinishedRun(copy, copy.load_artifact(), load_record(copy))
        dataset = deleted_lists.hide_deleted_lists(dataset, parent.record.lineage)
        if not dataset.catalog.recommendable.any():
            kind = dataset.catalog.task.target
            raise ListrecError(
                f"no {kind} is recommendable, since those of train.init_from are gone from {kind}s; "
                "restore the table, or train without train.init_from"
            )
        return cls(config, dataset, MatchedRun(parent, dataset.catalog))

    @functools.cached_property
    def new_fraction(self) -> float:
        """The fraction of the pairs that the parent has not trained on, in the table where it is highest."""
        feedback, parent = splits.build_feedback(self.dataset), self.parent
        trained_list_items = parent.mapping.map_list_items(parent.run.artifact.data.item_positions)
        return max(
            csr.remove_entries(pairs, trained).nnz / max(pairs.nnz, 1)
            for pairs, trained in (
                (feedback.follows, parent.trained_follows),
                (feedback.consumed, parent.trained_consumed),
                (feedback.item_positions, trained_list_items),
            )
        )

    def make_split(self) -> splits.Split:
        """Holds out only pairs that the parent has not seen, unless they are too few and it is not needed."""
        split = inputs.make_split(self.config, self.dataset, self.parent.select_unseen_targets(self.dataset))
        if split.trains_on_all and self._find_retrain_reason():
            return inputs.make_split(self.config, self.dataset)
        return split

    def start_stage(self, model: Model) -> StageStart:
        """Returns the warm start of `model` or, if there is none, the reason."""
        settings = self.config.train
        if reason := self._find_retrain_reason():
            return StageStart(model, settings.rounds, retrain_reason=reason)
        adapted_model = warm_start.adapt_model(model, self.new_fraction)
        artifact = self.parent.run.artifact
        previous = warm_start.PreviousState(artifact.state, self.parent.mapping, artifact.data)
        try:
            train_state = fitting.init_train_state(
                self.config, lambda key: warm_start.transfer_state(adapted_model, key, previous)
            )
        except warm_start.IncompatibleStateError as error:
            return StageStart(model, settings.rounds, retrain_reason=str(error))
        max_rounds = settings.update_rounds or max(math.ceil(settings.rounds * self.new_fraction), 1)
        return StageStart(adapted_model, max_rounds, train_state)

    def _find_retrain_reason(self) -> str | None:
        name, parent_name = self.config.model.name, self.parent.run.artifact.settings["name"]
        if not self.config.train.warm_start:
            return "train.warm_start is false"
        if registry.get_model_class(name).advance is Model.advance:
            return f"{name} does not learn in rounds"
        return None if name == parent_name else f"the earlier model is {parent_name}, not {name}"
