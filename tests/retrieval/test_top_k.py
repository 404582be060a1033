import jax
import numpy as np
import pytest
import support
from scipy.sparse import csr_array

from listrec_jax._internal import csr, parallel
from listrec_jax.evaluation.metrics import count_auc_pairs
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Scores
from listrec_jax.retrieval.selection import select_top_lists
from listrec_jax.retrieval.top_k import rank_top_k

USER_COUNT = 300
GROUP_COUNT = 3


def check_against_stable_sort(list_count, k, *, is_dense, is_on_device):
    """Ranks small integer scores, which tie often. `is_dense` adds every [users, lists] input and output."""
    rng = np.random.default_rng(list_count)
    queries = rng.integers(-2, 3, (USER_COUNT, 4)).astype(np.float32)
    tables = rng.integers(-2, 3, (GROUP_COUNT, list_count, 4)).astype(np.float32)
    groups = rng.choice(GROUP_COUNT, USER_COUNT, p=[0.9, 0.08, 0.02])
    order = rng.permutation(list_count).astype(np.int32)
    is_excluded = rng.random((USER_COUNT, list_count)) < 0.02
    is_excluded[0] = True
    mask = Mask(rng.random(list_count) < 0.9, csr_array(is_excluded))
    is_eligible = mask.candidate_mask & ~is_excluded
    expected_scores = np.einsum("ud,uld->ul", queries, tables[groups])

    def convert_array(array):
        return parallel.replicate_tree(array) if is_on_device else array

    scores = Scores(
        convert_array(queries),
        convert_array(tables.reshape(-1, 4)),
        groups=groups,
        table_rows=lambda group: group * list_count + np.arange(list_count),
    )
    if is_dense:
        local = rng.integers(2, size=is_eligible.shape).astype(np.float32)
        scores = scores._replace(local=lambda rows: convert_array(local[rows]))
        expected_scores += local
        is_allowed = rng.random(is_eligible.shape) < 0.002
        mask = mask._replace(allowed=csr_array(is_allowed), restricted=rng.random(USER_COUNT) < 0.3)
        is_eligible &= is_allowed | ~mask.restricted[:, None]
    expected_scores[~is_eligible] = -np.inf

    ground_truth = csr_array(is_eligible & (rng.random(is_eligible.shape) < 0.003))
    all_scores = np.zeros_like(expected_scores)
    pair_counts = np.zeros((USER_COUNT, 2), int)

    def record_block(rows, block_scores):
        all_scores[rows] = block_scores
        pair_counts[rows] = count_auc_pairs(block_scores, ground_truth[rows], ground_truth[rows])

    with support.disallow_implicit_transfers():
        ranking = rank_top_k(scores, mask, order, k, record_block if is_dense else None)

    for user, user_scores in enumerate(expected_scores):
        descending = order[np.argsort(-user_scores[order], kind="stable")]
        expected = descending[is_eligible[user, descending]][:k].tolist()
        assert ranking.lists[user].tolist() == expected + [PADDING_INDEX] * (k - len(expected))
        assert ranking.scores[user, : len(expected)].tolist() == user_scores[expected].tolist()
    if is_dense:
        np.testing.assert_array_equal(all_scores, expected_scores)
        np.testing.assert_array_equal(
            pair_counts, count_auc_pairs(expected_scores, ground_truth, ground_truth)
        )


@pytest.mark.parametrize("backend", ["numpy", "devices"])
@pytest.mark.parametrize(("list_count", "k", "is_dense"), [(5, 40, False), (3000, 7, False), (3000, 7, True)])
def test_ranking_equals_stable_sort(monkeypatch, backend, list_count, k, is_dense):
    monkeypatch.setattr(parallel, "MIN_DEVICE_CELLS", 0 if backend == "devices" else 2**40)
    check_against_stable_sort(list_count, k, is_dense=is_dense, is_on_device=backend == "devices")


def test_accelerator_block_shape_gives_same_ranking(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(parallel, "MIN_DEVICE_CELLS", 0)
    check_against_stable_sort(3000, 7, is_dense=False, is_on_device=True)


def test_three_devices_give_same_ranking():
    program = f"""
import runpy
from listrec_jax._internal import parallel
parallel.MIN_DEVICE_CELLS = 0
check = runpy.run_path({__file__!r})["check_against_stable_sort"]
for is_dense in (False, True):
    check(3000, 7, is_dense=is_dense, is_on_device=True)
"""
    support.run_python("-c", program, JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu")


@pytest.mark.parametrize("user_count", [1, 9, 1100])
@pytest.mark.parametrize("callback", [None, lambda *_: None], ids=["products", "blocks"])
def test_equal_embeddings_tie_exactly(user_count, callback):
    rng = np.random.default_rng(0)
    table = np.tile(rng.normal(size=64).astype(np.float32), (1003, 1))
    scores = Scores(rng.normal(size=(user_count, 64)).astype(np.float32), table)
    mask = Mask(np.ones(1003, bool), csr.make_empty(user_count, 1003))
    order = np.arange(1003, dtype=np.int32)[::-1]
    assert (rank_top_k(scores, mask, order, 5, callback).lists == order[:5]).all()


@pytest.mark.parametrize("value_count", [1, 3, 10**6])
@pytest.mark.parametrize(("row_count", "width", "k"), [(1, 5000, 10), (7, 1001, 3), (7, 6, 9)])
def test_selection_equals_stable_sort(value_count, row_count, width, k):
    rng = np.random.default_rng(width)
    scores = rng.integers(-value_count, 0, (row_count, width)).astype(np.float32)
    scores[rng.random(scores.shape) < np.linspace(0.2, 1, row_count)[:, None]] = -np.inf
    order = rng.permutation(width)
    for row_scores, lists in zip(scores, select_top_lists(scores, order, k).lists.tolist(), strict=True):
        expected = [
            index
            for index in sorted(order, key=lambda index: -row_scores[index])
            if row_scores[index] > -np.inf
        ]
        assert lists == (expected + [PADDING_INDEX] * k)[:k]
