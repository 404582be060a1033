"""`data.split`, and evaluation over time."""

import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.config import check_config
from listrec_jax.evaluation.evaluator import Evaluator
from listrec_jax.experiments import inputs
from listrec_jax.reporting.after_follow import summarize_after_follow

START, DAY = pd.Timestamp("2026-01-01").timestamp(), 86_400


def make_timed_table(name="user_lists"):
    """Each row has its own hour."""
    table = support.make_small_tables()[name]
    return table.assign(timestamp=START + 3600 * np.random.default_rng(0).permutation(len(table)))


def make_evaluator(tables, **settings):
    config = listrec.load_config("glb", {key.replace("__", "."): value for key, value in settings.items()})
    check_config(config)
    dataset = inputs.load_dataset(config, listrec.from_frames(**tables))
    return Evaluator(inputs.make_split(config, dataset), dataset.catalog, config)


def make_tables(**changes):
    tables = support.make_small_tables()
    return {"list_items": tables["list_items"], "user_lists": make_timed_table()} | changes


def get_times(split):
    return split.train.follow_times.data, *(pairs.times for pairs in split.held_out_pairs.values())


@pytest.mark.parametrize("fold", [0, 2])
def test_fractions_and_folds_select_consecutive_periods(fold):
    split = make_evaluator(
        make_tables(), data__split="time", data__split_fractions="0.05,0.2", data__fold=fold
    ).split
    times = np.sort(make_timed_table().timestamp)
    periods = list(map(np.sort, get_times(split)))
    np.testing.assert_array_equal(np.concatenate(periods), times[: sum(map(len, periods))])
    np.testing.assert_allclose(
        [len(period) / len(times) for period in periods], [0.75 - 0.2 * fold, 0.05, 0.2], atol=0.001
    )


def test_cutoffs_begin_their_periods_and_override_a_split_column():
    follows = make_timed_table().assign(split="test")
    split = make_evaluator(
        make_tables(user_lists=follows), data__split_times="2026-02-01,2026-02-11,2026-03-01"
    ).split
    days = [
        (bound - START) / DAY for times in get_times(split) for bound in (times.min(), times.max() + 3600)
    ]
    assert days == [0, 31, 31, 41, 41, 59] and "test from 2026-02-11" in split.description


def test_random_split_ignores_the_timestamps():
    split = make_evaluator(make_tables(), data__split="random").split
    untimed = make_evaluator(make_tables(user_lists=support.make_small_tables()["user_lists"])).split
    assert not (split.ground_truth["test"] != untimed.ground_truth["test"]).nnz


def test_last_holds_out_the_last_two_of_each_history_in_its_order():
    follows = make_timed_table()
    follows["timestamp"] //= 20 * DAY
    evaluator = make_evaluator(make_tables(user_lists=follows), data__split="last")
    catalog = evaluator.catalog
    follows = follows.sort_values(["timestamp", "list_id"])
    follows = follows[follows.groupby("user_id").list_id.transform("size") > 2]
    for name, offset in (("test", -1), ("validation", -2)):
        pairs = evaluator.split.held_out_pairs[name]
        actual = zip(
            catalog.users.ids.take(pairs.users).to_pylist(),
            catalog.lists.ids.take(pairs.targets).to_pylist(),
            strict=True,
        )
        assert dict(actual) == follows.groupby("user_id").nth(offset).set_index("user_id").list_id.to_dict()


@pytest.mark.parametrize("method", ["time", "last", "random"])
@pytest.mark.parametrize("kind", ["lists", "items"])
def test_validation_joins_the_test_history_only_if_it_is_earlier(method, kind):
    changes = {"user_lists": None, "user_items": make_timed_table("user_items")} if kind == "items" else {}
    evaluator = make_evaluator(make_tables(**changes), data__split=method)
    split, histories = evaluator.split, evaluator.select_users("test").histories
    trained = split.train.consumed if kind == "items" else split.train.follows
    expected = trained if method == "random" else trained + split.held_out["validation"]
    assert not (getattr(histories, kind) != expected[histories.users]).nnz
    is_unchanged = (expected != trained).sum(axis=1)[histories.users] == 0
    np.testing.assert_array_equal(histories.has_trained_embedding, is_unchanged)
    times = histories.get_sequences(100, kind).times
    assert not (np.diff(times) < 0).any() and not np.isnan(times[:, 0]).all()


