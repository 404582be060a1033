"""Runs that train in an instant, on the tables of successive nights, for tests of edits and publishing."""

import dataclasses

import pandas as pd
import support

import listrec_jax as listrec
from listrec_jax.data.export_times import ExportTimes
from listrec_jax.storage.run_directory import RunDirectory

# Each list's items, one character each, and its row of `lists`.
_FIRST = {
    "a": ("123", {"title": "A", "language": "en"}),
    "b": ("34", {"title": "B", "language": "fr"}),
    "c": ("456", {"title": "C", "owner_id": "bob"}),
    "007": ("16", {}),
}
TABLES = {
    "first": _FIRST,
    "with_new": _FIRST | {"new": ("56", {"title": "From the tables"}), "d": ("17", {})},
    "with_private": _FIRST | {"secret": ("12", {"recommendable": False}), "own": ("25", {"owner_id": "ann"})},
    "without_item_6": _FIRST | {"c": ("45", {}), "007": ("1", {})},
}
FIRST_IDS = set(_FIRST)


def train_tiny_run(name, model, workdir):
    lists = TABLES[name]
    list_items = [(list_id, item_id) for list_id, (item_ids, _) in lists.items() for item_id in item_ids]
    rows = [{"list_id": list_id, "recommendable": True} | row for list_id, (_, row) in lists.items()]
    dataset = listrec.from_frames(
        list_items=pd.DataFrame(list_items, columns=["list_id", "item_id"]),
        user_items=pd.DataFrame({"user_id": ["ann", "ann", "bob", "cy"], "item_id": list("1342")}),
        user_lists=pd.DataFrame({"user_id": ["bob", "cy", "cy"], "list_id": ["a", "a", "b"]}),
        lists=pd.DataFrame(rows),
        list_attributes=["language"],
    )
    return support.train_run(model, dataset, workdir).workdir


def publish_run(workdir, live):
    return listrec.publish(workdir, to=live, force=True).version


def roll_back(live):
    return listrec.publish(to=live, rollback=True).version


def set_export_time(workdir):
    """Makes the tables of a finished run as new as this call."""
    directory = RunDirectory(workdir)
    directory.write_header(
        dataclasses.replace(directory.read_header(), export=ExportTimes.from_current_time())
    )


def get_served_ids(run, user="ann"):
    return set(run.recommend(user, k=100, include_seen=True, distinct=False).list_id)


def damage_checkpoint(workdir):
    path = next((workdir / "checkpoints" / "final").glob("arrays/data.popularity/0"))
    path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))
