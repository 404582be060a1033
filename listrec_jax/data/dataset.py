"""A data set as read: id vocabularies, and the relations between users, lists and items as indices."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.categories import NO_CATEGORY, Categories
from listrec_jax.data.ids import normalize_id, normalize_id_array
from listrec_jax.data.tasks import RECOMMEND_LISTS, Task
from listrec_jax.data.text import Corpus, join_texts

TRAIN, VALIDATION, TEST = range(3)
NO_OWNER = NO_CATEGORY
OWNER_COLUMN = "owner_id"

# How runs of format 1 store ids that were floats: Arrow wrote 2.0000000001e+10, and pandas wrote 7.0.
_EXPONENT_FLOAT = r"^-?\d(\.\d+)?e\+1[0-4]$"
_WHOLE_FLOAT = r"^-?(0|[1-9]\d{0,14})\.0$"


class Vocabulary:
    """Ids and their titles, by index."""

    def __init__(self, ids: pa.Array, titles: pa.Array | None = None) -> None:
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
        return self._unnormalized_index.get(normalized_id) if index is None else index

    @functools.cached_property
    def _unnormalized_index(self) -> dict[str | None, int]:
        """Maps normalized ids to the indices of ids that are stored in another form."""
        normalized_ids = normalize_id_array(self.ids)
        is_changed = pc.not_equal(normalized_ids, self.ids).fill_null(False)
        index = {normalized_ids[row].as_py(): row for row in pc.indices_nonzero(is_changed).to_pylist()}
        is_float = pc.match_substring_regex(self.ids, _EXPONENT_FLOAT)
        # "7.0" and "7" are distinct ids, unless every id is written as a float.
        can_be_float = pc.or_(is_float, pc.match_substring_regex(self.ids, _WHOLE_FLOAT))
        for row in pc.indices_nonzero(is_float if can_be_float.false_count else can_be_float).to_pylist():
            index[normalize_id(float(self.ids[row].as_py()))] = row
        return index

    @functools.cached_property
    def has_titles(self) -> bool:
        return bool(pc.any(pc.not_equal(self.titles, "")).as_py())

    def get_label(self, index: int) -> str:
        """Returns the title, or the id if there is no title."""
        return self.titles[index].as_py() or self.ids[index].as_py()

    def get_id_column(self, indices: np.ndarray) -> pd.arrays.ArrowStringArray:
        return pd.arrays.ArrowStringArray(self.ids.take(indices))

    def with_ids(self, ids: Iterable[str], titles: Mapping[str, str]) -> "Vocabulary":
        """Returns a copy with the unknown `ids` appended, and with `titles` set for those of `ids`."""
        title_by_id = dict(zip(self.ids.to_pylist(), self.titles.to_pylist(), strict=True))
        for edited_id in ids:
            title_by_id[edited_id] = titles.get(edited_id, title_by_id.get(edited_id))
        return Vocabulary(pa.array(list(title_by_id)), pa.array(list(title_by_id.values())))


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

    def __post_init__(self) -> None:
        if self.descriptions is not None and not pc.any(pc.not_equal(self.descriptions, "")).as_py():
            object.__setattr__(self, "descriptions", None)

    @functools.cached_property
    def public_users(self) -> np.ndarray:
        """The indices of the users that a request may name."""
        return (
            np.arange(len(self.users))
            if self.is_private_user is None
            else np.flatnonzero(~self.is_private_user)
        )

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
        return attributes | {OWNER_COLUMN: Categories(self.owners, {})}

    @functools.cached_property
    def owned(self) -> csr_array:
        """[users, lists] ones."""
        lists = np.flatnonzero(self.owners != NO_OWNER)
        return csr.from_pairs(self.owners[lists], lists, (len(self.users), len(self.lists)))


class Pairs(NamedTuple):
    """Columns of (user, list) or (user, item) pairs. In a `Dataset`, they are distinct and sorted."""

    users: np.ndarray
    targets: np.ndarray
    times: np.ndarray | None = None  # seconds
    split_indices: np.ndarray | None = None  # TRAIN, VALIDATION or TEST, if the split is predefined
    values: np.ndarray | None = None  # ratings, or positions in a list

    def select_rows(self, rows: np.ndarray) -> "Pairs":
        """Takes indices or a boolean mask."""
        return Pairs._make(None if column is None else column[rows] for column in self)

    def to_csr(self, shape: tuple[int, int], values: np.ndarray | None = None) -> csr_array:
        return csr.build_csr(np.bincount(self.users, minlength=shape[0]), self.targets, shape[1], values)


NO_PAIRS = Pairs(np.zeros(0, np.int32), np.zeros(0, np.int32))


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
    has_list_row: np.ndarray | None = None  # [lists] whether `lists` has a row; None without that table
    # The further fields are for the tasks whose targets are items.
    has_item_row: np.ndarray | None = None
    disliked_items: Pairs = NO_PAIRS
    rating_rows: Pairs = NO_PAIRS  # every row of user_items, if it has ratings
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
        }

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
        if self.mapped_from is not None:
            pair_columns = [*self.follows, *dislikes, *columns_by_table.get("attributes", ())]
            return self.mapped_from.fingerprint | {catalog.task.pairs: _compute_digest(pair_columns)}
        return {table: _compute_digest(columns) for table, columns in columns_by_table.items()}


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
