"""The thesis's three counting baselines: GLB, PPOP and PIF. They have no hyperparameters and no state."""

import dataclasses
import functools
from typing import ClassVar

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Histories
from listrec_jax.data.tasks import RECOMMEND_LISTS
from listrec_jax.models.added_lists import estimate_added_rows
from listrec_jax.models.base import Model
from listrec_jax.models.explanations import POPULARITY_TERM, Contribution, HistoryTerms
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import PyTree


def _drop_unshared_items(contribution: Contribution) -> Contribution:
    side, kind, values, indices = contribution
    return (
        contribution if indices is None else Contribution(side, kind, values[values > 0], indices[values > 0])
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Glb(Model):
    """Scores a list by its number of followers in the training data."""

    name = "glb"
    reads: ClassVar[tuple[str, ...]] = ()
    has_popularity_term = True

    @functools.cached_property
    def popularity_scores(self) -> np.ndarray:
        """[lists] the term of the score that is the same for all users."""
        return self.data.popularity.astype(np.float32)

    def score(self, state: PyTree, histories: Histories) -> Scores:
        weights = np.full((len(histories), 1), histories.popularity_weight, np.float32)
        return Scores(weights, self.popularity_scores[:, None])

    def explain_history(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        return [
            HistoryTerms(POPULARITY_TERM, history.popularity_weight * self.popularity_scores[None, lists])
        ]

    def explain(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        """Both sides have the same terms: the shared items, if they count, and popularity."""
        terms = self.explain_history(state, history, lists)
        explanations = []
        for column in range(len(lists)):
            user_side = [_drop_unshared_items(term.get_contribution(column)) for term in terms]
            explanations.append([term._replace(side="list") for term in user_side] + user_side)
        return explanations

    def edited(self, state: PyTree, lists: np.ndarray, *, before: int) -> PyTree:
        return state


@dataclasses.dataclass(frozen=True, eq=False)
class OverlapModel(Glb):
    """Adds to the popularity score a function of the overlap: how many of the user's items a list has."""

    tasks = (RECOMMEND_LISTS,)
    reads = ("items",)

    @functools.cached_property
    def follower_estimates(self) -> np.ndarray:
        """[lists] the number of followers, estimated from similar lists for an added list."""
        return estimate_added_rows(self.data, self.data.popularity.astype(np.float32))

    @functools.cached_property
    def popularity_scores(self) -> np.ndarray:
        return self.follower_estimates

    def score_overlaps(self, overlaps: np.ndarray) -> np.ndarray:
        """Returns the term of the score for each overlap. It is 0 for an overlap of 0."""
        raise NotImplementedError

    def score(self, state: PyTree, histories: Histories) -> Scores:
        def score_block(rows: np.ndarray) -> np.ndarray:
            overlaps = self.data.multiply_history_items(histories.take_rows(rows), self.data.item_lists)
            return csr.with_values(overlaps, self.score_overlaps(overlaps.data)).toarray()

        return super().score(state, histories)._replace(local=score_block)

    def explain_history(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        """Divides the overlap term equally among the items that the user and the list share."""
        user_items = self.data.get_history_items(history).indices
        is_shared = self.data.list_items[lists][:, user_items].toarray().T
        overlaps = is_shared.sum(axis=0)
        item_values = is_shared * (self.score_overlaps(overlaps) / np.maximum(overlaps, 1))
        return [
            HistoryTerms("item", item_values, user_items),
            *super().explain_history(state, history, lists),
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class Ppop(OverlapModel):
    """Ranks by popularity, with the lists that have one of the user's items ahead of all others."""

    name = "ppop"

    def score_overlaps(self, overlaps: np.ndarray) -> np.ndarray:
        return (overlaps > 0) * np.float32(self.data.popularity.max() + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Pif(OverlapModel):
    """Ranks by the overlap. Popularity, scaled to below 1, breaks ties."""

    name = "pif"

    @functools.cached_property
    def popularity_scores(self) -> np.ndarray:
        return self.follower_estimates / np.float32(self.data.popularity.max() + 1)

    def score_overlaps(self, overlaps: np.ndarray) -> np.ndarray:
        return overlaps
