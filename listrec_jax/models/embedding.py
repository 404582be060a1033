"""The base class of models whose score is the dot product of a user vector and a list vector."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.struct
import numpy as np

from listrec_jax._internal import csr
from listrec_jax._internal.caching import cache_last_result
from listrec_jax._internal.randomness import make_host_rng
from listrec_jax._internal.resources import check_memory
from listrec_jax.data.interactions import Histories
from listrec_jax.models.added_lists import estimate_added_rows
from listrec_jax.models.base import ConfiguredModel
from listrec_jax.models.explanations import POPULARITY_TERM, Contribution, HistoryTerms, make_term
from listrec_jax.models.hyperparameters import Dimension, ModelConfig
from listrec_jax.models.popularity_axis import PopularityAxis
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Array, Key, PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbeddingConfig(ModelConfig):
    dim: Dimension = 64


class EmbeddingTables(flax.struct.PyTreeNode):
    """What `prepare_state` returns. A model subclasses it to add what its fold-in needs."""

    user_vectors: Array  # [users, width]
    list_vectors: Array  # [lists, width]


class VectorTerm(NamedTuple):
    """Additive terms of one user's vector."""

    kind: str  # "item", "list", or the name of a term that is neither.
    indices: np.ndarray | None  # The item or list of each vector.
    vectors: np.ndarray  # [terms, width]


def init_embeddings(key: Key, dim: int, *row_counts: int, scale: float = 0.1) -> list[np.ndarray]:
    """Returns a [row_count, dim] table of normal values with deviation `scale` for each of `row_counts`."""
    check_memory(16 * sum(row_counts) * dim, f"a table of {sum(row_counts):,} embeddings of size {dim:,}")
    rng = make_host_rng(key)
    return [rng.standard_normal((count, dim), np.float32) * np.float32(scale) for count in row_counts]


def sum_vector_terms(terms: list[VectorTerm]) -> np.ndarray:
    return np.sum([term.vectors.sum(axis=0) for term in terms], axis=0)


@dataclasses.dataclass(frozen=True, eq=False)
class EmbeddingModel[Config: EmbeddingConfig](ConfiguredModel[Config]):
    """A subclass implements `prepare_state`, which returns `EmbeddingTables`, and `fold_in_user`."""

    needs = ("user_lists",)

    @property
    def has_popularity_term(self) -> bool:
        return True

    @functools.cached_property
    def get_popularity_axis(self) -> Callable[[PyTree], PopularityAxis]:
        return cache_last_result(self._compute_popularity_axis)

    def _compute_popularity_axis(self, state: PyTree) -> PopularityAxis:
        data = self.data
        is_follower = csr.count_per_row(data.follows) > 0
        user_weights = is_follower / np.float32(max(int(is_follower.sum()), 1))
        mean_user_vector = user_weights @ np.asarray(state.user_vectors)
        no_history = Histories.from_unknown_users(
            csr.make_empty(1, data.item_count), csr.make_empty(1, data.list_count)
        )
        trained_lists = np.flatnonzero((data.list_lengths > 0) & ~data.is_added)
        return PopularityAxis.from_vectors(
            mean_user_vector, self.get_list_vectors(state, no_history, trained_lists)
        )

    def fold_in_user(self, state: PyTree, history: Histories) -> list[VectorTerm]:
        """Returns the vector that one user's history implies, as a sum of terms with one source each."""
        raise NotImplementedError

    def get_list_vectors(self, state: PyTree, history: Histories, lists: np.ndarray) -> np.ndarray:
        """Returns the vectors of `lists` for the one user in `history`."""
        return state.list_vectors[lists]

    def explain_list_side(
        self, state: PyTree, history: Histories, user_vector: np.ndarray, list_index: int
    ) -> list[Contribution]:
        """Returns the contributions of one list's contents to its score."""
        return [make_term("list", "the list itself", user_vector @ state.list_vectors[list_index])]

    def encode_users(self, state: PyTree, histories: Histories) -> PyTree:
        """Returns [n, width] user vectors: the trained ones where they apply, and otherwise folded in.

        Their popularity term is scaled by `histories.popularity_weight`.
        """
        user_vectors = state.user_vectors[histories.get_user_indices(unknown=0)]
        for row in (~histories.has_trained_embedding).nonzero()[0]:
            history = histories.take_rows(np.array([row]))
            user_vectors[row] = sum_vector_terms(self.fold_in_user(state, history))
        if histories.popularity_weight != 1:
            popularity_vectors = self.get_popularity_axis(state).compute_popularity_vectors(user_vectors)
            user_vectors += (histories.popularity_weight - 1) * popularity_vectors
        return user_vectors

    def score(self, state: PyTree, histories: Histories) -> Scores:
        return Scores(self.encode_users(state, histories), state.list_vectors)

    def decompose_user_vector(self, state: PyTree, history: Histories) -> list[VectorTerm]:
        """Returns terms that sum to the vector with which one user is scored."""
        terms = self.fold_in_user(state, history)
        if history.has_trained_embedding[0]:
            # Training stops short of the optimum that the history implies. The residual is its own term.
            residual = state.user_vectors[history.users] - sum_vector_terms(terms)
            terms = [*terms, VectorTerm("the rest of the learned taste", None, residual)]
        if not self.has_popularity_term:
            return terms
        axis = self.get_popularity_axis(state)
        popularity_vector = axis.compute_popularity_vectors(sum_vector_terms(terms)[None])
        if popularity_vector.any():
            terms = [term._replace(vectors=axis.remove_popularity(term.vectors)) for term in terms]
        return [*terms, VectorTerm(POPULARITY_TERM, None, history.popularity_weight * popularity_vector)]

    def explain_history(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        list_vectors = self.get_list_vectors(state, history, lists)
        return [
            HistoryTerms(kind, vectors @ list_vectors.T, indices)
            for kind, indices, vectors in self.decompose_user_vector(state, history)
        ]

    def explain(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        terms = self.decompose_user_vector(state, history)
        personal_vector = sum_vector_terms([term for term in terms if term.kind != POPULARITY_TERM])
        explanations = []
        for list_index, list_vector in zip(lists, self.get_list_vectors(state, history, lists), strict=True):
            user_side = [
                Contribution("user", term.kind, term.vectors @ list_vector, term.indices) for term in terms
            ]
            list_side = self.explain_list_side(state, history, personal_vector, list_index)
            list_side += [term._replace(side="list") for term in user_side if term.kind == POPULARITY_TERM]
            explanations.append(list_side + user_side)
        return explanations

    def extend_list_table(self, table: np.ndarray) -> np.ndarray:
        """Returns `table` with a row for each added list, estimated from the rows of similar lists."""
        return estimate_added_rows(self.data, table)
