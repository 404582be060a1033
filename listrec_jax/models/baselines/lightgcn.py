"""LightGCN: BPR on embeddings averaged over the layers of the user–list graph (He et al., 2020)."""

import dataclasses
import functools
import math
from typing import Annotated

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from listrec_jax import losses
from listrec_jax._internal import csr, parallel
from listrec_jax._internal.resources import check_memory
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import Histories
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.baselines.graph import (
    GraphOperator,
    build_adjacency,
    compute_edge_weights,
    propagate_layers,
    sum_tables,
)
from listrec_jax.models.embedding import (
    EmbeddingConfig,
    EmbeddingModel,
    EmbeddingTables,
    VectorTerm,
    init_embeddings,
)
from listrec_jax.models.hyperparameters import EpochCount, L2Weight, SearchSpace, StepSize
from listrec_jax.models.pairwise import run_round
from listrec_jax.models.warm_start import PreviousState, transfer_arrays
from listrec_jax.training.pairwise_loop import NEGATIVES_PER_GROUP, POSITIVES_PER_GROUP
from listrec_jax.training.sampling import Triples, TripleSampler, sample_triples
from listrec_jax.types import Array, Key, PyTree, Scalar

MIN_DERIVED_BATCH_SIZE = 8192
MAX_DERIVED_STEPS_PER_EPOCH = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class LightGcnConfig(EmbeddingConfig):
    layers: Annotated[int, Setting("Propagation layers.", minimum=1, maximum=100)] = 3
    step_size: StepSize = 0.03
    l2: L2Weight = 0.008
    batch_size: Annotated[
        int, Setting("Triples in one step; 0 chooses 8,192, or an eighth of the follows if that is more.")
    ] = 0
    epochs: EpochCount = 5


class LightGcnState(flax.struct.PyTreeNode):
    node_embeddings: Array  # Layer 0, [users + lists, dim], users first.
    optimizer_state: optax.ScaleByAdamState | None = None


class LightGcnTables(EmbeddingTables):
    list_messages: np.ndarray  # [lists, dim] what each list adds to a follower, before degree normalization


class _RoundData(flax.struct.PyTreeNode):
    sampler: TripleSampler
    adjacency: GraphOperator
    step_count: Array
    step_size: Array
    l2: Array
    layer_count: int = flax.struct.field(pytree_node=False)
    group_count: int = flax.struct.field(pytree_node=False)


def compute_loss(outputs: jax.Array, embeddings: jax.Array, triples: Triples, l2: Scalar) -> jax.Array:
    """Returns BPR's negative log-posterior per positive, with the prior on layer 0.

    Args:
        outputs: the mean over the layers, [nodes, dim].
        embeddings: layer 0, [nodes, dim].
        triples: groups of node indices. The prior counts each node of a group once.
        l2: λ.
    """
    log_likelihoods = losses.compute_bpr_log_posterior(
        outputs[triples.users][:, None, None],
        outputs[triples.positives][:, :, None],
        outputs[triples.negatives][:, None, :],
        l2=0.0,
    )
    log_priors = losses.compute_log_prior(embeddings[jnp.column_stack(triples)], l2=l2)
    return -(log_likelihoods.mean() + log_priors.sum() / triples.positives.size)


def _train_round(
    key: Key, state: LightGcnState, data: _RoundData
) -> tuple[LightGcnState, dict[str, jax.Array]]:
    """Runs Adam steps. The devices divide the graph's edges, and each scores the whole batch."""

    def compute_batch_loss(embeddings: jax.Array, nodes: Triples) -> jax.Array:
        layers = propagate_layers(data.adjacency, embeddings, data.layer_count)
        return compute_loss(sum_tables(layers) / len(layers), embeddings, nodes, data.l2)

    def run_step(step: jax.Array, carry: tuple[LightGcnState, jax.Array]) -> tuple[LightGcnState, jax.Array]:
        embeddings, optimizer_state = carry[0].node_embeddings, carry[0].optimizer_state
        users, positives, negatives = sample_triples(
            key,
            data.sampler,
            data.group_count,
            positives_per_group=POSITIVES_PER_GROUP,
            negatives_per_group=NEGATIVES_PER_GROUP,
            stream=step,
        )
        nodes = Triples(users, data.sampler.user_count + positives, data.sampler.user_count + negatives)
        loss, gradient = jax.value_and_grad(compute_batch_loss)(embeddings, nodes)
        update, optimizer_state = optax.scale_by_adam().update(gradient, optimizer_state)
        return LightGcnState(embeddings - data.step_size * update, optimizer_state), loss

    state, loss = lax.fori_loop(0, data.step_count, run_step, (state, jnp.zeros(())))
    return state, {"log_posterior": -loss}


