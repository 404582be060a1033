import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import support
from jax.tree_util import Partial
from scipy.special import expit

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.models.bpr import compute_bpr_loss
from listrec_jax.training import TripleSampler, count_steps_per_epoch, train_pairwise
from listrec_jax.training.pairwise import select_embedding_rows

KEY = jax.random.key(0)
LOSS = Partial(compute_bpr_loss, l2=0.01)
ONE_PAIR = TripleSampler.from_csr(csr.from_rows([[0]], 2))


def make_params(user_count, list_count):
    rng = np.random.default_rng(0)
    return {
        "user_embeddings": rng.standard_normal((user_count, 4), np.float32),
        "list_embeddings": rng.standard_normal((list_count, 4), np.float32),
    }


def test_one_step_equals_the_gradient_of_equation_2_1():
    params = make_params(1, 2)
    (user,), (positive, negative) = params.values()
    trained = train_pairwise(KEY, params, ONE_PAIR, LOSS, batch_size=8, step_size=0.01).params
    slope, rate = expit(user @ (negative - positive)), 8 * 0.01  # The batch repeats the only triple 8 times.
    expected = {
        "user_embeddings": np.array([user + rate * (slope * (positive - negative) - 0.02 * user)]),
        "list_embeddings": np.array([positive, negative]) * (1 - rate * 0.02)
        + rate * slope * np.array([user, -user]),
    }
    chex.assert_trees_all_close(trained, expected, atol=1e-6)


def test_training_ends_when_no_user_has_a_negative():
    params, sampler = make_params(1, 2), TripleSampler.from_csr(csr.from_rows([[0, 1]], 2))
    result = train_pairwise(KEY, params, sampler, LOSS, batch_size=8, step_size=0.01)
    chex.assert_trees_all_equal(result.params, params)
    assert result.loss == 0


@pytest.mark.parametrize("tolerance", [None, -1e9], ids=["epochs together", "one epoch at a time"])
def test_linear_decay_to_zero_halves_total_update(tolerance):
    params = make_params(1, 2) | {"list_embeddings": np.zeros((2, 4), np.float32)}
    step_count = 100 * int(count_steps_per_epoch(ONE_PAIR, 8))
    train = functools.partial(
        train_pairwise, KEY, params, ONE_PAIR, LOSS, epochs=100, batch_size=8, tolerance=tolerance
    )
    constant, decayed = (
        train(step_size=rate).params for rate in (1e-6, optax.linear_schedule(1e-6, 0, step_count))
    )
    np.testing.assert_allclose(decayed["list_embeddings"] / constant["list_embeddings"], 0.505, rtol=0.005)


def test_tolerance_stops_after_the_first_small_gain():
    train = functools.partial(
        train_pairwise, KEY, make_params(1, 2), ONE_PAIR, LOSS, batch_size=8, step_size=1e-6
    )
    chex.assert_trees_all_equal(train(epochs=100, tolerance=1.0), train(epochs=2, tolerance=-1.0))


def test_a_step_updates_only_its_rows_and_compiles_once():
    params = make_params(3, 6)
    chex.clear_trace_counter()
    # Positives and negatives are selected for the damping, the gradient, the update and the reported loss.
    # Each call also checks the table sizes once.
    select_rows = chex.assert_max_traces(select_embedding_rows, n=10)
    for rows, step_size in (([[0], [], [1, 2]], 0.1), ([[0, 1], [], [1, 2]], 0.2)):
        sampler = TripleSampler.from_csr(csr.from_rows(rows, 6), np.arange(5))
        trained = train_pairwise(
            KEY, params, sampler, LOSS, epochs=20, batch_size=64, step_size=step_size, select_rows=select_rows
        ).params
    changed = {name: (trained[name] != params[name]).any(axis=1).tolist() for name in params}
    assert changed == {"user_embeddings": [True, False, True], "list_embeddings": [True] * 5 + [False]}


def test_row_sparse_adam_equals_dense_adam_on_the_rows_it_touches():
    params, optimizer = make_params(2, 3), optax.adam(0.1)
    sampler = TripleSampler.from_csr(csr.from_rows([[0], []], 3), np.arange(2))
    train = functools.partial(
        train_pairwise, KEY, sampler=sampler, compute_loss=LOSS, batch_size=8, optimizer=optimizer
    )
    first = train(params, epochs=2)
    second = train(first.params, epochs=3, optimizer_state=first.optimizer_state)
    expected, state = params, optimizer.init(params)
    compute_gradient = jax.jit(
        jax.grad(lambda tables: 8 * LOSS(tables["user_embeddings"][0], *tables["list_embeddings"][:2]))
    )
    for _ in range(5):
        updates, state = optimizer.update(compute_gradient(expected), state)
        expected = optax.apply_updates(expected, updates)
    chex.assert_trees_all_close((second.params, second.optimizer_state), (expected, state), atol=1e-5)


