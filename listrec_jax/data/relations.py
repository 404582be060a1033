"""Builds the three relations from indexed rows: the items of each list, and the pairs of each user table.

Each function counts the rows that it merges or drops in `notes`, whose keys appear in `metrics.json`.
"""

from collections import Counter

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import NO_PAIRS, TEST, TRAIN, VALIDATION, Pairs
from listrec_jax.data.table import Table
from listrec_jax.data.timestamps import parse_timestamps

_DISLIKES_NOTE = "disliked pairs in {}, not used as positives"
DISLIKED_ITEMS_NOTE = _DISLIKES_NOTE.format("user_items")
_SPLIT_INDICES = {"train": TRAIN, **dict.fromkeys(("validation", "valid", "val"), VALIDATION), "test": TEST}


class _PairGroups:
    """Groups the rows that have the same (source, target) pair. The groups are in sorted order."""

    def __init__(self, sources: np.ndarray, targets: np.ndarray) -> None:
        keys = sources.astype(np.int64) << 32 | targets
        self._order = np.argsort(keys)
        self._starts = np.flatnonzero(np.diff(keys[self._order], prepend=-1))

    def __len__(self) -> int:
        return len(self._starts)

    def get_representative_rows(self) -> np.ndarray:
        return self._order[self._starts]

    def find_first_rows(self) -> np.ndarray:
        return np.minimum.reduceat(self._order, self._starts)

    def reduce_values(self, reduction: np.ufunc, values: np.ndarray) -> np.ndarray:
        return reduction.reduceat(values[self._order], self._starts)

    def broadcast_values(self, group_values: np.ndarray) -> np.ndarray:
        """Returns each row's element of `group_values`."""
        row_values = np.empty(len(self._order), group_values.dtype)
        row_values[self._order] = np.repeat(group_values, np.diff(self._starts, append=len(self._order)))
        return row_values


def build_item_positions(table: Table, rows: Pairs, shape: tuple[int, int], notes: Counter[str]) -> csr_array:
    """Returns [lists, items] positions from 1. Equal positions are ordered by item, not by row."""
    lists, items = rows.users, rows.targets
    sort_keys = (items, table.get_numbers("position"), lists) if table.has_column("position") else (lists,)
    order = np.lexsort(sort_keys)
    lists, items = lists[order], items[order]
    first_rows = np.sort(_PairGroups(lists, items).find_first_rows())
    notes["items repeated within a list, kept at their first place"] = len(items) - len(first_rows)
    list_lengths = np.bincount(lists[first_rows], minlength=shape[0])
    ordered_items = csr.build_csr(list_lengths, items[first_rows], shape[1])
    return csr.with_values(ordered_items, csr.get_entry_offsets(ordered_items) + 1).sorted_indices()


def parse_item_times(table: Table, rows: Pairs) -> np.ndarray | None:
    """Returns when each distinct (list, item) pair was first added, in sorted order, or −∞ if unknown."""
    if not table.has_column("timestamp"):
        return None
    timed_rows = np.flatnonzero(table.find_values("timestamp"))
    times = np.full(len(table), -np.inf)
    times[timed_rows] = parse_timestamps(table.take_rows(timed_rows), "timestamp")
    return deduplicate_pairs(rows._replace(times=times)).times


def parse_rows(table: Table, users: np.ndarray, targets: np.ndarray) -> Pairs:
    """Returns the rows of a user table. Their values are the ratings, and NaN where one is missing."""
    return Pairs(
        users,
        targets,
        times=parse_timestamps(table, "timestamp") if table.has_column("timestamp") else None,
        values=table.get_numbers("rating", optional=True) if table.has_column("rating") else None,
    )


def parse_splits(table: Table) -> np.ndarray | None:
    return table.get_codes("split", _SPLIT_INDICES) if table.has_column("split") else None


