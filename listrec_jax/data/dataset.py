"""A data set as read: id vocabularies, and the relations between users, lists and items as indices."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.categories import NO_CATEGORY, Categories
from listrec_jax.data.export_times import ExportTimes
from listrec_jax.data.features import Attributes, take_attribute_rows
from listrec_jax.data.ids import strip_formatting
from listrec_jax.data.profiles import NO_PROFILES, Profiles
from listrec_jax.data.tasks import RECOMMEND_LISTS, Task
from listrec_jax.data.text import Corpus, join_texts
from listrec_jax.data.timestamps import MIN_EPOCH_SECONDS

TRAIN, VALIDATION, TEST = range(3)
NO_OWNER = NO_CATEGORY
OWNER_COLUMN = "owner_id"
MAX_TITLE_LENGTH = 1000
ITEM_TIMES_DIGEST, FRIENDS_DIGEST = "timestamps of list_items", "friends"


class Vocabulary:
    """Ids and their titles, by index."""

    def __init__(
        self, ids: pa.Array, titles: pa.Array | None = None, aliases: Mapping[str, int] | None = None
    ) -> None:
        self.aliases = aliases or {}  # The index of each id that is not stored in its normalized form.
        self.ids = ids.cast(pa.large_string())
        self.titles = (pa.nulls(len(ids)) if titles is None else titles).cast(pa.large_string()).fill_null("")

    def __len__(self) -> int:
        return len(self.ids)

    @functools.cached_property
    def index(self) -> dict[str, int]:
        """Maps each id, exactly as stored, to its index. Look up a request's ids with `find_index`."""
        return {stored_id: index for index, stored_id in enumerate(self.ids.to_pylist())}

    def find_index(self, normalized_id: str) -> int | None:
        """Returns the index of an id that `normalize_id` returned, or None if it is unknown."""
        index = self.index.get(normalized_id)
        return self.aliases.get(normalized_id) if index is None else index

    @functools.cached_property
    def has_titles(self) -> bool:
        return bool(pc.any(pc.not_equal(self.titles, "")).as_py())

    @functools.cached_property
    def short_titles(self) -> pa.Array:
        """The titles as results show them. One long title would otherwise be copied into every row."""
        if (pc.max(pc.binary_length(self.titles)).as_py() or 0) <= MAX_TITLE_LENGTH:
            return self.titles
        return pc.utf8_slice_codeunits(self.titles, 0, MAX_TITLE_LENGTH)

    @functools.cached_property
    def ids_by_plain_form(self) -> dict[str, str]:
        """Maps the result of `strip_formatting` to the id."""
        return {strip_formatting(stored_id): stored_id for stored_id in self.index}

    def get_label(self, index: int) -> str:
        """Returns the title, or the id if there is no title."""
        return self.short_titles[index].as_py() or self.ids[index].as_py()

    def get_id_column(self, indices: np.ndarray) -> pd.arrays.ArrowStringArray:
        return pd.arrays.ArrowStringArray(self.ids.take(indices))

    def with_titles(self, titles: Mapping[str, str]) -> "Vocabulary":
        """Returns a copy with `titles`, by id. An unknown id is appended."""
        added_ids = [edited_id for edited_id in titles if edited_id not in self.index]
        index = self.index | dict(zip(added_ids, itertools.count(len(self)))) if added_ids else self.index
        edited = Vocabulary(
            pa.concat_arrays([self.ids, pa.array(added_ids, self.ids.type)]),
            replace_texts(self.titles, {index[edited_id]: title for edited_id, title in titles.items()}),
            self.aliases,
        )
        # Deriving these again would take a Python loop over all ids.
        edited.index = index
        if "ids_by_plain_form" in vars(self):
            edited.ids_by_plain_form = self.ids_by_plain_form | {
                strip_formatting(key): key for key in added_ids
            }
        return edited


