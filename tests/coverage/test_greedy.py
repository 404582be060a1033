import functools
import itertools
import math

import jax
import numpy as np
import pytest
from scipy.sparse import csr_array

from listrec_jax._internal import parallel
from listrec_jax.coverage import pruning, select_lists
from listrec_jax.coverage.credit import RULE_NAMES, make_rule
from listrec_jax.errors import ListrecError
from listrec_jax.retrieval.scores import PADDING_INDEX

GAMMA = 0.5


def compute_reference_gain(rule, weights, selected, index, *, truncate):
    if rule == "decay_credit":
        credits = weights[index] * GAMMA ** np.count_nonzero(weights[selected], axis=0)
        return (np.floor(credits) if truncate else credits).sum()
    if rule == "max_credit":
        return np.maximum(weights[index] - weights[selected].max(axis=0, initial=0), 0).sum()
    return weights[index].sum()


def select_by_definition(rule, weights, mask, k, *, truncate=False):
    """Returns the indices and gains of a plain greedy loop over `weights` [lists, items]."""
    selected, gains = [], []
    remaining = np.flatnonzero(mask).tolist()
    while remaining and len(selected) < k:
        compute_gain = functools.partial(compute_reference_gain, rule, weights, selected, truncate=truncate)
        best = max(remaining, key=compute_gain)
        if not compute_gain(best):
            best = max(remaining, key=lambda index: weights[index].sum())
        gains.append(compute_gain(best))
        selected.append(best)
        remaining.remove(best)
    padding_count = k - len(selected)
    return selected + [PADDING_INDEX] * padding_count, gains + [0] * padding_count


def make_problems(seed, user_count, list_count):
    """Returns weights [users, lists, items] that are small enough to tie often, and masks [users, lists]."""
    rng = np.random.default_rng(seed)
    shape = user_count, list_count, 11
    densities = rng.random((user_count, 1, 1)) / 2
    is_relevant = np.arange(11) < rng.integers(12, size=(user_count, 1, 1))
    weights = rng.integers(1, 9, shape) * (rng.random(shape) < densities) * is_relevant
    masks = rng.random((user_count, list_count)) < rng.uniform(0.1, 1.2, (user_count, 1))
    return weights.astype(np.int32), masks


def select_batch(weights, masks, k, **options):
    return jax.jit(jax.vmap(lambda matrix, mask: select_lists(matrix, k, mask=mask, **options)))(
        weights, masks
    )


@pytest.mark.parametrize("rule", RULE_NAMES)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_select_lists_equals_definition_under_jit_and_vmap(rule, dtype):
    weights, masks = make_problems(0, 30, 12)
    weights = weights / 4 if dtype is np.float32 else weights
    indices, gains = jax.device_get(select_batch(weights.astype(dtype), masks, 7, rule=rule))
    for user, mask in enumerate(masks):
        expected = select_by_definition(rule, weights[user], mask, 7)
        assert (indices[user].tolist(), gains[user].tolist()) == expected


def test_select_lists_pads_when_k_exceeds_list_count():
    indices, gains = select_lists(np.array([[False, True], [True, True]]), 3)
    assert (indices.tolist(), gains.tolist()) == ([1, 0, -1], [2, 0, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": "maxcredit"}, "did you mean 'max_credit'"),
        ({"k": 0}, "`k` must be"),
        ({"gamma": 2}, "`gamma` must be"),
        ({"mask": np.ones(3, bool)}, "`mask` must have shape"),
        ({"weights": np.ones(3)}, "`weights` must be"),
    ],
)
def test_select_lists_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ListrecError, match=message):
        select_lists(**{"weights": np.ones((2, 3)), "k": 1} | arguments)


def test_max_credit_is_within_approximation_bound():
    weights, masks = make_problems(1, 40, 9)
    _, gains = jax.device_get(select_batch(weights, np.ones_like(masks), 3))
    for matrix, total in zip(weights, gains.sum(axis=1), strict=True):
        optimum = max(matrix[list(lists)].max(axis=0).sum() for lists in itertools.combinations(range(9), 3))
        assert (1 - 1 / math.e) * optimum <= total <= optimum


def test_decay_credit_with_gamma_one_equals_ind_credit():
    problems = make_problems(2, 30, 100)
    np.testing.assert_array_equal(
        select_batch(*problems, 10, rule="decay_credit", gamma=1.0),
        select_batch(*problems, 10, rule="ind_credit"),
    )


@pytest.mark.parametrize("rule", RULE_NAMES)
@pytest.mark.parametrize(
    ("min_device_cells", "candidate_count"),
    [(2**40, 1), (2**40, 64), (0, 1)],
    ids=["pruned", "unpruned", "jax"],
)
def test_sparse_selection_equals_definition(monkeypatch, rule, min_device_cells, candidate_count):
    monkeypatch.setattr(parallel, "MIN_DEVICE_CELLS", min_device_cells)
    monkeypatch.setattr(pruning, "MIN_CANDIDATE_COUNT", candidate_count)
    weights, masks = make_problems(0, 40, 70)
    is_relevant = weights.any(axis=1)
    indices, gains = pruning.select_from_sparse_weights(
        csr_array(weights.mT[is_relevant]), is_relevant.sum(axis=1), masks, 7, make_rule(rule, GAMMA)
    )
    for user, mask in enumerate(masks):
        expected = select_by_definition(rule, weights[user], mask, 7, truncate=True)
        assert (indices[user].tolist(), gains[user].tolist()) == expected
        assert expected[1] == sorted(expected[1], reverse=True)