def build_pairs(
    table_name: str,
    rows: Pairs,
    *,
    min_rating: float | None,
    notes: Counter[str],
) -> tuple[Pairs, Pairs]:
    """Returns the positive pairs and the disliked pairs of `rows`, whose values are ratings."""
    pairs, is_dislike = rows._replace(values=None), _find_dislikes(rows, min_rating)
    disliked_pairs = NO_PAIRS
    if is_dislike.any():
        pairs, disliked_pairs = _partition_dislikes(pairs, is_dislike)
        notes[_DISLIKES_NOTE.format(table_name)] = len(disliked_pairs.users)
    return _deduplicate_pairs(pairs, table_name, notes), disliked_pairs


def _find_dislikes(rows: Pairs, min_rating: float | None) -> np.ndarray:
    """Returns [rows] bool. A row without a rating is positive."""
    if (ratings := rows.values) is None:
        return np.zeros(len(rows.users), bool)
    # In single precision, a stored 3.1 equals a threshold of 3.1 whatever the column's type.
    return ratings <= 0 if min_rating is None else ratings.astype(np.float32) < np.float32(min_rating)


def _partition_dislikes(pairs: Pairs, is_dislike: np.ndarray) -> tuple[Pairs, Pairs]:
    """Returns the positive rows and the disliked pairs. A pair's latest row decides; a dislike wins ties."""
    groups = _PairGroups(pairs.users, pairs.targets)
    times = np.zeros(len(pairs.users)) if pairs.times is None else pairs.times
    last_dislike_times = groups.reduce_values(np.maximum, np.where(is_dislike, times, -np.inf))
    is_disliked = last_dislike_times == groups.reduce_values(np.maximum, times)
    disliked_rows = groups.get_representative_rows()[is_disliked]
    positives = pairs.select_rows(~is_dislike & ~groups.broadcast_values(is_disliked))
    return positives, Pairs(pairs.users[disliked_rows], pairs.targets[disliked_rows])


def mask_low_ratings(rows: Pairs, min_rating: float | None) -> Pairs:
    """Returns `Dataset.rating_rows`, in which a rating below `min_rating` counts as missing."""
    if rows.values is None:
        return NO_PAIRS
    if min_rating is None:
        return rows
    return rows._replace(values=np.where(_find_dislikes(rows, min_rating), np.nan, rows.values))


def deduplicate_pairs(pairs: Pairs) -> Pairs:
    """Returns the distinct pairs, sorted, each with its earliest time and its earliest split."""
    return _deduplicate_pairs(pairs, "", Counter())


def deduplicate_ratings(rows: Pairs) -> Pairs:
    """Keeps each pair once, with the mean of its latest ratings, their time, and its earliest split."""
    assert rows.values is not None
    groups = _PairGroups(rows.users, rows.targets)
    times = np.zeros(len(rows.users)) if rows.times is None else rows.times
    latest_times = groups.reduce_values(np.maximum, times)
    weights = (times == groups.broadcast_values(latest_times)).astype(float)
    ratings = groups.reduce_values(np.add, weights * rows.values) / groups.reduce_values(np.add, weights)
    pairs = deduplicate_pairs(rows)
    return pairs._replace(times=None if rows.times is None else latest_times, values=ratings)


def _deduplicate_pairs(pairs: Pairs, table_name: str, notes: Counter[str]) -> Pairs:
    """Keeps each pair once, with its earliest time and its earliest split."""
    groups = _PairGroups(pairs.users, pairs.targets)
    notes[f"repeated pairs in {table_name}, counted once"] = len(pairs.users) - len(groups)
    times = None if pairs.times is None else groups.reduce_values(np.minimum, pairs.times)
    split_indices = None
    if pairs.split_indices is not None:
        split_indices = groups.reduce_values(np.minimum, pairs.split_indices)
        is_in_two_splits = groups.reduce_values(np.maximum, pairs.split_indices) != split_indices
        notes["pairs in two parts of the split, dropped from the later one"] += int(is_in_two_splits.sum())
    rows = groups.get_representative_rows()
    return Pairs(pairs.users[rows], pairs.targets[rows], times, split_indices)
