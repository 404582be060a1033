"""The terms into which a model can split its scores."""

from collections import defaultdict
from typing import Literal, NamedTuple

import numpy as np

from listrec_jax.types import Scalar

type Side = Literal["list", "user"]

POPULARITY_TERM = "popularity"  # The name of the terms that `Histories.popularity_weight` scales.
FRIENDS_TERM, PROFILE_TERM = "friends", "profile"  # Those of a user's friends, and of their attributes.


class Contribution(NamedTuple):
    """Additive terms of one score. The contributions of each side sum to the score."""

    side: Side  # Whether the terms are attributed to the list's contents or to the user's history.
    kind: str  # "item", "list", or the name of a term that is neither.
    values: np.ndarray
    indices: np.ndarray | None = None  # The item or list of each value.


class HistoryTerms(NamedTuple):
    """The user side of the contributions to several scores. All terms of a column sum to its score."""

    kind: str  # "item", "list", or the name of a term that is neither.
    values: np.ndarray  # [terms, lists]
    indices: np.ndarray | None = None  # The item or list of each row.

    def get_contribution(self, column: int) -> Contribution:
        return Contribution("user", self.kind, self.values[:, column], self.indices)


class TermReason(NamedTuple):
    """The reason for a cause that belongs to no item or list."""

    reason_type: str
    sentence: str


def make_term(side: Side, name: str, value: Scalar) -> Contribution:
    """Returns a contribution that belongs to no item or list."""
    return Contribution(side, name, np.reshape(value, 1))


def collect_history_terms(explanations: list[list[Contribution]]) -> list[HistoryTerms]:
    """Returns the user side of the contributions to several scores, as matrices."""
    by_kind = defaultdict(list)
    for column, contributions in enumerate(explanations):
        for side, kind, values, indices in contributions:
            if side == "user":
                keys = np.zeros(len(values), int) if indices is None else indices
                by_kind[kind, indices is not None].append((values, keys, np.full(len(values), column)))
    terms = []
    for (kind, has_indices), entries in by_kind.items():
        values, keys, columns = map(np.concatenate, zip(*entries, strict=True))
        indices, rows = np.unique(keys, return_inverse=True)
        matrix = np.zeros((len(indices), len(explanations)))
        np.add.at(matrix, (rows, columns), values)
        terms.append(HistoryTerms(kind, matrix, indices if has_indices else None))
    return terms


def merge_history_terms(terms: list[HistoryTerms]) -> list[HistoryTerms]:
    """Adds up the terms of the same item, list or name."""
    by_kind = defaultdict(list)
    for term in terms:
        by_kind[term.kind].append(term)
    return [HistoryTerms(kind, *_sum_by_index(group)) for kind, group in by_kind.items()]


def merge_contributions(contributions: list[Contribution]) -> list[Contribution]:
    """Adds up the terms of the same item, list or name, on each side."""
    by_kind = defaultdict(list)
    for term in contributions:
        by_kind[term.side, term.kind].append(term)
    return [Contribution(side, kind, *_sum_by_index(group)) for (side, kind), group in by_kind.items()]


def _sum_by_index(terms: list[HistoryTerms] | list[Contribution]) -> tuple[np.ndarray, np.ndarray | None]:
    if len(terms) == 1:
        return terms[0].values, terms[0].indices
    values = np.concatenate([term.values for term in terms])
    if not (all_indices := [term.indices for term in terms if term.indices is not None]):
        return values.sum(axis=0, keepdims=True), None
    indices, rows = np.unique(np.concatenate(all_indices), return_inverse=True)
    sums = np.zeros((len(indices), *values.shape[1:]))
    np.add.at(sums, rows, values)
    return sums, indices


def repeat_on_list_side(terms: list[HistoryTerms], name: str) -> list[list[Contribution]]:
    """Returns both sides of each score. The list side has popularity, and the rest as the term `name`."""
    explanations = []
    for column in range(terms[0].values.shape[1]):
        user_side = [term.get_contribution(column) for term in terms]
        popularity = sum(term.values.sum() for term in user_side if term.kind == POPULARITY_TERM)
        rest = sum(term.values.sum() for term in user_side if term.kind != POPULARITY_TERM)
        list_side = [make_term("list", name, rest)]
        if any(term.kind == POPULARITY_TERM for term in terms):
            list_side.append(make_term("list", POPULARITY_TERM, popularity))
        explanations.append(list_side + user_side)
    return explanations
