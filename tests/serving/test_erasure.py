"""`erase_users`."""

import pickle
import shutil
import time

import jax
import numpy as np
import pandas as pd
import pytest
import support
from tiny_runs import publish_run, roll_back

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.storage.finished_run import FinishedRun

USER, ERASED_ID = "u005", "someone@example.org"


def make_tables(**changes):
    return {
        name: table.replace(USER, ERASED_ID) for name, table in support.make_small_tables().items()
    } | changes


def train_run(workdir, name="als", tables=None, **changes):
    return support.train_run(name, listrec.from_frames(**tables or make_tables()), workdir, **changes).workdir


def list_files_with(directory, text):
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    return [
        path
        for path in paths
        if text.encode()
        in (pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else path.read_bytes())
    ]


def check_unknown(run):
    with pytest.raises(ListrecError, match="unknown"):
        run.recommend(ERASED_ID)
    assert ERASED_ID not in [*run.users, *run.lists.owner_id]
    assert run.recommend(all_users=True, k=1).user_id.tolist() == run.users and len(run.users) == 299


@pytest.fixture(scope="module")
def trained_workdir(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("run"), "fm", train__rounds=1)


def test_erased_user_leaves_every_version_and_then_every_file(trained_workdir, tmp_path):
    live = tmp_path / "live"
    for _ in range(3):
        publish_run(trained_workdir, live)
    run, other = listrec.load(live), listrec.load(live)
    run.add_lists({"mine": ["i001", "i002"]}, titles={"mine": "A private diary"}, owners={"mine": ERASED_ID})
    run.add_lists(titles={support.OWNED: "Another diary", "l001": "Kept"})
    run.add_lists({"l002": ["i003"]}, owners={"l002": ERASED_ID})
    run.add_lists(owners={"l002": "u001"})
    run.record_events(
        [{"user_id": user, "kind": "follow", "list_id": "l003"} for user in (ERASED_ID, "u001")]
    )
    assert "mine" in set(other.lists.list_id)

    run.erase_users(ERASED_ID)
    roll_back(live)
    for copy in (run, other, listrec.load(live), pickle.loads(pickle.dumps(run))):
        check_unknown(copy)
        lists = copy.lists.set_index("list_id")
        assert "mine" not in lists.index and not lists.title.str.contains("diary").any()
        assert (lists.title["l001"], lists.owner_id["l002"], lists.item_count["l002"]) == ("Kept", "u001", 1)
        assert "l003" not in set(copy.recommend("u001", k=200).list_id)
    assert ERASED_ID not in set(listrec.embeddings(live).users.user_id)
    assert not list_files_with(live, "diary") and live / "edits.sqlite" not in list_files_with(
        live, ERASED_ID
    )

    assert list_files_with(live, ERASED_ID)
    listrec.publish(trained_workdir, to=live)
    assert not list_files_with(live, ERASED_ID)
    for _ in range(2):
        roll_back(live)
        check_unknown(listrec.load(live))
    assert listrec.load(live).recommend("u017").list_id.tolist() == run.recommend("u017").list_id.tolist()


@pytest.mark.parametrize(
    "name",
    [*(pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in (*support.CONFIGS, "blend"))],
)
def test_published_copy_has_no_row_or_vector_of_the_user(get_trained_workdir, copy_run, tmp_path, name):
    run = listrec.load(copy_run(get_trained_workdir(name)))
    index = run.users.index(USER)
    run.erase_users([USER])
    publish_run(run.workdir, tmp_path / "live")
    published = FinishedRun.load(tmp_path / "live" / "versions" / "000001")
    artifact, holdout = published.artifact, published.record.holdout
    for leaf in jax.tree.leaves([artifact.state, vars(artifact.data), holdout.held_out]):
        if np.shape(leaf)[:1] in ((300,), (300 + 120,)):
            assert not support.to_dense(leaf)[index].any()
    assert index not in holdout.users and index not in artifact.catalog.owners
    assert len(listrec.load(tmp_path / "live").recommend(all_users=True, k=1)) == 299


