"""User kNN and item kNN for ratings. Neighbors are found at prediction time, so no array is quadratic.

user kNN:  mean_u + Σ_v sim(u, v) (r_vi − mean_v) / Σ_v sim(u, v)      over the nearest raters of i
item kNN:  b_ui + Σ_j sim(i, j) (r_uj − b_uj) / Σ_j sim(i, j)          over the nearest items that u rated

b_ui is μ + b_u + b_i. A neighbor has a positive similarity.
"""

import dataclasses
import functools
from typing import Annotated, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.resources import check_memory, check_size_limit
from listrec_jax._internal.schema import Setting
from listrec_jax.data.dataset import Pairs
from listrec_jax.models.hyperparameters import ModelConfig, SearchSpace
from listrec_jax.models.ratings.base import BiasParams, RatingModel, take_known_rows

MAX_TERM_COUNT = 2**21  # The pairs of ratings in one thread's block of similarities.
MAX_NEIGHBOR_COUNT = 2**25  # The similarities in memory at once.
BYTES_PER_NEIGHBOR = 24
MAX_TOTAL_TERM_COUNT = 2 * 10**10  # The pairs of ratings in the similarities of all rows.
MAX_CANDIDATE_COUNT = 2**22  # The candidate neighbors in memory at once.
MIN_VARIANCE_FRACTION = 1e-5  # Of a sum of squares. A smaller variance is rounding error.

