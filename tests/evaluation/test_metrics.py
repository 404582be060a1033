import itertools
import math

import numpy as np
import pytest
import rax
from scipy.sparse import csr_array
from sklearn.metrics import ndcg_score, precision_score, recall_score, roc_auc_score

from listrec_jax._internal import csr
from listrec_jax.evaluation import metrics, set_metrics
from listrec_jax.retrieval.scores import PADDING_INDEX

NEGATIVE, TEST, VALIDATION, TRAIN = range(4)


def make_scores(list_count, probabilities=(0.6, 0.2, 0.1, 0.1)):
    """Returns scores with the training lists masked, and the split of each pair of a user and a list."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(32, list_count)).astype(np.float32)
    splits = rng.choice(4, scores.shape, p=probabilities)
    scores[splits == TRAIN] = -np.inf
    return scores, splits


def test_ranking_metrics_equal_scikit_learn():
    scores, splits = make_scores(60)
    ground_truth = splits == TEST
    ranked = np.argsort(-scores)[:, :10]
    is_selected = scores >= np.sort(scores)[:, [-10]]
    actual = metrics.compute_metrics_at_k(ranked, csr_array(ground_truth), 10)
    assert actual["ndcg"].mean() == pytest.approx(ndcg_score(ground_truth, np.maximum(scores, -99), k=10))
    assert actual["recall"].mean() == pytest.approx(
        recall_score(ground_truth, is_selected, average="samples")
    )
    assert actual["precision"].mean() == pytest.approx(
        precision_score(ground_truth, is_selected, average="samples")
    )
    coverage = metrics.compute_catalog_coverage(ranked[:2], np.ones(60, bool))
    assert coverage == is_selected[:2].any(axis=0).mean()


@pytest.mark.parametrize("k", [1, 3, 10])
def test_mrr_map_and_hit_rate_equal_rax(k):
    scores, splits = make_scores(60)
    ground_truth = splits == TEST
    actual = metrics.compute_metrics_at_k(np.argsort(-scores), csr_array(ground_truth), k)
    arguments, options = (np.maximum(scores, -99), np.float32(ground_truth)), {"topn": k, "reduce_fn": None}
    assert actual["mrr"] == pytest.approx(np.asarray(rax.mrr_metric(*arguments, **options)))
    assert actual["map"] == pytest.approx(np.asarray(rax.ap_metric(*arguments, **options)))
    assert actual["hit_rate"].tolist() == (rax.precision_metric(*arguments, **options) > 0).tolist()


def test_mean_popularity_skips_padding():
    ranked = np.array([[0, 2], [1, PADDING_INDEX], [PADDING_INDEX, PADDING_INDEX]])
    np.testing.assert_array_equal(
        metrics.compute_mean_popularity(ranked, np.array([4, 1, 9])), [6.5, 1, np.nan]
    )


def test_auc_equals_scikit_learn():
    scores, splits = make_scores(200)
    ground_truth = splits == TEST
    known = ground_truth | (splits == VALIDATION)
    counts = metrics.count_auc_pairs(scores.copy(), csr_array(ground_truth), csr_array(known))
    ordered_counts, pair_counts = counts.T
    assert pair_counts.tolist() == (ground_truth.sum(axis=1) * (splits == NEGATIVE).sum(axis=1)).tolist()
    expected = [
        roc_auc_score(labels[labels <= TEST], row[labels <= TEST])
        for labels, row in zip(splits, scores, strict=True)
    ]
    assert ordered_counts / pair_counts == pytest.approx(expected)


def test_tie_counts_against_auc():
    ground_truth = csr.from_rows([[0], []], 3)
    scores = np.float32([[1, 1, 0], [1, 1, 0]])
    assert metrics.count_auc_pairs(scores, ground_truth, ground_truth).tolist() == [[1, 2], [0, 0]]


def test_recall_divides_by_all_held_out_lists():
    actual = metrics.compute_metrics_at_k(np.array([[0, 1, 2]]), csr.from_rows([[0, 1, 2]], 4), 2)
    assert (actual["ndcg"][0], actual["recall"][0]) == pytest.approx((1, 2 / 3))


def test_mean_recall_skips_only_users_without_held_out_lists():
    ranked = np.array([[0], [1], [PADDING_INDEX]])
    actual = metrics.compute_metrics_at_k(ranked, csr.from_rows([[0], [], [0]], 4), 1)
    assert np.nanmean(actual["recall"]) == 0.5


def test_set_metrics_equal_hand_computed_values():
    ranked = np.array([[1, 3, PADDING_INDEX]])
    ground_truth = csr_array(np.float32([[4, 2, 0, 0]]))
    assert set_metrics.compute_jaccard(ranked, ground_truth) == pytest.approx([1 / 3])
    assert set_metrics.compute_graded_ndcg(ranked, ground_truth) == pytest.approx(
        [(2**0.5 - 1) / (1 + (2**0.5 - 1) / math.log2(3))]
    )
    topics = np.float32([[1, 0], [0, 1], [5, 5], [0, 2]])
    assert set_metrics.compute_topic_cosine(ranked, ground_truth, topics) == pytest.approx([1 / math.sqrt(2)])


def test_nested_jaccard_equals_maximum_matching():
    rng = np.random.default_rng(0)
    lists = [set(rng.choice(10, rng.integers(1, 5))) for _ in range(12)]
    ranked = np.array([rng.permutation(12)[:3] for _ in range(30)])
    held_out = [rng.permutation(12)[:4].tolist() for _ in ranked]

    def is_match(first, second):
        return len(lists[first] & lists[second]) >= 0.5 * min(len(lists[first]), len(lists[second]))

    def count_matches(results, targets):
        return max(sum(map(is_match, results, order)) for order in itertools.permutations(targets, 3))

    match_counts = np.array(list(map(count_matches, ranked, held_out)))
    actual = set_metrics.compute_nested_jaccard(
        ranked, csr.from_rows(held_out, 12), csr.from_rows(lists, 10), overlap=0.5
    )
    assert actual == pytest.approx(match_counts / (7 - match_counts))
