"""Each baseline against a direct, dense computation."""

import dataclasses
import functools
import math
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from scipy.sparse import csr_array
from sklearn.linear_model import Ridge

import listrec_jax as listrec
from listrec_jax import errors
from listrec_jax._internal import csr, parallel, resources
from listrec_jax.data import splits
from listrec_jax.data.interactions import Feedback
from listrec_jax.data.text import Corpus
from listrec_jax.models import registry
from listrec_jax.models.baselines import als_solver, lightgcn, neighbors
from listrec_jax.training.sampling import sample_triples

KEY = jax.random.key(0)


@functools.cache
def make_feedback():
    return splits.build_feedback(support.make_small_dataset())


def make_follow_feedback(follows, list_items=None):
    """Returns data without user_items. By default, each list has one item."""
    user_count, list_count = follows.shape
    if list_items is None:
        list_items = csr.from_rows([[index] for index in range(list_count)], list_count)
    item_count = list_items.shape[1]
    return Feedback(
        csr.with_values(list_items, csr.get_entry_offsets(list_items) + 1),
        csr.make_empty(user_count, item_count),
        follows,
        csr.count_per_column(follows),
        Corpus.make_empty(item_count),
    )


def build_model(name, data=None, **settings):
    model_settings = support.make_config(name).model.to_dict() | settings
    return registry.build_model(model_settings, data or make_feedback())


def train_one_round(name, data=None, **settings):
    model = build_model(name, data, **settings)
    state, _ = model.advance(KEY, model.init(KEY))
    return model, parallel.copy_to_host(state)


def compute_scores(model, state, users=None):
    users = np.arange(model.data.user_count) if users is None else users
    return support.compute_all_scores(model, state, model.data.get_histories(users))


def get_dense_follows():
    return make_feedback().follows.toarray().astype(float)


def normalize_rows(rows):
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def compute_dense_similarities(rows, similarity, queries):
    """Returns the similarity of `rows[queries]` to each row that can be a neighbor, and otherwise 0."""
    centers = {"cosine": 0, "pearson": rows.mean(axis=1, keepdims=True), "adjusted_cosine": rows.mean(axis=0)}
    unit_rows = normalize_rows(rows - centers[similarity])
    similarities = (unit_rows[queries] @ unit_rows.T) * (rows[queries] @ rows.T > 0)
    similarities[np.arange(len(queries)), queries] = 0
    return np.where(similarities > 1e-9, similarities, 0)


def keep_nearest(similarities, neighbor_count):
    """Returns `similarities` with 0 outside the largest of each row. Ties go to the lower index."""
    order = np.argsort(-similarities.astype(np.float32), axis=1, kind="stable")
    nearest = similarities.copy()
    np.put_along_axis(nearest, order[:, neighbor_count:], 0, axis=1)
    return nearest


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("als", "dim", 100_000),
        ("als", "epochs", 0),
        ("als", "alpha", -1.0),
        ("ease", "l2", float("nan")),
        ("lightgcn", "layers", 0),
        ("lightgcn", "batch_size", -1),
        ("list_knn", "similarity", "jaccard"),
        ("user_knn", "neighbours", 0),
    ],
)
def test_invalid_hyperparameter_is_rejected(name, setting, value):
    with pytest.raises(errors.ListrecError, match=f"model.{setting}"):
        build_model(name, **{setting: value})


@pytest.mark.parametrize(
    ("name", "message"), [("als", "model.dim=12"), ("lightgcn", "model.dim=12"), ("ease", "followed lists")]
)
def test_model_beyond_the_memory_limit_is_rejected(monkeypatch, name, message):
    model = build_model(name)
    monkeypatch.setattr(resources, "MEMORY_LIMIT", 1000)
    with pytest.raises(errors.UnsupportedError, match=message):
        model.init(KEY)


@pytest.mark.parametrize("has_user_items", [True, False])
def test_item_overlap_models_match_dense_scores(has_user_items):
    data = make_feedback()
    user_items, list_items = data.consumed.toarray(), data.list_items.toarray()
    if not has_user_items:
        data = dataclasses.replace(data, consumed=csr.make_empty(*user_items.shape))
        user_items = (get_dense_follows() @ list_items > 0).astype(float)
    overlaps = user_items @ list_items.T
    for name, primary_keys in (("glb", 0 * overlaps), ("ppop", overlaps > 0), ("pif", overlaps)):
        order = np.argsort(compute_scores(*train_one_round(name, data)), kind="stable")
        np.testing.assert_array_equal(order, np.argsort(primary_keys * 1e6 + data.popularity, kind="stable"))
    idf = np.log1p(len(list_items) / np.maximum(list_items.sum(axis=0), 1))
    cosines = normalize_rows(user_items * idf) @ normalize_rows(list_items * idf).T
    np.testing.assert_allclose(
        compute_scores(*train_one_round("tfidf", data, text=False)), cosines, atol=1e-5
    )


