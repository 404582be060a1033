"""The training loop, with a counter as the model."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from listrec_jax import ListrecError
from listrec_jax.training.loop import TrainState, Validation, iterate_rounds


@jax.jit
def advance_counter(key, state):
    return {"count": state["count"] + 1, "key": key}, {"loss": 1 / (state["count"] + 1)}


def make_initial_state():
    return TrainState({"count": jnp.zeros(()), "key": jax.random.PRNGKey(0)})


def make_validation(values, **options):
    """Returns a validation whose metric after round n is `values[n - 1]`."""
    return Validation(
        lambda state, _: {"metric": values[int(jax.device_get(state["count"])) - 1]}, "metric", **options
    )


@pytest.mark.parametrize(
    ("values", "options", "expected_rounds"),
    [
        ([1, 2, 3, 4, 5], {"patience": 1}, (5, 5)),
        ([1, 3, 2, 3, 9], {"patience": 2}, (4, 2)),
        ([1, 3, 2, 4, 1], {"patience": 2}, (5, 4)),
        ([100, 101, 102, 200, 300], {"patience": 2, "min_relative_gain": 0.05}, (3, 3)),
        ([1, 4, 6, 7, 20], {"patience": 2, "min_forecast": 9}, (5, 5)),
        ([1, 3, 5, 6, 20], {"patience": 2, "min_forecast": 9.5}, (2, 2)),
        ([1, 4, 5, 6, 20], {"patience": 2, "min_forecast": 9}, (3, 3)),
    ],
)
def test_early_stopping_keeps_the_best_round(values, options, expected_rounds):
    advance = mock.Mock(wraps=advance_counter)
    *_, result = iterate_rounds(
        jax.random.PRNGKey(0),
        make_initial_state(),
        advance,
        max_rounds=5,
        validation=make_validation(values, **options),
        strip_optimizer_state=lambda state: state["count"],
    )
    assert (result.round, result.best_round) == expected_rounds
    assert result.best_state == result.best_round
    assert advance.call_count == result.round
    assert result.best_metrics["metric"] == max(values[: result.round])


def test_resumed_round_gets_the_key_of_its_number():
    key = jax.random.PRNGKey(7)
    (first,) = iterate_rounds(key, make_initial_state(), advance_counter, max_rounds=1)
    (second,) = iterate_rounds(key, first, advance_counter, max_rounds=2)
    np.testing.assert_array_equal(second.state["key"], jax.random.fold_in(key, 2))
    assert second.curve == ({"round": 1, "loss": 1}, {"round": 2, "loss": 0.5})


def test_state_stays_on_the_device_without_implicit_transfers():
    key, initial_state, validation = (
        jax.random.PRNGKey(0),
        make_initial_state(),
        make_validation([1, 2], patience=1),
    )
    with jax.transfer_guard("disallow"):
        *_, result = iterate_rounds(key, initial_state, advance_counter, max_rounds=2, validation=validation)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((result.state, result.best_state)))


@pytest.mark.parametrize(
    "result",
    [({"table": jnp.array([jnp.nan])}, {}), ([np.array([np.inf])], {}), ({}, {"loss": float("nan")})],
)
def test_non_finite_state_or_diagnostic_is_an_error(result):
    with pytest.raises(ListrecError, match="diverged"):
        next(iterate_rounds(jax.random.PRNGKey(0), TrainState({}), lambda *_: result, max_rounds=1))
