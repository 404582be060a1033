"""A factorization machine over the user, the item and the item's features.

    w_0 + Σ_j w_j x_j + Σ_{j<k} (v_j·v_k) x_j x_k

The terms without the user depend on the item alone, and the user meets the item and its features as one sum
of vectors. The solver fits these two totals for each item, with a prior that is linear in the features.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.arrays import normalize_vectors
from listrec_jax._internal.caching import cache_last_result
from listrec_jax._internal.schema import Setting
from listrec_jax.data.features import AttributeEncoder, Attributes, hash_attributes, override_attributes
from listrec_jax.data.interactions import Histories
from listrec_jax.data.profiles import Profiles
from listrec_jax.models.attribute_map import AttributeMap
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.ratings import solver
from listrec_jax.models.ratings.factorization import FactorConfig, FactorModel, FactorParams
from listrec_jax.types import Key

POWER_ITERATION_COUNT = 4
MIN_ROWS_PER_FEATURE, MAX_ATTRIBUTE_FEATURE_COUNT = 10, 64
WORD_VALUE, LOG_COUNT_SCALE = 0.5, 1 / 3  # They give the features similar norms.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FmRatingsConfig(FactorConfig):
    words: Annotated[int, Setting("The most frequent words of the item text that are features.")] = 32
    rank: Annotated[int, Setting("Features of an item from the SVD of who rated it.")] = 24


def select_frequent_columns(features: csr_array, count: int) -> np.ndarray:
    """Returns, as a dense array, up to `count` columns with the most entries."""
    entry_counts = csr.count_per_column(features)
    columns = np.argsort(-entry_counts, kind="stable")[:count]
    return features[:, columns[entry_counts[columns] >= MIN_ROWS_PER_FEATURE]].toarray()


def encode_frequent_values(attributes: Attributes, row_count: int) -> np.ndarray:
    features = AttributeEncoder.from_attributes(attributes).encode_attributes(attributes, row_count)
    return select_frequent_columns(features, MAX_ATTRIBUTE_FEATURE_COUNT)


class FeatureTerms(NamedTuple):
    item_features: np.ndarray  # x, [items, features]
    feature_weights: np.ndarray  # w, [features]
    feature_embeddings: np.ndarray  # v, [features, dim]

    def compute_item_terms(self, item_embeddings: np.ndarray) -> np.ndarray:
        """Returns [items] the features' weights, and their products with each other and with the item."""
        sums = self.item_features @ self.feature_embeddings
        squares = self.item_features**2 @ np.vecdot(self.feature_embeddings, self.feature_embeddings)
        products = np.vecdot(item_embeddings, sums) + (np.vecdot(sums, sums) - squares) / 2
        return self.item_features @ self.feature_weights + products


@dataclasses.dataclass(frozen=True, eq=False)
class FmRatings(FactorModel[FmRatingsConfig]):
    name = "fm_ratings"
    replaces = "fm"
    config_class = FmRatingsConfig
    search_space = SearchSpace(grid={"dim": (6, 12, 24), "rank": (0, 24, 48)})

    @functools.cached_property
    def features(self) -> list[np.ndarray]:
        """The features of the users, which only shape their prior, and of the items."""
        rated = self.data.follows
        user_counts, item_counts = csr.count_per_row(rated), csr.count_per_column(rated)
        scaled = csr.scale_entries(
            rated,
            rows=csr.compute_inverse_power(user_counts, 0.5),
            columns=csr.compute_inverse_power(item_counts, 0.25),
        )
        rank = min(self.config.rank, *rated.shape)
        item_basis = np.random.default_rng(0).standard_normal((rated.shape[1], rank), np.float32)
        for _ in range(POWER_ITERATION_COUNT):
            user_basis = np.linalg.qr(scaled @ item_basis).Q
            item_basis = np.linalg.qr(scaled.T @ user_basis).Q
        user_features, item_features = (
            np.column_stack(
                [np.ones(len(counts)), LOG_COUNT_SCALE * np.log1p(counts), normalize_vectors(vectors)]
            ).astype(np.float32)
            for counts, vectors in ((user_counts, scaled @ item_basis), (item_counts, scaled.T @ user_basis))
        )
        user_attributes = encode_frequent_values(self.data.profiles.attributes, self.data.user_count)
        return [
            np.column_stack([user_features, np.float32(WORD_VALUE) * user_attributes]),
            np.column_stack([item_features, np.float32(WORD_VALUE) * self.content_features]),
        ]

    @functools.cached_property
    def content_features(self) -> np.ndarray:
        """[items, features] the frequent words and attributes. A list has the mean of its items' words."""
        data = self.data
        words = csr.divide_by_row_count(data.list_items) @ csr.to_binary(data.corpus.counts)
        attributes = encode_frequent_values(hash_attributes(data.list_attributes), data.list_count)
        return np.column_stack([select_frequent_columns(words, self.config.words), attributes])

    @functools.cached_property
    def get_attribute_map(self) -> Callable[[FactorParams], AttributeMap]:
        users = np.flatnonzero(csr.count_per_row(self.ratings))

        def fit_map(state: FactorParams) -> AttributeMap:
            rows = np.column_stack([state.user_embeddings, state.user_biases])
            return AttributeMap.from_rows(self.data.get_profiles(users), rows[users])

        return cache_last_result(fit_map)

    def get_user_rows(
        self, state: FactorParams, users: np.ndarray, profiles: Profiles
    ) -> tuple[np.ndarray, np.ndarray]:
        """A user without ratings is predicted from the given attributes, or else from the stored ones."""
        embeddings, biases = super().get_user_rows(state, users, profiles)
        if self.data.profiles.attributes and len(rows := np.flatnonzero(~self.has_ratings(users))):
            stored = self.data.get_profiles(users[rows]).attributes
            attributes = override_attributes(stored, profiles.take_rows(rows).attributes)
            predicted = self.get_attribute_map(state).predict_rows(Profiles(attributes=attributes), len(rows))
            embeddings[rows], biases[rows] = predicted[:, :-1], predicted[:, -1]
        return embeddings, biases

    def has_usable_history(self, histories: Histories) -> np.ndarray:
        return super().has_usable_history(histories) | (histories.profiles.count_values("attributes") > 0)

    def init_side_terms(self, key: Key) -> FeatureTerms:
        feature_count = self.features[1].shape[1]
        embeddings = np.zeros((feature_count, self.config.dim), np.float32)
        return FeatureTerms(self.features[1], np.zeros(feature_count, np.float32), embeddings)

    def describe_priors(self, side_terms: FeatureTerms, sides: list[solver.Side]) -> list[solver.Side]:
        return [side._replace(features=features) for side, features in zip(sides, self.features, strict=True)]

    def separate_side_terms(self, params: FactorParams) -> FactorParams:
        features = self.features[1]
        weights = solver.regress_rows(features, np.column_stack([params.item_embeddings, params.item_biases]))
        terms = FeatureTerms(features, weights[:, -1], weights[:, :-1])
        item_embeddings = params.item_embeddings - features @ terms.feature_embeddings
        item_biases = params.item_biases - terms.compute_item_terms(item_embeddings)
        return params.replace(item_embeddings=item_embeddings, item_biases=item_biases, side_terms=terms)

    def prepare_state(self, state: FactorParams) -> FactorParams:
        terms: FeatureTerms = state.side_terms
        return state.replace(
            item_embeddings=state.item_embeddings + terms.item_features @ terms.feature_embeddings,
            item_biases=state.item_biases + terms.compute_item_terms(state.item_embeddings),
        )
