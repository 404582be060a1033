import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax._internal import parallel

pytestmark = pytest.mark.xdist_group("lire")


@pytest.fixture
def run(get_trained_workdir, copy_run):
    return listrec.load(copy_run(get_trained_workdir("lire")))


def group_by_user(results):
    return results.groupby("user_id").list_id.agg(list).to_dict()


def test_allow_and_block_apply_to_all_users_or_per_user(run):
    unrestricted = group_by_user(run.recommend(["u001", "u002", "u003"], k=5))
    first, second, third = unrestricted["u001"][:3]
    assert first not in run.recommend(all_users=True, block=first).list_id.tolist()
    allow = {"u001": [third, second, first], "u003": []}
    restricted = group_by_user(run.recommend(unrestricted, k=5, allow=allow, block={"u001": [first]}))
    assert restricted == {"u001": [second, third], "u002": unrestricted["u002"]}
    assert run.recommend("u001", allow=[]).empty
    assert run.recommend([]).empty


def test_unknown_ids_are_counted_and_unknown_users_raise(run):
    assert run.recommend(items=["i001", "?", "??"], lists="?").attrs["skipped"] == {"items": 2, "lists": 1}
    with pytest.raises(listrec.ListrecError, match="'zed'"):
        run.recommend(["u001", "zed"], items=["i001"])
    results = run.recommend(["u001", "zed", "amy"], items={"amy": ["i001"]}, fallback=True, k=1)
    assert results.source.tolist() == ["model", "popular", "model"]


def test_users_default_to_keys_of_histories(run):
    items, lists = {"amy": ["i001"], "u001": ["i002"]}, {"zed": ["l001"], "amy": ["l002"]}
    expected = run.recommend(["amy", "u001", "zed"], items=items, lists=lists)
    assert run.recommend(items=items, lists=lists).equals(expected)


def test_explain_accepts_all_users(run):
    actual = run.explain(all_users=True, k=1, allow="l001")
    assert len(actual) and actual.equals(run.explain(run.users, k=1, allow="l001"))


def test_lists_for_item_contain_the_item(run):
    list_items = support.make_small_tables()["list_items"]
    item_id = list_items.item_id.mode()[0]
    expected = set(list_items.list_id[list_items.item_id == item_id]) - {support.PRIVATE}
    assert set(run.lists_for_item(item_id, k=500).list_id) == expected


def test_most_similar_list_is_a_copy(run):
    run.add_lists({"original": ["i001", "i002"], "copy": ["i001", "i002"]})
    assert run.similar_lists("original").list_id[0] == "copy"


def test_variety_matches_reference_greedy(run):
    tables = support.make_small_tables()
    contents = tables["list_items"].groupby("list_id").item_id.agg(set)
    for user_id in ("u001", "u002", "u003"):
        pool = run.recommend(user_id, k=50).set_index("list_id").score
        scaled_scores = (pool - pool.min()) / (pool.max() - pool.min())
        covered = set().union(*contents[tables["user_lists"].query("user_id == @user_id").list_id])
        for selected, score in run.recommend(user_id, variety=0.6)[["list_id", "score"]].to_numpy():
            uncovered_fractions = [
                len(items - covered) / len(items) for items in contents[scaled_scores.index]
            ]
            gains = 0.4 * scaled_scores + 0.6 * np.array(uncovered_fractions)
            assert [gains[selected], gains.max()] == pytest.approx([score, score], abs=1e-5)
            covered |= contents[selected]
            scaled_scores = scaled_scores.drop(selected)
    expected = group_by_user(run.recommend(all_users=True))
    assert group_by_user(run.recommend(all_users=True, variety=1e-9)) == expected


def test_modifying_params_does_not_affect_recommendations(run):
    expected = run.recommend(["u001", "zed"], items={"zed": "i001"})
    leaves = jax.tree.leaves(run.params)
    assert any(leaf.shape[:1] == (len(run.users),) for leaf in leaves)
    for leaf in leaves:
        leaf.setflags(write=True)
        leaf[...] = 0
    run.add_lists({"new": ["i001"]}, recommendable=False)  # An edit derives the serving tables again.
    assert run.recommend(["u001", "zed"], items={"zed": "i001"}).equals(expected)
    assert any(leaf.any() for leaf in jax.tree.leaves(run.params))


def test_pickle_keeps_edits(run):
    run.add_lists({"new": ["i001"]}, owners={"new": "zed"})
    run.withdraw(["l001", "later"])
    restored = pickle.loads(pickle.dumps(run))
    assert (restored.workdir, restored.metrics) == (run.workdir, run.metrics)
    assert restored.recommend(all_users=True, k=200).equals(run.recommend(all_users=True, k=200))
    restored.add_lists({"later": ["i001"]})
    assert restored.recommend("u001", allow=["later", "l001", "new"]).list_id.tolist() == ["new"]


