"""The live directory: copies of published runs, a pointer to the current one, and the edits to all of them.

    live.json         the retained versions, the current one first; replacing this file is the switch
    versions/000007/  a copy of a run, which is replaced only to remove erased users
    edits.sqlite      see `log_access`

Readers take no lock. `publisher` removes a copy only after live.json has ceased to name it.
"""

import dataclasses
import json
from typing import NamedTuple, Self

from listrec_jax._internal.buckets import Location
from listrec_jax.errors import ListrecError
from listrec_jax.storage import log_access, run_directory
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.files import JsonObject
from listrec_jax.storage.finished_run import FinishedRun
from listrec_jax.storage.log import reconciliation
from listrec_jax.storage.log.entries import Entry, ModelVersion
from listrec_jax.storage.log_store import LogStore
from listrec_jax.storage.run_directory import load_finished_artifact

FORMAT_VERSION = 1
POINTER_FILENAME = "live.json"
VERSIONS_DIRECTORY = "versions"


class Pointer(NamedTuple):
    """The content of live.json."""

    versions: list[int]  # The current version, and then those that a rollback returns to.
    last_version: int  # The highest so far. A number is never reused.

    @classmethod
    def from_json(cls, content: bytes, path: Location) -> Self:
        try:
            fields = json.loads(content)
            if fields["format"] <= FORMAT_VERSION:
                return cls([int(version) for version in fields["versions"]], int(fields["last_version"]))
        except (ValueError, KeyError, TypeError) as error:
            raise ListrecError(f"{path} is damaged: {error!r}") from error
        raise ListrecError(f"{path} has format {fields['format']}; upgrade listrec-jax")

    def to_fields(self) -> JsonObject:
        return {"format": FORMAT_VERSION} | self._asdict()


class PublishedModel(NamedTuple):
    version: int
    artifact: ModelArtifact


@dataclasses.dataclass(frozen=True)
class LiveDirectory:
    path: Location

    def exists(self) -> bool:
        return (self.path / POINTER_FILENAME).exists()

    def read_pointer(self) -> Pointer:
        path = self.path / POINTER_FILENAME
        try:
            return Pointer.from_json(path.read_bytes(), path)
        except FileNotFoundError:
            raise ListrecError(f"{self.path} is not a live directory: it has no {POINTER_FILENAME}") from None

    def read_current_version(self) -> int:
        if not (versions := self.read_pointer().versions):
            raise ListrecError(f"nothing has been published to {self.path}")
        return versions[0]

    def get_run_path(self, version: int) -> Location:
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
    def load(cls, path: Location) -> Self:
        check_not_published_copy(path)
        live = LiveDirectory(path)
        version = live.read_current_version() if live.exists() else 0
        run = FinishedRun.load(live.get_run_path(version) if version else path)
        entries = open_log(path).read_entries()
        return cls(
            run, reconciliation.list_exported_entries(entries, ModelVersion(version, run.artifact.export))
        )


def open_log(path: Location) -> LogStore:
    """Returns the log of a run or a live directory. Raises `LogError` if it must have one, and has none."""
    is_run = (path / run_directory.HEADER_FILENAME).exists()
    is_required = LiveDirectory(path).exists() or (is_run and run_directory.read_header(path).needs_log)
    return log_access.open_store(path, is_required=is_required)


def check_not_published_copy(path: Location) -> None:
    """Raises `ListrecError` for a run inside a live directory, which would be served without its edits."""
    parent = path.resolve().parent
    if parent.name == VERSIONS_DIRECTORY and LiveDirectory(parent.parent).exists():
        raise ListrecError(f"{path} is part of the live directory {parent.parent}; open that instead")
