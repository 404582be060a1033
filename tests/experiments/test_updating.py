"""Runs with `train.init_from`."""

import shutil

import jax
import nights
import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.data import splits
from listrec_jax.experiments.unseen_pairs import MatchedRun
from listrec_jax.storage.finished_run import FinishedRun

LIST_ID = "l020"


def update_run(name, parent, workdir, dataset=None, **changes):
    return support.train_run(
        name, dataset or nights.make_new_dataset(), workdir, train__init_from=parent, **changes
    )


@pytest.mark.parametrize("kind", ["random", "time", "predefined", "cold"])
def test_only_new_follows_are_held_out(get_old_workdir, kind):
    follows, rng = support.make_small_tables()["user_lists"][["user_id", "list_id"]], np.random.default_rng(0)
    columns = {
        "time": {"timestamp": rng.permutation(len(follows))},
        "predefined": {"split": rng.choice(["train", "validation", "test"], len(follows))},
    }
    dataset = nights.make_new_dataset(user_lists=follows.assign(**columns.get(kind, {})))
    catalog = dataset.catalog
    unseen = MatchedRun(FinishedRun.load(get_old_workdir("als")), catalog).select_unseen_targets(dataset)
    split = splits.split_dataset(dataset, seed=0, cold=kind == "cold", unseen=unseen)
    train, validation, test = (
        nights.get_matrix_pairs(matrix, catalog.users, catalog.lists)
        for matrix in (split.train.follows, *split.ground_truth.values())
    )
    assert validation and test and validation | test <= nights.get_new_follows() - train
    dropped = nights.get_pairs(follows) - (train | validation | test)
    assert not dropped or kind == "time"
    if kind == "time":
        times = dict(
            zip(zip(follows.user_id, follows.list_id, strict=True), columns["time"]["timestamp"], strict=True)
        )
        assert max(map(times.get, validation)) < min(map(times.get, test))
        assert max(times.get(pair, 0) for pair in train) < min(map(times.get, validation | dropped))


def test_update_without_new_pairs_trains_one_round_and_reports_no_metrics(get_old_workdir, tmp_path):
    metrics = update_run("als", get_old_workdir("als"), tmp_path, nights.make_old_dataset()).metrics
    assert "too few new pairs (0)" in metrics["split"] and "test" not in metrics
    assert len(metrics["curve"]) == 1 and metrics["init_from"]["warm_start"]


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("ease", {}, "ease does not learn in rounds"),
        ("bpr", {"train__rounds": 1}, "the earlier model is als"),
        ("als", {"train__warm_start": False}, "train.warm_start is false"),
        ("als", {"model__dim": 5}, "had the shape (12,), and now has (5,)"),
    ],
)
def test_retraining_gives_its_reason(get_old_workdir, tmp_path, caplog, name, changes, reason):
    metrics = update_run(name, get_old_workdir("als"), tmp_path, **changes).metrics
    assert not metrics["init_from"]["warm_start"]
    assert reason in metrics["init_from"]["retrain_reason"] and reason in caplog.text
    assert "new since train.init_from" in metrics["split"]


def test_interrupted_update_has_the_same_result_without_the_parent(get_old_workdir, copy_run, tmp_path):
    parent = copy_run(get_old_workdir("als"))
    changes = {"train__update_rounds": 2, "train__checkpoint_seconds": 0}
    expected = update_run("als", parent, tmp_path / "uninterrupted", **changes)
    for _ in range(3 + expected.metrics["best_round"]):
        with support.interrupt_after_checkpoint(), pytest.raises(KeyboardInterrupt):
            update_run("als", parent, tmp_path / "run", **changes)
        shutil.rmtree(parent, ignore_errors=True)
    run = update_run("als", parent, tmp_path / "run", **changes)
    jax.tree.map(np.testing.assert_array_equal, run.params, expected.params)
    assert run.metrics | {"seconds": 0} == expected.metrics | {"seconds": 0}
    assert {path.name for path in (run.workdir / "checkpoints").iterdir()} == {"final", "record"}
    with pytest.raises(ListrecError, match=r"train\.init_from was"):
        support.train_run("als", nights.make_new_dataset(), run.workdir, **changes)


def test_deletions_and_withdrawals_reach_later_runs(get_old_workdir, copy_run, tmp_path):
    parent = copy_run(get_old_workdir("als"))
    listrec.load(parent).withdraw("l021")
    for night, has_row in enumerate([False, False, True]):
        dataset = nights.make_new_dataset(**{} if has_row else {"lists": nights.remove_list_row(LIST_ID)})
        parent = update_run("glb", parent, tmp_path / f"run{night}", dataset).workdir
        recommended = nights.get_recommended_lists(parent)
        assert (LIST_ID in recommended) == has_row and "l021" not in recommended


def test_invalid_parent_is_a_clear_error(get_old_workdir, tmp_path):
    parent, dataset = get_old_workdir("als"), nights.make_new_dataset()
    with pytest.raises(ListrecError, match=r"train\.init_from: .* not a run directory"):
        update_run("als", tmp_path / "absent", tmp_path / "run")
    with pytest.raises(ListrecError, match="no list is recommendable"):
        update_run("als", parent, tmp_path / "other", nights.make_old_dataset(lists=None))
    with pytest.raises(ListrecError, match="must not be set"):
        listrec.compare(
            ["als"], dataset, workdir=tmp_path / "comparison", settings={"train.init_from": parent}
        )
    with pytest.raises(ListrecError, match="must not be set"):
        listrec.sweep("als", dataset, grid={"model.l2": [1]}, settings={"train.init_from": parent})


def test_format_1_run_is_published_updated_and_evaluated(tmp_path):
    shutil.unpack_archive(support.ROOT / "tests/runs/format-1.zip", tmp_path)
    shutil.unpack_archive(support.ROOT / "tests/runs/format-1-unfinished.zip", tmp_path / "unfinished")
    live, data = tmp_path / "live", tmp_path / "unfinished" / "data"
    assert listrec.publish(tmp_path / "als", to=live).checks.result.tolist() == ["skipped"]
    with pytest.raises(ListrecError, match="has no pair"):
        listrec.evaluate(live, tmp_path / "unfinished" / "finished-data")
    assert update_run("als", live, tmp_path / "update", data).metrics["init_from"]["warm_start"]
    assert listrec.publish(tmp_path / "update", to=live, force=True).version == 2


def test_unfinished_format_1_run_resumes_on_data_with_descriptions(tmp_path):
    shutil.unpack_archive(support.ROOT / "tests/runs/format-1-unfinished.zip", tmp_path)
    path = tmp_path / "data" / "lists.csv"
    pd.read_csv(path).assign(description="Not read by format 1").to_csv(path, index=False)
    run = support.train_run("als", tmp_path / "data", tmp_path / "als")
    assert run.metrics == support.train_run("als", tmp_path / "data", tmp_path / "als").metrics
    pd.read_csv(path).assign(description="Changed").to_csv(path, index=False)
    with pytest.raises(ListrecError, match=r"other data \(descriptions\)"):
        support.train_run("als", tmp_path / "data", tmp_path / "als")
