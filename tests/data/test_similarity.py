"""The two-stage search, against a dense computation of the documented formula."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data import similarity

LIST_COUNT = 300
KINDS = similarity.ITEMS, similarity.WORDS, similarity.FOLLOWERS


@pytest.fixture(scope="module")
def features():
    """Power-law features of each kind. The first of each kind is in every list."""
    rng = np.random.default_rng(0)
    return [rng.random((LIST_COUNT, width)) < 1 / np.arange(1, width + 1) for width in (900, 200, 500)]


def compute_similarities(features):
    total = 0
    for matrix, kind in zip(features, KINDS, strict=True):
        frequencies = matrix.sum(axis=0)
        is_evidence = (frequencies > 0) & (frequencies <= max(100, kind.max_list_fraction * LIST_COUNT))
        weights = matrix[:, is_evidence] * np.log1p(LIST_COUNT / frequencies[is_evidence]) ** 2
        norms = np.sqrt((weights**2).sum(axis=1) + kind.shrinkage * np.mean(weights[weights > 0] ** 2))
        total += kind.weight * weights @ weights.T / np.maximum(np.outer(norms, norms), 1e-12)
    return total / sum(kind.weight for kind in KINDS)


@pytest.mark.parametrize("candidate_fraction", [1, 0.05])
@pytest.mark.parametrize("has_second_stage", [False, True])
def test_search_matches_dense_formula(features, monkeypatch, has_second_stage, candidate_fraction):
    monkeypatch.setattr(similarity, "BLOCK_TERM_COUNT", 20_000)
    if has_second_stage:
        monkeypatch.setattr(similarity, "TOTAL_TERM_COUNT", 0)
        monkeypatch.setattr(similarity, "MIN_TERMS_PER_QUERY", 300)
    rng, lists = np.random.default_rng(1), np.arange(LIST_COUNT)
    matrices = [
        (csr_array(matrix.astype(np.float32)), kind) for matrix, kind in zip(features, KINDS, strict=True)
    ]
    index = similarity.SimilarityIndex.from_features(matrices, rng.permutation(LIST_COUNT))
    is_candidate, excluded = (
        rng.random(LIST_COUNT) < candidate_fraction,
        csr.from_pairs(lists, lists, (300, 300)),
    )
    actual = index.find_similar(lists, is_candidate, excluded, 5)

    expected = compute_similarities(features) * is_candidate * (1 - np.eye(LIST_COUNT))
    np.testing.assert_allclose(actual.data, expected[csr.get_entry_rows(actual), actual.indices], rtol=1e-4)
    assert (csr.count_per_row(actual) == np.minimum((expected > 0).sum(axis=1), 5)).all()
    is_exact = np.isclose(csr.to_padded(actual, actual.data, 5, 0), -np.sort(-expected)[:, :5], rtol=1e-4)
    assert is_exact.mean() >= (0.9 if has_second_stage else 1)
    for row in range(0, LIST_COUNT, 30):
        single = index.find_similar(lists[[row]], is_candidate, excluded[[row]], 5)
        assert single.indices.tolist() == csr.get_row(actual, row)[0].tolist()
