"""The listwise loss of Lire+, and the batch that it reads."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from listrec_jax._internal.arrays import gather_rows, multiply_matrices
from listrec_jax._internal.hashing import derive_seeds, sample_uniform
from listrec_jax.models.lire_plus import aggregation, scoring
from listrec_jax.models.lire_plus.layout import BatchLayout
from listrec_jax.models.lire_plus.sampling import Candidates, MaskedUsers, Stream
from listrec_jax.models.lire_plus.state import LirePlusParams
from listrec_jax.models.lire_plus.training_data import TrainingData, UserAttributes
from listrec_jax.types import Array, Scalar

CONTENT_DROPOUT_RATIO = 0.6  # The dropout rate of c_u, relative to that of w_u.
TARGET_WEIGHT_POWER = -0.25  # Each target's weight is the number of the user's targets to this power.

type Loss = Callable[..., jax.Array]
"""A function with the signature of `losses.compute_sampled_softmax_loss`."""


class BatchEmbeddings(NamedTuple):
    """All that a batch reads from the list embeddings."""

    pooled: jax.Array  # [groups, users, dim]
    warm_candidates: jax.Array  # [groups, warm candidates, dim]


class TrainingBatch(NamedTuple):
    """The other inputs of the loss. The cold candidates precede the warm ones."""

    pooled_content: jax.Array  # [groups, users, rank]
    item_content: jax.Array  # [groups, users, rank], after dropout
    attributes: UserAttributes | None  # [groups, users, width]
    history_statistics: Array  # [groups, users, history statistics]
    dropout_scale: jax.Array  # [groups, users, dim]
    cold_content: jax.Array  # [groups, cold candidates, rank]
    warm_content: jax.Array  # [groups, warm candidates, rank]
    list_statistics: jax.Array  # [groups, candidates, list statistics]
    signal_values: jax.Array  # φ, [signals, groups, users, candidates]
    has_signal: jax.Array  # [1, signals, candidates], False for a cold candidate's signals of followers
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
    """Returns the inputs of the loss for the sampled `users` and `candidates`."""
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
        signal_sums = (
            aggregation.sum_item_signals(data.item_index, users, user_items, candidates) + signal_sums
        )
    if data.friend_index is not None:
        signal_sums = signal_sums + aggregation.sum_friend_signals(data.friend_index, users, candidates)
    history_statistics = scoring.compute_history_statistics(users.visible_counts, user_items.counts)
    rank, dim = data.list_content.shape[1], list_embeddings.shape[1]
    content_dropout = sample_dropout(Stream.CONTENT_DROPOUT, rank, CONTENT_DROPOUT_RATIO * dropout_rate)
    user_weights = jnp.maximum(users.target_counts, 1) ** TARGET_WEIGHT_POWER / layout.batch_size

    cold_lists, warm_lists = jnp.split(candidates.lists, [layout.cold_count], axis=1)
    cold_statistics = scoring.to_cold_statistics(gather_rows(data.list_statistics, cold_lists))
    warm_statistics = gather_rows(data.list_statistics, warm_lists)
    is_cold = jnp.arange(layout.candidate_count) < layout.cold_count
    embeddings = BatchEmbeddings(
        split_groups(follow_sums.embeddings), gather_rows(list_embeddings, warm_lists)
    )
    return embeddings, TrainingBatch(
        pooled_content=split_groups(follow_sums.content),
        item_content=split_groups(user_items.content) * content_dropout,
        attributes=jax.tree.map(
            lambda table: split_groups(gather_rows(table, users.indices)), data.attributes
        ),
        history_statistics=split_groups(history_statistics),
        dropout_scale=sample_dropout(Stream.USER_DROPOUT, dim, dropout_rate),
        cold_content=gather_rows(data.list_content, cold_lists),
        warm_content=gather_rows(data.list_content, warm_lists),
        list_statistics=jnp.concatenate([cold_statistics, warm_statistics], axis=1),
        signal_values=jnp.log(1 + jnp.asarray(signal_sums)).reshape(len(signal_sums), *pair_shape),
        has_signal=~(is_cold & data.needs_followers[:, None])[None],
        target_weights=candidates.is_target * split_groups(user_weights),
        log_correction=candidates.log_correction[:, None],
        mask=candidates.is_valid[:, None] & ~split_groups(follow_sums.is_context),
    )


def compute_logits(params: LirePlusParams, embeddings: BatchEmbeddings, batch: TrainingBatch) -> Array:
    """Returns x(u, l), as [groups, users, candidates]."""
    pooled_vectors = scoring.embed_lists(params, batch.pooled_content, embeddings.pooled)
    if batch.attributes is not None:
        attribute_vectors = gather_rows(params.attribute_embeddings, batch.attributes.indices)
        pooled_vectors += (batch.attributes.weights[..., None] * attribute_vectors).sum(axis=-2)
    queries = scoring.compute_queries(
        params, pooled_vectors, batch.item_content, batch.history_statistics, batch.dropout_scale
    )
    cold_lists = scoring.embed_cold_lists(params, batch.cold_content)
    warm_lists = scoring.embed_lists(params, batch.warm_content, embeddings.warm_candidates)
    embedded_lists = jnp.concatenate([cold_lists, warm_lists], axis=1)
    list_vectors = scoring.compute_list_vectors(params, embedded_lists, batch.list_statistics)
    logits = multiply_matrices(queries, list_vectors.mT)
    if not len(batch.signal_values):
        return logits
    gates = scoring.make_gates(params, len(batch.signal_values))
    return logits + gates(
        batch.history_statistics, batch.list_statistics, batch.signal_values, batch.has_signal
    )


def compute_batch_loss(
    params: LirePlusParams, embeddings: BatchEmbeddings, batch: TrainingBatch, compute_loss: Loss
) -> jax.Array:
    """Returns the sum of `compute_loss` over the users."""
    logits = compute_logits(params, embeddings, batch)
    chex.assert_equal_shape([logits, batch.target_weights, batch.mask])
    return compute_loss(
        logits, batch.target_weights, log_correction=batch.log_correction, mask=batch.mask
    ).sum()
