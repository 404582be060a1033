"""The entries of the log, and what they mean for one model.

An entry sets one field of one list or item. Among the entries of one field and one source, the one of highest
`rank` holds. The result therefore depends on the set of entries and not on their sequence, so two logs merge
by union, and applying an entry twice is harmless.
"""

import dataclasses
import enum
import json
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from listrec_jax.data.export_times import ExportTimes


class Field(enum.StrEnum):
    RECOMMENDABLE = "recommendable"
    WITHDRAWN = "withdrawn"
    DELETED = "deleted"  # Its row has left the table `lists` or `items`.
    ITEMS = "items"
    TITLE = "title"
    DESCRIPTION = "description"
    OWNER = "owner_id"
    INHERITED = "inherited"  # The list's fields in the model that was edited, for a model that lacks it.


class Source(enum.StrEnum):
    EDIT = "edit"
    LOCAL_EDIT = "local edit"  # Made with `persist=False`, and so never stored.
    # For a restriction, the value that tables stated. For any other field, the first version whose tables
    # replace the edit that has the same `order`.
    TABLES = "tables"


EVENT_KIND, MARKER_KIND = "user", "hash"  # The kinds of the subjects in `events` and in `erasures`.
ATTRIBUTE_PREFIX = "attribute."  # Followed by its name, each attribute is a further field.
RESTRICTING_JSON = {Field.RECOMMENDABLE: "false", Field.WITHDRAWN: "true", Field.DELETED: "true"}


class Subject(NamedTuple):
    kind: str  # "list", "item", `EVENT_KIND` or `MARKER_KIND`
    id: str


class Entry(NamedTuple):
    subject: Subject
    field: str
    source: str
    json: str
    time_ns: int  # When the edit was made, or the tables were exported.
    # Usually `time_ns`. An edit that lifts a restriction follows only the entry that it has seen, so that it
    # does not lift one that was made meanwhile, or in another directory.
    order: int

    @classmethod
    def from_tables(cls, subject: Subject, field: str, value: object, time_ns: int) -> Self:
        return cls(subject, field, Source.TABLES, json.dumps(value), time_ns, time_ns)

    @property
    def value(self) -> Any:
        return json.loads(self.json)

    @property
    def restricts(self) -> bool:
        return self.json == RESTRICTING_JSON.get(self.field)  # type: ignore[call-overload]

    @property
    def rank(self) -> tuple[int, bool, int, str]:
        return self.order, self.restricts, self.time_ns, self.json


class ModelVersion(NamedTuple):
    """What decides whether an edit is newer than a model's tables."""

    number: int  # 0 for a run directory
    export: ExportTimes

    @property
    def user_export_time(self) -> int:
        """When the earlier of the two tables of users was exported."""
        return min(self.export.times_ns["user_lists"], self.export.times_ns["user_items"])

    def get_export_time(self, kind: str, field: str) -> int:
        """Returns when the table that has `field` was exported."""
        return self.export.times_ns["list_items" if field == Field.ITEMS else f"{kind}s"]


