"""The log in PostgreSQL."""

import pickle
import threading
import time

import pytest
from fastapi.testclient import TestClient
from servers import PASSWORD, wait_until
from tiny_runs import get_served_ids, publish_run

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.serving.http.access import AccessPolicy
from listrec_jax.serving.http.app import create_app
from listrec_jax.storage.log import schema
from listrec_jax.storage.log.entries import Entry, Subject
from listrec_jax.storage.log_store import Cursor, LogError, RemoteLogStore

pytestmark = pytest.mark.xdist_group("servers")


@pytest.fixture
def live(make_tiny_run, tmp_path, database):
    listrec.publish(make_tiny_run(), to=tmp_path / "live", store=database)
    return tmp_path / "live"


def make_event(kind):
    return [{"user_id": "zed", "kind": kind, "list_id": "a"}]


def test_acknowledged_writes_apply_in_other_processes_within_a_second(live, database):
    first, second = (listrec.load(live, store=database) for _ in range(2))
    first.withdraw("b")
    first.record_events(make_event("follow"))
    first.erase_users("cy")
    assert "zed" in first.users and "cy" not in first.users
    time.sleep(1)
    for run in (second, pickle.loads(pickle.dumps(second))):
        assert (
            run.withdrawn == ["b"]
            and run.users == first.users
            and "a" not in set(run.recommend("zed").list_id)
        )


def test_write_sees_the_previous_one_despite_a_slow_clock(live, database, monkeypatch):
    first, second = (listrec.load(live, store=database) for _ in range(2))
    first.record_events(make_event("follow"))
    second.record_events(make_event("unfollow"))
    slow_time = time.time_ns() - 10**10
    monkeypatch.setattr(time, "time_ns", lambda: slow_time)
    first.record_events(make_event("follow"))
    assert "a" not in set(listrec.load(live, store=database).recommend("zed").list_id)


def test_no_entry_is_missed_when_an_earlier_transaction_is_slower(live, database):
    log, has_inserted, may_commit = (
        listrec.load(live, store=database)._follower.store,
        threading.Event(),
        threading.Event(),
    )
    slow, quick = (Entry.from_tables(Subject("list", key), "deleted", True, 1) for key in ("slow\0", "quick"))

    def insert_slowly(connection):
        schema.insert_entries(connection, [slow])
        has_inserted.set()
        may_commit.wait()

    writers = [
        threading.Thread(target=log.run_transaction, args=[insert_slowly]),
        threading.Thread(target=log.append_entries, args=[[quick]]),
    ]
    writers[0].start()
    has_inserted.wait()
    writers[1].start()
    writers[1].join(0.3)
    seen, cursor = log.read_new_entries(Cursor())
    may_commit.set()
    for writer in writers:
        writer.join()
    assert [*seen, *log.read_new_entries(cursor)[0]] == [slow, quick]


def test_server_reads_on_while_the_database_is_down_and_recovers(
    live, database, postgresql, monkeypatch, caplog
):
    run = listrec.load(live, store=database)
    run.withdraw("a")
    app = create_app(run, AccessPolicy.from_address("127.0.0.1", "token"))
    with TestClient(app, "http://localhost", headers={"Authorization": "Bearer token"}) as client:
        postgresql.stop_process()
        try:
            wait_until(lambda: client.get("/healthz").json()["status"] == "stale")
            results = client.post("/v1/recommend", json={"users": "ann"}).json()["results"]
            assert results and "a" not in [row["list_id"] for row in results]
            assert client.delete("/v1/lists/b").status_code == 503
            assert client.post("/v1/events", json={"events": make_event("follow")}).status_code == 503
            with pytest.raises(LogError, match="cannot read the edits in postgresql://site@"):
                listrec.serve(live, store=database, port=0)
            monkeypatch.setattr(RemoteLogStore, "max_staleness", 0.01)
            wait_until(lambda: client.post("/v1/recommend", json={}).status_code == 503)
            assert client.get("/healthz").status_code == 503
        finally:
            postgresql.start_process()
        wait_until(lambda: client.get("/healthz").json().get("status") == "ok")
        assert client.delete("/v1/lists/b").status_code == 204 and run.withdrawn == ["a", "b"]
    assert "last state" in caplog.text and PASSWORD not in caplog.text


def test_hanging_read_stops_only_its_thread(live, database, monkeypatch):
    run, is_reading, may_return = listrec.load(live, store=database), threading.Event(), threading.Event()
    monkeypatch.setattr("listrec_jax.serving.log_follower.LOCK_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(
        run._follower.store,
        "read_new_entries",
        lambda cursor: is_reading.set() or (may_return.wait() and ([], cursor)),
    )
    time.sleep(0.7)
    (thread := threading.Thread(target=run.warm_up)).start()
    is_reading.wait()
    assert get_served_ids(run) and run.staleness > 0.7
    may_return.set()
    thread.join()


@pytest.mark.parametrize("is_in_bucket", [False, True])
def test_move_keeps_every_entry_and_fails_closed(
    make_tiny_run, tmp_path, database, cli, request, is_in_bucket
):
    live = request.getfixturevalue("bucket") if is_in_bucket else tmp_path / "live"
    publish_run(make_tiny_run("with_private"), live)
    (old := listrec.load(live)).add_lists(titles={"a": "An edited title"})
    old.record_events(make_event("follow"))
    old.erase_users("cy")
    entries = old._follower.store.read_entries()
    with pytest.raises(ListrecError, match="move_log"):
        listrec.load(live, store=database)
    for _ in range(2):
        assert cli("move_log", f"--workdir={live}", f"--store={database}")[0] == 0
    assert listrec.load(live, store=database)._follower.store.read_entries() == entries
    assert is_in_bucket or b"edited title" not in (live / "edits.sqlite").read_bytes()
    with pytest.raises(LogError, match="moved to a database"):
        old.withdraw("b")
    for command in (
        ["recommend", f"--workdir={live}"],
        ["publish", f"--workdir={make_tiny_run()}", f"--to={live}", "--force"],
    ):
        assert "are in a database" in cli(*command)[2] and cli(*command, f"--store={database}")[0] == 0


def test_directory_refuses_any_other_database(
    live, database, postgresql, make_tiny_run, tmp_path, monkeypatch
):
    with pytest.raises(LogError, match="has no log"):
        listrec.load(live, store=postgresql.create_database())
    with pytest.raises(LogError, match="the log of another directory"):
        listrec.publish(make_tiny_run(), to=tmp_path / "other", store=database)
    with pytest.raises(ListrecError, match="must be a postgresql"):
        listrec.load(live, store="sqlite:///edits.db")
    monkeypatch.setenv("LISTREC_STORE", database)
    assert listrec.load(live).version == 1 and listrec.load(make_tiny_run()).users
