"""A step of any Optax optimizer, with a running average of its iterates."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from listrec_jax._internal import parallel

AVERAGING_RECENCY = 4  # The average spans about the last quarter of the steps.


@struct.dataclass
class OptimizerState[Params]:
    """What training needs beside the averaged parameters."""

    iterate: Params
    step_count: Any  # [] int32
    inner: optax.OptState

    @classmethod
    def from_params(cls, optimizer: optax.GradientTransformation, params: Params) -> Self:
        """Returns the state before the first step."""
        with jax.transfer_guard("allow"):
            return parallel.copy_to_host(cls(params, jnp.int32(0), jax.jit(optimizer.init)(params)))

    @classmethod
    def from_earlier_fields(cls, iterate: Params, adam: optax.ScaleByAdamState) -> Self:
        """Formats 1 and 2 stored it for Lire+ alone."""
        return cls(iterate, adam.count, (adam, optax.EmptyState()))


def apply_gradients[Params](
    optimizer: optax.GradientTransformation, average: Params, state: OptimizerState[Params], gradients: Params
) -> tuple[Params, OptimizerState[Params]]:
    """Returns the averaged parameters and the optimizer state after one descent step."""
    updates, inner = optimizer.update(gradients, state.inner, state.iterate)
    iterate = optax.apply_updates(state.iterate, updates)
    averaging_rate = AVERAGING_RECENCY / (AVERAGING_RECENCY + state.step_count)
    average = optax.incremental_update(iterate, average, averaging_rate)
    return average, OptimizerState(iterate, state.step_count + 1, inner)
