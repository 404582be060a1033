"""Ranking metrics for each user.

`ranked` is [users, k] list indices with `PADDING_INDEX` after the last result, and `ground_truth` is
[users, lists] with a positive value for each held-out list.
"""

import itertools

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.retrieval.scores import PADDING_INDEX
from listrec_jax.retrieval.selection import LOWEST_SCORE


def gather_relevance(ranked: np.ndarray, ground_truth: csr_array) -> np.ndarray:
    """Returns [users, k]: the value of `ground_truth` for each ranked list, or 0."""
    rows = np.repeat(np.arange(len(ranked)), ranked.shape[1])
    relevance = ground_truth[rows, np.maximum(ranked, 0).ravel()].reshape(ranked.shape)
    return np.where(ranked == PADDING_INDEX, 0, relevance)


def compute_discounts(k: int) -> np.ndarray:
    """Returns the DCG discounts 1 / log2(rank + 1) of ranks 1 to `k`."""
    return 1 / np.log2(np.arange(k) + 2)


def compute_recall(hits: np.ndarray, held_out_counts: np.ndarray) -> np.ndarray:
    """Returns each user's `hits` [users, k] over their held-out lists, or NaN if they have none."""
    return hits.sum(axis=1) / np.where(held_out_counts, held_out_counts, np.nan)


def compute_metrics_from_hits(hits: np.ndarray, held_out_counts: np.ndarray, k: int) -> dict[str, np.ndarray]:
    """Returns the accuracy metrics at `k`. `hits` is [users, ranks], True for a held-out list.

    Recall and average precision divide by all of the user's held-out lists, as trec_eval does. The ideal
    ranking of NDCG has min(k, held out) hits. These three are NaN for a user with nothing held out.
    """
    hits = hits[:, :k]
    ideal_hit_counts = np.minimum(held_out_counts, k)
    ideal_dcgs = np.concatenate([[np.nan], np.cumsum(compute_discounts(ideal_hit_counts.max(initial=0)))])
    ranks = np.arange(1, hits.shape[1] + 1)
    return {
        "recall": compute_recall(hits, held_out_counts),
        "ndcg": hits @ compute_discounts(hits.shape[1]) / ideal_dcgs[ideal_hit_counts],
        "precision": hits.sum(axis=1) / k,
        "mrr": (hits / ranks).max(axis=1, initial=0),
        "map": compute_recall(hits * hits.cumsum(axis=1) / ranks, held_out_counts),
        "hit_rate": hits.any(axis=1).astype(float),
    }


def compute_metrics_at_k(ranked: np.ndarray, ground_truth: csr_array, k: int) -> dict[str, np.ndarray]:
    """Returns each user's accuracy metrics at `k`, as `compute_metrics_from_hits` defines them."""
    hits = gather_relevance(ranked[:, :k], ground_truth) > 0
    return compute_metrics_from_hits(hits, csr.count_per_row(ground_truth), k)


def compute_mean_popularity(ranked: np.ndarray, popularity: np.ndarray) -> np.ndarray:
    """Returns the mean `popularity` of each user's results, or NaN for a user who has none."""
    is_result = ranked != PADDING_INDEX
    result_counts = is_result.sum(axis=1)
    return (popularity[ranked] * is_result).sum(axis=1) / np.where(result_counts, result_counts, np.nan)


def compute_catalog_coverage(ranked: np.ndarray, candidate_mask: np.ndarray) -> float:
    """Returns the fraction of the candidate lists that are recommended to at least one user."""
    recommended_count = np.count_nonzero(np.bincount(ranked[ranked != PADDING_INDEX]))
    return int(recommended_count) / int(candidate_mask.sum())


def count_auc_pairs(scores: np.ndarray, ground_truth: csr_array, known: csr_array) -> np.ndarray:
    """Counts each user's pairs of a held-out list and a negative.

    Args:
        scores: [users, lists] float32, −∞ where masked. Those of the `known` lists are overwritten.
        ground_truth: [users, lists] the held-out lists.
        known: [users, lists] the lists held out in any split. A negative is neither known nor masked.

    Returns:
        [users, 2] int64: the pairs in which the held-out list scores strictly higher, and all pairs.
    """
    positive_scores = scores[csr.get_entry_rows(ground_truth), ground_truth.indices]
    scores[csr.get_entry_rows(known), known.indices] = -np.inf
    counts = np.zeros((len(scores), 2), np.int64)
    for row, (start, stop) in enumerate(itertools.pairwise(ground_truth.indptr.tolist())):
        row_scores = scores[row]
        pair_count = (stop - start) * np.count_nonzero(row_scores > -np.inf)
        wrong_count = sum(
            np.count_nonzero(row_scores >= score)
            for score in np.maximum(positive_scores[start:stop], LOWEST_SCORE)
        )
        counts[row] = pair_count - wrong_count, pair_count
    return counts
