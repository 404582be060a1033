"""The log's tables, and the statements on them. They use SQLAlchemy Core and no feature of one database.

Databases do not detect most damage to rows. Each row therefore has a digest, and `log_head` has the XOR of
all digests, which an append updates without reading the other rows.
"""

import functools
import hashlib
import itertools
import json
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from listrec_jax.storage.log.entries import EVENT_KIND, Entry, Subject

_DIGESTS_PER_STATEMENT = 10_000

_METADATA = sa.MetaData()
_HEAD = sa.Table(
    "log_head",
    _METADATA,
    sa.Column("sequence", sa.BigInteger, nullable=False),
    sa.Column("checksum", sa.BigInteger, nullable=False),
    sa.Column("appended_checksum", sa.BigInteger, nullable=False),
)
_ENTRIES = sa.Table(
    "log_entries",
    _METADATA,
    sa.Column(
        "sequence", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True, autoincrement=False
    ),
    sa.Column("digest", sa.BigInteger, nullable=False, unique=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("id_json", sa.Text, nullable=False),  # An id can have a NUL, which not every database stores.
    sa.Column("field", sa.Text, nullable=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("value_json", sa.Text, nullable=False),
    sa.Column("time_ns", sa.BigInteger, nullable=False),
    sa.Column("order_ns", sa.BigInteger, nullable=False),
)
# It ties a log in a database to the directory that it was moved from. Other logs have no such table.
_IDENTITY = sa.Table("log_identity", sa.MetaData(), sa.Column("identity", sa.Text, nullable=False))
_ENTRY_COLUMNS = list(_ENTRIES.columns)[2:]
# Writers wait for each other at this row, so entries are committed in the order of their sequence numbers.
_LOCK_HEAD = sa.select(_HEAD).with_for_update()
_SELECT_HEAD = sa.select(_HEAD)
_SELECT_ENTRIES = sa.select(*_ENTRY_COLUMNS).where(_ENTRIES.c.sequence > sa.bindparam("after"))
_HAS_DIGEST = _ENTRIES.c.digest.in_(sa.bindparam("digests", expanding=True))
_SELECT_DIGESTS = sa.select(_ENTRIES.c.digest).where(_HAS_DIGEST)


class DamagedLogError(Exception):
    """The rows do not match their checksum."""


class Position(NamedTuple):
    """The content of `log_head`."""

    sequence: int = 0  # Of the last entry that was appended. A number is never reused.
    checksum: int = 0
    appended_checksum: int = 0  # It includes the removed rows, so a reader can continue after a removal.


def create_tables(connection: sa.Connection) -> None:
    _METADATA.create_all(connection)
    connection.execute(_HEAD.insert(), Position()._asdict())


def drop_entries(connection: sa.Connection) -> None:
    _METADATA.drop_all(connection)


def select_identity(connection: sa.Connection) -> str | None:
    return (
        connection.scalar(sa.select(_IDENTITY)) if sa.inspect(connection).has_table(_IDENTITY.name) else None
    )


def store_identity(connection: sa.Connection, identity: str) -> None:
    _IDENTITY.create(connection)
    connection.execute(_IDENTITY.insert(), {"identity": identity})


def select_entries(connection: sa.Connection, after: Position) -> tuple[list[Entry], Position]:
    """Returns the verified entries that follow `after`, or all of them if any of those were removed."""
    head = Position(*connection.execute(_SELECT_HEAD).one())
    if head == after:
        return [], head
    attempts = [(after.sequence, after.appended_checksum ^ head.appended_checksum)] if after.sequence else []
    for sequence, checksum in [*attempts, (0, head.checksum)]:
        rows = connection.execute(_SELECT_ENTRIES, {"after": sequence}).all()
        if _combine_digests(map(_compute_digest, rows), 0) == checksum:
            return list(map(_to_entry, rows)), head
    raise DamagedLogError("the log is damaged: its rows do not match its checksum")


def select_erasable_entries(connection: sa.Connection, user_ids: Iterable[str]) -> list[Entry]:
    """Returns the events of `user_ids`, and every entry that is no event."""
    select_rows = sa.select(*_ENTRY_COLUMNS).where
    statements = [select_rows(_ENTRIES.c.kind != EVENT_KIND)]
    for batch in itertools.batched(map(json.dumps, user_ids), _DIGESTS_PER_STATEMENT):
        statements.append(select_rows(_ENTRIES.c.kind == EVENT_KIND, _ENTRIES.c.id_json.in_(batch)))
    return [_to_entry(row) for statement in statements for row in connection.execute(statement)]


def insert_entries(connection: sa.Connection, entries: Iterable[Entry]) -> None:
    """Appends those of `entries` that the log does not have."""
    head = Position(*connection.execute(_LOCK_HEAD).one())
    rows = {_compute_digest(row): row for row in map(_to_row, entries)}
    for digest in _select_stored_digests(connection, rows):
        del rows[digest]
    if not rows:
        return
    names = _ENTRIES.columns.keys()
    numbered_rows = enumerate(rows.items(), head.sequence + 1)
    values = [
        dict(zip(names, (sequence, digest, *row), strict=True)) for sequence, (digest, row) in numbered_rows
    ]
    connection.execute(_ENTRIES.insert(), values)
    checksum = _combine_digests(rows, 0)
    new_head = Position(
        head.sequence + len(rows), head.checksum ^ checksum, head.appended_checksum ^ checksum
    )
    connection.execute(_HEAD.update(), new_head._asdict())


def delete_entries(connection: sa.Connection, entries: Iterable[Entry]) -> None:
    head = Position(*connection.execute(_LOCK_HEAD).one())
    digests = _select_stored_digests(connection, {_compute_digest(_to_row(entry)) for entry in entries})
    for batch in itertools.batched(digests, _DIGESTS_PER_STATEMENT):
        connection.execute(_ENTRIES.delete().where(_HAS_DIGEST), {"digests": batch})
    connection.execute(_HEAD.update(), {"checksum": _combine_digests(digests, head.checksum)})


def _select_stored_digests(connection: sa.Connection, digests: Iterable[int]) -> list[int]:
    batches = itertools.batched(digests, _DIGESTS_PER_STATEMENT)
    return [digest for batch in batches for digest in connection.scalars(_SELECT_DIGESTS, {"digests": batch})]


def _to_entry(row: Sequence[Any]) -> Entry:
    kind, id_json, *rest = row
    return Entry(Subject(kind, json.loads(id_json)), *rest)


def _to_row(entry: Entry) -> tuple[object, ...]:
    return entry.subject.kind, json.dumps(entry.subject.id), *entry[1:]


def _compute_digest(row: Iterable[object]) -> int:
    text = "\0".join(map(str, row))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _combine_digests(digests: Iterable[int], initial: int) -> int:
    return functools.reduce(operator.xor, digests, initial)
