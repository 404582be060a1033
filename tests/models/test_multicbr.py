"""MultiCBR against a dense implementation of its definition."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support

from listrec_jax import ListrecError
from listrec_jax._internal import csr
from listrec_jax.data import splits
from listrec_jax.models import registry
from listrec_jax.models.baselines.multicbr import training
from listrec_jax.training import sample_triples

KEY = jax.random.key(0)


def build_model(has_user_items=True, **settings):
    data = splits.build_feedback(support.make_small_dataset())
    if not has_user_items:
        data = dataclasses.replace(data, consumed=csr.make_empty(*data.consumed.shape))
    return registry.build_model(support.make_config("multicbr").model.to_dict() | settings, data)


def normalize_rows(vectors):
    return vectors / jnp.sqrt((vectors**2).sum(axis=1, keepdims=True) + 1e-24)


def compute_dense_vectors(model, params):
    follows, list_items = model.data.follows.toarray(), model.data.list_items.toarray()
    user_items = model.data.consumed.toarray() if model.data.consumed.nnz else follows @ list_items

    def propagate_graph(edges, rows, columns, weights):
        edges = edges / np.sqrt(np.maximum(np.outer(edges.sum(axis=1), edges.sum(axis=0)), 1))
        row_sum, column_sum = weights[0] * rows, weights[0] * columns
        for weight in weights[1:]:
            rows, columns = edges @ columns, edges.T @ rows
            row_sum += weight * normalize_rows(rows)
            column_sum += weight * normalize_rows(columns)
        return row_sum, column_sum

    def average_items(edges, items):
        return edges @ items / np.maximum(edges.sum(axis=1, keepdims=True), 1)

    users, lists, items = jax.tree.leaves(params)
    follow_users, follow_lists = propagate_graph(follows, users, lists, (0.7, 0.2, 0.1))
    consuming_users, consumed_items = propagate_graph(user_items, users, items, (0.6, 0.2, 0.2))
    containing_lists, contained_items = propagate_graph(list_items, lists, items, (0.6, 0.1, 0.3))
    return (
        0.35 * follow_users + 0.15 * consuming_users + 0.5 * average_items(user_items, contained_items),
        0.35 * follow_lists + 0.15 * average_items(list_items, consumed_items) + 0.5 * containing_lists,
    )


@pytest.mark.parametrize("has_user_items", [True, False])
def test_scores_equal_dense_views(has_user_items):
    model = build_model(has_user_items)
    state = model.init(KEY)
    users, lists = jax.jit(lambda params: compute_dense_vectors(model, params))(state.params)
    actual = support.compute_all_scores(model, state, model.data.get_histories(np.arange(len(users))))
    np.testing.assert_allclose(actual, users @ lists.T, atol=1e-5)


def test_loss_and_gradient_equal_dense_autodiff():
    model = build_model(has_user_items=False, noise_norms=(0.0, 0.0, 0.0))
    params, data = model.init(KEY).params, model.round_data
    triples = sample_triples(KEY, data.sampler, 64)

    def compute_dense_loss(params):
        users, lists = compute_dense_vectors(model, params)
        users, positives = users[triples.users], lists[triples.positives[:, 0]]
        margins = (users * (positives - lists[triples.negatives[:, 0]])).sum(axis=1)
        contrast = sum(
            optax.softmax_cross_entropy(side @ side.T / 0.23, jnp.eye(64)).mean()
            for side in map(normalize_rows, (users, positives))
        )
        return 0.04 * contrast / 2 - jax.nn.log_sigmoid(margins).mean()

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.value_and_grad(compute_dense_loss))(params)
    actual = jax.jit(jax.value_and_grad(training.compute_loss))(
        params, KEY, triples, data.graphs, data.loss_settings
    )
    for actual_leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-6, rtol=1e-3)


def test_noise_has_the_given_norm_and_the_signs_of_the_vector():
    vectors = np.random.default_rng(0).normal(size=(200, 12)).astype(np.float32)
    add_noise = training.make_noise_function(KEY, 12)
    first, second = (np.asarray(add_noise(vectors, 0.2)) - vectors for _ in range(2))
    np.testing.assert_allclose(np.linalg.norm(first, axis=1), 0.2, rtol=1e-4)
    assert (first * vectors >= 0).all() and np.abs(first - second).mean() > 0.01


@pytest.mark.parametrize(("name", "value"), [("view_weights", (0.5, 0.5)), ("user_list_layers", (1.0,))])
def test_wrong_number_of_weights_is_rejected(name, value):
    with pytest.raises(ListrecError, match=f"model.{name} must have"):
        build_model(**{name: value})