def test_tfidf_with_text_matches_dense_cosines():
    data = make_feedback()
    counts = data.corpus.counts.toarray()
    idf = np.log1p(len(counts) / np.maximum((counts > 0).sum(axis=0), 1))
    weights = normalize_rows((counts > 0) * (1 + np.log(np.maximum(counts, 1))) * idf)
    expected = normalize_rows(data.consumed @ weights) @ normalize_rows(data.list_items @ weights).T
    np.testing.assert_allclose(compute_scores(*train_one_round("tfidf")), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["ppop", "pif", "tfidf"])
def test_long_list_is_not_expanded_for_each_follower(name):
    user_count, item_count = 2000, 50_000
    follows = csr.from_rows([[0, 1 + user % 2] for user in range(user_count)], 3)
    list_items = csr.from_rows([range(item_count), [0, 1], [2]], item_count)
    model, state = train_one_round(name, make_follow_feedback(follows, list_items))
    tracemalloc.start()
    try:
        scores = compute_scores(model, state)
        _, peak_byte_count = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (scores.argmax(axis=1) == 0).all()
    assert peak_byte_count < user_count * item_count


@pytest.mark.parametrize("similarity", neighbors.SIMILARITIES)
@pytest.mark.parametrize("neighbor_count", [3, 999])
@pytest.mark.parametrize("name", ["user_knn", "list_knn"])
def test_knn_matches_dense_scores(name, neighbor_count, similarity):
    follows = get_dense_follows()
    rows = follows if name == "user_knn" else follows.T
    weights = keep_nearest(compute_dense_similarities(rows, similarity, np.arange(len(rows))), neighbor_count)
    expected = weights @ follows if name == "user_knn" else follows @ weights.T
    scores = compute_scores(*train_one_round(name, similarity=similarity, neighbours=neighbor_count))
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("similarity", neighbors.SIMILARITIES)
@pytest.mark.parametrize("min_dense_fraction", [0, 0.3, np.inf])
def test_neighbor_ties_go_to_the_lower_index(monkeypatch, min_dense_fraction, similarity):
    monkeypatch.setattr(neighbors, "MIN_DENSE_FRACTION", min_dense_fraction)
    monkeypatch.setattr(neighbors, "MIN_DENSE_TERMS_PER_ENTRY", 0)
    monkeypatch.setattr(neighbors, "MIN_INDICATOR_FRACTION", 0.2)
    monkeypatch.setattr(neighbors, "BLOCK_TERM_COUNT", 2000)
    monkeypatch.setattr(neighbors, "DENSE_BLOCK_SIZE", 16)
    rows = (np.random.default_rng(0).random((400, 7)) < [0.7, 0.3, 0.3, 0.1, 0.1, 0.05, 0]).astype(np.float32)
    matrix, indices = csr_array(rows), np.arange(len(rows))
    found = neighbors.NeighborIndex.from_rows(matrix, similarity).find_neighbors(matrix, indices, 5)
    expected = keep_nearest(compute_dense_similarities(rows.astype(float), similarity, indices), 5)
    np.testing.assert_allclose(found.toarray(), expected, atol=1e-6)


@pytest.mark.parametrize("similarity", ["cosine", "adjusted_cosine"])
def test_user_knn_scores_50000_followers_of_one_list(similarity):
    user_count, list_count = 50_000, 40
    other_lists = np.random.default_rng(0).integers(list_count, size=user_count)
    follows = csr.from_rows([[0, other_list] for other_list in other_lists], list_count)
    scores = compute_scores(
        *train_one_round("user_knn", make_follow_feedback(follows), similarity=similarity)
    )
    users, rows = np.arange(0, user_count, 2500), follows.toarray().astype(float)
    expected = keep_nearest(compute_dense_similarities(rows, similarity, users), 230) @ rows
    np.testing.assert_allclose(scores[users], expected, rtol=1e-4)


