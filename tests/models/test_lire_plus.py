"""Lire+ as a model: accuracy, rounds on the device, features and settings."""

import dataclasses

import chex
import jax
import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax import nn
from listrec_jax._internal import csr, parallel
from listrec_jax.data import splits
from listrec_jax.evaluation.evaluator import Evaluator
from listrec_jax.experiments import fitting
from listrec_jax.losses import compute_sampled_softmax_loss
from listrec_jax.models import registry
from listrec_jax.models.lire_plus import signals
from listrec_jax.models.lire_plus.config import LirePlusConfig
from listrec_jax.models.lire_plus.layout import derive_layout
from listrec_jax.models.lire_plus.migration import convert_format_1_state

TABLE_COLUMNS = {
    "list_items": ["list_id", "item_id"],
    "user_items": ["user_id", "item_id"],
    "user_lists": ["user_id", "list_id"],
}


def compute_recall(config, dataset):
    return support.fit_model(config, dataset)[2]["recall@10"]


def make_dataset(**tables):
    frames = {name: pd.DataFrame(rows, columns=TABLE_COLUMNS[name]) for name, rows in tables.items()}
    return listrec.from_frames(**frames)


def make_small_model(data=None, **changes):
    data = data or splits.split_dataset(support.make_small_dataset(), seed=0).train
    return registry.build_model(support.make_config("lire_plus", **changes).model, data)


def get_trainable_arrays(state):
    return parallel.copy_to_host((state.params, state.optimizer))


@pytest.fixture(scope="module")
def model_and_state():
    """A model of the small data, and its state after one round."""
    model = make_small_model()
    return model, model.advance(jax.random.key(1), model.init(jax.random.key(0)))[0]


def test_recall_matches_pif_when_items_determine_follows():
    rng = np.random.default_rng(0)
    contents = [rng.choice(5000, 12, replace=False) for _ in range(300)]
    follows = [(user, index) for user in range(600) for index in rng.choice(300, 6, replace=False)]
    dataset = make_dataset(
        list_items=[(index, item) for index, items in enumerate(contents) for item in items],
        user_items=[(user, item) for user, index in follows for item in rng.choice(contents[index], 3)],
        user_lists=follows,
    )
    pif_recall = compute_recall(support.make_config("pif"), dataset)
    assert compute_recall(listrec.load_config("lire_plus"), dataset) >= pif_recall - 0.01 > 0.9


def test_recall_matches_ease_when_items_are_noise():
    tables = listrec.generate(users=1500, lists=400, items=2000, list_length=15, items_per_user=10).tables
    rng = np.random.default_rng(0)
    noise = {
        name: tables[name].assign(item_id=rng.integers(2000, size=len(tables[name])))
        for name in ("list_items", "user_items")
    }
    dataset = listrec.from_frames(user_lists=tables["user_lists"], **noise)
    ease_recalls = [
        compute_recall(support.make_config("ease", model__l2=l2), dataset) for l2 in (30, 100, 300)
    ]
    assert compute_recall(listrec.load_config("lire_plus"), dataset) >= max(ease_recalls) - 0.01


def test_sampled_softmax_approaches_the_recall_of_the_full_softmax():
    dataset = listrec.generate(users=1500, lists=500, items=2000, list_length=15, items_per_user=10).dataset()
    settings = {"model.dim": 16, "model.rank": 32, "model.batch_size": 32, "train.rounds": 5}
    full_config = listrec.load_config("lire_plus", settings)
    sampled_config = listrec.load_config("lire_plus", settings | {"model.candidates": 200})
    assert compute_recall(sampled_config, dataset) > 0.9 * compute_recall(full_config, dataset)


def test_both_cold_start_slices_are_reported_and_exceed_popularity(tmp_path):
    dataset = support.make_small_dataset()
    metrics = support.train_run("lire_plus", dataset, tmp_path, eval__candidates="cold", refit=False).metrics
    assert metrics["slices"].keys() == {"users_without_lists", "lists_without_followers"}
    for slice_metrics in metrics["slices"].values():
        assert slice_metrics["ndcg@10"] > metrics["popularity"]["test"]["ndcg@10"]


def test_rounds_and_validation_make_no_implicit_transfer():
    config, dataset = support.make_config("lire_plus"), support.make_small_dataset()
    split = splits.split_dataset(dataset, seed=0)
    model, evaluator = make_small_model(split.train), Evaluator(split, dataset.catalog, config)
    rounds = fitting.run_rounds(model, config, 2, fitting.make_validation(model, config, evaluator))
    with support.disallow_implicit_transfers():
        next(rounds)
        train_state = next(rounds)
    assert len(train_state.state.params.list_embeddings) == split.train.list_count  # Without the padding.
    assert train_state.curve[1]["log_likelihood"] > train_state.curve[0]["log_likelihood"]


