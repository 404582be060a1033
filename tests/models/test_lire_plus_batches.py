"""The batches that Lire+ builds on the device, against dense NumPy and against the serving code."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax._internal.hashing import Permutation, derive_seeds, sample_uniform
from listrec_jax.data import splits
from listrec_jax.models import registry
from listrec_jax.models.lire_plus import aggregation, features, objective, rounds, sampling, scoring, signals

SEED = np.uint32(7)
SAMPLED = {"batch_size": 32, "candidates": 48, "overlaps": 20, "cofollows": 30}


def make_feedback(has_user_items=True):
    tables = support.make_small_tables() | ({} if has_user_items else {"user_items": None})
    return splits.build_feedback(listrec.from_frames(**tables))


def make_skewed_feedback():
    """User 0 follows nearly all lists, user 1 has all items, list 0 has all items, and item 0 is in half."""
    rng = np.random.default_rng(0)
    user_count, list_count, item_count = 16, 600, 2000
    follows = rng.random((user_count, list_count)) < 0.01
    follows[0, 5:] = follows[:, 0] = True
    consumed = rng.random((user_count, item_count)) < 0.005
    consumed[1] = consumed[::2, 0] = True
    list_items = rng.random((list_count, item_count)) < 0.005
    list_items[0] = list_items[::2, 0] = True
    follows, consumed, list_items = (
        csr.from_pairs(*matrix.nonzero(), matrix.shape) for matrix in (follows, consumed, list_items)
    )
    return dataclasses.replace(
        make_feedback(),
        item_positions=csr.with_values(list_items, csr.get_entry_offsets(list_items) + 1),
        consumed=consumed,
        follows=follows,
        popularity=csr.count_per_column(follows),
    )


def make_model(data, **settings):
    """Returns a model and a state with random parameters, so that every term of the score matters."""
    defaults = {"name": "lire_plus", "dim": 6, "rank": 12, "text": False, "dropout": 0, "hide_histories": 0.3}
    model = registry.build_model(defaults | settings, data)
    state, rng = model.init(jax.random.key(0)), np.random.default_rng(1)
    params = jax.tree.map(lambda array: rng.normal(0, 0.3, array.shape).astype(np.float32), state.params)
    return model, dataclasses.replace(state, params=params)


@functools.partial(jax.jit, static_argnums=0)
def sample_step(layout, data, settings, params, step):
    groups = jnp.arange(layout.group_count)
    users, candidates = sampling.sample_groups(data, layout, settings.mask_rates, SEED, step, groups)
    embeddings, batch = objective.build_batch(data, layout, users, candidates, params.list_embeddings, 0.0)
    logits = objective.compute_logits(params, embeddings, batch)
    return users, candidates, batch, logits, aggregation.get_user_items(data, users)


def sample_host_step(model, state, step=0):
    data = model.get_training_data(state.features)
    return jax.device_get(sample_step(model.layout, data, model.round_settings, state.params, step))


def get_histories_and_targets(model, users, candidates, user_items):
    """Returns the histories that the model may see, and the targets as a dense matrix."""
    targets = np.zeros((len(users.indices), model.data.list_count), bool)
    groups, group_rows, columns = candidates.is_target.nonzero()
    targets[groups * model.layout.group_size + group_rows, candidates.lists[groups, columns]] = True
    histories = model.data.get_histories(users.indices)
    visible = (histories.lists.toarray() > 0) & ~targets & ~users.is_history_masked[:, None]
    histories = dataclasses.replace(histories, lists=csr.from_pairs(*visible.nonzero(), visible.shape))
    if not model.data.consumed.nnz:
        rows = [user_items.values[start:][:count] for start, count in zip(*user_items[1:3], strict=True)]
        histories = dataclasses.replace(histories, items=csr.from_rows(rows, model.data.item_count))
    return histories, targets


@pytest.fixture(scope="module", params=["user_items", "no_user_items", "skewed"])
def model_and_state(request):
    if request.param == "skewed":
        return make_model(make_skewed_feedback(), candidates=256)
    return make_model(make_feedback(request.param == "user_items"), **SAMPLED)


def test_training_logits_equal_serving_scores(model_and_state):
    model, state = model_and_state
    users, candidates, batch, logits, user_items = sample_host_step(model, state)
    histories, _ = get_histories_and_targets(model, users, candidates, user_items)
    expected = support.compute_all_scores(model, state, histories)
    expected = np.take_along_axis(expected.reshape(*logits.shape[:2], -1), candidates.lists[:, None], axis=2)
    is_compared = batch.mask & (np.arange(logits.shape[2]) >= model.layout.cold_count)
    assert is_compared[candidates.is_target].mean() > 0.7 and batch.signal_values.any(axis=(1, 2, 3)).all()
    # The users' content vectors are quantized to 8 bits for training.
    np.testing.assert_allclose(logits[is_compared], expected[is_compared], atol=0.02)


def test_cold_candidates_use_no_embedding_popularity_or_cofollows(model_and_state):
    model, state = model_and_state
    users, candidates, batch, logits, user_items = sample_host_step(model, state)
    histories, _ = get_histories_and_targets(model, users, candidates, user_items)
    inputs = features.compute_list_inputs(model.data, state.features)
    inputs = dataclasses.replace(
        inputs, is_cold=np.ones_like(inputs.is_cold), offsets=np.zeros_like(inputs.offsets)
    )
    scorer = model.prepare_state(state)
    tables = scoring.compute_list_tables(state.params, scorer.gates, inputs)
    scorer = dataclasses.replace(scorer, tables=tables)
    queries = scorer.compute_queries(histories)
    tables.gates[-2:] = 0
    expected = queries @ tables.vectors.T + scorer.sum_signal_terms(histories, queries)
    expected = np.take_along_axis(expected.reshape(*logits.shape[:2], -1), candidates.lists[:, None], axis=2)
    is_compared = batch.mask & (np.arange(logits.shape[2]) < model.layout.cold_count)
    assert is_compared.any()
    np.testing.assert_allclose(logits[is_compared], expected[is_compared], atol=0.02)


def test_every_follow_is_a_target_or_excluded_from_the_softmax(model_and_state):
    model, state = model_and_state
    for step in range(5):
        users, candidates, batch, _, user_items = sample_host_step(model, state, step)
        _, targets = get_histories_and_targets(model, users, candidates, user_items)
        follows = model.data.follows[users.indices].toarray() > 0
        assert follows[targets].all() and targets.any(axis=1).all()
        np.testing.assert_array_equal(targets.sum(axis=1), users.target_counts)
        is_followed = np.take_along_axis(
            follows.reshape(*batch.mask.shape[:2], -1), candidates.lists[:, None], 2
        )
        expected_mask = candidates.is_valid[:, None] & (candidates.is_target | ~is_followed)
        np.testing.assert_array_equal(batch.mask, expected_mask)


def test_candidates_are_distinct_followed_lists_that_represent_all_of_them(model_and_state):
    model, state = model_and_state
    candidates = sample_host_step(model, state)[1]
    for lists, is_valid, log_correction in zip(*candidates[:3], strict=True):
        assert is_valid.all() and len(set(lists)) == len(lists) and model.data.popularity[lists].all()
        assert np.exp(log_correction).sum() == pytest.approx(
            np.count_nonzero(model.data.popularity), rel=1e-4
        )


def test_an_epoch_visits_every_user_once_and_masks_at_the_configured_rates():
    model, state = make_model(make_feedback(), **SAMPLED)
    steps = [sample_host_step(model, state, step)[0] for step in range(38)]
    indices = np.concatenate([users.indices for users in steps])
    epochs = indices[:1200].reshape(4, 300)
    assert (np.sort(epochs) == np.arange(300)).all() and (epochs[0] != epochs[1]).mean() > 0.9
    assert np.mean([users.is_history_masked for users in steps]) == pytest.approx(0.3, abs=0.04)


def test_sampled_items_come_from_context_lists_only():
    model, state = make_model(make_feedback(has_user_items=False), **SAMPLED)
    users, candidates, _, _, user_items = sample_host_step(model, state)
    histories, targets = get_histories_and_targets(model, users, candidates, user_items)
    context_items = (model.data.follows[users.indices].toarray() * ~targets) @ model.data.list_items
    assert histories.items.nnz == user_items.counts.sum() > 0
    assert context_items[histories.items.nonzero()].all()
    assert not user_items.counts[~users.is_history_masked].any()


def test_cofollows_leave_out_the_users_own_follows():
    model, state = make_model(make_feedback(), cofollows=200)
    histories = model.data.get_histories(np.arange(20))
    neighbors = model.prepare_state(state).index.neighbor_indexes[1].select_neighbors(histories).toarray()
    follows = model.data.follows.toarray()
    scale = (follows.sum(axis=0) + signals.FOLLOWER_SHRINKAGE) ** -0.5
    for row, (user, index) in enumerate(zip(*histories.lists.nonzero(), strict=True)):
        others = np.delete(follows, user, axis=0)
        expected = scale[index] * scale * (others[:, index] @ others) * (np.arange(len(scale)) != index)
        np.testing.assert_allclose(neighbors[row], expected, atol=2e-6)


def test_gradients_match_dense_autodiff_for_any_microbatches():
    model, state = make_model(make_feedback(), **SAMPLED)
    data, layout = model.get_training_data(state.features), model.layout
    users, candidates, batch, _, user_items = sample_host_step(model, state)
    visible = get_histories_and_targets(model, users, candidates, user_items)[0].lists.toarray()
    pooling = visible / np.sqrt(np.maximum(visible.sum(axis=1, keepdims=True), 1))

    def compute_dense_loss(params):
        table = params.list_embeddings
        pooled = jnp.matmul(pooling, table, precision="highest").reshape(*batch.mask.shape[:2], -1)
        embeddings = objective.BatchEmbeddings(pooled, table[candidates.lists[:, layout.cold_count :]])
        logits = objective.compute_logits(params, embeddings, batch._replace(signal_values=()))
        user_gates = params.user_gate_weights @ batch.history_statistics.mT
        list_gates = 1 + 0.3 * params.list_gate_weights @ batch.list_statistics.mT
        list_gates = list_gates.at[:, -2:, : layout.cold_count].set(0)
        logits += jnp.einsum(
            "gfu,gfl,fgul->gul", user_gates, list_gates, batch.signal_values, precision="highest"
        )
        normalizers = jax.nn.logsumexp(logits + batch.log_correction, axis=2, where=batch.mask, keepdims=True)
        return (batch.target_weights * (normalizers - logits)).sum()

    expected = jax.jit(jax.value_and_grad(compute_dense_loss))(state.params)
    assert layout.group_count == 2
    microbatches = np.array([[1, 2], [3, 0]])  # Groups 2 and 3 are padding.
    compute_gradients = jax.jit(rounds.compute_gradients, static_argnums=(0, 1))
    actual = compute_gradients(
        layout, model.compute_loss, data, model.round_settings, SEED, microbatches, state.params, 0
    )
    for actual_leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-3, atol=1e-5)


def test_permutations_are_exact_beyond_int32_products():
    sizes = np.array([1, 2, 6, 331, 2039, 4078, 50_000, 400_000_009])[:, None]
    seeds = derive_seeds(SEED, np.arange(2000 * len(sizes))).reshape(2000, -1, 1)
    order = jax.jit(Permutation.from_seed)(seeds, sizes)
    indices = np.random.default_rng(0).integers(sizes, size=(2000, len(sizes), 50))
    _, strides, shifts = (np.asarray(field, np.int64) for field in order)
    assert (np.gcd(strides, sizes) == 1).all()
    actual = jax.jit(Permutation.map_indices)(order, indices)
    np.testing.assert_array_equal(actual, (strides * indices + shifts) % sizes)


def test_hashed_values_are_uniform_and_uncorrelated():
    draws = np.asarray(jax.jit(sample_uniform)(derive_seeds(SEED, np.arange(20_000))[:, None], np.arange(8)))
    np.testing.assert_allclose(np.histogram(draws, 10, (0, 1))[0] / draws.size, 0.1, atol=0.003)
    np.testing.assert_allclose(np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T), np.eye(16), atol=0.03)
