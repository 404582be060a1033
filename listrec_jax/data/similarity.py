"""The similarity of two lists: a weighted mean of the cosines of their items, words and followers.

Each feature is weighted by the square of its inverse document frequency over the lists, which keeps lists
of bestsellers from being similar to everything. Lists that share no feature have no similarity.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array, hstack

from listrec_jax._internal import csr
from listrec_jax.data.text import MAX_DOCUMENT_FRACTION, MIN_DOCUMENTS_TO_PRUNE

TOTAL_TERM_COUNT = 2**29  # The product terms of the first stage, if every list is a query.
MIN_TERMS_PER_QUERY = 2**12
MAX_RARE_FREQUENCY = 32  # The first stage uses every feature that at most this many lists have.
SHORTLIST_SIZE = 50  # Candidates beyond `k` that the second stage scores.
BLOCK_TERM_COUNT = 2**21
MIN_QUERIES_TO_FILTER = 256  # For fewer, removing other lists from the postings takes longer than it saves.


class FeatureKind(NamedTuple):
    weight: float
    shrinkage: float  # Typical features added to each norm, so that a cosine of few features is low.
    max_list_fraction: float  # A feature of more of the lists is no evidence.


ITEMS = FeatureKind(weight=1.0, shrinkage=0.0, max_list_fraction=0.5)
WORDS = FeatureKind(weight=0.3, shrinkage=0.0, max_list_fraction=MAX_DOCUMENT_FRACTION)
FOLLOWERS = FeatureKind(weight=1.25, shrinkage=4.0, max_list_fraction=0.5)


class _Candidates(NamedTuple):
    mask: np.ndarray  # [positions]
    postings: csr_array  # [features, positions], with at least the entries of the candidates

    def count_postings(self, features: np.ndarray) -> np.ndarray:
        return (self.postings.indptr[features + 1] - self.postings.indptr[features]).astype(np.int64)


class _FeatureWeights(NamedTuple):
    """Converts the features of one kind to their part of a list's vector."""

    features: np.ndarray  # The sorted columns that any list has.
    weights: np.ndarray  # [features + 1] 0 for a frequent one. The last is for a feature that no list has.
    added_norm: float  # Squared; see `FeatureKind.shrinkage`.
    scale: float

    @classmethod
    def from_matrix(cls, matrix: csr_array, kind: FeatureKind, total_weight: float) -> Self:
        features, frequencies = np.unique(matrix.indices, return_counts=True)
        is_used = frequencies <= max(kind.max_list_fraction * matrix.shape[0], MIN_DOCUMENTS_TO_PRUNE)
        weights = np.log1p(matrix.shape[0] * csr.compute_inverse_power(np.append(frequencies, 1))) ** 2
        weights[:-1] *= is_used
        mean_square = frequencies @ weights[:-1] ** 2 / max(frequencies @ is_used, 1)
        return cls(features, weights, kind.shrinkage * mean_square, (kind.weight / total_weight) ** 0.5)

    def weight_rows(self, matrix: csr_array) -> csr_array:
        """Returns [rows, features + 1], with rows of a length of at most `scale`."""
        columns = np.searchsorted(self.features, matrix.indices)
        columns[self.features.take(columns, mode="clip") != matrix.indices] = len(self.features)
        rows = csr.build_csr(csr.count_per_row(matrix), columns, len(self.weights), self.weights[columns])
        rows = csr.filter_entries(rows, rows.data > 0)
        squared_norms = _compute_squared_norms(rows) + self.added_norm
        return csr.scale_entries(rows, rows=self.scale * np.maximum(squared_norms, csr.MIN_NORM) ** -0.5)


def _compute_squared_norms(rows: csr_array) -> np.ndarray:
    return np.bincount(csr.get_entry_rows(rows), rows.data**2, rows.shape[0])


