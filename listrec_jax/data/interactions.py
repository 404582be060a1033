"""The data as models see it: sparse matrices of indices, without ids."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from listrec_jax._internal import arrays, csr
from listrec_jax.data import duplicates, sequences, similarity
from listrec_jax.data.derived_items import multiply_item_unions
from listrec_jax.data.features import Attributes
from listrec_jax.data.profiles import NO_PROFILES, Profiles
from listrec_jax.data.sequences import Sequences
from listrec_jax.data.text import HASHED_WORD_COUNT, Corpus, hash_words
from listrec_jax.errors import ListrecError, UnsupportedError

UNKNOWN_USER_INDEX = -1
NEIGHBOR_COUNT = 20  # Of an added list.

type HistoryKind = Literal["lists", "items"]


def compute_dcg_weights(positions: np.ndarray) -> np.ndarray:
    """Returns a_i = 1 for position i = 1, and 1 / log2(i) after it (equation 2.5).

    >>> compute_dcg_weights(np.array([1, 2, 4])).tolist()
    [1.0, 1.0, 0.5]
    """
    return (1 / np.log2(np.maximum(positions, 2))).astype(np.float32)


def find_people(users: np.ndarray, user_people: np.ndarray | None) -> np.ndarray:
    """Returns the row of each of `users` among the people's profiles, or −1."""
    return users if user_people is None else np.where(users < 0, UNKNOWN_USER_INDEX, user_people[users])


@dataclasses.dataclass(frozen=True, eq=False)
class Histories:
    """The users to rank for, one per row. An unknown user has a history but no index in the training data."""

    _user_indices: np.ndarray  # [n] index in the training data, or UNKNOWN_USER_INDEX
    items: csr_array  # [n, items]
    lists: csr_array  # [n, lists]
    has_trained_embedding: np.ndarray  # [n] whether the history is the one that the model was trained on
    objective_weights: np.ndarray | None = None  # [n, 2] novelty and diversity; NaN selects the model's own
    popularity_weight: float = 1.0  # Scales the contributions named "popularity".
    _item_order: csr_array | None = None  # What is known of the order of `items`; see `apply_order`.
    _list_order: csr_array | None = None
    profiles: Profiles = NO_PROFILES  # Each user's friends and attributes.

    def __len__(self) -> int:
        return len(self._user_indices)

    @property
    def is_known(self) -> np.ndarray:
        """[n] whether each user is in the training data."""
        return self._user_indices != UNKNOWN_USER_INDEX

    @property
    def users(self) -> np.ndarray:
        """[n] each user's index in the training data. Raises `UnsupportedError` if a user is unknown."""
        if not self.is_known.all():
            raise UnsupportedError(
                "the model reads `histories.users`, but a requested user is not in the training data; score "
                "such users from `histories.lists` and `histories.items` (see `histories.is_known`)"
            )
        return self._user_indices

    def get_user_indices(self, *, unknown: int) -> np.ndarray:
        """Returns each user's index in the training data, and `unknown` for a user who has none."""
        return np.where(self.is_known, self._user_indices, unknown)

    def get_sequences(self, max_length: int, kind: HistoryKind = "lists") -> Sequences:
        """Returns the latest `max_length` lists or items of each history, oldest first.

        The order is that of the positions or timestamps, and then that of the ids in the request. Entries
        with neither come first, by index.
        """
        return Sequences.from_ordered(self.get_ordered(kind), max_length)

    def get_ordered(self, kind: HistoryKind) -> csr_array:
        """Returns `lists` or `items` with each row's entries oldest first, and times or NaN as values."""
        if kind not in ("lists", "items"):
            raise ListrecError(f"`kind` must be 'lists' or 'items', got {kind!r}")
        if kind == "items":
            return sequences.apply_order(self.items, self._item_order)
        return sequences.apply_order(self.lists, self._list_order)

    def append_entries(self, kind: HistoryKind, later: csr_array) -> Self:
        """Returns the histories, each continued by its row of `later`, which is as from `get_ordered`."""
        order = sequences.continue_order(self._item_order if kind == "items" else self._list_order, later)
        entries = csr.to_binary(getattr(self, kind) + csr.to_binary(later).sorted_indices())
        if kind == "items":
            return dataclasses.replace(self, items=entries, _item_order=order)
        return dataclasses.replace(self, lists=entries, _list_order=order)

    def restrict_lists(self, list_count: int) -> Self:
        """Returns the histories without the lists from index `list_count` up."""
        return dataclasses.replace(self, lists=self.lists[:, :list_count])

    def take_rows(self, rows: np.ndarray) -> Self:
        """Returns the histories at `rows`."""
        if arrays.selects_all_rows(rows, len(self)):
            return self
        return type(self)(
            self._user_indices[rows],
            csr.take_rows(self.items, rows),
            csr.take_rows(self.lists, rows),
            self.has_trained_embedding[rows],
            None if self.objective_weights is None else self.objective_weights[rows],
            self.popularity_weight,
            sequences.take_order_rows(self._item_order, rows),
            sequences.take_order_rows(self._list_order, rows),
            self.profiles.take_rows(rows),
        )

    @classmethod
    def from_unknown_users(cls, items: csr_array, lists: csr_array) -> Self:
        """Returns histories of users who are not in the training data."""
        user_count = items.shape[0]
        return cls(np.full(user_count, UNKNOWN_USER_INDEX), items, lists, np.zeros(user_count, bool))


