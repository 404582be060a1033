from unittest import mock

import numpy as np
import pytest
from scipy.sparse import csr_array

from listrec_jax._internal import parallel
from listrec_jax.retrieval import norm_pruning, top_k
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Scores

USER_COUNT, LIST_COUNT, K = 200, 503, 6


@pytest.mark.parametrize("dim", [1, 3])  # With one dimension, scores equal their bounds and tie across bands.
@pytest.mark.parametrize(("group_count", "small_group_count"), [(1, 0), (3, 0), (3, 2), (3, 3)])
@pytest.mark.parametrize("offset", [0, 3])
def test_pruned_ranking_equals_stable_sort(monkeypatch, dim, group_count, small_group_count, offset):
    monkeypatch.setattr(parallel, "MIN_DEVICE_CELLS", 2**40)
    monkeypatch.setattr(norm_pruning, "MIN_USER_COUNT", 0)
    monkeypatch.setattr(norm_pruning, "MIN_BAND_SIZE", 20)
    monkeypatch.setattr(norm_pruning, "BAND_SIZE_PER_RESULT", 0)
    rng = np.random.default_rng(dim)
    queries = rng.integers(-2, 3, (USER_COUNT, dim)).astype(np.float32)
    magnitudes = rng.integers(1, 4, (LIST_COUNT, 1))
    tables = (offset + magnitudes * rng.integers(-2, 3, (group_count, LIST_COUNT, dim))).astype(np.float32)
    groups = rng.integers(group_count, size=USER_COUNT)
    size_limits = [0, *np.sort(np.bincount(groups)) + 1]
    monkeypatch.setattr(norm_pruning, "MIN_LARGE_GROUP_SIZE", size_limits[small_group_count])
    has_own_row = rng.random((group_count, LIST_COUNT)) < (0.1 if small_group_count else 1)
    rows = np.arange(LIST_COUNT) + LIST_COUNT * np.arange(group_count)[:, None] * has_own_row
    scores = Scores(queries, tables.reshape(-1, dim))
    if group_count > 1:
        scores = scores._replace(groups=groups, table_rows=rows.__getitem__)
    is_excluded = rng.random((USER_COUNT, LIST_COUNT)) < 0.2
    is_allowed = rng.random((USER_COUNT, LIST_COUNT)) < 0.01
    is_restricted = rng.random(USER_COUNT) < 0.1
    mask = Mask(rng.random(LIST_COUNT) < 0.9, csr_array(is_excluded), csr_array(is_allowed), is_restricted)
    order = rng.permutation(LIST_COUNT).astype(np.int32)

    rank_all_lists = mock.Mock(wraps=top_k._rank_products)
    ranking = norm_pruning.rank_in_bands(rank_all_lists, scores, mask, order, K)

    is_eligible = mask.candidate_mask & ~is_excluded & (is_allowed | ~is_restricted[:, None])
    for user, user_scores in enumerate(np.einsum("ud,uld->ul", queries, scores.table[rows[groups]])):
        descending = order[np.argsort(-user_scores[order], kind="stable")]
        expected = descending[is_eligible[user, descending]][:K].tolist()
        assert ranking.lists[user].tolist() == expected + [PADDING_INDEX] * (K - len(expected))
        assert ranking.scores[user, : len(expected)].tolist() == user_scores[expected].tolist()
    band_scores = [call.args[0] for call in rank_all_lists.call_args_list]
    assert len(band_scores[-1].queries) < USER_COUNT / (1 if offset else 2)
    if small_group_count == group_count:
        assert len(set(band_scores[0].groups)) == group_count
        assert len(set(band_scores[-1].groups)) == 1
    np.testing.assert_array_equal(top_k.rank_top_k(scores, mask, order, K), ranking)