def test_cached_signals_give_the_scores_of_a_model_without_a_cache(model_and_state):
    model, state = model_and_state
    histories = model.data.get_histories(np.arange(300))
    without_lists = dataclasses.replace(histories, lists=csr.make_empty(*histories.lists.shape))
    for request in (histories, without_lists, histories):
        expected = support.compute_all_scores(make_small_model(), state, request)
        np.testing.assert_array_equal(support.compute_all_scores(model, state, request), expected)
    assert len(model.signal_cache.blocks) == 2


def test_advance_preserves_its_input_and_resumes_exactly_with_either_key_type(model_and_state):
    model, state = model_and_state
    original = get_trainable_arrays(state)
    expected = get_trainable_arrays(model.advance(jax.random.key(2), state)[0])
    chex.assert_trees_all_equal(get_trainable_arrays(state), original)
    resumed = make_small_model().advance(jax.random.PRNGKey(2), parallel.copy_to_host(state))[0]
    chex.assert_trees_all_equal(get_trainable_arrays(resumed), expected)
    other = model.advance(jax.random.key(3), state)[0]
    assert not np.array_equal(other.params.list_embeddings, expected[0].list_embeddings)


def test_slightly_larger_data_reuses_the_compiled_round(caplog):
    compilation_counts = []
    for growth in (0, 5):
        dataset = listrec.generate(
            users=330 + growth, lists=130 + growth, items=1000 + growth, list_length=14
        ).dataset()
        model = make_small_model(splits.build_feedback(dataset), model__candidates=96)
        state, key = model.init(jax.random.PRNGKey(0)), jax.random.PRNGKey(1)
        caplog.clear()
        with jax.log_compiles():
            model.advance(key, state)
        compilation_counts.append(caplog.text.count("Compiling"))
    assert compilation_counts[0] > compilation_counts[1] == 0


def test_refit_reuses_the_compiled_round(model_and_state, caplog):
    model = make_small_model(splits.build_feedback(support.make_small_dataset()))
    assert model.data.follows.nnz > 1.1 * model_and_state[0].data.follows.nnz
    key = jax.random.key(0)
    with jax.log_compiles():
        model.advance(key, model.init(key))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("setting", ["model__item_signal", "model__overlaps", "model__cofollows"])
def test_one_user_has_the_scores_of_a_batch_with_a_signal_disabled(setting):
    model = make_small_model(**{setting: 0})
    state = model.init(jax.random.key(0))
    single, batch = (
        support.compute_all_scores(model, state, model.data.get_histories(np.arange(count)))
        for count in (1, 5)
    )
    np.testing.assert_allclose(single, batch[:1], atol=1e-5)


def test_training_works_with_every_signal_disabled():
    model = make_small_model(
        model__item_signal=False, model__overlaps=0, model__cofollows=0, model__hide_lists=0
    )
    state, info = model.advance(jax.random.key(1), model.init(jax.random.key(0)))
    scores = support.compute_all_scores(model, state, model.data.get_histories(np.arange(5)))
    assert np.isfinite(info["log_likelihood"]) and np.isfinite(scores).all()


def test_format_1_optimizer_slots_become_the_adam_state():
    slots = {"value": 1, "mu": 2, "nu": 3, "average": 4}
    names = ("e", "P", "P_cold", "Q", "U", "B", "a", "b")
    stored = {f"{slot}/{name}": np.float32(value) for slot, value in slots.items() for name in names}
    stored |= dict.fromkeys(("features", "overlaps", "cofollows", "centre", "spread"), 0) | {"steps": 9}
    state = convert_format_1_state(stored)
    count, first_moments, second_moments = state.optimizer.inner[0]
    trees = state.optimizer.iterate, first_moments, second_moments, state.params
    assert count == 9 and [set(jax.tree.leaves(tree)) for tree in trees] == [{1}, {-2}, {3}, {4}]


def test_features_do_not_depend_on_the_core_count(monkeypatch):
    monkeypatch.setattr(parallel, "ROW_BLOCK_SIZE", 50)
    results = []
    for core_count in (1, 5):
        monkeypatch.setattr(parallel, "get_cpu_count", lambda count=core_count: count)
        results.append(jax.tree.map(support.to_dense, make_small_model().init(jax.random.key(0)).features))
    chex.assert_trees_all_equal(*results)


