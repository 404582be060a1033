"""A training round of Lire+, as a pure function of a key, the state and the data."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from listrec_jax._internal import parallel
from listrec_jax._internal.arrays import fuse_on_cpu
from listrec_jax._internal.randomness import derive_device_seed
from listrec_jax.models.lire_plus import aggregation, objective, sampling
from listrec_jax.models.lire_plus.config import LirePlusConfig
from listrec_jax.models.lire_plus.layout import BatchLayout
from listrec_jax.models.lire_plus.ragged import add_at
from listrec_jax.models.lire_plus.state import LirePlusParams, map_list_tables
from listrec_jax.models.lire_plus.training_data import TrainingData
from listrec_jax.training import listwise
from listrec_jax.types import Array, Key, Scalar

# Step sizes, relative to that of the list embeddings.
PROJECTION_STEP_RATIO = 0.6
COLD_PROJECTION_STEP_RATIO = 0.2  # A larger step memorizes the popularity of the training lists.
GATE_STEP_RATIO = 8  # These few weights have a gradient from every user, so they tolerate large steps.
MAX_ACCELERATOR_CELLS = 2**24  # The (user, candidate) pairs of one microbatch.

type LossAndGradients = tuple[jax.Array, LirePlusParams]
type RoundState = tuple[LirePlusParams, listwise.OptimizerState[LirePlusParams]]  # The average comes first.


class RoundSettings(NamedTuple):
    """The settings of a round that can change without compiling."""

    step_count: int | Array
    mask_rates: sampling.MaskRates
    dropout_rate: Scalar
    step_sizes: LirePlusParams  # One value for each parameter.
    weight_decay: Scalar  # Of the list embeddings.

    @classmethod
    def from_config(
        cls,
        config: LirePlusConfig,
        step_count: int,
        mean_followers: float,
        list_step_ratios: np.ndarray | float,
    ) -> Self:
        dropout_scale = min(math.sqrt(config.dropout_followers / mean_followers), 1) or 1
        embedding_step = np.array(config.step_size, np.float32)
        projection_step, gate_step = PROJECTION_STEP_RATIO * embedding_step, GATE_STEP_RATIO * embedding_step
        step_sizes = LirePlusParams(
            list_embeddings=np.asarray(embedding_step * list_step_ratios),
            content_projection=projection_step,
            cold_content_projection=COLD_PROJECTION_STEP_RATIO * embedding_step,
            item_projection=projection_step,
            history_projection=projection_step,
            prior_weights=gate_step,
            user_gate_weights=gate_step,
            list_gate_weights=gate_step,
            attribute_embeddings=projection_step,
        )
        return cls(
            np.array(step_count, np.int32),
            sampling.MaskRates(
                *np.array([config.hide, config.hide_histories, config.hide_users], np.float32)
            ),
            np.array(config.dropout * dropout_scale, np.float32),
            step_sizes,
            np.array(config.decay, np.float32),
        )

    def make_optimizer(self) -> optax.GradientTransformation:
        """Returns AdamW with a step size for each parameter."""

        def scale_directions(directions: LirePlusParams, params: LirePlusParams) -> LirePlusParams:
            decayed = directions.list_embeddings + self.weight_decay * params.list_embeddings
            directions = dataclasses.replace(directions, list_embeddings=decayed)
            return jax.tree.map(
                lambda step_size, direction: None if direction is None else -step_size * direction,
                self.step_sizes,
                directions,
            )

        return optax.chain(optax.scale_by_adam(), optax.stateless(scale_directions))


def init_optimizer(params: LirePlusParams) -> listwise.OptimizerState[LirePlusParams]:
    """Returns the state of `make_optimizer` before the first step, without compiling."""
    step_count, zeros = np.zeros((), np.int32), jax.tree.map(np.zeros_like, params)
    return listwise.OptimizerState(
        params, step_count, (optax.ScaleByAdamState(step_count, zeros, zeros), optax.EmptyState())
    )


def apply_gradients(settings: RoundSettings, state: RoundState, gradients: LirePlusParams) -> RoundState:
    """Takes one step. A list embedding without a gradient keeps its value, its moments and its average."""
    has_gradient = (gradients.list_embeddings != 0).any(axis=1, keepdims=True)
    updated = listwise.apply_gradients(settings.make_optimizer(), *state, gradients)
    return map_list_tables(lambda new, old: jnp.where(has_gradient, new, old), updated, state)


def assign_microbatches(layout: BatchLayout) -> jax.Array:
    """Inside a data-parallel step, returns this device's groups, as [microbatches, groups in each].

    One group fits in the cache of a CPU, whereas an accelerator needs large kernels.
    """
    groups_per_device = math.ceil(layout.group_count / jax.device_count())
    max_cells = 0 if jax.default_backend() == "cpu" else MAX_ACCELERATOR_CELLS
    max_size = max(max_cells // (layout.group_size * layout.candidate_count), 1)
    microbatch_count = math.ceil(groups_per_device / max_size)
    microbatch_size = math.ceil(groups_per_device / microbatch_count)
    groups = jnp.arange(jax.device_count() * microbatch_count * microbatch_size)
    return parallel.get_local_shard(groups).reshape(microbatch_count, microbatch_size)


def compute_gradients(
    layout: BatchLayout,
    compute_loss: objective.Loss,
    data: TrainingData,
    settings: RoundSettings,
    seed: Array,
    microbatches: jax.Array,
    params: LirePlusParams,
    step: Array,
) -> LossAndGradients:
    """Returns the loss of the groups in `microbatches` at one step, and its gradient."""
    list_embeddings = jnp.asarray(params.list_embeddings)
    # The loss reads the list embeddings through `BatchEmbeddings`, so their gradient is scattered below.
    dense_params = dataclasses.replace(params, list_embeddings=jnp.zeros(()))
    differentiate_loss = jax.value_and_grad(objective.compute_batch_loss, argnums=(0, 1))

    def add_microbatch(totals: LossAndGradients, groups: jax.Array) -> tuple[LossAndGradients, None]:
        total_loss, total_gradients = totals
        sample = fuse_on_cpu(lambda *arrays: sampling.sample_groups(data, layout, *arrays))
        users, candidates = sample(settings.mask_rates, seed, step, groups)
        embeddings, batch = objective.build_batch(
            data, layout, users, candidates, list_embeddings, settings.dropout_rate
        )
        loss, (dense_gradients, row_gradients) = differentiate_loss(
            dense_params, embeddings, batch, compute_loss
        )

        warm_lists = candidates.lists[:, layout.cold_count :]
        table_gradient = add_at(total_gradients.list_embeddings, warm_lists, row_gradients.warm_candidates)
        table_gradient = aggregation.add_pooling_gradient(table_gradient, data, users, row_gradients.pooled)
        gradients = jax.tree.map(jnp.add, total_gradients, dense_gradients)
        return (total_loss + loss, dataclasses.replace(gradients, list_embeddings=table_gradient)), None

    return lax.scan(add_microbatch, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)), microbatches)[0]


def run_round(
    layout: BatchLayout,
    compute_loss: objective.Loss,
    key: Key,
    state: RoundState,
    data: TrainingData,
    settings: RoundSettings,
) -> tuple[RoundState, jax.Array]:
    """Inside a data-parallel step, returns the state after one round and its mean loss."""
    seed, microbatches = derive_device_seed(key), assign_microbatches(layout)

    def run_step(step: jax.Array, carry: tuple[RoundState, jax.Array]) -> tuple[RoundState, jax.Array]:
        state, mean_loss = carry
        loss, gradients = parallel.sum_across_devices(
            compute_gradients(
                layout, compute_loss, data, settings, seed, microbatches, state[1].iterate, step
            )
        )
        return apply_gradients(settings, state, gradients), mean_loss + loss / settings.step_count

    return lax.fori_loop(0, settings.step_count, run_step, (state, jnp.float32(0)))


@functools.cache
def make_round_function(
    layout: BatchLayout, compute_loss: objective.Loss
) -> Callable[..., tuple[RoundState, jax.Array]]:
    """Returns `run_round` for its first two arguments, compiled for all devices."""
    parallel_step = parallel.make_data_parallel_step(
        lambda arguments, *_: run_round(layout, compute_loss, *arguments)
    )
    return lambda *arguments: parallel_step(arguments, ())
