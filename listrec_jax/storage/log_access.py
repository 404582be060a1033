"""Opens the store that has a directory's log, and moves a log to PostgreSQL.

Every directory with a log has `edits.sqlite`. After a move, that file holds only the log's identity.
"""

import contextlib
import contextvars
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from listrec_jax._internal import database_urls
from listrec_jax._internal.buckets import Location
from listrec_jax.errors import ListrecError
from listrec_jax.storage import sqlite_log
from listrec_jax.storage.bucket_log import BucketLog
from listrec_jax.storage.log import schema
from listrec_jax.storage.log_store import LogError, LogStore
from listrec_jax.storage.postgresql_log import PostgresqlLog
from listrec_jax.storage.sqlite_log import SqliteLog

STORE_VARIABLE = "LISTREC_STORE"
_given_store = contextvars.ContextVar[str | None]("store", default=None)


@contextlib.contextmanager
def use_store(store: str | None) -> Iterator[None]:
    """In the block, `store` takes precedence over the environment variable."""
    token = _given_store.set(store or _given_store.get())
    try:
        yield
    finally:
        _given_store.reset(token)


def get_store_url(*, reads_environment: bool = True) -> sa.URL | None:
    if not (text := _given_store.get() or (reads_environment and os.environ.get(STORE_VARIABLE))):
        return None
    url = database_urls.parse_url(text, "store")
    if url.get_backend_name() != database_urls.POSTGRESQL:
        raise ListrecError(f"`store` must be a postgresql:// URL, got the scheme {url.drivername}")
    return url


def open_file_log(directory: Location, *, is_required: bool = False) -> SqliteLog | BucketLog:
    return (
        SqliteLog(directory.absolute(), is_required)
        if isinstance(directory, Path)
        else BucketLog(directory, is_required)
    )


def open_store(directory: Location, *, is_required: bool) -> LogStore:
    """Raises `LogError` if the log is required and missing, or is in a database that cannot be read."""
    file_log = open_file_log(directory, is_required=is_required)
    log: LogStore = file_log
    if (identity := file_log.read_moved_identity()) is not None:
        if (url := get_store_url()) is None:
            raise LogError(
                f"the edits of {directory} are in a database; "
                f"pass its URL as `store` (--store), or set {STORE_VARIABLE}"
            )
        log = PostgresqlLog(file_log.directory, True, url=url, identity=identity)
    if log.is_required:
        log.check_exists()
    return log


def check_store_is_used(log: LogStore, *, reads_environment: bool) -> None:
    """Raises if a database is given, but the log is a file, whose edits other machines would not get."""
    if get_store_url(reads_environment=reads_environment) and not isinstance(log, PostgresqlLog):
        raise ListrecError(
            f"a `store` is given, but the edits of {log.directory} are in a file; "
            "move them with `listrec move_log`"
        )


def move_to_database(directory: Location, url: sa.URL) -> None:
    """Moves the log of `directory`. After an interruption or a success, it can be repeated."""
    file_log = open_file_log(directory)
    if (moved_identity := file_log.read_moved_identity()) is not None:
        PostgresqlLog(directory, url=url, identity=moved_identity).check_exists()
        return

    def assign_identity(connection: sa.Connection) -> None:
        if schema.select_identity(connection) is None:
            schema.store_identity(connection, secrets.token_hex(16))

    def move_entries(connection: sa.Connection) -> None:
        """The file stays locked until it is marked, so no edit is left behind."""
        log = PostgresqlLog(directory, url=url, identity=str(schema.select_identity(connection)))
        log.create_if_missing()
        log.append_entries(schema.select_entries(connection, schema.Position())[0])
        sqlite_log.mark_as_moved(connection)

    file_log.run_transaction(assign_identity)
    file_log.run_transaction(move_entries, removes_text=True)
