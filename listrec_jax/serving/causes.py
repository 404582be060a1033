"""Orders the terms of a score by how much they raised a result above the other lists.

The lift of a term is its value for the result, less its mean over reference lists that span the catalog.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from listrec_jax.data.interactions import Feedback
from listrec_jax.models.explanations import HistoryTerms
from listrec_jax.serving.redaction import REDACTED_TERM, Redactor

REFERENCE_LIST_COUNT = 32
MIN_SOURCE_FRACTION = 0.25  # Of the largest lift among the items or lists. One with less is not a cause.
MIN_RELATIVE_LIFT = 1e-6  # Of the largest term. A smaller lift is rounding error.


class Cause(NamedTuple):
    kind: str  # "item", "list", or the name of a term that is neither.
    indices: np.ndarray | None = None  # The user's items or lists that raised the result, by falling lift.


class _SourceLifts(NamedTuple):
    """The public items or lists of a history."""

    indices: np.ndarray  # [sources]
    lifts: np.ndarray  # [results, sources], and 0 where the term itself is not positive


def select_reference_lists(data: Feedback) -> np.ndarray:
    """Returns nonempty lists at evenly spaced quantiles of popularity."""
    lists = data.tie_break_order[data.list_lengths[data.tie_break_order] > 0]
    count = min(REFERENCE_LIST_COUNT, len(lists))
    return lists[(2 * np.arange(count) + 1) * len(lists) // (2 * count)]


class CauseRanker:
    """The lifts of one user's results."""

    def __init__(
        self,
        terms: list[HistoryTerms],
        result_columns: np.ndarray,
        reference_columns: slice,
        redactor: Redactor,
    ) -> None:
        """Takes the terms of the results and of the reference lists, of which there may be none."""
        self._sources: dict[str, _SourceLifts] = {}
        self._lifts = {REDACTED_TERM: np.zeros(len(result_columns))}  # [results] by kind
        self._min_lift = MIN_RELATIVE_LIFT * max(
            (np.abs(term.values).max(initial=0) for term in terms), default=0
        )
        for kind, values, indices in terms:
            result_values, reference_values = values.T[result_columns], values.T[reference_columns]
            lifts = result_values - reference_values.sum(axis=0) / max(len(reference_values), 1)
            if indices is not None:
                is_public = ~redactor.find_private("user", kind, indices)
                self._lifts[REDACTED_TERM] += lifts[:, ~is_public].sum(axis=1)
                lifts = lifts[:, is_public]
                self._sources[kind] = _SourceLifts(
                    indices[is_public], lifts * (result_values[:, is_public] > 0)
                )
            self._lifts[kind] = self._lifts.get(kind, 0) + lifts.sum(axis=1)
        self._history_kinds = [REDACTED_TERM, *self._sources]
        self._history_lifts = np.sum([self._lifts[kind] for kind in self._history_kinds], axis=0)

    def iter_causes(self, result: int) -> Iterator[Cause]:
        """Yields the causes with a positive lift, the largest first.

        The history competes with the other terms as a whole, and then its items with its lists.
        """
        keys = [
            ((self._history_lifts if kind in self._history_kinds else lifts)[result], lifts[result], kind)
            for kind, lifts in self._lifts.items()
        ]
        for group_lift, lift, kind in sorted(keys, reverse=True):
            if min(group_lift, lift) <= self._min_lift:
                continue
            if kind not in self._sources:
                yield Cause(kind)
                continue
            indices, source_lifts = self._sources[kind]
            largest_lift = source_lifts[result].max()
            if largest_lift > 0:
                positions = np.flatnonzero(source_lifts[result] >= MIN_SOURCE_FRACTION * largest_lift)
                order = np.argsort(-source_lifts[result, positions], kind="stable")
                yield Cause(kind, indices[positions[order]])