@pytest.mark.parametrize("name", ["user_knn", "list_knn", "als", "fm", "topic_mf"])
def test_published_model_of_ratings_has_nothing_of_the_user(tmp_path, name):
    ratings = make_tables()["user_items"]
    ratings = ratings.assign(rating=np.arange(len(ratings)) % 5 + 1, timestamp=np.arange(len(ratings)) % 97)
    run = listrec.load(train_run(tmp_path / "run", name, {"user_items": ratings}, task="predict_ratings"))
    index, pairs = (
        run.users.index(ERASED_ID),
        {"user_id": [ERASED_ID, "nobody", "u001"], "item_id": [ratings.item_id[0]] * 3},
    )
    run.erase_users(ERASED_ID)
    publish_run(run.workdir, tmp_path / "live")
    for copy in (run, published := listrec.load(tmp_path / "live")):
        erased, unknown, known = copy.predict(pairs).rating
        assert erased == unknown != known
    for leaf in map(support.to_dense, jax.tree.leaves(published.params)):
        for axis in np.flatnonzero(np.array(leaf.shape) == 300):
            assert not leaf.take(index, axis).any()


def test_update_drops_the_rows_until_the_user_acts_again(trained_workdir, tmp_path):
    publish_run(trained_workdir, live := tmp_path / "live")
    run = listrec.load(live)
    run.erase_users(ERASED_ID)
    update = train_run(tmp_path / "first", "fm", train__init_from=live)
    assert not list_files_with(update, ERASED_ID) and not len(
        FinishedRun.load(update).record.lineage.past_follows
    )
    listrec.publish(update, to=live)

    run.record_events([{"user_id": ERASED_ID, "kind": "follow", "list_id": "l003"}])
    expected = run.recommend(lists="l003").list_id.tolist()
    assert run.recommend(ERASED_ID).list_id.tolist() == expected
    publish_run(train_run(tmp_path / "second", "glb", train__init_from=live), live)
    assert ERASED_ID in listrec.load(live).users


def test_row_dated_after_the_erasure_returns_the_user_without_the_earlier_rows(tmp_path):
    follows = make_tables()["user_lists"].assign(timestamp=1.6e9)
    tables = {"list_items": make_tables()["list_items"], "user_lists": follows}
    publish_run(train_run(tmp_path / "run", "glb", tables), live := tmp_path / "live")
    listrec.load(live).erase_users(ERASED_ID)
    later = pd.DataFrame({"user_id": [ERASED_ID], "list_id": ["l003"], "timestamp": [time.time() + 1]})
    tables["user_lists"] = pd.concat([follows, later])
    for night in range(2):
        publish_run(train_run(tmp_path / str(night), "glb", tables, train__init_from=live), live)
        assert len(listrec.load(live).recommend(ERASED_ID, k=200, distinct=False)) == 119


def test_log_of_an_earlier_copy_does_not_bring_the_user_back(trained_workdir, copy_run, tmp_path):
    stale = listrec.load(copy_run(trained_workdir))
    stale.add_lists({"mine": ["i001"]}, owners={"mine": ERASED_ID})
    stale.record_events([{"user_id": ERASED_ID, "kind": "dislike", "list_id": "l003"}])
    publish_run(trained_workdir, live := tmp_path / "live")
    listrec.load(live).erase_users(ERASED_ID)
    publish_run(stale.workdir, live)
    check_unknown(listrec.load(live))
    assert not list_files_with(live, ERASED_ID)


def test_edited_title_of_a_deleted_list_leaves_the_log(make_tiny_run, tmp_path):
    publish_run(make_tiny_run("with_new"), tmp_path)
    listrec.load(tmp_path).add_lists(titles={"d": "A private diary"})
    publish_run(make_tiny_run(), tmp_path)
    assert not list_files_with(tmp_path, "diary")


def test_earlier_formats_are_scrubbed_too(tmp_path):
    shutil.unpack_archive(support.ROOT / "tests/runs/format-1.zip", tmp_path)
    run = listrec.load(tmp_path / "als")
    first, second = run.users[:2]
    expected = run.recommend(second)
    run.erase_users(first)
    publish_run(run.workdir, tmp_path / "live")
    (tmp_path / "live" / "edits.sqlite").unlink()
    scrubbed = listrec.load(shutil.copytree(tmp_path / "live" / "versions" / "000001", tmp_path / "copy"))
    assert first not in scrubbed.users
    assert scrubbed.recommend(second).list_id.equals(expected.list_id)


def test_command_and_reformatted_id(cli, trained_workdir, copy_run):
    workdir = copy_run(trained_workdir)
    status, _, errors = cli("erase", f"--workdir={workdir}", "--users=u001;u002")
    assert status == 1 and "resembles 'u001'" in errors
    assert cli("erase", f"--workdir={workdir}", f"--users={ERASED_ID},not-known-yet")[0] == 0
    check_unknown(listrec.load(workdir))
