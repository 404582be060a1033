"""Fits one user's parameters to a history by minimizing the model's own loss, with all else fixed."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import Partial

from listrec_jax._internal import forking
from listrec_jax._internal.arrays import round_up_to_bucket
from listrec_jax.losses import compute_score
from listrec_jax.types import Array, PyTree

NEGATIVE_COUNT = 128
POSITIVE_BUCKETS = (8, 4)  # The smallest number of padded positives, and the factor to the next.
MIN_L2 = 1e-3  # A weaker prior is raised to this, so that a short history has a finite optimum.
MAX_ITERATIONS = 100
MAX_STEP_NORM = 2.0
TOLERANCE = 1e-4  # On each coordinate of the user's vector.


class FoldInTerm(NamedTuple):
    """Σ_i mean_j compute_loss(user, positive_i, negative_j), for one relation of the user."""

    compute_loss: Partial  # (user vector, positive rows, negative rows) → scalar
    positives: PyTree  # Leaves [positives, ...].
    negatives: PyTree  # Leaves [negatives, ...].


def choose_negatives(candidates: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Returns a fixed uniform sample of `candidates`, less `positives`, so that fold-in is deterministic."""
    sample = candidates[_sample_indices(len(candidates))]
    return sample[~np.isin(sample, positives, assume_unique=True)]


