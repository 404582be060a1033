"""Validates the arguments of `record_events` and `erase_users`, and converts them to entries of the log."""

import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax._internal.paths import to_local_path
from listrec_jax.data.export_times import MAX_CLOCK_SKEW_NS
from listrec_jax.data.readers import formats
from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.readers.frames import read_frame
from listrec_jax.data.table import Table
from listrec_jax.data.timestamps import parse_timestamps
from listrec_jax.errors import ListrecError, UnsupportedError, make_unknown_name_error
from listrec_jax.serving import request_ids
from listrec_jax.serving.request import Ids
from listrec_jax.serving.snapshot import Snapshot
from listrec_jax.storage.log.entries import Entry, Field, LogState, Subject
from listrec_jax.storage.log.erasures import Erasures, Marker, make_marker
from listrec_jax.storage.log.events import Event, Relation, is_superseded, make_event_entry
from listrec_jax.storage.log.reconciliation import get_list_fields

type EventsLike = Sequence[Mapping[str, object]] | pd.DataFrame | pa.Table | str | os.PathLike[str]
"""Dicts, a frame, or the path of a table."""

_EVENT_SPEC = ColumnSpec(("user_id", "kind"), ("list_id", "item_id", "timestamp"))
_KINDS = {
    "follow": ("list", Relation.PRESENT),
    "unfollow": ("list", Relation.ABSENT),
    "consume": ("item", Relation.PRESENT),
    "unconsume": ("item", Relation.ABSENT),
    "dislike": (None, Relation.DISLIKED),
}


def parse_events(snapshot: Snapshot, erasures: Erasures, events: EventsLike) -> list[Entry]:
    """Returns the entries of the events that change anything. An invalid event raises."""
    catalog = snapshot.catalog
    if catalog.task.query != "user" or catalog.task.prediction:
        raise UnsupportedError(f"`record_events` does not apply to a run of {catalog.task.name}")
    table = _read_table(events)
    if not len(table):
        return []
    now, latest = time.time_ns(), dict[tuple[str, Subject], Event]()
    rows = zip(_parse_ids(table, "user_id"), _parse_targets(table), _parse_times(table, now), strict=True)
    for row, (user_id, (target, relation), order) in enumerate(rows):
        user_id = request_ids.get_stored_id(catalog.users, user_id)
        previous = latest.get((user_id, target)) or snapshot.events.get(user_id, {}).get(target)
        # Another machine's clock may be ahead of this one.
        time_ns = max(
            now + row,
            erasures.get_time(Marker.ERASED, user_id) + 1 + row,
            previous.time_ns + 1 if previous else 0,
        )
        event = Event(time_ns if order is None else min(order, time_ns - 1), time_ns, relation)
        if (
            previous is None
            or is_superseded(target, previous, snapshot.version)
            or _changes_state(previous, event)
        ):
            latest[user_id, target] = event
    entries = [make_event_entry(*key, event) for key, event in latest.items()]
    return entries + erasures.list_returns({user_id for user_id, _ in latest}, now)


def _changes_state(previous: Event, event: Event) -> bool:
    """A repeated event keeps its first time. Only a follow, or a consumption, lifts a dislike."""
    is_undated = previous.order == previous.time_ns and event.order == event.time_ns
    is_repeat = previous.relation is event.relation and (is_undated or previous.order == event.order)
    is_implied = previous.relation is Relation.DISLIKED and event.relation is Relation.ABSENT
    return event.order >= previous.order and not (is_repeat or is_implied)


def _read_table(events: EventsLike) -> Table:
    if isinstance(events, str | os.PathLike):
        return formats.read_table(to_local_path(events, "events"), _EVENT_SPEC)
    if not isinstance(events, list | tuple):
        return read_frame(events, _EVENT_SPEC, "events")
    for event in events:
        if not isinstance(event, Mapping):
            raise ListrecError(f"each of `events` must be a dict, got {event!r:.80}")
        for name in event.keys() - _EVENT_SPEC.columns:
            raise make_unknown_name_error("field of an event", str(name), _EVENT_SPEC.columns)
    columns = {name: [event.get(name) for event in events] for name in _EVENT_SPEC.columns}
    return read_frame(columns, _EVENT_SPEC, "events")


