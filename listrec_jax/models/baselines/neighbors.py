"""Exact nearest neighbors among binary rows.

Similarities run over whole rows, with a missing entry as 0. Pearson's centers each row on its own mean, and
the adjusted cosine centers each column on its mean. A neighbor shares an entry with the query and has a
positive similarity. Equal float32 similarities go to the lower index.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array, vstack

from listrec_jax._internal import csr, parallel
from listrec_jax._internal.resources import check_size_limit

SIMILARITIES = ("cosine", "pearson", "adjusted_cosine")
MIN_SQUARED_NORM = 1e-12
# A dense query, whose product has more terms than this fraction of the rows, is compared with all rows.
MIN_DENSE_FRACTION = 1 / 8
MIN_DENSE_TERMS_PER_ENTRY = 256  # A dense comparison has a Python loop over the entries of the query.
MIN_INDICATOR_FRACTION = 1 / 64  # A column in more of the rows than this is added as a dense vector.
BLOCK_TERM_COUNT = 2**21  # Bounds the memory of one block of sparse queries.
MAX_COMPARISON_COUNT = 10**11  # Of one search. They are quadratic in the rows that share a column.
DENSE_BLOCK_SIZE = 256  # Dense queries that share their indicator vectors.


class RowStatistics(NamedTuple):
    """What the similarities need to know of each row, besides overlaps. All fields are float64."""

    sizes: np.ndarray  # The number of ones.
    offsets: np.ndarray  # With column means m, a·m − m·m / 2. The adjusted product is a·b less both offsets.
    inverse_norms: np.ndarray  # Of the centered row.

    def take_rows(self, rows: np.ndarray | int) -> Self:
        return type(self)(*(field[rows] for field in self))


def compute_row_statistics(rows: csr_array, column_means: np.ndarray, similarity: str) -> RowStatistics:
    sizes = csr.count_per_row(rows).astype(np.float64)
    offsets = rows @ column_means - column_means @ column_means / 2
    centering = {"cosine": 0, "pearson": sizes**2 / rows.shape[1], "adjusted_cosine": 2 * offsets}[similarity]
    return RowStatistics(sizes, offsets, np.maximum(sizes - centering, MIN_SQUARED_NORM) ** -0.5)


@dataclasses.dataclass(frozen=True, eq=False)
class NeighborIndex:
    """The rows among which neighbors are searched."""

    postings: csr_array  # [columns, rows] ones, the transpose of the indexed rows
    similarity: str
    column_means: np.ndarray
    statistics: RowStatistics

    @classmethod
    def from_rows(cls, rows: csr_array, similarity: str) -> Self:
        postings = rows.T.tocsr()
        column_means = csr.count_per_row(postings) / rows.shape[0]
        return cls(postings, similarity, column_means, compute_row_statistics(rows, column_means, similarity))

    @property
    def row_count(self) -> int:
        return self.postings.shape[1]

    def check_search_size(self, queries: csr_array, model_name: str, remedy: str) -> None:
        """Raises `UnsupportedError` if `queries` need more than `MAX_COMPARISON_COUNT` comparisons."""
        if queries.shape[0] * self.row_count <= MAX_COMPARISON_COUNT:
            return
        distinct_queries = queries[csr.group_equal_rows(queries)[0]]
        term_counts = distinct_queries @ csr.count_per_row(self.postings).astype(np.float64)
        comparison_count = int(np.minimum(term_counts, self.row_count).sum())
        check_size_limit(comparison_count, MAX_COMPARISON_COUNT, model_name, "comparisons of rows", remedy)

    def find_neighbors(self, queries: csr_array, own_indices: np.ndarray, neighbor_count: int) -> csr_array:
        """Returns [queries, indexed rows] with the similarities of each query's neighbors, largest first.

        Args:
            queries: [queries, columns] ones.
            own_indices: the indexed row that is the query itself and so no neighbor, or −1.
            neighbor_count: the most neighbors of one query.
        """
        # Equal queries share one search, which includes one extra result because each excludes itself.
        first_rows, groups = csr.group_equal_rows(queries)
        nearest = self._search_rows(
            csr.take_rows(queries, first_rows), min(neighbor_count + 1, self.row_count)
        )
        nearest = csr.take_rows(nearest, groups)
        nearest = csr.filter_entries(nearest, nearest.indices != csr.repeat_per_entry(nearest, own_indices))
        return csr.filter_entries(nearest, csr.get_entry_offsets(nearest) < neighbor_count)

    def _search_rows(self, queries: csr_array, count: int) -> csr_array:
        term_counts = queries @ csr.count_per_row(self.postings)
        min_dense_term_counts = MIN_DENSE_TERMS_PER_ENTRY * csr.count_per_row(queries).astype(np.int64)
        is_dense = term_counts > np.maximum(min_dense_term_counts, MIN_DENSE_FRACTION * self.row_count)
        if len(is_dense) == 1:
            return self._search_block(queries, count, is_dense=is_dense[0])
        order = np.argsort(is_dense, kind="stable")
        costs = np.where(is_dense, BLOCK_TERM_COUNT / DENSE_BLOCK_SIZE, term_counts)
        blocks = [
            rows[block]
            for rows in np.split(order, [np.count_nonzero(~is_dense)])
            for block in csr.split_by_cost(costs[rows], BLOCK_TERM_COUNT)
        ]
        results = parallel.map_in_threads(
            lambda rows: self._search_block(queries[rows], count, is_dense=is_dense[rows[0]]), blocks
        )
        return vstack(results, format="csr")[np.argsort(order)]

    def _search_block(self, queries: csr_array, count: int, *, is_dense: bool) -> csr_array:
        statistics = compute_row_statistics(queries, self.column_means, self.similarity)
        if is_dense:
            candidates = self._find_dense_candidates(queries, statistics, count)
        else:
            overlaps = queries @ self.postings
            similarities = self._compute_similarities(
                overlaps.data,
                statistics.take_rows(csr.get_entry_rows(overlaps)),
                self.statistics.take_rows(overlaps.indices),
            )
            candidates = csr.with_values(overlaps, similarities)
        return csr.select_top_per_row(csr.filter_entries(candidates, candidates.data > 0), count)

    def _find_dense_candidates(self, queries: csr_array, statistics: RowStatistics, count: int) -> csr_array:
        """Returns fewer than 2 · `count` similarities per query, which include its `count` largest."""
        columns, values = [], []
        for row, overlaps in enumerate(self._generate_overlaps(queries)):
            similarities = self._compute_similarities(overlaps, statistics.take_rows(row), self.statistics)
            similarities *= overlaps > 0
            threshold = np.partition(similarities, -count)[-count]
            above = np.flatnonzero(similarities > threshold)
            ties = np.flatnonzero(similarities == threshold)[:count]
            columns.append(np.concatenate([above, ties]))
            values.append(similarities[columns[-1]])
        counts = [len(row_columns) for row_columns in columns]
        return csr.build_csr(counts, np.concatenate(columns), self.row_count, np.concatenate(values))

    def _generate_overlaps(self, queries: csr_array) -> Iterator[np.ndarray]:
        """Yields the dense rows of `queries @ postings` one at a time, so that each stays in the cache."""

        @functools.cache
        def get_indicator(column: int) -> np.ndarray:
            indicator = np.zeros(self.row_count, np.uint8)
            indicator[csr.get_row(self.postings, column)[0]] = 1
            return indicator

        for row in range(queries.shape[0]):
            columns, _ = csr.get_row(queries, row)
            overlaps = np.zeros(self.row_count, np.min_scalar_type(len(columns)))
            for column in columns.tolist():
                posting, _ = csr.get_row(self.postings, column)
                if len(posting) > MIN_INDICATOR_FRACTION * self.row_count:
                    overlaps += get_indicator(column)
                else:
                    overlaps[posting] += 1
            yield overlaps

    def _compute_similarities(
        self, overlaps: np.ndarray, first: RowStatistics, second: RowStatistics
    ) -> np.ndarray:
        """Returns float32 similarities. Centering cancels most digits, so the arithmetic is in float64."""
        products = overlaps.astype(np.float64)
        if self.similarity == "pearson":
            products -= first.sizes * second.sizes / len(self.column_means)
        elif self.similarity == "adjusted_cosine":
            products -= first.offsets
            products -= second.offsets
        products *= first.inverse_norms
        products *= second.inverse_norms
        return products.astype(np.float32)
