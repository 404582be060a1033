"""A factorization machine over the user, the list, their items and those items' topics.

Only products between the two sides are kept: the others cancel in a triple, or are a constant per list.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy.sparse import csr_array, eye_array, hstack

from listrec_jax._internal import csr
from listrec_jax._internal.arrays import gather_rows
from listrec_jax._internal.caching import cache_last_result
from listrec_jax._internal.randomness import derive_seed, make_host_rng, split_key
from listrec_jax.data.interactions import Histories
from listrec_jax.data.topics import compute_item_topics
from listrec_jax.losses import compute_log_prior
from listrec_jax.models.attribute_map import AttributeMap
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.baselines.hybrid import (
    HybridModel,
    HybridParams,
    HybridTables,
    ListRows,
    UserRows,
    compute_hybrid_loss,
    match_topics,
    transfer_hybrid_tables,
)
from listrec_jax.models.embedding import VectorTerm, init_embeddings
from listrec_jax.models.explanations import PROFILE_TERM
from listrec_jax.models.hyperparameters import (
    EpochCount,
    L2Weight,
    NegativePool,
    SearchSpace,
    StepSize,
    TopicCount,
)
from listrec_jax.models.pairwise import PairwiseConfig, TrainingPhase, run_round
from listrec_jax.models.warm_start import PreviousState
from listrec_jax.types import Array, Key, PyTree

BAG_SIZE = 4  # The features sampled for each user and each list in each epoch.
MIN_TOPIC_FRACTION = 0.05  # A topic with a smaller fraction of an item is not one of its features.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FmConfig(PairwiseConfig):
    step_size: StepSize = 0.0208
    l2: L2Weight = 0.00223
    negative_pool: NegativePool = 8
    epochs: EpochCount = 15
    topics: TopicCount = 40


class FmParams(HybridParams):
    feature_embeddings: Array  # v, [items + topics + 1, dim]; the last row is for a user without items
    item_features: csr_array | None  # [items, items + topics] weights that sum to 1 in each row. Not trained.


class _Bags(NamedTuple):
    """Sampled feature indices."""

    users: Array  # [users, BAG_SIZE]
    lists: Array  # [lists, BAG_SIZE]


def _select_rows(
    params: PyTree, bags: _Bags, users: jax.Array, lists: jax.Array
) -> tuple[UserRows, ListRows]:
    """Each side is the [BAG_SIZE, dim] embeddings of a bag, which the loss averages."""
    user_side = params.feature_embeddings[gather_rows(bags.users, users)]
    list_side = params.feature_embeddings[gather_rows(bags.lists, lists)]
    return (
        UserRows(params.user_embeddings[users], user_side),
        ListRows(params.list_embeddings[lists], list_side, params.list_biases[lists]),
    )


def compute_fm_loss(user: UserRows, positive: ListRows, negative: ListRows, *, l2: jax.Array) -> jax.Array:
    feature_log_prior = compute_log_prior(user.side, positive.side, negative.side, l2=l2).mean()
    user = user._replace(side=user.side.mean(axis=0))
    positive, negative = (rows._replace(side=rows.side.mean(axis=0)) for rows in (positive, negative))
    return compute_hybrid_loss(user, positive, negative, l2=l2) - feature_log_prior


def _train_epoch(
    key: Key, params: FmParams, data: tuple[TrainingPhase, _Bags]
) -> tuple[FmParams, dict[str, jax.Array]]:
    phase, bags = data
    result = phase.train_params(key, params, compute_fm_loss, _select_rows, bags)
    return result.params, {"log_posterior": -result.loss}


def _sample_columns(
    rng: np.random.Generator, matrix: csr_array, rows: np.ndarray, *, is_weighted: bool = False
) -> np.ndarray:
    """Returns a column of each of `rows`, or −1 for row −1 and for an empty row.

    The choice is uniform, or with `is_weighted` in proportion to the values of `matrix`.
    """
    starts, stops, fractions = matrix.indptr[rows], matrix.indptr[rows + 1], rng.random(rows.shape)
    entries = starts + (fractions * (stops - starts)).astype(int)
    if is_weighted:
        has_choice = stops - starts > 1
        cumulative = np.cumulative_sum(matrix.data, dtype=float, include_initial=True)
        lows, highs = cumulative[starts[has_choice]], cumulative[stops[has_choice]]
        entries[has_choice] = (
            np.searchsorted(cumulative, lows + fractions[has_choice] * (highs - lows), "right") - 1
        )
    return np.where((rows >= 0) & (stops > starts), matrix.indices[np.minimum(entries, stops - 1)], -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Fm(HybridModel[FmConfig]):
    name = "fm"
    config_class = FmConfig
    search_space = SearchSpace(
        grid={"negative_pool": (1, 4, 8)}, ranges={"step_size": (0.01, 0.15), "l2": (0.002, 0.03)}
    )

    profile_fields = ("attributes",)

    @functools.cached_property
    def get_attribute_map(self) -> Callable[[HybridTables], AttributeMap]:
        users = np.flatnonzero(csr.count_per_row(self.data.follows))
        return cache_last_result(
            lambda state: AttributeMap.from_rows(
                self.data.get_profiles(users), np.asarray(state.user_vectors)[users]
            )
        )

    def encode_users(self, state: HybridTables, histories: Histories) -> np.ndarray:
        """Training has learned nothing for a user without a history."""
        has_history = csr.count_per_row(histories.items) + csr.count_per_row(histories.lists) > 0
        is_trained = histories.has_trained_embedding & has_history
        return super().encode_users(state, dataclasses.replace(histories, has_trained_embedding=is_trained))

    def fold_in_user(self, state: HybridTables, history: Histories) -> list[VectorTerm]:
        if history.items.nnz or history.lists.nnz or not np.any(history.profiles.count_values("attributes")):
            return super().fold_in_user(state, history)
        return [
            VectorTerm(PROFILE_TERM, None, self.get_attribute_map(state).predict_rows(history.profiles, 1))
        ]

    @functools.cached_property
    def epoch_phase(self) -> TrainingPhase:
        return TrainingPhase.from_config(self.config, self.make_list_sampler(), epochs=1)

    def init(self, key: Key) -> FmParams:
        tables = self.init_tables(key)
        topics = compute_item_topics(self.data.corpus, self.config.topics, derive_seed(key))
        topic_features = csr_array(np.where(topics > MIN_TOPIC_FRACTION, topics, 0))
        features = hstack([eye_array(self.data.item_count, dtype=np.float32), topic_features], format="csr")
        features = csr.scale_entries(features, rows=1 / features.sum(axis=1))
        (feature_key,) = split_key(key, 1)
        (feature_embeddings,) = init_embeddings(
            feature_key, self.config.dim, features.shape[1] + 1, scale=0.01
        )
        return FmParams(*tables, feature_embeddings, features)

    def compute_item_vectors(self, state: FmParams) -> np.ndarray:
        assert state.item_features is not None
        return state.item_features @ np.asarray(state.feature_embeddings)[:-1]

    def sample_bags(self, rng: np.random.Generator, item_features: csr_array) -> _Bags:
        """Samples an item of each user and list, and then a feature of that item, BAG_SIZE times."""
        data = self.data
        users, lists = (np.arange(count).repeat(BAG_SIZE).reshape(count, -1) for count in data.follows.shape)
        if data.consumed.nnz:
            user_items = _sample_columns(rng, data.consumed, users)
        else:
            followed = _sample_columns(
                rng, csr.scale_entries(data.follows, columns=data.list_lengths), users, is_weighted=True
            )
            user_items = _sample_columns(rng, data.list_items, followed)
        bags = (
            _sample_columns(rng, item_features, items, is_weighted=True)
            for items in (user_items, _sample_columns(rng, data.list_items, lists))
        )
        return _Bags(*(np.where(bag < 0, item_features.shape[1], bag).astype(np.int32) for bag in bags))

    def advance(self, key: Key, state: FmParams) -> tuple[FmParams, RoundInfo]:
        rng, params = make_host_rng(key), state.replace(item_features=None)
        for epoch_key in split_key(key, self.config.epochs):
            bags = self.sample_bags(rng, state.item_features)
            params, info = run_round(_train_epoch, epoch_key, params, (self.epoch_phase, bags))
        return params.replace(item_features=state.item_features), info

    def transfer_state(self, key: Key, previous: PreviousState) -> FmParams:
        initial, items = self.init(key), previous.mapping.items
        params = transfer_hybrid_tables(initial, previous)
        assert initial.item_features is not None
        item_count, previous_item_count = self.data.item_count, len(items.target_indices)
        order = match_topics(
            previous.state.item_features[:, previous_item_count:].toarray(),
            initial.item_features[:, item_count:].toarray(),
            items,
        )
        previous_embeddings = previous.state.feature_embeddings
        embeddings = np.array(initial.feature_embeddings)
        embeddings[:item_count] = items.map_table(previous_embeddings, embeddings[:item_count])
        embeddings[item_count + order] = previous_embeddings[previous_item_count:-1]
        embeddings[-1] = previous_embeddings[-1]
        return params.replace(feature_embeddings=embeddings)

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> FmParams:
        return FmParams(state["p"], state["q"], state["b"][:, 0], state["v"], state["features"])
