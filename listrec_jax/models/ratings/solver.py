"""Variational alternating least squares on the observed ratings.

A table has one row x = [embedding, bias] per user or item, with a Gaussian posterior. With the other table
fixed, its rows give features z = [embedding, 1] and offsets o = bias, and x has the normal equations

    (Λ + τ Σ E[z zᵀ]) x = Λ m + τ Σ E[z (r − o)]

The sums are over the row's ratings r. The noise precision τ, the prior's precision Λ and its mean m are
estimated from the data, so there is no penalty to tune. m is an offset plus a regression on features.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr

# For ratings of variance 1.
INITIAL_PRECISION, INITIAL_NOISE_PRECISION, MIN_NOISE_VARIANCE = 15.0, 1.6, 1e-3
FIXED_PRIOR_SWEEP_COUNT = 3  # A prior that is estimated from random embeddings shrinks them all to 0.
REGRESSION_L2 = 1.0


class Side(NamedTuple):
    """The constant inputs of the users or of the items."""

    ratings: csr_array  # [rows, rows of the other side], standardized
    offsets: np.ndarray  # [rows, dim + 1] of the prior's mean
    features: np.ndarray  # [rows, features] on which the prior's mean is regressed
    precisions: np.ndarray | None = None  # [ratings] of the noise, if it is known and so not estimated


class Gaussians(NamedTuple):
    means: np.ndarray  # [rows, dim + 1]
    covariances: np.ndarray  # [rows, dim + 1, dim + 1]


class Posterior(NamedTuple):
    users: Gaussians
    items: Gaussians
    noise_precision: float = INITIAL_NOISE_PRECISION
    sweep_count: int = 0


def init_posterior(user_table: np.ndarray, item_table: np.ndarray) -> Posterior:
    users, items = (
        Gaussians(table, np.zeros((*table.shape, table.shape[1]), np.float32))
        for table in (user_table, item_table)
    )
    return Posterior(users, items)


def regress_rows(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns the weights [features, columns] of the ridge regression of `rows` on `features`."""
    gram = features.T @ features + REGRESSION_L2 * np.eye(features.shape[1])
    return np.linalg.solve(gram, features.T @ rows).astype(np.float32)


def estimate_prior(side: Side, rows: Gaussians) -> tuple[np.ndarray, np.ndarray]:
    """Returns m [rows, dim + 1] and Λ."""
    means = side.offsets + side.features @ regress_rows(side.features, rows.means - side.offsets)
    deviations = rows.means - means
    return means, np.linalg.inv(deviations.T @ deviations / len(means) + rows.covariances.mean(axis=0))


def update_rows(
    ratings: csr_array,
    fixed: Gaussians,
    prior: tuple[np.ndarray, np.ndarray],
    noise_precision: float,
    weights: np.ndarray | None = None,
) -> tuple[Gaussians, float]:
    """Returns the posterior of each row of `ratings`, and the expected mean squared error under it.

    `weights` [ratings] are factors of `noise_precision`.
    """
    (prior_means, prior_precision), width = prior, fixed.means.shape[1]
    moments = fixed.covariances + fixed.means[:, :, None] * fixed.means[:, None]  # E[x xᵀ]
    offset_moments = moments[:, :, -1].copy()  # E[z o], once its last column is replaced
    offset_moments[:, -1], squared_offsets = fixed.means[:, -1], moments[:, -1, -1].copy()
    features = np.column_stack([fixed.means[:, :-1], np.ones(len(moments), np.float32)])
    moments[:, -1], moments[:, :, -1] = features, features  # E[z zᵀ]

    counts = csr.to_binary(ratings) if weights is None else csr.with_values(ratings, weights)
    sums = csr.with_values(ratings, counts.data * ratings.data)
    grams = (counts @ moments.reshape(len(moments), -1)).reshape(-1, width, width)
    targets = sums @ features - counts @ offset_moments
    covariances = np.linalg.inv(prior_precision + noise_precision * grams)
    means = np.matvec(covariances, prior_means @ prior_precision + noise_precision * targets)

    offset_errors = counts @ squared_offsets - 2 * (sums @ fixed.means[:, -1])
    row_errors = np.vecdot(means, np.matvec(grams, means) - 2 * targets) + (grams * covariances).sum(
        axis=(1, 2)
    )
    squared_error = (offset_errors + row_errors).sum(dtype=float) + (sums.data * ratings.data).sum(
        dtype=float
    )
    return Gaussians(means, covariances), float(squared_error) / ratings.nnz


def run_sweep(posterior: Posterior, user_side: Side, item_side: Side) -> Posterior:
    """Updates the users, then the items, and then the noise."""
    is_prior_fixed = posterior.sweep_count < FIXED_PRIOR_SWEEP_COUNT

    def update_side(side: Side, rows: Gaussians, fixed: Gaussians) -> tuple[Gaussians, float]:
        if is_prior_fixed:
            prior = side.offsets, INITIAL_PRECISION * np.eye(side.offsets.shape[1], dtype=np.float32)
        else:
            prior = estimate_prior(side, rows)
        if side.precisions is not None:
            return update_rows(side.ratings, fixed, prior, 1.0, side.precisions)
        return update_rows(side.ratings, fixed, prior, posterior.noise_precision)

    users, _ = update_side(user_side, posterior.users, posterior.items)
    items, noise_variance = update_side(item_side, posterior.items, users)
    noise_precision = (
        INITIAL_NOISE_PRECISION if is_prior_fixed else 1 / max(noise_variance, MIN_NOISE_VARIANCE)
    )
    return Posterior(users, items, noise_precision, posterior.sweep_count + 1)
