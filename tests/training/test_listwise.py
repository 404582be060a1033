"""Row-sparse AdamW with iterate averaging, against Optax's dense AdamW."""

import chex
import jax
import numpy as np
import optax
from flax import struct

from listrec_jax.training import listwise


@struct.dataclass
class Params:
    table: np.ndarray
    weights: np.ndarray


RULE = listwise.UpdateRule(Params(table=0.1, weights=0.02), weight_decay=0.5, table_name="table")
apply_gradients = jax.jit(listwise.apply_gradients)


def sample_params(rng):
    return Params(rng.standard_normal((5, 3), np.float32), rng.standard_normal((3, 2), np.float32))


def test_dense_gradients_match_adamw_and_a_polynomial_average():
    rng = np.random.default_rng(0)
    average = expected = sample_params(rng)
    optimizer = listwise.init_optimizer(average)
    reference = optax.partition(
        {"table": optax.adamw(0.1, weight_decay=0.5), "weights": optax.adam(0.02)}, Params("table", "weights")
    )
    reference_state, tables = reference.init(expected), []
    for _ in range(6):
        gradients = sample_params(rng)
        average, optimizer = apply_gradients(average, optimizer, gradients, RULE)
        updates, reference_state = reference.update(gradients, reference_state, expected)
        expected = optax.apply_updates(expected, updates)
        tables.append(expected.table)
    chex.assert_trees_all_close(optimizer.iterate, expected, atol=1e-5)
    # With a rate of 4 / (4 + t), the weight of iterate t is proportional to t (t + 1) (t + 2).
    weights = [step * (step + 1) * (step + 2) for step in range(1, 7)]
    np.testing.assert_allclose(average.table, np.average(tables, axis=0, weights=weights), atol=1e-5)


def test_a_table_row_without_gradient_keeps_all_its_state():
    rng = np.random.default_rng(0)
    params = sample_params(rng)
    state = params, listwise.init_optimizer(params)
    for _ in range(2):
        state = apply_gradients(*state, sample_params(rng), RULE)
    gradients = sample_params(rng)
    gradients.table[1] = gradients.weights[1] = 0
    updated = apply_gradients(*state, gradients, RULE)
    for before, after in zip(*map(jax.tree.leaves, (state, updated)), strict=True):
        if before.ndim:
            unchanged_rows = np.flatnonzero((before == after).all(axis=1)).tolist()
            assert unchanged_rows == ([1] if before.shape == params.table.shape else [])
