"""A local copy of an output directory in a bucket. A command writes the copy, and uploads it at safe points.

A checkpoint counts once its manifest is in the bucket, and a run has finished once its header says so. Both
are uploaded after the files that they vouch for, so a process may be killed at any moment.
"""

import contextlib
import contextvars
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from listrec_jax._internal import distributed
from listrec_jax._internal.buckets import BucketPath, Location, ObjectInfo
from listrec_jax.errors import ListrecError
from listrec_jax.storage import atomic
from listrec_jax.storage.checkpoints import MANIFEST_FILENAME
from listrec_jax.storage.run_directory import HEADER_FILENAME, report_location

OWNER_FILENAME = ".owner"  # A bucket has no lock, so the latest process to start writes its token here.
_LOCAL_SUFFIXES = (".lock", "-journal", atomic.TEMPORARY_SUFFIX)

type _Signature = tuple[int, int, int]


def _get_manifest_key(key: str) -> str | None:
    """Returns the manifest of the innermost checkpoint that has the file `key`, if there is one."""
    path = PurePosixPath(key)
    checkpoints = [
        parent for parent in path.parents if parent.parent.name == "checkpoints" and parent.name != "parent"
    ]
    return str(checkpoints[0] / MANIFEST_FILENAME) if checkpoints else None


class _Mirror:
    def __init__(self, remote: BucketPath, path: Path) -> None:
        self.remote, self.path = remote, path
        self._token = secrets.token_hex(16).encode()
        self._downloaded: Mapping[str, ObjectInfo] = {}
        # By each key in the bucket, the local file that it equals.
        self._uploaded: dict[str, _Signature | None] = {}

    def claim_directory(self) -> None:
        keys = self.remote.list_objects().keys()
        if keys and keys.isdisjoint([OWNER_FILENAME, HEADER_FILENAME]):
            raise ListrecError(
                f"{self.remote} is not empty: it holds other files, such as {min(keys)}; "
                "choose a new or empty directory"
            )
        (self.remote / OWNER_FILENAME).write_object(self._token)

    def _list_files(self) -> dict[str, _Signature]:
        files = {}
        for path in filter(Path.is_file, self.path.rglob("*")):
            relative, status = path.relative_to(self.path), path.stat()
            if not any(name.endswith(_LOCAL_SUFFIXES) for name in relative.parts):
                files[relative.as_posix()] = status.st_mtime_ns, status.st_size, status.st_ino
        return files

    def download_changes(self) -> None:
        """Leaves out incomplete checkpoints. The next upload removes them."""
        listed = {key: info for key, info in self.remote.list_objects().items() if key != OWNER_FILENAME}
        objects = {key: info for key, info in listed.items() if (_get_manifest_key(key) or key) in listed}
        for key in self._downloaded.keys() - objects.keys():
            atomic.remove_path((self.path / (_get_manifest_key(key) or f"{key}/file")).parent)
        changed = {key: info for key, info in objects.items() if info != self._downloaded.get(key)}
        self.remote.download_objects(changed, self.path)
        self._downloaded, self._uploaded = objects, dict.fromkeys(listed) | self._list_files()

    def upload_changes(self) -> None:
        remote, files = self.remote, self._list_files()
        changed = sorted(
            (key for key in files if files[key] != self._uploaded.get(key)), key=files.__getitem__
        )
        removed = self._uploaded.keys() - files.keys()
        if not (changed or removed):
            return
        if (remote / OWNER_FILENAME).read_bytes() != self._token:
            raise ListrecError(f"another run has started using {remote}")
        manifests = [key for key in changed if key == _get_manifest_key(key)]
        headers = [key for key in changed if PurePosixPath(key).name == HEADER_FILENAME]
        remote.remove_objects([key for key in manifests if key in self._uploaded])
        remote.upload_files(self.path, [key for key in changed if key not in {*manifests, *headers}])
        for key in manifests:  # In the order in which they were written.
            remote.upload_files(self.path, [key])
        remote.remove_objects([key for key in removed if key == _get_manifest_key(key)])
        remote.remove_objects([key for key in removed if key != _get_manifest_key(key)])
        remote.upload_files(self.path, headers)
        self._uploaded = dict(files)


_current_mirror = contextvars.ContextVar[_Mirror | None]("mirror", default=None)


@contextlib.contextmanager
def open_directory(location: Location) -> Iterator[Path]:
    """Yields `location` or, for a bucket, its mirror. In the block, the functions below apply to that."""
    if isinstance(location, Path):
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="listrec-") as temporary:
        mirror = _Mirror(location, Path(temporary))
        token = _current_mirror.set(mirror)
        try:
            if distributed.is_leader():
                mirror.claim_directory()
                mirror.download_changes()
            with report_location(mirror.path, location):
                yield mirror.path
            upload_changes()
        finally:
            _current_mirror.reset(token)


def upload_changes() -> None:
    """Makes what has been written so far durable."""
    if (mirror := _current_mirror.get()) and distributed.is_leader():
        mirror.upload_changes()


def share_with_hosts() -> None:
    """Blocks until every host can read what the leader has written."""
    upload_changes()
    distributed.wait_for_hosts()
    if mirror := _current_mirror.get():
        if not distributed.is_leader():
            mirror.download_changes()
        distributed.wait_for_hosts()


def get_location(path: Path) -> Location:
    """Returns where `path` is kept after the command."""
    mirror = _current_mirror.get()
    return mirror.remote / path.relative_to(mirror.path).as_posix() if mirror else path
