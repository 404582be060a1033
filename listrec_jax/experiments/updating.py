"""What `train.init_from` changes in a run: its catalog, split, initial state, rounds and lineage."""

import dataclasses
import functools
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from ml_collections import ConfigDict

from listrec_jax._internal import csr
from listrec_jax._internal.buckets import Location
from listrec_jax.config.blends import get_blend_config
from listrec_jax.data import splits
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.tasks import Task
from listrec_jax.errors import ListrecError
from listrec_jax.experiments import fitting, inputs
from listrec_jax.experiments.blending import Selection
from listrec_jax.experiments.restrictions import list_returns, restrict_dataset
from listrec_jax.experiments.unseen_pairs import MatchedRun
from listrec_jax.models import abilities, blend, registry, warm_start
from listrec_jax.models.base import Model
from listrec_jax.models.calibration import NO_OFFSETS
from listrec_jax.storage import atomic, mirror
from listrec_jax.storage.finished_run import FinishedRun, RunRecord, save_record
from listrec_jax.storage.live_directory import SourceRun
from listrec_jax.storage.log.erasures import Erasures
from listrec_jax.storage.log.reconciliation import Tables, reconcile_tables
from listrec_jax.storage.run_directory import RunDirectory
from listrec_jax.storage.scrubbing import scrub_run
from listrec_jax.storage.sqlite_log import SqliteLog
from listrec_jax.training.loop import TrainState


class StageStart(NamedTuple):
    """How a stage of training begins."""

    model: Model
    max_rounds: int
    train_state: TrainState | None = None  # None for the model's own initial state.
    retrain_reason: str | None = None  # Why the run of `train.init_from` does not supply the state.


