"""rel(u, t) = [u consumed t] + topics(t) · topics(u) (equation 3.5), on each user's relevant items."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Feedback, Histories
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Scores
from listrec_jax.retrieval.top_k import rank_top_k

TOPIC_SCALE = 4096  # Topic fractions are multiples of 1/4096, so float32 sums of their products are exact.
MIN_AGGREGATED_LENGTH = 512  # A shorter followed list is cheaper to expand than to aggregate.
MIN_DENSE_FRACTION = 1 / 32  # From this fraction of consumed items, a dense product is faster than a gather.


def quantize_topics(fractions: np.ndarray) -> np.ndarray:
    """Returns topic fractions in whole units of 1 / `TOPIC_SCALE`, as float32."""
    return np.floor(fractions * TOPIC_SCALE).astype(np.float32)


class Relevance(NamedTuple):
    """The relevant items of some users."""

    values: csr_array  # [users, items] rel(u, t), without items that cannot add to an eligible list's gain
    upper_bounds: np.ndarray  # [users] at least Σ rel(u, t) over all relevant items that are in a list
    user_topics: np.ndarray  # [users, topics] topics(u), in the units of `quantize_topics`

    def take_rows(self, rows: np.ndarray) -> "Relevance":
        """Returns the relevance for the users at `rows`."""
        return Relevance(csr.take_rows(self.values, rows), self.upper_bounds[rows], self.user_topics[rows])


@dataclasses.dataclass(frozen=True, eq=False)
class RelevanceModel:
    """Computes relevance without expanding a long list for each of its followers.

    Where a user's items derive from their lists, an *exclusive* item, which only one list contains, cannot
    add to a gain if that list is excluded for the user. Such items enter only through per-list sums.
    """

    data: Feedback
    item_topics: np.ndarray  # [items, topics] from `quantize_topics`; no columns without text
    other_count: int  # The number of relevant items beyond those consumed.

    def estimate_item_counts(self, histories: Histories, mask: Mask) -> np.ndarray:
        """Returns an upper bound on the entries that `compute_relevance` builds for each user."""
        counts = csr.count_per_row(histories.items) + self.other_count
        counts = counts + histories.lists @ self.data.list_lengths * self.data.uses_derived_items(histories)
        aggregated = self._find_aggregated_lists(histories, mask)
        return (
            counts if aggregated is None else counts - aggregated @ csr.count_per_row(self._exclusive_items)
        )

    def compute_relevance(self, histories: Histories, mask: Mask | None = None) -> Relevance:
        """Returns rel(u, t) on each user's consumed items and the `other_count` most relevant others."""
        aggregated = None if mask is None else self._find_aggregated_lists(histories, mask)
        if aggregated is None:
            consumed = self.data.get_history_items(histories)
        else:
            other_lists = csr_array(histories.lists - aggregated)
            consumed = self.data.get_history_items(dataclasses.replace(histories, lists=other_lists))
            consumed = csr.to_binary(consumed + aggregated @ self._shared_items)

        user_topics = self._compute_user_topics(consumed, aggregated)
        values = (
            self._add_topic_relevance(consumed, user_topics, aggregated)
            if self.item_topics.size
            else consumed
        )
        values = csr.filter_entries(values, self.list_counts[values.indices] > 0)
        upper_bounds = csr.with_values(values, np.ceil(values.data, dtype=np.float64)).sum(axis=1)
        if aggregated is not None:
            upper_bounds += aggregated @ self._exclusive_upper_bounds
        return Relevance(values, upper_bounds, user_topics)

    def compute_list_affinities(self, user_topics: np.ndarray) -> np.ndarray:
        """Returns [lists] for one user: topics(t) · topics(u), summed exactly over each list's items."""
        return self._list_topic_sums @ user_topics.astype(np.float64)

    def _find_aggregated_lists(self, histories: Histories, mask: Mask) -> csr_array | None:
        """Returns [users, lists] ones for the lists whose exclusive items are not expanded, or None."""
        lists = histories.lists
        is_eligible_user = self.data.uses_derived_items(histories) & (csr.count_per_row(histories.items) == 0)
        is_long = self.data.list_lengths[lists.indices] >= MIN_AGGREGATED_LENGTH
        is_aggregated = is_long & csr.repeat_per_entry(lists, is_eligible_user)
        if not is_aggregated.any() or self.other_count >= self.data.item_count:
            return None
        aggregated = csr.filter_entries(lists, is_aggregated).multiply(mask.excluded).tocsr()
        return csr.to_binary(aggregated) if aggregated.nnz else None

    def _compute_user_topics(self, consumed: csr_array, aggregated: csr_array | None) -> np.ndarray:
        topic_sums = consumed @ self.item_topics
        item_counts = csr.count_per_row(consumed)
        if aggregated is not None:
            topic_sums += aggregated @ self._exclusive_topic_sums
            item_counts = item_counts + aggregated @ csr.count_per_row(self._exclusive_items)
        return topic_sums // np.maximum(item_counts, 1).astype(np.float32)[:, None]

    def _add_topic_relevance(
        self, consumed: csr_array, user_topics: np.ndarray, aggregated: csr_array | None
    ) -> csr_array:
        """Returns rel(u, t) on the consumed items and the most relevant others."""
        scale = np.float32(TOPIC_SCALE**2)
        if self.other_count >= self.data.item_count:
            return csr_array(user_topics @ self.item_topics.T / scale + consumed)
        if consumed.nnz > MIN_DENSE_FRACTION * np.prod(consumed.shape):
            affinities = (user_topics @ self.item_topics.T)[csr.get_entry_rows(consumed), consumed.indices]
        else:
            affinities = np.vecdot(
                csr.repeat_per_entry(consumed, user_topics), self.item_topics[consumed.indices]
            )
        values = csr.with_values(consumed, affinities / scale + 1)
        return (
            values + self._find_other_items(user_topics, consumed, aggregated) if self.other_count else values
        )

    def _find_other_items(
        self, user_topics: np.ndarray, consumed: csr_array, aggregated: csr_array | None
    ) -> csr_array:
        """Returns rel(u, t) on each user's `other_count` most relevant items among those not consumed."""
        scores = Scores(user_topics, self.item_topics)
        if aggregated is not None:
            scores = scores._replace(local=lambda rows: self._mask_exclusive_items(aggregated[rows]))
        item_count = self.data.item_count
        mask = Mask(np.ones(item_count, bool), consumed)
        top = rank_top_k(scores, mask, np.arange(item_count, dtype=np.int32), self.other_count)
        is_relevant = (top.lists != PADDING_INDEX) & (top.scores > 0)
        values = top.scores[is_relevant] / TOPIC_SCALE**2
        return csr.build_csr(
            is_relevant.sum(axis=1), top.lists[is_relevant], item_count, values
        ).sorted_indices()

    def _mask_exclusive_items(self, lists: csr_array) -> np.ndarray:
        """Returns [users, items]: a huge penalty for the exclusive items of `lists` [users, lists]."""
        counts = csr.expand_product_terms(lists, self._exclusive_items).toarray()
        return np.where(counts > 0, np.finfo(np.float32).min / 2, np.float32(0))

    @functools.cached_property
    def list_counts(self) -> np.ndarray:
        """[items] the number of lists that contain each item."""
        return csr.count_per_column(self.data.item_positions)

    @functools.cached_property
    def _list_topic_sums(self) -> np.ndarray:
        return self.data.list_items @ self.item_topics.astype(np.float64)

    @functools.cached_property
    def _exclusive_items(self) -> csr_array:
        """[lists, items] ones for the items that no other list contains."""
        list_items = self.data.list_items
        return csr.filter_entries(list_items, self.list_counts[list_items.indices] == 1)

    @functools.cached_property
    def _shared_items(self) -> csr_array:
        """[lists, items] ones for the items that another list contains too."""
        list_items = self.data.list_items
        return csr.filter_entries(list_items, self.list_counts[list_items.indices] > 1)

    @functools.cached_property
    def _exclusive_topic_sums(self) -> np.ndarray:
        """[lists, topics] summed over each list's exclusive items."""
        return self._exclusive_items @ self.item_topics

    @functools.cached_property
    def _exclusive_upper_bounds(self) -> np.ndarray:
        """[lists] Σ ⌈rel⌉ over a list's exclusive items, if consumed: 2 for an item with topics, else 1."""
        return self._exclusive_items @ (1.0 + self.item_topics.any(axis=1))
