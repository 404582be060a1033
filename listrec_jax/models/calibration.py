"""The groups of lists with few followers, each of which can have a score offset.

Training data cannot tell a list that nobody wants from one that nobody has seen yet. The held-out follows
show how often such lists are chosen.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from listrec_jax.data.interactions import Feedback
from listrec_jax.retrieval.masks import Mask

GROUP_FOLLOWER_LIMITS = (0, 2, 8)  # The most followers of a list in each group that has an offset.
GROUP_COUNT = len(GROUP_FOLLOWER_LIMITS)
NO_OFFSETS = (0.0,) * GROUP_COUNT
OFFSET_NAMES = tuple(f"offset@{limit}" for limit in GROUP_FOLLOWER_LIMITS)  # In a row of a learning curve.
MIN_PAIR_COUNT = 20  # With fewer held-out follows of a group's lists, its offset is left unchanged.
MIN_PAIR_FRACTION = 0.05  # Likewise, of all held-out follows.


def assign_groups(follower_counts: np.ndarray) -> np.ndarray:
    """Returns each list's group, which is `GROUP_COUNT` for a list that has no offset.

    >>> assign_groups(np.array([0, 1, 2, 3, 9])).tolist()
    [0, 1, 1, 2, 3]
    """
    return np.searchsorted(GROUP_FOLLOWER_LIMITS, follower_counts).astype(np.int32)


def find_adjustable_groups(groups: np.ndarray, mask: Mask, ground_truth: csr_array) -> np.ndarray:
    """Returns the groups whose offset `ground_truth` can determine."""
    if len(np.unique(groups[mask.candidate_mask])) < 2:
        return np.zeros(0, int)
    pair_counts = np.bincount(groups[ground_truth.indices], minlength=GROUP_COUNT)[:GROUP_COUNT]
    return np.flatnonzero(pair_counts >= max(MIN_PAIR_COUNT, MIN_PAIR_FRACTION * ground_truth.nnz))


def compute_cold_penalty(data: Feedback) -> np.float32:
    """Returns the log of the mean followers of a followed list: what a logit loses if a list has none."""
    return np.float32(np.log(data.popularity[data.popularity > 0].mean()) if data.popularity.any() else 0)


def compute_list_offsets(data: Feedback, offsets: Sequence[float]) -> np.ndarray:
    """Returns [lists]. No model penalizes an added list, so that part of its offset is left out."""
    list_offsets = np.float32([*offsets, 0]).take(assign_groups(data.popularity))
    return np.where(data.is_added, np.maximum(list_offsets - compute_cold_penalty(data), 0), list_offsets)
