"""The base class of models whose score is a sum over the user's followed lists."""

import dataclasses
import functools

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Histories
from listrec_jax.models.base import ConfiguredModel
from listrec_jax.models.explanations import (
    POPULARITY_TERM,
    Contribution,
    HistoryTerms,
    repeat_on_list_side,
)
from listrec_jax.models.hyperparameters import ModelConfig
from listrec_jax.types import PyTree


def compute_extra_follow_counts(histories: Histories) -> np.ndarray:
    """Returns [n, 1] how many times `popularity_weight` adds the expected term of one follow to a score."""
    follow_counts = csr.count_per_row(histories.lists).astype(np.float32)
    return np.float32(histories.popularity_weight - 1) * follow_counts[:, None]


def split_follow_terms(
    history: Histories, values: np.ndarray, expected_values: np.ndarray, intercepts: np.ndarray | float = 0.0
) -> list[HistoryTerms]:
    """Moves the expected part of each of `values` [followed, lists] to the popularity term."""
    popularity = np.broadcast_to(expected_values, values.shape).sum(axis=0) + intercepts
    return [
        HistoryTerms("list", values - expected_values, history.lists.indices),
        HistoryTerms(POPULARITY_TERM, history.popularity_weight * popularity[None]),
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class FollowModel[Config: ModelConfig](ConfiguredModel[Config]):
    """It ignores list contents. A subclass implements `score` and `explain_history`.

    The popularity term is the score to expect by chance, if follows were drawn in proportion to popularity.
    """

    needs = ("user_lists",)
    reads = ("lists",)
    has_popularity_term = True

    @functools.cached_property
    def follow_fractions(self) -> np.ndarray:
        """[lists] each list's fraction of all follows."""
        follows = self.data.follows
        return (csr.count_per_column(follows) / max(follows.nnz, 1)).astype(np.float32)

    def explain(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        return repeat_on_list_side(self.explain_history(state, history, lists), "its followers")

    def explain_history(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        raise NotImplementedError
