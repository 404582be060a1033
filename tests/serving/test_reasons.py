"""Each sentence is true of the tables, and names the largest cause."""

import json
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support

import listrec_jax as listrec


def group_ids(table_name, key, value):
    return support.make_small_tables()[table_name].groupby(key)[value].agg(set).to_dict()


@pytest.mark.parametrize("name", ["pif", "tfidf", "list_knn", "als"])
def test_sentences_are_true(get_trained_workdir, name):
    run = listrec.load(get_trained_workdir(name))
    contents, liked = (
        group_ids("list_items", "list_id", "item_id"),
        group_ids("user_items", "user_id", "item_id"),
    )
    followers = group_ids("user_lists", "list_id", "user_id")
    titles = dict(run.items[["item_id", "title"]].to_numpy()) | dict(
        run.lists[["list_id", "title"]].to_numpy()
    )
    popularity = run.lists.set_index("list_id").popularity
    results = run.recommend(run.users[10:40], k=40, explain=True)
    assert results.reason_type.nunique() >= 2
    for row in results.itertuples():
        ids, items = row.reason_ids, contents[row.list_id]
        count = int((re.findall(r"^\w+ (\d+) item", row.reason) or [1])[0])
        assert not ids or f'"{titles[ids[0]]}"' in row.reason
        match row.reason_type:
            case "has_liked_items":
                assert set(ids) <= liked[row.user_id] & items and count == len(liked[row.user_id] & items)
            case "related_to_liked_items":
                assert set(ids) <= liked[row.user_id] - items
            case "shares_followers":
                assert len(followers[row.list_id] & followers[ids[0]] - {row.user_id}) >= 2
            case "shares_items":
                assert count == len(items & contents[ids[0]])
            case "related_to_lists":
                assert all(row.user_id in followers[list_id] for list_id in ids)
            case "popular":
                assert popularity[row.list_id] > popularity.mean()
            case _:
                assert row.reason_type in ("activity", "other") and not ids


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    contents = {
        "space": "abc",
        "more": "abd",
        "hit": "e",
        "mine": "f",
        "also": "fg",
        "secret": "h",
        "rest": "hi",
    }
    dataset = listrec.from_frames(
        list_items={"list_id": list(contents), "item_id": [list(items) for items in contents.values()]},
        user_lists={"user_id": ["ann", "bob", "cy", "di"], "list_id": ["space", "hit", "hit", "hit"]},
        items={"item_id": ["a", "f"], "title": ["Dune,\n Part 1", "=Emma"]},
        lists={"list_id": ["mine", "secret"], "owner_id": ["bob", None], "recommendable": [True, False]},
    )
    return support.train_run("pif", dataset, tmp_path_factory.mktemp("reasons")).workdir


@pytest.mark.parametrize(
    ("request_arguments", "list_id", "expected"),
    [
        (
            {"items": ["a", "b"]},
            "more",
            ['Has 2 items you liked, including "Dune, Part 1"', "has_liked_items", ["a", "b"]],
        ),
        (
            {"users": "ann"},
            "more",
            ['Has 2 items from lists you follow, including "Dune, Part 1"', "has_listed_items", ["a", "b"]],
        ),
        (
            {"users": "ann", "items": "a"},
            "more",
            ['Has "Dune, Part 1", which you liked', "has_liked_items", ["a"]],
        ),
        ({"users": "bob"}, "also", ['Has "=Emma", from one of your lists', "has_listed_items", ["f"]]),
        ({"lists": "secret"}, "rest", ["Based on your activity", "activity", []]),
        ({"users": "ann"}, "hit", ["Popular", "popular", []]),
        ({}, "hit", ["Popular", "popular", []]),
        ({}, "rest", ["More to explore", "other", []]),
    ],
)
def test_wording(workdir, request_arguments, list_id, expected):
    results = listrec.load(workdir).recommend(**request_arguments, allow=list_id, explain=True)
    assert results.loc[0, ["reason", "reason_type", "reason_ids"]].tolist() == expected


def test_added_list_is_not_called_popular(workdir):
    run = listrec.load(workdir)
    run.add_lists({"copy": ["e"]}, persist=False)
    assert run.recommend("ann", k=3, explain=True, distinct=False).reason_type.tolist() == [
        "has_listed_items",
        "popular",
        "new",
    ]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_reason_ids_are_written_as_arrays(workdir, cli, tmp_path, suffix):
    path = tmp_path / f"out.{suffix}"
    cli("recommend", f"--workdir={workdir}", "--users=ann", "--k=2", "--explain", f"--output={path}")
    read_table = {
        "csv": lambda: pd.read_csv(path, converters={"reason_ids": json.loads}),
        "parquet": lambda: pd.read_parquet(path),
        "jsonl": lambda: pd.read_json(path, lines=True),
    }[suffix]
    assert read_table().reason_ids.map(list).tolist() == [["a", "b"], []]


def test_parquet_schema_does_not_depend_on_the_reasons(workdir, cli, tmp_path):
    cli("recommend", f"--workdir={workdir}", "--explain", f"--output={tmp_path / 'popular.parquet'}")
    assert pq.read_schema(tmp_path / "popular.parquet").field("reason_ids").type == pa.list_(pa.string())


def test_popular_is_the_last_resort_and_related_needs_evidence(get_trained_workdir):
    run = listrec.load(get_trained_workdir("lire_plus"))
    assert (run.recommend(run.users[:40], explain=True).reason_type == "popular").mean() < 0.25
    run.add_lists({"empty": []}, titles={"empty": "discoveries"}, persist=False)
    results = run.recommend(run.users[:40], allow="empty", explain=True)
    assert len(results) == 40 and not results.reason_type.str.startswith("related").any()
