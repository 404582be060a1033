"""What is private, withdrawn or deleted stays hidden, and edits hold, at the default export time."""

import os
import shutil
import time

import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax.storage.log import schema
from listrec_jax.storage.sqlite_log import SqliteLog

CONTENTS = {"a": "1234", "b": "2345", "c": "1345", "secret": "1789"}
LISTS = pd.DataFrame({"list_id": list(CONTENTS), "title": ["A", "B", "C", "Secret"], "owner_id": "ann"})
PRIVATE_LISTS = LISTS.assign(recommendable=[True, True, True, False])


class Site:
    """Exports tables, and trains and publishes them."""

    def __init__(self, directory, task="recommend_lists", model="glb"):
        self.directory, self.live, self.task, self.model = directory, directory / "live", task, model

    def make_path(self, name):
        return self.directory / f"{name}-{time.time_ns()}"

    def export_tables(self, lists=LISTS, items=None):
        time.sleep(0.02)  # File times lag behind the clock by a few milliseconds.
        (tables := self.make_path("tables")).mkdir()
        pairs = [(list_id, item_id) for list_id, item_ids in CONTENTS.items() for item_id in item_ids]
        pd.DataFrame(pairs, columns=["list_id", "item_id"]).to_csv(tables / "list_items.csv", index=False)
        consumed = {"user_id": ["bob", "bob", "cy", "cy", "di"], "item_id": list("12235"), "rating": 3}
        pd.DataFrame(consumed).to_csv(tables / "user_items.csv", index=False)
        (tables / "user_lists.csv").write_text("user_id,list_id\nbob,secret\ncy,a\n")
        lists.to_csv(tables / "lists.csv", index=False)
        if items is not None:
            pd.DataFrame(items).to_csv(tables / "items.csv", index=False)
        return tables

    def train_run(self, tables, **changes):
        if self.live.exists():
            changes = {"train__init_from": self.live} | changes
        return support.train_run(self.model, tables, self.make_path("run"), task=self.task, **changes).workdir

    def run_night(self, lists=LISTS, items=None):
        listrec.publish(self.train_run(self.export_tables(lists, items)), to=self.live, force=True)
        return listrec.load(self.live)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def is_served(workdir):
    return "secret" in set(listrec.load(workdir).recommend("di", k=9).list_id)


def get_title(workdir):
    return listrec.load(workdir).lists.title[0]


def set_title(title):
    return LISTS.assign(title=[title, "B", "C", "Secret"])


@pytest.mark.parametrize("is_update", [True, False])
@pytest.mark.parametrize("lists", [LISTS, LISTS.assign(recommendable="")], ids=["no column", "empty cells"])
def test_only_an_explicit_statement_lifts_a_restriction(site, lists, is_update):
    site.run_night(PRIVATE_LISTS)
    workdir = site.train_run(site.export_tables(lists), **{} if is_update else {"train__init_from": None})
    assert is_served(workdir) != is_update
    listrec.publish(workdir, to=site.live, force=True)
    assert not is_served(site.live)
    site.run_night(LISTS.assign(recommendable=True))
    assert is_served(site.live)


def test_restriction_survives_a_rollback(site):
    site.run_night()
    site.run_night(PRIVATE_LISTS)
    listrec.publish(to=site.live, rollback=True)
    assert not is_served(site.live)


def test_rejected_run_makes_lists_private_but_deletes_none(site):
    run = site.run_night()
    with pytest.raises(listrec.ListrecError, match="catalog size: failed"):
        listrec.publish(site.train_run(site.export_tables(PRIVATE_LISTS[2:])), to=site.live)
    assert set(run.recommend("di").list_id) == {"a", "b", "c"}


def test_edits_reach_another_live_directory_also_without_a_new_model(site, tmp_path):
    run = site.run_night()
    run.add_lists({"added": ["1"]}, recommendable={"added": True, "secret": False})
    run.withdraw("a")
    listrec.publish(site.live, to=tmp_path / "production")
    assert set(listrec.load(tmp_path / "production").recommend("di").list_id) == {"added", "b", "c"}
    run.restore("a")
    run.withdraw("b")
    assert listrec.publish(site.live, to=tmp_path / "production").version == 1
    assert set(listrec.load(tmp_path / "production").recommend("di").list_id) == {"added", "a", "c"}


