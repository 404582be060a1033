"""Computes the declared signals on the host, for any history."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array, vstack

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Feedback, Histories
from listrec_jax.models.explanations import FRIENDS_TERM
from listrec_jax.models.lire_plus.state import LirePlusFeatures
from listrec_jax.nn import FriendSignal, ItemSignal, ListSignal


class SignalFactors(NamedTuple):
    """A signal as φ = ln(1 + weights @ neighbors)."""

    kind: str  # Of its sources: "item", "list" or FRIENDS_TERM.
    label: str  # Of its term on the list side. The terms of an item signal belong to the items.
    weights: csr_array  # [users, sources], with one entry for each item, list or friend of a history
    neighbors: csr_array  # [sources, lists]


def find_covered_entries(
    items: csr_array, lists: csr_array, list_items: csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Returns pairs of an entry of the sorted `items` and one of that user's `lists` that has the item."""
    if not (items.nnz and lists.nnz):
        return np.zeros(0, int), np.zeros(0, np.int32)
    contents = list_items[lists.indices]
    item_cells = csr.get_entry_rows(items).astype(np.int64) << 32 | items.indices
    cells = (
        csr.repeat_per_entry(contents, csr.get_entry_rows(lists).astype(np.int64) << 32) | contents.indices
    )
    entries = item_cells.searchsorted(cells)
    matches = np.flatnonzero(item_cells.take(entries, mode="clip") == cells)
    return entries[matches], lists.indices[contents.indptr.searchsorted(matches, "right") - 1]


@dataclasses.dataclass(frozen=True, eq=False)
class NeighborIndex:
    """A `ListSignal` with its stored neighbors."""

    data: Feedback
    signal: ListSignal
    neighbors: csr_array

    @functools.cached_property
    def follower_scale(self) -> np.ndarray | None:
        compute_scale = self.signal.compute_follower_scale
        return None if compute_scale is None else compute_scale(self.data)

    @functools.cached_property
    def cutoffs(self) -> np.ndarray:
        """[lists] just above the lowest stored similarity of a truncated row, or just above 0."""
        counts = csr.count_per_row(self.neighbors)
        rows, lowest = np.flatnonzero(counts), np.zeros(len(counts), np.float32)
        lowest[rows] = np.minimum.reduceat(self.neighbors.data, self.neighbors.indptr[rows])
        return np.where(counts >= self.signal.neighbor_count, lowest, 0) + np.float32(1e-6)

    def subtract_own_follows(self, rows: csr_array, lists: np.ndarray, own_entries: np.ndarray) -> np.ndarray:
        """Returns the values of `rows`, the neighbors of `lists`, for a user who follows `own_entries`."""
        scale = self.follower_scale
        assert scale is not None
        entry_lists = lists[np.searchsorted(rows.indptr, own_entries, "right") - 1]
        similarities = rows.data.copy()
        similarities[own_entries] -= scale[entry_lists] * scale[rows.indices[own_entries]]
        # A similarity that falls below the cutoff was stored only because of this user.
        similarities *= similarities > csr.repeat_per_entry(rows, self.cutoffs[lists])
        return similarities

    def select_neighbors(self, histories: Histories) -> csr_array:
        """Returns a row of similarities for each list of each history, without that user's own follows."""
        lists, users = histories.lists.indices, csr.get_entry_rows(histories.lists)
        rows = self.neighbors[lists]
        if self.follower_scale is None:
            return rows
        follows = csr.take_rows(self.data.follows, histories.get_user_indices(unknown=-1))
        is_followed = np.zeros((len(histories) + 1, self.data.list_count), bool)
        is_followed[csr.get_entry_rows(follows), follows.indices] = True
        # A list that the user did not follow in the training data looks up the last row, which is empty.
        users = np.where(is_followed[users, lists], users, len(histories))
        cells = csr.repeat_per_entry(rows, users * np.int64(self.data.list_count)) + rows.indices
        own_entries = np.flatnonzero(is_followed.ravel()[cells])
        return csr.with_values(rows, self.subtract_own_follows(rows, lists, own_entries))


@dataclasses.dataclass(frozen=True, eq=False)
class SignalIndex:
    """All signals of a model. The rows of the gate weights are in the order of the fields."""

    data: Feedback
    item_signals: Sequence[ItemSignal]
    neighbor_indexes: Sequence[NeighborIndex]
    friend_signals: Sequence[FriendSignal]

    @classmethod
    def from_signals(
        cls,
        data: Feedback,
        signals: Sequence[ItemSignal | ListSignal | FriendSignal],
        features: LirePlusFeatures,
    ) -> Self:
        list_signals = [signal for signal in signals if isinstance(signal, ListSignal)]
        item_signals = [signal for signal in signals if isinstance(signal, ItemSignal)]
        return cls(
            data,
            [
                signal
                for signal in item_signals
                if features.has_uncovered_signals or not signal.is_uncovered_only
            ],
            [NeighborIndex(data, signal, features.neighbors[signal.name]) for signal in list_signals],
            [signal for signal in signals if isinstance(signal, FriendSignal) and features.has_friends],
        )

    def __len__(self) -> int:
        list_signal_count = sum(len(index.signal.transforms) for index in self.neighbor_indexes)
        return len(self.item_signals) + list_signal_count + len(self.friend_signals)

    @functools.cached_property
    def item_weights(self) -> np.ndarray:
        """[item signals, items] the term that each item adds to the lists that contain it."""
        weights = [signal.compute_weights(self.data) for signal in self.item_signals]
        return np.array(weights, np.float32).reshape(len(weights), self.data.item_count)

    def generate_factors(self, histories: Histories) -> Iterator[SignalFactors]:
        """Yields the factors of each signal."""
        items, lists = histories.items, histories.lists
        for signal, weights in zip(self.item_signals, self.item_weights, strict=True):
            values = weights[items.indices]
            if signal.is_uncovered_only:
                values[find_covered_entries(items, lists, self.data.list_items)[0]] = 0
            yield SignalFactors("item", "", csr.with_values(items, values), self.data.item_lists)
        summation = csr.build_csr(csr.count_per_row(lists), np.arange(lists.nnz), lists.nnz)
        for index in self.neighbor_indexes:
            rows, label = index.select_neighbors(histories), index.signal.label or index.signal.name
            for transform in index.signal.transforms:
                yield SignalFactors(
                    "list", label, summation, csr.with_values(rows, np.asarray(transform(rows.data)))
                )
        for friend_signal in self.friend_signals:
            friends, people_lists = histories.profiles.friends, self.data.people_lists
            if friends is None:
                friends = csr.make_empty(len(histories), people_lists.shape[0])
            terms = np.asarray(friend_signal.compute_terms(csr.count_per_row(friends).astype(np.float32)))
            yield SignalFactors(
                FRIENDS_TERM, FRIENDS_TERM, csr.scale_entries(friends, rows=terms), people_lists
            )

    def compute_signals(self, histories: Histories) -> csr_array:
        """Returns φ as [users · signals, lists], where the rows of one user are consecutive."""
        sums = vstack(
            [factors.weights @ factors.neighbors for factors in self.generate_factors(histories)],
            format="csr",
        )
        sums = sums[np.arange(sums.shape[0]).reshape(len(self), -1).T.ravel()]
        return csr.with_values(sums, np.log1p(sums.data))
