"""Latent Markov embedding: items are points, and a list is a walk between them (equations 2.2 and 2.3).

    P(b after a) = exp(−Δ(h_a, h_b)) / Z(a)

A list's score is its log-likelihood per transition. It is the same for every user, as in the thesis.
"""

import dataclasses
import functools
from typing import ClassVar, NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from listrec_jax._internal import csr, parallel
from listrec_jax._internal.arrays import gather_rows, get_namespace, multiply_matrices
from listrec_jax._internal.resources import check_size_limit
from listrec_jax.data.interactions import Histories
from listrec_jax.data.tasks import RECOMMEND_LISTS
from listrec_jax.losses import DISTANCE_EPSILON, compute_lme_distance, compute_lme_log_posterior
from listrec_jax.models.base import ConfiguredModel, RoundInfo
from listrec_jax.models.embedding import init_embeddings
from listrec_jax.models.explanations import Contribution, HistoryTerms, TermReason, make_term
from listrec_jax.models.hyperparameters import Dimension, EpochCount, L2Weight, SearchSpace
from listrec_jax.models.pairwise import PairwiseConfig, TrainingPhase, run_round
from listrec_jax.retrieval.scores import Scores
from listrec_jax.training.sampling import TripleSampler
from listrec_jax.types import Array, Key, PyTree

BLOCK_CELL_COUNT = 2**21  # Distances computed at once for the normalizers.
HOST_BLOCK_CELL_COUNT = 2**18
MAX_LISTED_ITEM_COUNT = 1_000_000  # The normalizers are quadratic in it.
MIN_NORMALIZER = 1e-30
SCORE_TERM = "the same for everyone"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LmeConfig(PairwiseConfig):
    dim: Dimension = 10
    l2: L2Weight = 0.001
    epochs: EpochCount = 20


class LmeParams(flax.struct.PyTreeNode):
    item_embeddings: Array  # h, [items, dim]
    log_normalizers: Array  # ln Z, [items]; 0 for an item that is in no list

    @classmethod
    def from_key(cls, key: Key, item_count: int, dim: int) -> Self:
        (embeddings,) = init_embeddings(key, dim, item_count)
        return cls(embeddings, np.zeros(item_count, np.float32))


class Transitions(NamedTuple):
    """Every pair of consecutive items, in the order of the lists."""

    lists: Array  # [transitions]
    items: Array  # [transitions]
    successors: Array  # [transitions]
    counts: Array  # [lists]


class LmeTables(NamedTuple):
    transition_scores: Array  # [transitions] each one's term of its list's score
    list_scores: Array  # [lists, 1]


def _compute_loss(item: jax.Array, successor: jax.Array, negative: jax.Array, *, l2: jax.Array) -> jax.Array:
    return -compute_lme_log_posterior(item, successor, negative, l2=l2)


def _select_rows(
    embeddings: PyTree, features: None, items: jax.Array, successors: jax.Array
) -> tuple[PyTree, PyTree]:
    return embeddings[items], embeddings[successors]


def compute_transition_weights(points: Array, rows: Array) -> Array:
    """Returns [rows, points]: exp(−Δ) from the `points` at `rows` to every point, and 0 to itself."""
    xp = get_namespace(points)
    squared_norms = (points**2).sum(axis=1)
    squared_distances = (
        multiply_matrices(-2 * points[rows], points.T) + squared_norms + squared_norms[rows, None]
    )
    weights = xp.exp(-xp.sqrt(xp.maximum(squared_distances, 0) + DISTANCE_EPSILON))
    return xp.where(xp.arange(len(points)) == rows[:, None], 0, weights)


def _compute_log_normalizers(points: Array, rows: Array) -> Array:
    """Returns ln Z(a) for the `points` at `rows`."""
    return jnp.log(compute_transition_weights(points, rows).sum(axis=1) + MIN_NORMALIZER)


