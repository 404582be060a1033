import os
import pickle
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import support
from tiny_runs import FIRST_IDS, get_served_ids, publish_run, roll_back

import listrec_jax as listrec
from listrec_jax.storage import run_directory, sqlite_log

pytestmark = pytest.mark.xdist_group("tiny")


@pytest.fixture
def workdir(make_tiny_run):
    return make_tiny_run()


@pytest.fixture
def live(workdir, tmp_path):
    publish_run(workdir, tmp_path / "live")
    return tmp_path / "live"


def get_items(run, list_id):
    """Returns the items of a list, one character each, as requests see them."""
    known_ids = sorted(run.items.item_id)
    return "".join(
        item for item in known_ids if list_id in set(run.lists_for_item(item, k=100, distinct=False).list_id)
    )


def get_title(run, list_id):
    return run.recommend("ann", allow=list_id).title.item()


def test_every_field_is_stored(workdir):
    hostile_id = "x'); DROP TABLE edits; --\0é"
    listrec.load(workdir).add_lists(
        {hostile_id: ["2", "unknown"]},
        titles={hostile_id: "Été"},
        owners={hostile_id: "zed"},
        attributes={hostile_id: {"language": "fr"}},
    )
    listrec.load(workdir).add_lists({hostile_id: ["5"], "b": ["3"]}, attributes={"b": {"language": None}})
    run = listrec.load(workdir)
    assert (get_items(run, hostile_id), get_title(run, hostile_id)) == ("5", "Été")
    assert run.recommend("ann", where={"language": "fr"}).list_id.tolist() == [hostile_id]
    assert get_served_ids(run, "zed") == FIRST_IDS


def test_unpersisted_edits_stay_in_their_object(workdir):
    run, other = listrec.load(workdir), listrec.load(workdir)
    run.add_lists({"x": ["1"], "y": ["1"]}, recommendable=True, persist=False)
    run.withdraw(["a", "c"], persist=False)
    run.restore("c")
    assert not (workdir / "edits.sqlite").exists()
    other.withdraw(["a", "b"])
    other.restore("a")
    other.add_lists({"y": ["2"]}, recommendable=False)
    assert get_served_ids(other) == FIRST_IDS - {"b"}
    assert get_served_ids(run) == get_served_ids(pickle.loads(pickle.dumps(run))) == {"c", "007", "x"}


def test_run_from_train_stores_edits_and_still_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = support.train_run("glb", support.CASES / "bookclub", "run")
    monkeypatch.chdir(tmp_path.parent)
    run.withdraw("poems")
    assert support.train_run("glb", support.CASES / "bookclub", tmp_path / "run").withdrawn == ["poems"]


def test_command_line_flags_last_for_one_call(workdir, cli):
    status, output, _ = cli("recommend", f"--workdir={workdir}", "--users=ann", "--withdraw=a")
    assert (status, ",a," in output, listrec.load(workdir).withdrawn) == (0, False, [])


def test_concurrent_writers_lose_nothing(workdir):
    runs = [listrec.load(workdir) for _ in range(2)]

    def edit_list(index):
        runs[index % 2].add_lists({f"added-{index}": ["1"]})
        runs[index % 2].withdraw(f"withdrawn-{index}")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(edit_list, range(12)))
    for run in runs:
        assert get_served_ids(run) == FIRST_IDS | {f"added-{index}" for index in range(12)}
        assert len(run.withdrawn) == 12


FORK_SCRIPT = """
import os, signal, sys, threading
import listrec_jax as listrec

run = listrec.load(sys.argv[1])
writer = threading.Thread(target=lambda: [run.withdraw(f"thread-{index}") for index in range(40)])
writer.start()
children = []
for index in range(4):
    if not (child := os.fork()):  # Most likely while the thread holds a lock.
        signal.alarm(60)
        run.withdraw(f"child-{index}")
        os._exit(0)
    children.append(child)
assert not any(os.waitpid(child, 0)[1] for child in children)
writer.join()
print(len(run.withdrawn))
"""


def test_processes_forked_during_an_edit_share_their_edits(workdir):
    assert support.run_python("-c", FORK_SCRIPT, workdir).strip() == "44"


