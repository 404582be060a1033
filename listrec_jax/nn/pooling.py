"""Reduces a padded sequence of vectors to one vector."""

import jax
import jax.numpy as jnp
from flax import nnx

from listrec_jax.types import Array

MASKED_LOGIT = -1e9  # Finite, so that a row without entries has a finite gradient.


def pool_vectors(vectors: Array, mask: Array, *, power: float = 0.5) -> jax.Array:
    """Returns Σ vectors / nᵖᵒʷᵉʳ over the n entries of `mask` [..., length], or 0 if there are none.

    Lire+ pools with the default. A `power` of 1 gives the mean.

    >>> pool_vectors(jnp.array([[1.0], [3.0], [9.0]]), jnp.array([True, True, False]), power=1).tolist()
    [2.0]
    """
    counts = jnp.maximum(mask.sum(axis=-1, keepdims=True), 1)
    return jnp.where(mask[..., None], vectors, 0).sum(axis=-2) / counts**power


class AttentionPooling(nnx.Module):
    """The mean of the vectors x under the weights softmax(q·x + b_position). It starts as the plain mean."""

    def __init__(self, dim: int, max_length: int) -> None:
        self.query = nnx.Param(jnp.zeros(dim))
        self.position_biases = nnx.Param(jnp.zeros(max_length))

    def __call__(self, vectors: Array, mask: Array) -> jax.Array:
        """Returns [..., dim] for `vectors` [..., length, dim], and 0 for a row without entries."""
        logits = vectors @ self.query[...] + self.position_biases[: mask.shape[-1]]
        weights = jax.nn.softmax(jnp.where(mask, logits, MASKED_LOGIT)) * mask
        return (weights[..., None] * vectors).sum(axis=-2)