def _split_rows(row_count: int, device_count: int) -> np.ndarray:
    """Returns [blocks, block size] indices that cover `row_count` rows, padded with the last row."""
    block_size = min(row_count, max(1, BLOCK_CELL_COUNT // row_count))
    block_count = -(-row_count // (block_size * device_count)) * device_count
    return np.minimum(np.arange(block_count * block_size), row_count - 1).reshape(block_count, block_size)


def split_host_rows(rows: np.ndarray, point_count: int) -> list[np.ndarray]:
    """Returns blocks of `rows` whose weights fit in a CPU's cache."""
    block_size = max(HOST_BLOCK_CELL_COUNT // point_count, 32)
    return np.split(rows, range(block_size, len(rows), block_size))


def train_item_embeddings(
    key: Key, params: LmeParams, phase: TrainingPhase
) -> tuple[LmeParams, dict[str, jax.Array]]:
    """A round that leaves the normalizers unchanged."""
    result = phase.train_params(key, params.item_embeddings, _compute_loss, _select_rows)
    return params.replace(item_embeddings=result.params), {"log_posterior": -result.loss}


def train_lme_round(
    key: Key, params: LmeParams, phase: TrainingPhase
) -> tuple[LmeParams, dict[str, jax.Array]]:
    params, info = train_item_embeddings(key, params, phase)
    listed_items, item_count = phase.sampler.candidates, len(params.item_embeddings)
    points = gather_rows(params.item_embeddings, listed_items)
    blocks = parallel.get_local_shard(jnp.asarray(_split_rows(len(points), jax.device_count())))
    block_values = parallel.gather_across_devices(
        lax.map(functools.partial(_compute_log_normalizers, points), blocks)
    )
    log_normalizers = jnp.zeros(item_count).at[listed_items].set(block_values.ravel()[: len(points)])
    return params.replace(log_normalizers=log_normalizers), info


def _compute_tables(params: LmeParams, transitions: Transitions) -> LmeTables:
    embeddings = params.item_embeddings
    distances = compute_lme_distance(embeddings[transitions.items], embeddings[transitions.successors])
    log_probabilities = -distances - params.log_normalizers[transitions.items]
    transition_scores = log_probabilities / transitions.counts[transitions.lists]
    list_scores = np.bincount(transitions.lists, transition_scores, len(transitions.counts)).astype(
        np.float32
    )
    # A list of one item has no transition, and ranks last.
    return LmeTables(
        transition_scores, np.where(transitions.counts > 0, list_scores, list_scores.min() - 1)[:, None]
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Lme(ConfiguredModel[LmeConfig]):
    name = "lme"
    tasks = (RECOMMEND_LISTS,)
    config_class = LmeConfig
    search_space = SearchSpace(
        grid={"dim": (10, 32)}, ranges={"step_size": (0.01, 0.2), "l2": (0.0001, 0.03)}
    )
    reads = ()
    term_reasons: ClassVar = {SCORE_TERM: TermReason("coherent", "Its items go well together")}

    @functools.cached_property
    def transitions(self) -> Transitions:
        positions = self.data.item_positions
        lists = csr.get_entry_rows(positions)
        ordered_items = np.empty_like(positions.indices)
        ordered_items[positions.indptr[lists] + positions.data - 1] = positions.indices
        starts = np.flatnonzero(lists[1:] == lists[:-1])
        counts = np.maximum(self.data.list_lengths - 1, 0).astype(np.float32)
        return Transitions(lists[starts], ordered_items[starts], ordered_items[starts + 1], counts)

    @functools.cached_property
    def listed_items(self) -> np.ndarray:
        return np.unique(self.data.item_positions.indices)

    @functools.cached_property
    def phase(self) -> TrainingPhase:
        """Its pairs are (item, successor), and a negative is any listed item except the first of the pair."""
        items, item_count = self.transitions.items, self.data.item_count
        successors = self.transitions.successors[np.argsort(items, kind="stable")]
        pairs = csr.build_csr(np.bincount(items, minlength=item_count), successors, item_count)
        identity = csr.build_csr(np.ones(item_count, int), np.arange(item_count), item_count)
        return TrainingPhase.from_config(
            self.config, TripleSampler.from_csr(pairs, self.listed_items, identity)
        )

    def init(self, key: Key) -> LmeParams:
        check_size_limit(len(self.listed_items), MAX_LISTED_ITEM_COUNT, "lme", "distinct items in lists")
        return LmeParams.from_key(key, self.data.item_count, self.config.dim)

    def advance(self, key: Key, state: LmeParams) -> tuple[LmeParams, RoundInfo]:
        return run_round(train_lme_round, key, state, self.phase)

    def prepare_state(self, state: LmeParams) -> LmeTables:
        return _compute_tables(state, self.transitions)

    def score(self, state: LmeTables, histories: Histories) -> Scores:
        return Scores(np.ones((len(histories), 1), np.float32), state.list_scores)

    def explain_history(self, state: LmeTables, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        return [HistoryTerms(SCORE_TERM, np.asarray(state.list_scores[lists]).T)]

    def explain(self, state: LmeTables, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        explanations = []
        for list_index in lists:
            score = state.list_scores[list_index]
            rows = slice(*np.searchsorted(self.transitions.lists, [list_index, list_index + 1]))
            list_side = make_term("list", "no transition", score)
            if self.transitions.counts[list_index]:
                values, successors = state.transition_scores[rows], self.transitions.successors[rows]
                list_side = Contribution("list", "item", np.asarray(values), np.asarray(successors))
            explanations.append([list_side, make_term("user", SCORE_TERM, score)])
        return explanations

    def edited(self, state: LmeParams, lists: np.ndarray, *, before: int) -> LmeParams:
        """Z sums over the listed items, so an item that only edits list adds a term while they do."""
        log_normalizers = np.array(state.log_normalizers)
        was_listed = log_normalizers != 0
        is_listed = (
            csr.count_per_column(self.data.item_positions)
            + csr.count_per_column(self.data.trained.item_positions)
            > 0
        )
        if not (signs := is_listed.astype(int) - was_listed).any():
            return state
        items = np.flatnonzero(was_listed | is_listed)
        points, normalizers = state.item_embeddings[items], np.exp(log_normalizers[items], dtype=float)
        for rows in split_host_rows(np.flatnonzero(signs[items]), len(items)):
            weights = compute_transition_weights(points, rows)
            normalizers += signs[items[rows]] @ weights * was_listed[items]  # The weights are symmetric.
            normalizers[rows] = weights @ is_listed[items]
        log_normalizers[items] = np.log(normalizers.clip(0) + MIN_NORMALIZER) * is_listed[items]
        return state.replace(log_normalizers=log_normalizers)

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> LmeParams:
        return LmeParams(state["h"], state["log_z"])