def test_edit_is_seen_when_file_timestamps_do_not_change(workdir, monkeypatch):
    run, other = listrec.load(workdir), listrec.load(workdir)
    other.withdraw("a")
    monkeypatch.setattr(
        sqlite_log.SqliteLog, "_get_signature", lambda store: sqlite_log._FileSignature(1, 1, 1, 1)
    )
    monkeypatch.setattr(sqlite_log, "_FINE_RESOLUTION_SECONDS", 3600)
    assert run.withdrawn == ["a"]
    other.withdraw("b")
    assert run.withdrawn == ["a", "b"]
    monkeypatch.setattr(sqlite_log, "_FINE_RESOLUTION_SECONDS", -1)
    assert run.withdrawn == ["a", "b"]
    monkeypatch.delattr(sqlite3, "connect")  # From now on, an unchanged file is not opened.
    assert run.withdrawn == ["a", "b"]


@pytest.mark.parametrize("has_store", [False, True])
def test_edit_that_cannot_be_stored_raises_and_changes_nothing(workdir, has_store):
    run = listrec.load(workdir)
    if has_store:
        run.withdraw("later")
    for edit in (lambda: run.withdraw("a"), lambda: run.add_lists({"x": ["1"]})):
        with support.limit_file_size(100), pytest.raises(listrec.ListrecError, match="cannot store"):
            edit()
    assert get_served_ids(run) == get_served_ids(listrec.load(workdir)) == FIRST_IDS


def test_read_only_store_is_read_and_rejects_writes(workdir, monkeypatch):
    listrec.load(workdir).withdraw("a")
    connect = sqlite3.connect  # File modes do not restrict root, so this opens what SQLite falls back to.
    monkeypatch.setattr(sqlite3, "connect", lambda path, **options: connect(path[:-2] + "ro", **options))
    entries = set(workdir.iterdir())
    run = listrec.load(workdir)
    with pytest.raises(listrec.ListrecError, match="readonly"):
        run.withdraw("b")
    run.withdraw("c", persist=False)
    assert (get_served_ids(run), set(workdir.iterdir())) == ({"b", "007"}, entries)


def test_object_without_a_directory_keeps_its_edits_and_cannot_store_more(workdir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(listrec.ListrecError, match="persist=False"):
        listrec.Recommender(run_directory.load_finished_artifact(workdir), Path()).withdraw("a")
    run = listrec.load(workdir)
    run.withdraw("a")
    pickled = pickle.dumps(run)
    shutil.rmtree(workdir)
    assert get_served_ids(run) == get_served_ids(pickle.loads(pickled)) == FIRST_IDS - {"a"}
    with pytest.raises(listrec.ListrecError, match="persist=False"):
        run.withdraw("b")


def test_withdrawal_outlasts_a_replaced_store(workdir):
    run = listrec.load(workdir)
    run.withdraw("a")
    (workdir / "edits.sqlite").unlink()
    listrec.load(workdir).withdraw("b")
    assert run.withdrawn == ["a", "b"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:5000],
        lambda content: os.urandom(len(content)),
        lambda content: content.replace(b"true", b"null"),
        lambda content: content.replace(b"withdrawn", b"withdraw\xff"),
    ],
)
def test_damaged_store_fails_closed(live, workdir, damage):
    stale = listrec.load(live)
    listrec.load(live).withdraw("a")
    path = live / "edits.sqlite"
    path.write_bytes(damage(path.read_bytes()))
    for operation in (
        lambda: listrec.load(live),
        lambda: stale.recommend("ann"),
        lambda: stale.withdraw("b"),
        lambda: publish_run(workdir, live),
    ):
        with pytest.raises(listrec.ListrecError, match=r"edits\.sqlite"):
            operation()


def test_live_directory_without_its_store_fails_closed(live, workdir):
    run = listrec.load(live)
    (live / "edits.sqlite").unlink()
    for operation in (
        lambda: listrec.load(live),
        lambda: run.withdraw("a"),
        lambda: publish_run(workdir, live),
    ):
        with pytest.raises(listrec.ListrecError, match="is missing"):
            operation()


