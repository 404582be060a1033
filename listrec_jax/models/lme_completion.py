"""LME in its own task: the score of an item is the probability of the transition to it from the last one."""

import dataclasses
import functools

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Histories
from listrec_jax.data.tasks import COMPLETE_LISTS
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.baselines.follow_model import FollowModel
from listrec_jax.models.explanations import HistoryTerms
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.lme import (
    Lme,
    LmeConfig,
    LmeParams,
    compute_transition_weights,
    split_host_rows,
    train_item_embeddings,
)
from listrec_jax.models.pairwise import run_round
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Key


@dataclasses.dataclass(frozen=True, eq=False)
class LmeCompletion(FollowModel[LmeConfig]):
    """Lists have the role of users in its data, and items that of lists. `follow_values` are positions."""

    name = "lme_completion"
    replaces = "lme"
    tasks = (COMPLETE_LISTS,)
    config_class = LmeConfig
    search_space = SearchSpace(
        grid={"dim": (10, 32)}, ranges={"step_size": (0.01, 0.2), "l2": (0.0001, 0.03)}
    )
    has_popularity_term = False

    @functools.cached_property
    def walk_model(self) -> Lme:
        """LME over the training items of each list. Their positions are renumbered without gaps."""
        positions = self.data.follow_values
        assert positions is not None
        order = np.lexsort((positions.data, csr.get_entry_rows(positions)))
        ranks = np.empty(positions.nnz, np.int32)
        ranks[order] = csr.get_entry_offsets(positions) + 1
        return Lme(
            dataclasses.replace(self.data, item_positions=csr.with_values(positions, ranks)), self.config
        )

    def init(self, key: Key) -> LmeParams:
        return LmeParams.from_key(key, self.data.list_count, self.config.dim)

    def advance(self, key: Key, state: LmeParams) -> tuple[LmeParams, RoundInfo]:
        return run_round(train_item_embeddings, key, state, self.walk_model.phase)

    def find_last_items(self, histories: Histories) -> np.ndarray:
        """Returns each history's last item that was trained on or, if it has none, its last item."""
        ordered = histories.get_ordered("lists")
        trained = csr.filter_entries(ordered, self.data.popularity[ordered.indices] > 0)
        items = ordered.indices[ordered.indptr[1:] - 1]
        has_trained_item = csr.count_per_row(trained) > 0
        items[has_trained_item] = trained.indices[trained.indptr[1:][has_trained_item] - 1]
        return items

    def compute_probabilities(self, state: LmeParams, items: np.ndarray) -> np.ndarray:
        """Returns [len(items), all items] P(b after a), which is 0 if b is a or is in no training list."""
        points, is_listed = np.asarray(state.item_embeddings), self.data.popularity > 0
        blocks = split_host_rows(items, len(points))
        weights = np.concatenate([compute_transition_weights(points, rows) * is_listed for rows in blocks])
        weights /= weights.sum(axis=1, keepdims=True).clip(min=csr.MIN_NORM)
        return weights

    def score(self, state: LmeParams, histories: Histories) -> Scores:
        items = self.find_last_items(histories)
        return Scores.from_blocks(
            len(histories), self.data.list_count, lambda rows: self.compute_probabilities(state, items[rows])
        )

    def explain_history(self, state: LmeParams, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        items = self.find_last_items(history)
        return [HistoryTerms("list", self.compute_probabilities(state, items)[:, lists], items)]
