"""Reported metrics use nothing from after the split, and follow the protocol of a given split."""

import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax.data import splits, task_mapping
from listrec_jax.data.tasks import TASKS

USER_COUNT, LIST_COUNT, FOLLOW_COUNT = 300, 200, 3000


def make_leaking_tables(leak):
    """Follows are random. Just after each, the user consumes an item of the list, or adds one of theirs."""
    rng = np.random.default_rng(0)
    users, lists = np.divmod(rng.choice(USER_COUNT * LIST_COUNT, FOLLOW_COUNT, replace=False), LIST_COUNT)
    times = 10 * np.arange(1, FOLLOW_COUNT + 1)
    list_items = pd.DataFrame({"list_id": range(LIST_COUNT), "item_id": range(LIST_COUNT), "timestamp": 0})
    user_items = pd.DataFrame({"user_id": users, "item_id": lists, "timestamp": times + 1})
    if leak == "list_items":
        user_items = pd.DataFrame(
            {"user_id": range(USER_COUNT), "item_id": 1000 + np.arange(USER_COUNT), "timestamp": 0}
        )
        added_items = pd.DataFrame({"list_id": lists, "item_id": 1000 + users, "timestamp": times + 1})
        list_items = pd.concat([list_items, added_items])
    user_lists = pd.DataFrame({"user_id": users, "list_id": lists, "timestamp": times})
    return {"list_items": list_items, "user_items": user_items, "user_lists": user_lists}


def assign_splits(follows, kind):
    fractions = {
        "by user": follows.groupby("user_id").timestamp.rank(pct=True),
        "at random": np.random.default_rng(0).random(len(follows)),
    }.get(kind, follows.timestamp.rank(pct=True))
    middle_name = "train" if kind == "without validation" else "validation"
    return np.select([fractions > 0.9, fractions > 0.8], ["test", middle_name], "train")


@pytest.mark.parametrize("leak", ["user_items", "list_items"])
@pytest.mark.parametrize("kind", ["automatic", "by time", "without validation", "by user", "at random"])
def test_no_table_has_rows_from_after_the_cut(tmp_path, leak, kind):
    tables = make_leaking_tables(leak)
    if kind != "automatic":
        tables["user_lists"]["split"] = assign_splits(tables["user_lists"], kind)
    run = support.train_run("pif", listrec.from_frames(**tables), tmp_path)
    for split_name in ("validation", "test"):
        assert run.metrics[split_name]["recall@10"] < 0.12  # Chance is 0.05, and the leak gives 1.
    assert run.lists.item_count.sum() == len(tables["list_items"])  # The refit has every row.


def test_follows_of_private_lists_are_cut_too():
    tables = make_leaking_tables("user_items")
    lists = {"list_id": range(LIST_COUNT), "recommendable": np.arange(LIST_COUNT) % 2 == 0}
    train = splits.split_dataset(listrec.from_frames(**tables, lists=lists), seed=0).train
    assert train.follow_times.max() <= 10 * 0.8 * FOLLOW_COUNT


def test_list_contents_are_cut_when_items_are_recommended():
    tables = make_leaking_tables("user_items")
    added_items = pd.DataFrame(
        {"list_id": 0, "item_id": [5, 6, 7], "timestamp": [1, None, 10 * FOLLOW_COUNT]}
    )
    tables["list_items"] = pd.concat([tables["list_items"], added_items])
    dataset = task_mapping.map_dataset(listrec.from_frames(**tables), TASKS["recommend_items"])
    features = splits.split_dataset(dataset, seed=0).train.item_lists[[dataset.catalog.items.index["0"]]]
    assert dataset.catalog.lists.ids.take(features.indices).to_pylist() == ["0", "5", "6"]


def test_later_items_of_the_owners_lists_are_cut_when_lists_are_completed():
    list_items = {"list_id": [*"aaabbbb"], "item_id": [*"xyzwzuv"], "timestamp": [2, 3, 4, 1, 5, 6, 7]}
    dataset = listrec.from_frames(list_items=list_items, lists={"list_id": [*"ab"], "owner_id": "ann"})
    mapped = task_mapping.map_dataset(dataset, TASKS["complete_lists"])
    owner_items = splits.split_dataset(mapped, seed=0).train.consumed[[0]].indices
    assert dataset.catalog.items.ids.take(owner_items).to_pylist() == ["w"]


