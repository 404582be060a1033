"""A user's module as pure functions of its arrays, and one training step."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx, struct

from listrec_jax._internal import parallel
from listrec_jax.data.sequences import Sequences
from listrec_jax.errors import ListrecError
from listrec_jax.models.custom_settings import OptimizerLike, make_optimizer, select_settings
from listrec_jax.models.hyperparameters import ModelConfig
from listrec_jax.models.listwise.batches import Batch
from listrec_jax.nn.pooling import MASKED_LOGIT
from listrec_jax.training.listwise import OptimizerState, apply_gradients
from listrec_jax.types import Array, Key, PyTree

DEFAULT_EMBEDDING_STD = 0.02


@struct.dataclass
class ListwiseState:
    """Nested dicts, by the names of the module's attributes. `params` averages the optimizer's iterates."""

    params: PyTree
    constants: PyTree  # The module's other arrays.
    optimizer: OptimizerState[PyTree] | None = None


def takes_items(method: Callable[..., object]) -> bool:
    """Returns whether the unbound `method` has a parameter after its lists."""
    return len(inspect.signature(method).parameters) > 2


class Encoders(nnx.Module):
    """A user's module, completed by a table of list vectors if it has no `encode_lists`."""

    def __init__(self, module: Any, list_count: int, dim: int, *, rngs: nnx.Rngs) -> None:
        self.module = module
        if not hasattr(module, "encode_lists"):
            self.list_embeddings = nnx.Param(DEFAULT_EMBEDDING_STD * rngs.params.normal((list_count, dim)))

    def encode_lists(self, lists: jax.Array, list_items: Sequences | None) -> jax.Array:
        """Returns [*lists.shape, dim]. The module gets the lists as one vector."""
        if not hasattr(self.module, "encode_lists"):
            return self.list_embeddings[lists]
        items = [] if list_items is None else [jax.tree.map(lambda field: field[lists.ravel()], list_items)]
        return self.module.encode_lists(lists.ravel(), *items).reshape(*lists.shape, -1)


def encode_history(module: Any, lists: Sequences, items: Sequences | None) -> jax.Array:
    return module.encode_history(lists) if items is None else module.encode_history(lists, items)


def split_encoders(encoders: Encoders) -> tuple[nnx.GraphDef, PyTree, PyTree, PyTree]:
    """Returns the structure, the parameters, the random state and the constants."""
    if nnx.state(encoders, nnx.BatchStat):
        raise ListrecError(
            "a listwise module cannot have batch statistics, which padding would distort; use nnx.LayerNorm"
        )
    graph, *states = nnx.split(encoders, nnx.Param, nnx.RngState, ...)
    params, random_state, constants = map(nnx.to_pure_dict, states)
    return graph, params, random_state, constants


@dataclasses.dataclass(frozen=True)
class Network:
    """All of `Encoders` but its parameters and constants. Equal instances share compiled code."""

    graph: nnx.GraphDef
    random_structure: Any
    random_shapes: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def from_encoders(cls, encoders: Encoders) -> Self:
        graph, _, random_state, _ = split_encoders(encoders)
        leaves, structure = jax.tree.flatten(random_state)
        return cls(graph, structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves))

    def build_encoders(self, params: PyTree, constants: PyTree, key: Key | None = None) -> Encoders:
        """Returns the encoders in training mode if there is a `key`, and otherwise in evaluation mode."""
        base_key = jax.random.key(0) if key is None else key
        random_leaves = [
            jax.random.split(jax.random.fold_in(base_key, index), leaf.shape)
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            else jnp.zeros(leaf.shape, leaf.dtype)
            for index, leaf in enumerate(self.random_shapes)
        ]
        encoders = nnx.merge(self.graph, params, self.random_structure.unflatten(random_leaves), constants)
        if key is None:
            encoders.eval()
        return encoders


@functools.partial(jax.jit, static_argnums=0)
def compute_history_vectors(
    network: Network, state: ListwiseState, lists: Sequences, items: Sequences | None
) -> jax.Array:
    with jax.default_matmul_precision("float32"):
        return encode_history(network.build_encoders(state.params, state.constants).module, lists, items)


@functools.partial(jax.jit, static_argnums=0)
def compute_list_vectors(
    network: Network, state: ListwiseState, lists: jax.Array, list_items: Sequences | None
) -> jax.Array:
    with jax.default_matmul_precision("float32"):
        return network.build_encoders(state.params, state.constants).encode_lists(lists, list_items)


class StepInputs(NamedTuple):
    """What all devices read in one step."""

    key_data: PyTree
    negatives: Array  # [negatives] list indices
    target_count: Array  # [] in the whole batch
    constants: PyTree
    list_items: Sequences | None  # [lists, length], if `encode_lists` reads them


def compute_batch_loss(
    encoders: Encoders, compute_loss: Callable[..., jax.Array], inputs: StepInputs, batch: Batch
) -> jax.Array:
    """Returns this batch's part of the mean loss. A list that a query reads or predicts is no negative."""
    queries = encode_history(encoders.module, batch.lists, batch.items)
    is_read = batch.lists.causal_mask if queries.ndim == 3 else jnp.ones_like(batch.lists.mask[:, None])
    queries = queries.reshape(*batch.targets.shape[:2], -1)
    lists = jnp.concatenate([inputs.negatives, batch.targets.ravel()])
    negative_vectors, target_vectors = jnp.split(
        encoders.encode_lists(lists, inputs.list_items), [len(inputs.negatives)]
    )
    target_logits = (queries[:, :, None] * target_vectors.reshape(*batch.targets.shape, -1)).sum(axis=-1)

    is_entry = (batch.lists.indices[..., None] == inputs.negatives) & batch.lists.mask[..., None]
    is_excluded = is_read.astype(jnp.float32) @ is_entry.astype(jnp.float32) > 0
    is_excluded |= ((batch.targets[..., None] == inputs.negatives) & batch.is_target[..., None]).any(axis=2)
    negative_logits = jnp.where(is_excluded, MASKED_LOGIT, queries @ negative_vectors.T)
    losses = jax.vmap(jax.vmap(jax.vmap(compute_loss, (0, None))))(target_logits, negative_logits)
    if losses.shape != target_logits.shape:
        raise ListrecError(
            f"`compute_loss` must return a scalar for one target, got shape {losses.shape[3:]}"
        )
    return jnp.where(batch.is_target, losses, 0).sum() / inputs.target_count


@functools.lru_cache(maxsize=8)
def make_step_function(
    network: Network, compute_loss: Callable[..., jax.Array], optimizer: OptimizerLike, config: ModelConfig
) -> Callable[..., PyTree]:
    """Returns `(average, optimizer state, loss sum), StepInputs, Batch -> the first`, for all devices."""

    def run_step(
        carry: tuple[PyTree, OptimizerState[PyTree], Array], inputs: StepInputs, batch: Batch
    ) -> PyTree:
        average, state, loss_sum = carry
        key = jax.random.wrap_key_data(inputs.key_data, impl="rbg")  # Several times faster than the default.
        key = jax.random.fold_in(key, jax.lax.axis_index(parallel.AXIS_NAME))
        loss = functools.partial(compute_loss, **select_settings(compute_loss, config))

        def compute_params_loss(params: PyTree) -> jax.Array:
            return compute_batch_loss(
                network.build_encoders(params, inputs.constants, key), loss, inputs, batch
            )

        value, gradients = parallel.sum_across_devices(jax.value_and_grad(compute_params_loss)(state.iterate))
        return *apply_gradients(
            make_optimizer(optimizer, config), average, state, gradients
        ), loss_sum + value

    return parallel.make_data_parallel_step(run_step)
