"""Causal attention over a history: by distance, as in `lire_seq`, or by content, as in SASRec."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from listrec_jax.data.sequences import Sequences
from listrec_jax.errors import ListrecError
from listrec_jax.nn.pooling import MASKED_LOGIT
from listrec_jax.types import Array

BUCKETS_PER_DOUBLING = 3
TIME_BUCKET_COUNT = 16  # The last starts at 11 years.


def normalize_layer(vectors: Array) -> jax.Array:
    """Returns `vectors` with mean 0 and variance 1 along the last axis: a layer norm without parameters."""
    return jax.nn.standardize(vectors, epsilon=1e-6)


class GapEmbedding(nnx.Module):
    """A learned vector for the time since the previous entry, by powers of 4 seconds. It starts at 0."""

    def __init__(self, dim: int) -> None:
        self.vectors = nnx.Param(jnp.zeros((TIME_BUCKET_COUNT, dim)))

    def __call__(self, lists: Sequences) -> jax.Array:
        """Returns [rows, length, dim]. A gap that is unknown, or below a second, has the first vector."""
        buckets = (jnp.log2(1 + 3 * lists.gaps) / 2 + 1e-3).astype(jnp.int32)
        return self.vectors[jnp.minimum(buckets, TIME_BUCKET_COUNT - 1)]


def _mix_heads(logits: Array, values: Array, lists: Sequences) -> jax.Array:
    """Returns each position's weighted mean of its own and earlier `values` [rows, length, dim].

    Each head of `logits` [rows or 1, heads, length, length] weights an equal slice of the vectors.
    """
    row_count, length, dim = values.shape
    if dim % (head_count := logits.shape[1]):
        raise ListrecError(f"model.dim must be a multiple of model.heads ({head_count}), got {dim}")
    weights = jax.nn.softmax(jnp.where(lists.causal_mask[:, None], logits, MASKED_LOGIT))
    head_values = values.reshape(row_count, length, head_count, -1).swapaxes(1, 2)
    return (weights @ head_values).swapaxes(1, 2).reshape(values.shape)


class DistanceAttention(nnx.Module):
    """O · concat_h Σ_s softmax_s(b_h[bucket(t − s)]) V_h x_s, with bucket(d) = round(3 log2(1 + d)).

    V and O start as the identity, and each head with another rate of decay.
    """

    def __init__(self, dim: int, max_length: int, head_count: int) -> None:
        decay_rates = 2 * (1 - np.arange(head_count) / head_count) ** 2 / BUCKETS_PER_DOUBLING
        buckets = np.arange(_bucket_distances(max_length).max() + 1)
        self.distance_biases = nnx.Param(jnp.asarray(-np.outer(decay_rates, buckets), jnp.float32))
        self.value_projection = nnx.Param(jnp.eye(dim, dtype=jnp.float32))
        self.output_projection = nnx.Param(jnp.eye(dim, dtype=jnp.float32))

    def __call__(self, vectors: Array, lists: Sequences) -> jax.Array:
        """Returns [rows, length, dim] for the `vectors` of the entries of `lists`."""
        logits = self.distance_biases[:, _bucket_distances(vectors.shape[1])]
        values = vectors @ self.value_projection[...]
        return _mix_heads(logits[None], values, lists) @ self.output_projection[...]


def _bucket_distances(length: int) -> np.ndarray:
    distances = np.abs(np.arange(length)[:, None] - np.arange(length))
    return np.rint(BUCKETS_PER_DOUBLING * np.log2(1 + distances)).astype(np.int32)


class SelfAttention(nnx.Module):
    """Scaled dot-product attention, in which an entry reads itself and the earlier ones of its history."""

    def __init__(self, dim: int, head_count: int, *, rngs: nnx.Rngs) -> None:
        self.head_count = head_count
        self.input_projection = nnx.Linear(dim, 3 * dim, use_bias=False, rngs=rngs)
        self.output_projection = nnx.Linear(dim, dim, rngs=rngs)

    def __call__(self, vectors: jax.Array, lists: Sequences) -> jax.Array:
        """Returns [rows, length, dim] for the `vectors` of the entries of `lists`."""
        queries, keys, values = jnp.split(self.input_projection(vectors), 3, axis=-1)
        heads = zip(
            *(jnp.array_split(array, self.head_count, axis=-1) for array in (queries, keys)), strict=True
        )
        logits = jnp.stack([query @ key.mT / query.shape[-1] ** 0.5 for query, key in heads], axis=1)
        return self.output_projection(_mix_heads(logits, values, lists))


class FeedForward(nnx.Module):
    """W2 relu(W1 x), with as many hidden units as inputs."""

    def __init__(self, dim: int, *, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(dim, dim, rngs=rngs)
        self.output = nnx.Linear(dim, dim, rngs=rngs)

    def __call__(self, vectors: jax.Array) -> jax.Array:
        return self.output(jax.nn.relu(self.hidden(vectors)))
