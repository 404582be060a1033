"""Reads the `edits.sqlite` of format 2, which had one row for the latest value of each edited field."""

import contextlib
import hashlib
import json

import sqlalchemy as sa

from listrec_jax._internal.buckets import Location
from listrec_jax.data.tasks import RECOMMEND_LISTS, TASKS
from listrec_jax.storage import files
from listrec_jax.storage.log.entries import RESTRICTING_JSON, Entry, Field, Source, Subject
from listrec_jax.storage.log.schema import DamagedLogError


def read_entries(connection: sa.Connection, directory: Location) -> list[Entry]:
    """Returns the verified rows of the database in `directory` as entries."""
    kind = _read_target_kind(directory)
    checksum = connection.exec_driver_sql("SELECT sha256 FROM checksum").scalar_one()
    rows = connection.exec_driver_sql("SELECT list_id, field, json, time_ns, superseded_by FROM edits").all()
    try:
        digest = hashlib.sha256(json.dumps(sorted((row[:2], row[2:]) for row in rows)).encode()).hexdigest()
    except TypeError:  # Damage can change the type of a value.
        digest = None
    if digest != checksum:
        raise DamagedLogError("the file is damaged: its rows do not match its checksum")
    return [entry for row in rows for entry in _convert_row(Subject(kind, row[0]), *row[1:])]


def drop_tables(connection: sa.Connection) -> None:
    for table in ("edits", "checksum"):
        connection.exec_driver_sql(f"DROP TABLE {table}")


def _read_target_kind(directory: Location) -> str:
    """The ids were those of what the task recommends. All versions of a live directory have one task."""
    for path in (directory / "config.json", *directory.glob("versions/[0-9]*/config.json")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            return TASKS[files.read_json(path).get("task", RECOMMEND_LISTS.name)].target
    return RECOMMEND_LISTS.target


def _convert_row(
    subject: Subject, field: str, text: str, time_ns: int, superseded_by: int | None
) -> list[Entry]:
    """Format 2 did not record when tables were exported, so what they stated gets the time 0."""
    edit = Entry(subject, field, Source.EDIT, text, time_ns, time_ns)
    if field == Field.DELETED:
        return [edit._replace(source=Source.TABLES)] if edit.restricts else []
    if field == Field.INHERITED:
        values = edit.value
        is_private = not values.pop(Field.RECOMMENDABLE, True)
        private = [Entry.from_tables(subject, Field.RECOMMENDABLE, False, 0)] if is_private else []
        return [edit._replace(json=json.dumps(values)), *private]
    if field in RESTRICTING_JSON:
        if not edit.restricts:  # An undone withdrawal kept the time of the withdrawal.
            edit = edit._replace(order=time_ns + 1)
        # Only tables that made the list private superseded an edit of `recommendable`.
        is_private = superseded_by is not None
        return [Entry.from_tables(subject, field, False, time_ns + 1)] if is_private else [edit]
    if superseded_by is None:
        return [edit]
    return [edit, Entry(subject, field, Source.TABLES, json.dumps(superseded_by), 0, time_ns)]
