"""Chooses score offsets for lists with few followers, on the validation split.

Training data cannot tell a list that nobody wants from one that nobody has seen yet. The held-out follows
show how often such lists are chosen.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.evaluation import metrics
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import ScoreBlock, Scores
from listrec_jax.retrieval.top_k import rank_top_k

GROUP_FOLLOWER_LIMITS = (0, 2, 8)  # The most followers of a list in each group that has an offset.
GROUP_COUNT = len(GROUP_FOLLOWER_LIMITS)
OFFSET_GRID = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7, 8, 10, 12, 16], np.float32)
CUTOFF = 20  # The offsets maximize NDCG at this rank.
MIN_PAIR_COUNT = 20  # With fewer held-out follows of a group's lists, its offset is left unchanged.
MIN_PAIR_FRACTION = 0.05  # Likewise, of all held-out follows.
STANDARD_ERROR_COUNT = 2  # A change must raise NDCG by this many standard errors.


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


class HeldOutScores(NamedTuple):
    """All that is needed to compute NDCG under any offsets."""

    top_scores: np.ndarray  # [users, groups + 1, CUTOFF] the best scores of each group, padded with −∞
    users: np.ndarray  # [pairs] the user of each held-out pair
    groups: np.ndarray  # [pairs]
    scores: np.ndarray  # [pairs]
    ideal_dcgs: np.ndarray  # [users]

    def compute_ndcg(self, shifts: np.ndarray) -> np.ndarray:
        """Returns each user's NDCG after `shifts` [groups + 1] are added to the scores."""
        thresholds = self.scores[:, None] + (shifts[self.groups, None] - shifts)
        is_higher = self.top_scores[self.users] > thresholds[:, :, None]
        ranks = np.count_nonzero(is_higher, axis=(1, 2))
        discounts = np.append(metrics.compute_discounts(CUTOFF), 0)
        dcgs = np.bincount(self.users, discounts[ranks.clip(max=CUTOFF)], len(self.ideal_dcgs))
        return dcgs / self.ideal_dcgs


def collect_scores(scores: Scores, mask: Mask, ground_truth: csr_array, groups: np.ndarray) -> HeldOutScores:
    """Scores every list once. `groups` [lists] is the result of `assign_groups`."""
    group_lists = [np.flatnonzero(groups == group) for group in range(GROUP_COUNT + 1)]
    top_scores = np.full((ground_truth.shape[0], len(group_lists), CUTOFF), -np.inf, np.float32)
    pair_scores = np.zeros(ground_truth.nnz, np.float32)
    pair_numbers = csr.with_values(ground_truth, np.arange(ground_truth.nnz))

    def collect_block(rows: np.ndarray, block: ScoreBlock) -> None:
        dense = np.asarray(block)
        pairs = pair_numbers[rows]
        pair_scores[pairs.data] = dense[csr.get_entry_rows(pairs), pairs.indices]
        for group, lists in enumerate(group_lists):
            if count := min(CUTOFF, len(lists)):
                group_scores = dense.take(lists, axis=1)
                group_scores.partition(-count, axis=1)
                top_scores[rows, group, :count] = group_scores[:, -count:]

    list_order = np.arange(len(groups), dtype=np.int32)
    rank_top_k(scores, mask, list_order, min(CUTOFF, len(groups)), collect_block)

    users, pair_groups = csr.get_entry_rows(ground_truth), groups[ground_truth.indices]
    # A list outside its own group's top ranks cannot be a hit under any offsets.
    can_hit = np.isfinite(pair_scores) & (pair_scores >= top_scores.min(axis=2)[users, pair_groups])
    hit_limits = csr.count_per_row(ground_truth).clip(1, CUTOFF)
    ideal_dcgs = np.cumsum(metrics.compute_discounts(CUTOFF))[hit_limits - 1]
    return HeldOutScores(top_scores, users[can_hit], pair_groups[can_hit], pair_scores[can_hit], ideal_dcgs)


def choose_offsets(held_out: HeldOutScores, offsets: np.ndarray, adjustable_groups: np.ndarray) -> np.ndarray:
    """Returns new offsets [groups], by coordinate ascent. The scores of `held_out` include `offsets`."""
    initial = np.append(offsets, np.float32(0))
    current = initial
    for group in np.tile(adjustable_groups, 2):
        trials = np.tile(current, (len(OFFSET_GRID), 1))
        trials[:, group] = OFFSET_GRID
        baseline = held_out.compute_ndcg(current - initial)
        gains = np.stack([held_out.compute_ndcg(trial - initial) for trial in trials]) - baseline
        mean_gains = gains.mean(axis=1)
        standard_errors = gains.std(axis=1) / np.sqrt(gains.shape[1])
        is_significant = mean_gains > STANDARD_ERROR_COUNT * standard_errors
        if is_significant.any():
            current = trials[np.where(is_significant, mean_gains, 0).argmax()]
    return current[:GROUP_COUNT]
