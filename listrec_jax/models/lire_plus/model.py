"""Lire+ as a `Model`."""

import dataclasses
import functools
import math
import operator

import jax
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr, parallel
from listrec_jax._internal.randomness import get_key_data, make_host_rng
from listrec_jax._internal.resources import check_index_range, check_memory
from listrec_jax.data.interactions import Histories
from listrec_jax.models import calibration
from listrec_jax.models.base import ConfiguredModel, Contribution, HistoryTerms, RoundInfo
from listrec_jax.models.hyperparameters import SearchSpace
from listrec_jax.models.lire_plus import features, rounds, scoring
from listrec_jax.models.lire_plus.config import LirePlusConfig
from listrec_jax.models.lire_plus.device_scorer import DeviceScorer, HistoryCache
from listrec_jax.models.lire_plus.explanations import ScoreExplainer
from listrec_jax.models.lire_plus.host_scorer import HostScorer
from listrec_jax.models.lire_plus.layout import BatchLayout, derive_layout
from listrec_jax.models.lire_plus.signals import SIGNALS, SignalIndex
from listrec_jax.models.lire_plus.state import LirePlusFeatures, LirePlusParams, LirePlusState, ListInputs
from listrec_jax.models.lire_plus.training_data import TrainingData, build_training_data
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Scores
from listrec_jax.training import listwise
from listrec_jax.training.divergence import check_parameter_bounds
from listrec_jax.types import Key

INITIAL_PROJECTION_STD, INITIAL_EMBEDDING_STD, INITIAL_USER_GATE = 0.1, 0.01, 0.3


class DeviceConstants:
    """The device arrays that derive from the data and the features, and so are the same in every round."""

    def __init__(self, index: SignalIndex) -> None:
        self.index = index
        self._history_cache: HistoryCache | None = None

    @functools.cached_property
    def list_inputs(self) -> ListInputs:
        return parallel.replicate_tree(features.compute_list_inputs(self.index.data, self.index.features))

    @functools.cached_property
    def training_data(self) -> TrainingData:
        return build_training_data(self.index, self.list_inputs)

    def has_features(self, state_features: LirePlusFeatures) -> bool:
        """Returns whether these constants derive from the very arrays in `state_features`."""
        return all(map(operator.is_, jax.tree.leaves(state_features), jax.tree.leaves(self.index.features)))

    def get_history_cache(self, histories: Histories) -> HistoryCache:
        """Returns the cache of `histories`, which replaces that of any others."""
        if self._history_cache is None or not self._history_cache.has_histories(histories):
            self._history_cache = HistoryCache(histories, self.index)
        return self._history_cache


