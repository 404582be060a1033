"""Changes a live directory: stores a version and its entries, switches to it, and compacts the log."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from listrec_jax._internal.buckets import Location
from listrec_jax._internal.logs import logger
from listrec_jax.errors import ListrecError
from listrec_jax.storage import log_access, run_directory, scrubbing
from listrec_jax.storage.finished_run import FinishedRun
from listrec_jax.storage.live_directory import Pointer, SourceRun
from listrec_jax.storage.log import reconciliation
from listrec_jax.storage.log.entries import Entry, Field, LogState, ModelVersion
from listrec_jax.storage.log.erasures import Erasures, Marker
from listrec_jax.storage.log_store import Cursor, LogStore
from listrec_jax.storage.run_directory import load_finished_artifact
from listrec_jax.storage.version_stores import VersionStore, open_versions

RETAINED_VERSION_COUNT = 3


class Publisher:
    """`open_publisher` returns one."""

    def __init__(self, versions: VersionStore) -> None:
        self._versions, self.live = versions, versions.live
        self._cursor = Cursor()
        self._entries: dict[Entry, None] = {}

    @property
    def pointer(self) -> Pointer:
        return self._versions.pointer

    @functools.cached_property
    def log(self) -> LogStore:
        """Creates the log before the first publication. After that, a missing log is an error."""
        if not self.pointer.versions:
            # This identifies the directory to the next publisher after a crash.
            self._versions.write_pointer(self.pointer)
            if url := log_access.get_store_url():
                log_access.move_to_database(self.live.path, url)
            elif (file_log := log_access.open_file_log(self.live.path)).read_moved_identity() is None:
                file_log.create_if_missing()
        log = log_access.open_store(self.live.path, is_required=True)
        log_access.check_store_is_used(log, reads_environment=True)
        return log

    def load_current_run(self) -> FinishedRun | None:
        """Returns None before the first publication."""
        return (
            FinishedRun.load(self.live.get_run_path(self.pointer.versions[0]))
            if self.pointer.versions
            else None
        )

    def read_entries(self) -> list[Entry]:
        """Reads only what is new. An entry that another process has removed since may be included."""
        new_entries, self._cursor = self.log.read_new_entries(self._cursor)
        self._entries |= dict.fromkeys(new_entries)
        return list(self._entries)

    def _remove_entries(self, entries: Sequence[Entry]) -> None:
        self.log.remove_entries(entries)
        for entry in entries:
            self._entries.pop(entry, None)

    def list_new_entries(self, source: SourceRun, current: FinishedRun | None) -> list[Entry]:
        """Returns what publishing `source` in place of `current` appends to the log."""
        previous = current.get_tables(self.pointer.versions[0]) if current else None
        tables = source.run.get_tables(self.pointer.last_version + 1)
        return reconciliation.reconcile_tables(self.read_entries(), source.entries, previous, tables)

    def record_restrictions(self, source: SourceRun) -> None:
        """Stores what a run makes private, withdraws or erases. That holds even if the run is rejected."""
        state = LogState.from_entries(source.entries)
        entries = [
            entry
            for entry in state.list_entries()
            if entry.restricts
            and entry.field != Field.DELETED
            and state[entry.subject].is_restricted(entry.field)
        ]
        markers = [entry for entry in source.entries if entry.field == Marker.ERASED]
        self.log.append_entries(
            [*entries, *markers, *reconciliation.list_private_entries(source.run.get_tables(0))]
        )

    def publish_run(self, source: SourceRun, new_entries: Sequence[Entry]) -> int:
        """Copies and verifies a run, makes it current, and returns its version.

        Args:
            new_entries: The result of `list_new_entries`. They are stored before the switch.
        """
        entries, current_version = self.read_entries(), next(iter(self.pointer.versions), 0)
        version = self._versions.reserve_version()
        try:
            self._versions.store_version(
                version, source.run.directory.path, Erasures([*entries, *new_entries])
            )
            self._remove_entries(reconciliation.list_abandoned_markers(entries, current_version))
            self.log.append_entries(new_entries)
            self._versions.write_pointer(
                Pointer([version, *self.pointer.versions][:RETAINED_VERSION_COUNT], version)
            )
        finally:
            self._versions.remove_unused_versions()
        try:
            entries = self.read_entries()
            self._compact_log(entries)
            for earlier_version in self.pointer.versions[1:]:
                self._scrub_version(earlier_version, Erasures(entries))
        except (ListrecError, OSError) as error:
            # The switch has happened, and the next publication repeats this.
            logger.warning("%s", error)
        return version

    def has_erased_users(self, run: FinishedRun) -> bool:
        return bool(scrubbing.find_erased_users(run.artifact, Erasures(self.read_entries())))

    def _scrub_version(self, version: int, erasures: Erasures) -> None:
        """Replaces an earlier version that has erased users. If that fails, the version is dropped."""
        path, pointer = self.live.get_run_path(version), self.pointer
        with contextlib.suppress(ListrecError):  # Copying a damaged version raises below.
            if not (erasures.markers and scrubbing.find_erased_users(load_finished_artifact(path), erasures)):
                return
        self._versions.write_pointer(
            pointer._replace(versions=[other for other in pointer.versions if other != version])
        )
        try:
            self._versions.scrub_version(version, erasures)
            self._versions.write_pointer(pointer)
        except (ListrecError, OSError) as error:
            logger.warning("dropped version %d, which may hold erased users: %s", version, error)
        finally:
            self._versions.remove_unused_versions()

    def roll_back(self) -> int:
        """Verifies the previous version, makes it current, and returns it. The current one is removed."""
        if len(self.pointer.versions) < 2:
            raise ListrecError(f"{self.live.path} has no previous model to roll back to")
        load_finished_artifact(self.live.get_run_path(self.pointer.versions[1]))
        self.log.check_exists()
        # Format 2 did not log the private rows of a run. A damaged run is a reason to roll back.
        try:
            discarded = FinishedRun.load(self.live.get_run_path(self.pointer.versions[0]))
        except ListrecError as error:
            logger.warning("%s", error)
        else:
            self.log.append_entries(reconciliation.list_private_entries(discarded.get_tables(0)))
        self._versions.write_pointer(self.pointer._replace(versions=self.pointer.versions[1:]))
        self._versions.remove_unused_versions()
        return self.pointer.versions[0]

    def copy_entries(self, entries: Sequence[Entry]) -> None:
        """Appends the entries of another log, and removes what their markers make void."""
        erasures = Erasures([*(stored_entries := self.read_entries()), *entries])
        self.log.append_entries(erasures.remove_void_entries(entries))
        self._remove_entries(list(filter(erasures.is_void, stored_entries)))

    def _compact_log(self, entries: Sequence[Entry]) -> None:
        versions = [
            ModelVersion(version, run_directory.read_header(self.live.get_run_path(version)).export)
            for version in self.pointer.versions
        ]
        self._remove_entries(reconciliation.list_obsolete_entries(entries, versions))


@contextlib.contextmanager
def open_publisher(path: Location) -> Iterator[Publisher]:
    """Yields the publisher of a live directory, or of a new or empty one."""
    with open_versions(path) as versions:
        yield Publisher(versions)