def test_edits_of_a_candidate_are_merged_and_never_reveal_a_list(live, make_tiny_run):
    run, candidate = listrec.load(live), listrec.load(make_tiny_run())
    candidate.withdraw(["a", "b"])
    run.withdraw("b")
    run.add_lists({"c": ["1"]}, recommendable=False)
    candidate.restore("b")
    candidate.add_lists({"c": ["2"], "x": ["2"]}, recommendable=True)
    publish_run(candidate.workdir, live)
    roll_back(live)
    assert get_served_ids(run) == {"007", "x"}
    run.restore("a")
    publish_run(candidate.workdir, live)
    assert run.withdrawn == ["b"]


def test_newer_tables_replace_an_edit_but_not_its_restrictions(live, make_tiny_run):
    run = listrec.load(live)
    run.add_lists({"new": ["1"], "a": ["6"]}, titles={"new": "Edited"}, owners={"new": "cy"})
    run.add_lists({"d": ["2"]}, recommendable=False)
    for _ in range(2):
        publish_run(make_tiny_run("with_new"), live)
        run.reload()
        assert (get_items(run, "new"), get_title(run, "new")) == ("56", "From the tables")
        assert get_items(run, "a") == "6"  # The tables have not changed this list.
        assert get_served_ids(run, "cy") == FIRST_IDS
    roll_back(live)
    roll_back(live)
    run.reload()
    assert (get_items(run, "new"), get_title(run, "new")) == ("1", "Edited")
    publish_run(make_tiny_run(), live)
    assert get_items(listrec.load(live), "new") == "1"


def test_edit_made_after_training_began_is_not_replaced(live, make_tiny_run):
    candidate = make_tiny_run("with_new")
    listrec.load(live).add_lists({"new": ["1"]})
    publish_run(candidate, live)
    assert get_items(listrec.load(live), "new") == "1"


def test_list_that_entered_and_left_the_tables_is_gone_and_its_rows_are_removed(live, make_tiny_run):
    listrec.load(live).add_lists({"new": ["5", "6"]})
    for name in ("with_new", "first", "first"):
        publish_run(make_tiny_run(name), live)
    assert get_served_ids(listrec.load(live)) == FIRST_IDS
    assert {entry.field for entry in sqlite_log.SqliteLog(live).read_entries()} == {"deleted", "cleared"}


def test_edited_list_keeps_its_restrictions_in_a_model_that_lacks_it(live, make_tiny_run):
    publish_run(make_tiny_run("with_private"), live)
    listrec.load(live).add_lists({"secret": ["3"], "own": ["3"]})
    roll_back(live)
    run = listrec.load(live)
    assert (get_served_ids(run, "ann"), get_served_ids(run, "cy")) == (FIRST_IDS, FIRST_IDS | {"own"})


@pytest.mark.parametrize(("name", "model"), [("without_item_6", "pif"), ("first", "user_knn")])
def test_model_that_cannot_use_an_edit_still_applies_restrictions(live, make_tiny_run, caplog, name, model):
    run = listrec.load(live)
    run.add_lists({"x": ["6"], "a": ["6"]}, recommendable={"a": False})
    publish_run(make_tiny_run(name, model), live)
    run.reload()
    assert "skipped the edited items" in caplog.text
    run.add_lists({"b": ["1"]})
    assert get_served_ids(run) == FIRST_IDS - {"a"}
    roll_back(live)
    assert get_items(listrec.load(live), "x") == "6"


def test_unknown_items_count_once_a_model_knows_them(live, make_tiny_run):
    listrec.load(live).add_lists({"x": ["1", "7"]})
    publish_run(make_tiny_run("with_new"), live)
    assert get_items(listrec.load(live), "x") == "17"


def test_deleted_list_stays_hidden_until_it_is_listed_again(live, make_tiny_run):
    publish_run(make_tiny_run("with_new"), live)
    run = listrec.load(live)
    run.withdraw("d")
    publish_run(make_tiny_run(), live)
    roll_back(live)
    assert get_served_ids(listrec.load(live)) == FIRST_IDS
    publish_run(make_tiny_run("with_new"), live)
    assert (run.withdrawn, get_served_ids(listrec.load(live))) == (["d"], FIRST_IDS | {"new"})
