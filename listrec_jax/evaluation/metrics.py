"""Ranking metrics for each user.

`ranked` is [users, k] list indices with `PADDING_INDEX` after the last result, and `ground_truth` is
[users, lists] with a positive value for each held-out list.
"""

from typing import NamedTuple

import jax
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import arrays, csr
from listrec_jax.retrieval.scores import PADDING_INDEX, ScoreBlock
from listrec_jax.retrieval.sharding import Entries, make_sharded_kernel
from listrec_jax.types import Array

CHUNKS_PER_BLOCK = 8  # On a device, AUC compares block rows / CHUNKS_PER_BLOCK positives at a time.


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


class _AucInputs(NamedTuple):
    scores: Array  # [users, lists], −∞ where masked
    positives: Entries  # one tile
    known: Entries  # one tile


def _count_negatives(_: None, inputs: _AucInputs, *, chunk_size: int) -> Array:
    """Returns [1, positives, 2]: the negatives that each positive outscores, and all those of its user."""
    xp = arrays.get_namespace(inputs.scores)
    positive_rows = inputs.positives.rows.reshape(-1, chunk_size)
    positive_scores = inputs.scores[positive_rows, inputs.positives.columns.reshape(-1, chunk_size)]
    negative_scores = arrays.set_at(inputs.scores.copy(), tuple(inputs.known), -np.inf)

    def count_chunk(chunk: int | jax.Array, counts: Array) -> Array:
        is_lower = negative_scores[positive_rows[chunk]] < positive_scores[chunk][:, None]
        return arrays.set_at(counts, chunk, is_lower.sum(axis=1, dtype=np.int32))

    chunk_count = xp.sum(positive_rows[:, 0] < len(inputs.scores))  # The other chunks are padding.
    counts = arrays.run_fori_loop(chunk_count, count_chunk, xp.zeros(positive_rows.shape, np.int32))
    masked_counts = (negative_scores == -np.inf).sum(axis=1, dtype=np.int32)[positive_rows]
    pair_counts = xp.stack(
        [xp.maximum(counts - masked_counts, 0), inputs.scores.shape[1] - masked_counts], axis=-1
    )
    return pair_counts.reshape(1, positive_rows.size, 2)


def count_auc_pairs(scores: ScoreBlock, ground_truth: csr_array, known: csr_array) -> np.ndarray:
    """Counts each user's pairs of a held-out list and a negative.

    Args:
        scores: [users, lists] float32, −∞ where masked. Device scores stay on the devices.
        ground_truth: [users, lists] the held-out lists.
        known: [users, lists] the lists held out in any split. A negative is neither known nor masked.

    Returns:
        [users, 2] int64: the pairs in which the held-out list scores strictly higher, and all pairs.
    """
    if isinstance(scores, np.ndarray):
        inputs = _AucInputs(scores, Entries.from_csr(ground_truth), Entries.from_csr(known))
        counts = _count_negatives(None, inputs, chunk_size=1)[0]
    else:
        device_count = jax.local_device_count()
        shard_size = len(scores.padded) // device_count
        positives = Entries.from_csr_padded(ground_truth, device_count, shard_size)
        inputs = _AucInputs(
            scores.padded, positives, Entries.from_csr_padded(known, device_count, shard_size)
        )
        kernel = make_sharded_kernel(_count_negatives, chunk_size=max(1, shard_size // CHUNKS_PER_BLOCK))
        counts = jax.device_get(kernel(None, inputs))[positives.rows < shard_size]
    totals = np.zeros((ground_truth.shape[0], 2), np.int64)
    np.add.at(totals, csr.get_entry_rows(ground_truth), counts)
    return totals
