"""What a `Model` can do beyond scoring. It has an ability if it defines the members of that protocol."""

from collections.abc import Mapping
from typing import Protocol, Self, runtime_checkable

import numpy as np

from listrec_jax.data.interactions import Histories
from listrec_jax.data.profiles import ProfileField
from listrec_jax.models.explanations import Contribution, HistoryTerms, TermReason
from listrec_jax.models.warm_start import PreviousState
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Ranking, ScoreCallback
from listrec_jax.types import Key, PyTree


@runtime_checkable
class ExplainsScores(Protocol):
    """Enables `explain`, and reasons."""

    def explain(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        """Returns the contributions to the score of each of `lists`, one user's results in rank order."""


@runtime_checkable
class ExplainsHistory(Protocol):
    """Makes reasons faster."""

    def explain_history(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        """Returns the user side of `explain` as matrices."""


@runtime_checkable
class NamesTerms(Protocol):
    """Gives terms of `explain` their own sentences."""

    term_reasons: Mapping[str, TermReason]  # By the name of a term on the user side.


@runtime_checkable
class ExplainsTies(Protocol):
    """For a model that does not order tied lists by popularity."""

    def get_tie_reason(self, state: PyTree) -> TermReason | None:
        """Returns the reason of a result that no term raised, or None if such results go by popularity."""


@runtime_checkable
class ScalesPopularity(Protocol):
    """Enables `popularity_weight`."""

    has_popularity_term: bool  # Whether `score` and `explain` apply `Histories.popularity_weight`.


@runtime_checkable
class SelectsSets(Protocol):
    """For a model in which a list's gain depends on the lists before it. It needs no `score`."""

    def rank_lists(
        self, state: PyTree, histories: Histories, mask: Mask, k: int, callback: ScoreCallback | None = None
    ) -> Ranking:
        """Returns the best `k` lists that `mask` allows for each history. `callback` is always None."""


@runtime_checkable
class FiltersHistories(Protocol):
    """For a model whose `reads` do not determine which users it can score. The others get popular lists."""

    def has_usable_history(self, histories: Histories) -> np.ndarray:
        """Returns, for each history, whether the model can score it."""


@runtime_checkable
class ReadsProfiles(Protocol):
    """Lets a user who has no history be scored."""

    profile_fields: tuple[ProfileField, ...]  # The fields of `Histories.profiles` that affect scores.


@runtime_checkable
class AcceptsEdits(Protocol):
    """Enables added lists."""

    def edited(self, state: PyTree, lists: np.ndarray, *, before: int) -> PyTree:
        """Returns the stripped state after the items of `lists` changed in `data`.

        `state` has the earlier edits. `before` is its number of lists, so an index from there up is new.
        """


@runtime_checkable
class PreparesEdits(Protocol):
    """Makes edits faster."""

    def update_prepared_state(self, state: PyTree, previous: PyTree, lists: np.ndarray) -> PyTree:
        """Returns `prepare_state(state)`, given its result from before `lists` were edited or added."""


@runtime_checkable
class ScoresText(Protocol):
    """Enables added lists that have no known item."""

    scores_list_text: bool  # Whether such a list is scored by `data.list_words`.


@runtime_checkable
class TransfersState(Protocol):
    """Replaces the default warm start, which matches the rows of each array by id."""

    def transfer_state(self, key: Key, previous: PreviousState) -> PyTree:
        """Returns the state before the first round of an update."""


@runtime_checkable
class AdaptsToUpdates(Protocol):
    """For a model that needs other hyperparameters after a warm start."""

    def adapt_to_update(self, previous: PreviousState, new_fraction: float) -> Self:
        """Returns the model for an update in which `new_fraction` of the pairs are new."""


@runtime_checkable
class ErasesUsers(Protocol):
    """Replaces the default erasure, which clears the erased rows of each array that has one for each user."""

    def erase_users(self, state: PyTree, is_erased: np.ndarray) -> PyTree:
        """Returns the stripped state, in the same shapes, without the users `is_erased` [users]."""


@runtime_checkable
class PlotsHistograms(Protocol):
    """Adds figures to the report."""

    def get_report_histograms(self, state: PyTree) -> dict[str, np.ndarray]:
        """Returns positive values of a stripped state that the report plots as histograms, by title."""


@runtime_checkable
class ReplacesModel(Protocol):
    """For another task's form of a model. It may set `train_defaults`, by the name of a `train` setting."""

    replaces: str  # A config of that model gets this one for its `tasks`.
