"""The public interface of a trained run."""

import copy
import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from listrec_jax._internal.logs import logger
from listrec_jax.data.tasks import RECOMMEND_LISTS
from listrec_jax.serving import edit_arguments
from listrec_jax.serving.predictions import PairsLike
from listrec_jax.serving.queries import Queries
from listrec_jax.serving.request_ids import ById, Id, Ids
from listrec_jax.serving.run_state import RunState
from listrec_jax.serving.snapshot import Snapshot
from listrec_jax.storage import edit_merging, live_directory, run_directory
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.edit_store import Edit, Edits, EditStore, EditStoreError, EditWatcher, Field
from listrec_jax.storage.live_directory import LiveDirectory
from listrec_jax.types import PyTree

_instances: "weakref.WeakSet[Recommender]" = weakref.WeakSet()


class Recommender(Queries):
    """A trained run that answers requests in ids.

    It can be called from several threads and after a fork, and it can be pickled. Edits are stored in
    `workdir`, and each request applies those that any process has stored before it.

    Attributes:
        workdir: The run directory or live directory.
    """

    def __init__(self, artifact: ModelArtifact, workdir: Path, version: int | None = None) -> None:
        self.workdir = workdir
        self._watcher = EditWatcher(EditStore(workdir.absolute()))
        self._state = RunState.from_edits(artifact, version, self._watcher.poll_edits(), {})
        _log_unusable_edits(self._state)
        self._create_locks()

    def __repr__(self) -> str:
        return f"Recommender({self.metrics['model']}, {self.workdir})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.endswith("_lock")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._create_locks()

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of the run's `metrics.json`."""
        return self._state.trained.metrics

    @property
    def version(self) -> int | None:
        """The number of the loaded model in a live directory, or None for a run directory."""
        return self._state.version

    @property
    def users(self) -> list[str]:
        """The ids of all known users."""
        return self.query_ids if self._get_snapshot().catalog.task.query == "user" else []

    @property
    def withdrawn(self) -> list[str]:
        """The ids of the withdrawn and deleted lists, sorted."""
        state = self._refresh_state()
        stored_ids = edit_merging.get_hidden_ids(state.stored.edits)
        return sorted(stored_ids | edit_merging.get_hidden_ids(state.local))

    @property
    def params(self) -> PyTree:
        """A copy of the trained parameters, as a pytree. Modifying it does not affect recommendations."""
        return copy.deepcopy(self._get_snapshot().artifact.state)

    def add_lists(
        self,
        contents: ById[Ids],
        *,
        titles: ById[str] | None = None,
        descriptions: ById[str] | None = None,
        owners: ById[Id] | None = None,
        recommendable: bool | ById[bool] | None = None,
        attributes: ById[Mapping[str, object]] | None = None,
        persist: bool = True,
    ) -> None:
        """Adds lists, or replaces the items of known ones. An edited list keeps what is not given for it.

        If it raises an error, nothing has changed.

        Args:
            contents: The items of each list, in order, by list id. Unknown items are skipped.
            titles: Titles by list id.
            descriptions: Descriptions by list id.
            owners: Owners' user ids by list id. An unknown owner becomes a known user.
            recommendable: One flag for all of `contents`, or flags by list id. An added list is recommendable
                by default. A withdrawn list stays withdrawn.
            attributes: By list id, values of the columns in `data.list_attributes`. None clears a value.
            persist: Whether to store the edit. If False, it applies to this object only.
        """
        self._get_task_snapshot(RECOMMEND_LISTS, "add_lists")
        arguments = edit_arguments.ListArguments(
            contents, titles, descriptions, owners, recommendable, attributes
        )
        with self._addition_lock:
            state = self._refresh_state()
            changes = edit_arguments.parse_list_edits(state.snapshot, state.trained, arguments)
            # Requests go on while this builds the serving tables, which the commit then reuses.
            trial = state.with_edits(state.stored, state.local | changes)
            for list_id, _ in changes:
                if error := trial.unhidden.errors.get(list_id):
                    raise error
            self._commit_edits(changes, persist, trial)

    def withdraw(self, lists: Ids | None = None, *, items: Ids | None = None, persist: bool = True) -> None:
        """Removes `lists` from all later results and explanations, even if they are added or edited later.

        Args:
            lists: One list id or many. An unknown one is withdrawn from any later model that has it.
            items: In place of `lists`, in a run that recommends items.
            persist: Whether to store the edit. If False, it applies to this object only.
        """
        list_ids = edit_arguments.parse_list_ids(self._get_snapshot(), lists, items, "withdraw")
        self._commit_edits(
            {(list_id, Field.WITHDRAWN): Edit.from_value(True) for list_id in list_ids}, persist
        )

    def restore(self, lists: Ids | None = None, *, items: Ids | None = None) -> None:
        """Undoes the withdrawal of `lists` or `items`, stored or not. A private list stays private."""
        state = self._refresh_state()
        list_ids = edit_arguments.parse_list_ids(state.snapshot, lists, items, "restore")
        with self._lock:
            if not edit_merging.get_hidden_ids(state.stored.edits).isdisjoint(list_ids):
                with self._get_writable_store().update_edits() as stored:
                    edit_merging.unhide_lists(stored, list_ids)
            local = dict(self._state.local)
            edit_merging.unhide_lists(local, list_ids)
            self._state = self._state.with_edits(self._watcher.poll_edits(), local)

    def reload(self) -> bool:
        """Switches to the current model of a live directory, and returns whether that is another one.

        Requests go on while it loads. If the model cannot be loaded, it raises and keeps the present one.
        """
        live = LiveDirectory(self._watcher.store.directory)
        state = self._state
        if state.version is None or state.version == live.read_current_version():
            return False
        version, artifact = live.load_current_model()
        state = self._refresh_state()
        loaded = RunState.from_edits(artifact, version, state.stored, state.local)
        _log_unusable_edits(loaded)
        with self._lock:
            self._state = RunState.from_edits(
                artifact, version, self._state.stored, self._state.local, loaded
            )
        return True

    def _get_snapshot(self) -> Snapshot:
        return self._refresh_state().snapshot

    def _refresh_state(self) -> RunState:
        """Returns the state with every edit that was stored before the call."""
        if self._watcher.poll_edits().checksum != self._state.stored.checksum:
            with self._lock:
                stored = self._watcher.poll_edits()
                if stored.checksum != self._state.stored.checksum:
                    self._state = self._state.with_edits(stored, self._state.local)
        return self._state

    def _commit_edits(self, changes: Edits, persist: bool, *reusable: RunState) -> None:
        if not changes:
            return
        with self._lock:
            local = self._state.local | changes
            if persist:
                with self._get_writable_store().update_edits() as stored:
                    stored.update(changes)
                local = {key: edit for key, edit in local.items() if key not in changes}
            self._state = self._state.with_edits(self._watcher.poll_edits(), local, *reusable)

    def _get_writable_store(self) -> EditStore:
        store = self._watcher.store
        if self.version is not None:
            LiveDirectory(store.directory).check_edit_store()
        elif not (store.directory / run_directory.HEADER_FILENAME).exists():
            raise EditStoreError(
                f"cannot store the edit: {store.directory} is not a run directory; "
                "pass `persist=False` to apply it to this object only"
            )
        return store

    def _create_locks(self) -> None:
        self._lock = threading.Lock()  # Held while `_state` is replaced.
        self._addition_lock = threading.Lock()  # Concurrent additions would each be computed twice.
        _instances.add(self)


def load(workdir: str | os.PathLike[str]) -> Recommender:
    """Opens the finished run in `workdir`, or the current model of a live directory, with its stored edits.

    It needs no other file, and executes no code from the directory.
    """
    path = Path(workdir).expanduser()
    live_directory.check_not_published_copy(path)
    live = LiveDirectory(path)
    if not live.exists():
        return Recommender(run_directory.load_finished_artifact(path), path)
    version, artifact = live.load_current_model()
    live.check_edit_store()
    return Recommender(artifact, path, version)


def predict(workdir: str | os.PathLike[str], pairs: PairsLike) -> pd.DataFrame:
    """Returns `load(workdir).predict(pairs)`."""
    return load(workdir).predict(pairs)


def _log_unusable_edits(state: RunState) -> None:
    if errors := state.unhidden.errors:
        first_error = next(iter(errors.values()))
        logger.warning("skipped the edited items of %d lists, for example: %s", len(errors), first_error)


def _replace_locks() -> None:
    """A fork copies a lock that another thread holds, but not the thread that would release it."""
    for recommender in list(_instances):
        recommender._create_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_locks)
