"""Derives the entries that newly seen tables, or another directory's log, add to a log or remove from it."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import NO_OWNER, Catalog, Dataset, TableRows
from listrec_jax.storage.log.entries import (
    ATTRIBUTE_PREFIX,
    RESTRICTING_JSON,
    Entry,
    Field,
    LogState,
    ModelVersion,
    Source,
    Subject,
)
from listrec_jax.storage.log.erasures import Erasures, Marker, SplitEntries, make_marker
from listrec_jax.storage.log.events import EventIndex

_KINDS = "list", "item"


@dataclasses.dataclass(frozen=True, eq=False)
class Tables:
    """What the tables of one model state."""

    version: ModelVersion
    rows: Mapping[str, TableRows]  # by kind
    catalog: Catalog
    item_positions: csr_array

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "Tables":
        return cls(
            ModelVersion(0, dataset.export), dataset.table_rows, dataset.catalog, dataset.item_positions
        )

    def get_export_time(self, kind: str, field: str = Field.RECOMMENDABLE) -> int:
        return self.version.get_export_time(kind, field)


def get_list_fields(catalog: Catalog, item_positions: csr_array, list_id: str) -> dict[str, Any]:
    """Returns the values that the tables give a list, by field. An empty one is left out."""
    if (index := catalog.lists.find_index(list_id)) is None:
        return {}
    items, positions = csr.get_row(item_positions, index)
    owner = catalog.owners[index]
    values: dict[str, Any] = {
        Field.ITEMS: catalog.items.ids.take(items[np.argsort(positions)]).to_pylist(),
        Field.TITLE: catalog.lists.titles[index].as_py(),
        Field.DESCRIPTION: None if catalog.descriptions is None else catalog.descriptions[index].as_py(),
        Field.OWNER: None if owner == NO_OWNER else catalog.users.ids[owner].as_py(),
    }
    values |= {ATTRIBUTE_PREFIX + name: texts[index].as_py() for name, texts in catalog.attributes.items()}
    return {field: value for field, value in values.items() if value}


def list_private_entries(tables: Tables) -> list[Entry]:
    """Returns an entry for each explicit `recommendable=false`."""
    return [
        Entry.from_tables(Subject(kind, subject_id), Field.RECOMMENDABLE, False, tables.get_export_time(kind))
        for kind, rows in tables.rows.items()
        for subject_id in rows.ids.filter(rows.recommendable == 0).to_pylist()
    ]


def list_exported_entries(entries: Sequence[Entry], version: ModelVersion) -> list[Entry]:
    """Returns what another directory takes from a log, together with the model `version`."""
    edits, events, markers = SplitEntries.from_entries(Erasures(entries).remove_void_entries(entries))
    state = LogState.from_entries(edits)
    current_edits = [
        entry
        for entry in edits
        if entry.field in RESTRICTING_JSON
        or (entry.source == Source.EDIT and not state[entry.subject].is_superseded(entry, version))
    ]
    return [*markers, *current_edits, *EventIndex.from_entries(events).iter_entries([version])]


def reconcile_tables(
    entries: Sequence[Entry], imported: Sequence[Entry], previous: Tables | None, tables: Tables
) -> list[Entry]:
    """Returns what to append to a log so that `tables` can take the place of `previous`.

    Args:
        entries: The log.
        imported: The entries that come with `tables`, from `list_exported_entries`.
        previous: None if there are none, or if they cannot be read.
    """
    erasures = Erasures([*entries, *imported])
    entries, imported = SplitEntries.from_entries(entries).edits, erasures.remove_void_entries(imported)
    added = [*imported, *(list_private_entries(previous) if previous else ()), *list_private_entries(tables)]
    state = LogState.from_entries([*entries, *added])
    added += _list_lifted_restrictions(state, tables)
    if previous is not None:
        added += _list_deletions(state, previous, tables)
        added += _list_superseded_edits(entries, set(imported), previous, tables)
    return added


def _list_lifted_restrictions(state: LogState, tables: Tables) -> Iterator[Entry]:
    for kind, rows in tables.rows.items():
        time_ns = tables.get_export_time(kind)
        logged_ids = pa.array([subject.id for subject in state if subject.kind == kind], rows.ids.type)
        is_logged = np.asarray(pc.is_in(rows.ids, logged_ids))
        for subject_id, flag in zip(
            rows.ids.filter(is_logged).to_pylist(), rows.recommendable[is_logged], strict=True
        ):
            subject = Subject(kind, subject_id)
            subject_state = state[subject]
            if subject_state.is_restricted(Field.DELETED, [Source.TABLES]):
                yield Entry.from_tables(subject, Field.DELETED, False, time_ns)
            # Tables that have always said true do not change the field, so an edit's restriction holds. It
            # also holds if earlier tables have not shown it, and these are only estimated to be later.
            has_changed = flag == 1 and subject_state.is_restricted(Field.RECOMMENDABLE, [Source.TABLES])
            latest = subject_state.get_latest(Field.RECOMMENDABLE)
            lifts_edit = (
                latest and latest.restricts and latest.source == Source.EDIT and latest.time_ns < time_ns
            )
            if has_changed and (tables.version.export.is_exact or not lifts_edit):
                yield Entry.from_tables(subject, Field.RECOMMENDABLE, True, time_ns)


def _list_deletions(state: LogState, previous: Tables, tables: Tables) -> Iterator[Entry]:
    for kind in _KINDS:
        time_ns = tables.get_export_time(kind)
        if time_ns >= previous.get_export_time(kind):  # Older tables lack what was created after them.
            previous_ids = previous.rows[kind].ids
            deleted_ids = previous_ids.filter(pc.invert(pc.is_in(previous_ids, tables.rows[kind].ids)))
            for subject_id in deleted_ids.to_pylist():
                yield Entry.from_tables(Subject(kind, subject_id), Field.DELETED, True, time_ns)
                if state[Subject(kind, subject_id)].has_edited_values:
                    yield make_marker(Marker.CLEARED, subject_id, time_ns)


def _list_superseded_edits(
    entries: Sequence[Entry], imported: set[Entry], previous: Tables, tables: Tables
) -> Iterator[Entry]:
    """Yields a marker for each edit that `tables` replace. One that came with them is newer than they are."""
    edited_values = defaultdict(set)
    for entry in entries:
        edited_values[entry.subject, entry.field, entry.source].add(entry.json)
    for subject, subject_state in LogState.from_entries(entries).items():
        edits = [
            edit
            for (field, source), edit in subject_state.entries.items()
            if source == Source.EDIT
            and field not in (*RESTRICTING_JSON, Field.INHERITED)
            and max(edit.time_ns, previous.get_export_time(subject.kind, field))
            < tables.get_export_time(subject.kind, field)
            and not subject_state.is_superseded(edit, previous.version)
            and edit not in imported
        ]
        if not edits:
            continue
        old_values, new_values = (
            get_list_fields(t.catalog, t.item_positions, subject.id) for t in (previous, tables)
        )
        for edit in edits:
            # Tables whose time is an estimate may precede the edit, if they have the value of an earlier one.
            stale_values = set() if tables.version.export.is_exact else edited_values[edit[:3]]
            if _replaces_edit(edit, old_values.get(edit.field), new_values.get(edit.field), stale_values):
                time_ns = tables.get_export_time(subject.kind, edit.field)
                yield edit._replace(
                    source=Source.TABLES, json=json.dumps(tables.version.number), time_ns=time_ns
                )


def _replaces_edit(edit: Entry, old_value: object, new_value: object, stale_values: set[str]) -> bool:
    if new_value is None:  # A missing cell states nothing, but a list whose items are gone was removed.
        return edit.field == Field.ITEMS and old_value is not None
    return new_value == edit.value or (new_value != old_value and json.dumps(new_value) not in stale_values)


def list_abandoned_markers(entries: Sequence[Entry], current_version: int) -> list[Entry]:
    """Returns the markers of versions that were rolled back, or whose publication was interrupted."""
    return [
        entry
        for entry in entries
        if entry.source == Source.TABLES
        and entry.field not in RESTRICTING_JSON
        and entry.value > current_version
    ]


def list_obsolete_entries(entries: Sequence[Entry], versions: Sequence[ModelVersion]) -> list[Entry]:
    """Returns the entries that matter to none of the retained `versions`, nor to later ones."""
    erasures = Erasures(entries)
    edits, events, _ = SplitEntries.from_entries(entries)
    state = LogState.from_entries(edits)
    needed_events = set(EventIndex.from_entries(erasures.remove_void_entries(events)).iter_entries(versions))

    def is_obsolete(entry: Entry) -> bool:
        subject_state = state[entry.subject]
        is_overwritten = subject_state.entries[entry.field, entry.source] != entry
        if entry.field in RESTRICTING_JSON:
            return is_overwritten
        if erasures.is_void(entry) or all(
            subject_state.is_superseded(entry, version) for version in versions
        ):
            return True
        # `_list_superseded_edits` reads the overwritten values, while tables can still be that old.
        times = (version.get_export_time(entry.subject.kind, entry.field) for version in versions)
        return is_overwritten and entry.time_ns < min(times)

    return [*filter(is_obsolete, edits), *(entry for entry in events if entry not in needed_events)]
