"""Chooses the weights and offsets of a blend on held-out follows, by reranking its members' top lists."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr, parallel
from listrec_jax.evaluation import metrics
from listrec_jax.models.calibration import GROUP_COUNT
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Scores, split_into_blocks
from listrec_jax.retrieval.selection import select_top_lists

CUTOFF = 20  # The weights maximize NDCG at this rank.
MEMBER_TOP_COUNT = 60  # The lists of each member that are reranked.
STANDARD_ERROR_COUNT = 2  # A significant change raises NDCG by this many standard errors.
MAX_CHANGE_COUNT = 8
# The grids are in units of the distance from the first to the `CUTOFF`th score.
WEIGHT_GRID = np.append(0, 2 ** np.arange(-4, 2.1, 0.5))
OFFSET_GRID = np.append(0, 2 ** np.arange(-3, 3.1, 0.25))


class CandidatePool(NamedTuple):
    """The terms of each user's candidates: the score of each member, and then 1 or 0 for each group."""

    terms: np.ndarray  # [terms, users, candidates]
    is_valid: np.ndarray  # [users, candidates], False for a repeated or masked list
    is_hit: np.ndarray  # [users, candidates]
    ideal_dcgs: np.ndarray  # [users]

    def select_users_with_hits(self) -> "CandidatePool":
        users = self.is_hit.any(axis=1)
        return CandidatePool(self.terms[:, users], *(field[users] for field in self[1:]))

    def sum_terms(self, weights: np.ndarray) -> np.ndarray:
        return np.where(self.is_valid, np.tensordot(weights.astype(np.float32), self.terms, 1), -np.inf)

    def compute_ndcg(self, scores: np.ndarray) -> np.ndarray:
        """Returns each user's NDCG for `scores` [users, candidates]. A hit loses every tie."""
        cells = np.flatnonzero(self.is_hit)
        users = cells // scores.shape[1]
        ranks = np.count_nonzero(scores[users] >= scores.take(cells)[:, None], axis=1) - 1
        discounts = np.append(metrics.compute_discounts(CUTOFF), 0).take(ranks, mode="clip")
        return np.bincount(users, discounts, len(self.ideal_dcgs)) / self.ideal_dcgs

    def measure_spread(self, member: int) -> float:
        """Returns the median distance between a user's first and `CUTOFF`th score, or 1 if all are 0."""
        scores: np.ndarray = np.where(self.is_valid, self.terms[member], -np.inf)
        top_scores: np.ndarray = np.sort(scores, axis=1)[:, -CUTOFF:]
        finite_scores: np.ndarray = np.where(np.isfinite(top_scores), top_scores, np.inf)
        distances: np.ndarray = top_scores[:, -1] - finite_scores.min(axis=1)
        return float(np.median(distances[distances > 0])) if (distances > 0).any() else 1.0


def collect_candidates(
    all_scores: Sequence[Scores], mask: Mask, ground_truth: csr_array, groups: np.ndarray
) -> CandidatePool:
    """Takes the first member's top lists in each group and, if there are several, those of each member."""
    group_lists = [np.flatnonzero(groups == group) for group in np.unique(groups)]

    def collect_block(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        blocks = [scores.compute_block(rows) for scores in all_scores]
        rows_mask = mask.take_rows(rows)
        for block in blocks:
            rows_mask.apply_to_scores(block)
        tops = [lists[_find_top_columns(blocks[0].take(lists, axis=1), CUTOFF)] for lists in group_lists]
        if len(blocks) > 1:
            tops += [_find_top_columns(block, MEMBER_TOP_COUNT) for block in blocks]
        lists = np.sort(np.hstack(tops), axis=1)
        terms = [np.take_along_axis(block, lists, axis=1) for block in blocks]
        is_valid = (terms[0] > -np.inf) & (np.diff(lists, prepend=-1) > 0)
        terms = [np.where(is_valid, values, 0) for values in terms]
        terms += [groups[lists] == group for group in range(GROUP_COUNT)]
        is_hit = is_valid & (metrics.gather_relevance(lists, ground_truth[rows]) > 0)
        return np.stack(terms, axis=1, dtype=np.float32), is_valid, is_hit

    user_count, list_count = ground_truth.shape
    row_blocks = split_into_blocks(np.arange(user_count), list_count)
    terms, is_valid, is_hit = map(
        np.concatenate, zip(*parallel.map_in_threads(collect_block, row_blocks), strict=True)
    )
    hit_limits = csr.count_per_row(ground_truth).clip(1, CUTOFF)
    ideal_dcgs = np.cumsum(metrics.compute_discounts(CUTOFF))[hit_limits - 1]
    return CandidatePool(terms.swapaxes(0, 1).copy(), is_valid, is_hit, ideal_dcgs)


def _find_top_columns(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns [rows, count]. A row with too few finite scores repeats column 0."""
    return select_top_lists(scores, np.arange(scores.shape[1]), count).lists.clip(min=0)


def choose_weights(
    pool: CandidatePool, weights: np.ndarray, adjustable_groups: Iterable[int], *, needs_significance: bool
) -> np.ndarray:
    """Returns a weight for each term of `pool`, by greedy coordinate ascent from `weights`.

    The first weight is fixed. The first change of an offset must be significant, and so must that of a
    member's weight if `needs_significance`.
    """
    member_count, unit = len(weights) - GROUP_COUNT, pool.measure_spread(0)
    grids = {member: WEIGHT_GRID * unit / pool.measure_spread(member) for member in range(1, member_count)}
    grids |= {member_count + group: OFFSET_GRID * unit for group in adjustable_groups}
    changes = [(term, float(f"{value:.3g}")) for term, grid in grids.items() for value in grid]
    initial, weights = weights, weights.astype(float)
    user_count, pool = len(pool.ideal_dcgs), pool.select_users_with_hits()  # The others always gain 0.
    for _ in range(MAX_CHANGE_COUNT if changes else 0):
        scores = pool.sum_terms(weights)
        baseline, mean_gains = pool.compute_ndcg(scores), []
        for term, value in changes:
            gains = (
                pool.compute_ndcg(scores + np.float32(value - weights[term]) * pool.terms[term]) - baseline
            )
            gains = np.pad(gains, (0, user_count - len(gains)))
            is_tested = weights[term] == initial[term] and (needs_significance or term >= member_count)
            min_gain = is_tested * STANDARD_ERROR_COUNT * gains.std() / np.sqrt(len(gains))
            mean_gains.append(gains.mean() if gains.mean() > min_gain else 0)
        if not any(mean_gains):
            break
        term, value = changes[np.argmax(mean_gains)]
        weights[term] = value
    return weights
