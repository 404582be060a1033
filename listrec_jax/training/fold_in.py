"""Fits one user's parameters to a history by minimizing the model's own loss, with all else fixed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from listrec_jax._internal import forking
from listrec_jax._internal.arrays import round_up_to_bucket
from listrec_jax.types import PyTree

NEGATIVE_COUNT = 128
POSITIVE_BUCKETS = (16, 4)  # The smallest number of padded positives, and the factor to the next.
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
    gradient_functions = [_make_gradient_function(term) for term in terms]
    positive_count = max(sum(_count_rows(term.positives) for term in terms), 1)
    prior_curvature = np.float32(2 * max(l2, MIN_L2))
    added_curvature = np.float32(prior_curvature - 2 * l2)
    term_gradients: list[np.ndarray] = []

    def compute_scaled_gradient(vector: np.ndarray) -> np.ndarray:
        """The objective is scaled so that the Hessian of its prior is the identity."""
        term_gradients[:] = [compute_gradients(vector) for compute_gradients in gradient_functions]
        mean_gradient = sum(gradients.sum(axis=0) for gradients in term_gradients) / positive_count
        return (mean_gradient + added_curvature * vector) / prior_curvature

    vector, residual = _minimize_convex(compute_scaled_gradient, initial_vector.astype(np.float32))
    # A loss with kinks leaves a residual gradient, which must not count towards the sum.
    offset = vector * (1 - added_curvature / prior_curvature) + residual
    return [(offset - gradients / prior_curvature) / positive_count for gradients in term_gradients]


def _count_rows(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


@jax.jit
def _compute_positive_gradients(
    vector: jax.Array,
    compute_loss: Partial,
    positives: PyTree,
    negatives: PyTree,
    negative_weights: jax.Array,
) -> jax.Array:
    """Returns [positives, dim], the gradient of each positive's loss with respect to the user's `vector`."""

    def compute_mean_loss(vector: jax.Array, positive: PyTree) -> jax.Array:
        losses = jax.vmap(compute_loss, (None, None, 0))(vector, positive, negatives)
        return (negative_weights * losses).sum()

    return jax.vmap(jax.grad(compute_mean_loss), (None, 0))(vector, positives)


def _make_gradient_function(term: FoldInTerm) -> Callable[[np.ndarray], np.ndarray]:
    """Returns `_compute_positive_gradients` for `term`. Rows are padded to reuse compiled code."""
    positive_count, negative_count = _count_rows(term.positives), _count_rows(term.negatives)
    if not (positive_count and negative_count):
        return lambda vector: np.zeros((positive_count, len(vector)), np.float32)
    positive_rows = np.arange(round_up_to_bucket(positive_count, *POSITIVE_BUCKETS)) % positive_count
    negative_rows = np.arange(NEGATIVE_COUNT)
    operands = (
        term.compute_loss,
        jax.tree.map(lambda rows: rows[positive_rows], term.positives),
        jax.tree.map(lambda rows: rows[negative_rows % negative_count], term.negatives),
        (negative_rows < negative_count) / np.float32(negative_count),
    )

    def compute_gradients(vector: np.ndarray) -> np.ndarray:
        with jax.transfer_guard("allow"):  # Explicit transfers would take longer than the computation.
            return np.asarray(_compute_positive_gradients(vector, *operands))[:positive_count]

    return compute_gradients


class _InverseHessian:
    """The BFGS estimate γ·A + B, kept in two parts so that the initial scale γ can follow the latest step."""

    def __init__(self, dim: int) -> None:
        self._scale = np.float32(1)
        self._parts = np.stack([np.eye(dim, dtype=np.float32), np.zeros((dim, dim), np.float32)])

    def __matmul__(self, gradient: np.ndarray) -> np.ndarray:
        initial, learned = self._parts @ gradient
        return self._scale * initial + learned

    def update_estimate(self, step: np.ndarray, gradient_change: np.ndarray) -> None:
        curvature = gradient_change @ step
        if not curvature > 1e-20:
            return
        projected = self._parts @ gradient_change / curvature
        step_weights = (projected @ gradient_change + np.float32([0, 1])) / (2 * curvature)
        corrections = (step_weights[:, None] * step - projected)[:, :, None] * step
        self._parts += corrections
        self._parts += corrections.mT
        self._scale = curvature / (gradient_change @ gradient_change)


def _minimize_convex(
    compute_gradient: Callable[[np.ndarray], np.ndarray], vector: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the minimum and the gradient there, by BFGS. The last call of `compute_gradient` is at it.

    It needs no function values: a step is shortened if the slope along it has turned steeply upwards.
    """
    gradient = compute_gradient(vector)
    inverse_hessian = _InverseHessian(len(vector))
    step = None
    for _ in range(MAX_ITERATIONS):
        if step is None:
            if not np.abs(gradient).max() > TOLERANCE:
                return vector, gradient
            step = -(inverse_hessian @ gradient)
            step /= max(1, math.sqrt(step @ step) / MAX_STEP_NORM)
        next_gradient = compute_gradient(vector + step)
        initial_slope, final_slope = gradient @ step, next_gradient @ step
        if final_slope > -initial_slope > 0:
            step = step * max(initial_slope / (initial_slope - final_slope), 0.1)
            continue
        inverse_hessian.update_estimate(step, next_gradient - gradient)
        vector, gradient, step = vector + step, next_gradient, None
    return vector, compute_gradient(vector)