def replace_texts(texts: pa.Array, replacements: Mapping[int, str]) -> pa.Array:
    """Returns `texts` with `replacements` by index. Indices that continue from its end append."""
    sources = np.arange(max(len(texts), max(replacements, default=0) + 1))
    sources[list(replacements)] = len(texts) + np.arange(len(replacements))
    return pa.concat_arrays([texts, pa.array(replacements.values(), texts.type)]).take(sources)


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    """The vocabularies, and the restrictions on which lists are recommended to which users."""

    users: Vocabulary
    lists: Vocabulary
    items: Vocabulary
    owners: np.ndarray  # [lists] user index, or NO_OWNER
    recommendable: np.ndarray  # [lists] bool
    descriptions: pa.Array | None = None  # [lists] text, or None if no list has any
    attributes: Mapping[str, pa.Array] = dataclasses.field(default_factory=dict)  # [lists] text by column
    task: Task = RECOMMEND_LISTS  # It says what has the roles of users, lists and items.
    is_private_user: np.ndarray | None = None  # [users] whether a request must not name it; None for none
    is_private_item: np.ndarray | None = None  # [items] whether a reason must not name it; None for none
    profiles: Profiles = NO_PROFILES  # One for each of `people`.
    # If the queries are lists and there are profiles: the users, and [queries] each public list's owner.
    query_owner_ids: Vocabulary | None = None
    query_owners: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.descriptions is not None and not pc.any(pc.not_equal(self.descriptions, "")).as_py():
            object.__setattr__(self, "descriptions", None)

    @property
    def people(self) -> Vocabulary | None:
        """The ids of the site's users, if the catalog has them."""
        return self.users if self.task.query == "user" else self.query_owner_ids

    @functools.cached_property
    def public_users(self) -> np.ndarray:
        """The indices of the users that a request may name."""
        return (
            np.arange(len(self.users))
            if self.is_private_user is None
            else np.flatnonzero(~self.is_private_user)
        )

    def get_restrictions(self, kind: str) -> tuple[Vocabulary, np.ndarray]:
        """Returns the vocabulary that has the ids of `kind` ("list" or "item"), and which ones are hidden."""
        if kind == self.task.target:
            return self.lists, ~self.recommendable
        is_query = kind == self.task.query
        vocabulary, is_hidden = (
            (self.users, self.is_private_user) if is_query else (self.items, self.is_private_item)
        )
        return vocabulary, np.zeros(len(vocabulary), bool) if is_hidden is None else is_hidden.copy()

    def with_restrictions(self, kind: str, is_hidden: np.ndarray) -> "Catalog":
        """Returns a copy for which `get_restrictions(kind)` gives `is_hidden`."""
        if kind == self.task.target:
            return dataclasses.replace(self, recommendable=~is_hidden)
        if kind == self.task.query:
            return dataclasses.replace(self, is_private_user=is_hidden)
        return dataclasses.replace(self, is_private_item=is_hidden)

    def resolve_item(self, index: int) -> tuple[str, Vocabulary]:
        """Returns the kind of what has the role of the item `index`, and the vocabulary that has its id."""
        if self.task.target == "item" and index < len(self.lists):
            return "item", self.lists
        return self.task.feature, self.items

    @functools.cached_property
    def list_texts(self) -> pa.Array:
        """[lists] the title and the description of each list."""
        titles = self.lists.titles
        return titles if self.descriptions is None else join_texts(titles, self.descriptions)

    @functools.cached_property
    def categories(self) -> dict[str, Categories]:
        """The columns that `where` and `max_per` accept. The category of an owner is their user index."""
        attributes = {name: Categories.from_texts(texts) for name, texts in self.attributes.items()}
        if self.task.target == "item":
            return attributes
        return attributes | {OWNER_COLUMN: Categories.from_codes(self.owners, len(self.users))}

    @functools.cached_property
    def owned(self) -> csr_array:
        """[users, lists] ones."""
        lists = np.flatnonzero(self.owners != NO_OWNER)
        return csr.from_pairs(self.owners[lists], lists, (len(self.users), len(self.lists)))


