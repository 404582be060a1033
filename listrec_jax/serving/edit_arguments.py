"""Validates the arguments of `add_lists`, `withdraw` and `restore`, and converts them to edits."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from listrec_jax.data.attributes import parse_attributes
from listrec_jax.data.dataset import Catalog
from listrec_jax.data.ids import normalize_id
from listrec_jax.errors import ListrecError
from listrec_jax.serving import request_ids
from listrec_jax.serving.request_ids import ById, Id, Ids
from listrec_jax.serving.snapshot import Snapshot
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.edit_merging import get_list_fields
from listrec_jax.storage.edit_store import ATTRIBUTE_PREFIX, Edit, Edits, Field


class ListArguments(NamedTuple):
    """The arguments of `Recommender.add_lists`."""

    contents: ById[Ids]
    titles: ById[str] | None
    descriptions: ById[str] | None
    owners: ById[Id] | None
    recommendable: bool | ById[bool] | None
    attributes: ById[Mapping[str, object]] | None


def parse_list_edits(snapshot: Snapshot, trained: ModelArtifact, arguments: ListArguments) -> Edits:
    """Returns one edit for each field that is given.

    Args:
        snapshot: The current model, with earlier edits.
        trained: The model without edits.
        arguments: What to change.
    """
    catalog = snapshot.catalog
    contents = _parse_contents(catalog, arguments.contents)
    values_by_field: dict[str, Mapping[str, object]] = {
        Field.ITEMS: contents,
        Field.TITLE: _parse_texts(catalog, arguments.titles, "titles"),
        Field.DESCRIPTION: _parse_texts(catalog, arguments.descriptions, "descriptions"),
        Field.OWNER: _parse_owners(snapshot, arguments.owners, contents),
        Field.RECOMMENDABLE: _parse_recommendable(catalog, arguments.recommendable, contents),
        Field.INHERITED: _get_inherited_fields(trained, contents),
        **_parse_attributes(catalog, arguments.attributes, contents),
    }
    return {
        (list_id, field): Edit.from_value(value)
        for field, values in values_by_field.items()
        for list_id, value in values.items()
        if list_id in contents
    }


def parse_list_ids(snapshot: Snapshot, lists: Ids | None, items: Ids | None, method: str) -> list[str]:
    """Returns the ids that were passed to `method`, including unknown ones, which a later model may have."""
    task = snapshot.catalog.task
    ids, other_ids = (lists, items) if task.target == "list" else (items, lists)
    if ids is None or other_ids is not None:
        raise ListrecError(
            f"a run of {task.name} recommends {task.target}s, so `{method}` takes `{task.target}s`"
        )
    if request_ids.is_keyed(ids):
        raise ListrecError(f"`{method}` applies to all users, so it takes {task.target} ids, not a mapping")
    vocabulary = snapshot.catalog.lists
    list_ids = [request_ids.get_stored_id(vocabulary, key) for key in request_ids.parse_ids(ids, method)]
    if method == "withdraw" and (unknown_ids := [key for key in list_ids if key not in vocabulary.index]):
        snapshot.context.list_spelling_checker.check_ids(unknown_ids, method)
        request_ids.log_skipped_ids({method: len(unknown_ids)})
    return list_ids


def _parse_contents(catalog: Catalog, contents: ById[Ids]) -> dict[str, list[str]]:
    """Returns each list's distinct items in order, including unknown ones, which a later model may have."""
    item_ids = {
        list_id: list(dict.fromkeys(request_ids.parse_ids(items, f"contents[{list_id!r}]")))
        for list_id, items in request_ids.parse_keys(contents, catalog.lists, "contents").items()
    }
    unknown_count = sum(len(request_ids.find_indices(catalog.items, ids)[1]) for ids in item_ids.values())
    request_ids.log_skipped_ids({"items": unknown_count})
    return item_ids


def _get_inherited_fields(trained: ModelArtifact, list_ids: Collection[str]) -> dict[str, dict[str, object]]:
    """Returns what edited lists keep from training. A private one must stay so in a model that lacks it."""
    return {
        list_id: {field: value for field, value in fields.items() if field != Field.ITEMS}
        for list_id in list_ids
        if (fields := get_list_fields(trained, list_id))
    }


def _parse_texts(catalog: Catalog, texts: ById[str] | None, argument: str) -> dict[str, str]:
    if texts is None:
        return {}
    parsed = request_ids.parse_keys(texts, catalog.lists, argument)
    values = {list_id: str(text) for list_id, text in parsed.items() if not request_ids.is_missing(text)}
    for list_id, text in values.items():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ListrecError(f"`{argument}` is not valid UTF-8 text for list {list_id!r}") from error
    return values


def _parse_restriction[Value](
    catalog: Catalog, mapping: ById[Value], edited_ids: Collection[str], argument: str
) -> dict[str, Value]:
    """Returns the values of `mapping` that are not missing. Every key must be an edited list."""
    values = request_ids.parse_keys(mapping, catalog.lists, argument)
    if other_ids := [list_id for list_id in values if list_id not in edited_ids]:
        raise ListrecError(
            f"`{argument}` has keys that `contents` lacks: {request_ids.format_ids(other_ids)}"
        )
    return {list_id: value for list_id, value in values.items() if not request_ids.is_missing(value)}


def _parse_owners(snapshot: Snapshot, owners: ById[Id] | None, edited_ids: Collection[str]) -> dict[str, str]:
    if owners is None:
        return {}
    catalog, users = snapshot.catalog, snapshot.catalog.users
    owner_ids = {
        list_id: request_ids.get_stored_id(users, owner_id)
        for list_id, owner in _parse_restriction(catalog, owners, edited_ids, "owners").items()
        if (owner_id := normalize_id(owner)) is not None
    }
    if unknown_ids := [owner_id for owner_id in owner_ids.values() if owner_id not in users.index]:
        snapshot.context.user_spelling_checker.check_ids(unknown_ids, "owners")
    return owner_ids


def _parse_attributes(
    catalog: Catalog, attributes: ById[Mapping[str, object]] | None, edited_ids: Collection[str]
) -> dict[str, dict[str, str]]:
    """Returns the texts by field and list id."""
    texts_by_field: dict[str, dict[str, str]] = {}
    if attributes is not None:
        for list_id, values in _parse_restriction(catalog, attributes, edited_ids, "attributes").items():
            for name, text in parse_attributes(catalog.attributes, values).items():
                texts_by_field.setdefault(ATTRIBUTE_PREFIX + name, {})[list_id] = text
    return texts_by_field


def _parse_recommendable(
    catalog: Catalog, recommendable: bool | ById[bool] | None, edited_ids: Collection[str]
) -> dict[str, bool]:
    if recommendable is None:
        return {}
    flags: Mapping[str, object]
    if isinstance(recommendable, Mapping | pd.Series):
        flags = _parse_restriction(catalog, recommendable, edited_ids, "recommendable")
    else:
        flags = dict.fromkeys(edited_ids, recommendable)
    for list_id, flag in flags.items():
        if not (np.isscalar(flag) and flag in (True, False)):
            raise ListrecError(f"`recommendable` must be True or False, got {flag!r} for list {list_id!r}")
    return {list_id: bool(flag) for list_id, flag in flags.items()}
