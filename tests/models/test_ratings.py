"""Checks each rating formula against a hand calculation or a dense oracle."""

import functools
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import listrec_jax as listrec
from listrec_jax.data import splits, task_mapping, tasks
from listrec_jax.data.dataset import Pairs
from listrec_jax.data.id_matching import CatalogMapping, IndexMapping
from listrec_jax.models import registry, warm_start
from listrec_jax.models.ratings import knn, solver
from listrec_jax.models.ratings.base import BiasParams

KEY = jax.random.key(0)
NAMES = ["user_knn", "list_knn", "als", "fm", "topic_mf"]
NAN = np.nan
HAND_RATINGS = np.array([[5, 3, 4, NAN], [4, 2, 3, 5], [3, 1, NAN, 1], [1, 5, 3, 3]])


def build_model(name, ratings, times=None, items=None, **settings):
    users, targets = np.nonzero(~np.isnan(ratings))
    table = {"user_id": 100 + users, "item_id": 100 + targets, "rating": ratings[users, targets]}
    if times is not None:
        table["timestamp"] = times[users, targets]
    dataset = task_mapping.map_dataset(
        listrec.from_frames(user_items=table, items=items), tasks.PREDICT_RATINGS
    )
    changes = {f"model.{key}": value for key, value in settings.items()}
    config = listrec.load_config(name, {"task": "predict_ratings"} | changes)
    return registry.build_model(config.model, splits.build_feedback(dataset))


def train_params(model):
    params = model.init(KEY)
    for _ in range(3):
        params, _ = model.advance(KEY, params)
    return model.strip_optimizer_state(params)


def predict_one(model, params, user, item, time=None):
    pairs = Pairs(np.array([user]), np.array([item]), None if time is None else np.array([time]))
    return model.compute_ratings(model.prepare_state(params), pairs)[0]


@functools.cache
def generate_ratings():
    """Returns ratings of rank 2 with half of them observed, all of them, and items with genre words."""
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(120, 2)), rng.normal(size=(60, 2))
    complete = 3 + users @ items.T / 2 + rng.normal(size=(120, 1)) / 2 + rng.normal(size=60) / 2
    observed = np.where(rng.random(complete.shape) < 0.5, complete + rng.normal(0, 0.1, complete.shape), NAN)
    texts = np.where(items[:, 0] > 0, "space robots", "love letters")
    return observed, complete, pd.DataFrame({"item_id": 100 + np.arange(60), "text": texts})


def test_user_knn_matches_hand_calculation():
    # User 0 correlates with users 1 and 2 by 1, and with user 3 by −1. Their means are 4, 3.5 and 5/3.
    model = build_model("user_knn", HAND_RATINGS, shrinkage=0)
    assert predict_one(model, model.init(KEY), 0, 3) == pytest.approx(4 + ((5 - 3.5) + (1 - 5 / 3)) / 2)
    # With shrinkage 1, three and two co-rated items give the weights 3/4 and 2/3.
    model = build_model("user_knn", HAND_RATINGS, shrinkage=1)
    expected = 4 + (3 / 4 * 1.5 - 2 / 3 * 2 / 3) / (3 / 4 + 2 / 3)
    assert predict_one(model, model.init(KEY), 0, 3) == pytest.approx(expected)
    model = build_model("user_knn", HAND_RATINGS, shrinkage=1, neighbours=1)
    assert predict_one(model, model.init(KEY), 0, 3) == pytest.approx(4 + 1.5)


def test_item_knn_matches_hand_calculation():
    # With μ = 3 and no biases, item 3 has the residuals (2, −2, 0) from users 1 to 3, item 0 has (1, 0, −2),
    # and item 1 has (−1, −2, 2). Those of item 2 are 0, so it is no neighbor.
    model = build_model("list_knn", HAND_RATINGS, shrinkage=0)
    biases = BiasParams(np.float32(3), np.zeros(4, np.float32), np.zeros(4, np.float32))
    first, second = 2 / np.sqrt(8 * 5), 2 / np.sqrt(8 * 9)
    assert predict_one(model, biases, 0, 3) == pytest.approx(3 + (first * 2 + second * 0) / (first + second))


