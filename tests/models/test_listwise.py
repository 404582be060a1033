"""Models made by `register_listwise`."""

import collections
import functools

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import support
from flax import nnx

import listrec_jax as listrec
from listrec_jax import nn
from listrec_jax._internal import csr
from listrec_jax.data.sequences import apply_order
from listrec_jax.models import registry
from listrec_jax.models.listwise import batches

QUICK = {
    "train.rounds": 2,
    "report.enabled": False,
    "refit": False,
    "model.max_length": 12,
    "model.negatives": 64,
}


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "REGISTRY", dict(registry.REGISTRY))


class Pooled(nnx.Module):
    def __init__(self, data, *, rngs, dim=16, max_length):
        self.list_embeddings = nnx.Embed(data.list_count, dim, rngs=rngs)
        self.item_embeddings = nnx.Embed(data.item_count, dim, rngs=rngs)
        self.pooling = nn.AttentionPooling(dim, max_length)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.scale = nnx.Variable(np.float32(0.5))

    def encode_history(self, lists, items):
        vectors = nn.pool_vectors(self.list_embeddings(lists.indices), lists.mask)
        vectors += nn.pool_vectors(self.item_embeddings(items.indices), items.mask)
        return self.scale[...] * self.dropout(vectors)

    def encode_lists(self, lists, items):
        return self.list_embeddings(lists) + self.pooling(self.item_embeddings(items.indices), items.mask)


class Markov(nnx.Module):
    def __init__(self, data, *, rngs):
        self.embeddings = nnx.Embed(data.list_count, 16, rngs=rngs)

    def encode_history(self, lists):
        return self.embeddings(lists.indices)


class Recurrent(Markov):
    """It would carry one history into the next, so its histories must not be packed."""

    def encode_history(self, lists):
        return super().encode_history(lists) + 0.1 * jnp.cumsum(super().encode_history(lists), axis=1)


class Leaking(Markov):
    def encode_history(self, lists):
        return jnp.roll(super().encode_history(lists), -1, axis=1)


@functools.cache
def make_cyclic_dataset():
    """In every list, item i + 1 follows item i."""
    rows = [(index, (7 * index + position) % 40, position) for index in range(100) for position in range(6)]
    return listrec.from_frames(list_items=pd.DataFrame(rows, columns=["list_id", "item_id", "position"]))


def test_set_encoder_learns_resumes_serves_explains_and_updates(tmp_path):
    config = listrec.register_listwise("pooled", Pooled, optimizer=optax.adamw(0.02, weight_decay=0.1))
    settings = QUICK | {"train.checkpoint_seconds": 0, "model.steps": 40}
    train = functools.partial(listrec.train, config, support.make_small_dataset(), settings=settings)
    with support.interrupt_after_checkpoint(), pytest.raises(KeyboardInterrupt):
        train(workdir=tmp_path / "resumed")
    chex.assert_trees_all_equal(
        train(workdir=tmp_path / "resumed").params, train(workdir=tmp_path / "run").params
    )
    run = listrec.load(tmp_path / "run")
    assert run.metrics["test"]["ndcg@10"] > 1.3 * run.metrics["popularity"]["test"]["ndcg@10"]

    request = {"lists": ["l001", "l002"], "items": ["i003"], "k": 4, "popularity_weight": 0.5}
    terms = run.explain(**request)
    assert set(terms.part_id) == {"l001", "l002", "i003", ""}
    for _, side in terms.groupby("side"):
        np.testing.assert_allclose(
            side.groupby("rank").value.sum(), run.recommend(**request).score, atol=1e-4
        )
    best = terms.list_id[0]
    without = run.recommend(**request | {"lists": "l002"}, allow=best).score[0]
    expected = run.recommend(**request).score[0] - without
    assert terms.query("rank == 1 and part_id == 'l001'").value.item() == pytest.approx(expected, abs=1e-4)

    items = support.make_small_tables()["list_items"].query("list_id == @best").item_id.tolist()
    run.add_lists({"copy": items}, persist=False)
    assert "copy" in set(run.recommend(**request | {"k": 20, "distinct": False}, explain=True).list_id)

    update = train(
        workdir=tmp_path / "update", settings=settings | {"train.init_from": run.workdir, "seed": 1}
    )
    assert update.metrics["init_from"]["warm_start"]
    assert best in set(update.recommend(**request | {"k": 10}).list_id)


