"""Orders the terms of a score by how much they raised a result above the other lists.

The lift of a term is its value for the result, less its mean over reference lists that span the catalog.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from listrec_jax.data.interactions import Feedback
from listrec_jax.models.explanations import POPULARITY_TERM, HistoryTerms
from listrec_jax.serving.redaction import REDACTED_TERM, Redactor

REFERENCE_LIST_COUNT = 32
MAX_SOURCE_COUNT = 8  # The items, and the lists, of a history that are tried as the cause of one result.
MAX_REASON_IDS = 3
MIN_SOURCE_FRACTION = 0.25  # Of the lift of the first id of a reason. An id with less is not named with it.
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
    lists = data.ranked_nonempty_lists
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

    def iter_causes(self, result: int) -> Iterator[Cause]:
        """Yields the causes with a positive lift: the personal ones, largest first, and then popularity.

        The public history counts with its largest entry, if that is more than the sum of its kind.
        """
        lifts = {kind: values[result] for kind, values in self._lifts.items()}
        for kind, sources in self._sources.items():
            lifts[kind] = max(lifts[kind], sources.lifts[result].max(initial=0))
        for kind in sorted(lifts, key=lambda kind: (kind == POPULARITY_TERM, -lifts[kind], kind)):
            if lifts[kind] <= self._min_lift:
                continue
            if kind not in self._sources:
                yield Cause(kind)
                continue
            indices, source_lifts = self._sources[kind].indices, self._sources[kind].lifts[result]
            positions = np.argsort(-source_lifts, kind="stable")[:MAX_SOURCE_COUNT]
            positions = positions[source_lifts[positions] > self._min_lift]
            for rank, position in enumerate(positions.tolist()):
                others = positions[rank : rank + MAX_REASON_IDS]
                yield Cause(
                    kind,
                    indices[others[source_lifts[others] >= MIN_SOURCE_FRACTION * source_lifts[position]]],
                )
