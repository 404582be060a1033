"""Applies changes of the log to a snapshot.

Only the changed lists are computed, each from its own values and the model as trained. The result therefore
does not depend on the order or the grouping of the edits, and every process computes the same one.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax.data.dataset import NO_OWNER, Catalog, replace_texts
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.models import operations
from listrec_jax.models.blend import build_stored_model
from listrec_jax.serving import request_ids
from listrec_jax.serving.snapshot import Snapshot, UnknownItems
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.log.entries import (
    ATTRIBUTE_PREFIX,
    Field,
    LogState,
    Subject,
    SubjectState,
)
from listrec_jax.storage.log.reconciliation import get_list_fields

type _FieldsByList = dict[str, dict[str, Any]]


class EditedSnapshot(NamedTuple):
    snapshot: Snapshot
    errors: dict[str, ListrecError]  # By list id, why the model cannot use the list's edited items.


def apply_changes(
    snapshot: Snapshot, state: LogState, changes: Mapping[Subject, SubjectState]
) -> EditedSnapshot:
    """Returns `snapshot`, which reflects `state`, with `changes` applied.

    If the model cannot use the items of a list, an added list is left out, and a known list keeps its
    trained items and takes its other edits.
    """
    if not changes:
        return EditedSnapshot(snapshot, {})
    version = snapshot.version
    edited_values = {
        request_ids.get_stored_id(snapshot.trained.catalog.lists, subject.id): values
        for subject, subject_state in sorted(changes.items())
        if (values := subject_state.get_edited_values(version)) != state[subject].get_edited_values(version)
    }
    errors: dict[str, ListrecError] = {}
    if edited_values and snapshot.catalog.task.target == "list":
        snapshot, errors = _edit_lists(snapshot, edited_values)
    visibilities = {
        subject: subject_state.get_visibility(version) for subject, subject_state in changes.items()
    }
    snapshot = _record_unknown_items(snapshot, edited_values, visibilities)
    catalog = restrict_catalog(snapshot.catalog, snapshot.trained.catalog, visibilities)
    return EditedSnapshot(
        snapshot if catalog is snapshot.catalog else snapshot.with_restrictions(catalog), errors
    )


def _record_unknown_items(
    snapshot: Snapshot, edited_values: _FieldsByList, visibilities: Mapping[Subject, bool | None]
) -> Snapshot:
    by_list, hidden = snapshot.unknown_items
    changes = {
        list_id: frozenset(request_ids.find_indices(snapshot.catalog.items, values.get(Field.ITEMS, ()))[1])
        for list_id, values in edited_values.items()
    }
    if changes := {list_id: ids for list_id, ids in changes.items() if ids or list_id in by_list}:
        by_list = {**by_list, **changes}
    if flags := {subject.id: flag for subject, flag in visibilities.items() if subject.kind == "item"}:
        hidden = hidden.difference(flags).union(key for key, flag in flags.items() if flag is False)
    if not (changes or flags):
        return snapshot
    return dataclasses.replace(snapshot, unknown_items=UnknownItems(by_list, hidden))


def restrict_catalog(
    catalog: Catalog, trained: Catalog, visibilities: Mapping[Subject, bool | None]
) -> Catalog:
    """Returns `catalog` with `visibilities`, or itself if they change nothing. None is that of `trained`."""
    for kind in {subject.kind for subject in visibilities}:
        vocabulary, was_hidden = catalog.get_restrictions(kind)
        is_hidden, is_hidden_by_tables = was_hidden.copy(), trained.get_restrictions(kind)[1]
        for subject, is_visible in visibilities.items():
            if subject.kind != kind or (index := vocabulary.find_index(subject.id)) is None:
                continue
            default = index < len(is_hidden_by_tables) and is_hidden_by_tables[index]
            is_hidden[index] = default if is_visible is None else not is_visible
        if not np.array_equal(is_hidden, was_hidden):
            catalog = catalog.with_restrictions(kind, is_hidden)
    return catalog


class _UnusableListsError(Exception):
    def __init__(self, errors: Mapping[str, ListrecError]) -> None:
        self.errors = errors


def _edit_lists(snapshot: Snapshot, edited_values: _FieldsByList) -> EditedSnapshot:
    errors: dict[str, ListrecError] = {}
    while True:
        try:
            return EditedSnapshot(_edit_snapshot(snapshot, edited_values), errors)
        except _UnusableListsError as unusable:
            errors |= unusable.errors
            for list_id in unusable.errors:
                del edited_values[list_id][Field.ITEMS]


def _edit_snapshot(snapshot: Snapshot, edited_values: _FieldsByList) -> Snapshot:
    """Raises `_UnusableListsError` if the model cannot use the items of some lists."""
    artifact = snapshot.artifact
    fields_by_list = {
        list_id: _complete_fields(snapshot.trained, list_id, values)
        for list_id, values in edited_values.items()
        if Field.ITEMS in values or list_id in artifact.catalog.lists.index
    }
    if not fields_by_list:
        return snapshot
    catalog = _edit_catalog(artifact.catalog, fields_by_list)
    rows = {
        catalog.lists.index[list_id]: request_ids.find_indices(catalog.items, fields.get(Field.ITEMS, ()))[0]
        for list_id, fields in fields_by_list.items()
    }
    lists_by_id = pc.sort_indices(catalog.lists.ids).to_numpy().astype(int)
    data = artifact.data.with_list_items(rows, lists_by_id, catalog.list_texts)
    model = build_stored_model(artifact.settings, data)

    # A list whose other fields changed, and not its items, keeps what the model has learned of it.
    new_contents = {
        list_id: catalog.lists.index[list_id]
        for list_id, values in edited_values.items()
        if Field.ITEMS in values
    }
    is_scorable = operations.find_scorable_lists(model)
    if unscorable_ids := [list_id for list_id, index in new_contents.items() if not is_scorable[index]]:
        if operations.scores_list_text(model):
            detail = ", and no known word in its title or description"
        else:
            detail = f"; {model.name} cannot score a list by its text alone"
        raise _UnusableListsError(
            {
                list_id: ListrecError(f"the list {list_id!r} has no item that this run knows{detail}")
                for list_id in unscorable_ids
            }
        )
    state = artifact.state
    try:
        if new_contents:
            state = operations.edit_state(
                model, state, np.array(list(new_contents.values())), before=artifact.data.list_count
            )
    except UnsupportedError as error:
        added_ids = [list_id for list_id in new_contents if list_id not in artifact.catalog.lists.index]
        raise _UnusableListsError(dict.fromkeys(added_ids or new_contents, error)) from error
    prepared_state = operations.update_prepared_state(
        model, state, snapshot.prepared_state, np.array(list(rows))
    )
    edited = dataclasses.replace(artifact, state=state, data=data, catalog=catalog)
    return snapshot.with_model(edited, model, prepared_state)


def _complete_fields(trained: ModelArtifact, list_id: str, values: dict[str, Any]) -> dict[str, Any]:
    """Returns all fields of a list: those of `values`, and otherwise those that it had in training."""
    if list_id in trained.catalog.lists.index:
        return get_list_fields(trained.catalog, trained.data.item_positions, list_id) | values
    return values.get(Field.INHERITED, {}) | values if Field.ITEMS in values else {}


def _edit_catalog(catalog: Catalog, fields_by_list: _FieldsByList) -> Catalog:
    """An added list is recommendable, and an unknown owner becomes a user, as in training."""
    lists = catalog.lists.with_titles(
        {key: fields.get(Field.TITLE, "") for key, fields in fields_by_list.items()}
    )
    fields_by_index = {lists.index[list_id]: fields for list_id, fields in fields_by_list.items()}

    def replace_column(texts: pa.Array, field: str) -> pa.Array:
        return replace_texts(
            texts, {index: fields.get(field, "") for index, fields in fields_by_index.items()}
        )

    users, padding = catalog.users, (0, len(lists) - len(catalog.lists))
    owner_ids = {
        index: fields[Field.OWNER] for index, fields in fields_by_index.items() if Field.OWNER in fields
    }
    if unknown_ids := request_ids.find_indices(users, owner_ids.values())[1]:
        users = users.with_titles(dict.fromkeys(unknown_ids, ""))
    owners = np.pad(catalog.owners, padding)
    owners[list(fields_by_index)] = NO_OWNER
    owners[list(owner_ids)] = request_ids.find_indices(users, owner_ids.values())[0]
    descriptions = catalog.descriptions or pa.repeat(pa.scalar("", pa.large_string()), len(catalog.lists))
    return dataclasses.replace(
        catalog,
        users=users,
        lists=lists,
        owners=owners,
        recommendable=np.pad(catalog.recommendable, padding, constant_values=True),
        descriptions=replace_column(descriptions, Field.DESCRIPTION),
        attributes={
            name: replace_column(texts, ATTRIBUTE_PREFIX + name) for name, texts in catalog.attributes.items()
        },
    )