@dataclasses.dataclass(frozen=True, eq=False)
class SimilarityIndex:
    """Searches in two stages, so that frequent features do not make the cost quadratic.

    The first stage scores by a query's rarest features, up to a number of product terms. If that leaves out
    features, the second adds their terms for a shortlist. Returned similarities are always exact, and a
    query's results do not depend on the other queries of the call.
    """

    vectors: csr_array  # [lists, features], with the features in order of rising frequency
    order: np.ndarray  # [lists] the tie-break order; the columns of the matrices below follow it
    postings: csr_array  # [features, positions in `order`]
    kinds: dict[int, _FeatureWeights]  # By the index of the kind in `from_features`, if any list has one.
    feature_ranks: np.ndarray  # The column of `vectors` of each column of the kinds.

    @classmethod
    def from_features(cls, features: Sequence[tuple[csr_array, FeatureKind]], order: np.ndarray) -> Self:
        """Takes [lists, features] ones of each kind. The weights are normalized over the kinds with any."""
        total_weight = sum(kind.weight for matrix, kind in features if matrix.nnz)
        kinds = {
            index: _FeatureWeights.from_matrix(matrix, kind, total_weight)
            for index, (matrix, kind) in enumerate(features)
            if matrix.nnz
        }
        vectors = hstack(
            [kind.weight_rows(features[index][0]) for index, kind in kinds.items()], format="csr"
        )
        postings = vectors[order].T.tocsr()
        feature_order = np.argsort(csr.count_per_row(postings), kind="stable")
        postings = postings[feature_order]
        return cls(postings.T.tocsr()[np.argsort(order)], order, postings, kinds, np.argsort(feature_order))

    @functools.cached_property
    def _frequencies(self) -> np.ndarray:
        return csr.count_per_row(self.postings).astype(np.int64)

    @functools.cached_property
    def _frequent_vectors(self) -> csr_array:
        """[positions, features] the entries that the first stage may leave out."""
        is_frequent = self._frequencies[self.vectors.indices] > MAX_RARE_FREQUENCY
        return csr.filter_entries(self.vectors, is_frequent)[self.order]

    def find_similar(
        self, lists: np.ndarray, candidate_mask: np.ndarray, excluded: csr_array, k: int
    ) -> csr_array:
        """Returns [queries, lists] with each query's `k` largest positive similarities, largest first.

        Args:
            lists: [queries] list indices.
            candidate_mask: [lists] the lists that may be returned.
            excluded: [queries, lists] further lists not to return.
            k: The maximum number of results for each query.
        """
        return self._search_queries(csr.take_rows(self.vectors, lists), candidate_mask, excluded, k)

    def find_similar_to_new(
        self, features: Sequence[csr_array], candidate_mask: np.ndarray, k: int
    ) -> csr_array:
        """Like `find_similar`, for lists that are not in the index, given their features of each kind.

        A similarity is relative to the list's with itself, so that a copy without a title still has 1.
        """
        blocks = [kind.weight_rows(features[index]) for index, kind in self.kinds.items()]
        self_similarities = np.maximum(sum(map(_compute_squared_norms, blocks)), csr.MIN_NORM)
        rows = csr.scale_entries(hstack(blocks, format="csr"), rows=1 / self_similarities)
        queries = csr.build_csr(
            csr.count_per_row(rows), self.feature_ranks[rows.indices], rows.shape[1], rows.data
        )
        queries = csr.filter_entries(queries, self._frequencies[queries.indices] > 0).sorted_indices()
        return self._search_queries(
            queries, candidate_mask, csr.make_empty(rows.shape[0], len(self.order)), k
        )

    def _search_queries(
        self, queries: csr_array, candidate_mask: np.ndarray, excluded: csr_array, k: int
    ) -> csr_array:
        is_candidate = candidate_mask[self.order]
        if excluded.nnz:
            excluded = csr.to_binary(excluded[:, self.order])
        term_limit = max(TOTAL_TERM_COUNT // len(self.order), MIN_TERMS_PER_QUERY)
        postings = self.postings
        if queries.shape[0] >= MIN_QUERIES_TO_FILTER and not is_candidate.all():
            postings = csr.filter_entries(postings, is_candidate[postings.indices])
        nearest = self._search_rows(queries, _Candidates(is_candidate, postings), excluded, k, term_limit)
        return csr.build_csr(
            csr.count_per_row(nearest), self.order[nearest.indices], len(self.order), nearest.data
        )

    def _search_rows(
        self, queries: csr_array, candidates: _Candidates, excluded: csr_array, k: int, term_limit: int
    ) -> csr_array:
        """A query that gets fewer than `k` results is searched again with a higher `term_limit`."""
        frequencies = self._frequencies[queries.indices]
        term_totals = np.cumulative_sum(frequencies, include_initial=True)
        earlier_terms = term_totals[:-1] - csr.repeat_per_entry(queries, term_totals[queries.indptr[:-1]])
        is_used = (earlier_terms + frequencies <= term_limit) | (frequencies <= MAX_RARE_FREQUENCY)
        is_used |= earlier_terms == 0
        used, deferred = csr.filter_entries(queries, is_used), csr.filter_entries(queries, ~is_used)

        def search_block(block: slice) -> csr_array:
            products = used[block] @ candidates.postings
            products = csr.filter_entries(products, candidates.mask[products.indices])
            products = products - products.multiply(excluded[block])
            if not deferred[block].nnz:
                return csr.select_top_per_row(products, k)
            shortlist = csr.select_top_per_row(products, k + SHORTLIST_SIZE)
            nearest = csr.select_top_per_row(self._add_deferred_terms(shortlist, deferred[block]), k)
            short_rows = np.flatnonzero(
                (csr.count_per_row(nearest) < k) & (csr.count_per_row(deferred[block]) > 0)
            )
            if not len(short_rows):
                return nearest
            rows = block.start + short_rows
            repeated = self._search_rows(queries[rows], candidates, excluded[rows], k, 4 * term_limit)
            return csr.replace_rows(nearest, short_rows, repeated)

        costs = csr.with_values(used, candidates.count_postings(used.indices)).sum(axis=1) + k
        return csr.build_in_blocks(search_block, costs, BLOCK_TERM_COUNT)

    def _add_deferred_terms(self, shortlist: csr_array, deferred: csr_array) -> csr_array:
        rows, positions = csr.get_entry_rows(shortlist), shortlist.indices
        deferred_counts = csr.count_per_row(deferred)
        entries = np.flatnonzero(deferred_counts[rows])
        costs = deferred_counts[rows[entries]] + csr.count_per_row(self._frequent_vectors)[positions[entries]]
        values = shortlist.data.copy()
        for block in csr.split_by_cost(costs, BLOCK_TERM_COUNT):
            pairs = entries[block]
            values[pairs] += (
                deferred[rows[pairs]].multiply(self._frequent_vectors[positions[pairs]]).sum(axis=1)
            )
        return csr.with_values(shortlist, values)
