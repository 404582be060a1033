"""Paths in S3 and Google Cloud Storage. Nothing here needs a rename or a lock."""

import contextlib
import dataclasses
import datetime
import functools
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from listrec_jax._internal import forking
from listrec_jax._internal.extras import import_extra
from listrec_jax._internal.paths import to_local_path
from listrec_jax.errors import ListrecError

SCHEMES = ("s3", "gs")
TRANSFER_THREAD_COUNT = 8
_RETRIES = {"max_retries": 5, "retry_timeout": datetime.timedelta(seconds=30)}
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": "1h"}


class ConflictError(ListrecError):
    """Another process has written an object since it was read."""


class ObjectInfo(NamedTuple):
    revision: Mapping[str, str]  # What a conditional write must match: `e_tag` and `version`.
    modification_time_ns: int


@functools.cache
def _connect_bucket(root: str, _environment: tuple[tuple[str, str], ...]) -> Any:
    """The client reads its endpoint and its keys from the environment."""
    module = import_extra("obstore.store", "buckets")
    allows_http = any(
        name.startswith("AWS_ENDPOINT") and value.startswith("http://") for name, value in _environment
    )
    return module.from_url(
        root, retry_config=_RETRIES, client_options=_TIMEOUTS | {"allow_http": allows_http}
    )


@dataclasses.dataclass(frozen=True)
class BucketPath:
    """An object or a prefix in a bucket, with the reading methods of `Path`. `str` gives its URL."""

    root: str  # Such as "s3://bucket".
    key: PurePosixPath

    def __str__(self) -> str:
        return "/".join([self.root, *self.key.parts])

    __fspath__ = __str__

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, key=self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, key=self.key.parent)

    def resolve(self) -> Self:
        return self

    absolute = resolve

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Any]:
        """Yields the client. Its errors become `OSError`s of one line."""
        forking.check_usable(f"access {self}", forking.OBSTORE)
        environment = tuple(entry for entry in os.environ.items() if entry[0].startswith(("AWS_", "GOOGLE_")))
        errors = import_extra("obstore.exceptions", "buckets")
        try:
            yield _connect_bucket(self.root, environment)
        except (errors.PreconditionError, errors.AlreadyExistsError) as error:
            raise ConflictError(f"another process has changed {self}") from error
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{self} does not exist") from error
        except (errors.BaseError, ValueError) as error:
            raise OSError(f"cannot access {self}: {str(error).partition('\n')[0]:.400}") from error

    def get_info(self) -> ObjectInfo | None:
        """Returns None if there is no such object."""
        with contextlib.suppress(FileNotFoundError), self._connect() as client:
            return _describe_object(client.head(str(self.key)))
        return None

    def exists(self) -> bool:
        return self.get_info() is not None

    is_file = exists

    def list_objects(self) -> dict[str, ObjectInfo]:
        """Returns every object below this prefix, by its relative key."""
        with self._connect() as client:
            objects = client.list("/".join(self.key.parts) or None).collect()
        infos = {
            PurePosixPath(entry["path"]).relative_to(self.key): _describe_object(entry) for entry in objects
        }
        # Web consoles store a directory as an empty object.
        directories = {parent for key in infos for parent in key.parents}
        return {str(key): info for key, info in infos.items() if key.parts and key not in directories}

    def glob(self, pattern: str) -> list[Self]:
        return [self / key for key in self.list_objects() if PurePosixPath(key).match(pattern)]

    def read_object(self) -> tuple[bytes, ObjectInfo]:
        with self._connect() as client:
            response = client.get(str(self.key))
            info = _describe_object(response.meta)
            return bytes(response.bytes()), info

    def read_bytes(self) -> bytes:
        return self.read_object()[0]

    def write_object(self, content: bytes | Path) -> None:
        with self._connect() as client:
            client.put(str(self.key), content)

    def replace_object(self, content: bytes, expected: ObjectInfo | None) -> ObjectInfo:
        """Writes `content` if the object is still `expected`, or absent for None. Else `ConflictError`."""
        try:
            with self._connect() as client:
                result = client.put(
                    str(self.key), content, mode=dict(expected.revision) if expected else "create"
                )
        except ConflictError:  # The client may have repeated a request that had succeeded.
            stored_content, info = self.read_object()
            if stored_content != content:
                raise
            return info
        return ObjectInfo(_get_revision(result), 0)

    def remove_object(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._connect() as client:
            client.delete(str(self.key))

    def download_objects(self, objects: Mapping[str, ObjectInfo], directory: Path) -> None:
        """Copies some results of `list_objects` to `directory`, with their modification times."""

        def download_object(key: str) -> None:
            source, target, time_ns = self / key, directory / key, objects[key].modification_time_ns
            target.parent.mkdir(parents=True, exist_ok=True)
            with source._connect() as client, target.open("wb") as stream:
                stream.writelines(client.get(str(source.key)).stream())
            os.utime(target, ns=(time_ns, time_ns))

        with ThreadPoolExecutor(TRANSFER_THREAD_COUNT) as pool:
            list(pool.map(download_object, objects))

    def upload_files(self, directory: Path, keys: list[str]) -> None:
        with ThreadPoolExecutor(TRANSFER_THREAD_COUNT) as pool:
            list(pool.map(lambda key: (self / key).write_object(directory / key), keys))

    def remove_objects(self, keys: list[str]) -> None:
        with ThreadPoolExecutor(TRANSFER_THREAD_COUNT) as pool:
            list(pool.map(lambda key: (self / key).remove_object(), keys))


def _get_revision(metadata: Mapping[str, Any]) -> dict[str, str]:
    return {name: metadata[name] for name in ("e_tag", "version") if metadata[name]}


def _describe_object(metadata: Mapping[str, Any]) -> ObjectInfo:
    return ObjectInfo(_get_revision(metadata), int(metadata["last_modified"].timestamp() * 1e9))


type Location = Path | BucketPath


def to_location(path: str | os.PathLike[str], argument: str) -> Location:
    """Returns a local path or a URL of a bucket. Raises `ListrecError` for any other URL."""
    scheme, separator, rest = os.fspath(path).partition("://")
    if not (separator and scheme in SCHEMES):
        return to_local_path(path, argument, "a local path or an s3:// or gs:// URL")
    bucket, _, key = rest.partition("/")
    if not bucket or set(bucket) & set("@:?") or ".." in key.split("/"):
        raise ListrecError(
            f"`{argument}` must be {scheme}://BUCKET/PATH; keys and endpoints come from the environment"
        )
    return BucketPath(f"{scheme}://{bucket}", PurePosixPath(key.strip("/")))
