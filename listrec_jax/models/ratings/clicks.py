"""The models of `predict_clicks`: those of ratings, under a logistic likelihood.

    logit = μ + b_u + b_i + p_u·q_i + Σ_c x_c V_c·[1, p_u, q_i, the features of u and i]

x is the context. Newton's method turns each step into a weighted least-squares problem on ratings.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
from scipy import special
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Pairs
from listrec_jax.data.features import AttributeEncoder
from listrec_jax.data.interactions import Histories
from listrec_jax.data.tasks import CLICK_TASKS
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.hyperparameters import ModelConfig
from listrec_jax.models.ratings import solver
from listrec_jax.models.ratings.base import BiasParams, RatingModel, fit_biases, take_known_rows
from listrec_jax.models.ratings.factorization import FactorModel, FactorParams
from listrec_jax.models.ratings.fm import FmRatings, FmRatingsConfig, encode_frequent_values
from listrec_jax.models.warm_start import PreviousState, transfer_arrays
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Key

MIN_PROBABILITY, MIN_PRECISION = 1e-6, 1e-4
BIAS_L2, BIAS_STEP_COUNT = 2.0, 4
CONTEXT_L2, CONTEXT_PRODUCT_L2 = 1.0, 50.0
BLOCK_SIZE = 2**16  # Impressions whose features are in memory at once.


def linearize_clicks(logits: np.ndarray, clicks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the targets and the precisions of the squared error that approximates the log loss."""
    probabilities = special.expit(logits)
    precisions = np.maximum(probabilities * (1 - probabilities), MIN_PRECISION)
    return logits + (clicks - probabilities) / precisions, precisions


@dataclasses.dataclass(frozen=True, eq=False)
class ClickModel[Config: ModelConfig](RatingModel[Config]):
    """Predicts σ(μ + b_u + b_i)."""

    name = "click_biases"
    tasks = CLICK_TASKS

    @functools.cached_property
    def rating_mean(self) -> float:
        """The logit of the click rate."""
        return float(special.logit((self.ratings.data.sum(dtype=float) + 0.5) / (self.ratings.nnz + 1)))

    def init(self, key: Key) -> BiasParams:
        pairs, mean = self.rated_pairs, np.array(self.rating_mean, np.float32)
        logits = np.full(self.ratings.nnz, mean)
        for _ in range(BIAS_STEP_COUNT):
            targets, precisions = linearize_clicks(logits, self.ratings.data)
            mean = np.array(mean + np.average(targets - logits, weights=precisions), np.float32)
            biases = fit_biases(
                targets - mean, (pairs.users, pairs.targets), self.ratings.shape, BIAS_L2, precisions
            )
            logits = BiasParams(mean, *biases).sum_biases(pairs)
        return BiasParams(mean, *biases)

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        return special.expit(scores.astype(np.float32)).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)


