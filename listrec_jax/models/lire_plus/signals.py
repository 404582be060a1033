"""The sparse signals φ of Lire+, and their computation on the host for any history.

A signal is φ(u, l) = ln(1 + Σ_m scale · similarity(m, l)^power), where m runs over the items or the followed
lists of u. The similarity of an item to a list that contains it is 1 / (lists that contain it).
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Feedback, Histories
from listrec_jax.models.lire_plus.config import LirePlusConfig
from listrec_jax.models.lire_plus.features import compute_follower_scale
from listrec_jax.models.lire_plus.state import LirePlusFeatures
from listrec_jax.types import Array

type Source = Literal["items", "overlap", "cofollows"]


class Signal(NamedTuple):
    source: Source
    power: float  # A high power emphasizes the largest similarities.
    scale: float

    def transform_similarities(self, similarities: Array) -> Array:
        """Returns `scale · similarities^power`."""
        if self.power == 4:  # NumPy's general power is many times slower than two squares.
            return self.scale * (similarities**2) ** 2
        return self.scale * similarities**self.power


ITEM_SIGNAL = Signal("items", 0.5, 4)
SIGNALS = (
    ITEM_SIGNAL,
    Signal("overlap", 1, 5),
    Signal("overlap", 4, 30),
    Signal("cofollows", 1, 5),
    Signal("cofollows", 2, 25),
)


def select_signals(config: LirePlusConfig) -> tuple[Signal, ...]:
    """Returns the signals that `config` enables. Signal f uses row f of the gate weights."""
    is_enabled = {"items": config.item_signal, "overlap": config.overlaps, "cofollows": config.cofollows}
    return tuple(signal for signal in SIGNALS if is_enabled[signal.source])


class SignalFactors(NamedTuple):
    """A signal as φ = ln(1 + weights @ neighbors)."""

    weights: csr_array  # [users, sources], with one entry for each item or each list of a history
    neighbors: csr_array  # [sources, lists]


@dataclasses.dataclass(frozen=True, eq=False)
class SignalIndex:
    """Computes the signals of histories against every list."""

    data: Feedback
    features: LirePlusFeatures
    config: LirePlusConfig

    @functools.cached_property
    def signals(self) -> tuple[Signal, ...]:
        return select_signals(self.config)

    @functools.cached_property
    def item_weights(self) -> np.ndarray:
        """[items] the term that each item adds to the item signal of the lists that contain it."""
        similarities = csr.compute_inverse_power(csr.count_per_row(self.data.item_lists))
        return np.asarray(ITEM_SIGNAL.transform_similarities(similarities))

    @functools.cached_property
    def follower_scale(self) -> np.ndarray:
        return compute_follower_scale(self.data)

    @functools.cached_property
    def cofollow_cutoffs(self) -> np.ndarray:
        """[lists] just above the lowest stored co-follow similarity of a truncated row, or just above 0."""
        neighbors = self.features.cofollow_neighbors
        is_truncated = csr.count_per_row(neighbors) >= self.config.cofollows
        lowest = neighbors.copy().min(axis=1, explicit=True).toarray()  # `min` sorts the entries in place.
        return np.where(is_truncated, lowest, 0) + np.float32(1e-6)

    def subtract_own_follows(
        self, neighbors: csr_array, lists: np.ndarray, own_entries: np.ndarray
    ) -> np.ndarray:
        """Returns the values of `neighbors`, the co-follow rows of `lists`, as one user's signal uses them.

        The user follows both lists of each of `own_entries`. That follow is subtracted: it may be a target of
        training, and would leak it.
        """
        entry_lists = lists[np.searchsorted(neighbors.indptr, own_entries, "right") - 1]
        scale = self.follower_scale
        similarities = neighbors.data.copy()
        similarities[own_entries] -= scale[entry_lists] * scale[neighbors.indices[own_entries]]
        # A similarity that falls below the cutoff was stored only because of this user.
        similarities *= similarities > csr.repeat_per_entry(neighbors, self.cofollow_cutoffs[lists])
        return similarities

    def get_cofollow_neighbors(self, histories: Histories) -> csr_array:
        """Returns a row of similarities for each list of each history, without that user's own follows."""
        lists, rows = histories.lists.indices, csr.get_entry_rows(histories.lists)
        neighbors = self.features.cofollow_neighbors[lists]
        follows = csr.take_rows(self.data.follows, histories.get_user_indices(unknown=-1))
        is_followed = np.zeros((len(histories) + 1, self.data.list_count), bool)
        is_followed[csr.get_entry_rows(follows), follows.indices] = True
        # A list that the user did not follow in the training data looks up the last row, which is empty.
        rows = np.where(is_followed[rows, lists], rows, len(histories))
        cells = csr.repeat_per_entry(neighbors, rows * np.int64(self.data.list_count)) + neighbors.indices
        own_entries = np.flatnonzero(is_followed.ravel()[cells])
        return csr.with_values(neighbors, self.subtract_own_follows(neighbors, lists, own_entries))

    def generate_factors(self, histories: Histories) -> Iterator[SignalFactors]:
        """Yields the factors of each signal."""
        items, lists = histories.items, histories.lists
        if self.config.item_signal:
            yield SignalFactors(
                csr.with_values(items, self.item_weights[items.indices]), self.data.item_lists
            )
        neighbors_by_source = {}
        if self.config.overlaps:
            neighbors_by_source["overlap"] = self.features.overlap_neighbors[lists.indices]
        if self.config.cofollows:
            neighbors_by_source["cofollows"] = self.get_cofollow_neighbors(histories)
        summation = csr.build_csr(csr.count_per_row(lists), np.arange(lists.nnz), lists.nnz)
        for signal in self.signals:
            if (neighbors := neighbors_by_source.get(signal.source)) is not None:
                terms = np.asarray(signal.transform_similarities(neighbors.data))
                yield SignalFactors(summation, csr.with_values(neighbors, terms))

    def compute_signals(self, histories: Histories) -> list[csr_array]:
        """Returns φ of each signal, as [users, lists]."""
        sums = (weights @ neighbors for weights, neighbors in self.generate_factors(histories))
        return [csr.with_values(total, np.log1p(total.data)) for total in sums]

    def compute_source_fractions(self, history: Histories, lists: np.ndarray) -> list[np.ndarray]:
        """Returns each signal's fractions by the items or lists of one user, as [sources, len(lists)]."""
        fractions = []
        for weights, neighbors in self.generate_factors(history):
            terms = weights.data[:, None] * neighbors[weights.indices][:, lists].toarray()
            fractions.append(terms / np.maximum(terms.sum(axis=0), 1e-30))
        return fractions