@pytest.mark.parametrize(
    ("name", "similarity"),
    [*itertools.product(NAMES[:2], ["cosine", "pearson"]), ("list_knn", "adjusted_cosine")],
)
@pytest.mark.parametrize("block_size", [200, 2**20])
def test_knn_matches_dense_oracle(monkeypatch, name, similarity, block_size):
    for constant in ("MAX_TERM_COUNT", "MAX_NEIGHBOR_COUNT", "MAX_CANDIDATE_COUNT"):
        monkeypatch.setattr(knn, constant, block_size)
    ratings = generate_ratings()[0][:40, :30]
    model = build_model(name, ratings, similarity=similarity, neighbours=5, shrinkage=10)
    params, user_means = model.init(KEY), np.nanmean(ratings, axis=1, keepdims=True)
    baseline = params.global_mean + params.user_biases[:, None] + params.item_biases
    if name == "user_knn":
        baseline, values = np.broadcast_to(user_means, ratings.shape), ratings
        residuals = ratings - baseline
    else:
        residuals = (ratings - baseline).T
        values = (ratings - user_means).T if similarity == "adjusted_cosine" else residuals

    def compute_similarity(first, second):
        is_common = ~np.isnan(first + second)
        first, second, count = first[is_common], second[is_common], is_common.sum()
        if similarity == "pearson":
            first, second = first - first.mean(), second - second.mean()
        return (
            first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-9) * count / (count + 10)
        )

    users, items = (indices[::20] for indices in np.nonzero(np.isnan(ratings)))
    expected = []
    for user, item in zip(users, items, strict=True):
        row, column = (user, item) if name == "user_knn" else (item, user)
        others = np.flatnonzero(~np.isnan(residuals[:, column]))
        weights = np.array([compute_similarity(values[row], values[other]) for other in others]).clip(min=0)
        nearest = np.argsort(-weights)[:5]
        mean = weights[nearest] @ residuals[others[nearest], column] / max(weights[nearest].sum(), 1e-9)
        expected.append(baseline[user, item] + mean)
    actual = model.compute_ratings(model.prepare_state(params), Pairs(users, items))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    all_ratings = model.compute_all_ratings(model.prepare_state(params), np.arange(len(ratings)))
    np.testing.assert_allclose(all_ratings[users, items], expected, atol=1e-4)


@pytest.mark.parametrize("name", NAMES[:2])
def test_knn_refuses_too_many_pairs_of_ratings(monkeypatch, name):
    monkeypatch.setattr(knn, "MAX_TOTAL_TERM_COUNT", 49)
    model = build_model(name, HAND_RATINGS)  # Both its rows and its columns have 4, 4, 3 and 3 ratings.
    with pytest.raises(listrec.ListrecError, match="but this data has 50"):
        model.prepare_state(model.init(KEY))


def test_als_adds_the_biases_of_the_period():
    ratings = generate_ratings()[0]
    times = np.random.default_rng(1).integers(0, 1000, ratings.shape)
    model = build_model("als", ratings + (times >= 500), times, periods=2)
    params = train_params(model)
    periods = params.side_terms
    static = params.global_mean + params.user_biases[3] + params.item_biases[7]
    static += params.user_embeddings[3] @ params.item_embeddings[7]
    for time, period in ((10, 0), (990, 1), (None, 1)):
        expected = static + periods.user_biases[3, period] + periods.item_biases[7, period]
        assert predict_one(model, params, 3, 7, time) == pytest.approx(expected, abs=1e-5)
    assert predict_one(model, params, 3, 7, 990) > predict_one(model, params, 3, 7, 10) + 0.3


def test_fm_equals_the_sum_over_pairs_of_features():
    ratings, _, items = generate_ratings()
    model = build_model("fm", ratings, items=items, rank=2)
    params = train_params(model)
    terms = params.side_terms
    values = np.concatenate([[1, 1], terms.item_features[7]])
    weights = np.concatenate([[params.user_biases[3], params.item_biases[7]], terms.feature_weights])
    vectors = np.vstack([params.user_embeddings[3], params.item_embeddings[7], terms.feature_embeddings])
    pairs = itertools.combinations(range(len(values)), 2)
    products = sum(vectors[j] @ vectors[k] * values[j] * values[k] for j, k in pairs)
    assert len(values) == 2 + 2 + 2 + 4  # The ids, two statistics, the SVD and the words.
    expected = params.global_mean + weights @ values + products
    assert predict_one(model, params, 3, 7) == pytest.approx(expected, abs=1e-4)


