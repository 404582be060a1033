"""The similarity of each user's recommended set to their ground-truth set (equations 3.12 to 3.15).

`ranked` and `ground_truth` are as in `metrics`. Each function returns one value for each user.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from listrec_jax._internal import csr
from listrec_jax._internal.arrays import normalize_vectors
from listrec_jax.evaluation.metrics import compute_discounts, gather_relevance
from listrec_jax.retrieval.scores import PADDING_INDEX


def _convert_to_csr(ranked: np.ndarray, list_count: int) -> csr_array:
    is_result = ranked != PADDING_INDEX
    return csr.build_csr(is_result.sum(axis=1), ranked[is_result], list_count)


def _divide_by_union(
    intersection_sizes: np.ndarray, ranked: np.ndarray, ground_truth: csr_array
) -> np.ndarray:
    result_counts = (ranked != PADDING_INDEX).sum(axis=1)
    return intersection_sizes / (result_counts + csr.count_per_row(ground_truth) - intersection_sizes)


def compute_jaccard(ranked: np.ndarray, ground_truth: csr_array) -> np.ndarray:
    """Returns the size of the intersection of the two sets over the size of their union."""
    hit_counts = (gather_relevance(ranked, ground_truth) > 0).sum(axis=1)
    return _divide_by_union(hit_counts, ranked, ground_truth)


def _find_overlapping_lists(lists: np.ndarray, list_items: csr_array, overlap: float) -> csr_array:
    """Returns [len(lists), all lists] ones where two lists share the fraction `overlap` of the shorter."""
    lengths = csr.count_per_row(list_items)
    item_lists = list_items.T.tocsr()

    def find_in_block(block: slice) -> csr_array:
        common = list_items[lists[block]] @ item_lists
        shorter_lengths = np.minimum(
            csr.repeat_per_entry(common, lengths[lists[block]]), lengths[common.indices]
        )
        return csr.to_binary(csr.filter_entries(common, common.data >= overlap * shorter_lengths))

    return csr.build_in_blocks(find_in_block, list_items[lists] @ csr.count_per_row(item_lists))


def compute_nested_jaccard(
    ranked: np.ndarray, ground_truth: csr_array, list_items: csr_array, *, overlap: float
) -> np.ndarray:
    """Returns Jaccard similarity with lists matched one to one if they share `overlap` of the shorter."""
    recommended = _convert_to_csr(ranked, list_items.shape[0])
    result_users = csr.get_entry_rows(recommended)
    distinct_lists, result_rows = np.unique(recommended.indices, return_inverse=True)
    overlapping = _find_overlapping_lists(distinct_lists, list_items, overlap)

    # One bipartite graph serves all users: an edge joins a result to a matching ground-truth entry of the
    # same user. Entries are numbered from 1, because a sparse product drops zeros.
    entry_numbers = csr.with_values(ground_truth, np.arange(1.0, ground_truth.nnz + 1))
    edges = csr.build_in_blocks(
        lambda block: overlapping[result_rows[block]].multiply(entry_numbers[result_users[block]]).tocsr(),
        csr.count_per_row(overlapping)[result_rows] + csr.count_per_row(ground_truth)[result_users],
    )
    graph = csr.build_csr(csr.count_per_row(edges), edges.data - 1, ground_truth.nnz)
    is_matched = maximum_bipartite_matching(graph, perm_type="column") >= 0
    return _divide_by_union(np.bincount(result_users, is_matched, len(ranked)), ranked, ground_truth)


def compute_topic_cosine(ranked: np.ndarray, ground_truth: csr_array, list_topics: np.ndarray) -> np.ndarray:
    """Returns the cosine between the summed topic vectors of the two sets."""
    recommended_topics = _convert_to_csr(ranked, len(list_topics)) @ list_topics
    held_out_topics = csr.to_binary(ground_truth) @ list_topics
    return np.vecdot(normalize_vectors(recommended_topics), normalize_vectors(held_out_topics))


def compute_graded_ndcg(ranked: np.ndarray, ground_truth: csr_array) -> np.ndarray:
    """Returns NDCG with gain 2^rel − 1, where rel is the user's count for the list over their largest."""
    k = ranked.shape[1]
    largest = csr.select_top_per_row(ground_truth.astype(np.float32), k)
    ideal_counts = csr.to_padded(largest, largest.data, k, 0)

    def compute_dcg(counts: np.ndarray) -> np.ndarray:
        return (np.exp2(counts / ideal_counts[:, :1]) - 1) @ compute_discounts(k)

    return compute_dcg(gather_relevance(ranked, ground_truth)) / compute_dcg(ideal_counts)