class Pairs(NamedTuple):
    """Columns of (user, list) or (user, item) pairs. In a `Dataset`, they are sorted.

    They are distinct too, except in a task that `repeats_pairs`.
    """

    users: np.ndarray
    targets: np.ndarray
    times: np.ndarray | None = None  # seconds
    split_indices: np.ndarray | None = None  # TRAIN, VALIDATION or TEST, if the split is predefined
    values: np.ndarray | None = None  # ratings, clicks, or positions in a list
    context: Attributes | None = None

    @classmethod
    def from_csr(cls, matrix: csr_array) -> "Pairs":
        matrix = matrix.sorted_indices()
        return cls(csr.get_entry_rows(matrix), matrix.indices)

    def select_rows(self, rows: np.ndarray) -> "Pairs":
        """Takes indices or a boolean mask."""
        arrays: Any = (None if column is None else column[rows] for column in self[:-1])
        return Pairs(*arrays)._replace(context=self.context and take_attribute_rows(self.context, rows))

    def to_csr(self, shape: tuple[int, int], values: np.ndarray | None = None) -> csr_array:
        """Returns an entry for each row with its element of `values`, or else a 1 for each distinct pair."""
        matrix = csr.build_csr(np.bincount(self.users, minlength=shape[0]), self.targets, shape[1], values)
        if values is not None:
            return matrix
        is_first = (np.diff(self.targets, prepend=-1) != 0) | (np.diff(self.users, prepend=-1) != 0)
        return matrix if is_first.all() else csr.filter_entries(matrix, is_first)


NO_PAIRS = Pairs(np.zeros(0, np.int32), np.zeros(0, np.int32))


class TableRows(NamedTuple):
    """What the table `lists` or `items` states. A default value is no statement."""

    ids: pa.Array = pa.array([], pa.large_string())
    recommendable: np.ndarray = np.zeros(0, np.int8)  # 1, 0, or MISSING_FLAG for an empty cell or no column


