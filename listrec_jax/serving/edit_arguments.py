"""Validates the arguments of `add_lists`, `withdraw` and `restore`, and converts them to fields' values."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from listrec_jax.data.attributes import parse_attributes
from listrec_jax.data.dataset import MAX_TITLE_LENGTH, Catalog
from listrec_jax.data.ids import normalize_id
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.serving import request_ids
from listrec_jax.serving.request import ById, Id, Ids
from listrec_jax.serving.request_ids import MAX_ID_LENGTH
from listrec_jax.serving.snapshot import Snapshot
from listrec_jax.storage.log.entries import ATTRIBUTE_PREFIX, Field, Subject
from listrec_jax.storage.log.reconciliation import get_list_fields

MAX_DESCRIPTION_LENGTH = 100_000

type FieldValues = dict[str, Any]


class ListArguments(NamedTuple):
    """The arguments of `Recommender.add_lists`."""

    contents: ById[Ids | None] | None
    titles: ById[str] | None
    descriptions: ById[str] | None
    owners: ById[Id] | None
    recommendable: bool | ById[bool] | None
    attributes: ById[Mapping[str, object]] | None


@dataclasses.dataclass
class ListEdits:
    """The valid fields of each list, and the errors of the others. An error must not lose a restriction."""

    values: dict[str, FieldValues] = dataclasses.field(default_factory=dict)
    errors: list[tuple[str | None, ListrecError]] = dataclasses.field(default_factory=list)  # by list id

    @property
    def restricted_ids(self) -> set[str]:
        return {
            list_id for list_id, values in self.values.items() if values.get(Field.RECOMMENDABLE) is False
        }


def parse_list_edits(snapshot: Snapshot, arguments: ListArguments) -> ListEdits:
    """Returns a value for each field that is given."""
    catalog, edits = snapshot.catalog, ListEdits()
    mappings = _parse_mappings(catalog, arguments, edits)
    parsers: dict[str, Callable[[str, Any], FieldValues]] = {
        "recommendable": _parse_recommendable,
        "contents": functools.partial(_parse_items, snapshot),
        "titles": functools.partial(_parse_text, Field.TITLE, MAX_TITLE_LENGTH),
        "descriptions": functools.partial(_parse_text, Field.DESCRIPTION, MAX_DESCRIPTION_LENGTH),
        "owners": functools.partial(_parse_owner, catalog),
        "attributes": functools.partial(_parse_attributes, catalog),
    }
    for argument, parse_value in parsers.items():
        for list_id, value in mappings[argument].items():
            try:
                _check_edited_list(catalog, argument, list_id, mappings["contents"])
                edits.values.setdefault(list_id, {}).update(parse_value(list_id, value))
            except ListrecError as error:
                edits.errors.append((list_id, error))
    edited_items = (values.get(Field.ITEMS, ()) for values in edits.values.values())
    unknown_count = sum(len(request_ids.find_indices(catalog.items, ids)[1]) for ids in edited_items)
    request_ids.log_skipped_ids({"items": unknown_count})
    return edits


def parse_subjects(catalog: Catalog, lists: Ids | None, items: Ids | None, method: str) -> list[Subject]:
    """Returns what was passed to `method`, including unknown ids, which a later model may have."""
    if lists is None and items is None:
        raise ListrecError(f"`{method}` needs `lists` or `items`")
    subjects = []
    for kind, ids in (("list", lists), ("item", items)):
        if request_ids.is_keyed(ids):
            raise ListrecError(f"`{method}` applies to all users, so it takes {kind} ids, not a mapping")
        vocabulary = catalog.get_restrictions(kind)[0]
        normalized_ids = [] if ids is None else request_ids.parse_ids(ids, method)
        subjects += [Subject(kind, request_ids.get_stored_id(vocabulary, key)) for key in normalized_ids]
    return subjects


def check_unknown_subjects(catalog: Catalog, subjects: list[Subject], method: str) -> None:
    """Raises for an unknown id that seems to mean a known one. The others are logged."""
    vocabularies = {kind: catalog.get_restrictions(kind)[0] for kind in ("list", "item")}
    unknown = [subject for subject in subjects if subject.id not in vocabularies[subject.kind].index]
    for kind, unknown_id in unknown:
        _check_length(unknown_id, MAX_ID_LENGTH, f"an id in `{method}`")
        request_ids.check_spelling(vocabularies[kind], [unknown_id], method)
        target = catalog.task.target
        # Numbers are often ids of both kinds, so they do not show that the wrong argument was used.
        if kind != target and unknown_id in vocabularies[target].index and not unknown_id.isdecimal():
            raise ListrecError(
                f"{unknown_id!r} is no {kind} of this run; `{method}` takes {target}s as `{target}s`"
            )
    request_ids.log_skipped_ids({method: len(unknown)})


def _parse_mappings(
    catalog: Catalog, arguments: ListArguments, edits: ListEdits
) -> dict[str, dict[str, Any]]:
    """Returns each argument's values by list id, without the missing ones, for the lists that are edited."""
    vocabulary = catalog.get_restrictions("list")[0]
    mappings: dict[str, dict[str, Any]] = {}
    is_shared_flag = not isinstance(arguments.recommendable, Mapping | pd.Series | None)
    for argument, mapping in arguments._asdict().items():
        mappings[argument] = {}
        try:
            if mapping is not None and not (argument == "recommendable" and is_shared_flag):
                mappings[argument] = request_ids.parse_keys(mapping, vocabulary, argument)
        except ListrecError as error:
            edits.errors.append((None, error))
    edited_ids = mappings["contents"].keys() or set().union(*mappings.values())
    if is_shared_flag:
        mappings["recommendable"] = dict.fromkeys(edited_ids, arguments.recommendable)
        if arguments.contents is None and not edited_ids:
            raise ListrecError(
                "`recommendable` is one flag, but no argument names a list; pass flags by list id"
            )
    for argument in ("owners", "recommendable", "attributes"):
        other_ids = [
            key for key in mappings[argument] if key not in edited_ids and key not in vocabulary.index
        ]
        if other_ids:
            message = f"`{argument}` has keys that `contents` lacks: {request_ids.format_ids(other_ids)}"
            edits.errors.append((None, ListrecError(message)))
            mappings[argument] = {
                key: value for key, value in mappings[argument].items() if key not in other_ids
            }
    for argument in ("titles", "descriptions"):  # These may be whole columns of a table.
        mappings[argument] = {key: value for key, value in mappings[argument].items() if key in edited_ids}
    return {
        argument: {key: value for key, value in mapping.items() if not request_ids.is_missing(value)}
        for argument, mapping in mappings.items()
    }


