"""AdamW with iterate averaging, for a listwise loss over dense weights and one embedding table."""

import dataclasses
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import lax

from listrec_jax._internal import parallel
from listrec_jax._internal.arrays import fuse_on_cpu
from listrec_jax.types import Array, PyTree, Scalar

AVERAGING_RECENCY = 4  # The average spans about the last quarter of the steps.

type GradientFunction[Params] = Callable[[Params, jax.Array], tuple[jax.Array, Params]]
"""Maps the parameters and a step index to this device's part of the loss and of its gradient."""


@struct.dataclass
class OptimizerState[Params]:
    """What training needs beside the averaged parameters."""

    iterate: Params
    adam: optax.ScaleByAdamState


@struct.dataclass
class UpdateRule[Params]:
    """The settings of `apply_gradients`."""

    step_sizes: Params  # One value for each parameter.
    weight_decay: Scalar  # Applies to the table only.
    table_name: str = struct.field(pytree_node=False)  # The field of the parameters that is the table.


def init_optimizer[Params](params: Params) -> OptimizerState[Params]:
    """Returns the optimizer state before the first step, as host arrays."""
    zeros = jax.tree.map(np.zeros_like, params)
    return OptimizerState(params, optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros))


class _AdamArrays(NamedTuple):
    average: PyTree
    iterate: PyTree
    mu: PyTree
    nu: PyTree


def _run_adam(
    state: _AdamArrays, gradients: PyTree, step_sizes: PyTree, step_count: Array, weight_decay: Scalar
) -> _AdamArrays:
    adam = optax.ScaleByAdamState(step_count, state.mu, state.nu)
    directions, adam = optax.scale_by_adam().update(gradients, adam)
    directions = optax.tree.add_scale(directions, weight_decay, state.iterate)
    updates = jax.tree.map(lambda step_size, direction: -step_size * direction, step_sizes, directions)
    iterate = optax.apply_updates(state.iterate, updates)
    averaging_rate = AVERAGING_RECENCY / (AVERAGING_RECENCY + step_count)
    return _AdamArrays(
        optax.incremental_update(iterate, state.average, averaging_rate), iterate, adam.mu, adam.nu
    )


def apply_gradients[Params](
    average: Params, optimizer: OptimizerState[Params], gradients: Params, rule: UpdateRule[Params]
) -> tuple[Params, OptimizerState[Params]]:
    """Returns the averaged parameters and the optimizer state after one descent step.

    A table row whose gradient is zero keeps its value, moments and average, so a row that is absent from the
    batch is neither decayed nor moved by momentum.
    """
    get_table = operator.attrgetter(rule.table_name)

    def replace_table(params: PyTree, table: Array | None = None) -> PyTree:
        return dataclasses.replace(params, **{rule.table_name: table})

    step_count = optimizer.adam.count
    state = _AdamArrays(average, optimizer.iterate, optimizer.adam.mu, optimizer.adam.nu)
    # The small dense weights share one kernel, which compiles sooner than one for each.
    dense_state = fuse_on_cpu(_run_adam)(
        _AdamArrays(*map(replace_table, state)),
        replace_table(gradients),
        replace_table(rule.step_sizes),
        step_count,
        0.0,
    )
    tables = _AdamArrays(*map(get_table, state))
    updated_tables = _run_adam(
        tables, get_table(gradients), get_table(rule.step_sizes), step_count, rule.weight_decay
    )
    has_gradient = (get_table(gradients) != 0).any(axis=1, keepdims=True)
    average, iterate, mu, nu = (
        replace_table(dense, jnp.where(has_gradient, updated, previous))
        for dense, updated, previous in zip(dense_state, updated_tables, tables, strict=True)
    )
    return average, OptimizerState(iterate, optax.ScaleByAdamState(step_count + 1, mu, nu))


def run_steps[Params](
    compute_gradients: GradientFunction[Params],
    average: Params,
    optimizer: OptimizerState[Params],
    rule: UpdateRule[Params],
    step_count: int | Array,
) -> tuple[Params, OptimizerState[Params], jax.Array]:
    """Inside a data-parallel step, returns the state after `step_count` updates and their mean loss."""

    def run_step(
        step: jax.Array, carry: tuple[Params, OptimizerState[Params], jax.Array]
    ) -> tuple[Params, OptimizerState[Params], jax.Array]:
        average, optimizer, mean_loss = carry
        loss, gradients = parallel.sum_across_devices(compute_gradients(optimizer.iterate, step))
        return *apply_gradients(average, optimizer, gradients, rule), mean_loss + loss / step_count

    return lax.fori_loop(0, step_count, run_step, (average, optimizer, jnp.float32(0)))
