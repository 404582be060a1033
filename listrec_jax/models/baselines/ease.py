"""EASE: the closed-form regression of each list's followers on those of all other lists (Steck, 2019)."""

import dataclasses
import functools
from typing import Annotated

import flax.struct
import numpy as np

from listrec_jax._internal import csr
from listrec_jax._internal.resources import check_memory
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import Histories
from listrec_jax.errors import ListrecError
from listrec_jax.models.baselines.follow_model import (
    FollowModel,
    compute_extra_follow_counts,
    split_follow_terms,
)
from listrec_jax.models.explanations import HistoryTerms
from listrec_jax.models.hyperparameters import L2Weight, ModelConfig, SearchSpace
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Key, PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class EaseConfig(ModelConfig):
    l2: L2Weight = 100.0
    intercept: Annotated[
        bool, Setting("Fit an intercept. The published form has none, and is weaker on short histories.")
    ] = True


class EaseParams(flax.struct.PyTreeNode):
    weights: np.ndarray  # [m, l] what following m adds to the score of l, over the lists with a follower
    intercepts: np.ndarray  # [lists]


class EaseTables(EaseParams):
    mean_weights: np.ndarray  # [lists] the term of a followed list that is drawn by popularity


@dataclasses.dataclass(frozen=True, eq=False)
class Ease(FollowModel[EaseConfig]):
    """With P = (XᵀX + λI)⁻¹, weights[m, l] = −P[m, l] / P[l, l], and 0 on the diagonal.

    With an intercept, the follow matrix X is first centered over the users who follow a list.
    """

    name = "ease"
    config_class = EaseConfig
    search_space = SearchSpace(grid={"intercept": (True, False)}, ranges={"l2": (15.0, 500.0)})

    @functools.cached_property
    def followed_lists(self) -> np.ndarray:
        """The lists in the weight matrix. All weights of a list without followers would be 0."""
        return np.flatnonzero(csr.count_per_column(self.data.follows))

    @functools.cached_property
    def weight_indices(self) -> np.ndarray:
        """[lists] each list's row and column in the weight matrix, or −1 if it has none."""
        indices = np.full(self.data.list_count, -1)
        indices[self.followed_lists] = np.arange(len(self.followed_lists))
        return indices

    def init(self, key: Key) -> EaseParams:
        size = len(self.followed_lists)
        check_memory(16 * size**2, f"ease, with its dense matrix of {size:,} × {size:,} followed lists,")
        follows = self.data.follows[:, self.followed_lists]
        follower_counts = follows.sum(axis=0)
        active_user_count = np.count_nonzero(csr.count_per_row(follows))
        means = follower_counts * np.float32(self.config.intercept / active_user_count)

        gram = (follows.T @ follows).toarray(order="F")
        gram -= np.outer(follower_counts, means).T
        gram[np.diag_indices(size)] += self.config.l2
        upper_inverse = self._invert_gram(gram)
        weights = np.ascontiguousarray(upper_inverse + upper_inverse.T)
        weights /= -np.diag(upper_inverse)
        np.fill_diagonal(weights, 0)

        intercepts = np.zeros(self.data.list_count, np.float32)
        intercepts[self.followed_lists] = means - means @ weights
        return EaseParams(weights, intercepts)

    def _invert_gram(self, gram: np.ndarray) -> np.ndarray:
        """Returns the upper triangle of the inverse of Fortran-ordered float32 `gram`, and overwrites it."""
        from scipy.linalg import lapack

        cholesky_factor, error_code = lapack.spotrf(gram, overwrite_a=True)
        if error_code:
            raise ListrecError(f"the Gram matrix of ease is singular; increase model.l2 ({self.config.l2})")
        return lapack.spotri(cholesky_factor, overwrite_c=True)[0]

    def prepare_state(self, state: EaseParams) -> EaseTables:
        mean_weights = np.zeros(self.data.list_count, np.float32)
        mean_weights[self.followed_lists] = self.follow_fractions[self.followed_lists] @ state.weights
        return EaseTables(state.weights, state.intercepts, mean_weights)

    def score(self, state: EaseTables, histories: Histories) -> Scores:
        def score_block(rows: np.ndarray) -> np.ndarray:
            scores = np.zeros((len(rows), self.data.list_count), np.float32)
            scores[:, self.followed_lists] = histories.lists[rows][:, self.followed_lists] @ state.weights
            return scores

        intercept_weights = np.full((len(histories), 1), histories.popularity_weight, np.float32)
        queries = np.hstack([intercept_weights, compute_extra_follow_counts(histories)])
        return Scores(queries, np.column_stack([state.intercepts, state.mean_weights]), score_block)

    def explain_history(self, state: EaseTables, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        rows, columns = np.ix_(self.weight_indices[history.lists.indices], self.weight_indices[lists])
        weights = np.where((rows >= 0) & (columns >= 0), state.weights[rows, columns], 0)
        return split_follow_terms(history, weights, state.mean_weights[lists], state.intercepts[lists])

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> EaseParams:
        return EaseParams(state["weights"], state["intercepts"])
