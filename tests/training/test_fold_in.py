import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import optimize, special

from listrec_jax.models.bpr import make_bpr_term
from listrec_jax.training.fold_in import FoldInTerm, fold_in_vector


def make_rows(*counts, dim=5, scale=1.0):
    return [
        scale * np.random.default_rng(count).standard_normal((count, dim), np.float32) for count in counts
    ]


@pytest.mark.parametrize(("l2", "dim", "scale"), [(0.02, 5, 1.0), (0.0, 64, 0.3), (0.01, 64, 3.0)])
def test_fold_in_reaches_the_maximum_of_the_log_posterior(l2, dim, scale):
    relations = [make_rows(3, 20, dim=dim, scale=scale), make_rows(40, 128, dim=dim, scale=scale)]

    def compute_loss(user):
        margins = [(positives @ user)[:, None] - negatives @ user for positives, negatives in relations]
        return (
            -sum(special.log_expit(rows).mean(axis=1).sum() for rows in margins)
            + 43 * max(l2, 1e-3) * user @ user
        )

    expected = optimize.minimize(compute_loss, np.zeros(dim)).x
    vectors = fold_in_vector([make_bpr_term(*relation, l2) for relation in relations], np.zeros(dim), l2=l2)
    assert np.vstack(vectors).sum(axis=0) == pytest.approx(expected, abs=2e-3)
    positives, negatives = relations[0]
    differences = positives[0] - negatives
    pull = special.expit(-differences @ expected) @ differences / len(negatives)
    assert vectors[0][0] == pytest.approx(pull / (2 * 43 * max(l2, 1e-3)), abs=5e-3)


def test_fold_in_differentiates_the_given_loss():
    def compute_loss(user, positive, negative):
        return jnp.sum((user - positive) ** 2) + 0 * negative[0]

    positives, negatives = make_rows(3, 20)
    (vectors,) = fold_in_vector([FoldInTerm(Partial(compute_loss), positives, negatives)], np.zeros(5), l2=0)
    assert vectors.sum(axis=0) == pytest.approx(positives.mean(axis=0) / 1.001, abs=1e-4)


def test_histories_of_similar_length_share_compiled_code(caplog):
    fold_in_vector([make_bpr_term(*make_rows(2, 30, dim=11), 0.02)], np.zeros(11), l2=0.02)
    with jax.log_compiles():
        fold_in_vector([make_bpr_term(*make_rows(7, 9, dim=11), 0.01)], np.zeros(11), l2=0.01)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("counts", [(0, 5), (5, 0)])
def test_a_history_without_triples_gives_the_zero_vector(counts):
    (vectors,) = fold_in_vector([make_bpr_term(*make_rows(*counts), 0.01)], np.zeros(5), l2=0.01)
    assert vectors.shape == (counts[0], 5) and not vectors.any()