NeighborCount = Annotated[int, Setting("Nearest neighbors that count toward a prediction.", minimum=1)]
Shrinkage = Annotated[
    float, Setting("A similarity over n common ratings is multiplied by n / (n + shrinkage).")
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserKnnRatingsConfig(ModelConfig):
    similarity: Annotated[str, Setting("Similarity on co-rated items.", choices=("cosine", "pearson"))] = (
        "pearson"
    )
    neighbours: NeighborCount = 40
    shrinkage: Shrinkage = 100.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ItemKnnRatingsConfig(ModelConfig):
    similarity: Annotated[
        str,
        Setting(
            "Similarity of the residuals or, if adjusted, of the ratings less each rater's mean.",
            choices=("cosine", "pearson", "adjusted_cosine"),
        ),
    ] = "cosine"
    neighbours: NeighborCount = 40
    shrinkage: Shrinkage = 100.0


type KnnRatingsConfig = UserKnnRatingsConfig | ItemKnnRatingsConfig


def _multiply_sorted(left: csr_array, right: csr_array) -> csr_array:
    """Returns `left @ right` with sorted columns. Two transpositions sort faster than `sort_indices`."""
    return (left @ right).tocsc().tocsr()


class Neighborhood(NamedTuple):
    """Rows are the users for user kNN, and the items for item kNN."""

    values: csr_array  # [rows, columns] on which rows are compared
    transposed_values: csr_array
    residuals: csr_array  # [columns, rows] what the neighbors contribute
    term_counts: np.ndarray  # [rows] the pairs of ratings in a row's similarities to all rows
    config: KnnRatingsConfig

    @classmethod
    def from_values(
        cls, values: csr_array, transposed_values: csr_array, residuals: csr_array, config: KnnRatingsConfig
    ) -> Self:
        term_counts = csr.to_binary(values) @ csr.count_per_row(transposed_values)
        term_count, unit = int(term_counts.sum()), "pairs of ratings to compare"
        check_size_limit(term_count, MAX_TOTAL_TERM_COUNT, "kNN for ratings", unit, "use als or fm")
        return cls(values, transposed_values, residuals, term_counts, config)

    def find_neighbors(self, rows: np.ndarray) -> csr_array:
        """Returns [len(rows), all rows]: the positive similarities to other rows."""
        return csr.build_in_blocks(
            lambda block: self._find_block_neighbors(rows[block]), self.term_counts[rows], MAX_TERM_COUNT
        )

    def _find_block_neighbors(self, rows: np.ndarray) -> csr_array:
        left = self.values[rows]
        used_columns, columns = np.unique(left.indices, return_inverse=True)
        right = self.transposed_values[used_columns]
        left = csr.build_csr(csr.count_per_row(left), columns, right.shape[0], left.data)
        common = _multiply_sorted(csr.to_binary(left), csr.to_binary(right))

        def sum_terms(left_power: int, right_power: int) -> np.ndarray:
            """Returns, for each entry of `common`, a sum over the columns that both rows have."""
            sums = _multiply_sorted(
                csr.with_values(left, left.data**left_power), csr.with_values(right, right.data**right_power)
            )
            # A sparse product drops a sum of 0. The imaginary part keeps every entry of `common`.
            return (sums + 1j * common).data.real

        counts, products, squares = common.data, sum_terms(1, 1), [sum_terms(2, 0), sum_terms(0, 2)]
        if self.config.similarity == "pearson":
            sums = [sum_terms(1, 0), sum_terms(0, 1)]
            products -= sums[0] * sums[1] / counts
            for square, total in zip(squares, sums, strict=True):
                variance = square - total**2 / counts
                square[:] = variance * (variance > MIN_VARIANCE_FRACTION * square)
        divisors = np.sqrt(squares[0]) * np.sqrt(squares[1]) * (counts + np.float32(self.config.shrinkage))
        similarities = np.divide(products * counts, divisors, out=np.zeros_like(counts), where=divisors > 0)
        is_neighbor = (similarities > 0) & (common.indices != csr.repeat_per_entry(common, rows))
        return csr.filter_entries(csr.with_values(common, similarities), is_neighbor)

    def compute_similarities(self, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
        """Returns the similarity of each pair of rows, or 0 if they are not neighbors."""
        is_present = [
            np.bincount(rows, minlength=len(self.term_counts)) > 0 for rows in (first_rows, second_rows)
        ]
        first_cost, second_cost = (self.term_counts @ flags for flags in is_present)
        if second_cost < first_cost:
            first_rows, second_rows, is_present = second_rows, first_rows, is_present[::-1]
        distinct_rows, indices = np.flatnonzero(is_present[0]), (np.cumsum(is_present[0]) - 1)[first_rows]
        similarities = np.zeros(len(first_rows), np.float32)
        for block in csr.split_by_cost(self.max_neighbor_counts[distinct_rows], MAX_NEIGHBOR_COUNT):
            pairs = np.flatnonzero((block.start <= indices) & (indices < block.stop))
            neighbors = self.find_neighbors(distinct_rows[block])
            similarities[pairs] = neighbors[indices[pairs] - block.start, second_rows[pairs]]
        return similarities

    @property
    def max_neighbor_counts(self) -> np.ndarray:
        return np.minimum(self.term_counts, len(self.term_counts))

    def average_all_residuals(self, columns: np.ndarray) -> np.ndarray:
        """Returns [len(columns), all rows], equal to `average_residuals` of every pair.

        Only the neighbors of the rows that have a residual in a column can have a nonzero mean there.
        """
        residuals, means = self.residuals[columns], np.zeros((len(columns), self.values.shape[0]), np.float32)
        costs = csr.to_binary(residuals) @ self.max_neighbor_counts
        for block in csr.split_by_cost(costs, MAX_NEIGHBOR_COUNT):
            distinct_rows = np.unique(residuals[block].indices)
            neighbor_count = self.max_neighbor_counts[distinct_rows].sum()
            check_memory(BYTES_PER_NEIGHBOR * neighbor_count, f"comparing {len(distinct_rows):,} rated items")
            neighbors = self.find_neighbors(distinct_rows)
            for index in range(block.start, block.stop):
                rows, values = csr.get_row(residuals, index)
                weights = neighbors[np.searchsorted(distinct_rows, rows)].T.tocsr()
                if len(rows) > self.config.neighbours:
                    weights = csr.select_top_per_row(weights, self.config.neighbours)
                means[index] = weights @ values / np.maximum(weights @ np.ones_like(values), csr.MIN_NORM)
        return means

    def average_residuals(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns the weighted mean residual of each pair's neighbors, or 0 if it has none."""
        means = np.zeros(len(rows), np.float32)
        known_pairs = np.flatnonzero((rows >= 0) & (columns >= 0))
        known_pairs = known_pairs[np.argsort(rows[known_pairs], kind="stable")]
        costs = csr.count_per_row(self.residuals)[columns[known_pairs]]
        for block in csr.split_by_cost(costs, MAX_CANDIDATE_COUNT):
            pairs = known_pairs[block]
            candidates = self.residuals[columns[pairs]]
            own_rows = csr.repeat_per_entry(candidates, rows[pairs])
            similarities = self.compute_similarities(own_rows, candidates.indices)
            # Columns are offsets within a row, so that the selection can look up its residuals.
            width = int(costs[block].max()) + 1
            offsets = csr.get_entry_offsets(candidates)
            weights = csr.build_csr(csr.count_per_row(candidates), offsets, width, similarities)
            nearest = csr.select_top_per_row(
                csr.filter_entries(weights, similarities > 0), self.config.neighbours
            )
            residuals = candidates.data[
                csr.repeat_per_entry(nearest, candidates.indptr[:-1]) + nearest.indices
            ]
            totals = csr.with_values(nearest, nearest.data * residuals).sum(axis=1)
            means[pairs] = totals / np.maximum(nearest.sum(axis=1), csr.MIN_NORM)
        return means


class KnnTables(NamedTuple):
    biases: BiasParams
    neighborhood: Neighborhood


@dataclasses.dataclass(frozen=True, eq=False)
class _RatingKnn[Config: ModelConfig](RatingModel[Config]):
    @functools.cached_property
    def user_means(self) -> np.ndarray:
        return (self.ratings.sum(axis=1) / np.maximum(csr.count_per_row(self.ratings), 1)).astype(np.float32)

    @functools.cached_property
    def centered_ratings(self) -> csr_array:
        """[users, items] the ratings less each user's mean."""
        return csr.with_values(self.ratings, self.ratings.data - self.user_means[self.rated_pairs.users])


@dataclasses.dataclass(frozen=True, eq=False)
class UserKnnRatings(_RatingKnn[UserKnnRatingsConfig]):
    name = "user_knn_ratings"
    replaces = "user_knn"
    config_class = UserKnnRatingsConfig
    search_space = SearchSpace(
        grid={"similarity": ("cosine", "pearson")},
        ranges={"neighbours": (10, 200), "shrinkage": (10.0, 500.0)},
    )

    def prepare_state(self, state: BiasParams) -> KnnTables:
        residuals = self.centered_ratings.T.tocsr()
        if self.config.similarity == "pearson":
            # Pearson's correlation is invariant to the centering, which reduces its rounding error.
            values, transposed_values = self.centered_ratings, residuals
        else:
            values, transposed_values = self.ratings, self.ratings.T.tocsr()
        return KnnTables(state, Neighborhood.from_values(values, transposed_values, residuals, self.config))

    def compute_ratings(self, state: KnnTables, pairs: Pairs) -> np.ndarray:
        has_ratings = self.has_ratings(pairs.users)
        has_ratings &= take_known_rows(self.data.popularity, pairs.targets) > 0
        residuals = state.neighborhood.average_residuals(pairs.users, pairs.targets)
        return np.where(has_ratings, self.user_means[pairs.users] + residuals, state.biases.sum_biases(pairs))


@dataclasses.dataclass(frozen=True, eq=False)
class ItemKnnRatings(_RatingKnn[ItemKnnRatingsConfig]):
    name = "item_knn_ratings"
    replaces = "list_knn"
    config_class = ItemKnnRatingsConfig
    search_space = SearchSpace(
        grid={"similarity": ("cosine", "pearson")},
        ranges={"neighbours": (10, 200), "shrinkage": (10.0, 500.0)},
    )

    def prepare_state(self, state: BiasParams) -> KnnTables:
        residuals = csr.with_values(self.ratings, self.ratings.data - state.sum_biases(self.rated_pairs))
        values = self.centered_ratings if self.config.similarity == "adjusted_cosine" else residuals
        return KnnTables(state, Neighborhood.from_values(values.T.tocsr(), values, residuals, self.config))

    def compute_ratings(self, state: KnnTables, pairs: Pairs) -> np.ndarray:
        residuals = state.neighborhood.average_residuals(pairs.targets, pairs.users)
        return state.biases.sum_biases(pairs) + residuals

    def compute_all_ratings(self, state: KnnTables, users: np.ndarray) -> np.ndarray:
        biases = state.biases.sum_biases(Pairs(users[:, None], np.arange(self.data.list_count)))
        return biases + state.neighborhood.average_all_residuals(users)
