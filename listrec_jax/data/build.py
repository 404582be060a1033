"""Builds a `Dataset` from the tables of any reader: normalizes the ids, validates them, and indexes them."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.logs import logger
from listrec_jax._internal.resources import check_index_range, get_cpu_count
from listrec_jax.data import optional_tables, relations, tasks, validation
from listrec_jax.data.attributes import ATTRIBUTE_SETTINGS, AttributeNames, read_attribute
from listrec_jax.data.dataset import NO_OWNER, NO_PAIRS, Catalog, Dataset, Pairs, TableRows, Vocabulary
from listrec_jax.data.features import hash_attributes
from listrec_jax.data.indexing import UNKNOWN_INDEX, IdIndex, assign_indices, collect_ids
from listrec_jax.data.optional_tables import FRIEND_IDS
from listrec_jax.data.profiles import Profiles
from listrec_jax.data.table import Table
from listrec_jax.data.text import Corpus, join_texts
from listrec_jax.errors import ListrecError

# For each kind of id, its column in each table.
_ID_COLUMNS = {
    "user_id": dict.fromkeys(("user_items", "user_lists", "friends", "users", "impressions"), "user_id")
    | {"lists": "owner_id", FRIEND_IDS: "friend_id"},
    "item_id": dict.fromkeys(("list_items", "user_items", "items", "impressions"), "item_id"),
    "list_id": dict.fromkeys(("list_items", "lists", "user_lists", "impressions"), "list_id"),
}


class _Attributes:
    """Reads the columns of `items`, `lists` or `users` in the order of the ids. Repeated rows must agree."""

    def __init__(self, tables: Mapping[str, Table], name: str, index: IdIndex, notes: Counter[str]) -> None:
        self.table = tables.get(name, Table(name, pa.table({})))
        self._indices = index.indices.get(name, np.zeros(0, int))
        described, first_rows = np.unique(self._indices, return_index=True)
        self._rows = np.full(len(index.ids), UNKNOWN_INDEX)
        self._rows[described] = first_rows
        self.has_row = self._rows != UNKNOWN_INDEX
        self._repeat_count = len(self._indices) - len(described)
        notes[f"repeated rows in {self.table.source}, counted once"] = self._repeat_count

    def gather_values(self, column: str, values: pa.Array) -> pa.Array:
        """Returns the element of `values` for each id, or null for an id that has no row."""
        if self._repeat_count:
            is_contradiction = pc.not_equal(values, values.take(self._rows[self._indices]))
            cause = "contradicts an earlier row with the same id"
            self.table.check_rows(column, np.asarray(is_contradiction), cause)
        return values.take(pa.array(self._rows, mask=~self.has_row))

    def gather_text(self, column: str) -> pa.LargeStringArray:
        text = self.table.get_text(column).cast(pa.large_string()).combine_chunks()
        return self.gather_values(column, text).fill_null("")

    def gather_attributes(self, names: Sequence[str], separator: str | None) -> dict[str, pa.Array]:
        return {
            name: self.gather_values(name, read_attribute(self.table, name, separator)).fill_null("")
            for name in names
        }

    @functools.cached_property
    def recommendable(self) -> np.ndarray:
        """[ids] False where a row says so."""
        flags = pa.array(self.table.get_flags("recommendable") != 0)
        return np.array(self.gather_values("recommendable", flags).fill_null(True))

    def collect_rows(self, vocabulary: Vocabulary) -> TableRows:
        flags = self.table.get_flags("recommendable")[self._rows[self.has_row]]
        return TableRows(vocabulary.ids.filter(self.has_row), flags)


def build_dataset(
    tables: Mapping[str, Table],
    min_rating: float | None = None,
    attribute_names: AttributeNames | None = None,
    attribute_separator: str | None = None,
) -> Dataset:
    """Takes the tables by their standard names. A pair rated below `min_rating` is not a positive."""
    names = dict.fromkeys(ATTRIBUTE_SETTINGS, ()) | dict(attribute_names or {})
    task_errors: dict[str, str] = {}
    tables = _select_tables(tables, names, task_errors)
    validation.check_required_tables(tables)
    _check_min_rating(tables, min_rating)
    with ThreadPoolExecutor(get_cpu_count()) as pool:  # Arrow releases the GIL.
        users, items, lists = pool.map(lambda kind: _index_ids(tables, kind), _ID_COLUMNS)

    notes: Counter[str] = Counter()
    shape = len(lists.ids), len(items.ids)
    item_positions = csr.make_empty(*shape).astype(np.int32)
    item_times = None
    if "list_items" in tables:
        list_rows = Pairs(lists.indices["list_items"], items.indices["list_items"])
        item_positions = relations.build_item_positions(tables["list_items"], list_rows, shape, notes)
        item_times = _parse_item_times(tables, list_rows)
    item_attributes = _Attributes(tables, "items", items, notes)
    list_attributes = _Attributes(tables, "lists", lists, notes)
    user_attributes = _Attributes(tables, "users", users, notes).gather_attributes(
        names["users"], attribute_separator
    )
    catalog = dataclasses.replace(
        _build_catalog(users, lists, items, list_attributes, item_attributes),
        attributes=list_attributes.gather_attributes(names["lists"], attribute_separator),
        profiles=Profiles(attributes=hash_attributes(user_attributes)),
    )

    consumed = follows = disliked_items = disliked_lists = item_rows = friends = impressions = NO_PAIRS
    if "user_items" in tables:
        item_rows = _parse_item_rows(tables["user_items"], users, items, task_errors)
        consumed, disliked_items = relations.build_pairs(
            "user_items", item_rows, min_rating=min_rating, notes=notes
        )
    if (table := tables.get("user_lists")) is not None:
        rows = relations.parse_rows(table, users.indices["user_lists"], lists.indices["user_lists"])
        rows = rows._replace(split_indices=relations.parse_splits(table))
        if not (is_valid := _find_valid_follows(rows.targets, item_positions, notes)).all():
            rows = rows.select_rows(is_valid)
        follows, disliked_lists = relations.build_pairs(
            "user_lists", rows, min_rating=min_rating, notes=notes
        )
    if tables.keys() & {"user_items", "user_lists"} and not (len(consumed.users) or len(follows.users)):
        threshold = "0 or less" if min_rating is None else f"below data.min_rating ({min_rating})"
        message = f"the data has no positive pair: every rating is {threshold}, or its list is empty"
        if item_rows.values is None or min_rating is not None:
            raise ListrecError(message)
        task_errors |= dict.fromkeys((tasks.RECOMMEND_LISTS.name, tasks.RECOMMEND_ITEMS.name), message)
    if "friends" in tables:
        friends = optional_tables.build_friends(tables["friends"], users, notes)
    target = "list" if "impressions" in lists.indices else "item"
    if (table := tables.get("impressions")) is not None:
        targets = (lists if target == "list" else items).indices["impressions"]
        notes["impressions of unknown lists, left out"] = int((targets == UNKNOWN_INDEX).sum())
        context = optional_tables.read_context(table, names["impressions"], attribute_separator)
        with _defer_errors(task_errors, tasks.PREDICT_CLICKS):
            impressions = optional_tables.build_impressions(
                table, users.indices["impressions"], targets, context
            )
    times_by_table = {"user_items": consumed.times, "user_lists": follows.times, "list_items": item_times}
    validation.check_timestamp_units(times_by_table | {"friends": friends.times})

    if "list_items" in tables:
        notes["lists with no items, never recommended"] = int((csr.count_per_row(item_positions) == 0).sum())
    nonzero_notes = {cause: count for cause, count in notes.items() if count}
    for cause, count in nonzero_notes.items():
        if cause != relations.DISLIKED_ITEMS_NOTE:  # Whether that holds depends on the task.
            logger.warning("%s: %s", cause, f"{count:,}")
    corpus = Corpus(join_texts(catalog.items.titles, item_attributes.gather_text("text")))
    return Dataset(
        catalog,
        item_positions,
        consumed,
        follows,
        corpus,
        nonzero_notes,
        disliked_lists,
        item_times=item_times,
        table_rows={
            "list": list_attributes.collect_rows(catalog.lists),
            "item": item_attributes.collect_rows(catalog.items),
        },
        disliked_items=disliked_items,
        rating_rows=relations.mask_low_ratings(item_rows, min_rating),
        item_attributes=item_attributes.gather_attributes(names["items"], attribute_separator),
        task_errors=task_errors,
        impressions=impressions,
        impression_target=target,
    ).with_friends(friends)


def _parse_item_rows(table: Table, users: IdIndex, items: IdIndex, task_errors: dict[str, str]) -> Pairs:
    """Returns the rows of user_items. An error that matters only to some tasks goes to `task_errors`."""
    rows = relations.parse_rows(table, users.indices["user_items"], items.indices["user_items"])
    with _defer_errors(task_errors, tasks.RECOMMEND_ITEMS, tasks.PREDICT_RATINGS):
        rows = rows._replace(split_indices=relations.parse_splits(table))
    return rows


@contextlib.contextmanager
def _defer_errors(task_errors: dict[str, str], *affected_tasks: tasks.Task) -> Iterator[None]:
    try:
        yield
    except ListrecError as error:
        task_errors |= {task.name: str(error) for task in affected_tasks}


def _parse_item_times(tables: Mapping[str, Table], rows: Pairs) -> np.ndarray | None:
    """Returns `Dataset.item_times`. Unreadable times are an error only if a user table is split by time."""
    try:
        return relations.parse_item_times(tables["list_items"], rows)
    except ListrecError as error:
        if any(table.has_column("timestamp") for name, table in tables.items() if name != "list_items"):
            raise ListrecError(f"{error}; data.names.list_items:timestamp=- ignores the column") from error
        logger.warning("ignoring the timestamps of list_items: %s", error)
        return None


def _select_tables(
    tables: Mapping[str, Table], attribute_names: AttributeNames, task_errors: dict[str, str]
) -> dict[str, Table]:
    """Returns the tables that have rows and can be used."""
    for name, table in tables.items():
        check_index_range(len(table), f"rows of {name}")
        if not len(table):
            logger.warning("%s has no rows", table.source)
    selected = {name: table for name, table in tables.items() if len(table)}
    for name, columns in attribute_names.items():
        _check_attribute_columns(selected.get(name), name, columns)
    if (users := selected.pop("users", None)) and attribute_names["users"]:
        selected["users"] = dataclasses.replace(users, private_columns=attribute_names["users"])
    if impressions := selected.pop("impressions", None):
        with _defer_errors(task_errors, tasks.PREDICT_CLICKS):
            optional_tables.find_impression_target(impressions)
            selected["impressions"] = impressions
        if not selected.keys() - {"items", "lists", "users", "friends"}:
            raise ListrecError(task_errors[tasks.PREDICT_CLICKS.name])
    return optional_tables.select_friends(selected, _ID_COLUMNS["user_id"])


def _check_min_rating(tables: Mapping[str, Table], min_rating: float | None) -> None:
    if min_rating is None:
        return
    if not isinstance(min_rating, numbers.Real) or not math.isfinite(min_rating):
        raise ListrecError(f"data.min_rating must be a finite number, got {min_rating!r}")
    if not any(table.has_column("rating") for table in tables.values()):
        raise ListrecError(
            f"data.min_rating is {min_rating}, but neither user_items nor user_lists has a rating column; "
            "data.names.rating maps another name"
        )


def _check_attribute_columns(table: Table | None, table_name: str, columns: Sequence[str]) -> None:
    for name in columns:
        if table is None or name not in table.columns.column_names:
            found = "no such table" if table is None else list(table.header)
            raise ListrecError(
                f"data.{ATTRIBUTE_SETTINGS[table_name]} names {name!r}, but there is no such column in "
                f"{table_name}; found {found}"
            )


def _index_ids(tables: Mapping[str, Table], kind: str) -> IdIndex:
    if kind != "user_id" and "impressions" in tables and not tables["impressions"].has_column(kind):
        tables = {name: table for name, table in tables.items() if name != "impressions"}
    if tables.keys().isdisjoint(_ID_COLUMNS[kind]):
        return IdIndex(pa.array([], pa.string()), {})
    columns = collect_ids(tables, _ID_COLUMNS[kind])
    validation.check_ids(tables, kind, columns)
    # A follow does not define a list, and an impression does so only in data without list_items.
    referring_tables = ["user_lists", "impressions"] if kind == "list_id" and "list_items" in tables else []
    return assign_indices(columns, [*referring_tables, FRIEND_IDS])


def _build_catalog(
    users: IdIndex,
    lists: IdIndex,
    items: IdIndex,
    list_attributes: _Attributes,
    item_attributes: _Attributes,
) -> Catalog:
    owners = pa.array(users.indices.get("lists", []), pa.int32())
    return Catalog(
        users=Vocabulary(users.ids),
        lists=Vocabulary(lists.ids, list_attributes.gather_text("title")),
        items=Vocabulary(items.ids, item_attributes.gather_text("title")),
        owners=np.array(list_attributes.gather_values("owner_id", owners).fill_null(NO_OWNER)),
        descriptions=list_attributes.gather_text("description"),
        recommendable=list_attributes.recommendable,
        is_private_item=None if item_attributes.recommendable.all() else ~item_attributes.recommendable,
    )


def _find_valid_follows(lists: np.ndarray, item_positions: csr_array, notes: Counter[str]) -> np.ndarray:
    """Returns [rows] whether the followed list is known and has items."""
    is_known = lists != UNKNOWN_INDEX
    is_valid = is_known & (csr.count_per_row(item_positions)[lists] > 0)
    notes["follows of unknown lists, left out"] = int((~is_known).sum())
    notes["follows of lists with no items, left out"] = int((is_known & ~is_valid).sum())
    return is_valid
