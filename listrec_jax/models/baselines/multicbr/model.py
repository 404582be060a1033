"""MultiCBR as a model: its settings, initialization, fold-in and explanations."""

import dataclasses
import functools
import math
from typing import Annotated

import jax
import numpy as np
import optax

from listrec_jax._internal import csr, parallel
from listrec_jax._internal.resources import check_memory, check_size_limit
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import Histories
from listrec_jax.errors import ListrecError
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.baselines.graph import compute_edge_weights
from listrec_jax.models.baselines.multicbr.training import (
    LossSettings,
    MultiCbrState,
    RoundData,
    train_multicbr_round,
)
from listrec_jax.models.baselines.multicbr.views import (
    Graphs,
    MultiCbrParams,
    View,
    ViewSettings,
    compute_views,
    fuse_views,
)
from listrec_jax.models.embedding import (
    EmbeddingConfig,
    EmbeddingModel,
    EmbeddingTables,
    VectorTerm,
    init_embeddings,
)
from listrec_jax.models.explanations import Contribution, make_term
from listrec_jax.models.hyperparameters import EpochCount, SearchSpace, StepSize
from listrec_jax.models.pairwise import run_round
from listrec_jax.training import TripleSampler
from listrec_jax.training.pairwise import choose_batch_size
from listrec_jax.types import Key