@pytest.mark.parametrize(("module_class", "is_packed"), [(Markov, True), (Recurrent, False)])
def test_causal_encoder_predicts_from_the_order_of_a_request(tmp_path, monkeypatch, module_class, is_packed):
    packing, generate_batches = set(), batches.generate_causal_batches

    def record_packing(*arguments, pack):
        packing.add(pack)
        return generate_batches(*arguments, pack=pack)

    monkeypatch.setattr(batches, "generate_causal_batches", record_packing)
    config = listrec.register_listwise("causal", module_class)
    settings = QUICK | {"task": "complete_lists", "model.step_size": 0.03}
    run = listrec.train(config, make_cyclic_dataset(), workdir=tmp_path, settings=settings)
    assert packing == {is_packed}
    assert [run.recommend(items=items, k=1).item_id[0] for items in ([3, 20], [20, 3])] == ["21", "4"]


@pytest.mark.parametrize(
    ("module_class", "task", "message"),
    [(Leaking, "complete_lists", "causal_mask"), (Markov, "recommend_lists", "positions or timestamps")],
)
def test_a_module_that_would_learn_wrongly_is_refused(tmp_path, module_class, task, message):
    tables = support.make_small_tables()
    dataset = listrec.from_frames(
        list_items=tables["list_items"], user_lists=tables["user_lists"][["user_id", "list_id"]]
    )
    with pytest.raises(listrec.ListrecError, match=message):
        listrec.train(
            listrec.register_listwise("wrong", module_class),
            dataset,
            workdir=tmp_path,
            settings=QUICK | {"task": task},
        )


def test_settings_come_from_the_module_the_loss_and_the_optimizer():
    def make_optimizer(step_size, *, momentum=0.9):
        return optax.sgd(step_size, momentum)

    def compute_loss(target, negatives, *, margin=1.0):
        return nnx.relu(margin - target + negatives).mean()

    settings = listrec.register_listwise(
        "own", Markov, optimizer=make_optimizer, compute_loss=compute_loss
    ).model
    assert (settings.momentum, settings.margin, settings.max_length) == (
        0.9,
        1.0,
        50,
    ) and "dim" not in settings
    with pytest.raises(listrec.ListrecError, match="encode_history"):
        listrec.register_listwise("own", nnx.Linear)


def make_histories(rng):
    """Returns ordered histories in which user u has the lists 100 u, 100 u + 1, and so on."""
    rows = [range(100 * user, 100 * user + rng.integers(2, 30)) for user in range(20)]
    return rows, apply_order(csr.from_rows(rows, 2000), None)


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_causal_epoch_has_every_transition_once_and_reads_only_its_past(seed, pack):
    rng = np.random.default_rng(seed)
    rows, histories = make_histories(rng)
    targets = collections.Counter()
    for lists, _, batch_targets, is_target in batches.generate_causal_batches(
        rng, histories, None, 1, 8, pack=pack
    ):
        targets.update(batch_targets[is_target].tolist())
        np.testing.assert_array_equal(batch_targets[is_target], lists.indices[lists.mask] + 1)
        for row, query, entry in zip(*(lists.causal_mask & is_target).nonzero(), strict=True):
            assert lists.indices[row, query] - lists.indices[row, entry] == query - entry
        assert pack or (lists.positions == 0).sum() == 1
    assert targets == collections.Counter(index for row in rows for index in row[1:])


def test_masked_epoch_hides_its_targets_and_keeps_the_order_of_the_rest():
    rng = np.random.default_rng(0)
    rows, histories = make_histories(rng)
    (batch,) = batches.generate_masked_batches(rng, histories, None, 20, 30)
    for indices, mask, targets, is_target in zip(
        batch.lists.indices, batch.lists.mask, *batch[2:], strict=True
    ):
        visible, hidden = indices[mask].tolist(), targets[is_target].tolist()
        assert visible and hidden and visible == sorted(visible)
        assert sorted(visible + hidden) == list(rows[hidden[0] // 100])


FORKING_SCRIPT = """
import os, runpy, sys
import listrec_jax as listrec

tests = runpy.run_path(sys.argv[1])
config = listrec.register_listwise("markov", tests["Markov"])
if sys.argv[2] == "train":
    settings = tests["QUICK"] | {"task": "complete_lists", "model.step_size": 0.03, "model.steps": 40}
    listrec.train(config, tests["make_cyclic_dataset"](), workdir=sys.argv[3], settings=settings)
else:
    run = listrec.load(sys.argv[3])
    if not os.fork():
        print(run.recommend(items=[20], k=1).item_id[0], flush=True)
        os._exit(0)
    os.wait()
"""


def test_model_trains_on_three_devices_and_serves_after_load_and_fork(tmp_path):
    support.run_python(
        "-c", FORKING_SCRIPT, __file__, "train", tmp_path, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="3"
    )
    assert support.run_python("-c", FORKING_SCRIPT, __file__, "serve", tmp_path).strip() == "21"
