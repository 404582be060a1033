"""Turns a request for several users into one for their group.

The group has the union of its members' histories, which is what a coverage model covers. With any other
model, its score is the mean or the minimum of the members' scores, each standardized over the candidates.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Histories
from listrec_jax.data.profiles import Profiles
from listrec_jax.errors import ListrecError
from listrec_jax.models import abilities, operations
from listrec_jax.models.base import Model
from listrec_jax.models.explanations import (
    Contribution,
    HistoryTerms,
    TermReason,
    make_term,
    merge_contributions,
    merge_history_terms,
)
from listrec_jax.models.popularity import Glb
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Scores, check_finite
from listrec_jax.serving.encoding import EncodedRequest
from listrec_jax.serving.snapshot import Snapshot
from listrec_jax.types import PyTree

GROUP_ID = "(group)"
RULES = ("mean", "least_misery")
CENTERING_TERM = "the mean over the candidates"
BLOCK_CELLS = 2**22


class _Member(NamedTuple):
    model: Model  # Popularity, for a member whose history the run's model cannot use.
    history: Histories
    mean: float
    scale: float  # 1 / the standard deviation, or 0 if all scores are equal.


@dataclasses.dataclass(frozen=True, eq=False)
class _GroupModel(Model):
    """Gives any history the scores of the group. Its state is that of `model`."""

    model: Model
    members: list[_Member]
    scores: np.ndarray  # [lists]
    deciding_members: np.ndarray | None  # [lists] the member with the lowest score; None for the mean.

    @classmethod
    def from_members(
        cls, snapshot: Snapshot, histories: Histories, is_candidate: np.ndarray, rule: str
    ) -> Self:
        members: list[_Member] = []
        totals, minima = np.zeros(len(is_candidate)), np.full(len(is_candidate), np.inf)
        deciding_members = np.zeros(len(is_candidate), int)
        for model, history, scores in _iter_member_scores(snapshot, histories):
            candidate_scores = scores[is_candidate].astype(np.float64) if is_candidate.any() else np.zeros(1)
            scale = 1 / candidate_scores.std() if np.ptp(candidate_scores) else 0.0
            standardized = scale * (scores - candidate_scores.mean())
            deciding_members[standardized < minima] = len(members)
            totals, minima = totals + standardized, np.minimum(minima, standardized)
            members.append(_Member(model, history, candidate_scores.mean(), scale))
        if rule == "mean":
            return cls(snapshot.model.data, snapshot.model, members, totals / len(members), None)
        return cls(snapshot.model.data, snapshot.model, members, minima, deciding_members)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.model.name

    @property
    def has_popularity_term(self) -> bool:
        return operations.has_popularity_term(self.model)

    @property
    def term_reasons(self) -> Mapping[str, TermReason]:
        return self.model.term_reasons if isinstance(self.model, abilities.NamesTerms) else {}

    def has_usable_history(self, histories: Histories) -> np.ndarray:
        return np.full(len(histories), any(member.model is self.model for member in self.members))

    def score(self, state: PyTree, histories: Histories) -> Scores:
        return Scores(np.ones((len(histories), 1), np.float32), self.scores[:, None].astype(np.float32))

    def _iter_weights(self, lists: np.ndarray) -> Iterator[tuple[_Member, np.ndarray]]:
        """Yields each member, and [lists] the factor of their scores in the group's."""
        for index, member in enumerate(self.members):
            if self.deciding_members is None:
                yield member, np.full(len(lists), member.scale / len(self.members))
            else:
                yield member, member.scale * (self.deciding_members[lists] == index)

    def explain_history(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        terms = []
        for member, weights in self._iter_weights(lists):
            member_terms = operations.explain_history(member.model, state, member.history, lists)
            terms += [term._replace(values=weights * term.values) for term in member_terms]
            terms.append(HistoryTerms(CENTERING_TERM, -member.mean * weights[None]))
        return merge_history_terms(terms)

    def explain(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        explanations: list[list[Contribution]] = [[] for _ in lists]
        for member, weights in self._iter_weights(lists):
            member_explanations = operations.explain_scores(member.model, state, member.history, lists)
            for column in np.flatnonzero(weights).tolist():
                centering = [
                    make_term("list", CENTERING_TERM, -member.mean),
                    make_term("user", CENTERING_TERM, -member.mean),
                ]
                explanations[column] += [
                    term._replace(values=weights[column] * term.values)
                    for term in member_explanations[column] + centering
                ]
        return list(map(merge_contributions, explanations))


def _iter_member_scores(
    snapshot: Snapshot, histories: Histories
) -> Iterator[tuple[Model, Histories, np.ndarray]]:
    is_usable = operations.find_usable_histories(snapshot.model, histories)
    block_size = max(BLOCK_CELLS // snapshot.model.data.list_count, 1)
    for model, is_included in ((snapshot.model, is_usable), (Glb(snapshot.model.data), ~is_usable)):
        rows = np.flatnonzero(is_included)
        for start in range(0, len(rows), block_size):
            members = histories.take_rows(rows[start : start + block_size])
            block = model.score(snapshot.prepared_state, members).compute_block(np.arange(len(members)))
            check_finite(block)
            for row, scores in enumerate(block):
                yield model, members.take_rows(np.array([row])), scores


def _unite_rows(matrix: csr_array) -> csr_array:
    columns = np.unique(matrix.indices)
    return csr.build_csr([len(columns)], columns, matrix.shape[1])


def _unite_histories(snapshot: Snapshot, histories: Histories) -> Histories:
    items, friends, weights = histories.items, histories.profiles.friends, histories.objective_weights
    if items.nnz and not operations.scores_each_list(snapshot.model):  # Some members may bring lists alone.
        items = snapshot.model.data.get_history_items(histories)
    return dataclasses.replace(
        Histories.from_unknown_users(_unite_rows(items), _unite_rows(histories.lists)),
        objective_weights=None if weights is None else np.fmax.reduce(weights, keepdims=True),
        popularity_weight=histories.popularity_weight,
        profiles=Profiles(None if friends is None else _unite_rows(friends)),
    )


def _intersect_masks(mask: Mask) -> Mask:
    """What is hidden from any member is hidden from the group."""
    candidate_mask = mask.candidate_mask
    if mask.allowed is not None and mask.restricted is not None:
        allowing_counts = csr.count_per_column(mask.allowed[mask.restricted])
        candidate_mask = candidate_mask & (allowing_counts == mask.restricted.sum())
    return Mask(candidate_mask, _unite_rows(mask.excluded))


def merge_members(snapshot: Snapshot, request: EncodedRequest, rule: str) -> tuple[Snapshot, EncodedRequest]:
    """Returns a snapshot whose model scores the group, and the request with the group as its only user."""
    if not isinstance(rule, str) or rule not in RULES:
        raise ListrecError(f"`group` must be {' or '.join(map(repr, RULES))}, got {rule!r:.80}")
    if not len(request.histories):
        raise ListrecError("`group` needs at least one member, but the request names none")
    group_request = request._replace(
        user_ids=pa.array([GROUP_ID], pa.large_string()),
        histories=_unite_histories(snapshot, request.histories),
        mask=_intersect_masks(request.mask),
    )
    if operations.scores_each_list(snapshot.model):
        model = _GroupModel.from_members(snapshot, request.histories, group_request.mask.to_dense()[0], rule)
        snapshot = dataclasses.replace(snapshot, model=model)
    return snapshot, group_request
