"""The listwise loss of Lire+, and the batch that it reads."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from listrec_jax import losses
from listrec_jax._internal.arrays import gather_rows, multiply_matrices
from listrec_jax.models.lire_plus import aggregation, scoring
from listrec_jax.models.lire_plus.hashing import derive_seeds, sample_uniform
from listrec_jax.models.lire_plus.layout import BatchLayout
from listrec_jax.models.lire_plus.sampling import Candidates, MaskedUsers, Stream
from listrec_jax.models.lire_plus.signals import Signal
from listrec_jax.models.lire_plus.state import LirePlusParams
from listrec_jax.models.lire_plus.training_data import TrainingData
from listrec_jax.types import Array, Scalar

CONTENT_DROPOUT_RATIO = 0.6  # The dropout rate of c_u, relative to that of w_u.
TARGET_WEIGHT_POWER = -0.25  # Each target's weight is the number of the user's targets to this power.


class BatchEmbeddings(NamedTuple):
    """All that a batch reads from the list embeddings."""

    pooled: jax.Array  # [groups, users, dim]
    warm_candidates: jax.Array  # [groups, warm candidates, dim]


class TrainingBatch(NamedTuple):
    """The other inputs of the loss. The cold candidates precede the warm ones."""

    pooled_content: jax.Array  # [groups, users, rank]
    item_content: jax.Array  # [groups, users, rank], after dropout
    history_statistics: Array  # [groups, users, history statistics]
    dropout_scale: jax.Array  # [groups, users, dim]
    cold_content: jax.Array  # [groups, cold candidates, rank]
    warm_content: jax.Array  # [groups, warm candidates, rank]
    list_statistics: jax.Array  # [groups, candidates, list statistics]
    signal_values: jax.Array  # φ, [signals, groups, users, candidates]
    target_weights: jax.Array  # [groups, users, candidates]
    log_correction: jax.Array  # [groups, 1, candidates]
    mask: jax.Array  # [groups, users, candidates], whether the candidate is in the user's softmax


def build_batch(
    data: TrainingData,
    layout: BatchLayout,
    users: MaskedUsers,
    candidates: Candidates,
    list_embeddings: jax.Array,
    dropout_rate: Scalar,
) -> tuple[BatchEmbeddings, TrainingBatch]:
    """Returns the inputs of `compute_loss` for the sampled `users` and `candidates`."""
    pair_shape = candidates.is_target.shape

    def split_groups(array: Array) -> jax.Array:
        return jnp.reshape(array, (*pair_shape[:2], -1))

    def sample_dropout(stream: Stream, width: int, rate: Scalar) -> jax.Array:
        draws = sample_uniform(derive_seeds(users.seeds, stream)[:, None], jnp.arange(width))
        return split_groups(jnp.where(draws >= rate, 1 / (1 - rate), 0))

    follow_sums = aggregation.sum_follows(data, users, candidates, list_embeddings)
    user_items = aggregation.get_user_items(data, users)
    signal_sums = follow_sums.signal_sums
    if data.item_index is not None:
        signal_sums = [aggregation.sum_item_signal(data.item_index, user_items, candidates), *signal_sums]
    history_statistics = scoring.compute_history_statistics(users.visible_counts, user_items.counts)
    rank, dim = data.list_content.shape[1], list_embeddings.shape[1]
    content_dropout = sample_dropout(Stream.CONTENT_DROPOUT, rank, CONTENT_DROPOUT_RATIO * dropout_rate)
    user_weights = jnp.maximum(users.target_counts, 1) ** TARGET_WEIGHT_POWER / layout.batch_size

    cold_lists, warm_lists = jnp.split(candidates.lists, [layout.cold_count], axis=1)
    cold_statistics = scoring.to_cold_statistics(gather_rows(data.list_statistics, cold_lists))
    warm_statistics = gather_rows(data.list_statistics, warm_lists)
    embeddings = BatchEmbeddings(
        split_groups(follow_sums.embeddings), gather_rows(list_embeddings, warm_lists)
    )
    return embeddings, TrainingBatch(
        pooled_content=split_groups(follow_sums.content),
        item_content=split_groups(user_items.content) * content_dropout,
        history_statistics=split_groups(history_statistics),
        dropout_scale=sample_dropout(Stream.USER_DROPOUT, dim, dropout_rate),
        cold_content=gather_rows(data.list_content, cold_lists),
        warm_content=gather_rows(data.list_content, warm_lists),
        list_statistics=jnp.concatenate([cold_statistics, warm_statistics], axis=1),
        signal_values=jnp.log(1 + jnp.asarray(signal_sums)).reshape(len(signal_sums), *pair_shape),
        target_weights=candidates.is_target * split_groups(user_weights),
        log_correction=candidates.log_correction[:, None],
        mask=candidates.is_valid[:, None] & ~split_groups(follow_sums.is_context),
    )


@jax.custom_vjp
def sum_gated_signals(user_gates: jax.Array, list_gates: jax.Array, signal_values: jax.Array) -> jax.Array:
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


sum_gated_signals.defvjp(lambda *inputs: (sum_gated_signals(*inputs), inputs), _compute_gate_gradients)


def compute_logits(
    params: LirePlusParams, embeddings: BatchEmbeddings, batch: TrainingBatch, signals: tuple[Signal, ...]
) -> Array:
    """Returns x(u, l), as [groups, users, candidates]."""
    pooled_lists = scoring.embed_lists(params, batch.pooled_content, embeddings.pooled)
    queries = scoring.compute_queries(
        params, pooled_lists, batch.item_content, batch.history_statistics, batch.dropout_scale
    )
    cold_lists = scoring.embed_cold_lists(params, batch.cold_content)
    warm_lists = scoring.embed_lists(params, batch.warm_content, embeddings.warm_candidates)
    embedded_lists = jnp.concatenate([cold_lists, warm_lists], axis=1)
    list_vectors = scoring.compute_list_vectors(params, embedded_lists, batch.list_statistics)
    logits = multiply_matrices(queries, list_vectors.mT)
    if not signals:
        return logits

    user_gates = scoring.compute_user_gates(params, batch.history_statistics)[:, : len(signals)]
    list_gates = scoring.compute_list_gates(params, batch.list_statistics)[:, : len(signals)]
    needs_followers = np.array([[signal.source == "cofollows"] for signal in signals])
    is_cold = batch.list_statistics[:, None, :, scoring.COLD_COLUMN] > 0
    list_gates = jnp.where(is_cold & needs_followers, 0, list_gates)
    return logits + sum_gated_signals(user_gates, list_gates, batch.signal_values)


def compute_loss(
    params: LirePlusParams, embeddings: BatchEmbeddings, batch: TrainingBatch, signals: tuple[Signal, ...]
) -> jax.Array:
    """Returns the weighted negative log-likelihood of the targets, under a sampled softmax."""
    logits = compute_logits(params, embeddings, batch, signals)
    chex.assert_equal_shape([logits, batch.target_weights, batch.mask])
    user_losses = losses.compute_sampled_softmax_loss(
        logits, batch.target_weights, log_correction=batch.log_correction, mask=batch.mask
    )
    return user_losses.sum()
