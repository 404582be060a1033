"""Runs of every released format serve the same results, and resume."""

import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import support
from runs import make
from runs.make import get_recommendations

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.experiments import fitting
from listrec_jax.storage import files, run_directory

ARCHIVE_DIRECTORY = support.ROOT / "tests" / "runs"
FINISHED_RUN_NAMES = [
    path.name for path in zipfile.Path(ARCHIVE_DIRECTORY / "format-1.zip").iterdir() if path.is_dir()
]
NO_REPORT = {"report.enabled": False}


@pytest.fixture(scope="module")
def format_1_directory(tmp_path_factory):
    """The unpacked format 1 archives. A test copies what it modifies."""
    directory = tmp_path_factory.mktemp("format-1")
    shutil.unpack_archive(ARCHIVE_DIRECTORY / "format-1.zip", directory / "finished")
    shutil.unpack_archive(ARCHIVE_DIRECTORY / "format-1-unfinished.zip", directory / "unfinished")
    return directory


@pytest.fixture(scope="module")
def dataset(format_1_directory):
    return listrec.read(format_1_directory / "unfinished" / "data")


@pytest.fixture(scope="module")
def finished_dataset(format_1_directory):
    return listrec.read(format_1_directory / "unfinished" / "finished-data")


@pytest.mark.parametrize("name", FINISHED_RUN_NAMES)
def test_same_command_loads_a_finished_run_with_the_same_results(format_1_directory, finished_dataset, name):
    workdir = format_1_directory / "finished" / name
    run = support.train_run(name, finished_dataset, workdir)
    expected = pd.read_csv(workdir.parent / "expected.csv").query("config == @name")
    results = get_recommendations(run)
    assert results.list_id.tolist() == expected.list_id.tolist()
    np.testing.assert_allclose(results.score, expected.score, rtol=1e-3, atol=1e-4)
    assert run.metrics == files.read_json(workdir / "metrics.json")
    assert files.read_json(workdir / "run.json")["format"] == 1
    assert listrec.load_config(workdir / "config.json").label == name


@pytest.mark.parametrize("changes", [{"model__dim": 5}, {"model__batch_size": 7}, {"refit": False}])
def test_other_settings_are_rejected(format_1_directory, finished_dataset, changes):
    with pytest.raises(ListrecError, match="other settings"):
        support.train_run("bpr", finished_dataset, format_1_directory / "finished" / "bpr", **changes)


@pytest.mark.parametrize(
    "name", ["bpr", "lme", "lire", "lire_plus", "als", "als-refit", "fm", "topic_mf", "lightgcn"]
)
def test_unfinished_run_resumes(format_1_directory, dataset, tmp_path, name):
    workdir = shutil.copytree(format_1_directory / "unfinished" / name, tmp_path / name)
    (manifest_path,) = workdir.glob("checkpoints/*/manifest.json")
    notes = files.read_json(manifest_path)["notes"]
    expected_curve = (notes["metrics"] or notes)["curve"]
    config_name = name.removesuffix("-refit")
    # The second call continues from a checkpoint of the current format.
    with support.interrupt_after_checkpoint(), pytest.raises(KeyboardInterrupt):
        support.train_run(config_name, dataset, workdir, train__checkpoint_seconds=0)
    run = support.train_run(config_name, dataset, workdir)
    assert run.metrics["curve"][: len(expected_curve)] == expected_curve
    assert files.read_json(workdir / "run.json")["format"] == run_directory.FORMAT_VERSION
    assert get_recommendations(listrec.load(workdir)).equals(get_recommendations(run))


def test_comparison_and_sweep_resume(format_1_directory, dataset, tmp_path, monkeypatch):
    comparison, sweep = (
        shutil.copytree(format_1_directory / "unfinished" / name, tmp_path / name)
        for name in ("comparison", "sweep")
    )
    expected_results, expected_trials = (
        pd.read_csv(comparison / "results.csv"),
        pd.read_csv(sweep / "trials.csv"),
    )
    monkeypatch.delattr(fitting, "run_rounds")
    listrec.compare(["glb"], dataset, seeds=[0], workdir=comparison, settings=NO_REPORT)
    listrec.sweep("ease", dataset, grid={"model.l2": [10, 100]}, workdir=sweep, settings=NO_REPORT)
    results = pd.read_csv(comparison / "results.csv")
    pd.testing.assert_frame_equal(results[expected_results.columns], expected_results)
    pd.testing.assert_frame_equal(pd.read_csv(sweep / "trials.csv"), expected_trials)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"name": "w"', '"name": "x"'), ('"name": "places"', '"name": "x"'), ('"0_0"', '"0_9"'), ("notes", "x")],
)
def test_changed_manifest_is_a_clear_error(format_1_directory, tmp_path, old, new):
    workdir = shutil.copytree(format_1_directory / "finished" / "bpr", tmp_path / "run")
    manifest = workdir / "checkpoints" / "final" / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(ListrecError, match="damaged"):
        listrec.load(workdir)


def test_saved_config_keeps_its_meaning(format_1_directory, tmp_path):
    path = format_1_directory / "finished" / "glb" / "config.json"
    with pytest.raises(ListrecError, match="does not name that data"):
        listrec.train(path, workdir=tmp_path / "run")

    demo_config = files.read_json(path) | {"report": {"enabled": True, "samples": True}}
    files.write_json(tmp_path / "config.json", demo_config)
    assert listrec.load_config(tmp_path / "config.json").report.samples is None


