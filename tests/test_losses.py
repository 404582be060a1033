"""The losses against plain transcriptions of their equations."""

import functools
import math

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.special import log_expit, log_softmax

from listrec_jax import losses
from listrec_jax.models.baselines.fm import compute_fm_loss
from listrec_jax.models.baselines.hybrid import ListRows, UserRows, compute_hybrid_loss

L2 = 0.01


def compute_penalty(*vectors):
    return L2 * sum(vector @ vector for vector in vectors)


def compute_bpr(user, positive, negative):
    return log_expit(user @ positive - user @ negative) - compute_penalty(user, positive, negative)


def compute_lme(item, successor, negative):
    near, far = (math.sqrt(math.dist(item, other) ** 2 + 1e-4) for other in (successor, negative))
    return log_expit(far - near) - compute_penalty(item, successor, negative)


def compute_lire(user, positive, negative, positive_pooled, negative_pooled):
    margin = user @ positive + user @ positive_pooled - user @ negative - user @ negative_pooled
    return log_expit(margin) - compute_penalty(user, positive, negative)


@pytest.mark.parametrize(
    ("function", "oracle", "argument_count"),
    [
        (losses.compute_bpr_log_posterior, compute_bpr, 3),
        (losses.compute_lme_log_posterior, compute_lme, 3),
        (losses.compute_lire_log_posterior, compute_lire, 5),
    ],
)
def test_log_posteriors_and_gradients(function, oracle, argument_count):
    batches = np.random.default_rng(0).normal(size=(argument_count, 6, 3))
    function = functools.partial(function, l2=L2)
    expected = list(map(oracle, *batches))
    np.testing.assert_allclose(jax.jit(function)(*batches), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.vmap(function))(*batches), expected, rtol=1e-5)
    with jax.enable_x64():
        check_grads(jax.jit(function), tuple(batches[:, 0]), order=2, modes=["rev"])


@pytest.mark.parametrize(
    ("compute_loss", "side_shape"), [(compute_hybrid_loss, (3,)), (compute_fm_loss, (4, 3))]
)
def test_hybrid_gradients_equal_finite_differences(compute_loss, side_shape):
    sample = functools.partial(np.random.default_rng(0).normal, 0, 1)
    lists = [ListRows(sample(3), sample(side_shape), sample(())) for _ in range(2)]
    with jax.enable_x64():
        function = jax.jit(functools.partial(compute_loss, l2=L2))
        check_grads(function, (UserRows(sample(3), sample(side_shape)), *lists), order=1, modes=["rev"])


def test_extreme_margins_have_finite_values_and_gradients():
    margins = np.float32([-1e4, 1e4])
    values, slopes = jax.vmap(jax.value_and_grad(losses.compute_pairwise_log_likelihood))(
        margins, 0 * margins
    )
    assert (values.tolist(), slopes.tolist()) == ([-1e4, 0], [1, 0])


def test_sampled_softmax_equals_the_softmax_over_what_it_represents():
    logits, weights = np.float32([1, 2, 0.5, 9]), np.float32([0.7, 0.3, 0, 0])
    loss = losses.compute_sampled_softmax_loss(
        logits, weights, log_correction=np.log([1, 1, 3, 1]), mask=np.array([True, True, True, False])
    )
    assert loss == pytest.approx(-weights[:2] @ log_softmax([1, 2, 0.5, 0.5, 0.5])[:2])


def test_masked_infinite_logit_has_no_effect():
    def compute_loss(logits):
        return losses.compute_sampled_softmax_loss(
            logits, np.array([1.0, 0, 0]), mask=np.array([True, True, False])
        )

    loss, gradient = jax.value_and_grad(compute_loss)(np.array([1, 0, -np.inf], np.float32))
    np.testing.assert_allclose(loss, math.log1p(math.exp(-1)), rtol=1e-6)
    np.testing.assert_allclose(gradient, np.array([-1, 1, 0]) / (1 + math.e), rtol=1e-5)
