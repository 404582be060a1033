"""The popularity term of an embedding model: the part of a user's scores that the mean user's explain."""

from typing import NamedTuple, Self

import numpy as np

from listrec_jax._internal import csr


class PopularityAxis(NamedTuple):
    """With m the mean user vector, the popularity term of score(u, l) = w_u·g_l is α_u · m·g_l.

    α_u is the least-squares slope of w_u·g_l on m·g_l over the lists, or 0 if that is negative. Without the
    term, a user's scores are uncorrelated with the mean user's.
    """

    mean_user_vector: np.ndarray  # m, [width]
    slope_weights: np.ndarray  # [width]; the slope of a vector is its dot product with them

    @classmethod
    def from_vectors(cls, mean_user_vector: np.ndarray, list_vectors: np.ndarray) -> Self:
        mean_scores = (list_vectors @ mean_user_vector).astype(np.float64)
        deviations = mean_scores - mean_scores.mean()
        slope_weights = deviations @ list_vectors / max(deviations @ deviations, csr.MIN_NORM)
        return cls(mean_user_vector, slope_weights.astype(np.float32))

    def compute_popularity_vectors(self, user_vectors: np.ndarray) -> np.ndarray:
        """Returns α_u · m for [users, width] vectors."""
        slopes = np.vecdot(user_vectors, self.slope_weights)
        return np.maximum(slopes, 0)[:, None] * self.mean_user_vector

    def remove_popularity(self, vectors: np.ndarray) -> np.ndarray:
        """Returns summands [terms, width] of a user's vector, without their total part of α_u · m.

        Each loses the same amount, so their order by contribution remains that of their effect on a score.
        """
        mean_slope = (vectors @ self.slope_weights).sum() / max(len(vectors), 1)
        return vectors - mean_slope * self.mean_user_vector
