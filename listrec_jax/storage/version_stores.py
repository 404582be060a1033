"""How a publisher changes the pointer and the versions of a live directory: on a disk, or in a bucket."""

import abc
import contextlib
import json
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from listrec_jax._internal.buckets import BucketPath, ConflictError, Location, ObjectInfo
from listrec_jax._internal.paths import SYSTEM_ENTRY_NAMES
from listrec_jax.errors import ListrecError
from listrec_jax.storage import atomic, files, run_directory, scrubbing
from listrec_jax.storage.finished_run import FinishedRun
from listrec_jax.storage.live_directory import POINTER_FILENAME, VERSIONS_DIRECTORY, LiveDirectory, Pointer
from listrec_jax.storage.log.erasures import Erasures
from listrec_jax.storage.output_directory import list_visible_entries
from listrec_jax.storage.run_directory import RunDirectory
from listrec_jax.storage.sqlite_log import LOG_FILENAME

_UNCOPIED_PATTERNS = (".*", f"{LOG_FILENAME}*", "report.html", "figures", "tensorboard", *SYSTEM_ENTRY_NAMES)


class VersionStore(abc.ABC):
    live: LiveDirectory
    pointer = Pointer([], 0)

    @abc.abstractmethod
    def write_pointer(self, pointer: Pointer) -> None:
        """Switches atomically. Raises `ListrecError` if another publisher has changed the pointer."""

    @abc.abstractmethod
    def reserve_version(self) -> int:
        """Returns a number that no other publisher uses."""

    @abc.abstractmethod
    def store_version(self, version: int, source: Path, erasures: Erasures) -> None:
        """Copies the run in `source`, without its erased users. The pointer must not name `version`."""

    @abc.abstractmethod
    def scrub_version(self, version: int, erasures: Erasures) -> None:
        """Replaces a version by a copy without its erased users. The pointer must not name it."""

    @abc.abstractmethod
    def remove_unused_versions(self) -> None:
        """Removes the copies that the pointer does not name, and what a killed publisher left."""


class _LocalVersions(VersionStore):
    """It is used under the directory's lock."""

    def __init__(self, path: Path) -> None:
        self.live, self._path = LiveDirectory(path), path
        if self.live.exists():
            self.pointer = self.live.read_pointer()
        self.remove_unused_versions()

    def _get_path(self, version: int) -> Path:
        return Path(self.live.get_run_path(version))

    def write_pointer(self, pointer: Pointer) -> None:
        files.write_json(self._path / POINTER_FILENAME, pointer.to_fields())
        self.pointer = pointer

    def reserve_version(self) -> int:
        return self.pointer.last_version + 1

    def store_version(self, version: int, source: Path, erasures: Erasures) -> None:
        _copy_run(source, self._get_path(version), erasures)

    def scrub_version(self, version: int, erasures: Erasures) -> None:
        self.store_version(version, self._get_path(version).rename(self._get_path(0)), erasures)

    def remove_unused_versions(self) -> None:
        if not self.live.exists():
            return
        used_paths = set(map(self._get_path, self.live.read_pointer().versions))
        for directory in (self._path, self._path / VERSIONS_DIRECTORY):
            atomic.remove_incomplete_writes(directory)
        for path in self._path.glob(f"{VERSIONS_DIRECTORY}/*"):
            if path.name.isdecimal() and path not in used_paths:
                atomic.remove_path(path)


class _BucketVersions(VersionStore):
    """Every write of the pointer is conditional, and one reserves the number before anything is uploaded.

    A later reservation therefore makes the switch of an earlier publisher fail.
    """

    def __init__(self, path: BucketPath) -> None:
        self.live, self._path = LiveDirectory(path), path
        self._revision: ObjectInfo | None = None
        self._has_written = False
        with contextlib.suppress(FileNotFoundError):
            content, self._revision = (path / POINTER_FILENAME).read_object()
            self.pointer = Pointer.from_json(content, path / POINTER_FILENAME)

    def _get_path(self, version: int) -> BucketPath:
        return self._path / VERSIONS_DIRECTORY / self.live.get_run_path(version).name

    def write_pointer(self, pointer: Pointer) -> None:
        content = json.dumps(pointer.to_fields() | {"write": secrets.token_hex(8)}).encode()
        try:
            self._revision = (self._path / POINTER_FILENAME).replace_object(content, self._revision)
        except ConflictError as error:
            raise ListrecError(
                f"another publisher has changed {self._path}, so this one has stopped; "
                "repeat it if it is still needed"
            ) from error
        self.pointer, self._has_written = pointer, True

    def reserve_version(self) -> int:
        self.write_pointer(self.pointer._replace(last_version=self.pointer.last_version + 1))
        return self.pointer.last_version

    def store_version(self, version: int, source: Path, erasures: Erasures) -> None:
        target = self._get_path(version)
        with tempfile.TemporaryDirectory(prefix="listrec-") as temporary:
            _copy_run(source, copy := Path(temporary, "run"), erasures)
            target.remove_objects(list(target.list_objects()))
            target.upload_files(
                copy, [path.relative_to(copy).as_posix() for path in copy.rglob("*") if path.is_file()]
            )

    def scrub_version(self, version: int, erasures: Erasures) -> None:
        directory = RunDirectory.open(self._get_path(version))
        self.store_version(version, directory.path, erasures)

    def remove_unused_versions(self) -> None:
        """After this publisher's write, no other can name a lower number that its pointer lacks."""
        if not self._has_written:
            return
        # A write that failed may have applied.
        used = {*self.pointer.versions, *self.live.read_pointer().versions}
        unused_keys = [
            key
            for key in (self._path / VERSIONS_DIRECTORY).list_objects()
            if (name := key.partition("/")[0]).isdecimal()
            and int(name) <= self.pointer.last_version
            and int(name) not in used
        ]
        (self._path / VERSIONS_DIRECTORY).remove_objects(unused_keys)


@contextlib.contextmanager
def open_versions(path: Location) -> Iterator[VersionStore]:
    """Opens a live directory, or a new or empty one. On a disk, it waits for other publishers."""
    if isinstance(path, Path) and path.exists() and not path.is_dir():
        raise ListrecError(f"{path} is a file; publish to a new or empty directory")
    names = (
        [entry.name for entry in list_visible_entries(path)]
        if isinstance(path, Path)
        else sorted(path.list_objects())
    )
    if names and not LiveDirectory(path).exists():
        raise ListrecError(
            f"{path} is not a live directory: it holds other files, such as {names[0]}; "
            "publish to a new or empty directory"
        )
    if isinstance(path, BucketPath):
        yield _BucketVersions(path)
        return
    path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path / run_directory.LOCK_FILENAME):
        yield _LocalVersions(path)


def _copy_run(source: Path, target: Path, erasures: Erasures) -> None:
    """Copies a run atomically, without its erased users, and verifies the copy."""
    entries = [path for path in source.iterdir() if not any(map(path.match, _UNCOPIED_PATTERNS))]
    with atomic.write_atomically(target, is_directory=True) as temporary:
        _copy_entries(source, entries, temporary)
        with run_directory.report_location(temporary, source):
            RunDirectory(temporary).read_config()
            run = FinishedRun.load(temporary)
            if (scrubbed := scrubbing.scrub_run(run, erasures)) is not run:
                scrubbing.overwrite_run(RunDirectory(temporary), scrubbed)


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
