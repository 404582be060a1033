"""The live directory: copies of published runs, a pointer to the current one, and the edits to all of them.

    live.json         the retained versions, the current one first; replacing this file is the switch
    versions/000007/  a copy of a run, which is replaced only to remove erased users
    edits.sqlite      see `log`

Readers take no lock. Publishers hold `.lock`, and remove a copy only after live.json has ceased to name it.
"""

import contextlib
import dataclasses
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import filelock

from listrec_jax._internal.logs import logger
from listrec_jax._internal.paths import SYSTEM_ENTRY_NAMES
from listrec_jax.errors import ListrecError
from listrec_jax.storage import atomic, files, run_directory, scrubbing
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.finished_run import FinishedRun
from listrec_jax.storage.log import reconciliation
from listrec_jax.storage.log.entries import Entry, Field, LogState, ModelVersion
from listrec_jax.storage.log.erasures import Erasures, Marker
from listrec_jax.storage.log_store import LOG_FILENAME, LogStore
from listrec_jax.storage.output_directory import list_visible_entries
from listrec_jax.storage.run_directory import RunDirectory, load_finished_artifact

FORMAT_VERSION = 1
POINTER_FILENAME = "live.json"
VERSIONS_DIRECTORY = "versions"
RETAINED_VERSION_COUNT = 3
_UNCOPIED_PATTERNS = (".*", f"{LOG_FILENAME}*", "report.html", "figures", "tensorboard", *SYSTEM_ENTRY_NAMES)


class Pointer(NamedTuple):
    """The content of live.json."""

    versions: list[int]  # The current version, and then those that a rollback returns to.
    last_version: int  # The highest so far. A number is never reused.


class PublishedModel(NamedTuple):
    version: int
    artifact: ModelArtifact


