"""The factor model μ + b_u + b_l + p_u·q_l, fitted by alternating weighted least squares.

A follow is a target of 1 with weight 1 + α. Every other pair is a target of 0 with weight 1.
"""

import dataclasses
import functools
from typing import Annotated

import flax.struct
import numpy as np

from listrec_jax._internal import csr
from listrec_jax._internal.resources import check_memory
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import Histories
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.baselines import als_solver
from listrec_jax.models.embedding import (
    EmbeddingConfig,
    EmbeddingModel,
    EmbeddingTables,
    VectorTerm,
    init_embeddings,
)
from listrec_jax.models.hyperparameters import EpochCount, L2Weight, SearchSpace
from listrec_jax.types import Key, PyTree

INIT_SCALE = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlsConfig(EmbeddingConfig):
    # Folding in one user solves a dense system of this size.
    dim: Annotated[int, Setting("Size of each embedding.", minimum=1, maximum=8192)] = 128
    alpha: Annotated[float, Setting("A follow has weight 1 + α, and a missing pair has weight 1.")] = 8.0
    l2: L2Weight = 40.0
    epochs: EpochCount = 5
    periods: Annotated[
        int, Setting("Periods of list biases, where follows have timestamps; below 2, biases are constant.")
    ] = 4


class AlsParams(flax.struct.PyTreeNode):
    user_embeddings: np.ndarray  # p, [users, dim]
    list_embeddings: np.ndarray  # q, [lists, dim]
    user_biases: np.ndarray  # b_u, [users]
    list_biases: np.ndarray  # b_l, [lists]
    latest_period_biases: np.ndarray  # [lists], added to b_l when scoring


class AlsTables(EmbeddingTables):
    """A user vector is [p_u, b_u, 1], and a list vector is [z_l, μ + b_l] with features z_l = [q_l, 1]."""

    list_offsets: np.ndarray  # μ + b_l without the latest period's bias, [lists]
    gram: np.ndarray  # Σ z_l z_lᵀ + λI over all nonempty lists, [dim + 1, dim + 1]
    base_target: np.ndarray  # −Σ (μ + b_l) z_l, the right-hand side for a user who follows nothing


def _append_ones(matrix: np.ndarray) -> np.ndarray:
    return np.pad(matrix, ((0, 0), (0, 1)), constant_values=1)


