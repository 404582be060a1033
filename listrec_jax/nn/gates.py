"""Weights each sparse signal by the kind of user and the kind of list."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from listrec_jax._internal.arrays import multiply_matrices
from listrec_jax.types import Array

LIST_GATE_SCALE = 0.3


class GatedSignals(nnx.Module):
    """Σ_f (z·a_f)(1 + 0.3 s·b_f) φ_f(u, l), for a user's statistics z and a list's statistics s.

    It takes the weights a [signals, len(z)] and b [signals, len(s)]. With NumPy weights and statistics, the
    gates are computed in NumPy.
    """

    def __init__(self, user_weights: Array, list_weights: Array) -> None:
        self.user_weights = nnx.Param(user_weights)
        self.list_weights = nnx.Param(list_weights)

    def compute_user_gates(self, user_statistics: Array) -> Array:
        """Returns z·a_f, of shape [..., signals, users]."""
        return multiply_matrices(self.user_weights.get_value(), user_statistics.mT)

    def compute_list_gates(self, list_statistics: Array) -> Array:
        """Returns 1 + 0.3 s·b_f, of shape [..., signals, lists]."""
        return 1 + LIST_GATE_SCALE * multiply_matrices(self.list_weights.get_value(), list_statistics.mT)

    def __call__(
        self,
        user_statistics: Array,
        list_statistics: Array,
        signal_values: Array,
        is_used: Array | bool = True,
    ) -> jax.Array:
        """Returns the sum as [groups, users, lists].

        Args:
            user_statistics: z, [groups, users, len(z)].
            list_statistics: s, [groups, lists, len(s)].
            signal_values: φ, [signals, groups, users, lists]. It gets no gradient.
            is_used: [groups, signals, lists], False where a list does not have a signal.
        """
        list_gates = jnp.where(is_used, self.compute_list_gates(list_statistics), 0)
        return _sum_gated_signals(self.compute_user_gates(user_statistics), list_gates, signal_values)


@jax.custom_vjp
def _sum_gated_signals(user_gates: jax.Array, list_gates: jax.Array, signal_values: jax.Array) -> jax.Array:
    """Returns Σ_f user_gates[g, f, u] · list_gates[g, f, l] · signal_values[f, g, u, l].

    `signal_values` is a constant. The derivative is explicit because the automatic one stores both gates,
    broadcast to the shape of `signal_values`.
    """
    terms = (
        user_gates[:, index, :, None] * list_gates[:, index, None, :] * signal_values[index]
        for index in range(len(signal_values))
    )
    return functools.reduce(jnp.add, terms)


def _compute_gate_gradients(inputs: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[Array, Array, None]:
    user_gates, list_gates, signal_values = inputs
    group_count, signal_count, user_count = user_gates.shape
    products = (signal_values * cotangent).swapaxes(0, 1).reshape(group_count, signal_count * user_count, -1)
    # Products with all signals' gates, masked to the block diagonal, avoid transposing `products`.
    identity = jnp.eye(signal_count)
    user_sums = multiply_matrices(products, list_gates.mT).reshape(*user_gates.shape, signal_count)
    diagonal_gates = (identity[:, :, None] * user_gates[:, None]).reshape(group_count, signal_count, -1)
    list_gradient = multiply_matrices(diagonal_gates, products)
    return (identity[:, None] * user_sums).sum(axis=3), list_gradient, None


_sum_gated_signals.defvjp(lambda *inputs: (_sum_gated_signals(*inputs), inputs), _compute_gate_gradients)
