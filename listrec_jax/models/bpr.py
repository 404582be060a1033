"""Bayesian personalized ranking on user–list triples (equation 2.1)."""

import dataclasses

import flax.struct
import jax
import numpy as np
from jax.tree_util import Partial

from listrec_jax.data.interactions import Histories
from listrec_jax.losses import compute_bpr_log_posterior
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.embedding import EmbeddingTables, VectorTerm, init_embeddings
from listrec_jax.models.hyperparameters import L2Weight, SearchSpace, StepSize
from listrec_jax.models.pairwise import PairwiseConfig, PairwiseModel, TrainingPhase, run_round
from listrec_jax.training.fold_in import FoldInTerm, fold_in_vector
from listrec_jax.types import Array, Key, PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class BprConfig(PairwiseConfig):
    step_size: StepSize = 0.007
    l2: L2Weight = 0.012


class BprParams(flax.struct.PyTreeNode):
    user_embeddings: Array  # w, [users, dim]
    list_embeddings: Array  # g, [lists, dim]


def compute_bpr_loss(
    user: jax.Array, positive: jax.Array, negative: jax.Array, *, l2: jax.Array
) -> jax.Array:
    return -compute_bpr_log_posterior(user, positive, negative, l2=l2)


def make_bpr_term(positives: np.ndarray, negatives: np.ndarray, l2: float) -> FoldInTerm:
    """Returns BPR's loss over the given [rows, dim] vectors, as a function of the user's embedding."""
    return FoldInTerm(Partial(compute_bpr_loss, l2=np.float32(l2)), positives, negatives)


def train_bpr_round(
    key: Key, params: BprParams, phase: TrainingPhase
) -> tuple[BprParams, dict[str, jax.Array]]:
    result = phase.train_params(key, params, compute_bpr_loss)
    return result.params, {"log_posterior": -result.loss}


@dataclasses.dataclass(frozen=True, eq=False)
class Bpr(PairwiseModel[BprConfig]):
    name = "bpr"
    config_class = BprConfig
    search_space = SearchSpace(
        grid={"dim": (64, 128), "negative_pool": (1, 4, 8)},
        ranges={"step_size": (0.005, 0.06), "l2": (0.003, 0.04)},
    )
    reads = ("lists",)

    def init(self, key: Key) -> BprParams:
        return BprParams(*init_embeddings(key, self.config.dim, self.data.user_count, self.data.list_count))

    def advance(self, key: Key, state: BprParams) -> tuple[BprParams, RoundInfo]:
        return run_round(train_bpr_round, key, state, self.list_phase)

    def prepare_state(self, state: BprParams) -> EmbeddingTables:
        return EmbeddingTables(state.user_embeddings, state.list_embeddings)

    def fold_in_user(self, state: EmbeddingTables, history: Histories) -> list[VectorTerm]:
        followed, negatives = self.choose_fold_in_lists(history)
        term = make_bpr_term(
            self.get_list_vectors(state, history, followed),
            self.get_list_vectors(state, history, negatives),
            self.config.l2,
        )
        (vectors,) = fold_in_vector([term], np.zeros(self.config.dim), l2=self.config.l2)
        return [VectorTerm("list", followed, vectors)]

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> BprParams:
        return BprParams(state["w"], state["g"])