class ContextTerms(NamedTuple):
    """The terms of the context. Each column's have a mean of 0, so a missing value has the average effect."""

    encoder: AttributeEncoder
    weights: np.ndarray  # V, [context features, 1 + 2 dim + user features + item features]
    user_features: np.ndarray  # [users, features]
    item_features: np.ndarray  # [items, features]

    def gather_inputs(self, tables: FactorParams, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Returns the vectors that V multiplies."""
        sources = (
            (tables.user_embeddings, users),
            (tables.item_embeddings, items),
            (self.user_features, users),
            (self.item_features, items),
        )
        return np.column_stack(
            [np.ones(len(users), np.float32), *(take_known_rows(*source) for source in sources)]
        )

    def compute_terms(self, tables: FactorParams, pairs: Pairs, features: csr_array) -> np.ndarray:
        """Returns the sum for each of `pairs`, whose encoded context is `features`."""
        terms = np.zeros(len(pairs.users), np.float32)
        for start in range(0, len(terms) if features.nnz else 0, BLOCK_SIZE):
            rows = slice(start, start + BLOCK_SIZE)
            inputs = self.gather_inputs(tables, pairs.users[rows], pairs.targets[rows])
            terms[rows] = np.vecdot(features[rows] @ self.weights, inputs)
        return terms

    def refit_weights(
        self,
        tables: FactorParams,
        pairs: Pairs,
        features: csr_array,
        residuals: np.ndarray,
        precisions: np.ndarray,
    ) -> Self:
        """Solves for each feature's row of V in turn. It subtracts each change from `residuals`."""
        weights, by_feature = self.weights.copy(), features.T.tocsr()
        penalties = np.where(np.arange(weights.shape[1]) == 0, CONTEXT_L2, CONTEXT_PRODUCT_L2)
        for feature in range(len(weights)):
            rows, values = csr.get_row(by_feature, feature)
            blocks = [slice(start, start + BLOCK_SIZE) for start in range(0, len(rows), BLOCK_SIZE)]

            def gather_block(
                block: slice, rows: np.ndarray = rows, values: np.ndarray = values
            ) -> np.ndarray:
                return values[block, None] * self.gather_inputs(
                    tables, pairs.users[rows[block]], pairs.targets[rows[block]]
                )

            gram, gradient = np.diag(penalties), -penalties * weights[feature]
            for block in blocks:
                inputs = gather_block(block)
                weighted = inputs.T * precisions[rows[block]]
                gram, gradient = gram + weighted @ inputs, gradient + weighted @ residuals[rows[block]]
            step = np.linalg.solve(gram, gradient).astype(np.float32)
            weights[feature] += step
            for block in blocks:
                residuals[rows[block]] -= gather_block(block) @ step
        totals = by_feature.sum(axis=1)
        for positions in self.encoder.column_slices.values():
            weights[positions] -= np.average(weights[positions], axis=0, weights=totals[positions])
        return self._replace(weights=weights)


class ClickParams(FactorParams):
    context_terms: ContextTerms | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class FmClicks(ClickModel[FmRatingsConfig], FmRatings):
    name = "fm_clicks"
    rating_std = 4.0  # The solver's unit of a logit, which sets the width of its first priors.
    init = FmRatings.init

    @functools.cached_property
    def empty_context_terms(self) -> ContextTerms:
        data, encoder = self.data, AttributeEncoder.from_attributes(self.data.follow_context or {})
        user_features = encode_frequent_values(data.profiles.attributes, data.user_count)
        item_features = self.content_features
        width = 1 + 2 * self.config.dim + user_features.shape[1] + item_features.shape[1]
        return ContextTerms(
            encoder, np.zeros((encoder.feature_count, width), np.float32), user_features, item_features
        )

    @functools.cached_property
    def context_features(self) -> csr_array:
        return self.empty_context_terms.encoder.encode_attributes(
            self.data.follow_context or {}, self.ratings.nnz
        )

    @functools.cached_property
    def item_order(self) -> np.ndarray:
        """For each entry of the items' side, its index among the impressions."""
        return np.argsort(self.ratings.indices, kind="stable")

    def advance(self, key: Key, state: FactorParams) -> tuple[FactorParams, RoundInfo]:
        posterior, pairs, features = self.get_posterior(state), self.rated_pairs, self.context_features
        context = getattr(state, "context_terms", None) or self.empty_context_terms
        user_side, item_side = self.describe_priors(state.side_terms, self.plain_sides)
        tables = self.center_tables(posterior)
        for _ in range(self.config.epochs):
            base_logits = FactorModel.compute_ratings(self, tables, pairs._replace(context=None))
            logits = base_logits + context.compute_terms(tables, pairs, features)
            targets, precisions = linearize_clicks(logits, self.ratings.data)
            context = context.refit_weights(tables, pairs, features, targets - logits, precisions)
            targets -= self.rating_mean + context.compute_terms(tables, pairs, features)
            targets, precisions = targets / self.rating_std, precisions * self.rating_std**2
            posterior = solver.run_sweep(
                posterior,
                _set_targets(user_side, targets, precisions),
                _set_targets(item_side, targets[self.item_order], precisions[self.item_order]),
            )
            tables = self.center_tables(posterior)
        params = self.separate_side_terms(tables.replace(side_terms=state.side_terms, posterior=posterior))
        return ClickParams(**vars(params), context_terms=context if features.nnz else None), {}

    def compute_ratings(self, state: FactorParams, pairs: Pairs) -> np.ndarray:
        logits = super().compute_ratings(state, pairs)
        if (context := getattr(state, "context_terms", None)) is None:
            return logits
        features = context.encoder.encode_attributes(pairs.context or {}, len(logits))
        return logits + context.compute_terms(state, pairs, features)

    def score(self, state: FactorParams, histories: Histories) -> Scores:
        """The probabilities in an average context."""
        logits = super().score(state, histories)
        return Scores.from_blocks(
            len(histories), self.data.list_count, lambda rows: self.convert_scores(logits.compute_block(rows))
        )

    def has_usable_history(self, histories: Histories) -> np.ndarray:
        """The biases rank better than the number of impressions does."""
        return np.ones(len(histories), bool)

    def transfer_state(self, key: Key, previous: PreviousState) -> FactorParams:
        """The first sweep fits the context again."""
        return transfer_arrays(
            self.init(key), previous._replace(state=previous.state.replace(context_terms=None))
        )


def _set_targets(side: solver.Side, targets: np.ndarray, precisions: np.ndarray) -> solver.Side:
    return side._replace(ratings=csr.with_values(side.ratings, targets), precisions=precisions)
