"""Predicts a user's parameters from their attributes, for a user who has no feedback."""

from typing import NamedTuple, Self

import numpy as np

from listrec_jax.data.features import AttributeEncoder
from listrec_jax.data.profiles import Profiles

PRIOR_USER_COUNT = 40  # An attribute value that this many users have gets half of their mean deviation.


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
        gram = (features.T @ features).toarray() + PRIOR_USER_COUNT * np.eye(encoder.feature_count)
        return cls(encoder, np.linalg.solve(gram, features.T @ (rows - mean)).astype(np.float32), mean)

    def predict_rows(self, profiles: Profiles, user_count: int) -> np.ndarray:
        """Returns [user_count, width]. A user without any known value gets the mean."""
        return self.mean + self.encoder.encode_attributes(profiles.attributes, user_count) @ self.weights
