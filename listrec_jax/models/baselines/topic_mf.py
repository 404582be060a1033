"""Topic MF: matrix factorization with LDA topics added to the embeddings of users and lists."""

import dataclasses
from typing import Annotated, NamedTuple

import jax
import numpy as np

from listrec_jax._internal.arrays import gather_rows
from listrec_jax._internal.randomness import derive_seed
from listrec_jax._internal.schema import Setting
from listrec_jax.data.topics import compute_item_topics
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.baselines.hybrid import (
    HybridModel,
    HybridParams,
    ListRows,
    UserRows,
    compute_hybrid_loss,
    match_topics,
    transfer_hybrid_tables,
)
from listrec_jax.models.hyperparameters import L2Weight, NegativePool, SearchSpace, StepSize
from listrec_jax.models.pairwise import PairwiseConfig, TrainingPhase, run_round
from listrec_jax.models.warm_start import PreviousState
from listrec_jax.types import Array, Key, PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopicMfConfig(PairwiseConfig):
    dim: Annotated[
        int, Setting("Size of each embedding, and number of topics.", minimum=1, maximum=32_767)
    ] = 64
    step_size: StepSize = 0.0208
    l2: L2Weight = 0.00223
    negative_pool: NegativePool = 8
    topic_weight: Annotated[float, Setting("Scale of the topic vectors; 0 ignores the text.")] = 1.0


class TopicMfParams(HybridParams):
    item_topics: np.ndarray  # [items, dim], scaled by `topic_weight`; without text, [items, 0]. Not trained.


class _Sides(NamedTuple):
    users: Array
    lists: Array


def _select_rows(
    params: PyTree, sides: _Sides, users: jax.Array, lists: jax.Array
) -> tuple[UserRows, ListRows]:
    return (
        UserRows(params.user_embeddings[users], gather_rows(sides.users, users)),
        ListRows(params.list_embeddings[lists], gather_rows(sides.lists, lists), params.list_biases[lists]),
    )


def _train_round(
    key: Key, params: HybridParams, data: tuple[TrainingPhase, _Sides]
) -> tuple[HybridParams, dict[str, jax.Array]]:
    phase, sides = data
    result = phase.train_params(key, params, compute_hybrid_loss, _select_rows, sides)
    return result.params, {"log_posterior": -result.loss}


@dataclasses.dataclass(frozen=True, eq=False)
class TopicMf(HybridModel[TopicMfConfig]):
    """Embeddings and topics have one space. Without text, the model is BPR with a list bias."""

    name = "topic_mf"
    config_class = TopicMfConfig
    search_space = SearchSpace(
        grid={"negative_pool": (1, 4, 8)}, ranges={"step_size": (0.01, 0.15), "l2": (0.002, 0.03)}
    )

    def init(self, key: Key) -> TopicMfParams:
        topic_count = self.config.dim if self.config.topic_weight else 0
        tables = self.init_tables(key)
        topics = compute_item_topics(self.data.corpus, topic_count, derive_seed(key))
        return TopicMfParams(*tables, topics * np.float32(self.config.topic_weight))

    def compute_item_vectors(self, state: TopicMfParams) -> np.ndarray:
        if state.item_topics.size:
            return state.item_topics
        return np.zeros((self.data.item_count, self.config.dim), np.float32)

    def advance(self, key: Key, state: TopicMfParams) -> tuple[TopicMfParams, RoundInfo]:
        sides = _Sides(*self.compute_sides(self.compute_item_vectors(state)))
        params = HybridParams(state.user_embeddings, state.list_embeddings, state.list_biases)
        params, info = run_round(_train_round, key, params, (self.list_phase, sides))
        return state.replace(**vars(params)), info

    def transfer_state(self, key: Key, previous: PreviousState) -> TopicMfParams:
        initial = self.init(key)
        order = match_topics(previous.state.item_topics, initial.item_topics, previous.mapping.items)
        return transfer_hybrid_tables(initial, previous).replace(item_topics=initial.item_topics[:, order])

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> TopicMfParams:
        return TopicMfParams(state["p"], state["q"], state["b"][:, 0], state["topics"])
