"""User kNN and list kNN. A score is Σ similarity · follow over the nearest neighbors, not normalized."""

import dataclasses
import functools
from typing import Annotated

import flax.struct
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import UNKNOWN_USER_INDEX, Histories
from listrec_jax.models.baselines.follow_model import (
    FollowModel,
    compute_extra_follow_counts,
    split_follow_terms,
)
from listrec_jax.models.baselines.neighbors import SIMILARITIES, NeighborIndex
from listrec_jax.models.explanations import HistoryTerms
from listrec_jax.models.hyperparameters import ModelConfig, SearchSpace
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Key, PyTree

Similarity = Annotated[str, Setting("Similarity of two rows of follows.", choices=SIMILARITIES)]
NeighborCount = Annotated[int, Setting("Nearest neighbors that count toward a score.", minimum=1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserKnnConfig(ModelConfig):
    similarity: Similarity = "adjusted_cosine"
    neighbours: NeighborCount = 230


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListKnnConfig(ModelConfig):
    similarity: Similarity = "adjusted_cosine"
    neighbours: NeighborCount = 700


class ListKnnParams(flax.struct.PyTreeNode):
    similarities: csr_array  # [m, l] where list m is one of the nearest neighbors of list l


class ListKnnTables(ListKnnParams):
    mean_similarities: np.ndarray  # [lists] the term of a followed list that is drawn by popularity


@dataclasses.dataclass(frozen=True, eq=False)
class ListKnn(FollowModel[ListKnnConfig]):
    """Scores a list by those of its nearest lists that the user follows."""

    name = "list_knn"
    config_class = ListKnnConfig
    search_space = SearchSpace(grid={"similarity": SIMILARITIES}, ranges={"neighbours": (20, 1000)})

    def init(self, key: Key) -> ListKnnParams:
        followers = self.data.follows.T.tocsr()
        index = NeighborIndex.from_rows(followers, self.config.similarity)
        index.check_search_size(followers, self.name, "use lire_plus or als")
        neighbors = index.find_neighbors(followers, np.arange(self.data.list_count), self.config.neighbours)
        return ListKnnParams(neighbors.T.tocsr())

    def prepare_state(self, state: ListKnnParams) -> ListKnnTables:
        return ListKnnTables(state.similarities, self.follow_fractions @ state.similarities)

    def score(self, state: ListKnnTables, histories: Histories) -> Scores:
        def score_block(rows: np.ndarray) -> np.ndarray:
            return (histories.lists[rows] @ state.similarities).toarray()

        return Scores(compute_extra_follow_counts(histories), state.mean_similarities[:, None], score_block)

    def explain_history(
        self, state: ListKnnTables, history: Histories, lists: np.ndarray
    ) -> list[HistoryTerms]:
        similarities = state.similarities[history.lists.indices][:, lists].toarray()
        return split_follow_terms(history, similarities, state.mean_similarities[lists])

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> ListKnnParams:
        return ListKnnParams(state["weights"])


@dataclasses.dataclass(frozen=True, eq=False)
class UserKnn(FollowModel[UserKnnConfig]):
    """Searches for neighbors at request time, so it has no parameters and serves unknown users alike."""

    name = "user_knn"
    config_class = UserKnnConfig
    search_space = SearchSpace(grid={"similarity": SIMILARITIES}, ranges={"neighbours": (20, 1000)})

    def prepare_state(self, state: PyTree) -> NeighborIndex:
        return NeighborIndex.from_rows(self.data.follows, self.config.similarity)

    def find_neighbors(self, index: NeighborIndex, histories: Histories) -> csr_array:
        """Returns [n, users] with the similarities of each history's nearest other users."""
        own_indices = histories.get_user_indices(unknown=UNKNOWN_USER_INDEX)
        return index.find_neighbors(histories.lists, own_indices, self.config.neighbours)

    @functools.cached_property
    def follow_rates(self) -> np.ndarray:
        """[lists] the probability that a neighbor, drawn in proportion to their follows, follows the list."""
        follow_counts = csr.count_per_row(self.data.follows)
        return (follow_counts / max(follow_counts.sum(), 1) @ self.data.follows).astype(np.float32)

    def score(self, state: NeighborIndex, histories: Histories) -> Scores:
        state.check_search_size(histories.lists, self.name, "request fewer users at once, or use list_knn")

        def score_block(rows: np.ndarray) -> np.ndarray:
            neighbors = self.find_neighbors(state, histories.take_rows(rows))
            scores = (neighbors @ self.data.follows).toarray()
            if histories.popularity_weight != 1:
                scores += np.outer(
                    (histories.popularity_weight - 1) * neighbors.sum(axis=1), self.follow_rates
                )
            return scores

        return Scores.from_blocks(len(histories), self.data.list_count, score_block)

    def explain_history(
        self, state: NeighborIndex, history: Histories, lists: np.ndarray
    ) -> list[HistoryTerms]:
        """Divides each neighbor's similarity equally among the lists that they share with the user."""
        neighbors = self.find_neighbors(state, history)
        neighbor_follows = self.data.follows[neighbors.indices]
        fractions = csr.divide_by_row_count(neighbor_follows[:, history.lists.indices])
        weights = csr.scale_entries(fractions, rows=neighbors.data)
        values = weights.T @ neighbor_follows[:, lists].toarray()
        return split_follow_terms(history, values, np.outer(weights.sum(axis=0), self.follow_rates[lists]))