def _parse_ids(table: Table, column: str) -> list[str]:
    ids = table.get_ids(column, optional=column != "user_id").to_pylist()
    is_long = np.fromiter(map(len, ids), int) > request_ids.MAX_ID_LENGTH
    table.check_rows(column, is_long, f"has more than {request_ids.MAX_ID_LENGTH:,} characters")
    return ids


def _parse_targets(table: Table) -> list[tuple[Subject, Relation]]:
    kinds = list(_KINDS.values())
    codes = table.get_codes("kind", {name: code for code, name in enumerate(_KINDS)})
    targets = []
    for row, ids in enumerate(zip(_parse_ids(table, "list_id"), _parse_ids(table, "item_id"), strict=True)):
        expected_kind, relation = kinds[codes[row]]
        given = [Subject(kind, key) for kind, key in zip(("list", "item"), ids, strict=True) if key]
        if len(given) != 1 or expected_kind not in (None, given[0].kind):
            columns = f"{expected_kind}_id" if expected_kind else "list_id or item_id"
            raise table.make_error("kind", row, f"needs {columns}, and no other id but user_id")
        targets.append((given[0], relation))
    return targets


def _parse_times(table: Table, now: int) -> list[int | None]:
    times: list[int | None] = [None] * len(table)
    if not table.has_column("timestamp"):
        return times
    # Unlike a table's rows, events come from several sources, so numbers and dates may be mixed.
    is_number = np.asarray(pc.match_substring_regex(table.get_text("timestamp"), r"^[\d.e+]+$"))
    for rows in filter(len, map(np.flatnonzero, (is_number, table.find_values("timestamp") & ~is_number))):
        seconds = parse_timestamps(dated := table.take_rows(rows), "timestamp")
        dated.check_rows("timestamp", seconds * 1e9 > now + MAX_CLOCK_SKEW_NS, "is in the future")
        for row, value in zip(rows.tolist(), seconds.tolist(), strict=True):
            times[row] = max(round(value * 1e6) * 1000, 0)
    return times


def parse_erased_users(snapshot: Snapshot, users: Ids) -> list[str]:
    """An unknown id is erased from any later model, unless it seems to mean a known one."""
    if request_ids.is_keyed(users):
        raise ListrecError("`users` must be one id or a collection of ids, not a mapping")
    user_ids = request_ids.parse_ids(users, "users")
    if snapshot.catalog.task.query != "user":
        return user_ids
    vocabulary = snapshot.catalog.users
    unknown_ids = [
        key for key in request_ids.find_indices(vocabulary, user_ids)[1] if key not in snapshot.events
    ]
    request_ids.check_spelling(vocabulary, unknown_ids, "users")
    return list({*user_ids, *(request_ids.get_stored_id(vocabulary, key) for key in user_ids)})


def find_owned_lists(snapshot: Snapshot, state: LogState, user_ids: Collection[str]) -> list[str]:
    """Returns the ids of the edited lists that `user_ids` own, by an edit or else by the tables."""
    trained, list_ids = snapshot.trained, []
    for subject, subject_state in state.items():
        if subject_state.has_edited_values:
            values = subject_state.get_edited_values(snapshot.version)
            fields = values.get(Field.INHERITED, {}) | get_list_fields(
                trained.catalog, trained.data.item_positions, subject.id
            )
            if (fields | values).get(Field.OWNER) in user_ids:
                list_ids.append(subject.id)
    return list_ids


def make_erasure_markers(
    snapshot: Snapshot, user_ids: Collection[str], list_ids: Iterable[str]
) -> list[Entry]:
    """Returns the markers that erase `user_ids`, and that clear the edits of `list_ids`."""
    event_times = [
        event.time_ns for user_id in user_ids for event in snapshot.events.get(user_id, {}).values()
    ]
    now = max([time.time_ns(), *event_times])
    markers = [make_marker(Marker.ERASED, user_id, now) for user_id in user_ids]
    return markers + [make_marker(Marker.CLEARED, list_id, now) for list_id in list_ids]
