"""Checks in the data that two things which a reason connects have something in common."""

import math

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.interactions import UNKNOWN_USER_INDEX, Histories
from listrec_jax.data.word_index import split_words
from listrec_jax.serving.snapshot import Snapshot

MIN_SHARED_COUNT = 2  # Of users other than the one who asks, or of lists. Fewer would describe one person.
MIN_RELATED_RATIO = 2  # "Related to" needs this many times the users or items that chance would give.
MIN_WORD_FRACTION = 0.5  # Of the words of the longer title, which two related titles share.
MAX_SAMPLE_SIZE = 32  # Of an item's lists, and of a list's items.


class Evidence:
    """It does not count the user's own rows, or private lists."""

    def __init__(self, snapshot: Snapshot, history: Histories) -> None:
        self._data, self._catalog = snapshot.model.data, snapshot.catalog
        self._is_private_item = snapshot.context.is_private_item
        (self._user,) = history.get_user_indices(unknown=UNKNOWN_USER_INDEX)

    def _exceeds_chance(self, first: np.ndarray, second: np.ndarray, ratio: float, lists: list[int]) -> float:
        """Returns the cosine of two sets of users, or 0 unless they share `ratio` times what chance gives."""
        shared = intersect_sorted(first, second)
        for user in (self._user, *self._catalog.owners[lists]):  # An owner is among a list's followers.
            shared = shared[shared != user]
        expected_count = len(first) * len(second) / self._data.user_count
        if len(shared) < max(MIN_SHARED_COUNT, ratio * expected_count):
            return 0.0
        return len(shared) / math.sqrt(len(first) * len(second))

    def compare_followers(self, first_list: int, second_list: int) -> float:
        """Returns the cosine of two lists' followers, or 0 if too few other users follow both."""
        followers = self._data.list_followers
        return self._exceeds_chance(
            csr.get_row(followers, first_list)[0],
            csr.get_row(followers, second_list)[0],
            1,
            [first_list, second_list],
        )

    def shares_users(self, item: int, list_index: int) -> bool:
        """Returns whether the item's consumers follow the list much more often than others do."""
        consumers, followers = (
            csr.get_row(self._data.item_consumers, item)[0],
            csr.get_row(self._data.list_followers, list_index)[0],
        )
        return self._exceeds_chance(consumers, followers, MIN_RELATED_RATIO, [list_index]) > 0

    def relates_item_to_list(self, item: int, list_index: int) -> bool:
        return (
            self.shares_users(item, list_index)
            or self._resembles_list(item, list_index)
            or self._occurs_with_list(item, list_index)
        )

    def _resembles_list(self, item: int, list_index: int) -> bool:
        """Returns whether the item's title has the list's title, or resembles that of one of its items."""
        item_titles = self._catalog.items.short_titles
        if not (words := set(split_words(item_titles[item].as_py()))):
            return False
        list_words = set(split_words(self._catalog.lists.short_titles[list_index].as_py()))
        items = csr.get_row(self._data.list_items, list_index)[0]
        is_private = self._is_private_item.take(items)
        public_items = items[~is_private]
        titles = item_titles.take(public_items[:MAX_SAMPLE_SIZE]).to_pylist()
        return (bool(list_words) and list_words <= words) or any(
            _share_most_words(words, title) for title in titles
        )

    def _occurs_with_list(self, item: int, list_index: int) -> bool:
        """Returns whether several public lists have both the item and a good part of the list."""
        lists = csr.get_row(self._data.item_lists, item)[0]
        lists = lists.compress(self._catalog.recommendable.take(lists))[:MAX_SAMPLE_SIZE]
        if len(lists) < MIN_SHARED_COUNT:
            return False
        contents, items = self._data.list_items[lists], csr.get_row(self._data.list_items, list_index)[0]
        shared_counts = csr.count_per_row(csr.filter_entries(contents, find_members(contents.indices, items)))
        min_counts = np.maximum(np.sqrt(csr.count_per_row(contents) * len(items)) / 10, MIN_SHARED_COUNT)
        return int(np.count_nonzero(shared_counts >= min_counts)) >= MIN_SHARED_COUNT

    def share_words(self, first_list: int, second_list: int) -> bool:
        titles = self._catalog.lists.short_titles
        return _share_most_words(set(split_words(titles[first_list].as_py())), titles[second_list].as_py())

    def relates_targets(self, first: int, second: int) -> bool:
        """In the tasks on items: whether two items share a public list, or most of their titles."""
        features, _ = compare_rows(self._data.item_positions, first, second)
        return not self._is_private_item[features].all() or self.share_words(first, second)


def collect_friend_lists(snapshot: Snapshot, history: Histories) -> np.ndarray:
    """Returns each list once for each friend who follows it now. Owners and private lists do not count."""
    catalog, user_lists = snapshot.catalog, snapshot.context.user_lists
    if history.profiles.friends is None:
        return np.zeros(0, int)
    friends = history.profiles.friends.indices
    if (owners := catalog.query_owners) is not None:
        queries = np.flatnonzero(np.isin(owners, friends) & ~catalog.get_restrictions("list")[1])
        items = user_lists[queries]
        return csr.from_pairs(
            csr.repeat_per_entry(items, owners[queries]), items.indices, (owners.max() + 2, items.shape[1])
        ).indices
    followed = user_lists[friends]
    if changes := snapshot.user_events.encode_events(
        catalog, catalog.users.ids.take(friends).to_pylist()
    ).lists:
        followed = changes.apply_changes(followed)
    return followed.indices[catalog.owners[followed.indices] != csr.repeat_per_entry(followed, friends)]


def _share_most_words(words: set[str], title: str) -> bool:
    other_words = split_words(title)
    return len(words.intersection(other_words)) > MIN_WORD_FRACTION * max(len(words), len(other_words))


def find_members(values: np.ndarray, sorted_set: np.ndarray) -> np.ndarray:
    """Returns `np.isin(values, sorted_set)`, in a fraction of its time for short arrays."""
    if not len(sorted_set):
        return np.zeros(len(values), bool)
    return sorted_set.take(sorted_set.searchsorted(values), mode="clip") == values


def intersect_sorted(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shorter, longer = sorted((first, second), key=len)
    return shorter[find_members(shorter, longer)]


def compare_rows(matrix: csr_array, first_row: int, second_row: int) -> tuple[np.ndarray, float]:
    """Returns the columns that two rows share, and the cosine of the rows taken as ones."""
    first, second = csr.get_row(matrix, first_row)[0], csr.get_row(matrix, second_row)[0]
    shared = intersect_sorted(first, second)
    return shared, len(shared) / math.sqrt(max(len(first) * len(second), 1))