VIEW_COUNT = 3
MAX_EPOCH_EDGE_COUNT = 10**10  # Every step propagates over all edges.
BYTES_PER_PARAMETER = 160  # Adam's moments, and each view's layers with their gradients.
LayerWeights = Annotated[tuple[float, ...], Setting("That view's weights of layer 0 and each later layer.")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiCbrConfig(EmbeddingConfig):
    """The defaults are the authors' settings for Youshu."""

    step_size: StepSize = 0.001
    weight_decay: Annotated[float, Setting("Multiple of each parameter that is added to its gradient.")] = (
        1e-5
    )
    batch_size: Annotated[int, Setting("Triples in one step.", minimum=1, maximum=2**14)] = 2048
    epochs: EpochCount = 5
    view_weights: Annotated[
        tuple[float, ...], Setting("Weights of the user–list, user–item and list–item views.")
    ] = (0.35, 0.15, 0.5)
    user_list_layers: LayerWeights = (0.7, 0.2, 0.1)
    user_item_layers: LayerWeights = (0.6, 0.2, 0.2)
    list_item_layers: LayerWeights = (0.6, 0.1, 0.3)
    noise_norms: Annotated[tuple[float, ...], Setting("Norm ε of the noise in each of the three graphs.")] = (
        0.2,
        0.1,
        0.1,
    )
    contrast_weight: Annotated[float, Setting("Weight λ of the contrastive loss.")] = 0.04
    temperature: Annotated[float, Setting("Temperature of the contrastive loss.", minimum=0.01)] = 0.23

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("view_weights", "noise_norms"):
            if len(values := getattr(self, name)) != VIEW_COUNT:
                raise ListrecError(f"model.{name} must have {VIEW_COUNT} numbers, got {values}")
        for name in ("user_list_layers", "user_item_layers", "list_item_layers"):
            if not 2 <= len(values := getattr(self, name)) <= 10:
                raise ListrecError(f"model.{name} must have 2 to 10 numbers, got {values}")

    def get_view_settings(self) -> tuple[ViewSettings, ...]:
        layer_weights = map(tuple, (self.user_list_layers, self.user_item_layers, self.list_item_layers))
        return tuple(map(ViewSettings, self.view_weights, layer_weights, self.noise_norms))


class MultiCbrTables(EmbeddingTables):
    follow_view: View[np.ndarray]
    consumption_view: View[np.ndarray]
    membership_view: View[np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class MultiCbr(EmbeddingModel[MultiCbrConfig]):
    name = "multicbr"
    config_class = MultiCbrConfig
    search_space = SearchSpace(
        ranges={"step_size": (0.002, 0.01), "contrast_weight": (0.01, 0.2), "temperature": (0.15, 0.4)}
    )

    @functools.cached_property
    def graphs(self) -> Graphs:
        return Graphs.from_feedback(self.data)

    @functools.cached_property
    def degrees(self) -> tuple[np.ndarray, np.ndarray]:
        """Each list's degree in the user–list graph, and each item's in the user–item graph."""
        data = self.data
        list_degrees = csr.count_per_column(data.follows)
        if data.consumed.nnz:
            return list_degrees, data.item_counts[0]
        return list_degrees, list_degrees @ data.list_items

    @functools.cached_property
    def round_data(self) -> RoundData:
        config = self.config
        sampler = TripleSampler.from_csr(self.data.follows, self.data.nonempty_lists)
        pair_count = int(sampler.pair_count)
        batch_size = choose_batch_size(pair_count, config.batch_size)
        loss_settings = LossSettings(config.get_view_settings(), config.contrast_weight, config.temperature)
        return RoundData(
            sampler,
            self.graphs.copy_to_devices(),
            jax.tree.map(np.float32, loss_settings),
            step_count=np.array(config.epochs * math.ceil(pair_count / batch_size), np.int32),
            step_size=np.array(config.step_size, np.float32),
            weight_decay=np.array(config.weight_decay, np.float32),
            batch_size=batch_size,
        )

    def init(self, key: Key) -> MultiCbrState:
        data = self.data
        dim, row_counts = self.config.dim, (data.user_count, data.list_count, data.item_count)
        edge_count = data.follows.nnz + data.consumed.nnz + data.item_positions.nnz
        step_count = math.ceil(data.follows.nnz / self.config.batch_size)
        check_size_limit(
            edge_count * step_count,
            MAX_EPOCH_EDGE_COUNT,
            self.name,
            "edges × steps in an epoch",
            "increase model.batch_size",
        )
        check_memory(
            BYTES_PER_PARAMETER * sum(row_counts) * dim,
            f"multicbr with model.dim={dim:,} on {sum(row_counts):,} users, lists and items",
        )
        tables = init_embeddings(key, dim, *row_counts, scale=1)
        params = MultiCbrParams(*(table * math.sqrt(2 / (len(table) + dim)) for table in tables))  # Xavier
        return MultiCbrState(params, parallel.copy_to_host(optax.scale_by_adam().init(params)))

    def advance(self, key: Key, state: MultiCbrState) -> tuple[MultiCbrState, RoundInfo]:
        if not self.round_data.step_count:
            return state, {}
        return run_round(train_multicbr_round, key, state, self.round_data)

    def strip_optimizer_state(self, state: MultiCbrState) -> MultiCbrState:
        return MultiCbrState(state.params)

    def prepare_state(self, state: MultiCbrState) -> MultiCbrTables:
        follow_view, *other_views = compute_views(state.params, self.graphs, self.config.get_view_settings())
        # An added list has no edge in the user–list graph only because it has had no exposure.
        views = [follow_view._replace(lists=self.extend_list_table(follow_view.lists)), *other_views]
        return MultiCbrTables(*fuse_views(views), *views)

    def fold_in_user(self, state: MultiCbrTables, history: Histories) -> list[VectorTerm]:
        """Returns the three views of a node with a zero embedding."""
        followed, items = history.lists.indices, self.data.get_history_items(history).indices
        follow_settings, consumption_settings, _ = self.config.get_view_settings()
        list_degrees, item_degrees = self.degrees
        list_terms = _propagate_to_new_node(state.follow_view, follow_settings, followed, list_degrees)
        item_terms = _propagate_to_new_node(state.consumption_view, consumption_settings, items, item_degrees)
        item_terms += state.membership_view.columns[items] / max(len(items), 1)
        return [VectorTerm("list", followed, list_terms), VectorTerm("item", items, item_terms)]

    def explain_list_side(
        self, state: MultiCbrTables, history: Histories, user_vector: np.ndarray, list_index: int
    ) -> list[Contribution]:
        items, _ = csr.get_row(self.data.list_items, list_index)
        own_vector = state.follow_view.lists[list_index] + state.membership_view.lists[list_index]
        item_scores = state.consumption_view.columns[items] @ user_vector / len(items)
        return [
            Contribution("list", "item", item_scores, items),
            make_term("list", "the list itself", own_vector @ user_vector),
        ]

    def edited(self, state: MultiCbrState, lists: np.ndarray, *, before: int) -> MultiCbrState:
        list_embeddings = self.extend_list_table(np.asarray(state.params.list_embeddings))
        return MultiCbrState(state.params.replace(list_embeddings=list_embeddings))


def _propagate_to_new_node(
    view: View[np.ndarray], settings: ViewSettings, neighbors: np.ndarray, degrees: np.ndarray
) -> np.ndarray:
    """Returns [neighbors, dim] terms that sum to a new node's weighted, normalized layers.

    A neighbor can only turn a normalized layer. So its term is the part of its message that is orthogonal to
    the layer, plus an equal fraction of the layer.
    """
    edge_weights = compute_edge_weights(degrees[neighbors])
    terms = np.zeros((len(neighbors), view.columns.shape[1]), np.float32)
    for weight, layer in zip(settings.layer_weights[1:], view.column_layers[:-1], strict=True):
        messages = edge_weights * layer[neighbors]
        messages /= max(np.linalg.norm(messages.sum(axis=0)), csr.MIN_NORM)
        direction = messages.sum(axis=0)
        corrections = np.outer(1 / max(len(neighbors), 1) - messages @ direction, direction)
        terms += settings.weight * weight * (messages + corrections)
    return terms
