"""The entries that void earlier ones: those of an erased user, and the edits of an erased or deleted list.

They name their subject by a hash, so that the log does not keep its id.
"""

import enum
import functools
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from listrec_jax.data.dataset import Vocabulary
from listrec_jax.storage.lineage import hash_ids
from listrec_jax.storage.log.entries import (
    EVENT_KIND,
    MARKER_KIND,
    RESTRICTING_JSON,
    Entry,
    Field,
    Source,
    Subject,
)


class Marker(enum.StrEnum):
    ERASED = "erased"  # Of a user.
    RETURNED = "returned"  # Of an erased user who has acted again.
    CLEARED = "cleared"  # Of a list, whose edits are void, except for its restrictions.


def _hash_id(subject_id: str) -> int:
    return int(hash_ids([subject_id])[0])


def make_marker(marker: Marker, subject_id: str, time_ns: int) -> Entry:
    return Entry(
        Subject(MARKER_KIND, f"{_hash_id(subject_id):016x}"), marker, Source.EDIT, "true", time_ns, time_ns
    )


class SplitEntries(NamedTuple):
    edits: list[Entry]  # Of lists and items, restrictions included.
    events: list[Entry]
    markers: list[Entry]

    @classmethod
    def from_entries(cls, entries: Iterable[Entry]) -> Self:
        split = cls([], [], [])
        lists_by_kind = {EVENT_KIND: split.events, MARKER_KIND: split.markers}
        for entry in entries:
            lists_by_kind.get(entry.subject.kind, split.edits).append(entry)
        return split


class Erasures:
    """The latest time of each marker."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.markers = {entry for entry in entries if entry.subject.kind == MARKER_KIND}
        self._times: dict[str, dict[int, int]] = {marker: {} for marker in Marker}
        for entry in sorted(self.markers, key=lambda entry: entry.time_ns):
            self._times[entry.field][int(entry.subject.id, 16)] = entry.time_ns
        self._hash_id = functools.lru_cache(maxsize=1024)(_hash_id)

    def get_time(self, marker: Marker, subject_id: str) -> int:
        """Returns −1 if the subject has no such marker."""
        times = self._times[marker]
        return times.get(self._hash_id(subject_id), -1) if times else -1

    def is_void(self, entry: Entry) -> bool:
        kind, subject_id = entry.subject
        if kind == EVENT_KIND:
            return entry.time_ns <= self.get_time(Marker.ERASED, subject_id)
        if kind != "list" or entry.field in RESTRICTING_JSON or not self.markers:
            return False
        owner_id = get_named_owner(entry)
        erasure_time = -1 if owner_id is None else self.get_time(Marker.ERASED, owner_id)
        return entry.order <= max(self.get_time(Marker.CLEARED, subject_id), erasure_time)

    def remove_void_entries(self, entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in entries if not (self.markers and self.is_void(entry))]

    def find_erased_users(self, users: Vocabulary, export_time: int) -> dict[int, int]:
        """Returns the time of each erasure by user index, unless the user returned before `export_time`."""
        returns = self._times[Marker.RETURNED]
        times = {
            user_hash: time_ns
            for user_hash, time_ns in self._times[Marker.ERASED].items()
            if not time_ns < returns.get(user_hash, -1) < export_time
        }
        if not times:
            return {}
        hashes = hash_ids(users.ids.to_pylist())
        indices = np.flatnonzero(np.isin(hashes, np.array(list(times), np.uint64)))
        return {index: times[int(hashes[index])] for index in indices.tolist()}

    def list_returns(self, user_ids: Iterable[str], time_ns: int) -> list[Entry]:
        """Returns a marker for each of the users, who acted at `time_ns`, that is still erased."""
        return [
            make_marker(Marker.RETURNED, user_id, time_ns)
            for user_id in user_ids
            if self.get_time(Marker.ERASED, user_id) > self.get_time(Marker.RETURNED, user_id)
        ]


def get_named_owner(entry: Entry) -> str | None:
    """Returns the user whom an edit of a list names."""
    if entry.source == Source.TABLES or entry.field not in (Field.OWNER, Field.INHERITED):
        return None
    return entry.value if entry.field == Field.OWNER else entry.value.get(Field.OWNER)
