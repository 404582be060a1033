"""`evaluate` uses exactly the pairs that a run and its predecessors have not seen."""

import shutil

import nights
import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError


def compute_recall(run, pairs, k):
    """Returns recall by user, from what `recommend` serves."""
    truth = pd.DataFrame(sorted(pairs), columns=["user_id", "list_id"])
    results = nights.get_pairs(run.recommend(truth.user_id.unique(), k=k, fallback=True, distinct=False))
    return truth.assign(is_hit=[pair in results for pair in sorted(pairs)]).groupby("user_id").is_hit.mean()


@pytest.mark.parametrize("name", ["als", "list_knn", "max_credit"])
def test_recall_is_that_of_the_served_results_on_the_new_follows(get_old_workdir, name):
    workdir, pairs = get_old_workdir(name), nights.get_new_follows()
    evaluation = listrec.evaluate(workdir, nights.make_new_dataset(), settings={"eval.ks": [7, 500]})
    run = listrec.load(workdir)
    for k in (7, 500):
        expected = compute_recall(run, pairs, k)
        assert evaluation.per_user.user_id.tolist() == expected.index.tolist()
        np.testing.assert_allclose(evaluation.per_user[f"recall@{k}"], expected)
    known_pairs = {pair for pair in pairs if pair[0] in run.users and pair[1] != nights.NEW_LIST}
    assert len(known_pairs) < len(pairs)
    known_recall = evaluation.metrics["slices"]["known_users_and_lists"]["recall@7"]
    assert known_recall == pytest.approx(compute_recall(run, known_pairs, 7).mean())


def test_run_without_refit_reproduces_its_test_metrics(tmp_path):
    dataset = nights.make_new_dataset()
    run = support.train_run("als", dataset, tmp_path, refit=False)
    metrics = listrec.evaluate(tmp_path, dataset).metrics
    assert metrics["unseen"] == pytest.approx({name: run.metrics["test"][name] for name in metrics["unseen"]})
    assert metrics["popularity"]["unseen"]["ndcg@20"] == run.metrics["popularity"]["test"]["ndcg@20"]


def test_pairs_of_earlier_runs_stay_seen_after_they_are_deleted_and_restored(tmp_path, get_old_workdir):
    tables = nights.make_old_tables()
    reduced = {
        name: table.iloc[::2].query("user_id != 'u010'")
        for name, table in tables.items()
        if name.startswith("user_")
    }
    parent = get_old_workdir("als")
    for night in ("second", "third"):
        parent = support.train_run(
            "als", nights.make_old_dataset(**reduced), tmp_path / night, train__init_from=parent
        ).workdir
    with pytest.raises(ListrecError, match="has no pair"):
        listrec.evaluate(parent, nights.make_old_dataset())
    assert (
        f"the {len(nights.get_new_follows())} follows"
        in listrec.evaluate(parent, nights.make_new_dataset()).metrics["split"]
    )


def test_follow_by_a_former_owner_is_seen(tmp_path):
    follows = nights.make_old_tables()["user_lists"]
    owner_follow = pd.DataFrame({"user_id": [support.OWNER], "list_id": [support.OWNED]})
    assert not nights.get_pairs(owner_follow) & nights.get_pairs(follows)
    support.train_run("glb", nights.make_old_dataset(), tmp_path)
    dataset = nights.make_old_dataset(
        user_lists=pd.concat([follows[["user_id", "list_id"]], owner_follow]),
        lists=nights.make_old_tables()["lists"].drop(columns="owner_id"),
    )
    with pytest.raises(ListrecError, match="has no pair"):
        listrec.evaluate(tmp_path, dataset)


@pytest.mark.parametrize("old_table", ["user_items", "user_lists"])
def test_data_without_follows_is_evaluated_on_the_lists_of_unseen_items(tmp_path, old_table):
    old, new = nights.make_old_tables(), support.make_small_tables()
    run = support.train_run(
        "pif", listrec.from_frames(list_items=new["list_items"], **{old_table: old[old_table]}), tmp_path
    )
    seen_items = (
        old["user_items"]
        if old_table == "user_items"
        else old["user_lists"].merge(new["list_items"], on="list_id")
    )
    unseen_items = nights.get_pairs(new["user_items"], "item_id") - nights.get_pairs(seen_items, "item_id")
    pairs = nights.get_pairs(
        pd.DataFrame(unseen_items, columns=["user_id", "item_id"]).merge(new["list_items"])
    )
    evaluation = listrec.evaluate(
        tmp_path, listrec.from_frames(list_items=new["list_items"], user_items=new["user_items"])
    )
    assert f"the {len(unseen_items):,} consumed items" in evaluation.metrics["split"]
    assert evaluation.metrics["unseen"]["recall@10"] == pytest.approx(compute_recall(run, pairs, 10).mean())


def test_command_reads_the_data_with_the_settings_of_the_run(cli, tmp_path):
    for directory, tables in (("old", nights.make_old_tables()), ("new", support.make_small_tables())):
        (tmp_path / directory).mkdir()
        for name, table in tables.items():
            table.rename(columns={"list_id": "shelf"}).to_csv(
                tmp_path / directory / f"{name}.csv", index=False
            )
    support.train_run("glb", tmp_path / "old", tmp_path / "run", data__names={"list_id": "shelf"})
    command = "evaluate", f"--workdir={tmp_path / 'run'}"
    status, output, _ = cli(*command, f"--config.data.path={tmp_path / 'new'}", "--config.eval.ks=3")
    assert status == 0 and "recall@3" in output and f"the {len(nights.get_new_follows())} follows" in output
    for flags, message in (
        ([], "set data.path to newer data"),
        (["--config.seed=1"], "only data. and eval."),
    ):
        status, _, errors = cli(*command, *flags)
        assert status == 1 and message in errors


def test_missing_record_is_damage(get_old_workdir, copy_run):
    workdir = copy_run(get_old_workdir("als"))
    shutil.rmtree(workdir / "checkpoints" / "record")
    with pytest.raises(ListrecError, match="damaged"):
        listrec.evaluate(workdir, nights.make_new_dataset())