@dataclasses.dataclass(frozen=True, eq=False)
class Als(EmbeddingModel[AlsConfig]):
    """The least-squares problem covers the users who follow a list, and the lists that have an item."""

    name = "als"
    reads = ("lists",)
    config_class = AlsConfig
    search_space = SearchSpace(
        grid={"dim": (32, 64, 128)}, ranges={"alpha": (6.0, 60.0), "l2": (15.0, 100.0)}
    )

    @functools.cached_property
    def active_users(self) -> np.ndarray:
        return np.flatnonzero(csr.count_per_row(self.data.follows))

    @functools.cached_property
    def global_mean(self) -> float:
        """μ, the fraction of the pairs in the problem that are follows."""
        lists = self.data.nonempty_lists
        follow_count = int(np.count_nonzero((self.data.list_lengths > 0)[self.data.follows.indices]))
        return follow_count / max(len(self.active_users) * len(lists), 1)

    @functools.cached_property
    def problem(self) -> als_solver.Problem:
        follows = self.data.follows[self.active_users]
        if len(self.data.nonempty_lists) < self.data.list_count:
            follows = follows[:, self.data.nonempty_lists]
        objective = als_solver.Objective(
            *np.array([self.global_mean, self.config.alpha, self.config.l2], np.float32)
        )
        return als_solver.build_problem(follows, objective, self.config.dim)

    def init(self, key: Key) -> AlsParams:
        user_count, list_count, dim = self.data.user_count, self.data.list_count, self.config.dim
        check_memory(
            32 * (user_count + list_count + dim) * dim,
            f"als with model.dim={dim:,} on {user_count:,} users and {list_count:,} lists",
        )
        user_embeddings, list_embeddings = init_embeddings(key, dim, user_count, list_count, scale=INIT_SCALE)
        return AlsParams(
            user_embeddings,
            list_embeddings,
            user_biases=np.zeros(user_count, np.float32),
            list_biases=np.zeros(list_count, np.float32),
            latest_period_biases=np.zeros(list_count, np.float32),
        )

    def advance(self, key: Key, state: AlsParams) -> tuple[AlsParams, RoundInfo]:
        users, lists = self.active_users, self.data.nonempty_lists
        user_table = np.column_stack([state.user_embeddings, state.user_biases])
        list_table = np.column_stack([state.list_embeddings, state.list_biases])
        user_table[users], list_table[lists] = als_solver.run_sweeps(
            self.problem, user_table[users], list_table[lists], self.config.epochs
        )
        params = state.replace(
            user_embeddings=user_table[:, :-1],
            list_embeddings=list_table[:, :-1],
            user_biases=user_table[:, -1],
            list_biases=list_table[:, -1],
        )
        return params.replace(latest_period_biases=self.fit_latest_period_biases(params)), {}

    def fit_latest_period_biases(self, params: AlsParams) -> np.ndarray:
        """Returns the least-squares correction to each b_l for the latest period.

        The periods have equal numbers of follows, and each has an equal fraction of the weight of the missing
        pairs. The biases of earlier periods, and those of users, would change no ranking.
        """
        times, period_count, list_count = self.data.follow_times, self.config.periods, self.data.list_count
        if times is None or period_count < 2 or not times.nnz:
            return np.zeros(list_count, np.float32)
        user_vectors, list_vectors = self._build_vectors(params)
        predictions = np.vecdot(user_vectors[csr.get_entry_rows(times)], list_vectors[times.indices])
        period_fraction = 1 / period_count
        is_latest = times.data >= np.quantile(times.data, 1 - period_fraction)
        follow_weights = (1 + self.config.alpha) * is_latest

        def sum_per_list(follow_values: np.ndarray) -> np.ndarray:
            return np.bincount(times.indices, follow_values, list_count)

        # A sum over a list's missing pairs is the sum over all users less the sum over its followers.
        prediction_totals = list_vectors @ user_vectors[self.active_users].sum(axis=0)
        missing_residuals = sum_per_list(predictions) - prediction_totals
        missing_counts = len(self.active_users) - csr.count_per_column(times)
        residuals = sum_per_list(follow_weights * (1 - predictions)) + period_fraction * missing_residuals
        weights = sum_per_list(follow_weights) + period_fraction * missing_counts
        return (residuals / (weights + self.config.l2)).astype(np.float32)

    def _build_vectors(self, params: AlsParams) -> tuple[np.ndarray, np.ndarray]:
        """Returns the user and list vectors of `AlsTables`, without the latest period's biases."""
        user_vectors = _append_ones(np.column_stack([params.user_embeddings, params.user_biases]))
        list_offsets = self.global_mean + params.list_biases
        return user_vectors, np.column_stack([_append_ones(params.list_embeddings), list_offsets])

    def prepare_state(self, state: AlsParams) -> AlsTables:
        user_vectors, list_vectors = self._build_vectors(state)
        list_offsets = list_vectors[:, -1].copy()
        list_vectors[:, -1] += state.latest_period_biases
        features = list_vectors[self.data.nonempty_lists, :-1]
        return AlsTables(
            user_vectors,
            list_vectors,
            list_offsets,
            gram=features.T @ features + self.config.l2 * np.eye(self.config.dim + 1),
            base_target=-list_offsets[self.data.nonempty_lists] @ features,
        )

    def fold_in_user(self, state: AlsTables, history: Histories) -> list[VectorTerm]:
        """Solves the user's normal equations exactly, once for each term of their right-hand side."""
        alpha, followed = self.config.alpha, history.lists.indices
        features = state.list_vectors[followed, :-1]
        follow_targets = (1 + alpha - alpha * state.list_offsets[followed])[:, None] * features
        targets = np.vstack([follow_targets, state.base_target])
        solutions = np.linalg.solve(state.gram + alpha * features.T @ features, targets.T).T
        return [
            VectorTerm("list", followed, np.pad(solutions[:-1], ((0, 0), (0, 1)))),
            VectorTerm("the list's bias", None, _append_ones(solutions[-1:])),
        ]

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> AlsParams:
        users, lists = state["p"], state["q"]  # The last column is the bias.
        return AlsParams(users[:, :-1], lists[:, :-1], users[:, -1], lists[:, -1], state["latest"])
