import numpy as np
import pytest

from listrec_jax._internal import csr
from listrec_jax.coverage import reranking
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking


@pytest.mark.parametrize("max_expanded_length", [0, 6, 100])
def test_reranking_maximizes_documented_gain(monkeypatch, max_expanded_length):
    monkeypatch.setattr(reranking, "MAX_EXPANDED_LENGTH", max_expanded_length)
    rng = np.random.default_rng(0)
    lists = [set(rng.choice(60, rng.integers(1, 15)).tolist()) for _ in range(100)]
    followed = [rng.choice(100, rng.integers(4)).tolist() for _ in range(12)]
    pool_sizes = [0, 1, 3, 80, *rng.integers(5, 80, 8)]
    pool = Ranking.make_empty(12, 80)
    for user, size in enumerate(pool_sizes):
        pool.lists[user, :size] = rng.permutation(100)[:size]
        pool.scores[user, :size] = -np.sort(rng.normal(size=size))

    reranked = reranking.rerank_for_variety(
        pool, csr.from_rows(lists, 60), csr.from_rows(followed, 100), 5, variety=0.7
    )
    for user, size in enumerate(pool_sizes):
        assert (reranked.lists[user, size:] == PADDING_INDEX).all()
        scores = pool.scores[user, :size]
        scaled_scores = (scores - scores.min()) / np.ptp(scores) if size > 1 else np.zeros(size)
        candidates = {column: lists[index] for column, index in enumerate(pool.lists[user, :size])}
        covered = set().union(*(lists[index] for index in followed[user]))
        for selected, gain in zip(reranked.lists[user, :size], reranked.scores[user], strict=False):
            gains = {
                column: 0.3 * scaled_scores[column] + 0.7 * len(items - covered) / len(items)
                for column, items in candidates.items()
            }
            assert [gains[selected], max(gains.values())] == pytest.approx([gain, gain], abs=1e-6)
            covered |= candidates.pop(selected)