@pytest.fixture(scope="module")
def given_split():
    follows = support.make_small_tables()["user_lists"][["user_id", "list_id"]]
    follows = follows[~follows.list_id.isin([support.PRIVATE, support.OWNED])]
    return follows.assign(split=np.random.default_rng(0).choice(["train"] * 4 + ["test"], len(follows)))


def make_dataset(follows):
    return listrec.from_frames(**support.make_small_tables() | {"user_lists": follows})


def test_model_is_tested_after_a_fit_on_all_of_a_given_training_set(given_split, tmp_path):
    train, test = (given_split.query("split == @name") for name in ("train", "test"))
    oracle = support.train_run("ease", make_dataset(train), tmp_path / "oracle")
    results = oracle.recommend(test.user_id.unique(), k=20, fallback=True, distinct=False)
    hit_counts = results.merge(test).groupby("user_id").size()
    expected = (hit_counts / test.groupby("user_id").size()).fillna(0).mean()

    dataset = make_dataset(given_split)
    run = support.train_run("ease", dataset, tmp_path / "run", refit=False)
    assert "validation" in run.metrics and run.metrics["test"]["recall@20"] == pytest.approx(expected)
    assert listrec.evaluate(run.workdir, dataset).metrics["unseen"]["recall@20"] == pytest.approx(expected)
    comparison = listrec.compare(
        [support.make_config("ease")], dataset, seeds=[0], workdir=tmp_path / "comparison"
    )
    assert comparison.table["recall@20"].iloc[0] == pytest.approx(expected)


def test_each_of_the_three_stages_resumes(given_split, tmp_path):
    dataset, changes = make_dataset(given_split), {"train__rounds": 1, "train__checkpoint_seconds": 0}
    expected = support.train_run("als", dataset, tmp_path / "uninterrupted", **changes)
    for _ in range(3):
        with support.interrupt_after_checkpoint(), pytest.raises(KeyboardInterrupt):
            support.train_run("als", dataset, tmp_path / "run", **changes)
    run = support.train_run("als", dataset, tmp_path / "run", **changes)
    assert run.metrics | {"seconds": 0} == expected.metrics | {"seconds": 0}
    assert run.recommend("u001").equals(expected.recommend("u001"))


@pytest.mark.parametrize(("min_rating", "expected_count", "lowest"), [(None, 1, 0), (1, 3, 2)])
def test_unrated_rows_are_left_out_and_the_log_is_true(tmp_path, caplog, min_rating, expected_count, lowest):
    (tmp_path / "user_items.csv").write_text("user_id,item_id,rating\na,x,0\na,y,4\nb,x,0\nb,y,\nc,y,2\n")
    run = support.train_run(
        "als", tmp_path, tmp_path / "run", task="predict_ratings", data__min_rating=min_rating
    )
    assert f"left out: {expected_count}" in caplog.text and "not used as positives" not in caplog.text
    assert run._get_snapshot().model.data.follow_values.data.min() == lowest


def test_update_learns_a_new_item_that_a_group_of_users_likes(tmp_path):
    rng, weights = np.random.default_rng(0), 1 / np.arange(3, 103)
    pairs = [
        (user, user % 2 * 100 + item)
        for user in range(200)
        for item in rng.choice(100, 15, replace=False, p=weights / weights.sum())
    ]
    new_pairs = [(user, 999) for user in range(60, 200, 2)]
    datasets = [
        listrec.from_frames(user_items=pd.DataFrame(rows, columns=["user_id", "item_id"]))
        for rows in (pairs, pairs + new_pairs)
    ]
    settings = {"task": "recommend_items", "report.enabled": False}
    listrec.train("lire_plus", datasets[0], workdir=tmp_path / "old", settings=settings)
    run = listrec.train(
        "lire_plus",
        datasets[1],
        workdir=tmp_path / "new",
        settings=settings | {"train.init_from": tmp_path / "old"},
    )
    assert (run.recommend(range(0, 60, 2), k=5).item_id == "999").sum() >= 25


def test_popularity_weight_0_leaves_only_the_history(get_trained_workdir):
    run = listrec.load(get_trained_workdir("lire_plus"))
    terms = run.explain(items="i001", popularity_weight=0, k=50).query("side == 'user' and kind == 'term'")
    assert not terms.value.any()


@support.needs_real_data
def test_popularity_weight_0_finds_the_only_bundle_of_a_game(tmp_path):
    run = listrec.train(
        "lire_plus", support.REAL / "steam", workdir=tmp_path, settings={"report.enabled": False}
    )
    (bundle,) = run.lists_for_item("166").list_id
    assert bundle in set(run.recommend(items="166", popularity_weight=0, k=5).list_id)
