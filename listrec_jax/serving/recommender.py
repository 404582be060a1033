"""The public interface of a trained run."""

import copy
import os
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from listrec_jax._internal.buckets import BucketPath, to_location
from listrec_jax._internal.logs import logger
from listrec_jax.errors import UnsupportedError
from listrec_jax.models.blend import split_members
from listrec_jax.serving import edit_arguments, event_arguments
from listrec_jax.serving.edit_arguments import FieldValues
from listrec_jax.serving.event_arguments import EventsLike
from listrec_jax.serving.log_follower import MAX_AGE_SECONDS, LogFollower, Trial
from listrec_jax.serving.predictions import PairsLike
from listrec_jax.serving.queries import Queries
from listrec_jax.serving.request import ById, Id, Ids, Request
from listrec_jax.serving.snapshot import Snapshot
from listrec_jax.storage import live_directory, log_access, run_directory
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.live_directory import LiveDirectory
from listrec_jax.storage.log.entries import Entry, Field, Source, Subject
from listrec_jax.storage.log_store import LogError, LogStore
from listrec_jax.types import PyTree

WARM_UP_HISTORY_LENGTHS = (1, 9, 33)  # Fold-in pads these to different lengths.
_instances: "weakref.WeakSet[Recommender]" = weakref.WeakSet()


