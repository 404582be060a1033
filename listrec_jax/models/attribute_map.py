"""Predicts a user's parameters from their attributes, for a user who has no feedback."""

from typing import NamedTuple, Self

import numpy as np

from listrec_jax.data.features import AttributeEncoder
from listrec_jax.data.profiles import Profiles

PENALTIES = 2.0 ** np.arange(12)


class AttributeMap(NamedTuple):
    """A ridge regression. It is derived from the parameters when a run loads, and is never stored."""

    encoder: AttributeEncoder
    weights: np.ndarray  # [features, width]
    mean: np.ndarray  # [width]

    @classmethod
    def from_rows(cls, profiles: Profiles, rows: np.ndarray) -> Self:
        """Takes the parameters [users, width] of users with feedback, and their `profiles`."""
        encoder = AttributeEncoder.from_attributes(profiles.attributes)
        features, mean = encoder.encode_attributes(profiles.attributes, len(rows)), rows.mean(axis=0)
        eigenvalues, basis = np.linalg.eigh((features.T @ features).toarray().astype(np.float64))
        products = basis.T @ (features.T @ (rows - mean))
        # Generalized cross-validation chooses the penalty.
        inverses = 1 / (eigenvalues + PENALTIES[:, None])
        explained = (2 * inverses - eigenvalues * inverses**2) @ np.vecdot(products, products)
        errors = (np.square(rows - mean).sum(dtype=float) - explained) / (
            len(rows) - inverses @ eigenvalues
        ) ** 2
        weights = basis @ (inverses[errors.argmin(), :, None] * products)
        return cls(encoder, weights.astype(np.float32), mean)

    def predict_rows(self, profiles: Profiles, user_count: int) -> np.ndarray:
        """Returns [user_count, width]. A user without any known value gets the mean."""
        return self.mean + self.encoder.encode_attributes(profiles.attributes, user_count) @ self.weights