def test_private_edit_passes_through_init_from_although_the_tables_still_say_true(site, tmp_path):
    lists = LISTS.assign(recommendable=True)
    site.run_night(lists).add_lists(recommendable={"secret": False})
    workdir = site.train_run(site.export_tables(lists))
    listrec.publish(workdir, to=tmp_path / "other")
    assert not is_served(workdir) and not is_served(tmp_path / "other")
    (workdir / "edits.sqlite").unlink()
    with pytest.raises(listrec.ListrecError, match="is missing"):
        listrec.load(workdir)


@pytest.mark.parametrize("copied", ["nothing", "tables", "run"])
def test_edit_after_the_export_holds_whatever_is_copied(site, copied):
    run = site.run_night()
    run.add_lists(titles={"a": "First"})
    tables = site.export_tables(set_title("First"))
    run.add_lists(titles={"a": "Second"})

    def copy_directory(directory, name):
        time.sleep(0.02)
        is_copied = copied == name
        return (
            shutil.copytree(directory, site.make_path("copy"), copy_function=shutil.copy)
            if is_copied
            else directory
        )

    listrec.publish(copy_directory(site.train_run(copy_directory(tables, "tables")), "run"), to=site.live)
    assert get_title(site.live) == "Second"
    site.run_night(set_title("Third"))
    assert get_title(site.live) == "Third"


def test_late_copy_of_the_tables_does_not_lift_an_edit(site):
    run = site.run_night(PRIVATE_LISTS)
    tables = site.export_tables(LISTS.assign(recommendable=True))
    run.add_lists(recommendable={"secret": False})
    os.utime(tables / "lists.csv", ns=(time.time_ns(), time.time_ns()))
    listrec.publish(site.train_run(tables), to=site.live)
    assert not is_served(site.live)


@pytest.mark.parametrize(("offset_seconds", "expected"), [(-3600, "Edited"), (0, "Exported")])
def test_exported_at_decides_over_file_times(site, offset_seconds, expected):
    site.run_night().add_lists(titles={"a": "Edited"})
    tables = site.export_tables(set_title("Exported"))
    listrec.publish(site.train_run(tables, data__exported_at=time.time() + offset_seconds), to=site.live)
    assert get_title(site.live) == expected


@pytest.mark.parametrize(("text", "message"), [("03/04/2024", "ISO 8601"), ("2200-01-01", "future")])
def test_invalid_export_time_is_an_error(site, text, message):
    with pytest.raises(listrec.ListrecError, match=message):
        site.train_run(site.export_tables(), data__exported_at=text)


def test_restoration_outlasts_a_run_that_has_the_withdrawal(site):
    run = site.run_night()
    run.withdraw("secret")
    workdir = site.train_run(site.export_tables())
    for edit in (run.restore, run.withdraw, run.restore):
        edit("secret")
    listrec.publish(workdir, to=site.live)
    assert is_served(site.live)


def get_item_results(run):
    request = {"all_lists": True} if run.task == "complete_lists" else {"all_users": True}
    results = [run.recommend(**request, k=99, explain=True), run.recommend(items="7", k=99, explain=True)]
    return pd.concat(results)


@pytest.mark.parametrize("task", ["complete_lists", "recommend_items"])
@pytest.mark.parametrize("cause", ["tables", "deleted row", "edit", "withdrawal"])
def test_private_list_and_its_own_items_are_hidden_in_the_tasks_on_items(tmp_path, task, cause):
    site = Site(tmp_path, task, "list_knn" if cause == "tables" else "als")
    run = site.run_night(PRIVATE_LISTS if cause == "tables" else LISTS)
    if cause != "tables":
        assert {"8", "9"} <= set(get_item_results(run).item_id)
    if cause == "deleted row":
        run = site.run_night(LISTS[:3])
    elif cause == "edit":
        run.add_lists(recommendable={"secret": False})
    elif cause == "withdrawal":
        run.withdraw("secret")
    results = get_item_results(run)
    assert set(results.item_id) <= set("12345") and "secret" not in results.to_csv().lower()
    assert run.lists.is_private.tolist() == [False, False, False, True]
    if cause != "tables":
        assert set(listrec.embeddings(site.live).items.item_id) == set("12345")