class Recommender(Queries):
    """A trained run that answers requests in ids.

    It can be called from several threads and after a fork, and it can be pickled. Edits are stored in
    `workdir`, and each request applies those that any process has stored before it.

    Attributes:
        workdir: The run directory or live directory.
    """

    _warm_snapshot: Snapshot | None = None

    def __init__(
        self, artifact: ModelArtifact, workdir: Path | BucketPath, version: int | None = None
    ) -> None:
        self.workdir = workdir
        self._follower = LogFollower(artifact, version or 0, live_directory.open_log(workdir))
        self._create_locks()

    def __repr__(self) -> str:
        return f"Recommender({self.metrics['model']}, {self.workdir})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in ("workdir", "_follower")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._create_locks()

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of the run's `metrics.json`."""
        return self._follower.snapshot.trained.metrics

    @property
    def version(self) -> int | None:
        """The number of the loaded model in a live directory, or None for a run directory."""
        return self._follower.version.number or None

    @property
    def exported_at(self) -> float | None:
        """When the loaded model's tables were exported, in seconds since 1970. Earlier formats have None."""
        return min(self._follower.version.export.times_ns.values()) / 1e9 or None

    @property
    def users(self) -> list[str]:
        """The ids of all known users."""
        return self.query_ids if self._get_snapshot().catalog.task.query == "user" else []

    @property
    def withdrawn(self) -> list[str]:
        """The ids of the withdrawn and deleted lists or, in the other tasks, items, sorted."""
        follower = self._follower
        kind = follower.refresh_snapshot().catalog.task.target
        with follower.lock:
            return sorted(
                key.id for key, state in follower.state.items() if key.kind == kind and state.is_withdrawn
            )

    @property
    def params(self) -> PyTree:
        """A copy of the trained parameters, as a pytree. A blend of several models has them by label."""
        artifact = self._get_snapshot().artifact
        first, *others = split_members(artifact.settings, artifact.state).values()
        return copy.deepcopy(artifact.state if others else first.state)

    def add_lists(
        self,
        contents: ById[Ids | None] | None = None,
        *,
        titles: ById[str] | None = None,
        descriptions: ById[str] | None = None,
        owners: ById[Id] | None = None,
        recommendable: bool | ById[bool] | None = None,
        attributes: ById[Mapping[str, object]] | None = None,
        persist: bool = True,
    ) -> None:
        """Adds lists, or edits any fields of known ones. An edited list keeps what is not given for it.

        `recommendable=False` always applies: an invalid other field of that list is skipped with a warning.
        After any other error, nothing else has changed. In the other tasks, only `recommendable` can be set.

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
        arguments = edit_arguments.ListArguments(
            contents, titles, descriptions, owners, recommendable, attributes
        )
        with self._edit_lock:
            edits = edit_arguments.parse_list_edits(self._read_snapshot(persist), arguments)
            trial = self._try_edits(
                {Subject("list", key): values for key, values in edits.values.items()}, persist
            )
            edits.errors += [
                (key, error)
                for key, error in trial.errors.items()
                if Field.ITEMS in edits.values.get(key, ())
            ]
            restricted_ids = edits.restricted_ids
            if errors := [error for key, error in edits.errors if key not in restricted_ids]:
                restrictions: FieldValues = {Field.RECOMMENDABLE: False}
                self._commit_trial(
                    self._try_edits({Subject("list", key): restrictions for key in restricted_ids}, persist)
                )
                raise errors[0]
            self._commit_trial(trial)
        for _, error in edits.errors:
            logger.warning("the list is now private, but another field does not apply: %.200s", error)

    def withdraw(self, lists: Ids | None = None, *, items: Ids | None = None, persist: bool = True) -> None:
        """Removes `lists` and `items` from all later results and reasons, even if they are edited later.

        Args:
            lists: One list id or many. An unknown one is withdrawn from any later model that has it.
            items: Likewise, item ids.
            persist: Whether to store the edit. If False, it applies to this object only.
        """
        with self._edit_lock:
            catalog = self._read_snapshot(persist).catalog
            subjects = edit_arguments.parse_subjects(catalog, lists, items, "withdraw")
            edit_arguments.check_unknown_subjects(catalog, subjects, "withdraw")
            self._commit_trial(
                self._try_edits({subject: {Field.WITHDRAWN: True} for subject in subjects}, persist)
            )

    def restore(self, lists: Ids | None = None, *, items: Ids | None = None) -> None:
        """Undoes the withdrawal or deletion of `lists` and `items`, stored or not. A private one stays so."""
        with self._edit_lock:
            catalog, state = self._read_snapshot().catalog, self._follower.state
            subjects = edit_arguments.parse_subjects(catalog, lists, items, "restore")
            edit_arguments.check_unknown_subjects(
                catalog, [key for key in subjects if key not in state], "restore"
            )
            entries = [entry for subject in subjects for entry in state[subject].make_restorations(subject)]
            self._commit_trial(self._follower.try_entries(entries))

    def record_events(self, events: EventsLike) -> None:
        """Stores what users have done. It shapes their next request, in every process, and a new user's too.

        Either all events are stored or, after an error, none. Repeating a call changes nothing.

        Args:
            events: Each has `user_id`, `kind`, `list_id` or `item_id`, and optionally `timestamp`. The kinds
                are follow, unfollow, consume, unconsume and dislike.
        """
        with self._edit_lock:
            entries = event_arguments.parse_events(self._read_snapshot(), self._follower.erasures, events)
            self._open_log().append_entries(entries)
            with self._follower.lock:  # A remote store would not be read again before the next request.
                self._follower.apply_entries(entries)

    def erase_users(self, users: Ids) -> None:
        """Makes `users` unknown in every model of the directory, and removes their events and lists' edits.

        Their lists stay as the tables have them, without an owner. The next `publish` removes the users from
        the files of the models.
        """
        with self._edit_lock:
            snapshot, follower = self._read_snapshot(), self._follower
            user_ids = event_arguments.parse_erased_users(snapshot, users)
            with follower.lock:
                owned_ids = event_arguments.find_owned_lists(snapshot, follower.state, user_ids)
            markers = event_arguments.make_erasure_markers(snapshot, user_ids, owned_ids)
            self._open_log().erase_entries(markers, user_ids)
            self._read_snapshot()

    def reload(self) -> bool:
        """Switches to the current model of a live directory, and returns whether that is another one.

        Requests go on while it loads. If the model cannot be loaded, it raises and keeps the present one.
        """
        live = LiveDirectory((store := self._follower.store).directory)
        if self.version is None or self.version == live.read_current_version():
            return False
        store.check_exists()
        version, artifact = live.load_current_model()
        follower = LogFollower(artifact, version, store)
        with self._edit_lock:
            follower.apply_entries(self._follower.list_retained_entries())
            self._follower = follower
        return True

    @property
    def staleness(self) -> float | None:
        """While a database or a bucket with the edits cannot be read, the seconds since it last could."""
        return self._follower.staleness

    @property
    def is_warm(self) -> bool:
        """Whether nothing has changed since `warm_up`."""
        return self._follower.is_current and self._follower.snapshot is self._warm_snapshot

    def warm_up(self) -> None:
        """Applies new edits, builds the indexes and compiles what the next small request would wait for.

        It may start JAX, so call it after any fork. It raises if the edits cannot be read.
        """
        if (snapshot := self._follower.refresh_snapshot(MAX_AGE_SECONDS / 3)) is self._warm_snapshot:
            return
        catalog, task = snapshot.catalog, snapshot.catalog.task
        requests: list[dict[str, Any]] = [
            {f"{task.query}s": catalog.users.ids.take(catalog.public_users[:1]).to_pylist()}
        ]
        for length in () if task.prediction else WARM_UP_HISTORY_LENGTHS:
            lists = snapshot.model.data.tie_break_order[:length]
            requests.append({f"{task.target}s": catalog.lists.ids.take(lists).to_pylist()})
        for request in requests:
            try:
                self.answer_request(Request(**request, fallback=True))
            except UnsupportedError:  # The model scores only the users that it was trained on.
                break
            except Exception as error:  # A plugin's model can raise anything.
                logger.error("warming up version %s failed with %s", self.version, type(error).__name__)
        self._warm_snapshot = snapshot

    def _get_snapshot(self) -> Snapshot:
        return self._follower.refresh_snapshot()

    def _read_snapshot(self, is_exact: bool = True) -> Snapshot:
        """A write depends on the state, and so must have seen every acknowledged one."""
        return self._follower.read_snapshot() if is_exact else self._get_snapshot()

    def _try_edits(self, values_by_subject: Mapping[Subject, FieldValues], persist: bool) -> Trial:
        state, source = self._follower.state, Source.EDIT if persist else Source.LOCAL_EDIT
        entries: list[Entry] = []
        for subject, values in values_by_subject.items():
            entries += state[subject].make_edits(subject, values, source)
        if persist:
            owner_ids = {
                values[Field.OWNER] for values in values_by_subject.values() if Field.OWNER in values
            }
            entries += self._follower.erasures.list_returns(owner_ids, time.time_ns())
        return self._follower.try_entries(entries)

    def _commit_trial(self, trial: Trial) -> None:
        if any(entry.source == Source.EDIT for entry in trial.entries):
            self._open_log("; pass `persist=False` to apply it to this object only")
        self._follower.commit_trial(trial)

    def _open_log(self, hint: str = "") -> LogStore:
        directory = self._follower.store.directory
        if self.version is None and not (directory / run_directory.HEADER_FILENAME).exists():
            raise LogError(f"cannot store the edit: {directory} is not a run directory{hint}")
        return self._follower.store

    def _create_locks(self) -> None:
        self._edit_lock = threading.Lock()  # Requests do not take it.
        self._follower.lock = threading.RLock()
        _instances.add(self)


def load(workdir: str | os.PathLike[str], *, store: str | None = None) -> Recommender:
    """Opens the finished run in `workdir`, or the current model of a live directory, with its stored edits.

    It needs no other file, and executes no code from the directory.

    Args:
        workdir: a local directory, or an `s3://` or `gs://` URL.
        store: the `postgresql://` URL of the log, if it is in a database. The default is `LISTREC_STORE`.
    """
    path = to_location(workdir, "workdir")
    live_directory.check_not_published_copy(path)
    live = LiveDirectory(path)
    version, artifact = (
        live.load_current_model() if live.exists() else (None, run_directory.load_finished_artifact(path))
    )
    with log_access.use_store(store):
        recommender = Recommender(artifact, path, version)
        log_access.check_store_is_used(recommender._follower.store, reads_environment=version is not None)
    return recommender


def predict(workdir: str | os.PathLike[str], pairs: PairsLike) -> pd.DataFrame:
    """Returns `load(workdir).predict(pairs)`."""
    return load(workdir).predict(pairs)


def _replace_locks() -> None:
    """A fork copies a lock that another thread holds, but not the thread that would release it."""
    for recommender in list(_instances):
        recommender._create_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_locks)
