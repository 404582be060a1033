"""Lire+ as a `Model`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np

from listrec_jax import losses
from listrec_jax._internal import arrays, csr, parallel
from listrec_jax._internal.caching import cache_last_result
from listrec_jax._internal.randomness import get_key_data, make_host_rng
from listrec_jax._internal.resources import MEMORY_LIMIT, check_index_range, check_memory
from listrec_jax.data.interactions import Histories
from listrec_jax.errors import ListrecError
from listrec_jax.models.base import ConfiguredModel, RoundInfo
from listrec_jax.models.explanations import Contribution, HistoryTerms
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.lire_plus import features, migration, rounds, scoring
from listrec_jax.models.lire_plus.config import LirePlusConfig
from listrec_jax.models.lire_plus.explanations import ScoreExplainer
from listrec_jax.models.lire_plus.layout import BatchLayout, derive_layout
from listrec_jax.models.lire_plus.scorer import Scorer, SignalCache
from listrec_jax.models.lire_plus.signal_index import SignalIndex
from listrec_jax.models.lire_plus.signals import declare_signals
from listrec_jax.models.lire_plus.state import (
    LirePlusFeatures,
    LirePlusParams,
    LirePlusState,
    map_list_tables,
)
from listrec_jax.models.lire_plus.training_data import TrainingData, build_training_data
from listrec_jax.models.warm_start import (
    IncompatibleStateError,
    PreviousState,
    check_shape,
    get_step_scale,
    transfer_arrays,
)
from listrec_jax.nn import FriendSignal, ItemSignal, ListSignal
from listrec_jax.retrieval.scores import Scores
from listrec_jax.training.divergence import check_parameter_bounds
from listrec_jax.types import Array, Key

INITIAL_PROJECTION_STD, INITIAL_EMBEDDING_STD, INITIAL_USER_GATE = 0.1, 0.01, 0.3
SIGNAL_CACHE_BYTES = min(2**30, MEMORY_LIMIT // 16)


@dataclasses.dataclass(frozen=True, eq=False)
class LirePlus(ConfiguredModel[LirePlusConfig]):
    """Lire+, which predicts masked follows from the rest of each user's history.

    A registered subclass with its own `name` can override `signals` and `compute_loss`.
    """

    _list_step_ratios: np.ndarray | float = 1.0  # [lists, 1] factors of the step size of the list embeddings

    name = "lire_plus"
    needs = ("user_lists",)
    config_class = LirePlusConfig
    search_space = SearchSpace(
        grid={"dim": (64, 128)},
        ranges={"step_size": (0.005, 0.02), "decay": (0.3, 5.0), "dropout": (0.2, 0.7), "hide": (0.15, 0.5)},
    )
    has_popularity_term = True
    scores_list_text = True
    profile_fields = ("friends", "attributes")
    convert_format_1_state = staticmethod(migration.convert_format_1_state)

    @property
    def signals(self) -> Sequence[ItemSignal | ListSignal | FriendSignal]:
        """The sparse signals of the score. Each gets gates, a term in explanations, and a warm start."""
        return declare_signals(self.config)

    @staticmethod
    def compute_loss(
        logits: Array, target_weights: Array, *, log_correction: Array, mask: Array
    ) -> jax.Array:
        """Returns each user's loss. The arguments are those of `losses.compute_sampled_softmax_loss`."""
        return losses.compute_sampled_softmax_loss(
            logits, target_weights, log_correction=log_correction, mask=mask
        )

    @functools.cached_property
    def list_signals(self) -> list[ListSignal]:
        signals = [signal for signal in self.signals if isinstance(signal, ListSignal)]
        if len(set(names := [signal.name for signal in signals])) < len(names):
            raise ListrecError(f"the signals of {self.name} need distinct names, got {names}")
        return signals

    @functools.cached_property
    def follow_counts(self) -> np.ndarray:
        """The number of follows of each user who has any."""
        counts = csr.count_per_row(self.data.follows)
        return counts[counts > 0]

    @functools.cached_property
    def layout(self) -> BatchLayout:
        return derive_layout(self.config, self.follow_counts, self.data.list_count)

    @functools.cached_property
    def round_settings(self) -> rounds.RoundSettings:
        user_count, batch_size = len(self.follow_counts), self.layout.batch_size
        epoch_count = math.ceil(self.config.steps * batch_size / user_count)
        step_count = math.ceil(epoch_count * user_count / batch_size)
        check_index_range(step_count * batch_size, f"users in a round of model.steps={self.config.steps}")
        follows = self.data.follows
        mean_followers = follows.nnz / int(np.count_nonzero(csr.count_per_column(follows)))
        settings = rounds.RoundSettings.from_config(
            self.config, step_count, mean_followers, self._list_step_ratios
        )
        return parallel.replicate_tree(settings)

    def index_signals(self, state_features: LirePlusFeatures) -> SignalIndex:
        return SignalIndex.from_signals(self.data, self.signals, state_features)

    @functools.cached_property
    def get_training_data(self) -> Callable[[LirePlusFeatures], TrainingData]:
        def start_training(state_features: LirePlusFeatures) -> TrainingData:
            self.signal_cache.blocks.clear()
            self.signal_cache.free_bytes = SIGNAL_CACHE_BYTES
            return build_training_data(self.index_signals(state_features), state_features)

        return cache_last_result(start_training)

    @functools.cached_property
    def signal_cache(self) -> SignalCache:
        """It stays empty unless this model trains."""
        return SignalCache()

    def init(self, key: Key, previous_item_features: np.ndarray | None = None) -> LirePlusState:
        self._check_resources()
        rng = make_host_rng(key)
        state_features = features.compute_features(
            self.data, self.config, self.list_signals, rng, previous_item_features
        )
        return LirePlusState(self._init_params(rng, state_features), state_features)

    def _check_resources(self) -> None:
        data, config, layout = self.data, self.config, self.layout
        neighbor_count = sum(min(signal.neighbor_count, data.list_count) for signal in self.list_signals)
        feature_bytes = config.rank * (
            8 * data.item_count + 8 * data.list_count + 2 * data.user_count + 32 * config.rank
        )
        parameter_bytes = 48 * config.dim * (data.list_count + 3 * config.rank)
        neighbor_bytes = 24 * neighbor_count * data.list_count
        batch_bytes = layout.candidate_count * (64 * layout.group_size + 16 * config.dim)
        check_memory(
            feature_bytes + parameter_bytes + neighbor_bytes + batch_bytes,
            f"lire_plus with model.dim={config.dim} and model.rank={config.rank} "
            f"on {data.list_count:,} lists and {data.item_count:,} items",
        )

    def _init_params(self, rng: np.random.Generator, state_features: LirePlusFeatures) -> LirePlusParams:
        signal_count, encoder = len(self.index_signals(state_features)), state_features.attribute_encoder
        rank, dim = self.config.rank, self.config.dim
        history_width, list_width = scoring.HISTORY_STATISTIC_COUNT, scoring.LIST_STATISTIC_COUNT
        projection = rng.normal(0, INITIAL_PROJECTION_STD, (rank, dim))
        prior_weights = np.zeros((history_width, list_width))
        prior_weights[scoring.CONSTANT_COLUMN, scoring.POPULARITY_COLUMN] = 1
        user_gate_weights = np.zeros((signal_count, history_width))
        user_gate_weights[:, scoring.CONSTANT_COLUMN] = INITIAL_USER_GATE
        params = LirePlusParams(
            list_embeddings=rng.normal(0, INITIAL_EMBEDDING_STD, (self.data.list_count, dim)),
            content_projection=projection,
            cold_content_projection=projection,
            item_projection=projection,
            history_projection=np.zeros((history_width, dim)),
            prior_weights=prior_weights,
            user_gate_weights=user_gate_weights,
            list_gate_weights=np.zeros((signal_count, list_width)),
            attribute_embeddings=encoder and np.zeros((encoder.feature_count, dim)),
        )
        return jax.tree.map(lambda array: array.astype(np.float32), params)

    def advance(self, key: Key, state: LirePlusState) -> tuple[LirePlusState, RoundInfo]:
        run_round, settings = rounds.make_round_function(self.layout, self.compute_loss), self.round_settings
        params, optimizer = parallel.copy_to_host((state.params, state.optimizer))
        padded = map_list_tables(arrays.pad_to_bucket, (params, optimizer or rounds.init_optimizer(params)))
        padded, loss = parallel.copy_to_host(
            run_round(get_key_data(key), padded, self.get_training_data(state.features), settings)
        )
        params, optimizer = map_list_tables(lambda table: table[: self.data.list_count], padded)
        check_parameter_bounds({"params": params, "optimizer": optimizer})
        return dataclasses.replace(state, params=params, optimizer=optimizer), {"log_likelihood": -loss}

    def strip_optimizer_state(self, state: LirePlusState) -> LirePlusState:
        return dataclasses.replace(state, optimizer=None)

    def prepare_state(self, state: LirePlusState) -> Scorer:
        return self._build_scorer(state, features.ALL_ROWS)

    def update_prepared_state(self, state: LirePlusState, previous: Scorer, lists: np.ndarray) -> Scorer:
        scorer = self._build_scorer(state, lists)
        return dataclasses.replace(scorer, tables=previous.tables.replace_lists(lists, scorer.tables))

    def _build_scorer(self, state: LirePlusState, lists: features.Rows) -> Scorer:
        """Returns a scorer whose tables have the rows of `lists` only."""
        index = self.index_signals(state.features)
        gates = scoring.make_gates(state.params, len(index))
        params = dataclasses.replace(state.params, list_embeddings=state.params.list_embeddings[lists])
        list_inputs = features.compute_list_inputs(self.data, state.features, lists)
        tables = scoring.compute_list_tables(params, gates, list_inputs)
        return Scorer(state.params, state.features, gates, tables, index, self.signal_cache)

    def score(self, state: Scorer, histories: Histories) -> Scores:
        return state.score(histories)

    def explain(self, state: Scorer, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        return ScoreExplainer(state, history, lists).explain_scores()

    def explain_history(self, state: Scorer, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        return ScoreExplainer(state, history, lists).explain_history()

    def edited(self, state: LirePlusState, lists: np.ndarray, *, before: int) -> LirePlusState:
        list_count = self.data.list_count
        neighbors = dict(state.features.neighbors)
        for signal in self.list_signals:
            if signal.update_neighbors is None:
                neighbors[signal.name] = csr.resize_csr(neighbors[signal.name], list_count, list_count)
            else:
                neighbors[signal.name] = signal.update_neighbors(
                    self.data, neighbors[signal.name], lists, signal.neighbor_count
                )
        edited_features = dataclasses.replace(state.features, neighbors=neighbors)
        list_embeddings = np.pad(state.params.list_embeddings, ((0, list_count - before), (0, 0)))
        params = dataclasses.replace(state.params, list_embeddings=list_embeddings)
        return dataclasses.replace(state, params=params, features=edited_features)

    def erase_users(self, state: LirePlusState, is_erased: np.ndarray) -> LirePlusState:
        """It learns nothing for a single user."""
        return state

    def adapt_to_update(self, previous: PreviousState, new_fraction: float) -> Self:
        step_scale = get_step_scale(new_fraction)
        # Everything about a new list is new, so its row takes the full step.
        step_ratios = np.where(previous.mapping.lists.is_matched, 1, 1 / step_scale).astype(np.float32)
        # After one epoch of small steps, recall stays below a fresh model's. This rounds up to two.
        steps = max(self.config.steps, len(self.follow_counts) // self.layout.batch_size + 1)
        config = dataclasses.replace(self.config, step_size=self.config.step_size * step_scale, steps=steps)
        return dataclasses.replace(
            self, config=config, _list_step_ratios=arrays.pad_to_bucket(step_ratios[:, None])
        )

    def transfer_state(self, key: Key, previous: PreviousState) -> LirePlusState:
        previous_features, previous_params = previous.state.features.item_features, previous.state.params
        check_shape("an item's features", previous_features.shape[1:], (self.config.rank,))
        no_features = np.zeros((self.data.item_count, self.config.rank), np.float32)
        initial = self.init(key, previous.mapping.items.map_table(previous_features, no_features))
        has_uncovered_signals = previous.state.features.has_uncovered_signals
        state_features = dataclasses.replace(initial.features, has_uncovered_signals=has_uncovered_signals)
        check_shape(
            "the gates",
            previous_params.user_gate_weights.shape[:1],
            (len(self.index_signals(state_features)),),
        )
        # Only the list embeddings depend on ids, whatever the number of rows of the other parameters.
        embeddings = transfer_arrays(
            {"list_embeddings": initial.params.list_embeddings},
            previous._replace(state={"list_embeddings": previous_params.list_embeddings}),
        )
        encoder, previous_encoder = (
            state_features.attribute_encoder,
            previous.state.features.attribute_encoder,
        )
        if encoder and not previous_encoder:
            raise IncompatibleStateError("the earlier model has no user attributes")
        embeddings["attribute_embeddings"] = encoder and encoder.transfer_table(
            previous_encoder, previous_params.attribute_embeddings
        )
        params = dataclasses.replace(previous_params, **embeddings)
        return LirePlusState(params, state_features)
