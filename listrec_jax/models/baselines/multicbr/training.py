"""MultiCBR's loss, and one round of Adam steps as a pure function."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax import lax

from listrec_jax import losses
from listrec_jax._internal.arrays import gather_rows, get_full_precision, normalize_vectors
from listrec_jax._internal.randomness import sample_random_bits
from listrec_jax.models.baselines.multicbr.views import (
    Graphs,
    MultiCbrParams,
    ViewSettings,
    compute_views,
    fuse_views,
)
from listrec_jax.training import Triples, TripleSampler, sample_triples
from listrec_jax.types import Array, Key, Scalar

NOISE_VECTOR_COUNT = 1024


class MultiCbrState(flax.struct.PyTreeNode):
    params: MultiCbrParams
    optimizer_state: optax.ScaleByAdamState | None = None


class LossSettings(NamedTuple):
    views: tuple[ViewSettings, ...]
    contrast_weight: Scalar
    temperature: Scalar


class RoundData(flax.struct.PyTreeNode):
    sampler: TripleSampler
    graphs: Graphs
    loss_settings: LossSettings
    step_count: Scalar
    step_size: Scalar
    weight_decay: Scalar
    batch_size: int = flax.struct.field(pytree_node=False)


def make_noise_function(key: Key, dim: int) -> Callable[[Array, Scalar], Array]:
    """Returns `(vectors, norm)`, which adds to each vector noise of that norm, with the vector's signs.

    Each vector draws its direction from a pool that `key` determines. Sampling every element separately
    would take longer than the propagation.
    """
    pool = normalize_vectors(sample_random_bits(key, (NOISE_VECTOR_COUNT, dim)).astype(jnp.float32) / 2.0**32)
    streams = itertools.count(1)

    def add_noise(vectors: Array, norm: Scalar) -> Array:
        choices = sample_random_bits(key, (len(vectors),), next(streams)) % NOISE_VECTOR_COUNT
        return vectors + lax.stop_gradient(jnp.sign(vectors)) * norm * gather_rows(pool, choices)

    return add_noise


def compute_contrastive_loss(vectors: Array, temperature: Scalar) -> jax.Array:
    """Returns in-batch InfoNCE on cosines, where the positive of each of `vectors` is the vector itself."""
    return _compute_mean_log_normalizer(normalize_vectors(vectors), temperature)


def _compute_exponentials(unit_vectors: Array, temperature: Scalar) -> jax.Array:
    cosines = jnp.matmul(unit_vectors, unit_vectors.T, precision=get_full_precision())
    return jnp.exp((cosines - 1) / temperature)  # No cosine exceeds that of the positive, which is 1.


@jax.custom_jvp
def _compute_mean_log_normalizer(unit_vectors: Array, temperature: Scalar) -> jax.Array:
    return jnp.log(_compute_exponentials(unit_vectors, temperature).sum(axis=1)).mean()


@_compute_mean_log_normalizer.defjvp
def _differentiate_mean_log_normalizer(
    primals: tuple[Array, Scalar], tangents: tuple[Array, Scalar]
) -> tuple[jax.Array, jax.Array]:
    """By symmetry the gradient needs one matrix product, not two. `temperature` counts as constant."""
    unit_vectors, temperature = primals
    exponentials = _compute_exponentials(unit_vectors, temperature)
    normalizers = exponentials.sum(axis=1)
    scales = 1 / (normalizers * temperature * len(unit_vectors))
    weights = exponentials * (scales[:, None] + scales)
    gradient = jnp.matmul(weights, unit_vectors, precision=get_full_precision())
    return jnp.log(normalizers).mean(), (gradient * tangents[0]).sum()


def compute_loss(
    params: MultiCbrParams, key: Key, triples: Triples, graphs: Graphs, settings: LossSettings
) -> jax.Array:
    """Returns the mean BPR loss of `triples`, plus the contrastive losses of their users and positives."""
    add_noise = make_noise_function(key, params.user_embeddings.shape[1])
    users, lists = fuse_views(compute_views(params, graphs, settings.views, add_noise))
    users = users[triples.users]
    positives, negatives = lists[triples.positives[:, 0]], lists[triples.negatives[:, 0]]
    log_likelihood = losses.compute_bpr_log_posterior(users, positives, negatives, l2=0.0).mean()
    user_loss, list_loss = (
        compute_contrastive_loss(side, settings.temperature) for side in (users, positives)
    )
    return settings.contrast_weight * (user_loss + list_loss) / 2 - log_likelihood


def train_multicbr_round(
    key: Key, state: MultiCbrState, data: RoundData
) -> tuple[MultiCbrState, dict[str, jax.Array]]:
    """Runs `data.step_count` steps. The devices divide the graphs' edges, and each scores the whole batch."""

    def run_step(step: jax.Array, carry: tuple[MultiCbrState, jax.Array]) -> tuple[MultiCbrState, jax.Array]:
        state, loss_sum = carry
        sample_key, noise_key = sample_random_bits(key, (2, 2), step)
        triples = sample_triples(sample_key, data.sampler, data.batch_size)
        loss, gradients = jax.value_and_grad(compute_loss)(
            state.params, noise_key, triples, data.graphs, data.loss_settings
        )
        gradients = optax.tree.add_scale(gradients, data.weight_decay, state.params)
        updates, optimizer_state = optax.scale_by_adam().update(gradients, state.optimizer_state)
        params = optax.tree.add_scale(state.params, -data.step_size, updates)
        return MultiCbrState(params, optimizer_state), loss_sum + loss

    state, loss_sum = lax.fori_loop(0, data.step_count, run_step, (state, jnp.zeros(())))
    return state, {"loss": loss_sum / data.step_count}