@pytest.mark.parametrize("intercept", [False, True])
def test_ease_is_ridge_regression(intercept):
    model, state = train_one_round("ease", intercept=intercept)
    follows = get_dense_follows()
    other_follows = np.delete(follows, 4, axis=1)
    ridge = Ridge(model.config.l2, fit_intercept=intercept)
    ridge.fit(other_follows, follows[:, 4], sample_weight=follows.any(axis=1))
    np.testing.assert_allclose(compute_scores(model, state)[:, 4], ridge.predict(other_follows), atol=1e-4)


def test_ease_explains_lists_without_followers():
    data = make_follow_feedback(csr.from_rows([[1, 2], [1, 3], [2, 3], [1]], 4))
    model, state = train_one_round("ease", data, l2=1.0)
    history = dataclasses.replace(data.get_histories(np.array([0])), lists=csr.from_rows([[0, 2]], 4))
    totals = [
        sum(term.values.sum() for term in contributions if term.side == "user")
        for contributions in model.explain(model.prepare_state(state), history, np.arange(4))
    ]
    np.testing.assert_allclose(totals, support.compute_all_scores(model, state, history)[0], atol=1e-6)


def test_als_solves_weighted_least_squares():
    model, params = train_one_round("als", epochs=40)
    follows, user_offsets = get_dense_follows(), model.global_mean + params.user_biases
    expected = user_offsets[:, None] + params.list_biases + params.user_embeddings @ params.list_embeddings.T
    np.testing.assert_allclose(compute_scores(model, params), expected, atol=1e-5)
    features = np.column_stack([params.user_embeddings, np.ones(len(follows))])
    for list_index in (0, 50):
        targets = follows[:, list_index]
        ridge = Ridge(model.config.l2, fit_intercept=False)
        ridge.fit(features, targets - user_offsets, sample_weight=1 + model.config.alpha * targets)
        solution = [*params.list_embeddings[list_index], params.list_biases[list_index]]
        np.testing.assert_allclose(solution, ridge.coef_, atol=2e-3)


def test_als_does_not_depend_on_the_block_size(monkeypatch):
    expected = compute_scores(*train_one_round("als"))
    monkeypatch.setattr(als_solver, "CPU_BLOCK_CELLS", 2**12)
    np.testing.assert_allclose(compute_scores(*train_one_round("als")), expected, atol=1e-5)


def test_als_without_regularization_fits_fewer_rows_than_dimensions():
    follows = csr.from_rows([[0, 1], [1, 2], [], [3]], 4)
    model, params = train_one_round("als", make_follow_feedback(follows), l2=0.0, epochs=20)
    users = model.active_users
    np.testing.assert_allclose(compute_scores(model, params, users), follows[users].toarray(), atol=1e-2)


def test_als_scores_with_the_latest_period_biases():
    follows = support.make_small_tables()["user_lists"]
    late_list, early_list = follows.list_id.value_counts().index[[4, 3]]
    times = np.select(
        [follows.list_id == late_list, follows.list_id == early_list],
        [2, -1],
        np.random.default_rng(0).random(len(follows)),
    )
    tables = support.make_small_tables() | {"user_lists": follows.assign(timestamp=times)}
    dataset = listrec.from_frames(**tables)
    data, list_indices = splits.build_feedback(dataset), dataset.catalog.lists.index
    constant_bias_scores = compute_scores(*train_one_round("als", data, periods=1))
    shifts = (compute_scores(*train_one_round("als", data)) - constant_bias_scores).mean(axis=0)
    assert shifts[list_indices[late_list]] > 0 > shifts[list_indices[early_list]]


def compute_layer_average_matrix(follows, layer_count):
    user_count, list_count = follows.shape
    graph = np.block([[np.zeros((user_count,) * 2), follows], [follows.T, np.zeros((list_count,) * 2)]])
    scale = np.maximum(graph.sum(axis=1), 1) ** -0.5
    adjacency = scale[:, None] * graph * scale
    return np.mean([np.linalg.matrix_power(adjacency, layer) for layer in range(layer_count + 1)], axis=0)


def test_lightgcn_averages_its_layers():
    model, state = train_one_round("lightgcn")
    outputs = compute_layer_average_matrix(get_dense_follows(), model.config.layers) @ state.node_embeddings
    user_vectors, list_vectors = np.split(outputs, [model.data.user_count])
    np.testing.assert_allclose(compute_scores(model, state), user_vectors @ list_vectors.T, atol=1e-4)