@dataclasses.dataclass(frozen=True, eq=False)
class Feedback:
    """The training data of a model, with `user_count` users, `list_count` lists and `item_count` items."""

    item_positions: csr_array  # [lists, items] each item's position in the list, from 1
    consumed: csr_array  # [users, items] ones
    follows: csr_array  # [users, lists] ones, owned lists included
    popularity: np.ndarray  # [lists]
    corpus: Corpus
    follow_times: csr_array | None = None  # [users, lists] seconds
    follow_values: csr_array | None = None  # [users, lists] ratings or positions, if the task has them
    item_order: csr_array | None = None  # [users, items] rows oldest first; None if the data has no order
    list_order: csr_array | None = None  # [users, lists] likewise
    lists_by_id: np.ndarray | None = None  # List indices sorted by id, if added lists changed that order.
    list_texts: pa.Array | None = None  # [lists] title and description
    unedited: "Feedback | None" = None  # The data as trained, if lists have been edited since.
    rewritten_lists: frozenset[int] = frozenset()  # The trained lists whose items an edit has changed.
    follow_context: Attributes | None = None  # A row for each entry of `follow_values`.
    list_attributes: Mapping[str, pa.Array] = dataclasses.field(default_factory=dict)  # [lists] text
    profiles: Profiles = NO_PROFILES  # One for each of the people.
    user_people: np.ndarray | None = None  # [users] the person of each, or −1. None if users are the people.

    @property
    def user_count(self) -> int:
        return self.follows.shape[0]

    @property
    def list_count(self) -> int:
        return self.item_positions.shape[0]

    @property
    def item_count(self) -> int:
        return self.item_positions.shape[1]

    @functools.cached_property
    def list_items(self) -> csr_array:
        """[lists, items] ones."""
        return csr.to_binary(self.item_positions)

    @functools.cached_property
    def item_lists(self) -> csr_array:
        """[items, lists] ones."""
        return self.list_items.T.tocsr()

    @functools.cached_property
    def list_words(self) -> csr_array:
        """[lists, HASHED_WORD_COUNT] ones."""
        if self.list_texts is None:
            return csr.make_empty(self.list_count, HASHED_WORD_COUNT)
        return hash_words(self.list_texts)

    @property
    def trained(self) -> "Feedback":
        """The data without edits. What derives from it does not depend on the order of the edits."""
        return self.unedited or self

    @property
    def added_list_count(self) -> int:
        """The number of lists that were added after training. They are the last ones."""
        return self.list_count - self.trained.list_count

    @property
    def is_added(self) -> np.ndarray:
        """[lists] whether the list was added after training, and so has had no exposure."""
        return np.arange(self.list_count) >= self.list_count - self.added_list_count

    @functools.cached_property
    def has_known_words(self) -> np.ndarray:
        """[lists] whether the list's text has a word that a nonempty list of the training data has."""
        is_known = np.isin(
            self.list_words.indices, self.trained.list_words[self.trained.nonempty_lists].indices
        )
        return csr.count_per_row(csr.filter_entries(self.list_words, is_known)) > 0

    @functools.cached_property
    def item_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """[items] the number of consumers, and the number of lists."""
        return csr.count_per_column(self.consumed), csr.count_per_column(self.item_positions)

    @functools.cached_property
    def list_lengths(self) -> np.ndarray:
        return csr.count_per_row(self.item_positions)

    @functools.cached_property
    def nonempty_lists(self) -> np.ndarray:
        """The indices of the lists that have an item."""
        return np.flatnonzero(self.list_lengths)

    @functools.cached_property
    def tie_break_order(self) -> np.ndarray:
        """All list indices in the order that resolves exact ties: by falling popularity, then by id."""
        by_id = np.arange(self.list_count) if self.lists_by_id is None else self.lists_by_id
        return by_id[np.argsort(-self.popularity[by_id], kind="stable")].astype(np.int32)

    @functools.cached_property
    def ranked_nonempty_lists(self) -> np.ndarray:
        """`nonempty_lists` in `tie_break_order`."""
        return self.tie_break_order.compress(self.list_lengths.take(self.tie_break_order) > 0)

    @functools.cached_property
    def is_popular(self) -> np.ndarray:
        """[lists] whether the list has more followers than the mean nonempty list."""
        return self.popularity > self.popularity.take(self.nonempty_lists).mean()

    @functools.cached_property
    def list_followers(self) -> csr_array:
        """[lists, users] ones, owners included."""
        return self.follows.T.tocsr()

    @functools.cached_property
    def similarity_index(self) -> similarity.SimilarityIndex:
        """Finds similar lists by their items, words and followers."""
        return self._build_similarity_index((self.list_followers, similarity.FOLLOWERS))

    @functools.cached_property
    def content_index(self) -> similarity.SimilarityIndex:
        """Finds similar lists by their items and words."""
        return self._build_similarity_index()

    def _build_similarity_index(
        self, *further_features: tuple[csr_array, similarity.FeatureKind]
    ) -> similarity.SimilarityIndex:
        features = (self.list_items, similarity.ITEMS), (self.list_words, similarity.WORDS), *further_features
        return similarity.SimilarityIndex.from_features(features, self.tie_break_order)

    @functools.cached_property
    def list_signatures(self) -> np.ndarray:
        return duplicates.compute_signatures(self.list_items)

    @functools.cached_property
    def duplicate_index(self) -> duplicates.DuplicateIndex:
        return duplicates.DuplicateIndex.from_signatures(
            self.list_items, self.list_signatures, self.tie_break_order
        )

    @functools.cached_property
    def item_consumers(self) -> csr_array:
        """[items, users] ones."""
        return self.unedited.item_consumers if self.unedited else self.consumed.T.tocsr()

    @functools.cached_property
    def added_list_neighbors(self) -> csr_array:
        """[added lists, trained lists] the result of `find_trained_neighbors`."""
        return self.find_trained_neighbors(np.flatnonzero(self.is_added))

    def find_trained_neighbors(self, lists: np.ndarray) -> csr_array:
        """Returns [len(lists), trained lists]: the highest similarities by items and words."""
        features = self.list_items[lists], self.list_words[lists]
        return self.trained.content_index.find_similar_to_new(
            features, self.trained.list_lengths > 0, NEIGHBOR_COUNT
        )

    @functools.cached_property
    def user_items(self) -> csr_array:
        """[users, items]: those consumed or, in data without that table, those of the followed lists."""
        return self.get_history_items(self.get_histories(np.arange(self.user_count)))

    def get_histories(self, users: np.ndarray) -> Histories:
        """Returns the training histories of the given user indices."""
        return Histories(
            users,
            self.consumed[users],
            self.follows[users],
            np.ones(len(users), bool),
            _item_order=sequences.take_order_rows(self.item_order, users),
            _list_order=sequences.take_order_rows(self.list_order, users),
            profiles=self.get_profiles(users),
        )

    def get_profiles(self, users: np.ndarray) -> Profiles:
        """Returns the profiles of the given user indices."""
        return self.profiles.take_rows(find_people(users, self.user_people))

    @functools.cached_property
    def people_lists(self) -> csr_array:
        """[people, lists] ones: what each person follows, and so adds to the signal of a friend."""
        if self.user_people is None or self.profiles.friends is None:
            return self.follows
        users = np.flatnonzero(self.user_people != UNKNOWN_USER_INDEX)
        membership = csr.from_pairs(
            self.user_people[users], users, (self.profiles.friends.shape[0], self.user_count)
        )
        return csr.to_binary(membership @ self.follows)

    def get_sequences(self, max_length: int, kind: HistoryKind = "lists") -> Sequences:
        """Returns `Histories.get_sequences` of every user."""
        return self.get_histories(np.arange(self.user_count)).get_sequences(max_length, kind)

    def get_list_sequences(self, max_length: int) -> Sequences:
        """Returns the first `max_length` items of every list, in order."""
        first_items = csr.filter_entries(self.item_positions, self.item_positions.data <= max_length)
        return Sequences.from_ordered(sequences.order_entries(first_items, first_items.data), max_length)

    def uses_derived_items(self, histories: Histories) -> np.ndarray:
        """Returns, for each history, whether the items of its lists count as its items.

        They do in data without user_items, and for a user who brings lists alone.
        """
        brings_no_items = ~histories.has_trained_embedding & (csr.count_per_row(histories.items) == 0)
        return brings_no_items | (not self.consumed.nnz)

    def get_history_items(self, histories: Histories) -> csr_array:
        """Returns the items of each history, derived ones included, as [n, items] ones."""
        source_lists = self._get_source_lists(histories)
        if source_lists is None:
            return histories.items
        return csr.to_binary((histories.items + source_lists @ self.list_items).sorted_indices())

    def multiply_history_items[Matrix: (np.ndarray, csr_array)](
        self, histories: Histories, matrix: Matrix
    ) -> Matrix:
        """Returns `get_history_items(histories) @ matrix`, and expands a long list only once."""
        source_lists = self._get_source_lists(histories)
        if source_lists is None:
            return histories.items @ matrix
        return multiply_item_unions(histories.items, source_lists, self.list_items, matrix)

    def _get_source_lists(self, histories: Histories) -> csr_array | None:
        """Returns the [n, lists] lists from which items are derived, or None if no history has any."""
        is_derived = self.uses_derived_items(histories)
        if not is_derived.any():
            return None
        return csr.filter_entries(histories.lists, csr.repeat_per_entry(histories.lists, is_derived))

    def with_list_items(
        self, items_by_list: dict[int, list[int]], lists_by_id: np.ndarray, list_texts: pa.Array
    ) -> Self:
        """Returns the data with the given lists holding the given items, in order.

        `lists_by_id` has every list index, those of added lists included, sorted by id.
        """
        list_count = len(lists_by_id)
        lists, rows = np.array(list(items_by_list)), [dict.fromkeys(row) for row in items_by_list.values()]
        edits = csr.build_csr(
            [len(row) for row in rows], [item for row in rows for item in row], self.item_count
        )
        edits = csr.with_values(edits, csr.get_entry_offsets(edits) + 1).sorted_indices()
        is_trained = lists < self.trained.list_count
        trained_lists = lists[is_trained]
        is_rewritten = csr.count_per_row(edits[is_trained] != self.trained.item_positions[trained_lists]) > 0
        rewritten_lists = self.rewritten_lists.difference(items_by_list).union(
            trained_lists[is_rewritten].tolist()
        )
        edited = dataclasses.replace(
            self,
            item_positions=csr.replace_rows(self.item_positions, lists, edits),
            follows=csr.resize_csr(self.follows, self.user_count, list_count),
            popularity=np.pad(self.popularity, (0, list_count - self.list_count)),
            lists_by_id=lists_by_id,
            list_texts=list_texts,
            unedited=self.trained,
            rewritten_lists=rewritten_lists,
        )
        # The rows of the other lists are taken over, so that an edit costs no more for earlier ones.
        if "list_words" in vars(self):
            vars(edited)["list_words"] = csr.replace_rows(
                self.list_words, lists, hash_words(list_texts.take(lists))
            )
        if "list_signatures" in vars(self):
            signatures = arrays.replace_rows(
                self.list_signatures.T, lists, duplicates.compute_signatures(edits).T
            )
            vars(edited)["list_signatures"] = signatures.T
        if "added_list_neighbors" in vars(self):
            added = lists[lists >= self.trained.list_count]
            neighbors = edited.find_trained_neighbors(added)
            added_rows = added - self.trained.list_count
            vars(edited)["added_list_neighbors"] = csr.replace_rows(
                self.added_list_neighbors, added_rows, neighbors
            )
        return edited