def test_uncovered_signal_leaves_out_the_items_of_followed_lists(model_and_state):
    model, state = model_and_state
    data, histories = model.data, model.data.get_histories(np.arange(300))
    is_uncovered = (histories.items.toarray() > 0) & ((histories.lists @ data.list_items).toarray() == 0)
    assert 0 < is_uncovered.sum() < histories.items.nnz
    index = model.index_signals(state.features)
    for signal, weights, factors in zip(
        index.item_signals, index.item_weights, index.generate_factors(histories), strict=False
    ):
        expected = is_uncovered if signal.is_uncovered_only else histories.items.toarray()
        np.testing.assert_allclose(factors.weights.toarray(), expected * weights)


def test_overlap_ignores_an_item_that_is_in_every_list(monkeypatch):
    monkeypatch.setattr(signals, "MAX_LISTS_PER_ITEM", 50)
    pairs = [(f"{index:03}", item) for index in range(200) for item in ("everywhere", str(index // 2))]
    data = splits.build_feedback(make_dataset(list_items=pairs, user_lists=[("u", "000")]))
    neighbors = signals.find_overlap_neighbors(data, 20)
    assert neighbors.indices.tolist() == [index ^ 1 for index in range(200)]


@pytest.mark.parametrize(
    ("user_count", "setting", "expected"), [(4, 0, 8), (40_000, 0, 256), (10**6, 0, 4096), (10**6, 300, 300)]
)
def test_batch_size_follows_the_user_count_unless_set(user_count, setting, expected):
    layout = derive_layout(LirePlusConfig(batch_size=setting), np.full(user_count, 8), 5000)
    assert layout.batch_size == expected


@pytest.mark.parametrize(("name", "value"), [("steps", 0), ("dropout", 5), ("candidates", 1), ("dim", 10**9)])
def test_invalid_settings_fail_before_training(name, value):
    with pytest.raises(listrec.ListrecError, match=f"model.{name}"):
        make_small_model(**{f"model__{name}": value}).init(jax.random.key(0))


ROUND_SCRIPT = """
import sys, jax, numpy as np, support
from listrec_jax.data import splits
from listrec_jax.models import registry

config = support.make_config("lire_plus", model__batch_size=64, model__candidates=32, model__steps=1)
model = registry.build_model(config.model, splits.build_feedback(support.make_small_dataset()))
assert model.layout.group_count == 4
state, _ = model.advance(jax.random.key(1), model.init(jax.random.key(0)))
np.save(sys.argv[1], np.concatenate(jax.tree.leaves(jax.device_get(state.params)), axis=None))
"""


def test_groups_give_the_same_result_on_any_number_of_devices(tmp_path):
    for device_count in ("1", "3"):
        path = tmp_path / f"{device_count}.npy"
        support.run_python("-c", ROUND_SCRIPT, path, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=device_count)
    np.testing.assert_allclose(np.load(tmp_path / "3.npy"), np.load(tmp_path / "1.npy"), atol=1e-4)


def test_a_subclass_adds_signals_and_replaces_the_loss(monkeypatch, tmp_path):
    """A user follows lists of one color. Only the titles show it, and the model's own text is disabled."""

    class WithTitles(listrec.LirePlus):
        name = "with_titles"

        @property
        def signals(self):
            return [
                nn.ListSignal("titles", lambda data, count: nn.find_neighbors(data.list_words, count)),
                nn.ItemSignal(lambda data: np.ones(data.item_count)),
                *super().signals,
            ]

        @staticmethod
        def compute_loss(logits, target_weights, **options):
            return 100 + compute_sampled_softmax_loss(logits, target_weights, **options)

    monkeypatch.setattr(registry, "REGISTRY", dict(registry.REGISTRY))
    listrec.register(WithTitles)
    rng = np.random.default_rng(0)
    follows = [(user, user % 20 + 20 * index) for user in range(200) for index in rng.choice(20, 3, False)]
    dataset = listrec.from_frames(
        lists=pd.DataFrame(
            {"list_id": range(400), "title": [f"color{chr(97 + index % 20)}" for index in range(400)]}
        ),
        list_items=pd.DataFrame({"list_id": range(400), "item_id": range(400)}),
        user_lists=pd.DataFrame(follows, columns=["user_id", "list_id"]),
    )
    config = support.make_config("lire_plus", model__text=False, model__name="with_titles", refit=False)
    run = listrec.load(listrec.train(config, dataset, workdir=tmp_path).workdir)
    assert run.metrics["test"]["recall@20"] > 0.95 and run.metrics["curve"][0]["log_likelihood"] < -100
    run.add_lists({"new": [0]})
    terms = run.explain(lists=[0, 20], items=[40], k=3)
    assert (terms.query("part == 'titles'").value > 0).sum() == 3
    for _, side in terms.groupby("side"):
        expected = run.recommend(lists=[0, 20], items=[40], k=3).score
        np.testing.assert_allclose(side.groupby("rank").value.sum(), expected, atol=1e-3)
