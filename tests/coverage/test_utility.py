"""A caller's g, F and d(n, t), against a greedy that evaluates the thesis's equations on whole sets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from listrec_jax import ListrecError
from listrec_jax.coverage import select_lists

LIST_COUNT, ITEM_COUNT = 7, 12
IS_NEW = np.arange(ITEM_COUNT) % 3 == 0
TOPICS = np.eye(3)[np.arange(LIST_COUNT) % 3]


def make_weights(seed):
    rng = np.random.default_rng(seed)
    return rng.random((LIST_COUNT, ITEM_COUNT)) * (rng.random((LIST_COUNT, ITEM_COUNT)) < 0.4)


def compute_decay(count, item):
    return 1 / (1 + count * (1 + item % 3))


def compute_coverage(weights, selected, rule):
    rows = weights[selected]
    if rule == "max_credit":
        return rows.max(axis=0, initial=0).sum()
    earlier_counts = np.cumsum(rows > 0, axis=0) - (rows > 0)
    return (
        rows * (compute_decay(earlier_counts, np.arange(ITEM_COUNT)) if rule == "decay_credit" else 1)
    ).sum()


def aggregate_selection(selection):
    old_count, new_count = (selection.is_covered & ~IS_NEW).sum(), (selection.is_covered & IS_NEW).sum()
    diversity = jnp.sqrt(selection.is_selected @ TOPICS).sum()
    return selection.coverage * jnp.sqrt(1.0 + old_count * new_count) - 4 * diversity


def select_by_definition(compute_utility, candidates, k):
    selected, gains = [], []
    for _ in range(k):
        best = max(set(candidates) - set(selected), key=lambda index: compute_utility([*selected, index]))
        gains.append(compute_utility([*selected, best]) - compute_utility(selected))
        selected.append(best)
    return selected, gains


@pytest.mark.parametrize("has_aggregate", [False, True])
@pytest.mark.parametrize("rule", ["ind_credit", "max_credit", "decay_credit"])
def test_selection_equals_the_greedy_on_the_definition(rule, has_aggregate):
    bonuses, mask = np.linspace(-1, 1, ITEM_COUNT), np.arange(LIST_COUNT) != 2
    options = {"rule": rule, "mask": mask, "item_bonuses": bonuses}
    options |= {"decay": compute_decay} if rule == "decay_credit" else {}
    options |= {"aggregate": aggregate_selection} if has_aggregate else {}
    all_weights = np.stack([make_weights(seed) for seed in range(8)])
    results = jax.jit(jax.vmap(lambda weights: select_lists(weights, LIST_COUNT, **options)))(all_weights)

    def compute_utility(weights, selected):
        is_covered = (weights[selected] > 0).any(axis=0)
        coverage = compute_coverage(weights, selected, rule) + bonuses[is_covered].sum()
        if not has_aggregate:
            return coverage
        novelty = np.sqrt(1 + is_covered[IS_NEW].sum() * is_covered[~IS_NEW].sum())
        return coverage * novelty - 4 * np.sqrt(TOPICS[selected].sum(axis=0)).sum()

    for weights, indices, gains in zip(all_weights, *results, strict=True):
        expected_indices, expected_gains = select_by_definition(
            lambda selected, weights=weights: compute_utility(weights, selected), np.flatnonzero(mask), 6
        )
        assert indices.tolist() == [*expected_indices, -1]
        np.testing.assert_allclose(gains, [*expected_gains, 0], atol=1e-4)


def test_decay_function_generalizes_gamma():
    weights = make_weights(0)
    indices, gains = select_lists(weights, 5, rule="decay_credit", decay=lambda count, item: 0.3**count)
    expected_indices, expected_gains = select_lists(weights, 5, rule="decay_credit", gamma=0.3)
    assert indices.tolist() == expected_indices.tolist()
    np.testing.assert_allclose(gains, expected_gains, rtol=1e-5)


@pytest.mark.parametrize("options", [{"decay": compute_decay}, {"item_bonuses": np.zeros(LIST_COUNT)}])
def test_option_that_cannot_apply_is_an_error(options):
    with pytest.raises(ListrecError, match=f"`{next(iter(options))}`"):
        select_lists(make_weights(0), 2, **options)
