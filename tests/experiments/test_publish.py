"""The gate of `publish`, and the lists that count as deleted."""

import math
import re

import nights
import numpy as np
import pandas as pd
import pytest
import support
from scipy import stats

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax._internal import csr
from listrec_jax.experiments.gate import quality
from listrec_jax.retrieval.masks import Mask
from listrec_jax.storage.finished_run import FinishedRun

LIST_ID = "l020"


@pytest.fixture
def live(get_old_workdir, tmp_path):
    listrec.publish(get_old_workdir("als"), to=tmp_path / "live")
    return tmp_path / "live"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_results(publication):
    return dict(zip(publication.checks.name, publication.checks.result, strict=True))


def compute_ndcg(results, truth):
    """Returns NDCG@10 by user, given the (user, list) pairs `truth`."""
    ndcgs = {}
    for user, ranked in results.groupby("user_id").list_id:
        relevant = {list_id for other, list_id in truth if other == user}
        gain = sum(1 / math.log2(rank + 2) for rank, list_id in enumerate(ranked) if list_id in relevant)
        ndcgs[user] = gain / sum(1 / math.log2(rank + 2) for rank in range(min(len(relevant), 10)))
    return pd.Series(ndcgs)


def test_refitted_run_is_judged_as_before_the_refit_on_pairs_that_the_live_model_has_not_seen(tmp_path):
    support.train_run("list_knn", nights.make_old_dataset(), tmp_path / "old")
    listrec.publish(tmp_path / "old", to=tmp_path / "live")
    new_follows = support.make_small_tables()["user_lists"][["user_id", "list_id"]]
    split_names = np.random.default_rng(1).choice(
        ["train"] * 7 + ["validation", "test", "test"], len(new_follows)
    )
    dataset = nights.make_new_dataset(user_lists=new_follows.assign(split=split_names))
    support.train_run("list_knn", dataset, tmp_path / "refitted", eval__ks=[60])
    details = listrec.publish(tmp_path / "refitted", to=tmp_path / "live", force=True).checks.details[2]

    truth = nights.get_pairs(new_follows[split_names == "test"]) & nights.get_new_follows()
    users = sorted({user for user, _ in truth})
    blocked = pd.DataFrame(nights.get_pairs(new_follows) - truth, columns=["user_id", "list_id"])
    block = {user: blocked.list_id[blocked.user_id == user] for user in users}
    # A run on the training split alone is the candidate before its refit. Both models get its histories.
    train_follows = new_follows[(split_names == "train") | (new_follows.list_id == support.PRIVATE)]
    candidate = support.train_run(
        "list_knn", nights.make_new_dataset(user_lists=train_follows), tmp_path / "train"
    )
    candidate_ndcg = compute_ndcg(candidate.recommend(users, block=block, distinct=False), truth)
    old_run, rows = listrec.load(tmp_path / "old"), []
    for user in users:
        history = [
            *train_follows.list_id[train_follows.user_id == user],
            *[support.OWNED] * (user == support.OWNER),
        ]
        rows.append(old_run.recommend(lists=history, block=block[user], distinct=False).assign(user_id=user))
    live_ndcg = compute_ndcg(pd.concat(rows), truth)
    p_value = stats.ttest_rel(candidate_ndcg, live_ndcg).pvalue
    assert details == (
        f"ndcg@10 {candidate_ndcg.mean():.4f} against {live_ndcg.mean():.4f}, p = {p_value:.2g}, "
        f"on {len(truth)} pairs of {len(users)} users"
    )


def test_rankings_are_cut_to_the_same_length_after_masking():
    rankings = np.array([[0, 1, 2]]), np.array([[3, 4, 2]])
    mask = Mask(np.arange(5) != 0, csr.make_empty(1, 5))
    first, second = quality.compute_paired_ndcg(rankings, csr.from_rows([[2]], 5), mask)
    assert (first[0], second[0]) == (pytest.approx(1 / math.log2(3)), 0)


def test_update_passes_and_rolls_back(live, tmp_path, cli):
    support.train_run("als", nights.make_new_dataset(), tmp_path / "new", train__init_from=live)
    status, output, _ = cli("publish", f"--workdir={tmp_path / 'new'}", f"--to={live}")
    assert status == 0 and output.count("passed") == 4
    assert nights.NEW_USER in listrec.load(live).users
    assert cli("publish", "--rollback", f"--to={live}")[0] == 0
    assert nights.NEW_USER not in listrec.load(live).users


