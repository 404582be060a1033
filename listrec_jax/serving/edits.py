"""Applies edits to a trained model.

All edits are applied together to the model as trained. The result therefore depends on their values and not
on their order, and every process that serves a model computes the same one.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax.data.attributes import set_attributes
from listrec_jax.data.dataset import NO_OWNER, Catalog, Vocabulary
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.models import registry
from listrec_jax.serving import request_ids
from listrec_jax.serving.snapshot import Snapshot
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.edit_store import ATTRIBUTE_PREFIX, Edits, Field

type _FieldsByList = dict[str, dict[str, Any]]


class EditedSnapshot(NamedTuple):
    snapshot: Snapshot
    errors: dict[str, ListrecError]  # By list id, why the model cannot use the list's edited items.


class _UnusableListsError(Exception):
    def __init__(self, errors: Mapping[str, ListrecError]) -> None:
        self.errors = errors


def apply_list_edits(trained: ModelArtifact, edits: Edits) -> EditedSnapshot:
    """Returns `trained` with the lists of `edits` added or changed.

    If the model cannot use the items of a list, an added list is left out, and a known list keeps its
    trained items and takes its other edits, such as restrictions.
    """
    fields_by_list = _group_by_list(trained.catalog.lists, edits)
    errors: dict[str, ListrecError] = {}
    while True:
        try:
            return EditedSnapshot(Snapshot.from_artifact(_edit_artifact(trained, fields_by_list)), errors)
        except _UnusableListsError as unusable:
            errors |= unusable.errors
            for list_id in unusable.errors:
                del fields_by_list[list_id][Field.ITEMS]


def hide_lists(snapshot: Snapshot, list_ids: Collection[str]) -> Snapshot:
    """Returns `snapshot` with `list_ids` not recommendable. It shares the model and its serving tables."""
    if not list_ids:
        return snapshot
    indices, _ = request_ids.find_indices(snapshot.catalog.lists, list_ids)
    recommendable = snapshot.catalog.recommendable.copy()
    recommendable[indices] = False
    catalog = dataclasses.replace(snapshot.catalog, recommendable=recommendable)
    if catalog.task.target == "item":  # A withdrawn item is also a feature.
        is_private = np.pad(~recommendable, (0, len(catalog.items) - len(recommendable)))
        if catalog.is_private_item is not None:
            is_private |= catalog.is_private_item
        catalog = dataclasses.replace(catalog, is_private_item=is_private)
    candidate_mask = snapshot.context.candidate_mask & recommendable
    return dataclasses.replace(
        snapshot,
        artifact=dataclasses.replace(snapshot.artifact, catalog=catalog),
        context=dataclasses.replace(snapshot.context, catalog=catalog, candidate_mask=candidate_mask),
    )


def _group_by_list(trained_lists: Vocabulary, edits: Edits) -> _FieldsByList:
    """Returns the edited values by list and field, in the order of the list ids."""
    fields_by_list: _FieldsByList = {}
    for (list_id, field), edit in sorted(edits.items()):
        fields_by_list.setdefault(request_ids.get_stored_id(trained_lists, list_id), {})[field] = edit.value
    for list_id, fields in fields_by_list.items():
        inherited = fields.pop(Field.INHERITED, {})
        if list_id not in trained_lists.index:
            fields_by_list[list_id] = inherited | fields
    return fields_by_list


def _edit_artifact(trained: ModelArtifact, fields_by_list: _FieldsByList) -> ModelArtifact:
    """Raises `_UnusableListsError` if the model cannot use the items of some lists."""
    fields_by_list = {
        list_id: fields
        for list_id, fields in fields_by_list.items()
        if Field.ITEMS in fields or list_id in trained.catalog.lists.index
    }
    if not fields_by_list:
        return trained
    catalog = _edit_catalog(trained.catalog, fields_by_list)
    if not (contents := _select_field(fields_by_list, Field.ITEMS)):
        return dataclasses.replace(trained, catalog=catalog)

    list_indices = {list_id: catalog.lists.index[list_id] for list_id in contents}
    rows = {
        list_indices[list_id]: list(dict.fromkeys(request_ids.find_indices(catalog.items, item_ids)[0]))
        for list_id, item_ids in contents.items()
    }
    lists_by_id = pc.sort_indices(catalog.lists.ids).to_numpy().astype(int)
    data = trained.data.with_list_items(rows, lists_by_id, catalog.list_texts)
    model = registry.build_model(trained.settings, data)

    is_scorable = model.is_scorable
    if unscorable_ids := [list_id for list_id, index in list_indices.items() if not is_scorable[index]]:
        if model.scores_list_text:
            detail = ", and no known word in its title or description"
        else:
            detail = f"; {model.name} cannot score a list by its text alone"
        raise _UnusableListsError(
            {
                list_id: ListrecError(f"the list {list_id!r} has no item that this run knows{detail}")
                for list_id in unscorable_ids
            }
        )
    try:
        state = model.edited(trained.state, np.array(list(rows)), before=trained.data.list_count)
    except UnsupportedError as error:
        added_ids = [list_id for list_id in contents if list_id not in trained.catalog.lists.index]
        raise _UnusableListsError(dict.fromkeys(added_ids or contents, error)) from error
    return dataclasses.replace(trained, state=state, data=data, catalog=catalog)


def _select_field(fields_by_list: _FieldsByList, field: str) -> dict[str, Any]:
    return {list_id: fields[field] for list_id, fields in fields_by_list.items() if field in fields}


def _edit_catalog(catalog: Catalog, fields_by_list: _FieldsByList) -> Catalog:
    lists = catalog.lists.with_ids(fields_by_list, _select_field(fields_by_list, Field.TITLE))
    catalog = _resize_catalog(catalog, lists)
    catalog = _set_descriptions(catalog, _select_field(fields_by_list, Field.DESCRIPTION))
    attributes = {
        list_id: {
            name: fields[field] for name in catalog.attributes if (field := ATTRIBUTE_PREFIX + name) in fields
        }
        for list_id, fields in fields_by_list.items()
    }
    catalog = set_attributes(catalog, attributes)
    catalog = _set_owners(catalog, _select_field(fields_by_list, Field.OWNER))
    return _set_recommendable(catalog, _select_field(fields_by_list, Field.RECOMMENDABLE))


def _resize_catalog(catalog: Catalog, lists: Vocabulary) -> Catalog:
    """Returns `catalog` with the vocabulary `lists`. Its added lists are recommendable and have no owner."""
    padding = 0, len(lists) - len(catalog.lists)
    return dataclasses.replace(
        catalog,
        lists=lists,
        owners=np.pad(catalog.owners, padding, constant_values=NO_OWNER),
        recommendable=np.pad(catalog.recommendable, padding, constant_values=True),
    )


def _set_descriptions(catalog: Catalog, descriptions: Mapping[str, str]) -> Catalog:
    """Returns `catalog` with one description for each of its lists, which may have been extended."""
    if catalog.descriptions is None and not descriptions:
        return catalog
    stored = [] if catalog.descriptions is None else catalog.descriptions.to_pylist()
    stored += [""] * (len(catalog.lists) - len(stored))
    for list_id, description in descriptions.items():
        stored[catalog.lists.index[list_id]] = description
    return dataclasses.replace(catalog, descriptions=pa.array(stored, pa.large_string()))


def _set_owners(catalog: Catalog, owner_ids: Mapping[str, str]) -> Catalog:
    """Returns `catalog` with these owners. An unknown owner becomes a user, as in training."""
    users = catalog.users
    if unknown_ids := request_ids.find_indices(users, owner_ids.values())[1]:
        users = users.with_ids(unknown_ids, {})
    owners = catalog.owners.copy()
    for list_id, owner_id in owner_ids.items():
        owners[catalog.lists.index[list_id]] = users.find_index(owner_id)
    return dataclasses.replace(catalog, users=users, owners=owners)


def _set_recommendable(catalog: Catalog, flags: Mapping[str, bool]) -> Catalog:
    recommendable = catalog.recommendable.copy()
    for list_id, flag in flags.items():
        recommendable[catalog.lists.index[list_id]] = flag
    return dataclasses.replace(catalog, recommendable=recommendable)