def _check_edited_list(catalog: Catalog, argument: str, list_id: str, contents: Mapping[str, object]) -> None:
    if argument != "recommendable" and catalog.task.target != "list":
        raise UnsupportedError(
            f"`add_lists` needs a run of the task recommend_lists, but this has {catalog.task.name}; "
            "here it sets only `recommendable`"
        )
    vocabulary = catalog.get_restrictions("list")[0]
    if list_id in vocabulary.index:
        return
    _check_length(list_id, MAX_ID_LENGTH, "a list id")
    if list_id not in contents or list_id.strip("/") in vocabulary.index:
        request_ids.check_spelling(vocabulary, [list_id], argument)
    if list_id not in contents and argument != "recommendable":
        raise ListrecError(f"`{argument}` has the unknown list {list_id!r}; give its items to add it")


def _parse_recommendable(list_id: str, flag: object) -> FieldValues:
    if not (np.isscalar(flag) and flag in (True, False)):
        raise ListrecError(f"`recommendable` must be True or False, got {flag!r} for list {list_id!r}")
    return {Field.RECOMMENDABLE: bool(flag)}


def _parse_items(snapshot: Snapshot, list_id: str, items: Ids) -> FieldValues:
    """Returns the distinct items in order, including unknown ones, which a later model may have."""
    values: FieldValues = {
        Field.ITEMS: list(dict.fromkeys(request_ids.parse_ids(items, f"contents[{list_id!r}]")))
    }
    inherited = get_list_fields(snapshot.trained.catalog, snapshot.trained.data.item_positions, list_id)
    inherited.pop(Field.ITEMS, None)
    return values | {Field.INHERITED: inherited} if inherited else values


def _parse_text(field: Field, max_length: int, list_id: str, value: object) -> FieldValues:
    text = str(value)
    _check_length(text, max_length, f"the {field} of list {list_id!r}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ListrecError(f"`{field}s` is not valid UTF-8 text for list {list_id!r}") from error
    return {field: text}


def _parse_owner(catalog: Catalog, list_id: str, owner: Id) -> FieldValues:
    if (owner_id := normalize_id(owner)) is None:
        return {}
    owner_id = request_ids.get_stored_id(catalog.users, owner_id)
    if owner_id not in catalog.users.index:
        _check_length(owner_id, MAX_ID_LENGTH, f"the owner of list {list_id!r}")
        request_ids.check_spelling(catalog.users, [owner_id], "owners")
    return {Field.OWNER: owner_id}


def _parse_attributes(catalog: Catalog, list_id: str, values: Mapping[str, object]) -> FieldValues:
    texts = parse_attributes(catalog.attributes, values)
    for name, text in texts.items():
        _check_length(text, MAX_DESCRIPTION_LENGTH, f"the attribute {name!r} of list {list_id!r}")
    return {ATTRIBUTE_PREFIX + name: text for name, text in texts.items()}


def _check_length(text: str, max_length: int, description: str) -> None:
    if len(text) > max_length:
        raise ListrecError(f"{description} may have {max_length:,} characters, got {len(text):,}")
