"""Declares sparse signals: φ(u, l) = ln(1 + Σ_m term(m, l)), where m runs over the history of u."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Feedback
from listrec_jax.types import Array


class Transform(NamedTuple):
    """The term scale · similarityᵖᵒʷᵉʳ. A high power emphasizes the largest similarities."""

    scale: float
    power: float

    def __call__(self, similarities: Array) -> Array:
        if self.power == 4:  # NumPy's general power is many times slower than two squares.
            return self.scale * (similarities**2) ** 2
        return self.scale * similarities**self.power


@dataclasses.dataclass(frozen=True)
class ItemSignal:
    """A signal of the user's items that a list contains.

    Attributes:
        compute_weights: returns [items] the term of each, at least 0. It is called again after an edit.
        is_uncovered_only: whether it leaves out the items that one of the user's lists has. On data without
            user_items, such a signal is not used.
    """

    compute_weights: Callable[[Feedback], np.ndarray]
    is_uncovered_only: bool = False


@dataclasses.dataclass(frozen=True)
class ListSignal:
    """Signals of the similarities between the user's lists and a list: one for each of `transforms`.

    Attributes:
        name: the key under which a run stores the neighbors.
        find_neighbors: `(data, neighbor_count) -> [lists, lists]`, about that many positive similarities in
            each row. It is called once, before training.
        label: what `explain` calls the term. The default is `name`.
        update_neighbors: `(data, neighbors, edited lists, neighbor_count) -> neighbors`. Without it, an
            edited list keeps its neighbors, and an added one has none.
        compute_follower_scale: for a similarity made of follows, returns [lists] factors f, such that each
            common follower adds f_m · f_l. A user's own term is then subtracted: it would reveal the targets.
    """

    name: str
    find_neighbors: Callable[[Feedback, int], csr_array]
    neighbor_count: int = 64
    transforms: tuple[Transform, ...] = (Transform(scale=5, power=1),)
    label: str | None = None
    update_neighbors: Callable[[Feedback, csr_array, np.ndarray, int], csr_array] | None = None
    compute_follower_scale: Callable[[Feedback], np.ndarray] | None = None


@dataclasses.dataclass(frozen=True)
class FriendSignal:
    """A signal of the user's n friends: each who has a list adds scale / nᵖᵒʷᵉʳ.

    On data without friends, it is not used.
    """

    scale: float
    power: float

    def compute_terms(self, friend_counts: Array) -> Array:
        return self.scale / friend_counts.clip(min=1) ** self.power


def find_neighbors(features: csr_array, count: int) -> csr_array:
    """Returns each row's `count` nearest other rows of `features`, by the cosine with IDF weights.

    >>> find_neighbors(csr_array([[1, 0], [0, 1], [1, 0]]), 1).toarray().round(3).tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0]]
    """
    used_columns, columns = np.unique(features.indices, return_inverse=True)
    features = csr.build_csr(csr.count_per_row(features), columns, len(used_columns), features.data)
    vectors = csr.normalize_rows(csr.scale_entries(features, columns=csr.compute_idf(features)))
    return csr.find_top_products(vectors, vectors, count, np.arange(features.shape[0]))