@dataclasses.dataclass(frozen=True, eq=False)
class LightGcn(EmbeddingModel[LightGcnConfig]):
    """Every step updates every node, so this model does not use the row-sparse trainer."""

    name = "lightgcn"
    reads = ("lists",)
    config_class = LightGcnConfig
    search_space = SearchSpace(
        grid={"layers": (2, 3, 4)}, ranges={"step_size": (0.01, 0.1), "l2": (0.001, 0.02)}
    )

    @functools.cached_property
    def adjacency(self) -> GraphOperator:
        return build_adjacency(GraphOperator((self.data.follows,)))

    @functools.cached_property
    def list_degrees(self) -> np.ndarray:
        return csr.count_per_column(self.data.follows)

    @property
    def batch_size(self) -> int:
        """Every step propagates over the whole graph, so a fixed size would make an epoch quadratic."""
        derived_size = max(
            MIN_DERIVED_BATCH_SIZE, math.ceil(self.data.follows.nnz / MAX_DERIVED_STEPS_PER_EPOCH)
        )
        return self.config.batch_size or derived_size

    @functools.cached_property
    def round_data(self) -> _RoundData:
        config, sampler = self.config, TripleSampler.from_csr(self.data.follows, self.data.nonempty_lists)
        pair_count = int(sampler.pair_count)
        return _RoundData(
            sampler,
            self.adjacency.copy_to_devices(is_symmetric=True),
            step_count=np.array(config.epochs * math.ceil(pair_count / self.batch_size), np.int32),
            step_size=np.array(config.step_size, np.float32),
            l2=np.array(config.l2, np.float32),
            layer_count=config.layers,
            group_count=math.ceil(min(self.batch_size, pair_count) / POSITIVES_PER_GROUP),
        )

    def init(self, key: Key) -> LightGcnState:
        node_count, follow_count = self.data.user_count + self.data.list_count, self.data.follows.nnz
        check_memory(
            (40 * node_count + follow_count + 32 * min(self.batch_size, follow_count)) * self.config.dim,
            f"lightgcn with model.dim={self.config.dim:,} on {node_count:,} users and lists",
        )
        (embeddings,) = init_embeddings(key, self.config.dim, node_count)
        return LightGcnState(embeddings, parallel.copy_to_host(optax.scale_by_adam().init(embeddings)))

    def advance(self, key: Key, state: LightGcnState) -> tuple[LightGcnState, RoundInfo]:
        if not self.round_data.step_count:
            return state, {}
        return run_round(_train_round, key, state, self.round_data)

    def strip_optimizer_state(self, state: LightGcnState) -> LightGcnState:
        return LightGcnState(state.node_embeddings)

    def prepare_state(self, state: LightGcnState) -> LightGcnTables:
        layer_count, user_count = self.config.layers, self.data.user_count
        scaled_embeddings = np.asarray(state.node_embeddings) / np.float32(layer_count + 1)
        messages = sum_tables(propagate_layers(self.adjacency, scaled_embeddings, layer_count - 1))
        outputs = scaled_embeddings + self.adjacency @ messages
        return LightGcnTables(outputs[:user_count], outputs[user_count:], messages[user_count:])

    def fold_in_user(self, state: LightGcnTables, history: Histories) -> list[VectorTerm]:
        """Returns what a node with a zero embedding would aggregate from the followed lists."""
        followed = history.lists.indices
        edge_weights = compute_edge_weights(self.list_degrees[followed])
        return [VectorTerm("list", followed, edge_weights * state.list_messages[followed])]

    def erase_users(self, state: LightGcnState, is_erased: np.ndarray) -> LightGcnState:
        is_kept = ~np.pad(is_erased, (0, self.data.list_count))
        return LightGcnState(np.where(is_kept[:, None], state.node_embeddings, np.float32(0)))

    def transfer_state(self, key: Key, previous: PreviousState) -> LightGcnState:
        def split_nodes(state: LightGcnState, user_count: int) -> dict[str, np.ndarray]:
            users, lists = np.split(np.asarray(state.node_embeddings), [user_count])
            return {"user_embeddings": users, "list_embeddings": lists}

        initial = self.init(key)
        previous_tables = split_nodes(previous.state, len(previous.mapping.users.target_indices))
        tables = transfer_arrays(
            split_nodes(initial, self.data.user_count), previous._replace(state=previous_tables)
        )
        return initial.replace(
            node_embeddings=np.vstack([tables["user_embeddings"], tables["list_embeddings"]])
        )

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> LightGcnState:
        if "count" not in state:  # A finished run has no Adam moments.
            return LightGcnState(state["vectors"])
        return LightGcnState(
            state["vectors"], optax.ScaleByAdamState(state["count"], state["mu"], state["nu"])
        )