def copy_parent_run(init_from: Location, directory: RunDirectory, task: Task) -> None:
    """Copies the run to start from, and its log, into `directory`, so that resuming needs only that."""
    if init_from.resolve() == mirror.get_location(directory.path).resolve():
        raise ListrecError(f"train.init_from and workdir are both {init_from}; choose a new workdir")
    try:
        source = SourceRun.load(init_from)
    except ListrecError as error:
        raise ListrecError(f"train.init_from: {error}") from error
    parent = source.run
    if (parent_task := parent.artifact.catalog.task) is not task:
        raise ListrecError(f"train.init_from has the task {parent_task.name}, but this run has {task.name}")
    with atomic.write_atomically(directory.parent_run.path, is_directory=True) as temporary:
        copy = RunDirectory(temporary)
        for path in filter(Path.is_file, parent.directory.final_checkpoint.rglob("*")):
            target = temporary / path.relative_to(parent.directory.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        copy.write_header(parent.directory.read_header())
        save_record(copy, RunRecord(parent.record.lineage, parent.record.table_rows))
    SqliteLog(directory.path).append_entries(source.entries)


def record_tables(directory: RunDirectory, dataset: Dataset) -> None:
    """Appends to the log of an update what its tables change. Repeating it adds nothing."""
    log = SqliteLog(directory.path)
    log.create_if_missing()
    tables = Tables.from_dataset(dataset)
    entries = log.read_entries()
    new_entries = reconcile_tables(entries, (), _load_parent(directory).get_tables(0), tables)
    log.append_entries([*new_entries, *list_returns(dataset, entries)])


def _load_parent(directory: RunDirectory) -> FinishedRun:
    return FinishedRun.from_artifact(directory.parent_run, directory.parent_run.load_artifact())


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """A run on `dataset` that starts from the run `parent`."""

    config: ConfigDict
    dataset: Dataset  # With the private and deleted lists and items of the log hidden.
    parent: MatchedRun

    @classmethod
    def load(cls, config: ConfigDict, dataset: Dataset, directory: RunDirectory) -> Self:
        """Returns the update of the run in `directory`, which `record_tables` has prepared."""
        entries = SqliteLog(directory.path).read_entries()
        dataset = restrict_dataset(dataset, entries)
        if not dataset.catalog.recommendable.any():
            kind = dataset.catalog.task.target
            raise ListrecError(
                f"no {kind} is recommendable, since those of train.init_from are private or gone from "
                f"{kind}s; restore the table, or train without train.init_from"
            )
        parent = scrub_run(_load_parent(directory), Erasures(entries))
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
        configs = self.list_member_configs()
        if split.trains_on_all and all(self._find_retrain_reason(*member) for member in configs.items()):
            return inputs.make_split(self.config, self.dataset)
        return split

    @functools.cached_property
    def parent_members(self) -> dict[str, blend.StoredMember]:
        """The parent's members that the config has too, by their label in the config."""
        artifact = self.parent.run.artifact
        configs, members = inputs.list_suitable_members(self.config, self.dataset), {}
        for parent_label, member in blend.split_members(artifact.settings, artifact.state).items():
            labels = [label for label in configs if configs[label].model.name == member.settings["name"]]
            if labels := [label for label in labels if label not in members]:
                members[parent_label if parent_label in labels else labels[0]] = member
        return members

    @functools.cached_property
    def parent_selection(self) -> Selection | None:
        """What the parent chose, if the update can start from that."""
        artifact = self.parent.run.artifact
        member_count = len(blend.list_model_classes(artifact.settings))
        if not self.config.train.warm_start or len(self.parent_members) < member_count:
            return None
        weights = {label: member.weight for label, member in self.parent_members.items()}
        offsets = (
            artifact.settings["offsets"] if artifact.settings["name"] == blend.Blend.name else NO_OFFSETS
        )
        return Selection(weights, {}, offsets if get_blend_config(self.config).calibration else NO_OFFSETS)

    def list_member_configs(self) -> dict[str, ConfigDict]:
        """A night's new pairs are too few to select members by, so the parent's choice stands."""
        configs = inputs.list_suitable_members(self.config, self.dataset)
        if self.parent_selection and get_blend_config(self.config).select_members:
            return {label: configs[label] for label in self.parent_selection.weights}
        return configs

    def get_offsets(self, label: str) -> Sequence[float]:
        """Returns the parent's offsets for its first member, on whose scale they are."""
        selection = self.parent_selection
        return selection.offsets if selection and label == next(iter(selection.weights)) else NO_OFFSETS

    def start_stage(self, label: str, model: Model, config: ConfigDict) -> StageStart:
        """Returns the warm start of the member `label` or, if there is none, the reason."""
        settings = config.train
        if reason := self._find_retrain_reason(label, config):
            return StageStart(model, settings.rounds, retrain_reason=reason)
        artifact = self.parent.run.artifact
        is_new = ~self.parent.mapping.lists.is_matched
        list_weights = warm_start.weight_similar_lists(model.data, is_new) if is_new.any() else None
        previous = warm_start.PreviousState(
            self.parent_members[label].state, self.parent.mapping, artifact.data, list_weights
        )
        adapted_model = model
        if isinstance(model, abilities.AdaptsToUpdates):
            adapted_model = model.adapt_to_update(previous, self.new_fraction)
        try:
            train_state = fitting.init_train_state(
                self.config, lambda key: warm_start.transfer_state(adapted_model, key, previous)
            )
        except warm_start.IncompatibleStateError as error:
            return StageStart(model, settings.rounds, retrain_reason=str(error))
        max_rounds = settings.update_rounds or max(math.ceil(settings.rounds * self.new_fraction), 1)
        return StageStart(adapted_model, max_rounds, train_state)

    def _find_retrain_reason(self, label: str, config: ConfigDict) -> str | None:
        name = config.model.name
        if not config.train.warm_start:
            return "train.warm_start is false"
        if registry.get_model_class(name).advance is Model.advance:
            return f"{name} does not learn in rounds"
        if label in self.parent_members:
            return None
        parent_names = [model.name for model in blend.list_model_classes(self.parent.run.artifact.settings)]
        return f"the earlier model is {' + '.join(parent_names)}, not {name}"
