"""Removes from every table what happened after the time at which the held-out pairs begin."""

import dataclasses

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import NO_OWNER, Dataset, Pairs
from listrec_jax.data.timestamps import MIN_EPOCH_SECONDS


def cut_tables(dataset: Dataset, is_held_out: np.ndarray, is_candidate: np.ndarray) -> tuple[Dataset, str]:
    """Returns the data to train on, and a clause that describes the cut.

    If the held-out follows come after all other candidates, one cutoff applies to every table. Otherwise
    each user's rows, and each list's items, end before the first held-out follow of that user or list.

    Args:
        dataset: Its follows have times.
        is_held_out: [follows]
        is_candidate: [follows] whether the follow could have been held out.
    """
    follows, catalog = dataset.follows, dataset.catalog
    assert follows.times is not None
    held_out = follows.select_rows(is_held_out)
    train_times = follows.times[is_candidate & ~is_held_out]
    last_times = np.nextafter(follows.times[is_held_out], -np.inf)
    is_global = not len(train_times) or train_times.max() <= follows.times[is_held_out].min()
    if is_global:
        cutoff = min(last_times.min(), train_times.max() if len(train_times) else np.inf)
        user_cutoffs, list_cutoffs = np.full(len(catalog.users), cutoff), np.full(len(catalog.lists), cutoff)
    else:
        user_cutoffs = find_earliest(held_out.users, last_times, len(catalog.users))
        list_cutoffs = find_earliest(held_out.targets, last_times, len(catalog.lists))

    consumed, positions, cut_names = dataset.consumed, dataset.item_positions, []
    if consumed.times is not None:
        consumed = consumed.select_rows(consumed.times <= user_cutoffs[consumed.users])
        cut_names.append(catalog.task.feature_table)
    if dataset.item_times is not None:
        positions = cut_list_items(dataset, list_cutoffs)
        cut_names.append("list_items")
    if dataset.friends.times is not None:
        dataset = dataset.with_friends(_cut_friends(dataset, user_cutoffs))
        cut_names.append("friends")
    is_trained = ~is_held_out & (is_candidate | (follows.times <= user_cutoffs[follows.users]))
    is_trained &= csr.count_per_row(positions)[follows.targets] > 0

    time = "the same time" if is_global else "the first held-out pair of each"
    clause = f", with {' and '.join(cut_names)} cut at {time}" if cut_names else ""
    for table, pairs in ((catalog.task.feature_table, consumed), ("friends", dataset.friends)):
        if pairs.times is None and len(pairs.users):
            clause += f"; {table} has no timestamps, so it could not be cut and may inflate the metrics"
    train = dataclasses.replace(
        dataset, follows=follows.select_rows(is_trained), consumed=consumed, item_positions=positions
    )
    return train, clause


def _cut_friends(dataset: Dataset, user_cutoffs: np.ndarray) -> Pairs:
    """A person who owns several queries has the earliest of their cutoffs."""
    friends, owners = dataset.friends, dataset.catalog.query_owners
    if owners is not None:
        is_owned = owners != NO_OWNER
        user_cutoffs = find_earliest(
            owners[is_owned], user_cutoffs[is_owned], len(dataset.catalog.people or ())
        )
    return friends.select_rows(friends.times <= user_cutoffs[friends.users])


def cut_list_items(dataset: Dataset, cutoffs: np.ndarray) -> csr_array:
    """Returns `item_positions` without the items that were added after their list's time in `cutoffs`."""
    positions = dataset.item_positions
    positions = csr.filter_entries(positions, dataset.item_times <= csr.repeat_per_entry(positions, cutoffs))
    return csr.with_values(positions, _renumber_positions(csr.get_entry_rows(positions), positions.data))


def has_time_order(pairs: Pairs) -> bool:
    """Returns False without timestamps, or with one value for all rows, such as the date of an import."""
    return pairs.times is not None and len(pairs.times) > 0 and np.ptp(pairs.times) > 0


def format_time(seconds: float) -> str:
    """Returns a time in UTC, or the value of a counter."""
    return f"{seconds:.15g}" if seconds < MIN_EPOCH_SECONDS else str(np.datetime64(int(seconds), "s"))


def find_earliest(indices: np.ndarray, times: np.ndarray, count: int) -> np.ndarray:
    earliest = np.full(count, np.inf)
    np.minimum.at(earliest, indices, times)
    return earliest


def _renumber_positions(lists: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns positions from 1 without gaps, in the same order. `lists` is sorted."""
    renumbered = np.empty_like(positions)
    renumbered[np.lexsort((positions, lists))] = np.arange(len(lists)) - np.searchsorted(lists, lists) + 1
    return renumbered
