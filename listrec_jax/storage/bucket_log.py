"""The log as a SQLite file in a bucket. A write replaces the whole file, if nobody else has meanwhile."""

import contextlib
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from listrec_jax._internal.buckets import BucketPath, ConflictError, ObjectInfo
from listrec_jax.storage.log.entries import Entry
from listrec_jax.storage.log_store import Cursor, LogError, Operation, RemoteLogStore
from listrec_jax.storage.sqlite_log import LOG_FILENAME, SqliteLog

MAX_ATTEMPT_COUNT = 10


class BucketLog(RemoteLogStore):
    directory: BucketPath

    @contextlib.contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LogError(str(error)) from error

    @contextlib.contextmanager
    def _open_copy(self) -> Iterator[tuple[SqliteLog, ObjectInfo | None]]:
        with self._report_errors(), tempfile.TemporaryDirectory(prefix="listrec-") as temporary:
            copy, info = SqliteLog(self.directory, self.is_required, Path(temporary, LOG_FILENAME)), None
            with contextlib.suppress(FileNotFoundError):
                content, info = (self.directory / LOG_FILENAME).read_object()
                copy.path.write_bytes(content)
            yield copy, info

    def check_exists(self) -> None:
        with self._open_copy() as (copy, _):
            copy.check_exists()

    def create_if_missing(self) -> None:
        self.run_transaction(lambda connection: None)

    def read_moved_identity(self) -> str | None:
        with self._open_copy() as (copy, _):
            return copy.read_moved_identity()

    def read_new_entries(self, cursor: Cursor) -> tuple[list[Entry], Cursor]:
        now = time.monotonic()
        with self._report_errors():
            info = (self.directory / LOG_FILENAME).get_info()
        if info is None or info.revision == cursor.signature:
            return [], cursor._replace(read_time=now)
        with self._open_copy() as (copy, info):
            entries, (position, *_) = copy.read_new_entries(Cursor(cursor.position))
        return entries, Cursor(position, now, info and info.revision)

    def run_transaction(self, operation: Operation, *, removes_text: bool = False) -> None:
        for attempt in range(MAX_ATTEMPT_COUNT):
            with contextlib.suppress(ConflictError), self._open_copy() as (copy, info):
                copy.run_transaction(operation, removes_text=removes_text)
                (self.directory / LOG_FILENAME).replace_object(copy.path.read_bytes(), info)
                return
            time.sleep(random.uniform(0, 0.1 * (attempt + 1)))
        raise LogError(
            f"too many processes write {self.directory / LOG_FILENAME}; move it with `listrec move_log`"
        )
