"""GF-CF: two graph filters over the follows, without gradient training (Shen et al., 2021)."""

import dataclasses
import functools
from typing import Annotated

import flax.struct
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr, svd
from listrec_jax._internal.randomness import make_host_rng
from listrec_jax._internal.resources import check_memory, check_size_limit
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import Histories
from listrec_jax.models.baselines.follow_model import (
    FollowModel,
    compute_extra_follow_counts,
    split_follow_terms,
)
from listrec_jax.models.explanations import HistoryTerms
from listrec_jax.models.hyperparameters import ModelConfig, SearchSpace
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Key

MAX_USER_COUNT = 200_000  # Scoring one user can read every follow.
BLOCK_SIZE = 64
SPARSE_TERM_COST = 6  # Relative to a term of a dense product, which is faster if most users are neighbors.
POWER_ITERATION_COUNT = 6
OVERSAMPLING_FACTOR = 1.25  # The randomized SVD finds this many times `rank` vectors, and keeps the leading.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GfCfConfig(ModelConfig):
    rank: Annotated[int, Setting("Singular vectors of the low-pass filter.", minimum=1)] = 256
    low_pass: Annotated[float, Setting("Weight of the low-pass filter.")] = 0.3


class GfCfParams(flax.struct.PyTreeNode):
    singular_vectors: np.ndarray  # V, [lists, rank]


class GfCfTables(flax.struct.PyTreeNode):
    input_vectors: np.ndarray  # [lists, rank], low_pass · D^−½ V
    output_vectors: np.ndarray  # [lists, rank + 1], D^½ V and the term of a list that is drawn by popularity


@dataclasses.dataclass(frozen=True, eq=False)
class GfCf(FollowModel[GfCfConfig]):
    """A history r scores r NᵀN + low_pass · r D^−½ V Vᵀ D^½.

    N is the follows divided by the square roots of both degrees, D the lists' degrees, and V the leading
    right singular vectors of N.
    """

    name = "gf_cf"
    config_class = GfCfConfig
    search_space = SearchSpace(grid={"rank": (16, 64, 256, 512)}, ranges={"low_pass": (0.03, 1.0)})

    @functools.cached_property
    def follower_counts(self) -> np.ndarray:
        return csr.count_per_column(self.data.follows)

    @functools.cached_property
    def normalized_follows(self) -> csr_array:
        """N, [users, lists]."""
        user_scale = csr.compute_inverse_power(csr.count_per_row(self.data.follows), 0.5)
        list_scale = csr.compute_inverse_power(self.follower_counts, 0.5)
        return csr.scale_entries(self.data.follows, rows=user_scale, columns=list_scale)

    @functools.cached_property
    def normalized_followers(self) -> csr_array:
        """Nᵀ."""
        return self.normalized_follows.T.tocsr()

    def init(self, key: Key) -> GfCfParams:
        check_size_limit(self.data.user_count, MAX_USER_COUNT, self.name, "users")
        follows, followers, rank = self.normalized_follows, self.normalized_followers, self.config.rank
        width = min(int(OVERSAMPLING_FACTOR * rank) + 8, *follows.shape)
        check_memory(8 * width * sum(follows.shape), f"gf_cf with model.rank={rank}")
        basis = make_host_rng(key).standard_normal((self.data.list_count, width), np.float32)
        for _ in range(POWER_ITERATION_COUNT):
            basis = svd.whiten_vectors(svd.multiply_sparse(followers, svd.multiply_sparse(follows, basis)))
        projected = svd.multiply_sparse(follows, basis)
        _, rotation = np.linalg.eigh(projected.T @ projected)
        return GfCfParams(basis @ rotation[:, -rank:])

    def prepare_state(self, state: GfCfParams) -> GfCfTables:
        scale = np.sqrt(np.maximum(self.follower_counts, 1), dtype=np.float32)[:, None]
        input_vectors = np.float32(self.config.low_pass) * state.singular_vectors / scale
        output_vectors = state.singular_vectors * scale
        mean_terms = self.follow_fractions @ self.normalized_followers @ self.normalized_follows
        mean_terms += output_vectors @ (self.follow_fractions @ input_vectors)
        return GfCfTables(input_vectors, np.column_stack([output_vectors, mean_terms]))

    def score(self, state: GfCfTables, histories: Histories) -> Scores:
        follow_counts = csr.count_per_row(self.data.follows)

        def score_block(rows: np.ndarray) -> np.ndarray:
            scores = np.empty((len(rows), self.data.list_count), np.float32)
            for start in range(0, len(rows), BLOCK_SIZE):
                block = slice(start, start + BLOCK_SIZE)
                neighbors = histories.lists[rows[block]] @ self.normalized_followers
                sparse_cost = SPARSE_TERM_COST * follow_counts[neighbors.indices].sum()
                if sparse_cost < self.data.follows.nnz * neighbors.shape[0]:
                    scores[block] = (neighbors @ self.normalized_follows).toarray()
                else:
                    scores[block] = (self.normalized_followers @ neighbors.toarray(order="F").T).T
            return scores

        queries = np.hstack([histories.lists @ state.input_vectors, compute_extra_follow_counts(histories)])
        return Scores(queries, state.output_vectors, score_block)

    def explain_history(self, state: GfCfTables, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        followed, vectors = history.lists.indices, state.output_vectors[lists]
        values = (self.normalized_followers[followed] @ self.normalized_followers[lists].T).toarray()
        values += state.input_vectors[followed] @ vectors[:, :-1].T
        return split_follow_terms(history, values, vectors[:, -1])
