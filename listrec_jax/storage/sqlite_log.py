"""The log as a SQLite file in a run or a live directory.

A connection lasts for one operation, so none crosses a fork or a pickle. The database uses a rollback
journal, which, unlike a write-ahead log, can be read on a read-only file system.
"""

import contextlib
import dataclasses
import functools
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import sqlalchemy as sa

from listrec_jax.storage.atomic import write_atomically
from listrec_jax.storage.log import schema
from listrec_jax.storage.log.entries import Entry
from listrec_jax.storage.log_store import Cursor, LogError, LogStore, Operation
from listrec_jax.storage.migrations import format_2_edits

LOG_FILENAME = "edits.sqlite"
_SCHEMA_VERSION = 2
_MOVED_VERSION = 2**20  # The file has only the identity of a log that is in a database.
_BUSY_TIMEOUT_SECONDS = 30
# Two writes within this time can leave the same timestamps. Some file systems store only whole seconds.
_FINE_RESOLUTION_SECONDS, _COARSE_RESOLUTION_SECONDS = 0.05, 2

# SQLite tracks its file locks in process memory, which a fork must not copy while a connection is open.
_connection_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_connection_lock.acquire,
        after_in_parent=_connection_lock.release,
        after_in_child=_connection_lock.release,
    )


class _FileSignature(NamedTuple):
    inode: int
    size: int
    modification_time_ns: int
    change_time_ns: int


@dataclasses.dataclass(eq=False)
class SqliteLog(LogStore):
    copy: Path | None = None  # The file to use, if `directory` is in a bucket.

    @functools.cached_property
    def path(self) -> Path:
        return self.copy or Path(self.directory).absolute() / LOG_FILENAME

    def create_if_missing(self) -> None:
        """Creates the file atomically, so that an empty one always means damage."""
        if self.path.exists():
            return
        with self._report_errors("store"), filelock.FileLock(self.path.with_name(f".{LOG_FILENAME}.lock")):
            if not self.path.exists():
                with write_atomically(self.path) as temporary:
                    temporary.touch()  # SQLite would choose its own mode, whatever the umask allows.
                    with _open_transaction(temporary, is_writer=True) as connection:
                        _create_tables(connection)

    def check_exists(self) -> None:
        if not self.path.exists():
            raise LogError(
                f"{self.directory / LOG_FILENAME} is missing; "
                "restore it from a backup, or start from a new directory"
            )

    def is_unchanged(self, cursor: Cursor, max_age: float) -> bool:
        """It is exact, and costs one `stat` call."""
        try:
            signature = self._get_signature()
        except OSError:
            return False  # Reading reports the error.
        if signature is None:
            return True
        resolution = (
            _FINE_RESOLUTION_SECONDS if signature.change_time_ns % 10**9 else _COARSE_RESOLUTION_SECONDS
        )
        return signature == cursor.signature and cursor.read_time - cursor.first_seen_time > resolution

    def read_new_entries(self, cursor: Cursor) -> tuple[list[Entry], Cursor]:
        """Without a file, there are none."""
        with self._report_errors("read"):
            now, signature = time.monotonic(), self._get_signature()
            if signature is None:
                return [], cursor
            with _open_transaction(self.path) as connection:
                if _read_schema_version(connection) == _SCHEMA_VERSION:
                    entries, position = schema.select_entries(connection, cursor.position)
                else:
                    entries, position = (
                        format_2_edits.read_entries(connection, self.directory),
                        schema.Position(),
                    )
        return entries, Cursor(
            position, now, signature, cursor.first_seen_time if signature == cursor.signature else now
        )

    def read_moved_identity(self) -> str | None:
        """Returns the identity of the log if it has been moved to a database, and otherwise None."""
        if not self.path.exists():
            return None
        with self._report_errors("read"), _open_transaction(self.path) as connection:
            is_moved = connection.exec_driver_sql("PRAGMA user_version").scalar_one() == _MOVED_VERSION
            return schema.select_identity(connection) if is_moved else None

    def run_transaction(self, operation: Operation, *, removes_text: bool = False) -> None:
        if self.is_required:
            self.check_exists()
        self.create_if_missing()
        with self._report_errors("store"):
            with _open_transaction(self.path, is_writer=True) as connection:
                if _read_schema_version(connection) < _SCHEMA_VERSION:
                    entries = format_2_edits.read_entries(connection, self.directory)
                    format_2_edits.drop_tables(connection)
                    _create_tables(connection)
                    schema.insert_entries(connection, entries)
                operation(connection)
            # Even with `secure_delete`, a page can keep an old copy of a row that has moved.
            if removes_text:
                with _connection_lock, _get_engine(self.path).connect() as connection:
                    connection.exec_driver_sql("VACUUM")

    def _get_signature(self) -> _FileSignature | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return _FileSignature(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @contextlib.contextmanager
    def _report_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, schema.DamagedLogError, OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "orig", error)  # SQLAlchemy's own message quotes the users' values.
            raise LogError(
                f"cannot {action} the edits in {self.directory / LOG_FILENAME}: {cause}"
            ) from error


@functools.lru_cache(maxsize=16)  # An engine caches its compiled statements.
def _get_engine(path: Path) -> sa.Engine:
    def connect_file() -> sqlite3.Connection:
        """A write-protected file is opened read-only, and a missing one is not created."""
        uri = f"{path.as_uri()}?mode=rw"
        return sqlite3.connect(uri, uri=True, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None)

    return sa.create_engine("sqlite://", creator=connect_file, poolclass=sa.NullPool, hide_parameters=True)


@contextlib.contextmanager
def _open_transaction(path: Path, *, is_writer: bool = False) -> Iterator[sa.Connection]:
    with _connection_lock, _get_engine(path).begin() as connection:
        if is_writer:
            connection.exec_driver_sql("PRAGMA synchronous = EXTRA")  # Also flushes the journal's removal.
            connection.exec_driver_sql("PRAGMA secure_delete = ON")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if is_writer else "BEGIN")
        yield connection


def _create_tables(connection: sa.Connection) -> None:
    schema.create_tables(connection)
    connection.exec_driver_sql(f"PRAGMA user_version = {_SCHEMA_VERSION}")


def mark_as_moved(connection: sa.Connection) -> None:
    """Leaves only the identity. A process that still uses the file then fails, and misses no restriction."""
    schema.drop_entries(connection)
    connection.exec_driver_sql(f"PRAGMA user_version = {_MOVED_VERSION}")


def _read_schema_version(connection: sa.Connection) -> int:
    version = connection.exec_driver_sql("PRAGMA user_version").scalar_one()
    if not version:
        raise schema.DamagedLogError("the file is damaged: it has no schema version")
    if version == _MOVED_VERSION:
        raise schema.DamagedLogError("they have been moved to a database; restart with `store` (--store)")
    if version > _SCHEMA_VERSION:
        raise schema.DamagedLogError(f"the schema version is {version}; upgrade listrec-jax")
    return version