NO_TABLE_ROWS = {"list": TableRows(), "item": TableRows()}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """What `read` returns and `train` takes. A table that the input lacks has no pairs."""

    catalog: Catalog
    item_positions: csr_array  # [lists, items] each item's position in the list, from 1
    consumed: Pairs
    follows: Pairs
    corpus: Corpus
    notes: dict[str, int]  # the number of rows that were merged or dropped, by cause
    disliked_lists: Pairs = NO_PAIRS  # hidden from the user's results; never positives or ground truth
    is_research_layout: bool = False  # a bundle benchmark or AttList data set, with its published split
    is_synthetic: bool = False  # made by `generate`
    item_times: np.ndarray | None = None  # [entries of item_positions] when each was added, or −∞
    table_rows: Mapping[str, TableRows] = dataclasses.field(default_factory=NO_TABLE_ROWS.copy)  # by kind
    export: ExportTimes = dataclasses.field(default_factory=ExportTimes.from_current_time)
    friends: Pairs = NO_PAIRS  # `catalog.profiles.friends`, with the times
    # The further fields are for the other tasks.
    impressions: Pairs = NO_PAIRS  # the values are 1 for a click and 0 otherwise
    impression_target: str = "item"
    disliked_items: Pairs = NO_PAIRS
    rating_rows: Pairs = NO_PAIRS  # every row of user_items, if it has ratings; NaN is not rated
    item_attributes: Mapping[str, pa.Array] = dataclasses.field(default_factory=dict)
    task_errors: Mapping[str, str] = dataclasses.field(default_factory=dict)  # invalid rows, by task name
    mapped_from: "Dataset | None" = None  # set by `task_mapping`

    def __repr__(self) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in self.original.counts.items())

    @property
    def original(self) -> "Dataset":
        """The data set as it was read, before a task gave its tables other roles."""
        return self.mapped_from or self

    @property
    def counts(self) -> dict[str, int]:
        return {
            "users": len(self.catalog.users),
            "lists": len(self.catalog.lists),
            "items": len(self.catalog.items),
            "list_items": self.item_positions.nnz,
            "user_items": len(self.consumed.users),
            "user_lists": len(self.follows.users),
        } | {name: count for name in ("friends", "impressions") if (count := len(getattr(self, name).users))}

    def with_friends(self, friends: Pairs) -> "Dataset":
        """Returns a copy that has `friends`, which are pairs of `catalog.people`."""
        people = self.catalog.people or ()
        matrix = friends.to_csr((len(people), len(people))) if len(friends.users) else None
        profiles = dataclasses.replace(self.catalog.profiles, friends=matrix)
        return dataclasses.replace(
            self, catalog=dataclasses.replace(self.catalog, profiles=profiles), friends=friends
        )

    def remove_user_rows(self, cutoffs: np.ndarray) -> "Dataset":
        """Removes the rows that are dated up to their user's time in `cutoffs`. +∞ removes the user."""
        catalog, is_kept = self.catalog, cutoffs < np.inf
        new_indices = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, NO_OWNER), NO_OWNER).astype(
            np.int32
        )
        tables: dict[str, Any] = {}
        for name, pairs in vars(self).items():
            if isinstance(pairs, Pairs):
                is_row_kept = is_kept[pairs.users] & _find_later_rows(pairs, cutoffs[pairs.users])
                tables[name] = pairs._replace(users=new_indices[pairs.users]).select_rows(is_row_kept)
        users = Vocabulary(catalog.users.ids.filter(is_kept), catalog.users.titles.filter(is_kept))
        profiles = catalog.profiles.take_rows(np.flatnonzero(is_kept))
        catalog = dataclasses.replace(
            catalog, users=users, owners=new_indices[catalog.owners], profiles=profiles
        )
        friends = tables["friends"]
        is_friend_kept = is_kept[friends.targets] & _find_later_rows(friends, cutoffs[friends.targets])
        friends = friends._replace(targets=new_indices[friends.targets]).select_rows(is_friend_kept)
        return dataclasses.replace(self, catalog=catalog, **tables).with_friends(friends)

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        """A digest of each table that does not depend on its path, format or row order.

        Unfinished runs resume by it, so the digest of given data must not change between releases.
        """
        catalog, positions = self.catalog, self.item_positions
        dislikes = self.disliked_lists[:4] if len(self.disliked_lists.users) else ()
        columns_by_table = {
            "users": [catalog.users.ids],
            "lists": [catalog.lists.ids, catalog.lists.titles, catalog.owners, catalog.recommendable],
            "items": [catalog.items.ids, catalog.items.titles, self.corpus.texts],
            "list_items": [positions.indptr, positions.indices, positions.data],
            "user_items": [*self.consumed[:3], None],
            "user_lists": [*self.follows[:4], *dislikes],
        }
        if catalog.descriptions is not None:
            columns_by_table["descriptions"] = [catalog.descriptions]
        if names := sorted(catalog.attributes):
            columns_by_table["attributes"] = [pa.array(names), *(catalog.attributes[name] for name in names)]
        if catalog.is_private_item is not None:
            columns_by_table["recommendable items"] = [catalog.is_private_item]
        if self.item_times is not None:
            columns_by_table[ITEM_TIMES_DIGEST] = [self.item_times]
        if len(self.friends.users):
            columns_by_table[FRIENDS_DIGEST] = [*self.friends[:3]]
        if catalog.profiles.attributes:
            columns_by_table["user attributes"] = _list_arrays(catalog.profiles.attributes)
        if self.mapped_from is not None:
            follows = self.follows._replace(times=None) if catalog.task.query == "list" else self.follows
            pair_columns = [*follows[:5], *dislikes, *columns_by_table.get("attributes", ())]
            pair_columns += _list_arrays(follows.context or {})
            return self.mapped_from.fingerprint | {catalog.task.pairs: _compute_digest(pair_columns)}
        return {table: _compute_digest(columns) for table, columns in columns_by_table.items()}


def _find_later_rows(pairs: Pairs, cutoffs: np.ndarray) -> np.ndarray | bool:
    """Returns whether each row is dated after its cutoff, or has no date."""
    return pairs.times is None or (pairs.times > cutoffs) | (pairs.times < MIN_EPOCH_SECONDS)


def _list_arrays(attributes: Attributes) -> list[np.ndarray]:
    columns = [attributes[name] for name in sorted(attributes)]
    return [array for column in columns for array in (column.indptr, column.indices, column.data)]


def _compute_digest(columns: Iterable[np.ndarray | pa.Array | None]) -> str:
    digest = hashlib.sha256()
    for column in columns:
        if isinstance(column, pa.Array):
            digest.update(repr(column.to_pylist()).encode())
        elif column is not None:
            dtype = np.float64 if column.dtype.kind == "f" else np.int32
            digest.update(np.ascontiguousarray(column, dtype).data)
        digest.update(b"|")
    return digest.hexdigest()[:16]