@pytest.mark.parametrize("name", ["lire_plus", "lire", "pif", "fm", "multicbr", "tfidf", "lme"])
def test_scores_do_not_depend_on_the_order_of_edits(get_trained_workdir, copy_run, name):
    contents = {"x": ["i001", "i002"], "y": ["i002", "i003"], "l001": ["i001", "i003"]}
    first, second = (listrec.load(copy_run(get_trained_workdir(name))) for _ in range(2))
    first.add_lists({"y": ["i004"]}, titles={"y": "Space"})
    for list_id, items in contents.items():
        first.add_lists({list_id: items})
    first.add_lists(titles={"x": "Crime", "l002": "Crime"})
    second.add_lists(titles={"l002": "Crime"})
    second.add_lists(dict(reversed(contents.items())), titles={"x": "Crime", "y": "Space"})
    scores = [
        run.recommend("u001", lists=["x", "l003"], k=200, include_seen=True)
        .set_index("list_id")
        .score.sort_index()
        for run in (first, second, listrec.load(first.workdir))
    ]
    for other_scores in scores[1:]:
        np.testing.assert_allclose(other_scores, scores[0], atol=1e-5)


def test_concurrent_requests_and_edit(run, monkeypatch):
    monkeypatch.setattr(parallel, "MIN_DEVICE_CELLS", 2000)
    requests = [run.users[: 1 + 3 * size] for size in range(24)]
    with ThreadPoolExecutor(6) as pool:
        edit = pool.submit(run.add_lists, {"new": ["i001"]})
        results = list(pool.map(lambda users: run.recommend(users, block="new"), requests))
    edit.result()
    expected = [group_by_user(run.recommend(users, block="new")) for users in requests]
    assert list(map(group_by_user, results)) == expected


def test_new_request_sizes_do_not_compile(get_trained_workdir, monkeypatch, caplog):
    run = listrec.load(get_trained_workdir("lire_uniform"))
    monkeypatch.setattr(parallel, "MIN_DEVICE_CELLS", 0)
    for users in (run.users, run.users[:1]):
        run.recommend(users, k=20, allow=["l001"])
    with jax.log_compiles():
        for size in range(1, 300, 37):
            run.recommend(run.users[:size], k=11 + size % 9, allow=[f"l{index:03}" for index in range(size)])
    assert "Compiling" not in caplog.text


FORK_SCRIPT = """
import os, signal, sys
import listrec_jax as listrec
from listrec_jax._internal import parallel

def get_recommendations(run, *requests):
    return [run.recommend(**request).list_id.tolist() for request in requests]

def run_in_fork(function):
    if not (child := os.fork()):
        signal.alarm(60)
        function()
        sys.stdout.flush()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def answer_all():
    print([get_recommendations(run, {"all_users": True}, {"items": "i001", "variety": 0.5}) for run in runs])

def answer_after_jax_started():
    print([get_recommendations(run, {"all_users": True}) for run in runs] == known_results)
    for run in runs:
        run.add_lists({"new": ["i001"]})
    try:
        runs[0].recommend(items="i001")
    except listrec.ListrecError as error:
        print(error)

parallel.MIN_DEVICE_CELLS = 0
runs = [listrec.load(path) for path in sys.argv[1:]]
run_in_fork(answer_all)
answer_all()
sys.stdout.flush()
known_results = [get_recommendations(run, {"all_users": True}) for run in runs]
run_in_fork(answer_after_jax_started)
"""


def test_fork_after_load_answers_all_and_fork_after_jax_refuses_only_fold_in(get_trained_workdir, copy_run):
    workdirs = [copy_run(get_trained_workdir(name)) for name in ("lire", "lire_plus", "max_credit", "lme")]
    in_child, in_parent, is_equal, error = support.run_python("-c", FORK_SCRIPT, *workdirs).splitlines()
    assert in_child == in_parent and is_equal == "True"
    assert "forked after JAX had started" in error


def test_moved_run_serves_without_its_input_in_a_new_process(tmp_path):
    data_directory = shutil.copytree(support.CASES / "bookclub", tmp_path / "data")
    expected = support.train_run("lire", data_directory, tmp_path / "run").recommend(all_users=True)
    shutil.rmtree(data_directory)
    workdir = (tmp_path / "run").rename(tmp_path / "moved")
    output_path = tmp_path / "output.parquet"
    flags = f"--workdir={workdir}", "--all_users", f"--output={output_path}"
    support.run_python("-m", "listrec_jax.cli", "recommend", *flags)
    pd.testing.assert_frame_equal(pd.read_parquet(output_path), expected, check_dtype=False, check_exact=True)


def test_held_out_follows_stay_hidden_without_refit(tmp_path):
    run = support.train_run("bpr", support.make_small_dataset(), tmp_path, refit=False)
    assert run.recommend(all_users=True, k=200).merge(support.make_small_tables()["user_lists"]).empty


def test_unused_history_is_logged_once(get_trained_workdir, caplog):
    run = listrec.load(get_trained_workdir("bpr"))
    for item_id in run.items.item_id[:2]:
        assert set(run.recommend(items=item_id).source) == {"popular"}
    assert caplog.text.count("bpr reads only a user's lists") == 1