@dataclasses.dataclass(frozen=True)
class LiveDirectory:
    path: Path

    @property
    def log(self) -> LogStore:
        return LogStore(self.path)

    def exists(self) -> bool:
        return (self.path / POINTER_FILENAME).exists()

    def read_pointer(self) -> Pointer:
        path = self.path / POINTER_FILENAME
        try:
            fields = files.read_json(path)
            if fields["format"] <= FORMAT_VERSION:
                return Pointer([int(version) for version in fields["versions"]], int(fields["last_version"]))
        except FileNotFoundError:
            raise ListrecError(f"{self.path} is not a live directory: it has no {POINTER_FILENAME}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise ListrecError(f"{path} is damaged: {error!r}") from error
        raise ListrecError(f"{path} has format {fields['format']}; upgrade listrec-jax")

    def read_current_version(self) -> int:
        if not (versions := self.read_pointer().versions):
            raise ListrecError(f"nothing has been published to {self.path}")
        return versions[0]

    def get_run_path(self, version: int) -> Path:
        return self.path / VERSIONS_DIRECTORY / f"{version:06}"

    def load_current_model(self) -> PublishedModel:
        """Returns the current model. If a publisher removes it meanwhile, returns its successor."""
        while True:
            version = self.read_current_version()
            try:
                return PublishedModel(version, load_finished_artifact(self.get_run_path(version)))
            except (ListrecError, OSError):
                if self.read_current_version() == version:
                    raise


@dataclasses.dataclass(frozen=True, eq=False)
class SourceRun:
    """A finished run, or the current one of a live directory, with the entries that go where it goes."""

    run: FinishedRun
    entries: list[Entry]

    @classmethod
    def load(cls, path: Path) -> Self:
        check_not_published_copy(path)
        live = LiveDirectory(path)
        version = live.read_current_version() if live.exists() else 0
        run = FinishedRun.load(live.get_run_path(version) if version else path)
        entries = open_log(path).read_entries()
        return cls(
            run, reconciliation.list_exported_entries(entries, ModelVersion(version, run.artifact.export))
        )


class Publisher:
    """Changes a live directory. `open_publisher` returns one, which holds the directory's lock."""

    def __init__(self, live: LiveDirectory) -> None:
        self.live = live
        self.pointer = live.read_pointer() if live.exists() else Pointer([], 0)

    def load_current_run(self) -> FinishedRun | None:
        """Returns None before the first publication."""
        return (
            FinishedRun.load(self.live.get_run_path(self.pointer.versions[0]))
            if self.pointer.versions
            else None
        )

    def read_entries(self) -> list[Entry]:
        if self.pointer.versions:
            self.live.log.check_exists()
        return self.live.log.read_entries()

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
        self.append_entries(
            [*entries, *markers, *reconciliation.list_private_entries(source.run.get_tables(0))]
        )

    def publish_run(self, source: SourceRun, new_entries: Sequence[Entry]) -> int:
        """Copies and verifies a run, makes it current, and returns its version.

        Args:
            new_entries: The result of `list_new_entries`. They are stored before the switch.
        """
        version, current_version = self.pointer.last_version + 1, next(iter(self.pointer.versions), 0)
        try:
            self._prepare_log()
            entries = self.read_entries()
            _copy_run(
                source.run.directory.path, self.live.get_run_path(version), Erasures([*entries, *new_entries])
            )
            self.live.log.remove_entries(reconciliation.list_abandoned_markers(entries, current_version))
            self.append_entries(new_entries)
            self._write_pointer(Pointer([version, *self.pointer.versions][:RETAINED_VERSION_COUNT], version))
        finally:
            self.remove_unused_copies()
        try:
            entries = self.read_entries()
            self._compact_log(entries)
            for earlier_version in self.pointer.versions[1:]:
                self._scrub_version(earlier_version, Erasures(entries))
        except ListrecError as error:  # The switch has happened, and the next publication repeats this.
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
        self._write_pointer(
            pointer._replace(versions=[other for other in pointer.versions if other != version])
        )
        try:
            _copy_run(path.rename(self.live.get_run_path(0)), path, erasures)
            self._write_pointer(pointer)
        except (ListrecError, OSError) as error:
            logger.warning("dropped version %d, which may hold erased users: %s", version, error)
        finally:
            self.remove_unused_copies()

    def roll_back(self) -> int:
        """Verifies the previous version, makes it current, and returns it. The current one is removed."""
        if len(self.pointer.versions) < 2:
            raise ListrecError(f"{self.live.path} has no previous model to roll back to")
        load_finished_artifact(self.live.get_run_path(self.pointer.versions[1]))
        self.live.log.check_exists()
        # Format 2 did not log the private rows of a run. A damaged run is a reason to roll back.
        try:
            discarded = FinishedRun.load(self.live.get_run_path(self.pointer.versions[0]))
        except ListrecError as error:
            logger.warning("%s", error)
        else:
            self.append_entries(reconciliation.list_private_entries(discarded.get_tables(0)))
        self._write_pointer(self.pointer._replace(versions=self.pointer.versions[1:]))
        self.remove_unused_copies()
        return self.pointer.versions[0]

    def remove_unused_copies(self) -> None:
        """Removes the copies that live.json does not name, and what a killed publisher left."""
        if not self.live.exists():
            return
        used_paths = set(map(self.live.get_run_path, self.live.read_pointer().versions))
        versions_directory = self.live.path / VERSIONS_DIRECTORY
        for directory in (self.live.path, versions_directory):
            atomic.remove_incomplete_writes(directory)
        for path in versions_directory.glob("*"):
            if path.name.isdecimal() and path not in used_paths:
                atomic.remove_path(path)

    def copy_entries(self, entries: Sequence[Entry]) -> None:
        """Appends the entries of another log, and removes what their markers make void."""
        erasures = Erasures([*(stored_entries := self.read_entries()), *entries])
        self.append_entries(erasures.remove_void_entries(entries))
        self.live.log.remove_entries(list(filter(erasures.is_void, stored_entries)))

    def append_entries(self, entries: Sequence[Entry]) -> None:
        self._prepare_log()
        self.live.log.append_entries(entries)

    def _prepare_log(self) -> None:
        """Creates the log before the first publication. After that, a missing log is an error."""
        if not self.pointer.versions:
            self._write_pointer(self.pointer)  # Identifies the directory to the next publisher after a crash.
            self.live.log.create_if_missing()
        self.live.log.check_exists()

    def _compact_log(self, entries: Sequence[Entry]) -> None:
        versions = [
            ModelVersion(version, RunDirectory(self.live.get_run_path(version)).read_header().export)
            for version in self.pointer.versions
        ]
        self.live.log.remove_entries(reconciliation.list_obsolete_entries(entries, versions))

    def _write_pointer(self, pointer: Pointer) -> None:
        files.write_json(self.live.path / POINTER_FILENAME, {"format": FORMAT_VERSION} | pointer._asdict())
        self.pointer = pointer


@contextlib.contextmanager
def open_publisher(path: Path) -> Iterator[Publisher]:
    """Waits for other publishers, and yields one for `path`: a live directory, or a new or empty one."""
    live = LiveDirectory(path)
    if live.path.exists() and not live.path.is_dir():
        raise ListrecError(f"{live.path} is a file; publish to a new or empty directory")
    entries = list_visible_entries(live.path)
    if entries and not live.exists():
        raise ListrecError(
            f"{live.path} is not a live directory: it holds other files, such as {entries[0].name}; "
            "publish to a new or empty directory"
        )
    live.path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(live.path / run_directory.LOCK_FILENAME):
        publisher = Publisher(live)
        publisher.remove_unused_copies()
        yield publisher


def open_log(path: Path) -> LogStore:
    """Returns the log of a run or a live directory. Raises `LogError` if it must have one, and has none."""
    if LiveDirectory(path).exists() or RunDirectory(path).read_header().needs_log:
        LogStore(path).check_exists()
    return LogStore(path)


def check_not_published_copy(path: Path) -> None:
    """Raises `ListrecError` for a run inside a live directory, which would be served without its edits."""
    parent = path.resolve().parent
    if parent.name == VERSIONS_DIRECTORY and LiveDirectory(parent.parent).exists():
        raise ListrecError(f"{path} is part of the live directory {parent.parent}; open that instead")


def _copy_run(source: Path, target: Path, erasures: Erasures) -> None:
    """Copies a run atomically, without its erased users, and verifies the copy."""
    entries = [path for path in source.iterdir() if not any(map(path.match, _UNCOPIED_PATTERNS))]
    with atomic.write_atomically(target, is_directory=True) as temporary:
        _copy_entries(source, entries, temporary)
        try:
            RunDirectory(temporary).read_config()
            run = FinishedRun.load(temporary)
            if (scrubbed := scrubbing.scrub_run(run, erasures)) is not run:
                scrubbing.overwrite_run(RunDirectory(temporary), scrubbed)
        except ListrecError as error:
            raise ListrecError(str(error).replace(str(temporary), str(source))) from error


def _copy_entries(source: Path, entries: Iterable[Path], target: Path) -> None:
    """Follows links and keeps modes, but lets the owner write, so that every copy can be removed."""
    target.chmod(stat.S_IMODE(source.stat().st_mode) | stat.S_IRWXU)
    for entry in entries:
        copy = target / entry.name
        if entry.is_dir():
            copy.mkdir()
            _copy_entries(entry, entry.iterdir(), copy)
        else:
            shutil.copyfile(entry, copy)
            copy.chmod(stat.S_IMODE(entry.stat().st_mode) | stat.S_IWUSR)