def test_training_maps_over_hyperparameters_inside_jit():
    def train_embeddings(l2):
        loss = Partial(compute_bpr_loss, l2=l2)
        return train_pairwise(KEY, make_params(1, 2), ONE_PAIR, loss, batch_size=8, step_size=0.01).params

    mapped = jax.jit(jax.vmap(train_embeddings))(jnp.array([0.01, 1.0]))
    chex.assert_trees_all_close(
        jax.tree.map(lambda table: table[1], mapped), train_embeddings(1.0), atol=1e-6
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": {"users": np.ones((1, 2))}}, "needs user_embeddings"),
        ({"params": make_params(1, 1)}, "list_embeddings has 1 rows"),
        ({"compute_loss": lambda user, positive, negative: user * positive}, "must return a scalar"),
        ({"select_rows": lambda params, *_: (params["user_embeddings"][:1], None)}, "one integer array"),
        ({"optimizer": optax.adafactor(0.1)}, "elementwise optimizer"),
        ({"batch_size": 0}, "`batch_size` must be at least 1"),
    ],
)
def test_invalid_arguments_are_refused(changes, message):
    arguments = {"params": make_params(1, 2), "sampler": ONE_PAIR, "compute_loss": LOSS}
    with pytest.raises(listrec.ListrecError, match=message):
        train_pairwise(KEY, **arguments | changes)


@pytest.mark.parametrize(
    ("name", "table", "column"), [("bpr", "user_lists", "list_id"), ("lire", "user_items", "item_id")]
)
def test_large_batches_are_stable_when_one_row_is_half_of_the_positives(name, table, column):
    generated = listrec.generate(
        users=30_000, lists=400, items=200, list_length=6, items_per_user=1, lists_per_user=2
    )
    tables = dict(generated.tables)
    common_pairs = tables[table].drop_duplicates("user_id").assign(**{column: tables[table][column][0]})
    tables[table] = pd.concat([tables[table].groupby("user_id").head(1), common_pairs])
    dataset = listrec.from_frames(**tables)
    configs = (
        support.make_config(name, model__batch_size=size, eval__select="auc", eval__max_users=3000)
        for size in (256, 4096)
    )
    small_batch_auc, large_batch_auc = (support.fit_model(config, dataset)[2]["auc"] for config in configs)
    assert large_batch_auc > 0.7
    assert large_batch_auc == pytest.approx(small_batch_auc, abs=0.01)


@pytest.mark.parametrize("name", ["bpr", "lire", "lme", "lire_plus", "fm", "lightgcn"])
def test_divergence_is_an_error_and_saves_nothing(tmp_path, name):
    with pytest.raises(listrec.ListrecError, match="diverged"):
        support.train_run(
            name, support.CASES / "bookclub", tmp_path, model__step_size=1e6, train__checkpoint_seconds=0
        )
    assert not (tmp_path / "checkpoints").exists()
    with pytest.raises(listrec.ListrecError, match="not finished"):
        listrec.load(tmp_path)


@pytest.mark.parametrize("name", ["bpr", "lme", "lire"])
def test_rounds_and_validation_make_no_implicit_transfer(name):
    config = support.make_config(name)
    with support.disallow_implicit_transfers():
        _, state, metrics = support.fit_model(config, support.make_small_dataset())
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state))
    assert 0 < metrics["auc"] < 1


def test_hard_negative_is_the_highest_scoring_list_of_its_pool():
    scores = np.array([[0], [-1], [3], [-2]], np.float32)
    params = {"user_embeddings": np.ones((1, 1), np.float32), "list_embeddings": scores}
    sampler = TripleSampler.from_csr(csr.from_rows([[0]], 4))
    options = {"epochs": 600, "batch_size": 8, "step_size": 1e-5}

    def compute_margin_loss(user, positive, negative):
        return (jax.lax.stop_gradient(user) * (negative - positive)).sum()

    for pool_size, hardest_fraction in ((1, 1 / 3), (64, 2 / 3)):
        result = train_pairwise(KEY, params, sampler, compute_margin_loss, negative_pool=pool_size, **options)
        # Each draw lowers a negative by the same amount, so the changes count the draws.
        changes = (scores - result.params["list_embeddings"])[1:, 0]
        assert changes[1] / changes.sum() == pytest.approx(hardest_fraction, abs=0.05)


def test_training_mapped_over_keys_equals_a_loop():
    sampler = TripleSampler.from_csr(csr.from_rows([[0, 1], [2], [1, 3]], 5))

    def train_params(key):
        return train_pairwise(key, make_params(3, 5), sampler, LOSS, epochs=3, batch_size=8).params

    keys = jax.random.split(KEY, 3)
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *map(train_params, keys))
    chex.assert_trees_all_close(jax.vmap(train_params)(keys), expected, atol=1e-6)


X64_SCRIPT = """
import sys, support
for name in ("lire", "lire_plus", "als", "lightgcn"):
    dataset, workdir = support.make_small_dataset(), f"{sys.argv[1]}/{name}"
    run = support.train_run(name, dataset, workdir, train__rounds=1, refit=False)
    print(len(run.recommend(lists="l003", explain=True)))
"""


def test_models_train_in_64_bit_mode(tmp_path):
    assert support.run_python("-c", X64_SCRIPT, tmp_path, JAX_ENABLE_X64="1").split() == ["10"] * 4