@dataclasses.dataclass(frozen=True, eq=False)
class LirePlus(ConfiguredModel[LirePlusConfig]):
    """Trains the score in `scoring` to predict masked follows from the rest of each user's history."""

    list_step_ratios: np.ndarray | float = 1.0  # [lists, 1] factors of the step size of the list embeddings
    _constants: list[DeviceConstants] = dataclasses.field(default_factory=list, init=False, repr=False)

    name = "lire_plus"
    needs = ("user_lists",)
    config_class = LirePlusConfig
    search_space = SearchSpace(
        grid={"dim": (64, 128)},
        ranges={"step_size": (0.005, 0.02), "decay": (0.3, 5.0), "dropout": (0.2, 0.7), "hide": (0.15, 0.5)},
    )
    accepts_device_state = True
    has_popularity_term = True
    scores_list_text = True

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
            self.config, step_count, mean_followers, self.list_step_ratios
        )
        return parallel.replicate_tree(settings)

    def get_constants(self, state_features: LirePlusFeatures) -> DeviceConstants:
        """Returns the constants of `state_features`. They are reused until one of its arrays is replaced."""
        if not (self._constants and self._constants[0].has_features(state_features)):
            self._constants[:] = [DeviceConstants(SignalIndex(self.data, state_features, self.config))]
        return self._constants[0]

    def init(self, key: Key, previous_item_features: np.ndarray | None = None) -> LirePlusState:
        self._check_resources()
        rng = make_host_rng(key)
        state_features = features.compute_features(self.data, self.config, rng, previous_item_features)
        params = self._init_params(rng)
        return LirePlusState(params, state_features, listwise.init_optimizer(params))

    def _check_resources(self) -> None:
        data, config, layout = self.data, self.config, self.layout
        neighbor_count = min(config.overlaps, data.list_count) + min(config.cofollows, data.list_count)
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

    def _init_params(self, rng: np.random.Generator) -> LirePlusParams:
        rank, dim = self.config.rank, self.config.dim
        history_width, list_width = scoring.HISTORY_STATISTIC_COUNT, scoring.LIST_STATISTIC_COUNT
        projection = rng.normal(0, INITIAL_PROJECTION_STD, (rank, dim))
        prior_weights = np.zeros((history_width, list_width))
        prior_weights[scoring.CONSTANT_COLUMN, scoring.POPULARITY_COLUMN] = 1
        user_gate_weights = np.zeros((len(SIGNALS), history_width))
        user_gate_weights[:, scoring.CONSTANT_COLUMN] = INITIAL_USER_GATE
        params = LirePlusParams(
            list_embeddings=rng.normal(0, INITIAL_EMBEDDING_STD, (self.data.list_count, dim)),
            content_projection=projection,
            cold_content_projection=projection,
            item_projection=projection,
            history_projection=np.zeros((history_width, dim)),
            prior_weights=prior_weights,
            user_gate_weights=user_gate_weights,
            list_gate_weights=np.zeros((len(SIGNALS), list_width)),
        )
        return jax.tree.map(lambda array: array.astype(np.float32), params)

    def advance(self, key: Key, state: LirePlusState) -> tuple[LirePlusState, RoundInfo]:
        run_round = rounds.make_round_function(self.layout)
        training_data = self.get_constants(state.features).training_data
        optimizer = state.optimizer or listwise.init_optimizer(parallel.copy_to_host(state.params))
        params, optimizer, log_likelihood = run_round(
            get_key_data(key), state.params, optimizer, training_data, self.round_settings
        )
        check_parameter_bounds({"params": params, "optimizer": optimizer})
        return dataclasses.replace(state, params=params, optimizer=optimizer), {
            "log_likelihood": log_likelihood
        }

    def strip_optimizer_state(self, state: LirePlusState) -> LirePlusState:
        return dataclasses.replace(state, optimizer=None)

    def calibrate_state(
        self, state: LirePlusState, histories: Histories, mask: Mask, ground_truth: csr_array
    ) -> LirePlusState:
        groups = calibration.assign_groups(self.data.popularity)
        adjustable_groups = calibration.find_adjustable_groups(groups, mask, ground_truth)
        if not (self.config.calibration and len(adjustable_groups)):
            return state
        stripped = self.strip_optimizer_state(state)
        scorer = self.prepare_state(
            stripped if self.accepts_device_state else parallel.copy_to_host(stripped)
        )
        scores = scorer.score(histories)
        held_out = calibration.collect_scores(scores, mask, ground_truth, groups)
        offsets = calibration.choose_offsets(held_out, _get_calibration(state), adjustable_groups)
        return dataclasses.replace(state, calibration=offsets)

    def get_calibration(self, state: LirePlusState) -> np.ndarray | None:
        return state.calibration

    def replace_calibration(self, state: LirePlusState, calibration: np.ndarray | None) -> LirePlusState:
        return dataclasses.replace(state, calibration=calibration)

    def prepare_state(self, state: LirePlusState) -> HostScorer | DeviceScorer:
        group_offsets = _get_group_offsets(state)
        if isinstance(state.params.list_embeddings, np.ndarray):
            list_inputs = features.compute_list_inputs(self.data, state.features)
            tables = scoring.compute_list_tables(state.params, list_inputs, group_offsets)
            return HostScorer(state.params, tables, SignalIndex(self.data, state.features, self.config))
        constants = self.get_constants(state.features)
        return DeviceScorer.from_params(
            state.params, constants.list_inputs, group_offsets, constants.index, constants.get_history_cache
        )

    def update_prepared_state(
        self, state: LirePlusState, previous: HostScorer, lists: np.ndarray
    ) -> HostScorer:
        list_inputs = features.compute_list_inputs(self.data, state.features, lists)
        params = dataclasses.replace(state.params, list_embeddings=state.params.list_embeddings[lists])
        rows = scoring.compute_list_tables(params, list_inputs, _get_group_offsets(state))
        return HostScorer(
            state.params,
            previous.tables.replace_lists(lists, rows),
            SignalIndex(self.data, state.features, self.config),
        )

    def score(self, state: HostScorer | DeviceScorer, histories: Histories) -> Scores:
        return (state if histories.popularity_weight == 1 else _to_host_scorer(state)).score(histories)

    def explain(
        self, state: HostScorer | DeviceScorer, history: Histories, lists: np.ndarray
    ) -> list[list[Contribution]]:
        return ScoreExplainer(_to_host_scorer(state), history, lists).explain_scores()

    def explain_history(
        self, state: HostScorer | DeviceScorer, history: Histories, lists: np.ndarray
    ) -> list[HistoryTerms]:
        return ScoreExplainer(_to_host_scorer(state), history, lists).explain_history()

    def edited(self, state: LirePlusState, lists: np.ndarray, *, before: int) -> LirePlusState:
        list_count = self.data.list_count
        overlaps = features.update_overlap_neighbors(
            self.data, state.features.overlap_neighbors, lists, self.config.overlaps
        )
        edited_features = dataclasses.replace(
            state.features,
            overlap_neighbors=overlaps,
            cofollow_neighbors=csr.resize_csr(state.features.cofollow_neighbors, list_count, list_count),
        )
        list_embeddings = np.pad(state.params.list_embeddings, ((0, list_count - before), (0, 0)))
        params = dataclasses.replace(state.params, list_embeddings=list_embeddings)
        return dataclasses.replace(state, params=params, features=edited_features)


def _get_calibration(state: LirePlusState) -> np.ndarray:
    return np.zeros(calibration.GROUP_COUNT, np.float32) if state.calibration is None else state.calibration


def _get_group_offsets(state: LirePlusState) -> np.ndarray:
    """Returns [groups + 1]. The last group has no offset."""
    return np.append(_get_calibration(state), np.float32(0))


def _to_host_scorer(scorer: HostScorer | DeviceScorer) -> HostScorer:
    if isinstance(scorer, HostScorer):
        return scorer
    return HostScorer(*parallel.copy_to_host((scorer.params, scorer.tables)), scorer.index)
