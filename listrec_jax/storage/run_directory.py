"""The run directory. docs/reference/run-format.md describes its files."""

import contextlib
import dataclasses
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import filelock

from listrec_jax._internal.buckets import Location
from listrec_jax.data.export_times import ExportTimes
from listrec_jax.errors import ListrecError
from listrec_jax.models.blend import list_model_classes
from listrec_jax.storage import atomic, checkpoints, files
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.checkpoints import Checkpoint
from listrec_jax.storage.class_lookup import ClassFinder
from listrec_jax.storage.files import JsonObject
from listrec_jax.storage.migrations import format_1, format_2

FORMAT_VERSION = 3
HEADER_FILENAME = "run.json"
CONFIG_FILENAME = "config.json"
METRICS_FILENAME = "metrics.json"
LOCK_FILENAME = ".lock"
PER_USER_FILENAME = "per_user.parquet"


@dataclasses.dataclass(frozen=True)
class RunHeader:
    """The content of run.json."""

    data: dict[str, str]  # A digest of each table.
    finished: bool = False
    format: int = FORMAT_VERSION
    export: ExportTimes = dataclasses.field(default_factory=ExportTimes)
    needs_log: bool = False  # Whether the run took restrictions from `train.init_from`.


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def open(cls, location: Location, prefixes: tuple[str, ...] = ("",)) -> Self:
        """For a bucket, it copies the files with `prefixes`. The copy lasts as long as the result."""
        if isinstance(location, Path):
            return cls(location)
        read_header(location)
        directory = cls(Path(tempfile.mkdtemp(prefix="listrec-")))
        weakref.finalize(directory, shutil.rmtree, directory.path, ignore_errors=True)
        objects = {key: info for key, info in location.list_objects().items() if key.startswith(prefixes)}
        location.download_objects(objects, directory.path)
        return directory

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / "checkpoints"

    @property
    def final_checkpoint(self) -> Path:
        return self.checkpoint_directory / "final"

    @property
    def record_checkpoint(self) -> Path:
        return self.checkpoint_directory / "record"

    @property
    def parent_run(self) -> "RunDirectory":
        """Until the run finishes, a copy of the checkpoints of `train.init_from`."""
        return RunDirectory(self.checkpoint_directory / "parent")

    def read_header(self) -> RunHeader:
        return read_header(self.path)

    def write_header(self, header: RunHeader) -> None:
        files.write_json(self.path / HEADER_FILENAME, dataclasses.asdict(header))

    def read_config(self) -> JsonObject:
        path = self.path / CONFIG_FILENAME
        try:
            return dict(files.read_json(path))
        except (OSError, ValueError, TypeError) as error:
            raise ListrecError(f"{path} is damaged: {error}") from error

    def write_config(self, config: JsonObject) -> None:
        try:
            files.write_json(self.path / CONFIG_FILENAME, config)
        except (ValueError, TypeError) as error:
            raise ListrecError(f"the config cannot be saved as {CONFIG_FILENAME}: {error}") from error

    def has_checkpoint(self) -> bool:
        return self.final_checkpoint.exists() or bool(self._list_round_checkpoints())

    def save_round_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Saves `checkpoint`, and then removes the earlier ones."""
        number = max((int(path.name) for path in self._list_round_checkpoints()), default=0) + 1
        directory = self.checkpoint_directory / f"{number:06}"
        checkpoints.save_checkpoint(directory, checkpoint)
        self.remove_round_checkpoints(keep=directory)

    def load_round_checkpoint(self, model_settings: JsonObject) -> Checkpoint | None:
        """Returns the latest checkpoint of an unfinished run with that `model` section, if it has one."""
        if not (directories := self._list_round_checkpoints()):
            return None
        directory, model_name = directories[-1], model_settings["name"]
        with checkpoints.report_damage(directory):
            manifest = files.read_json(directory / checkpoints.MANIFEST_FILENAME)
            if format_1.is_format_1(manifest):
                checkpoint = format_1.load_round_checkpoint(directory, manifest, model_name)
            else:
                class_finder = ClassFinder(list_model_classes(model_settings))
                checkpoint = checkpoints.load_checkpoint(directory, class_finder, to_device=True)
            return format_2.upgrade_round_checkpoint(checkpoint, model_name)

    def remove_round_checkpoints(self, *, keep: Path | None = None) -> None:
        """Removes every round checkpoint but `keep`, and what interrupted saves left behind."""
        incomplete = self.checkpoint_directory.glob(f"*{atomic.TEMPORARY_SUFFIX}")
        for path in [*self._list_round_checkpoints(), *incomplete]:
            if path != keep:
                atomic.remove_path(path)

    def save_artifact(self, artifact: ModelArtifact) -> None:
        checkpoints.save_checkpoint(self.final_checkpoint, artifact.to_checkpoint())

    def load_artifact(self) -> ModelArtifact:
        has_header = (self.path / HEADER_FILENAME).exists()  # A format 2 run stored its parent without one.
        export = self.read_header().export if has_header else ExportTimes()
        with checkpoints.report_damage(self.final_checkpoint):
            checkpoint = format_2.upgrade_final_checkpoint(self._load_final_checkpoint())
            return dataclasses.replace(ModelArtifact.from_checkpoint(checkpoint), export=export)

    def _load_final_checkpoint(self) -> Checkpoint:
        directory = self.final_checkpoint
        manifest = files.read_json(directory / checkpoints.MANIFEST_FILENAME)
        if format_1.is_format_1(manifest):
            return format_1.load_final_checkpoint(directory, manifest)
        model_settings = checkpoints.read_manifest(directory)["metadata"]["model"]
        return checkpoints.load_checkpoint(directory, ClassFinder(list_model_classes(model_settings)))

    def _list_round_checkpoints(self) -> list[Path]:
        directories = [path for path in self.checkpoint_directory.glob("*") if path.name.isdecimal()]
        return sorted(directories, key=lambda path: int(path.name))


def read_header(location: Location) -> RunHeader:
    path = location / HEADER_FILENAME
    if not path.is_file():
        raise ListrecError(f"{location} is not a run directory: it has no {HEADER_FILENAME}")
    try:
        fields = files.read_json(path)
        if fields["format"] <= FORMAT_VERSION:
            export = ExportTimes(**fields.pop("export", {}))
            return RunHeader(dict(fields.pop("data")), fields.pop("finished"), export=export, **fields)
    except (ValueError, KeyError, TypeError) as error:
        raise ListrecError(f"{path} is damaged: {error!r}") from error
    raise ListrecError(
        f"{location} has run format {fields['format']}, "
        f"but this version reads up to {FORMAT_VERSION}; upgrade listrec-jax"
    )


def check_finished(location: Location) -> None:
    if not read_header(location).finished:
        raise ListrecError(f"the run in {location} has not finished; repeat its train command to resume it")


def load_finished_artifact(location: Location) -> ModelArtifact:
    """Returns the artifact of the run at `location`. Raises `ListrecError` if the run has not finished."""
    check_finished(location)
    directory = RunDirectory.open(location, (HEADER_FILENAME, "checkpoints/final/"))
    with report_location(directory.path, location):
        return directory.load_artifact()


@contextlib.contextmanager
def report_location(copy: Path, location: Location) -> Iterator[None]:
    """Makes the errors in the block name `location`, and not its temporary `copy`."""
    try:
        yield
    except ListrecError as error:
        if copy == location:
            raise
        raise ListrecError(str(error).replace(str(copy), str(location))) from error


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Locks `directory` for this process. The operating system releases the lock if the process dies."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / LOCK_FILENAME)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ListrecError(f"another run is using {directory}") from None
    try:
        atomic.remove_incomplete_writes(directory)
        yield
    finally:
        lock.release()
