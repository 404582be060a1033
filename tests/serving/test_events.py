"""`record_events`."""

import pickle
import time

import numpy as np
import pandas as pd
import pytest
import support
from tiny_runs import publish_run, roll_back

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.storage.sqlite_log import SqliteLog


def make_event(kind, user_id="ann", **fields):
    return {"user_id": user_id, "kind": kind, **fields}


def get_page(run, user="ann", **options):
    return run.recommend(user, k=100, fallback=True, **options).list_id.tolist()


@pytest.fixture
def run(make_tiny_run):
    return listrec.load(make_tiny_run())


@pytest.mark.parametrize("name", ["lire_plus", "als"])
def test_random_events_give_the_results_of_the_history_that_they_leave(get_trained_workdir, copy_run, name):
    workdir, rng = copy_run(get_trained_workdir(name)), np.random.default_rng(0)
    writer, reader, plain = (
        listrec.load(workdir),
        listrec.load(workdir),
        listrec.load(get_trained_workdir(name)),
    )
    history = {"list": {}, "item": {}}
    for _ in range(6):
        events = []
        for kind in rng.choice(["follow", "follow", "unfollow", "consume", "consume", "unconsume"], 8):
            target = "list" if "follow" in kind else "item"
            target_id = f"{target[0]}{rng.integers(20, 32):03}"
            history[target][target_id] = not kind.startswith("un")
            events.append(make_event(kind, "newcomer", **{f"{target}_id": target_id}))
        writer.record_events(events)
        ids = {f"{kind}s": [key for key, flag in flags.items() if flag] for kind, flags in history.items()}
        actual, expected = reader.recommend("newcomer"), plain.recommend(**ids)
        pd.testing.assert_frame_equal(actual.drop(columns="user_id"), expected.drop(columns="user_id"))
    everyone = reader.recommend(all_users=True)
    assert everyone.user_id.unique().tolist() == reader.users == [*plain.users, "newcomer"]
    assert everyone.list_id.tolist() == [*plain.recommend(all_users=True).list_id, *actual.list_id]


def test_events_change_a_trained_history_in_every_copy(run):
    copies = [run, listrec.load(run.workdir), pickle.loads(pickle.dumps(run))]
    run.record_events([make_event("unfollow", "cy", list_id="a"), make_event("follow", "cy", list_id="c")])
    for copy in [*copies, listrec.load(run.workdir)]:
        assert set(get_page(copy, "cy")) == {"a", "007"}


def test_repeated_batch_stores_nothing(run):
    batch = [make_event("follow", list_id="a"), make_event("consume", item_id=5, timestamp="2026-01-01")]
    run.record_events(batch)
    entries = SqliteLog(run.workdir).read_entries()
    run.record_events(batch)
    assert len(entries) == 2 and SqliteLog(run.workdir).read_entries() == entries


@pytest.mark.parametrize("is_one_batch", [False, True])
def test_latest_timestamp_holds_in_any_order_of_arrival(run, is_one_batch):
    events = [
        make_event("unfollow", list_id="a", timestamp="2026-01-02"),
        make_event("follow", list_id="a", timestamp="2026-01-01"),
    ]
    for batch in [events] if is_one_batch else [[event] for event in events]:
        run.record_events(batch)
    assert "a" in get_page(run)


def test_dislike_hides_a_list_and_its_copies_until_a_follow(make_tiny_run, tmp_path):
    publish_run(make_tiny_run(), tmp_path)
    run = listrec.load(tmp_path)
    run.add_lists({"copy": ["1", "2", "3"]})
    run.record_events([make_event("dislike", list_id="a"), make_event("unfollow", list_id="a")])
    for _ in range(4):
        assert set(get_page(run, include_seen=True, distinct=False)) == {"b", "c", "007"}
        publish_run(make_tiny_run(), tmp_path)
        run.reload()
    assert "a" in get_page(run, "bob", include_seen=True)
    run.record_events([make_event("follow", list_id="a")])
    assert "a" in get_page(run, include_seen=True)


def test_events_last_until_the_tables_are_newer_and_return_with_a_rollback(make_tiny_run, tmp_path):
    publish_run(make_tiny_run(), tmp_path)
    exported_before = make_tiny_run("with_new")
    run = listrec.load(tmp_path)
    run.record_events([make_event("follow", list_id="a"), make_event("follow", "zed", list_id="new")])
    publish_run(exported_before, tmp_path)
    assert run.reload() and "a" not in get_page(run) and "new" not in get_page(run, "zed")
    publish_run(make_tiny_run(), tmp_path)
    assert run.reload() and "a" in get_page(run) and "zed" not in run.users
    roll_back(tmp_path)
    assert run.reload() and "a" not in get_page(run)
    for _ in range(3):
        publish_run(make_tiny_run(), tmp_path)
    assert {entry.subject.kind for entry in SqliteLog(tmp_path).read_entries()} == {"list"}


def test_events_of_the_item_task_keep_their_order(tmp_path):
    walks = pd.DataFrame(
        [(user, (user + step) % 30, step) for user in range(60) for step in range(5)],
        columns=["user_id", "item_id", "timestamp"],
    )
    run = support.train_run(
        "transitions", listrec.from_frames(user_items=walks), tmp_path, task="recommend_items"
    )
    run.record_events([make_event("consume", item_id=20), make_event("consume", item_id=3)])
    assert run.recommend("ann", k=1).item_id.tolist() == ["4"]
    run.record_events(
        [make_event("dislike", item_id=4), make_event("consume", item_id=11, timestamp="2020-01-01")]
    )
    assert run.recommend("ann", k=1).item_id.tolist() == ["2"]


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (make_event("like", list_id="a"), "row 2: kind 'like' is not one of follow"),
        (make_event("follow", item_id="1"), "needs list_id"),
        (make_event("dislike"), "needs list_id or item_id"),
        (make_event("dislike", list_id="a", item_id="1"), "no other id"),
        (make_event("follow", None, list_id="a"), "row 2: user_id is empty"),
        (make_event("follow", list_id="a", time="2026-01-01"), "did you mean 'timestamp'"),
        (make_event("follow", list_id="a", timestamp=time.time() + 10**6), "in the future"),
        (make_event("follow", list_id="a" * 5000), "4,096 characters"),
        ("follow", "must be a dict"),
    ],
)
def test_invalid_event_stores_nothing(run, event, message):
    with pytest.raises(ListrecError, match=message):
        run.record_events([make_event("follow", list_id="b"), event])
    assert "b" in get_page(run)


def test_command_reads_a_table(cli, run, tmp_path):
    (tmp_path / "events.csv").write_text("user_id,kind,list_id,item_id\nann,follow,007,\nzed,Consume,,5\n")
    assert cli("record", f"--workdir={run.workdir}", f"--events_file={tmp_path / 'events.csv'}")[0] == 0
    assert "007" not in get_page(run) and get_page(run, "zed")[0] == "c"