@pytest.mark.parametrize("task", ["recommend_lists", "recommend_items", "complete_lists", "predict_ratings"])
def test_recommendable_of_items_is_applied_and_kept(tmp_path, task):
    site = Site(tmp_path, task, "pif" if task == "recommend_lists" else "list_knn")
    items = {"item_id": list("12345"), "title": ["One", "Banned", "Three", "Four", "Five"]}
    for table in (items | {"recommendable": [True, False, True, True, True]}, items):
        run = site.run_night(items=table)
        request = {"all_lists": True} if task == "complete_lists" else {"all_users": True}
        results = run.recommend(**request, k=99, include_seen=True, explain=task != "predict_ratings")
        assert len(results) and "Banned" not in results.to_csv()


@pytest.mark.parametrize("column", ["IsHidden", "hidden", "is_private", "deleted_at"])
def test_unapplied_restriction_of_items_is_an_error_whose_advice_works(site, column):
    tables = site.export_tables(items={"item_id": ["1"], column: [True]})
    with pytest.raises(listrec.ListrecError, match=f"{column}.*data.names.items:recommendable=-"):
        listrec.read(tables)
    assert listrec.read(tables, {"items:recommendable": "-"}).catalog.is_private_item is None


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"contents": {"secret": []}},
        {"contents": {"secret": ["unknown"]}},
        {"titles": {"secret": "x" * 5000}},
        {"attributes": {"secret": {"unknown": 1}}},
    ],
)
def test_restriction_is_not_refused_for_another_field(site, arguments):
    run = site.run_night()
    before = run.lists
    run.add_lists(**arguments, recommendable={"secret": False})
    assert listrec.load(site.live).lists.equals(before.assign(recommendable=[True, True, True, False]))


def test_error_of_another_list_still_stores_the_restriction(site):
    with pytest.raises(listrec.ListrecError, match="no item"):
        site.run_night().add_lists({"a": ["1"], "new": ["unknown"]}, recommendable={"secret": False})
    assert not is_served(site.live) and listrec.load(site.live).lists.item_count[0] == 4


def test_edit_reads_and_applies_only_the_new_entries(site, monkeypatch):
    run = site.run_night()
    run.add_lists({f"added-{index}": ["1"] for index in range(50)})
    other, digested_rows = listrec.load(site.live), []
    run.recommend("di")
    compute_digest = schema._compute_digest
    monkeypatch.setattr(
        schema, "_compute_digest", lambda row: digested_rows.append(row) or compute_digest(row)
    )
    run.add_lists({"last": ["2"]})
    assert "last" in set(other.lists.list_id)
    assert len(digested_rows) == 2  # Once by the writer, and once by the reader.


def test_log_is_compacted_once_the_retained_versions_reflect_it(site):
    run = site.run_night(PRIVATE_LISTS)
    for title in ("Old text", "Edited"):
        run.add_lists(titles={"a": title})
    for _ in range(3):
        site.run_night(PRIVATE_LISTS.assign(title="Edited"))
    assert [entry[:2] for entry in SqliteLog(site.live).read_entries()] == [
        (("list", "secret"), "recommendable")
    ]
    assert b"Old text" not in (site.live / "edits.sqlite").read_bytes()
    assert run.lists.title[0] == "Edited"


def test_log_has_the_mode_that_the_umask_allows(site):
    previous_umask = os.umask(0o002)
    try:
        site.run_night()
    finally:
        os.umask(previous_umask)
    assert (site.live / "edits.sqlite").stat().st_mode & 0o777 == 0o664
