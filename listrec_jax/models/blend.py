"""A weighted sum of the scores of trained models, plus an offset for lists with few followers.

Its settings are {"name": "blend", "members": {label: {"model": settings, "weight": w}}, "offsets": [...]},
and its state has the state of each member under its label.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array, vstack

from listrec_jax.data.interactions import Feedback, Histories
from listrec_jax.models import abilities, calibration, operations, registry
from listrec_jax.models.added_lists import weight_neighbors
from listrec_jax.models.base import Model
from listrec_jax.models.explanations import (
    POPULARITY_TERM,
    Contribution,
    HistoryTerms,
    TermReason,
    make_term,
    merge_contributions,
    merge_history_terms,
    repeat_on_list_side,
)
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import PyTree

type States = dict[str, PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class Member:
    """A model and its weight. It adds nothing to the scores of a history that it cannot use.

    A model that cannot add lists keeps the data as trained. It scores an added list as its neighbors.
    """

    data: Feedback
    model: Model
    weight: float = 1.0

    @functools.cached_property
    def list_weights(self) -> csr_array | None:
        """[lists, the model's lists], or None if those are the same."""
        if self.model.data.list_count == self.data.list_count:
            return None
        identity = eye_array(self.model.data.list_count, dtype=np.float32, format="csr")
        return vstack([identity, weight_neighbors(self.data)], format="csr")

    def restrict_histories(self, histories: Histories) -> Histories:
        """Returns `histories` without the lists that the model lacks."""
        if self.list_weights is None:
            return histories
        return histories.restrict_lists(self.model.data.list_count)

    def find_usable_histories(self, histories: Histories) -> np.ndarray:
        return operations.find_usable_histories(self.model, self.restrict_histories(histories))

    def score(self, state: PyTree, histories: Histories) -> Scores:
        is_usable = self.find_usable_histories(histories)
        usable_histories = self.restrict_histories(histories).take_rows(np.flatnonzero(is_usable))
        scores = self.model.score(state, usable_histories) if is_usable.any() else None
        if scores is not None and is_usable.all() and self.weight == 1 and self.list_weights is None:
            return scores
        usable_rows = np.cumsum(is_usable) - 1

        def score_block(rows: np.ndarray) -> np.ndarray:
            block = np.zeros((len(rows), self.model.data.list_count), np.float32)
            if scores is not None and is_usable[rows].any():
                block[is_usable[rows]] = self.weight * scores.compute_block(
                    usable_rows[rows[is_usable[rows]]]
                )
            return block if self.list_weights is None else block @ self.list_weights.T

        return Scores.from_blocks(len(histories), self.data.list_count, score_block)

    def explain_history(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        if self.list_weights is None:
            terms = operations.explain_history(self.model, state, history, lists)
        else:
            weights = self.list_weights[lists]
            sources = np.union1d(weights.indices, [0])
            terms = operations.explain_history(self.model, state, self.restrict_histories(history), sources)
            terms = [term._replace(values=term.values @ weights[:, sources].T) for term in terms]
        return [term._replace(values=self.weight * term.values) for term in terms]

    def explain(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        if self.list_weights is not None:
            return repeat_on_list_side(self.explain_history(state, history, lists), "its followers")
        return [
            [term._replace(values=self.weight * term.values) for term in terms]
            for terms in operations.explain_scores(self.model, state, history, lists)
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class Blend(Model):
    """It is not trained: `experiments.blending` trains its members, and chooses the weights and offsets."""

    members: Mapping[str, Member]
    offsets: Sequence[float] = calibration.NO_OFFSETS

    name = "blend"

    @property
    def has_popularity_term(self) -> bool:
        return any(operations.has_popularity_term(member.model) for member in self.members.values())

    @property
    def scores_list_text(self) -> bool:
        members = [member for member in self.members.values() if _accepts_edits(member.model)]
        return bool(members) and all(operations.scores_list_text(member.model) for member in members)

    @functools.cached_property
    def term_reasons(self) -> Mapping[str, TermReason]:
        models = [member.model for member in self.members.values()]
        all_reasons = [model.term_reasons for model in models if isinstance(model, abilities.NamesTerms)]
        return {name: reason for reasons in all_reasons for name, reason in reasons.items()}

    @functools.cached_property
    def list_offsets(self) -> np.ndarray:
        return calibration.compute_list_offsets(self.data, self.offsets)

    def prepare_state(self, state: States) -> States:
        return {label: member.model.prepare_state(state[label]) for label, member in self.members.items()}

    def has_usable_history(self, histories: Histories) -> np.ndarray:
        return np.any([member.find_usable_histories(histories) for member in self.members.values()], axis=0)

    def score(self, state: States, histories: Histories) -> Scores:
        first, *others = (member.score(state[label], histories) for label, member in self.members.items())
        if not (others or any(self.offsets)):
            return first
        offsets = np.float32(histories.popularity_weight) * self.list_offsets

        def add_other_terms(rows: np.ndarray) -> np.ndarray:
            total = np.tile(offsets, (len(rows), 1)) if first.local is None else first.local(rows) + offsets
            for scores in others:
                total += scores.compute_block(rows)
            return np.asarray(total)

        return first._replace(local=add_other_terms)

    def _select_members(self, history: Histories) -> dict[str, Member]:
        return {
            label: member
            for label, member in self.members.items()
            if member.find_usable_histories(history)[0]
        }

    def explain_history(self, state: States, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        terms = [HistoryTerms(POPULARITY_TERM, history.popularity_weight * self.list_offsets[None, lists])]
        for label, member in self._select_members(history).items():
            terms += member.explain_history(state[label], history, lists)
        return merge_history_terms(terms)

    def explain(self, state: States, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        explanations = [
            [make_term("list", POPULARITY_TERM, offset), make_term("user", POPULARITY_TERM, offset)]
            for offset in history.popularity_weight * self.list_offsets[lists]
        ]
        for label, member in self._select_members(history).items():
            for terms, member_terms in zip(
                explanations, member.explain(state[label], history, lists), strict=True
            ):
                terms += member_terms
        return list(map(merge_contributions, explanations))

    def edited(self, state: States, lists: np.ndarray, *, before: int) -> States:
        return state | {
            label: operations.edit_state(member.model, state[label], lists, before=before)
            for label, member in self.members.items()
            if _accepts_edits(member.model)
        }

    def update_prepared_state(self, state: States, previous: States, lists: np.ndarray) -> States:
        return previous | {
            label: operations.update_prepared_state(member.model, state[label], previous[label], lists)
            for label, member in self.members.items()
            if _accepts_edits(member.model)
        }


def _accepts_edits(model: Model) -> bool:
    return isinstance(model, abilities.AcceptsEdits)


class StoredMember(NamedTuple):
    settings: Mapping[str, Any]
    state: PyTree
    weight: float = 1.0


def build_stored_model(settings: Mapping[str, Any], data: Feedback) -> Model:
    """Returns the model of a finished run: a blend, or a registered model."""
    if settings["name"] != Blend.name:
        return registry.build_model(settings, data)
    members = {}
    for label, member in settings["members"].items():
        model = registry.build_model(member["model"], data)
        if data.unedited and not _accepts_edits(model):
            model = registry.build_model(member["model"], data.unedited)
        members[label] = Member(data, model, member["weight"])
    return Blend(data, members, settings["offsets"])


def join_members(members: Mapping[str, StoredMember], offsets: Sequence[float]) -> tuple[PyTree, States]:
    """Returns the settings and the state of a blend."""
    entries = {
        label: {"model": member.settings, "weight": member.weight} for label, member in members.items()
    }
    settings = {"name": Blend.name, "members": entries, "offsets": list(offsets)}
    return settings, {label: member.state for label, member in members.items()}


def split_members(settings: Mapping[str, Any], state: PyTree) -> dict[str, StoredMember]:
    """Inverts `join_members`. Any other model is its own only member, under its name."""
    if settings["name"] != Blend.name:
        return {settings["name"]: StoredMember(settings, state)}
    return {
        label: StoredMember(member["model"], state[label], member["weight"])
        for label, member in settings["members"].items()
    }


def list_model_classes(settings: Mapping[str, Any]) -> list[type[Model]]:
    """Returns the class of each member in a `model` section, or that of the model itself."""
    members = settings["members"].values() if settings["name"] == Blend.name else [{"model": settings}]
    return [registry.get_model_class(member["model"]["name"]) for member in members]