def test_worse_run_is_not_published_unless_forced(live, tmp_path, cli):
    support.train_run(
        "lme", nights.make_new_dataset(), tmp_path / "bad", train__init_from=live, train__rounds=1
    )
    before, command = read_files(live), ("publish", f"--workdir={tmp_path / 'bad'}", f"--to={live}")
    status, _, errors = cli(*command)
    assert status == 1 and "live model: failed" in errors and "popularity: failed" in errors
    assert read_files(live / "versions").items() <= before.items() and listrec.load(live).version == 1
    with pytest.raises(ListrecError, match="popularity: failed"):
        listrec.publish(tmp_path / "bad", to=tmp_path / "first")
    assert cli(*command, "--force")[0] == 0
    assert listrec.load(live).metrics["model"] == "lme"


@pytest.mark.parametrize("table", ["list_items", "user_lists", "lists"])
def test_truncated_table_fails(live, tmp_path, table):
    rows = nights.make_old_tables()[table]
    support.train_run("glb", nights.make_old_dataset(**{table: rows[: len(rows) * 3 // 4]}), tmp_path / "run")
    with pytest.raises(ListrecError, match="catalog size: failed"):
        listrec.publish(tmp_path / "run", to=live)
    assert (
        get_results(listrec.publish(tmp_path / "run", to=live, max_shrinkage=0.5, max_change=0.5))[
            "catalog size"
        ]
        == "passed"
    )


def test_too_few_unseen_pairs_are_reported_and_the_other_checks_apply(live, get_old_workdir):
    publication = listrec.publish(get_old_workdir("list_knn"), to=live)
    assert get_results(publication) == {
        "catalog size": "passed",
        "live data": "passed",
        "live model": "skipped",
        "popularity": "passed",
    }
    assert publication.checks.details[2].startswith("too few unseen pairs: 0 pairs")


def test_publishing_the_live_run_again_changes_nothing(live, get_old_workdir):
    before = read_files(live)
    assert listrec.publish(get_old_workdir("als"), to=live).version == 1
    assert read_files(live) == before


def test_data_without_follows_is_gated_on_new_items(tmp_path):
    support.train_run("pif", nights.make_old_dataset(user_lists=None), tmp_path / "old")
    listrec.publish(tmp_path / "old", to=tmp_path / "live")
    dataset = nights.make_new_dataset(user_lists=None)
    support.train_run("pif", dataset, tmp_path / "new", train__init_from=tmp_path / "live")
    assert set(listrec.publish(tmp_path / "new", to=tmp_path / "live").checks.result) == {"passed"}
    held_out = FinishedRun.load(tmp_path / "new").record.holdout.held_out
    pairs = nights.get_matrix_pairs(held_out, dataset.catalog.users, dataset.catalog.items)
    assert pairs and not pairs & nights.get_pairs(nights.make_old_tables()["user_items"], "item_id")


def test_list_gone_from_the_lists_table_is_deleted_until_it_returns(live, tmp_path):
    for night, has_row in enumerate([False, False, True]):
        dataset = nights.make_new_dataset(**{} if has_row else {"lists": nights.remove_list_row(LIST_ID)})
        support.train_run("glb", dataset, tmp_path / f"run{night}")
        listrec.publish(tmp_path / f"run{night}", to=live, force=True)
        assert (LIST_ID in nights.get_recommended_lists(live)) == has_row
        support.train_run("glb", dataset, tmp_path / f"update{night}", train__init_from=live)
        assert (LIST_ID in nights.get_recommended_lists(tmp_path / f"update{night}")) == has_row


def test_damaged_live_model_is_replaced_only_by_force(live, get_old_workdir):
    next(live.glob("versions/*/checkpoints/final/manifest.json")).write_text("{}")
    with pytest.raises(ListrecError, match="live model cannot be loaded"):
        listrec.publish(get_old_workdir("als"), to=live)
    assert listrec.publish(get_old_workdir("als"), to=live, force=True).version == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either `workdir`"),
        ({"workdir": "run", "rollback": True}, "either `workdir`"),
        ({"workdir": "run"}, "not a run directory"),
        ({"workdir": "run", "max_shrinkage": 10}, "between 0 and 1"),
        ({"rollback": True}, "not a live directory"),
    ],
)
def test_invalid_arguments_create_nothing(tmp_path, arguments, message):
    with pytest.raises(ListrecError, match=re.escape(message)):
        listrec.publish(to=tmp_path / "live", **arguments)
    assert not (tmp_path / "live").exists()
