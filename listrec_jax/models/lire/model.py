"""Lire: a list is its own embedding plus those of its items, down to each user's browsing depth.

x(u, t) = w_u·h_t
x(u, l) = w_u·g_l + Σ_i a_i w_u·h_{t_i} / Σ_i a_i        (equations 2.4 to 2.6)
"""

import dataclasses
import functools
from typing import Annotated, Self

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr, parallel
from listrec_jax._internal.resources import check_memory
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import Histories, compute_dcg_weights
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.bpr import make_bpr_term
from listrec_jax.models.embedding import EmbeddingTables, VectorTerm, init_embeddings, sum_vector_terms
from listrec_jax.models.explanations import Contribution, make_term
from listrec_jax.models.hyperparameters import L2Weight, NegativePool, SearchSpace
from listrec_jax.models.lire.pooling import PoolingLayout, compute_depth_starts
from listrec_jax.models.lire.training import LireData, LireParams, fill_median_depth, train_lire_round
from listrec_jax.models.pairwise import PairwiseConfig, PairwiseModel, TrainingPhase, run_round
from listrec_jax.models.warm_start import PreviousState, get_step_scale, transfer_arrays
from listrec_jax.retrieval.scores import Scores
from listrec_jax.training.depths import clip_depth_rows, get_depth_rows
from listrec_jax.training.fold_in import choose_negatives, fold_in_vector
from listrec_jax.training.sampling import TripleSampler
from listrec_jax.types import Array, Key, PyTree

DERIVED_ITEMS_PER_FOLLOW = 8  # The triples that a follow adds to an item epoch, in data without user_items.
# The constants of an update.
STEP_MULTIPLIER = 2.5  # Plain SGD needs a larger step than Adam to learn the new pairs.
FULL_ROUND_FRACTION = 0.04  # With fewer new pairs, a round has proportionally fewer list epochs.
DERIVED_STEP_MULTIPLIER, DERIVED_EPOCH_DIVISOR = 4.0, 4  # For data without user_items.
MIN_FOLD_IN_FRACTION = 0.2  # A user with this fraction of new follows or new items is folded in.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LireConfig(PairwiseConfig):
    weighting: Annotated[
        str,
        Setting(
            "Position weights: equal (2.4), discounted (2.5), or discounted down to each user's depth (2.6).",
            choices=("uniform", "dcg", "dcg_t"),
        ),
    ] = "dcg_t"
    l2: L2Weight = 0.02
    beta: Annotated[int, Setting("β, the items in one unit of browsing depth.", minimum=1)] = 5
    depth_positives: Annotated[
        int, Setting("The most followed lists on which a user's depth is chosen; 0 is all.")
    ] = 24
    depth_negatives: Annotated[int, Setting("The sampled lists with which each is compared; 0 is all.")] = 16
    item_epochs: Annotated[int, Setting("Passes over the user–item pairs in one round.", minimum=1)] = 8
    epochs: Annotated[int, Setting("Passes over the follows in one round.", minimum=1)] = 40
    negative_pool: NegativePool = 8  # The item phase has uniform negatives.
    last_step: Annotated[
        float, Setting("Within a phase, the learning rate falls linearly to this fraction of `step_size`.")
    ] = 0.05
    tolerance: Annotated[
        float, Setting("If above 0, a phase ends when an epoch gains less log-posterior per triple.")
    ] = 0.0


class LireTables(EmbeddingTables):
    """`list_vectors` has a row for each list and depth; see `PoolingLayout`."""

    params: LireParams


def _compute_list_vectors(params: LireParams, layout: PoolingLayout) -> Array:
    return layout.compute_list_vectors(params.list_embeddings, layout.pool_items(params.item_embeddings))


