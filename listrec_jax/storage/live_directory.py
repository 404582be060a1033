"""The live directory: copies of published runs, a pointer to the current one, and the edits to all of them.

    live.json         the retained versions, the current one first; replacing this file is the switch
    versions/000007/  a copy of a run, which is never modified
    edits.sqlite      see `edit_store`

Readers take no lock. Publishers hold `.lock`, and remove a copy only after live.json has ceased to name it.
"""

import contextlib
import dataclasses
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import filelock

from listrec_jax._internal.logs import logger
from listrec_jax.errors import ListrecError
from listrec_jax.storage import atomic, edit_merging, files, run_directory
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.edit_store import EDITS_FILENAME, Edit, EditStore, EditStoreError, Field
from listrec_jax.storage.run_directory import RunDirectory, load_finished_artifact

FORMAT_VERSION = 1
POINTER_FILENAME = "live.json"
VERSIONS_DIRECTORY = "versions"
RETAINED_VERSION_COUNT = 3
_UNCOPIED_PATTERNS = (".*", f"{EDITS_FILENAME}*", "report.html", "figures", "tensorboard")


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
    def edit_store(self) -> EditStore:
        return EditStore(self.path)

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

    def check_edit_store(self) -> None:
        """Raises `EditStoreError` if the store is missing, since withdrawn lists would be served again."""
        if not self.edit_store.path.exists():
            raise EditStoreError(
                f"{self.edit_store.path} is missing; restore it from a backup, or publish to a new directory"
            )


class Publisher:
    """Changes a live directory. `open_publisher` returns one, which holds the directory's lock."""

    def __init__(self, live: LiveDirectory) -> None:
        self.live = live

    @property
    def current_run_path(self) -> Path | None:
        """The copy of the current run, or None before the first publication."""
        versions = self._read_pointer().versions
        return self.live.get_run_path(versions[0]) if versions else None

    def publish_run(self, run_path: Path, *, deleted: Mapping[str, bool] | None = None) -> int:
        """Copies and verifies the finished run in `run_path`, makes it current, and returns its version.

        The run's own edits are merged into those of the live directory.

        Args:
            run_path: The run directory.
            deleted: By list id, whether to hide the list as deleted, or to stop doing so. It holds for every
                version until it is changed.
        """
        RunDirectory(run_path).read_header()
        pointer = self._read_pointer()
        if pointer.versions:
            self.live.check_edit_store()
        else:
            self._write_pointer(pointer)  # Identifies the directory to the next publisher after a crash.
        version = pointer.last_version + 1
        deleted = deleted or {}
        try:
            artifact = _copy_run(run_path, self.live.get_run_path(version))
            self._prepare_edits(run_path, PublishedModel(version, artifact), pointer, deleted)
            versions = [version, *pointer.versions][:RETAINED_VERSION_COUNT]
            self._write_pointer(Pointer(versions, version))
        finally:
            self.remove_unused_copies()
        try:
            with self.live.edit_store.update_edits() as edits:
                relisted_ids = [list_id for list_id, is_deleted in deleted.items() if not is_deleted]
                edit_merging.unhide_lists(edits, relisted_ids, [Field.DELETED])
                edit_merging.remove_obsolete_edits(edits, versions[-1])
        except EditStoreError as error:  # The switch has happened, and the next publication repeats this.
            logger.warning("%s", error)
        return version

    def roll_back(self) -> int:
        """Verifies the previous version, makes it current, and returns it. The current one is removed."""
        pointer = self.live.read_pointer()
        if len(pointer.versions) < 2:
            raise ListrecError(f"{self.live.path} has no previous model to roll back to")
        load_finished_artifact(self.live.get_run_path(pointer.versions[1]))
        self._write_pointer(pointer._replace(versions=pointer.versions[1:]))
        self.remove_unused_copies()
        return pointer.versions[1]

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

    def _prepare_edits(
        self, run_path: Path, candidate: PublishedModel, pointer: Pointer, deleted: Mapping[str, bool]
    ) -> None:
        """Updates the store before the switch, in ways that are also safe for the current version."""
        store = self.live.edit_store
        previous_version = pointer.versions[0] if pointer.versions else 0
        # Training writes the config when it has read the tables.
        data_time_ns = (run_path / run_directory.CONFIG_FILENAME).stat().st_mtime_ns
        run_edits = EditStore(run_path).read_edits().edits
        live_edits = store.read_edits().edits
        previous = self._load_if_intact(previous_version) if live_edits and previous_version else None
        superseded = edit_merging.find_superseded_edits(
            live_edits, previous, candidate.artifact, data_time_ns
        )
        with store.update_edits() as edits:
            edit_merging.mark_superseded_edits(
                edits,
                superseded,
                version=candidate.version,
                previous_version=previous_version,
                data_time_ns=data_time_ns,
            )
            edit_merging.merge_edits(edits, run_edits)
            for list_id, is_deleted in deleted.items():
                if is_deleted:
                    edits[list_id, Field.DELETED] = Edit.from_value(True)

    def _load_if_intact(self, version: int) -> ModelArtifact | None:
        """A damaged current model must not prevent its replacement."""
        try:
            return load_finished_artifact(self.live.get_run_path(version))
        except ListrecError as error:
            logger.warning("%s", error)
            return None

    def _read_pointer(self) -> Pointer:
        return self.live.read_pointer() if self.live.exists() else Pointer([], 0)

    def _write_pointer(self, pointer: Pointer) -> None:
        files.write_json(self.live.path / POINTER_FILENAME, {"format": FORMAT_VERSION} | pointer._asdict())


@contextlib.contextmanager
def open_publisher(path: Path) -> Iterator[Publisher]:
    """Waits for other publishers, and yields one for `path`: a live directory, or a new or empty one."""
    live = LiveDirectory(path.expanduser())
    if live.path.exists() and not live.path.is_dir():
        raise ListrecError(f"{live.path} is a file; publish to a new or empty directory")
    entries = sorted(entry.name for entry in live.path.glob("[!.]*"))
    if entries and not live.exists():
        raise ListrecError(
            f"{live.path} is not a live directory: it holds other files, such as {entries[0]}; "
            "publish to a new or empty directory"
        )
    live.path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(live.path / run_directory.LOCK_FILENAME):
        publisher = Publisher(live)
        publisher.remove_unused_copies()
        yield publisher


def resolve_run_path(path: Path) -> Path:
    """Returns the current run if `path` is a live directory, and otherwise `path`."""
    live = LiveDirectory(path.expanduser())
    return live.get_run_path(live.read_current_version()) if live.exists() else live.path


def check_not_published_copy(path: Path) -> None:
    """Raises `ListrecError` for a run inside a live directory, which would be served without its edits."""
    parent = path.resolve().parent
    if parent.name == VERSIONS_DIRECTORY and LiveDirectory(parent.parent).exists():
        raise ListrecError(f"{path} is part of the live directory {parent.parent}; open that instead")


def _copy_run(source: Path, target: Path) -> ModelArtifact:
    """Copies a run atomically, and returns the artifact that it read back from the copy."""
    entries = [path for path in source.iterdir() if not any(map(path.match, _UNCOPIED_PATTERNS))]
    with atomic.write_atomically(target, is_directory=True) as temporary:
        _copy_entries(source, entries, temporary)
        try:
            RunDirectory(temporary).read_config()
            return load_finished_artifact(temporary)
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
