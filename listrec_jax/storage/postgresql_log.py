"""The log in PostgreSQL, which servers on several machines share."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Iterator

import sqlalchemy as sa

from listrec_jax._internal import database_urls
from listrec_jax.storage.log import schema
from listrec_jax.storage.log.entries import Entry
from listrec_jax.storage.log_store import Cursor, LogError, Operation, RemoteLogStore

# A host that has vanished is noticed within seconds. The URL can override these.
_CONNECTION_DEFAULTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "5",
    "keepalives_interval": "1",
}
# A frozen writer holds the lock on `log_head`, so the server ends it.
_WRITER_SETTINGS = "SET LOCAL lock_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '120s'"


@functools.cache
def _get_engine(url: sa.URL, _process_id: int) -> sa.Engine:
    """A forked process must not use its parent's connections."""
    url = database_urls.select_driver(url).set(query=_CONNECTION_DEFAULTS | dict(url.query))
    return sa.create_engine(
        url, pool_pre_ping=True, hide_parameters=True, connect_args={"prepare_threshold": None}
    )


@dataclasses.dataclass(eq=False, kw_only=True)
class PostgresqlLog(RemoteLogStore):
    url: sa.URL = dataclasses.field(repr=False)
    identity: str

    @contextlib.contextmanager
    def _open_transaction(self, action: str, isolation_level: str) -> Iterator[sa.Connection]:
        try:
            with (
                _get_engine(self.url, os.getpid()).connect() as connection,
                connection.execution_options(isolation_level=isolation_level).begin(),
            ):
                yield connection
        except (sa.exc.SQLAlchemyError, schema.DamagedLogError) as error:
            cause = database_urls.describe_error(error, self.url)
            raise LogError(
                f"cannot {action} the edits in {database_urls.format_url(self.url)}: {cause}"
            ) from None

    def create_if_missing(self) -> None:
        with self._open_transaction("store", "READ COMMITTED") as connection:
            if schema.select_identity(connection) is None:
                schema.store_identity(connection, self.identity)
                schema.create_tables(connection)
        self.check_exists()

    def check_exists(self) -> None:
        with self._open_transaction("read", "READ COMMITTED") as connection:
            identity = schema.select_identity(connection)
        if identity != self.identity:
            content = "no log" if identity is None else "the log of another directory"
            raise LogError(
                f"{database_urls.format_url(self.url)} has {content}, and not that of {self.directory}; "
                "each directory needs a database or a schema of its own"
            )

    def read_new_entries(self, cursor: Cursor) -> tuple[list[Entry], Cursor]:
        now = time.monotonic()
        with self._open_transaction("read", "REPEATABLE READ") as connection:  # The rows must match the head.
            entries, position = schema.select_entries(connection, cursor.position)
        return entries, Cursor(position, now)

    def run_transaction(self, operation: Operation, *, removes_text: bool = False) -> None:
        # After waiting for the lock on the head, a writer must see what its predecessor committed.
        with self._open_transaction("store", "READ COMMITTED") as connection:
            connection.exec_driver_sql(_WRITER_SETTINGS)
            operation(connection)
