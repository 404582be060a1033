"""What users have done since a model's tables were exported.

An event is an entry whose subject is the user and whose field is a list or an item. The latest one holds.
"""

import enum
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

from listrec_jax.storage.log.entries import EVENT_KIND, Entry, ModelVersion, Source, Subject


class Relation(enum.StrEnum):
    """The values are JSON."""

    PRESENT = "true"  # Followed or consumed.
    ABSENT = "false"
    DISLIKED = '"dislike"'


class Event(NamedTuple):
    order: int  # When it happened, in nanoseconds.
    time_ns: int  # When it was recorded.
    relation: str


type UserEvents = dict[Subject, Event]
"""One user's latest event for each list and item."""


def make_event_entry(user_id: str, target: Subject, event: Event) -> Entry:
    field = json.dumps(target)
    return Entry(Subject(EVENT_KIND, user_id), field, Source.EDIT, event.relation, event.time_ns, event.order)


@functools.lru_cache(maxsize=2**18)  # The events of one list share its `Subject`.
def _parse_target(field: str) -> Subject:
    return Subject(*json.loads(field))


def is_superseded(target: Subject, event: Event, version: ModelVersion) -> bool:
    """Returns whether the tables of `version` replace the event. Few tables can state a dislike."""
    export_time = version.export.times_ns[f"user_{target.kind}s"]
    return event.time_ns < export_time and event.relation != Relation.DISLIKED


class EventIndex(dict[str, UserEvents]):
    """By user id. A value is replaced and never modified, so reading one needs no lock."""

    @classmethod
    def from_entries(cls, entries: Iterable[Entry]) -> Self:
        index = cls()
        index.add_entries(entries)
        return index

    def add_entries(self, entries: Iterable[Entry]) -> None:
        changed: dict[str, UserEvents] = {}
        for subject, field, _, relation, time_ns, order in entries:
            if (events := changed.get(subject.id)) is None:
                events = changed[subject.id] = dict(self.get(subject.id, ()))
            target, event = _parse_target(field), Event(order, time_ns, Relation(relation))
            events[target] = max(event, events.get(target, event))
        self.update(changed)

    def remove_events(self, get_cutoff: Callable[[str], int]) -> None:
        """Removes the events that were recorded up to the time that `get_cutoff` gives for their user."""
        for user_id, events in list(self.items()):
            if (cutoff := get_cutoff(user_id)) > 0:
                self[user_id] = {target: event for target, event in events.items() if event.time_ns > cutoff}
                if not self[user_id]:
                    del self[user_id]

    def list_current_events(self, user_id: str, version: ModelVersion) -> list[tuple[Subject, Event]]:
        """Returns the user's events that `version` does not reflect, oldest first."""
        events = self.get(user_id, {}).items()
        return sorted(
            (pair for pair in events if not is_superseded(*pair, version)), key=lambda pair: pair[1]
        )

    def iter_entries(self, versions: Iterable[ModelVersion]) -> Iterator[Entry]:
        """Yields the events that any of `versions` needs."""
        versions = list(versions)
        for user_id, events in list(self.items()):
            for target, event in events.items():
                if not all(is_superseded(target, event, version) for version in versions):
                    yield make_event_entry(user_id, target, event)
