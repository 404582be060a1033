"""Estimates what training would have learned about an added list, from the lists that resemble it.

An added list has had no exposure, so its lack of followers is no evidence against it.
"""

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Feedback

NEIGHBOR_COUNT = 20
SIMILARITY_EXPONENT = 3.0  # A neighbor's weight is this power of its similarity.
PRIOR_SIMILARITY = 0.1  # The prior has the weight of one neighbor with this similarity.


def estimate_added_rows(data: Feedback, table: np.ndarray) -> np.ndarray:
    """Returns `table` with one row for each list of `data`, where each added list's row is estimated.

    The estimate is a weighted mean of the rows of the most similar training lists and of a prior, the mean
    row of the least followed tenth. It does not depend on the order of the edits.
    """
    is_trained = ~data.is_added & (data.list_lengths > 0)
    trained_rows = table[: data.list_count - data.added_list_count]
    added_lists = np.flatnonzero(data.is_added)
    if not len(added_lists):
        return trained_rows
    least_followed = is_trained & (data.popularity <= np.quantile(data.popularity[is_trained], 0.1))
    prior_row = trained_rows[np.flatnonzero(least_followed)].mean(axis=0)

    index = data.content_index
    no_exclusions = csr.make_empty(len(added_lists), data.list_count)
    neighbors = index.find_similar(added_lists, is_trained, no_exclusions, NEIGHBOR_COUNT)
    # Relative to a list's similarity to itself, so that a copy without a title still has similarity 1.
    self_similarities = np.maximum(index.vectors[added_lists].power(2).sum(axis=1), csr.MIN_NORM)
    weights = csr.scale_entries(neighbors, rows=1 / self_similarities)[:, : len(trained_rows)]
    weights = weights.power(SIMILARITY_EXPONENT)
    prior_weight = PRIOR_SIMILARITY**SIMILARITY_EXPONENT
    weights = csr.scale_entries(weights, rows=1 / (weights.sum(axis=1) + prior_weight))
    return np.concatenate([trained_rows, prior_row + weights @ (trained_rows - prior_row)], dtype=np.float32)
