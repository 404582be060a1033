"""The base class of the rating models that have the form μ + b_u + b_i + p_u·q_i."""

import dataclasses
import functools
import math
from types import MappingProxyType
from typing import Annotated

import numpy as np

from listrec_jax._internal import csr
from listrec_jax._internal.randomness import make_host_rng
from listrec_jax._internal.resources import check_memory
from listrec_jax._internal.schema import Setting
from listrec_jax.data.dataset import Pairs
from listrec_jax.data.interactions import Histories
from listrec_jax.data.profiles import Profiles
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.hyperparameters import Dimension, ModelConfig
from listrec_jax.models.ratings import solver
from listrec_jax.models.ratings.base import BiasParams, RatingModel, take_known_rows
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Key, PyTree

INITIAL_STD = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class FactorConfig(ModelConfig):
    dim: Dimension = 12
    epochs: Annotated[int, Setting("Sweeps over the users and the items in one round.", minimum=1)] = 6


class FactorParams(BiasParams):
    user_embeddings: np.ndarray  # p, [users, dim]
    item_embeddings: np.ndarray  # q, [items, dim]
    side_terms: PyTree = None  # What a model adds to the form above.
    posterior: solver.Posterior | None = None  # The solver's state, which a finished run does not have.


@dataclasses.dataclass(frozen=True, eq=False)
class FactorModel[Config: FactorConfig](RatingModel[Config]):
    """A subclass separates its side terms from the solver's tables, and `prepare_state` adds them again."""

    train_defaults = MappingProxyType({"rounds": 8, "patience": 1, "least_gain": 0.001})

    def init_side_terms(self, key: Key) -> PyTree:
        return None

    def describe_priors(self, side_terms: PyTree, sides: list[solver.Side]) -> list[solver.Side]:
        """Returns the user side and the item side, with this model's offsets and features."""
        return sides

    def separate_side_terms(self, params: FactorParams) -> FactorParams:
        """The inverse of `prepare_state`. It may fit the side terms."""
        return params

    @functools.cached_property
    def rating_mean(self) -> float:
        return float(self.ratings.data.mean(dtype=np.float64))

    @functools.cached_property
    def rating_std(self) -> float:
        return float(self.ratings.data.std(dtype=np.float64)) or 1.0

    @functools.cached_property
    def row_scale(self) -> np.ndarray:
        """[dim + 1] converts a row of the solver, whose ratings have variance 1, to the ratings' unit."""
        return np.array([math.sqrt(self.rating_std)] * self.config.dim + [self.rating_std], np.float32)

    @functools.cached_property
    def plain_sides(self) -> list[solver.Side]:
        ratings = csr.with_values(self.ratings, (self.ratings.data - self.rating_mean) / self.rating_std)
        return [
            solver.Side(
                matrix,
                offsets=np.zeros((matrix.shape[0], self.config.dim + 1), np.float32),
                features=np.ones((matrix.shape[0], 1), np.float32),
            )
            for matrix in (ratings, ratings.T.tocsr())
        ]

    def init(self, key: Key) -> FactorParams:
        rng, dim, row_counts = make_host_rng(key), self.config.dim, self.ratings.shape
        check_memory(24 * sum(row_counts) * (dim + 1) ** 2, f"{self.name} with model.dim={dim}")
        std = np.float32(INITIAL_STD * math.sqrt(self.rating_std))
        user_biases, item_biases = (np.zeros(count, np.float32) for count in row_counts)
        users, items = (std * rng.standard_normal((count, dim), np.float32) for count in row_counts)
        mean = np.array(self.rating_mean, np.float32)
        return FactorParams(mean, user_biases, item_biases, users, items, self.init_side_terms(key))

    def advance(self, key: Key, state: FactorParams) -> tuple[FactorParams, RoundInfo]:
        posterior = self.get_posterior(state)
        sides = self.describe_priors(state.side_terms, self.plain_sides)
        for _ in range(self.config.epochs):
            posterior = solver.run_sweep(posterior, *sides)
        params = self.center_tables(posterior).replace(side_terms=state.side_terms, posterior=posterior)
        return self.separate_side_terms(params), {}

    def get_posterior(self, state: FactorParams) -> solver.Posterior:
        if state.posterior is not None:
            return state.posterior
        tables = self.prepare_state(state)
        return solver.init_posterior(
            np.column_stack([tables.user_embeddings, tables.user_biases]) / self.row_scale,
            np.column_stack([tables.item_embeddings, tables.item_biases]) / self.row_scale,
        )

    def center_tables(self, posterior: solver.Posterior) -> FactorParams:
        """Moves each table's mean to the other's biases, which then suffice for an unknown user or item."""
        users, items = posterior.users.means * self.row_scale, posterior.items.means * self.row_scale
        mean_user, mean_item = users.mean(axis=0), items.mean(axis=0)
        users, items = users - mean_user, items - mean_item
        global_mean = self.rating_mean + mean_user[-1] + mean_item[-1] + mean_user[:-1] @ mean_item[:-1]
        return FactorParams(
            global_mean=np.array(global_mean, np.float32),
            user_biases=users[:, -1] + users[:, :-1] @ mean_item[:-1],
            item_biases=items[:, -1] + items[:, :-1] @ mean_user[:-1],
            user_embeddings=users[:, :-1],
            item_embeddings=items[:, :-1],
        )

    def strip_optimizer_state(self, state: FactorParams) -> FactorParams:
        return state.replace(posterior=None)

    def compute_ratings(self, state: FactorParams, pairs: Pairs) -> np.ndarray:
        embeddings, biases = self.get_user_rows(state, pairs.users, Profiles(attributes=pairs.context or {}))
        products = np.vecdot(embeddings, take_known_rows(state.item_embeddings, pairs.targets))
        return state.global_mean + biases + take_known_rows(state.item_biases, pairs.targets) + products

    def get_user_rows(
        self, state: FactorParams, users: np.ndarray, profiles: Profiles
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the embeddings and the biases of `users`, for whom a request gives `profiles`."""
        return take_known_rows(state.user_embeddings, users), take_known_rows(state.user_biases, users)

    def get_latest_biases(self, state: FactorParams) -> tuple[np.ndarray, np.ndarray]:
        """Returns the biases of the users and of the items for a prediction without a time."""
        return state.user_biases, state.item_biases

    def score(self, state: FactorParams, histories: Histories) -> Scores:
        """The predictions before clipping, so that the best items do not tie."""
        user_biases, item_biases = self.get_latest_biases(state)
        users = histories.get_user_indices(unknown=-1)
        embeddings, biases = self.get_user_rows(state, users, histories.profiles)
        biases += take_known_rows(user_biases, users) - take_known_rows(state.user_biases, users)
        queries = np.column_stack([embeddings, state.global_mean + biases, np.ones_like(biases)])
        return Scores(
            queries, np.column_stack([state.item_embeddings, np.ones_like(item_biases), item_biases])
        )