def test_topic_mf_adds_topics_to_both_embeddings():
    ratings, _, items = generate_ratings()
    model = build_model("topic_mf", ratings, items=items, dim=3)
    params = train_params(model)
    item_topics = params.side_terms.item_topics
    user_topics = item_topics[~np.isnan(ratings[3])].mean(axis=0)
    expected = params.global_mean + params.user_biases[3] + params.item_biases[7]
    expected += (params.user_embeddings[3] + user_topics) @ (params.item_embeddings[7] + item_topics[7])
    assert item_topics.any() and predict_one(model, params, 3, 7) == pytest.approx(expected, abs=1e-5)


def test_row_update_matches_sampled_normal_equations():
    rng = np.random.default_rng(0)
    means, factors = rng.normal(size=(4, 3)), 0.4 * rng.normal(size=(4, 3, 3))
    fixed = solver.Gaussians(means.astype(np.float32), (factors @ factors.mT).astype(np.float32))
    ratings, prior = rng.normal(size=4), (np.full((1, 3), 0.2), 2 * np.eye(3))
    rows, squared_error = solver.update_rows(csr_array(ratings[None]), fixed, prior, noise_precision=3)

    samples = means + np.matvec(factors, rng.normal(size=(100_000, 4, 3)))
    features, targets = np.dstack([samples[..., :2], np.ones((100_000, 4))]), ratings - samples[..., 2]
    precision = prior[1] + 3 * np.einsum("nri,nrj->ij", features, features) / 100_000
    expected = np.linalg.solve(precision, 0.4 + 3 * np.einsum("nri,nr->i", features, targets) / 100_000)
    np.testing.assert_allclose(rows.means[0], expected, atol=0.02)
    row_samples = rng.multivariate_normal(expected, np.linalg.inv(precision), 100_000)
    assert squared_error == pytest.approx(
        np.mean((np.matvec(features, row_samples) - targets) ** 2), rel=0.02
    )


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (20, -60)])
@pytest.mark.parametrize("name", NAMES)
def test_model_recovers_ratings_on_any_scale(name, scale, shift):
    ratings, complete, items = generate_ratings()
    model = build_model(name, scale * ratings + shift, items=items)
    params = train_params(model)
    state, pairs = model.prepare_state(params), Pairs(*np.nonzero(np.isnan(ratings)))
    predictions = model.predict_ratings(state, pairs)
    assert model.rating_range[0] <= predictions.min() and predictions.max() <= model.rating_range[1]
    errors = (predictions - shift) / scale - complete[pairs.users, pairs.targets]
    assert np.sqrt(np.mean(errors**2)) < (0.5 if "knn" in name else 0.1)  # Biases alone give 0.7.

    # An unknown user gets about the item's mean, and an unknown item about the user's.
    item_means = model.predict_ratings(state, Pairs(np.full(60, -1), np.arange(60)))
    user_means = model.predict_ratings(state, Pairs(np.arange(120), np.full(120, -1)))
    assert np.abs((item_means - shift) / scale - complete.mean(axis=0)).mean() < 0.15
    assert np.abs((user_means - shift) / scale - complete.mean(axis=1)).mean() < 0.15


@pytest.mark.parametrize("name", ["als", "fm", "topic_mf"])
def test_warm_start_keeps_the_predictions_when_indices_shift(name):
    ratings, _, items = generate_ratings()
    previous_model, model = (build_model(name, matrix, items=items) for matrix in (ratings[10:], ratings))
    previous_params = train_params(previous_model)
    users = IndexMapping(np.arange(-10, 110).clip(min=-1), np.arange(10, 120))
    identity = IndexMapping(np.arange(60), np.arange(60))
    previous = warm_start.PreviousState(
        previous_params, CatalogMapping(users, identity, identity), previous_model.data
    )
    params = warm_start.transfer_state(model, KEY, previous)
    assert predict_one(model, params, 13, 7) == pytest.approx(
        predict_one(previous_model, previous_params, 3, 7)
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("ratings", [np.zeros((3, 2)), np.array([[4.0]])])
def test_constant_ratings_are_predicted(name, ratings):
    model = build_model(name, ratings)
    state = model.prepare_state(train_params(model))
    assert (
        model.predict_ratings(state, Pairs(np.array([0, -1]), np.array([0, -1]))).tolist()
        == [ratings[0, 0]] * 2
    )
