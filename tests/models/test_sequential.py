"""The models that read a history in order."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
import support
from flax import nnx

import listrec_jax as listrec
from listrec_jax import nn
from listrec_jax._internal import csr
from listrec_jax.errors import UnsupportedError
from listrec_jax.experiments import inputs
from listrec_jax.models import registry
from listrec_jax.models.sequential import modules

NAMES = ["lire_seq", "sasrec", "transitions"]
ITEM_COUNT = 60


def make_walks(walk_count=300):
    """Each walk goes up by 1 or 2, modulo `ITEM_COUNT`, so only its order tells where it will go on."""
    rng = np.random.default_rng(0)
    steps = rng.choice([1, 2], (walk_count, 8), p=[0.8, 0.2])
    items = (rng.integers(ITEM_COUNT, size=(walk_count, 1)) + steps.cumsum(axis=1)) % ITEM_COUNT
    queries, positions = np.indices(items.shape)
    return pd.DataFrame({"query": queries.ravel(), "target": items.ravel(), "timestamp": positions.ravel()})


def make_dataset(task, walk_count=300):
    table, query, target = {
        "recommend_lists": ("user_lists", "user_id", "list_id"),
        "recommend_items": ("user_items", "user_id", "item_id"),
        "complete_lists": ("list_items", "list_id", "item_id"),
    }[task]
    contents = pd.DataFrame({"list_id": range(ITEM_COUNT), "item_id": range(ITEM_COUNT)})
    walks = make_walks(walk_count).rename(columns={"query": query, "target": target})
    return listrec.from_frames(**({"list_items": contents} if table == "user_lists" else {}) | {table: walks})


def train_run(name, task, workdir, walk_count=300, **changes):
    if name != "transitions":
        changes |= {
            "model__max_length": 8,
            "model__negatives": 32,
            "model__dim": 16,
            "model__step_size": 0.02,
        }
    dataset = make_dataset(task, walk_count)
    return support.train_run(name, dataset, workdir, task=task, data__split="last", refit=False, **changes)


@pytest.fixture(scope="module")
def get_run(tmp_path_factory):
    return functools.cache(lambda name, task: train_run(name, task, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((name, "complete_lists") for name in NAMES),
        ("lire_seq", "recommend_lists"),
        ("lire_seq", "recommend_items"),
    ],
)
def test_an_unsaved_history_is_continued_from_its_end(get_run, name, task):
    run, argument = get_run(name, task), "lists" if task == "recommend_lists" else "items"
    assert run.metrics["test"]["ndcg@10"] > 0.8
    for history, expected in ((["10", "11", "40", "41"], "42"), (["40", "41", "10", "11"], "12")):
        (result,) = run.recommend(**{argument: history}, k=1, explain=True).to_dict("records")
        assert result[f"{argument[:-1]}_id"] == expected and result["reason_ids"][0] == history[-1]
        terms = run.explain(**{argument: history}, k=1)
        np.testing.assert_allclose(terms.groupby("side").value.sum(), result["score"], rtol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_data_without_an_order_is_a_clear_error(tmp_path, name):
    with pytest.raises(UnsupportedError, match="positions or timestamps"):
        support.train_run(name, support.make_small_dataset(), tmp_path)


def test_lire_seq_updates_from_the_last_run(get_run, tmp_path):
    parent = get_run("lire_seq", "complete_lists")
    metrics = train_run("lire_seq", "complete_lists", tmp_path, 330, train__init_from=parent.workdir).metrics
    assert (
        metrics["init_from"]["warm_start"]
        and metrics["curve"][0]["loss"] < parent.metrics["curve"][0]["loss"]
    )
    assert metrics["test"]["ndcg@10"] > 0.8


def test_lire_seq_is_its_module_given_to_register_listwise(get_run, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "REGISTRY", dict(registry.REGISTRY))
    config = listrec.register_listwise("copy", modules.LireSeq, optimizer=modules.make_optimizer)
    run, expected = train_run(config, "complete_lists", tmp_path), get_run("lire_seq", "complete_lists")
    jax.tree.map(np.testing.assert_array_equal, run.params, expected.params)


def test_distance_attention_equals_its_formula():
    rng, length, dim = np.random.default_rng(0), 9, 4
    attention = nn.DistanceAttention(dim, length, head_count=2)
    nnx.update(
        attention, jax.tree.map(lambda array: rng.normal(size=array.shape).astype("f"), nnx.state(attention))
    )
    biases, values, outputs = (
        attention.distance_biases,
        attention.value_projection,
        attention.output_projection,
    )
    vectors = rng.normal(size=(length, dim)).astype("f")
    expected = np.zeros((length, dim))
    for position, head in np.ndindex(length, 2):
        buckets = [round(3 * np.log2(1 + position - source)) for source in range(position + 1)]
        weights, columns = np.exp(np.asarray(biases[...])[head, buckets]), slice(2 * head, 2 * head + 2)
        expected[position, columns] = (
            weights @ (vectors @ values[...])[: position + 1, columns] / weights.sum()
        )
    lists = listrec.Sequences.from_ordered(csr.from_rows([range(length)], length), length)
    np.testing.assert_allclose(attention(vectors[None], lists)[0], expected @ outputs[...], atol=1e-4)


def test_self_attention_equals_that_of_jax():
    attention = nn.SelfAttention(8, 2, rngs=nnx.Rngs(0))
    vectors = jax.random.normal(jax.random.key(0), (1, 5, 8))
    heads = attention.input_projection(vectors).reshape(1, 5, 3, 2, 4).transpose(2, 0, 1, 3, 4)
    expected = attention.output_projection(
        jax.nn.dot_product_attention(*heads, is_causal=True).reshape(1, 5, 8)
    )
    lists = listrec.Sequences.from_ordered(csr.from_rows([range(5)], 5), 5)
    np.testing.assert_allclose(attention(vectors, lists), expected, atol=1e-5)


def test_transitions_equal_their_formula():
    config = support.make_config("transitions", task="complete_lists", model__window=3)
    dataset = inputs.load_dataset(config, make_dataset("complete_lists", 40))
    model, state, _ = support.fit_model(config, dataset)
    sequences = model.data.get_sequences(6).indices
    counts = np.zeros((model.data.list_count,) * 2)
    for row, (earlier, later) in ((row, pair) for row in sequences for pair in np.ndindex(6, 6)):
        if 0 < later - earlier <= 3:
            counts[row[earlier], row[later]] += 1 / (later - earlier)
    scale = (np.bincount(sequences.ravel(), minlength=len(counts)) + 5) ** -0.5
    similarities = (counts + counts.T / 2) * np.outer(scale, scale)
    expected = np.log1p(30 * np.einsum("s,usl->ul", 1 / np.arange(6, 0, -1), similarities[sequences]))
    scores = support.compute_all_scores(model, state, model.data.get_histories(np.arange(40)))
    np.testing.assert_allclose(scores, expected, atol=1e-5)