@functools.lru_cache(maxsize=16)
def _sample_indices(candidate_count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(
        candidate_count, min(candidate_count, NEGATIVE_COUNT), replace=False
    )


def fold_in_vector(terms: Sequence[FoldInTerm], initial_vector: np.ndarray, *, l2: float) -> list[np.ndarray]:
    """Minimizes the sum of `terms` over the user's vector w, and attributes the result to the positives.

    With n positives, the gradients g_i of their losses sum to 0 at the minimum, so the vectors
    w / n − g_i / (2λn) sum to w. For a loss with the penalty λ‖w‖², that is the pull of positive i alone.

    Args:
        terms: the losses.
        initial_vector: [dim], where the search starts.
        l2: λ, the weight of the penalty on w within each term's loss.

    Returns:
        For each term, [positives, dim] vectors. All of them sum to w.
    """
    forking.check_usable("fold in a history", forking.JAX)
    counts = [_count_rows(term.positives) for term in terms]
    padded_count = round_up_to_bucket(max(counts), *POSITIVE_BUCKETS)
    padded_terms = [_pad_term(term, padded_count) for term in terms]
    with jax.transfer_guard("allow"):  # Explicit transfers would take longer than the computation.
        vectors = np.asarray(_fold_in(padded_terms, initial_vector.astype(np.float32), np.float32(l2)))
    return [term_vectors[:count] for term_vectors, count in zip(vectors, counts, strict=True)]


class _PaddedTerm(NamedTuple):
    term: FoldInTerm
    positive_count: Array  # []
    negative_count: Array  # []

    def compute_gradients(self, vector: jax.Array) -> jax.Array:
        """Returns [padded positives, dim], the gradient of each positive's loss, and 0 in the padding."""
        compute_loss, positives, negatives = self.term
        weights = (jnp.arange(NEGATIVE_COUNT) < self.negative_count) / jnp.maximum(self.negative_count, 1)

        def compute_mean_loss(vector: jax.Array, positive: PyTree) -> jax.Array:
            return (weights * jax.vmap(compute_loss, (None, None, 0))(vector, positive, negatives)).sum()

        gradients = jax.vmap(jax.grad(compute_mean_loss), (None, 0))(vector, positives)
        has_triples = (jnp.arange(len(gradients)) < self.positive_count) & (self.negative_count > 0)
        return jnp.where(has_triples[:, None], gradients, 0)


def _count_rows(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _pad_term(term: FoldInTerm, positive_count: int) -> _PaddedTerm:
    """Repeats rows as padding, since a loss may have no gradient at zero."""

    def pad_rows(rows: PyTree, count: int) -> PyTree:
        return jax.tree.map(lambda leaf: np.resize(leaf, (count, *leaf.shape[1:])), rows)

    padded = term._replace(
        positives=pad_rows(term.positives, positive_count), negatives=pad_rows(term.negatives, NEGATIVE_COUNT)
    )
    return _PaddedTerm(
        padded, *(np.array(_count_rows(rows), np.int32) for rows in (term.positives, term.negatives))
    )


@jax.jit
def _fold_in(terms: list[_PaddedTerm], initial_vector: jax.Array, l2: jax.Array) -> jax.Array:
    """Returns [terms, padded positives, dim]."""
    positive_count = jnp.maximum(sum(term.positive_count for term in terms), 1)
    prior_curvature = 2 * jnp.maximum(l2, MIN_L2)

    def compute_scaled_gradient(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The objective is scaled so that the Hessian of its prior is the identity."""
        gradients = jnp.stack([term.compute_gradients(vector) for term in terms]) / prior_curvature
        mean_gradient = gradients.sum(axis=(0, 1)) / positive_count
        return mean_gradient + (1 - 2 * l2 / prior_curvature) * vector, gradients

    minimum = _minimize_convex(compute_scaled_gradient, initial_vector)
    # A loss with kinks leaves a residual gradient, which must not count towards the sum.
    offset = minimum.vector * 2 * l2 / prior_curvature + minimum.gradient
    return (offset - minimum.details) / positive_count


class _InverseHessian(NamedTuple):
    """The BFGS estimate γ·A + B, kept in two parts so that the initial scale γ can follow the latest step."""

    scale: jax.Array  # γ
    parts: jax.Array  # [2, dim, dim]

    def multiply_vector(self, vector: jax.Array) -> jax.Array:
        initial, learned = (self.parts * vector).sum(axis=2)
        return self.scale * initial + learned

    def update_estimate(self, step: jax.Array, gradient_change: jax.Array) -> "_InverseHessian":
        curvature = compute_score(gradient_change, step)
        projected = (self.parts * gradient_change).sum(axis=2) / curvature
        step_weights = (compute_score(projected, gradient_change) + np.float32([0, 1])) / (2 * curvature)
        corrections = (step_weights[:, None] * step - projected)[:, :, None] * step
        scale = curvature / compute_score(gradient_change, gradient_change)
        updated = _InverseHessian(scale, self.parts + corrections + corrections.mT)
        return optax.tree.where(curvature > 1e-20, updated, self)


class _Search(NamedTuple):
    iteration: Array
    vector: jax.Array
    gradient: jax.Array  # At `vector`.
    details: jax.Array  # The second result of the gradient function there.
    inverse_hessian: _InverseHessian
    step: jax.Array  # The next one to try.


def _minimize_convex(
    compute_gradient: Callable[[jax.Array], tuple[jax.Array, jax.Array]], vector: jax.Array
) -> _Search:
    """Runs BFGS without function values: a step is shortened if its slope has turned steeply upwards."""

    def should_continue(search: _Search) -> Array:
        is_far = jnp.abs(search.gradient).max() > TOLERANCE
        return (search.iteration == 0) | (is_far & (search.iteration <= MAX_ITERATIONS))

    def try_step(search: _Search) -> _Search:
        gradient, details = compute_gradient(search.vector + search.step)
        initial_slope = compute_score(search.gradient, search.step)
        final_slope = compute_score(gradient, search.step)
        shortened = search.step * jnp.maximum(initial_slope / (initial_slope - final_slope), 0.1)
        rejected = search._replace(iteration=search.iteration + 1, step=shortened)

        inverse_hessian = search.inverse_hessian.update_estimate(search.step, gradient - search.gradient)
        step = -inverse_hessian.multiply_vector(gradient)
        step /= jnp.maximum(1, jnp.linalg.norm(step) / MAX_STEP_NORM)
        accepted = _Search(
            search.iteration + 1, search.vector + search.step, gradient, details, inverse_hessian, step
        )
        return optax.tree.where((final_slope > -initial_slope) & (initial_slope < 0), rejected, accepted)

    # The first step is zero. It only evaluates the gradient, which is then compiled once.
    zeros, details = optax.tree.zeros_like(jax.eval_shape(compute_gradient, vector))
    identity = jnp.eye(len(vector), dtype=vector.dtype)
    inverse_hessian = _InverseHessian(jnp.ones((), vector.dtype), jnp.stack([identity, 0 * identity]))
    return lax.while_loop(
        should_continue, try_step, _Search(jnp.int32(0), vector, zeros, details, inverse_hessian, zeros)
    )