@pytest.fixture(scope="module")
def format_2_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-2")
    for suffix in ("", "-unfinished", "-live"):
        shutil.unpack_archive(
            ARCHIVE_DIRECTORY / f"format-2{suffix}.tar.xz", directory / f"runs{suffix}", filter="data"
        )
    return directory


@pytest.fixture(scope="module")
def format_2_dataset(format_2_directory):
    return make.read_dataset(format_2_directory / "runs" / "data")


@pytest.mark.parametrize("name", make.FINISHED_RUNS)
def test_finished_format_2_run_gives_the_same_results(format_2_directory, format_2_dataset, name):
    workdir = format_2_directory / "runs" / name
    results = get_recommendations(make.train_run(name, format_2_dataset, workdir))
    expected = pd.read_csv(format_2_directory / "runs" / "expected.csv").query("config == @name")
    assert results.list_id.tolist() == expected.list_id.tolist()
    np.testing.assert_allclose(results.score, expected.score, rtol=1e-3, atol=1e-4)
    assert files.read_json(workdir / "run.json")["format"] == 2


@pytest.mark.parametrize("name", [*make.UNFINISHED_RUNS, "als-refit", "als-update"])
def test_unfinished_format_2_run_resumes(format_2_directory, format_2_dataset, tmp_path, name):
    workdir = shutil.copytree(format_2_directory / "runs-unfinished" / name, tmp_path / "run")
    metadata = files.read_json(max(workdir.glob("checkpoints/0*/manifest.json")))["metadata"]
    expected_curve, changes = (metadata["metrics"] or metadata)["curve"], {}
    if name == "als-update":
        changes = {"train__init_from": tmp_path / "parent"}
        config = files.read_json(workdir / "config.json")
        config["train"]["init_from"] = str(tmp_path / "parent")
        files.write_json(workdir / "config.json", config)
    run = make.train_run(name.partition("-")[0], format_2_dataset, workdir, **changes)
    assert run.metrics["curve"][: len(expected_curve)] == expected_curve
    assert run.withdrawn == (["l03"] if changes else [])
    listrec.publish(workdir, to=tmp_path / "live", force=True)
    assert get_recommendations(listrec.load(tmp_path / "live")).equals(get_recommendations(run))


def test_format_2_comparison_and_sweep_resume(format_2_directory, format_2_dataset, monkeypatch):
    monkeypatch.delattr(fitting, "run_rounds")
    comparison, sweep = (format_2_directory / "runs-unfinished" / name for name in ("comparison", "sweep"))
    expected = pd.read_csv(comparison / "results.csv"), pd.read_csv(sweep / "trials.csv")
    listrec.compare(["glb"], format_2_dataset, seeds=[0], workdir=comparison, settings=NO_REPORT)
    listrec.sweep("ease", format_2_dataset, grid={"model.l2": [10, 100]}, workdir=sweep, settings=NO_REPORT)
    pd.testing.assert_frame_equal(pd.read_csv(comparison / "results.csv"), expected[0])
    pd.testing.assert_frame_equal(pd.read_csv(sweep / "trials.csv"), expected[1])


@pytest.mark.parametrize(
    "name", ["run", "recommend_lists", "recommend_items", "complete_lists", "predict_ratings"]
)
def test_format_2_edits_apply_before_and_after_the_first_write(format_2_directory, tmp_path, name):
    workdir = shutil.copytree(format_2_directory / "runs-live" / name, tmp_path / name)
    expected = files.read_json(format_2_directory / "runs-live" / "expected.json")
    if name == "recommend_lists":  # Format 2 let edits change the item statistics with which Lire+ scores.
        expected[name]["results"] = get_recommendations(listrec.load(workdir)).list_id.tolist()
    content = (workdir / "edits.sqlite").read_bytes()
    assert make.describe_served_state(workdir) == expected[name]
    assert (workdir / "edits.sqlite").read_bytes() == content
    run = listrec.load(workdir)
    for edit in (run.withdraw, run.restore):
        edit("any list")
    assert make.describe_served_state(workdir) == expected[name]
    for count in (1, 2) if name == "recommend_lists" else ():
        listrec.publish(to=workdir, rollback=True)
        assert make.describe_served_state(workdir) == expected[f"rollback {count}"]


def test_format_2_live_directory_keeps_its_restrictions_through_a_night(format_2_directory, tmp_path):
    live = shutil.copytree(format_2_directory / "runs-live" / "recommend_lists", tmp_path / "live")
    tables = make.make_tables()
    lists = tables["lists"].drop(columns="recommendable").query("list_id not in ('l05', 'l07')")
    dataset = listrec.from_frames(**tables | {"lists": lists}, list_attributes=["language"])
    listrec.publish(make.train_run("pif", dataset, tmp_path / "run").workdir, to=live, force=True)
    lists = listrec.load(live).lists.set_index("list_id")
    assert set(lists.index[~lists.recommendable]) == {"l02", "l03", "l05", "l07", "l19"}
    assert (lists.title["added"], lists.title["l06"]) == ("Été", "Edited later")
