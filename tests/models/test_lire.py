"""Lire against a plain transcription of the thesis's equations."""

import math

import jax
import numpy as np
import pytest
import support
from scipy import stats
from scipy.sparse import csr_array
from scipy.special import log_expit

import listrec_jax as listrec
from listrec_jax._internal import parallel
from listrec_jax.data import splits
from listrec_jax.models import registry
from listrec_jax.models.lire import training
from listrec_jax.training import TripleSampler, depths

KEY = jax.random.key(0)
BETA = 3


def make_random_lire(name="lire"):
    data = splits.build_feedback(support.make_small_dataset())
    model = registry.build_model(support.make_config(name, model__beta=BETA).model, data)
    params = jax.tree.map(lambda table: 5 * table if table.ndim == 2 else table, model.init(KEY))
    random_depths = np.random.default_rng(0).integers(1, np.maximum(model.max_depths, 1) + 1)
    return model, params.replace(depths=random_depths.astype(np.int32))


def compute_score(model, params, user, list_index, depth=None):
    """Equations 2.4 to 2.6."""
    embedding, threshold = params.user_embeddings[user].astype(float), BETA * (depth or params.depths[user])
    weighted_sum = total_weight = 0
    for position, item in enumerate(support.get_ordered_items(model.data, list_index), 1):
        weight = 1 if model.config.weighting == "uniform" or position == 1 else 1 / math.log2(position)
        if model.config.weighting != "dcg_t" or position <= threshold:
            weighted_sum += weight * (embedding @ params.item_embeddings[item])
            total_weight += weight
    return embedding @ params.list_embeddings[list_index] + weighted_sum / total_weight


def compute_log_sigmoid(value):
    return -math.log1p(math.exp(-value))


@pytest.mark.parametrize("name", ["lire_uniform", "lire_dcg", "lire"])
def test_scores_on_the_host_and_on_the_device(name):
    model, params = make_random_lire(name)
    expected = [
        [compute_score(model, params, user, index) for index in range(model.data.list_count)]
        for user in range(8)
    ]
    for state in (params, parallel.replicate_tree(params)):
        scores = support.compute_all_scores(model, state, model.data.get_histories(np.arange(8)))
        np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_the_list_phase_minimizes_equation_2_7():
    model, params = make_random_lire()
    user, lists, l2 = 3, np.array([10, 20]), 0.01
    features = training._ListFeatures(
        model.layout.pool_items(params.item_embeddings), model.layout.depth_starts, params.depths
    )
    user_rows, list_rows = training._select_list_rows(vars(params), features, np.array([user]), lists[None])
    positive, negative = (
        jax.tree.map(lambda rows, column=column: rows[0, column], list_rows) for column in (0, 1)
    )
    margin = compute_score(model, params, user, lists[0]) - compute_score(model, params, user, lists[1])
    penalty = l2 * (np.sum(params.user_embeddings[user] ** 2) + np.sum(params.list_embeddings[lists] ** 2))
    loss = training._compute_list_loss(user_rows[0], positive, negative, l2=l2)
    assert loss == pytest.approx(penalty - compute_log_sigmoid(margin), rel=1e-5)


def test_depths_equal_a_brute_force_search():
    model, params = make_random_lire()
    sampler, vectors = jax.device_put(model.make_list_sampler()), model.prepare_state(params).list_vectors

    def search_depths(list_vectors):
        operands = model.layout.depth_starts, sampler, params.depths, model.max_depths
        return np.asarray(depths.search_depths(KEY, params.user_embeddings, list_vectors, *operands))

    best_depths = search_depths(vectors)
    triples = jax.device_get(
        jax.jit(depths.sample_depth_triples, static_argnums=(3, 4, 5))(
            KEY, sampler, model.max_depths, 10, 24, 16
        )
    )
    for group, slot in [(0, 0), (0, 5), *((group, 11) for group in range(10))]:
        user = triples.users[group, slot]
        followed = model.data.follows[[user]].indices
        positives = np.roll(followed, -triples.first_positives[group, slot])[:24]
        negatives = [
            index
            for index in sampler.candidates[triples.negative_indices[group]].tolist()
            if index not in followed
        ]
        log_likelihoods = []
        for depth in range(1, math.ceil(model.data.list_lengths[followed].max() / BETA) + 1):
            positive_scores, negative_scores = (
                [compute_score(model, params, user, index, depth) for index in lists]
                for lists in (positives, negatives)
            )
            log_likelihoods.append(
                sum(compute_log_sigmoid(a - b) for a in positive_scores for b in negative_scores)
            )
        assert log_likelihoods[best_depths[user] - 1] == pytest.approx(max(log_likelihoods), abs=1e-3)
    without_items = params.list_embeddings[model.layout.row_lists]
    np.testing.assert_array_equal(search_depths(without_items), params.depths)


def test_lire_recovers_synthetic_depths_and_the_thesis_order_of_models():
    generated = listrec.generate(
        users=1500, lists=1200, items=3000, list_length=60, items_per_user=40, lists_per_user=14
    )
    dataset, aucs = generated.dataset(), {}
    for name in ("glb", "bpr", "lire_uniform", "lire"):
        _, params, metrics = support.fit_model(
            support.make_config(name, eval__select="auc", train__rounds=6), dataset
        )
        aucs[name] = metrics["auc"]
    assert aucs["lire"] > aucs["lire_uniform"] > aucs["bpr"] > aucs["glb"]
    learned_depths = np.asarray(params.depths)
    assert stats.spearmanr(learned_depths, generated.depths).statistic > 0.3
    medians = [np.median(learned_depths[generated.depths == depth]) for depth in np.unique(generated.depths)]
    assert medians[0] < medians[1] < medians[2]


def test_exact_search_finds_the_maximum_of_equation_2_10():
    rng, user_count, list_count, depth_count = np.random.default_rng(0), 40, 70, 10
    follows = rng.random((user_count, list_count)) < np.linspace(0.05, 0.6, user_count)[:, None]
    users, vectors = rng.normal(size=(user_count, 4)), rng.normal(size=(list_count, depth_count, 4))
    expected = []
    for user, is_followed in zip(users, follows, strict=True):
        scores = vectors @ user
        expected.append(
            log_expit(scores[is_followed, None] - scores[~is_followed]).sum(axis=(0, 1)).argmax() + 1
        )
    arguments = (
        users.astype(np.float32),
        vectors.reshape(-1, 4).astype(np.float32),
        depth_count * np.arange(list_count + 1),
        TripleSampler.from_csr(csr_array(follows)),
        *np.full((2, user_count), depth_count),
    )

    def count_exact_depths(**counts):
        return np.count_nonzero(
            depths.search_depths(jax.random.key(0), *arguments, **counts) == np.array(expected)
        )

    assert count_exact_depths(positive_count=None, negative_count=None) == user_count
    assert count_exact_depths() < count_exact_depths(positive_count=50, negative_count=500)
