"""Estimates what training would have learned about an added list, from the lists that resemble it.

An added list has had no exposure, so its lack of followers is no evidence against it.
"""

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Feedback

SIMILARITY_EXPONENT = 3.0  # A neighbor's weight is this power of its similarity.
PRIOR_SIMILARITY = 0.1  # The prior has the weight of one neighbor with this similarity.


def estimate_added_rows(data: Feedback, table: np.ndarray) -> np.ndarray:
    """Returns `table` with one row for each list of `data`, where each added list's row is estimated.

    The estimate is a weighted mean of the rows of the most similar training lists and of a prior, the mean
    row of the least followed tenth. It does not depend on the order of the edits.
    """
    trained = data.trained
    trained_rows = table[: trained.list_count]
    if not data.added_list_count:
        return trained_rows
    popularity = trained.popularity[trained.nonempty_lists]
    prior_row = trained_rows[trained.nonempty_lists[popularity <= np.quantile(popularity, 0.1)]].mean(axis=0)
    added_rows = prior_row + weight_neighbors(data) @ (trained_rows - prior_row)
    return np.concatenate([trained_rows, added_rows], dtype=np.float32)


def weight_neighbors(data: Feedback) -> csr_array:
    """Returns [added lists, trained lists]. What a row's sum lacks of 1 is the weight of the prior."""
    weights = csr.with_values(data.added_list_neighbors, data.added_list_neighbors.data**SIMILARITY_EXPONENT)
    return csr.scale_entries(weights, rows=1 / (weights.sum(axis=1) + PRIOR_SIMILARITY**SIMILARITY_EXPONENT))
