"""The hybrid μ + b_u + b_i + (p_u + topics(u))·(q_i + topics(i)). topics(u) is the mean over u's items."""

import dataclasses
from typing import Annotated, NamedTuple

import numpy as np

from listrec_jax._internal import csr
from listrec_jax._internal.randomness import derive_seed
from listrec_jax._internal.schema import Setting
from listrec_jax.data.topics import compute_item_topics
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.ratings import solver
from listrec_jax.models.ratings.factorization import FactorConfig, FactorModel, FactorParams
from listrec_jax.types import Key


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopicMfRatingsConfig(FactorConfig):
    topic_weight: Annotated[float, Setting("Scale of the `dim` LDA topic fractions; 0 ignores the text.")] = (
        0.3
    )


class Topics(NamedTuple):
    user_topics: np.ndarray  # [users, dim]
    item_topics: np.ndarray  # [items, dim]; zeros without text


@dataclasses.dataclass(frozen=True, eq=False)
class TopicMfRatings(FactorModel[TopicMfRatingsConfig]):
    name = "topic_mf_ratings"
    replaces = "topic_mf"
    config_class = TopicMfRatingsConfig
    search_space = SearchSpace(grid={"dim": (6, 12, 24)}, ranges={"topic_weight": (0.1, 2.0)})

    def init_side_terms(self, key: Key) -> Topics:
        config = self.config
        fractions = compute_item_topics(
            self.data.corpus, config.dim * bool(config.topic_weight), derive_seed(key)
        )
        item_topics = np.zeros((self.data.list_count, config.dim), np.float32)
        item_topics[:, : fractions.shape[1]] = config.topic_weight * self.row_scale[0] * fractions
        return Topics(csr.divide_by_row_count(self.data.follows) @ item_topics, item_topics)

    def describe_priors(self, side_terms: Topics, sides: list[solver.Side]) -> list[solver.Side]:
        return [
            side._replace(offsets=np.pad(topics, ((0, 0), (0, 1))) / self.row_scale)
            for side, topics in zip(sides, side_terms, strict=True)
        ]

    def separate_side_terms(self, params: FactorParams) -> FactorParams:
        return _add_topics(params, sign=-1)

    def prepare_state(self, state: FactorParams) -> FactorParams:
        return _add_topics(state, sign=1)


def _add_topics(params: FactorParams, sign: int) -> FactorParams:
    return params.replace(
        user_embeddings=params.user_embeddings + sign * params.side_terms.user_topics,
        item_embeddings=params.item_embeddings + sign * params.side_terms.item_topics,
    )
