"""Row-sparse AdamW with iterate averaging, against Optax's dense AdamW."""

import chex
import jax
import numpy as np
import optax

from listrec_jax.models.lire_plus import rounds
from listrec_jax.models.lire_plus.config import LirePlusConfig
from listrec_jax.models.lire_plus.state import LirePlusParams

SETTINGS = rounds.RoundSettings.from_config(LirePlusConfig(step_size=0.1, decay=0.5), 1, 1.0, 1.0)
apply_gradients = jax.jit(rounds.apply_gradients)


def sample_params(rng):
    return LirePlusParams(
        rng.standard_normal((5, 3), np.float32), *rng.standard_normal((7, 3, 2), np.float32)
    )


def init_state(params):
    return params, rounds.init_optimizer(params)


def test_dense_gradients_match_adamw_and_a_polynomial_average():
    rng = np.random.default_rng(0)
    expected = sample_params(rng)
    state = init_state(expected)
    optimizers = [
        optax.adamw(0.1, weight_decay=0.5),
        *map(optax.adam, [0.06, 0.02, 0.06, 0.06, 0.8, 0.8, 0.8]),
    ]
    reference = optax.partition(dict(enumerate(optimizers)), LirePlusParams(*range(8)))
    reference_state, tables = reference.init(expected), []
    for _ in range(6):
        gradients = sample_params(rng)
        state = apply_gradients(SETTINGS, state, gradients)
        updates, reference_state = reference.update(gradients, reference_state, expected)
        expected = optax.apply_updates(expected, updates)
        tables.append(expected.list_embeddings)
    chex.assert_trees_all_close(state[1].iterate, expected, atol=1e-4)
    # With a rate of 4 / (4 + t), the weight of iterate t is proportional to t (t + 1) (t + 2).
    weights = [step * (step + 1) * (step + 2) for step in range(1, 7)]
    np.testing.assert_allclose(
        state[0].list_embeddings, np.average(tables, axis=0, weights=weights), atol=1e-5
    )


def test_a_table_row_without_gradient_keeps_all_its_state():
    rng = np.random.default_rng(0)
    state = init_state(sample_params(rng))
    for _ in range(2):
        state = apply_gradients(SETTINGS, state, sample_params(rng))
    gradients = sample_params(rng)
    gradients.list_embeddings[1] = gradients.prior_weights[1] = 0
    updated = apply_gradients(SETTINGS, state, gradients)
    for before, after in zip(*map(jax.tree.leaves, (state, updated)), strict=True):
        if before.ndim:
            unchanged_rows = np.flatnonzero((before == after).all(axis=1)).tolist()
            assert unchanged_rows == ([1] if len(before) == 5 else [])
