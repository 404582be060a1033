"""Runs of every released format serve the same results, and resume."""

import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import support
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
    # The second call continues from a format 2 checkpoint.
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
