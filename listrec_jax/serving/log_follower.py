"""Keeps the snapshot of one model up to date with the log."""

import functools
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from listrec_jax._internal.logs import logger
from listrec_jax.errors import ListrecError
from listrec_jax.serving import edits
from listrec_jax.serving.snapshot import Snapshot
from listrec_jax.storage import scrubbing
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.log.entries import RESTRICTING_JSON, Entry, LogState, ModelVersion, Source
from listrec_jax.storage.log.erasures import Erasures, Marker, SplitEntries
from listrec_jax.storage.log_store import Cursor, LogError, LogStore

MAX_AGE_SECONDS = 0.6  # With the read itself, an entry in a remote store then applies within a second.
LOCK_TIMEOUT_SECONDS = 3


class Trial(NamedTuple):
    """The effect of entries that are not committed yet."""

    entries: Sequence[Entry]
    base: Snapshot
    snapshot: Snapshot
    errors: dict[str, ListrecError]  # By list id, why the model cannot use the list's edited items.


class LogFollower:
    """Applies only the entries after its cursor. It is thread-safe, and a current snapshot needs no lock."""

    def __init__(
        self, trained: ModelArtifact, version: int, store: LogStore, known: Sequence[Entry] = ()
    ) -> None:
        """Reads the whole log. `known` entries apply as well, even if the log lacks them."""
        self.store, self.version = store, ModelVersion(version, trained.export)
        self.state = LogState()  # Iterate over it only with `lock`.
        self.erasures = Erasures()
        self.snapshot = self._unedited_snapshot = Snapshot.from_artifact(trained, self.version)
        self.lock = threading.RLock()
        self._retry_time: float | None = None  # Set while the store cannot be read.
        entries, self._cursor = store.read_new_entries(Cursor())
        self.apply_entries([*known, *entries])

    def __reduce__(self) -> tuple[object, ...]:
        with self.lock:
            events = self.snapshot.events.iter_entries([self.version])
            entries = [*self.state.list_entries(), *self.erasures.markers, *events]
            return type(self), (self.snapshot.trained, self.version.number, self.store, entries)

    @property
    def is_current(self) -> bool:
        """Whether `refresh_snapshot` would return at once."""
        return self.store.is_unchanged(self._cursor, MAX_AGE_SECONDS)

    @property
    def staleness(self) -> float | None:
        """While the store cannot be read, the seconds since it last could."""
        return None if self._retry_time is None else time.monotonic() - self._cursor.read_time

    def read_snapshot(self) -> Snapshot:
        """Returns the snapshot with every entry that was stored before the call."""
        if not self.store.is_unchanged(self._cursor, max_age=0):
            with self.lock:
                entries, cursor = self.store.read_new_entries(self._cursor)
                self.apply_entries(entries)
                self._cursor, self._retry_time = cursor, None
        return self.snapshot

    def refresh_snapshot(self, max_age: float = MAX_AGE_SECONDS) -> Snapshot:
        """Like `read_snapshot`, but a remote store is read only every `max_age` seconds, and may be down."""
        if self.store.is_unchanged(self._cursor, max_age):
            return self.snapshot
        now, retry_time = time.monotonic(), self._retry_time
        if not self.store.max_staleness:
            return self.read_snapshot()
        is_expired = now - self._cursor.read_time > self.store.max_staleness
        if not is_expired and retry_time is not None and now < retry_time:
            return self.snapshot
        try:
            return self._read_unless_blocked(max_age, LOCK_TIMEOUT_SECONDS if retry_time is None else 0)
        except LogError as error:
            self._retry_time = time.monotonic() + max_age
            if is_expired:
                raise
            if retry_time is None:
                logger.error(
                    "%s; answering from the last state for up to %d s", error, self.store.max_staleness
                )
            return self.snapshot

    def _read_unless_blocked(self, max_age: float, timeout: float) -> Snapshot:
        """A store that hangs then stops only one thread."""
        if not self.lock.acquire(timeout=timeout):
            raise LogError("another thread is still waiting for the store of the edits")
        try:
            return self.snapshot if self.store.is_unchanged(self._cursor, max_age) else self.read_snapshot()
        finally:
            self.lock.release()

    def try_entries(self, entries: Sequence[Entry]) -> Trial:
        """Computes the effect of `entries`, while requests go on."""
        with self.lock:
            base, changes = self.snapshot, self.state.find_changes(entries)
            previous = LogState({subject: self.state[subject] for subject in changes})
        return Trial(entries, base, *edits.apply_changes(base, previous, changes))

    def commit_trial(self, trial: Trial) -> None:
        """Stores the entries that are not local, and applies all. If it raises, nothing has changed."""
        with self.lock:
            self.store.append_entries([entry for entry in trial.entries if entry.source != Source.LOCAL_EDIT])
            if self.snapshot is trial.base:
                self.state.update(self.state.find_changes(trial.entries))
                self.snapshot = trial.snapshot
            else:
                self.apply_entries(trial.entries)

    def list_retained_entries(self) -> list[Entry]:
        """Returns what outlasts the model: local edits, and restrictions, which a replaced file may lack."""
        with self.lock:
            entries = self.state.list_entries()
        retained = [
            entry for entry in entries if entry.source == Source.LOCAL_EDIT or entry.field in RESTRICTING_JSON
        ]
        return [*retained, *self.erasures.markers]

    def apply_entries(self, entries: Sequence[Entry]) -> None:
        """Applies `entries` without storing them. The caller holds `lock`, or the only reference."""
        new_edits, events, markers = SplitEntries.from_entries(entries)
        snapshot, state = self.snapshot, self.state
        if new_markers := set(markers) - self.erasures.markers:
            self.erasures = Erasures([*self.erasures.markers, *new_markers])
        if any(marker.field != Marker.RETURNED for marker in new_markers):
            snapshot.events.remove_events(functools.partial(self.erasures.get_time, Marker.ERASED))
            snapshot = self._hide_erased_users()
            new_edits, state = [*state.list_entries(), *new_edits], LogState()
        snapshot.events.add_entries(self.erasures.remove_void_entries(events))
        changes = state.find_changes(self.erasures.remove_void_entries(new_edits))
        snapshot, errors = edits.apply_changes(snapshot, state, changes)
        state.update(changes)
        self.snapshot, self.state = snapshot, state
        if errors:
            first_error = next(iter(errors.values()))
            logger.warning("skipped the edited items of %d lists, for example: %s", len(errors), first_error)

    def _hide_erased_users(self) -> Snapshot:
        """Returns the snapshot to which the remaining edits must be applied again."""
        snapshot = self._unedited_snapshot
        if users := scrubbing.find_erased_users(snapshot.trained, self.erasures):
            self._unedited_snapshot = snapshot.with_trained_catalog(
                scrubbing.hide_users(snapshot.catalog, users)
            )
        return self._unedited_snapshot
