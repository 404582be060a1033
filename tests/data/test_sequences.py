"""The order of a history, in training, evaluation and requests."""

import dataclasses
import functools

import numpy as np
import pandas as pd
import pytest

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.data import sequences
from listrec_jax.models import registry

ITEM_IDS = [f"i{index:02}" for index in range(30)]
ROWS = pd.DataFrame(
    [
        (f"q{query:02}", item_id, 1e9 + 10 * position, position)
        for query in range(40)
        for position, item_id in enumerate(np.random.default_rng(query).choice(ITEM_IDS, 10, replace=False))
    ],
    columns=["query", "item_id", "timestamp", "position"],
).sample(frac=1, random_state=0)
EXPECTED = ROWS.sort_values("position").groupby("query").item_id.agg(list)


@pytest.mark.parametrize("seed", range(20))
def test_apply_order_matches_python_lists(seed):
    rng = np.random.default_rng(seed)
    rows, orders = ([rng.integers(8, size=rng.integers(7)).tolist() for _ in range(5)] for _ in range(2))
    order = csr.build_csr(list(map(len, orders)), np.concatenate(orders), 8, np.concatenate(orders) * 10.0)
    result = listrec.Sequences.from_ordered(sequences.apply_order(csr.from_rows(rows, 8), order), 3)
    for index, (row, known) in enumerate(zip(rows, orders, strict=True)):
        last_positions = {column: position for position, column in enumerate(known)}
        expected = sorted(set(row), key=lambda column: (last_positions.get(column, -1), column))[-3:]
        assert result.indices[index][result.mask[index]].tolist() == expected
        expected_times = [10.0 * column if column in known else np.nan for column in expected]
        np.testing.assert_array_equal(result.times[index][result.mask[index]], expected_times)


def test_causal_mask_separates_packed_histories():
    packed = listrec.Sequences(None, np.array([[0, 1, 0, -1]]), None, None)
    assert packed.causal_mask[0].astype(int).tolist() == [
        [1, 0, 0, 0],
        [1, 1, 0, 0],
        [0, 0, 1, 0],
        [0, 0, 0, 1],
    ]


@pytest.fixture
def train_recorder(monkeypatch, tmp_path):
    """Returns a function that trains a model, and the list of the histories that its `score` gets."""
    calls = []

    @dataclasses.dataclass(frozen=True, eq=False)
    class Recorder(listrec.Model):
        name = "recorder"

        def score(self, state, histories):
            calls.append(histories)
            return listrec.Scores(np.ones((len(histories), 1)), np.ones((self.data.list_count, 1)))

    def train_model(task, refit, **tables):
        config = listrec.load_config("default", {"task": task, "refit": refit, "report.enabled": False})
        config.model.name = "recorder"
        return listrec.load(listrec.train(config, listrec.from_frames(**tables), workdir=tmp_path).workdir)

    monkeypatch.setitem(registry.REGISTRY, "recorder", Recorder)
    return train_model, calls


def get_item_ids(histories, kind="lists", row=0):
    result = histories.get_sequences(20, kind)
    return [ITEM_IDS[index] for index in result.indices[row][result.mask[row]]]


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("task", ["complete_lists", "recommend_items", "recommend_lists"])
def test_score_gets_the_order_of_the_tables_and_then_of_the_request(train_recorder, task, refit):
    train_model, calls = train_recorder
    user_items = ROWS.rename(columns={"query": "user_id"})
    list_items = ROWS.rename(columns={"query": "list_id"}).drop(columns="timestamp")
    run = train_model(task, refit, user_items=user_items, list_items=list_items)
    get_ids = functools.partial(get_item_ids, kind="items" if task == "recommend_lists" else "lists")
    assert [get_ids(histories) for histories in calls[:2]] == [EXPECTED["q00"][:length] for length in (8, 9)]

    query = {"lists" if task == "complete_lists" else "users": "q07"}
    run.recommend(**query)
    assert get_ids(calls[-1]) == EXPECTED["q07"]
    if task == "recommend_items":
        assert calls[-1].get_sequences(3).gaps.tolist() == [[0, 10, 10]]
        assert calls[-1].get_sequences(1).times.tolist() == [[1e9 + 90]]
    first, *others = EXPECTED["q07"]
    new_id = min(set(ITEM_IDS) - {first, *others})
    run.recommend(**query, items=[new_id, first])
    assert get_ids(calls[-1]) == [*others, new_id, first]
    for items in (["i01", "i02", "i03"], ["i02", "i01", "i03"]):
        run.recommend(items=items)
        assert get_ids(calls[-1]) == items