def test_lightgcn_batch_grows_with_the_follows(monkeypatch):
    monkeypatch.setattr(lightgcn, "MIN_DERIVED_BATCH_SIZE", 8)
    assert build_model("lightgcn", epochs=1).round_data.step_count == 8
    model = build_model("lightgcn", epochs=1, batch_size=16)
    assert model.round_data.step_count == math.ceil(model.data.follows.nnz / 16)


def test_lightgcn_gradient_matches_dense_autodiff():
    model = build_model("lightgcn", epochs=1)
    initial_state = model.init(KEY)
    state, _ = model.advance(KEY, initial_state)
    assert state.optimizer_state.count == 1
    group_count = -(-int(model.round_data.sampler.pair_count) // 8)
    triples = sample_triples(
        KEY, model.round_data.sampler, group_count, positives_per_group=8, negatives_per_group=2
    )
    list_nodes = model.data.user_count + np.column_stack([triples.positives, triples.negatives])
    layer_average = compute_layer_average_matrix(get_dense_follows(), model.config.layers)

    def compute_loss(embeddings):
        outputs = jnp.matmul(layer_average, embeddings, precision="highest")
        scores = (outputs[triples.users][:, None] * outputs[list_nodes]).sum(axis=-1)
        log_likelihood = jax.nn.log_sigmoid(scores[:, :8, None] - scores[:, None, 8:]).mean()
        squared_norm = (embeddings[triples.users] ** 2).sum() + (embeddings[list_nodes] ** 2).sum()
        return model.config.l2 * squared_norm / (8 * group_count) - log_likelihood

    expected = jax.jit(jax.grad(compute_loss))(initial_state.node_embeddings)
    # After one step, Adam's first moment is (1 − β₁) times the gradient.
    np.testing.assert_allclose(state.optimizer_state.mu / 0.1, expected, atol=1e-8, rtol=1e-3)


def train_embedding_baselines():
    """Returns the parameters of als, lightgcn and multicbr as one vector."""
    models_and_states = [train_one_round("als"), train_one_round("lightgcn")]
    models_and_states.append(train_one_round("multicbr", epochs=1))
    params = [model.strip_optimizer_state(state) for model, state in models_and_states]
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


def test_training_does_not_depend_on_the_device_count(tmp_path):
    output_path = tmp_path / "params.npy"
    script = (
        "import runpy, sys, jax, numpy;"
        "assert jax.device_count() == 2;"
        "numpy.save(sys.argv[2], runpy.run_path(sys.argv[1])['train_embedding_baselines']())"
    )
    support.run_python("-c", script, __file__, output_path, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
    np.testing.assert_allclose(np.load(output_path), train_embedding_baselines(), atol=1e-4)


def test_search_limit_counts_equal_queries_once_and_each_row_once(monkeypatch):
    rows = csr.from_rows([[0, 1]] * 5 + [[2]], 3)  # [0, 1] has 10 terms over 6 rows, and [2] has 1.
    index = neighbors.NeighborIndex.from_rows(rows, "cosine")
    monkeypatch.setattr(neighbors, "MAX_COMPARISON_COUNT", 7)
    index.check_search_size(rows, "user_knn", "")
    monkeypatch.setattr(neighbors, "MAX_COMPARISON_COUNT", 6)
    with pytest.raises(listrec.ListrecError, match="but this data has 7"):
        index.check_search_size(rows, "user_knn", "")


@pytest.mark.parametrize("sparse_term_cost", [0, 10**6])
def test_gf_cf_equals_its_formula(monkeypatch, sparse_term_cost):
    monkeypatch.setattr("listrec_jax.models.baselines.gf_cf.SPARSE_TERM_COST", sparse_term_cost)
    model, state, _ = support.fit_model(
        support.make_config("gf_cf", model__rank=6), support.make_small_dataset()
    )
    follows = model.data.follows.toarray().astype(float)
    user_degrees, degrees = np.maximum(follows.sum(axis=1), 1), np.maximum(follows.sum(axis=0), 1)
    normalized = follows / np.sqrt(np.outer(user_degrees, degrees))
    vectors = np.linalg.svd(normalized)[2][:6].T
    expected = (
        follows @ normalized.T @ normalized
        + 0.3 * (follows / degrees**0.5) @ vectors @ vectors.T * degrees**0.5
    )
    scores = support.compute_all_scores(model, state, model.data.get_histories(np.arange(len(follows))))
    assert np.linalg.norm(scores - expected) < 0.02 * np.linalg.norm(expected)  # The SVD is randomized.
