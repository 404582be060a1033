"""Writes the archives of the current format. Run it once for each released format.

    format-N.tar.xz             finished runs of each task, their tables (data/) and results (expected.csv)
    format-N-unfinished.tar.xz  runs that were interrupted after a checkpoint, a comparison and a sweep
    format-N-live.tar.xz        live directories and a run, with edits, and their results (expected.json)

The archives of format 1 have only the task recommend_lists, and it had no live directory.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import listrec_jax as listrec
from listrec_jax.storage import checkpoints, files, run_directory

sys.path.append(str(Path(__file__).parents[1]))
import support

RATING_CONFIGS = ["user_knn", "list_knn", "als", "fm", "topic_mf"]
FINISHED_RUNS = [
    *support.FORMAT_2_CONFIGS,
    *(f"recommend_items/{name}" for name in ("lire_plus", "list_knn", "bpr")),
    *(f"complete_lists/{name}" for name in ("lire_plus", "list_knn", "lme")),
    *(f"predict_ratings/{name}" for name in RATING_CONFIGS),
]
UNFINISHED_RUNS = [
    *("bpr", "lme", "lire", "lire_plus", "als", "fm", "topic_mf", "lightgcn", "multicbr"),
    *("recommend_items/lire_plus", "complete_lists/lire_plus", "predict_ratings/als", "predict_ratings/fm"),
]


def make_tables():
    tables = listrec.generate(
        users=60, lists=20, items=40, list_length=6, items_per_user=8, lists_per_user=7
    ).tables
    lists, user_items = tables["lists"], tables["user_items"]
    return tables | {
        "lists": lists.assign(
            recommendable=lists.list_id != "l19",
            owner_id=np.where(lists.list_id.isin(["l17", "l18"]), "u05", ""),
            language=["en", "fr"] * 10,
        ),
        "user_items": user_items.assign(rating=np.random.default_rng(0).integers(1, 6, len(user_items))),
    }


def read_dataset(directory):
    return listrec.read(directory, list_attributes=["language"])


def train_run(name, dataset, workdir, **changes):
    """Trains `name`, which is a config, or a task and a config with a slash between them."""
    task, _, config_name = name.rpartition("/")
    return support.train_run(config_name, dataset, workdir, task=task or "recommend_lists", **changes)


def get_recommendations(run):
    """Returns the results that expected.csv records: for two known queries, and for an unknown one."""
    if run.task == "predict_ratings":
        pairs = {"user_id": ["u01", "u02", "unknown"], "item_id": ["i01", "i02", "i03"]}
        return run.predict(pairs).rename(columns={"item_id": "list_id", "rating": "score"})
    if run.task == "complete_lists":
        results = [run.recommend(lists=["l01", "l02"], k=3, explain=True), run.recommend(items="i01", k=3)]
    else:
        results = [
            run.recommend(["u01", "u02"], k=3, explain=True),
            run.recommend(items="i01", lists="l01", k=3),
        ]
    results = pd.concat(results)
    return results if run.task == "recommend_lists" else results.assign(list_id=results.item_id)


def describe_served_state(workdir):
    """Returns what expected.json records of a run or a live directory."""
    run = listrec.load(workdir)
    catalog = run.lists if run.task == "recommend_lists" else run.items
    return {
        "version": run.version,
        "withdrawn": run.withdrawn,
        "catalog": catalog.to_dict("list"),
        "results": get_recommendations(run).list_id.tolist(),
    }


def write_tables(directory):
    directory.mkdir(parents=True)
    for name, table in make_tables().items():
        table.to_csv(directory / f"{name}.csv", index=False)
    return read_dataset(directory)


def write_finished_runs(directory):
    dataset = write_tables(directory / "data")
    expected = pd.concat(
        get_recommendations(train_run(name, dataset, directory / name)).assign(config=name)
        for name in FINISHED_RUNS
    )
    expected[["config", "list_id", "score"]].to_csv(directory / "expected.csv", index=False)


def write_unfinished_runs(directory):
    dataset = write_tables(directory / "data")

    def interrupt_run(name, workdir, **changes):
        with support.interrupt_after_checkpoint(), contextlib.suppress(KeyboardInterrupt):
            train_run(name, dataset, workdir, train__checkpoint_seconds=0, **changes)

    for name in UNFINISHED_RUNS:
        interrupt_run(name, directory / name)
    for _ in range(4):  # Three rounds, and then the first of the refit.
        interrupt_run("als", directory / "als-refit")
    tables = make_tables()
    earlier = listrec.from_frames(**tables | {"user_lists": tables["user_lists"][::2]})
    parent = train_run("als", earlier, directory / "parent")
    parent.withdraw("l03")
    interrupt_run("als", directory / "als-update", train__init_from=parent.workdir)
    shutil.rmtree(parent.workdir)
    settings = {"report.enabled": False}
    listrec.compare(["glb"], dataset, seeds=[0], workdir=directory / "comparison", settings=settings)
    grid = {"model.l2": [10, 100]}
    listrec.sweep("ease", dataset, grid=grid, workdir=directory / "sweep", settings=settings)


def write_live_directories(directory):
    tables, live = make_tables(), directory / "recommend_lists"

    def publish_tables(name, to, **changed_tables):
        dataset = listrec.from_frames(**tables | changed_tables, list_attributes=["language"])
        with tempfile.TemporaryDirectory() as workdir:
            listrec.publish(train_run(name, dataset, workdir).workdir, to=to, force=True)
        return listrec.load(to)

    run = publish_tables("pif", live)
    run.add_lists(
        {"added": ["i01", "i02", "unknown"], "l01": ["i03"], "l02": ["i04", "i05"], "l19": ["i06"]},
        titles={"added": "Été", "l01": "Replaced by the tables", "l02": "Still edited"},
        descriptions={"added": "Described"},
        owners={"added": "new owner"},
        recommendable={"l02": False},
        attributes={"added": {"language": "de"}, "l01": {"language": None}},
    )
    run.withdraw(["l03", "l04", "not yet known"])
    run.restore("l04")
    lists = tables["lists"].query("list_id != 'l05'")
    lists = lists.assign(title=lists.title.where(lists.list_id != "l01", "From the tables"))
    publish_tables("pif", live, lists=lists).add_lists({"l06": ["i07"]}, titles={"l06": "Edited later"})
    publish_tables("lire_plus", live, lists=lists).add_lists({"last": ["i08", "i09"]})
    for task in ("recommend_items", "complete_lists", "predict_ratings"):
        publish_tables(f"{task}/list_knn", directory / task).withdraw(items="i03")
    run = train_run("pif", listrec.from_frames(**tables), directory / "run")
    run.add_lists({"added": ["i01"]}, titles={"added": "In a run"})
    run.withdraw("l03")

    expected = {path.name: describe_served_state(path) for path in sorted(directory.iterdir())}
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(live, copy, dirs_exist_ok=True)
        for count in (1, 2):
            listrec.publish(to=copy, rollback=True)
            expected[f"rollback {count}"] = describe_served_state(copy)
    files.write_json(directory / "expected.json", expected)


def remove_machine_details(directory):
    """Removes the event files, which are named after the host, and every path."""
    for path in list(directory.rglob("tensorboard")):
        shutil.rmtree(path)
    marker = "arrays/commit_success.txt"
    for path in directory.rglob(marker):
        manifest = checkpoints.read_manifest(path.parents[1])
        files.write_text(path, "")
        manifest["checksums"][marker] = checkpoints.compute_checksum(path)
        checkpoints.write_manifest(path.parents[1], manifest)
    for path in directory.rglob(run_directory.CONFIG_FILENAME):
        path.write_text(path.read_text().replace(f"{directory}/", ""))


if __name__ == "__main__":
    writers = {"": write_finished_runs, "-unfinished": write_unfinished_runs, "-live": write_live_directories}
    for suffix, write_content in writers.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_content(Path(temporary_directory))
            remove_machine_details(Path(temporary_directory))
            archive = Path(__file__).with_name(f"format-{run_directory.FORMAT_VERSION}{suffix}")
            shutil.make_archive(archive, "xztar", temporary_directory)
