"""Counts of which lists follow which, within a few positions of a history."""

import dataclasses
from typing import Annotated

import flax.struct
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import Histories
from listrec_jax.data.sequences import check_order
from listrec_jax.models.baselines.follow_model import FollowModel
from listrec_jax.models.explanations import HistoryTerms
from listrec_jax.models.hyperparameters import ModelConfig, SearchSpace
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Key

REVERSE_WEIGHT = 0.5
COUNT_SHRINKAGE = 5  # Added to each list's count, so that one pair of rare lists gives a low similarity.
SUM_SCALE = 30
HISTORY_LENGTH = 50  # The latest entries that are read.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransitionsConfig(ModelConfig):
    window: Annotated[int, Setting("The largest distance of a counted pair.", minimum=1, maximum=1000)] = 10
    neighbors: Annotated[int, Setting("Successors that are kept for each list.", minimum=1)] = 300


class TransitionsParams(flax.struct.PyTreeNode):
    similarities: csr_array  # T, [earlier list, later list]


@dataclasses.dataclass(frozen=True, eq=False)
class Transitions(FollowModel[TransitionsConfig]):
    """The score is ln(1 + 30 Σ_s T[entry s, l] / the distance of s from the end).

    T sums 1 / distance over the pairs within `window`, reversed pairs at half weight, and is divided by
    √(count + 5) of both lists.
    """

    name = "transitions"
    config_class = TransitionsConfig
    search_space = SearchSpace(grid={"window": (1, 3, 10, 30)})
    has_popularity_term = False

    def init(self, key: Key) -> TransitionsParams:
        data = self.data
        check_order(data.list_order, self.name)
        ordered = data.get_histories(np.arange(data.user_count)).get_ordered("lists")
        offsets, counts = csr.get_entry_offsets(ordered), csr.make_empty(data.list_count, data.list_count)
        for distance in range(1, self.config.window + 1):
            later = np.flatnonzero(offsets >= distance)
            pairs = ordered.indices[later - distance], ordered.indices[later]
            counts += csr_array((np.full(len(later), 1 / distance, np.float32), pairs), shape=counts.shape)
        scale = csr.compute_inverse_power(csr.count_per_column(ordered) + COUNT_SHRINKAGE, 0.5)
        similarities = csr.scale_entries(
            counts + REVERSE_WEIGHT * counts.T.tocsr(), rows=scale, columns=scale
        )
        return TransitionsParams(csr.select_top_per_row(similarities, self.config.neighbors))

    def score(self, state: TransitionsParams, histories: Histories) -> Scores:
        weights = _weight_entries(histories)

        def score_block(rows: np.ndarray) -> np.ndarray:
            return (weights[rows] @ state.similarities).log1p().toarray()

        return Scores.from_blocks(len(histories), self.data.list_count, score_block)

    def explain_history(
        self, state: TransitionsParams, history: Histories, lists: np.ndarray
    ) -> list[HistoryTerms]:
        """Divides the score in proportion to the summands inside the logarithm."""
        weights = _weight_entries(history)
        summands = weights.data[:, None] * state.similarities[weights.indices][:, lists].toarray()
        sums = summands.sum(axis=0)
        return [
            HistoryTerms("list", summands * np.log1p(sums) / np.maximum(sums, csr.MIN_NORM), weights.indices)
        ]


def _weight_entries(histories: Histories) -> csr_array:
    ordered = histories.get_ordered("lists")
    distances = csr.repeat_per_entry(ordered, csr.count_per_row(ordered)) - csr.get_entry_offsets(ordered)
    weights = csr.with_values(ordered, SUM_SCALE / distances.astype(np.float32))
    return csr.filter_entries(weights, distances <= HISTORY_LENGTH)