def test_split_by_time_without_follows_cuts_the_lists():
    list_items = make_timed_table("list_items").assign(
        timestamp=lambda table: START + 3 * (table.timestamp - START)
    )
    tables = {"list_items": list_items, "user_items": make_timed_table("user_items")}
    split = make_evaluator(tables, data__split="time").split
    assert (
        split.train.list_items.nnz
        == (list_items.timestamp < split.held_out_pairs["validation"].times.min()).sum()
    )


def test_users_without_history_are_counted_beside_the_metrics(cli, tmp_path):
    new_users = pd.DataFrame({"user_id": list("abcdefg"), "list_id": "l001", "timestamp": 2 * START})
    follows = make_timed_table()
    for name, table in make_tables(user_lists=pd.concat([follows, new_users])).items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    _, output, _ = cli(
        "train", "--config=glb", f"--config.data.path={tmp_path}", f"--workdir={tmp_path / 'run'}"
    )
    test_start = np.quantile([*follows.timestamp, *new_users.timestamp], 0.9, method="lower")
    count = 7 + (follows.groupby("user_id").timestamp.min() > test_start).sum()
    assert listrec.load(tmp_path / "run").metrics["test"]["users_without_history"] == count
    for text in (output, (tmp_path / "run" / "report.html").read_text()):
        assert f"of which {count} without any history" in text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data__split": "latest"}, "did you mean 'last'"),
        ({"data__split_fractions": "0.5,0.5"}, "leave pairs for training"),
        ({"data__split_fractions": "0.1"}, "two positive numbers"),
        ({"data__fold": 8}, "leave pairs for training"),
        ({"data__split_times": "2026-03-01,2026-02-01"}, "increasing order"),
        ({"data__split_times": "1/2/2026,1/3/2026"}, "ISO 8601"),
        ({"data__split_times": "2030-01-01,2030-02-01"}, "0 for test.* from 2026-01-01"),
        ({"data__split": "random", "data__fold": 1}, "need data.split=time"),
        ({"data__split": "time", "task": "complete_lists"}, "needs timestamps of the list items"),
        ({"data__split": "random", "task": "complete_lists"}, "cannot be random"),
    ],
)
def test_invalid_split_is_a_clear_error(settings, message):
    with pytest.raises(ListrecError, match=message):
        make_evaluator(make_tables(), **settings)


def test_each_fold_of_a_comparison_is_the_run_with_that_fold(tmp_path):
    dataset, settings = listrec.from_frames(**make_tables()), {"report.enabled": False}
    comparison = listrec.compare(
        ["glb", "ease"], dataset, seeds=[0], folds=3, workdir=tmp_path / "all", settings=settings
    )
    values = comparison.folds.set_index(["model", "fold"])["ndcg@20"]
    run = support.train_run("ease", dataset, tmp_path / "run", data__fold=2)
    assert values["ease", 2] == pytest.approx(run.metrics["test"]["ndcg@20"]) and values.nunique() == 6
    assert f"{values['ease'].mean():.4f}" in comparison.markdown and (tmp_path / "all" / "folds.csv").exists()
    with pytest.raises(ListrecError, match="leave pairs for training"):
        listrec.compare(["glb"], dataset, folds=10, workdir=tmp_path / "other")


@pytest.mark.parametrize("rate", [0, 0.5])
def test_after_follow_section_recovers_the_rate_of_consumption(rate):
    rng, follows = np.random.default_rng(0), make_timed_table()
    list_items = pd.DataFrame({"list_id": follows.list_id.unique().repeat(20)}).reset_index(names="item_id")
    pairs = follows.merge(list_items).sample(frac=1, random_state=0)
    is_caused = rng.random(len(pairs)) < rate / 20
    background = rng.uniform(follows.timestamp.min(), follows.timestamp.max(), len(pairs))
    pairs["timestamp"] = np.where(is_caused, pairs.timestamp + DAY, background)
    consumed = pairs[is_caused | (rng.random(len(pairs)) < 0.2)].drop(columns="list_id")
    section = summarize_after_follow(
        listrec.from_frames(list_items=list_items, user_lists=follows, user_items=consumed)
    )
    assert section.caption.startswith("Yes" if rate else "There is no evidence")
    assert section.table.after[0] - section.table.before[0] == pytest.approx(rate, abs=0.07)
    assert summarize_after_follow(support.make_small_dataset()) is None
