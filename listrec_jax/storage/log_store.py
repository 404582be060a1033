"""What every store of the log does. `log_access` opens the one that a directory has."""

import abc
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import sqlalchemy as sa

from listrec_jax._internal.buckets import Location
from listrec_jax.errors import ListrecError
from listrec_jax.storage.log import schema
from listrec_jax.storage.log.entries import Entry
from listrec_jax.storage.log.erasures import Erasures

type Operation = Callable[[sa.Connection], object]
"""The statements of one transaction. Repeating them must be harmless."""


class LogError(ListrecError):
    """The log cannot be read or written."""


class Cursor(NamedTuple):
    """How far a reader has read, and when."""

    position: schema.Position = schema.Position()
    read_time: float = float("-inf")  # When the read began, on the monotonic clock.
    signature: object = None  # How the file looked then.
    first_seen_time: float = 0.0  # Of `signature`.


@dataclasses.dataclass(eq=False)
class LogStore(abc.ABC):
    directory: Location  # The run or the live directory.
    # Whether a missing log is an error, since restricted lists would be served again.
    is_required: bool = False

    # For how many seconds a reader may go on with the entries that it has, while the store cannot be read.
    max_staleness: ClassVar[float] = 0

    @abc.abstractmethod
    def check_exists(self) -> None:
        """Raises `LogError` if the log is missing."""

    @abc.abstractmethod
    def is_unchanged(self, cursor: Cursor, max_age: float) -> bool:
        """Returns True, without waiting, if no entry after `cursor` is older than `max_age` seconds."""

    @abc.abstractmethod
    def read_new_entries(self, cursor: Cursor) -> tuple[list[Entry], Cursor]:
        """Returns the entries after `cursor`, possibly with earlier ones, and the cursor after them."""

    @abc.abstractmethod
    def run_transaction(self, operation: Operation, *, removes_text: bool = False) -> None:
        """Commits `operation` durably, or raises `LogError`."""

    def read_entries(self) -> list[Entry]:
        return self.read_new_entries(Cursor())[0]

    def append_entries(self, entries: Sequence[Entry]) -> None:
        """Stores all of `entries` or none. An entry that the log has is not repeated."""
        if entries:
            self.run_transaction(lambda connection: schema.insert_entries(connection, entries))

    def remove_entries(self, entries: Sequence[Entry]) -> None:
        if entries:
            self.run_transaction(
                lambda connection: schema.delete_entries(connection, entries), removes_text=True
            )

    def erase_entries(self, markers: Sequence[Entry], user_ids: Sequence[str]) -> None:
        """Stores `markers` and, in the same transaction, removes the entries that they make void."""

        def erase_rows(connection: sa.Connection) -> None:
            schema.insert_entries(connection, markers)
            entries = schema.select_erasable_entries(connection, user_ids)
            schema.delete_entries(connection, filter(Erasures(entries).is_void, entries))

        self.run_transaction(erase_rows, removes_text=True)


class RemoteLogStore(LogStore):
    """A store that is asked over the network, and so not on every request."""

    max_staleness = 300

    def is_unchanged(self, cursor: Cursor, max_age: float) -> bool:
        return time.monotonic() - cursor.read_time < max_age
