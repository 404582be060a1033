"""Operations on any model: each uses one of the model's `abilities`, or else the default."""

import jax
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Histories
from listrec_jax.data.profiles import Profiles
from listrec_jax.errors import UnsupportedError
from listrec_jax.models import abilities
from listrec_jax.models.base import Model
from listrec_jax.models.explanations import Contribution, HistoryTerms, collect_history_terms
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Ranking, ScoreCallback
from listrec_jax.retrieval.top_k import rank_top_k
from listrec_jax.types import PyTree


def scores_each_list(model: Model) -> bool:
    return not hasattr(model, "rank_lists")  # Checking the protocol would take several percent of a request.


def has_additive_scores(model: Model) -> bool:
    """Returns whether `model` ranks by scores to which a blend can add."""
    return scores_each_list(model) and not any(task.prediction for task in model.tasks)


def has_popularity_term(model: Model) -> bool:
    return isinstance(model, abilities.ScalesPopularity) and model.has_popularity_term


def scores_list_text(model: Model) -> bool:
    return isinstance(model, abilities.ScoresText) and model.scores_list_text


def rank_lists(
    model: Model,
    state: PyTree,
    histories: Histories,
    mask: Mask,
    k: int,
    callback: ScoreCallback | None = None,
) -> Ranking:
    """Returns the best `k` lists that `mask` allows for each history."""
    if hasattr(model, "rank_lists"):
        return model.rank_lists(state, histories, mask, k, None)
    return rank_top_k(model.score(state, histories), mask, model.data.tie_break_order, k, callback)


def find_scorable_lists(model: Model) -> np.ndarray:
    """Returns [lists] whether the list has content that `model` scores. Only such lists are recommended."""
    has_items = model.data.list_lengths > 0
    needs_text = model.data.is_added & ~has_items
    if needs_text.any() and scores_list_text(model):
        return has_items | (needs_text & model.data.has_known_words)
    return has_items


def find_usable_histories(model: Model, histories: Histories) -> np.ndarray:
    """Returns, for each history, whether it has anything that `model` reads."""
    if hasattr(model, "has_usable_history"):
        return model.has_usable_history(histories)
    is_usable = csr.count_per_row(histories.lists) > 0
    if model.reads == ("items",):
        is_usable &= model.data.uses_derived_items(histories)
    if model.reads != ("lists",):
        is_usable |= csr.count_per_row(histories.items) > 0
    return is_usable | find_usable_profiles(model, histories.profiles)


def find_usable_profiles(model: Model, profiles: Profiles) -> np.ndarray | bool:
    """Returns, for each of `profiles`, whether it has anything that `model` reads."""
    if not (profiles and isinstance(model, abilities.ReadsProfiles)):
        return False
    return sum(profiles.count_values(field) for field in model.profile_fields) > 0


def explain_scores(
    model: Model, state: PyTree, history: Histories, lists: np.ndarray
) -> list[list[Contribution]]:
    if not isinstance(model, abilities.ExplainsScores):
        raise UnsupportedError(f"{model.name} cannot explain its scores")
    return model.explain(state, history, lists)


def explain_history(model: Model, state: PyTree, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
    if isinstance(model, abilities.ExplainsHistory):
        return model.explain_history(state, history, lists)
    return collect_history_terms(explain_scores(model, state, history, lists))


def edit_state(model: Model, state: PyTree, lists: np.ndarray, *, before: int) -> PyTree:
    if isinstance(model, abilities.AcceptsEdits):
        return model.edited(state, lists, before=before)
    if (lists >= before).any():
        raise UnsupportedError(f"{model.name} represents a list only by its followers, so cannot add one")
    return state


def update_prepared_state(model: Model, state: PyTree, previous: PyTree, lists: np.ndarray) -> PyTree:
    if isinstance(model, abilities.PreparesEdits):
        return model.update_prepared_state(state, previous, lists)
    return model.prepare_state(state)


def erase_users(model: Model, state: PyTree, is_erased: np.ndarray) -> PyTree:
    if isinstance(model, abilities.ErasesUsers):
        return model.erase_users(state, is_erased)
    return clear_user_rows(model, state, is_erased)


def clear_user_rows(model: Model, state: PyTree, is_erased: np.ndarray) -> PyTree:
    """Zeroes rows of the arrays that have one for each user. If that size is ambiguous, the name decides."""
    data, leaves = model.data, jax.tree.leaves(state)
    other_sizes = {
        data.list_count,
        data.item_count,
        *(size for leaf in leaves for size in np.shape(leaf)[1:]),
    }

    def clear_rows(path: tuple[object, ...], leaf: PyTree) -> PyTree:
        is_per_user = data.user_count not in other_sizes or "user" in jax.tree_util.keystr(path)
        if not (is_per_user and np.shape(leaf)[:1] == is_erased.shape):
            return leaf
        if isinstance(leaf, csr_array):
            return csr.filter_entries(leaf, csr.repeat_per_entry(leaf, ~is_erased))
        cleared = np.array(leaf)
        cleared[is_erased] = 0
        return cleared

    return jax.tree.map_with_path(clear_rows, state)