@dataclasses.dataclass(frozen=True)
class SubjectState:
    """The entries that hold for one list or item, by field and source."""

    entries: Mapping[tuple[str, str], Entry] = dataclasses.field(default_factory=dict)

    def get_latest(self, field: str, sources: Iterable[str] = Source) -> Entry | None:
        """Returns the latest entry of any of `sources`. A restriction wins a tie."""
        entries = filter(None, (self.entries.get((field, source)) for source in sources))
        return max(entries, key=lambda entry: (entry.time_ns, entry.restricts), default=None)

    def is_restricted(self, field: str, sources: Iterable[str] = Source) -> bool:
        latest = self.get_latest(field, sources)
        return latest is not None and latest.restricts

    @property
    def has_edited_values(self) -> bool:
        return any(field not in RESTRICTING_JSON for field, _ in self.entries)

    @property
    def is_withdrawn(self) -> bool:
        """Whether it is withdrawn or deleted. Another process cannot undo a local withdrawal."""
        is_withdrawn = any(self.is_restricted(Field.WITHDRAWN, [source]) for source in _EDIT_SOURCES)
        return is_withdrawn or self.is_restricted(Field.DELETED)

    def get_visibility(self, version: ModelVersion) -> bool | None:
        """Returns whether it may be recommended and named, or None if the model's own tables decide."""
        if self.is_withdrawn or self.is_restricted(Field.RECOMMENDABLE):
            return False
        edit = self.get_latest(Field.RECOMMENDABLE, _EDIT_SOURCES)
        if edit is None or edit.restricts:
            return None
        return edit.time_ns > version.get_export_time(edit.subject.kind, edit.field) or None

    def is_superseded(self, edit: Entry, version: ModelVersion) -> bool:
        """Returns whether the tables of `version` replace `edit`, which is not of a restriction."""
        field = Field.ITEMS if edit.field == Field.INHERITED else edit.field
        marker = self.entries.get((field, Source.TABLES))
        return (
            marker is not None
            and marker.order >= edit.order
            and marker.value <= version.number
            and marker.time_ns <= version.get_export_time(edit.subject.kind, field)
        )

    def get_edited_values(self, version: ModelVersion) -> dict[str, Any]:
        """Returns the values that replace those of the model, by field, without the restrictions."""
        fields = {field for field, _ in self.entries if field not in RESTRICTING_JSON}
        edits = filter(None, (self.get_latest(field, _EDIT_SOURCES) for field in fields))
        return {edit.field: edit.value for edit in edits if not self.is_superseded(edit, version)}

    def make_edits(self, subject: Subject, values: Mapping[str, object], source: Source) -> list[Entry]:
        """Returns entries that follow those of this state, even if the clock has been set back."""
        time_ns = max([time.time_ns(), *(entry.time_ns + 1 for entry in self.entries.values())])
        edits = []
        for field, value in values.items():
            edit = Entry(subject, field, source, json.dumps(value), time_ns, time_ns)
            if field in RESTRICTING_JSON and not edit.restricts:
                previous = self.entries.get((field, source))
                edit = edit._replace(order=previous.order + 1 if previous else 0)
            edits.append(edit)
        return edits

    def make_restorations(self, subject: Subject) -> list[Entry]:
        """Returns the entries that undo each withdrawal, and a deletion."""
        entries = self.make_edits(
            subject, {Field.DELETED: False} if self.is_restricted(Field.DELETED) else {}, Source.EDIT
        )
        for source in _EDIT_SOURCES:
            if self.is_restricted(Field.WITHDRAWN, [source]):
                entries += self.make_edits(subject, {Field.WITHDRAWN: False}, source)
        return entries


_EDIT_SOURCES = Source.EDIT, Source.LOCAL_EDIT
_EMPTY_STATE = SubjectState()


class LogState(dict[Subject, SubjectState]):
    """The state of each list and item that has entries."""

    def __missing__(self, subject: Subject) -> SubjectState:
        return _EMPTY_STATE

    @classmethod
    def from_entries(cls, entries: Iterable[Entry]) -> Self:
        return cls(cls().find_changes(entries))

    def find_changes(self, entries: Iterable[Entry]) -> dict[Subject, SubjectState]:
        """Returns the new state of each subject that `entries` would change."""
        changes: dict[Subject, SubjectState] = {}
        for entry in entries:
            if entry.subject.kind in (EVENT_KIND, MARKER_KIND):
                continue
            current = (changes.get(entry.subject) or self[entry.subject]).entries
            previous = current.get((entry.field, entry.source))
            if previous is None or entry.rank > previous.rank:
                changes[entry.subject] = SubjectState({**current, (entry.field, entry.source): entry})
        return changes

    def list_entries(self) -> list[Entry]:
        return [entry for state in self.values() for entry in state.entries.values()]