@dataclasses.dataclass(frozen=True, eq=False)
class Lire(PairwiseModel[LireConfig]):
    name = "lire"
    config_class = LireConfig
    search_space = SearchSpace(
        grid={"dim": (64, 128), "negative_pool": (1, 4, 8)},
        ranges={"step_size": (0.02, 0.1), "l2": (0.005, 0.04)},
    )

    @property
    def block_size(self) -> int:
        """The items in one unit of η. Without a threshold, one block holds any list."""
        return self.config.beta if self.config.weighting == "dcg_t" else self.data.item_count

    def compute_position_weights(self, positions: np.ndarray) -> np.ndarray:
        if self.config.weighting == "uniform":
            return np.ones(len(positions), np.float32)
        return compute_dcg_weights(positions)

    @functools.cached_property
    def layout(self) -> PoolingLayout:
        positions = self.data.item_positions
        return PoolingLayout.from_positions(
            positions, self.compute_position_weights(positions.data), self.block_size
        )

    @functools.cached_property
    def depth_starts(self) -> np.ndarray:
        """The field of `layout` that serving needs."""
        return compute_depth_starts(self.data.list_lengths, self.block_size)

    @functools.cached_property
    def max_depths(self) -> np.ndarray:
        follows = self.data.follows
        block_counts = np.diff(self.depth_starts)
        return csr.with_values(follows, block_counts[follows.indices]).max(axis=1).toarray()

    @functools.cached_property
    def round_data(self) -> LireData:
        config, data = self.config, self.data
        if data.consumed.nnz:
            item_sampler = TripleSampler.from_csr(data.consumed)
        else:
            item_sampler = TripleSampler.from_followed_lists(
                data.follows, data.list_items, items_per_follow=DERIVED_ITEMS_PER_FOLLOW
            )
        make_phase = functools.partial(
            TrainingPhase.from_config, config, last_step=config.last_step, tolerance=config.tolerance
        )
        round_data = LireData(
            item_phase=make_phase(item_sampler, epochs=config.item_epochs, negative_pool=1),
            list_phase=make_phase(self.make_list_sampler()),
            layout=self.layout.to_device_layout(),
            max_depths=self.max_depths,
            searches_depths=config.weighting == "dcg_t",
            depth_positive_count=config.depth_positives or None,
            depth_negative_count=config.depth_negatives or None,
        )
        return parallel.replicate_tree(round_data)

    def init(self, key: Key) -> LireParams:
        data, dim = self.data, self.config.dim
        row_count = len(self.layout.row_lists)
        check_memory(16 * row_count * dim, f"pooling {row_count:,} blocks of items")
        users, lists, items = init_embeddings(key, dim, data.user_count, data.list_count, data.item_count)
        return LireParams(users, lists, items, *fill_median_depth(self.max_depths, self.max_depths))

    def advance(self, key: Key, state: LireParams) -> tuple[LireParams, RoundInfo]:
        return run_round(train_lire_round, key, state, self.round_data)

    def prepare_state(self, state: LireParams) -> LireTables:
        return LireTables(state.user_embeddings, _compute_list_vectors(state, self.layout), state)

    def update_prepared_state(self, state: LireParams, previous: LireTables, lists: np.ndarray) -> LireTables:
        # A list's number of rows can change, so all rows from the first edited list on are computed again.
        first_list = lists.min()
        positions = self.data.item_positions[first_list:]
        layout = PoolingLayout.from_positions(
            positions, self.compute_position_weights(positions.data), self.block_size
        )
        new_vectors = _compute_list_vectors(
            state.replace(list_embeddings=state.list_embeddings[first_list:]), layout
        )
        kept_vectors = previous.list_vectors[: self.depth_starts[first_list]]
        return LireTables(state.user_embeddings, np.concatenate([kept_vectors, new_vectors]), state)

    def get_depths(self, state: LireTables, histories: Histories) -> np.ndarray:
        known_depths = state.params.depths[histories.get_user_indices(unknown=0)]
        return np.where(histories.is_known, known_depths, state.params.median_depth)

    def score(self, state: LireTables, histories: Histories) -> Scores:
        starts = self.depth_starts
        return Scores(
            self.encode_users(state, histories),
            state.list_vectors,
            groups=self.get_depths(state, histories),
            table_rows=lambda depth: np.asarray(clip_depth_rows(starts[:-1], starts[1:], depth)),
        )

    def get_list_vectors(self, state: LireTables, history: Histories, lists: np.ndarray) -> np.ndarray:
        rows = get_depth_rows(self.depth_starts, lists, self.get_depths(state, history))
        return np.asarray(state.list_vectors)[rows]

    def fold_in_user(self, state: LireTables, history: Histories) -> list[VectorTerm]:
        """With g and h fixed, both terms of equation 2.7 are BPR's: over list vectors, and over items."""
        l2, item_embeddings = self.config.l2, np.asarray(state.params.item_embeddings)
        followed, negative_lists = self.choose_fold_in_lists(history)
        list_term = make_bpr_term(
            self.get_list_vectors(state, history, followed),
            self.get_list_vectors(state, history, negative_lists),
            l2,
        )
        items = self.data.get_history_items(history).indices
        negative_items = choose_negatives(np.arange(self.data.item_count), items)
        item_term = make_bpr_term(item_embeddings[items], item_embeddings[negative_items], l2)
        list_vectors, item_vectors = fold_in_vector([list_term, item_term], np.zeros(self.config.dim), l2=l2)
        return [VectorTerm("list", followed, list_vectors), VectorTerm("item", items, item_vectors)]

    def explain_list_side(
        self, state: LireTables, history: Histories, user_vector: np.ndarray, list_index: int
    ) -> list[Contribution]:
        items, positions = csr.get_row(self.data.item_positions, list_index)
        is_browsed = positions <= int(self.get_depths(state, history)[0]) * self.block_size
        weights = self.compute_position_weights(positions[is_browsed])
        item_scores = state.params.item_embeddings[items[is_browsed]] @ user_vector
        return [
            Contribution("list", "item", weights / weights.sum() * item_scores, items[is_browsed]),
            make_term("list", "the list itself", user_vector @ state.params.list_embeddings[list_index]),
        ]

    def get_report_histograms(self, state: LireParams) -> dict[str, np.ndarray]:
        if self.config.weighting != "dcg_t":
            return {}
        return {"Browsing depths": self.config.beta * np.asarray(state.depths)[self.max_depths > 0]}

    def edited(self, state: LireParams, lists: np.ndarray, *, before: int) -> LireParams:
        return state.replace(list_embeddings=self.extend_list_table(np.asarray(state.list_embeddings)))

    def adapt_to_update(self, previous: PreviousState, new_fraction: float) -> Self:
        config, step_scale = self.config, get_step_scale(new_fraction)
        if self.data.consumed.nnz:
            step_multiplier = STEP_MULTIPLIER
            epochs = max(round(config.epochs * min(new_fraction / FULL_ROUND_FRACTION, 1)), 1)
            config = dataclasses.replace(config, epochs=epochs)
        else:  # Derived items only repeat the follows, so the list phase gets most of the update.
            step_multiplier = DERIVED_STEP_MULTIPLIER
            config = dataclasses.replace(
                config, item_epochs=max(config.item_epochs // DERIVED_EPOCH_DIVISOR, 1)
            )
        adapted = dataclasses.replace(
            config, step_size=config.step_size * min(step_multiplier * step_scale, 1)
        )
        return dataclasses.replace(self, config=adapted)

    def transfer_state(self, key: Key, previous: PreviousState) -> LireParams:
        params = transfer_arrays(self.init(key), previous)
        median_depths = np.full_like(params.depths, previous.state.median_depth)
        kept_depths = previous.mapping.users.map_table(previous.state.depths, median_depths)
        depths, median_depth = fill_median_depth(
            np.minimum(kept_depths, self.max_depths, dtype=kept_depths.dtype), self.max_depths
        )
        return self._fold_in_changed_users(params.replace(depths=depths, median_depth=median_depth), previous)

    def _fold_in_changed_users(self, params: LireParams, previous: PreviousState) -> LireParams:
        """Moves each much changed user toward the embedding of their history, which small steps miss."""
        data, mapping = self.data, previous.mapping
        new_fractions = np.maximum(
            _compute_new_fractions(data.follows, mapping.map_follows(previous.data.follows)),
            _compute_new_fractions(data.consumed, mapping.map_consumed(previous.data.consumed)),
        )
        tables, embeddings = self.prepare_state(params), np.array(params.user_embeddings)
        for user in np.flatnonzero(new_fractions >= MIN_FOLD_IN_FRACTION):
            folded = sum_vector_terms(self.fold_in_user(tables, data.get_histories(np.array([user]))))
            embeddings[user] += new_fractions[user] * (folded - embeddings[user])
        return params.replace(user_embeddings=embeddings)

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> LireParams:
        return LireParams(state["w"], state["g"], state["h"], state["eta"], state["median_eta"])


def _compute_new_fractions(pairs: csr_array, previous_pairs: csr_array) -> np.ndarray:
    return csr.count_per_row(csr.remove_entries(pairs, previous_pairs)) / np.maximum(
        csr.count_per_row(pairs), 1
    )
