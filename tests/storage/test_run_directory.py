"""Run directories: damage, a full disk, and forked processes."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.storage import checkpoints, files, run_directory
from listrec_jax.storage.checkpoints import Checkpoint
from listrec_jax.storage.finished_run import FinishedRun


@pytest.fixture
def workdir(get_trained_workdir, tmp_path):
    return shutil.copytree(get_trained_workdir("bpr"), tmp_path / "run")


def test_plain_orbax_restores_a_finished_run(workdir):
    arrays = ocp.StandardCheckpointer().restore(workdir / "checkpoints" / "final" / "arrays")
    artifact = run_directory.load_finished_artifact(workdir)
    assert "params" in arrays
    np.testing.assert_array_equal(arrays["data"]["follows"]["indices"], artifact.data.follows.indices)
    assert arrays["catalog"]["users"]["ids"]["utf8"].tobytes().startswith(b"u000u001")


def test_damage_to_any_file_is_a_clear_error(workdir):
    checkpoint_files = [path for path in (workdir / "checkpoints").rglob("*") if path.is_file()]
    for path in [workdir / "run.json", *checkpoint_files]:
        content = path.read_bytes()
        path.write_bytes(content[:-2] + b"\x01\x02")
        with pytest.raises(ListrecError, match="damaged"):
            (FinishedRun.load if "record" in path.parts else listrec.load)(workdir)
        path.write_bytes(content)


@pytest.mark.parametrize("content", ["[]", "{}", "null", '{"format": "2", "data": {}, "finished": true}'])
@pytest.mark.parametrize("filename", ["run.json", "checkpoints/final/manifest.json"])
def test_json_of_the_wrong_shape_is_a_clear_error(workdir, filename, content):
    (workdir / filename).write_text(content)
    with pytest.raises(ListrecError, match="damaged"):
        listrec.load(workdir)


def test_loading_a_missing_directory_does_not_create_it(tmp_path):
    with pytest.raises(ListrecError, match="not a run"):
        listrec.load(tmp_path / "mistyped")
    assert not (tmp_path / "mistyped").exists()


def test_unregistered_model_name_is_rejected(workdir):
    directory = run_directory.RunDirectory(workdir).final_checkpoint
    manifest = checkpoints.read_manifest(directory)
    manifest["metadata"]["model"]["name"] = "os.system"
    checkpoints.write_manifest(directory, manifest)
    with pytest.raises(ListrecError, match="unknown model"):
        listrec.load(workdir)


def test_newer_format_is_rejected(workdir):
    files.write_json(workdir / "run.json", {"format": run_directory.FORMAT_VERSION + 1})
    with pytest.raises(ListrecError, match="upgrade"):
        listrec.load(workdir)


def test_last_checkpoint_survives_a_full_disk(tmp_path):
    directory = run_directory.RunDirectory(tmp_path)
    directory.save_round_checkpoint(Checkpoint({"state": np.arange(3)}, {"member": "glb"}))
    with support.limit_file_size(2**20), pytest.raises(ListrecError, match="could not write"):
        directory.save_round_checkpoint(Checkpoint({"state": np.arange(2**19)}, {}))
    assert directory.load_round_checkpoint({"name": "glb"}).tree["state"].tolist() == [0, 1, 2]
    assert not list(tmp_path.rglob("*.partial"))


FORKING_SCRIPT = """
import multiprocessing, sys, support
import listrec_jax as listrec

def run_in_fork(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join(100)
    process.kill()
    assert process.exitcode == 0, process.exitcode

def recommend(workdir):
    run = listrec.load(workdir)
    print(len(run.recommend(run.users[0], k=2)), flush=True)

def train(workdir):
    try:
        print(support.train_run("glb", support.CASES / "bookclub", workdir).metrics["model"], flush=True)
    except listrec.ListrecError as error:
        print(error, flush=True)

format_1_run, output_directory = sys.argv[1:]
run_in_fork(train, output_directory + "/child")  # JAX has not started yet.
listrec.load(format_1_run)
train(output_directory + "/parent")
listrec.load(output_directory + "/parent")
run_in_fork(recommend, format_1_run)
run_in_fork(recommend, output_directory + "/parent")
run_in_fork(train, output_directory + "/late_child")
"""


def test_forked_process_loads_and_either_trains_or_raises(tmp_path):
    shutil.unpack_archive(support.ROOT / "tests" / "runs" / "format-1.zip", tmp_path / "format-1")
    output = support.run_python("-c", FORKING_SCRIPT, tmp_path / "format-1" / "lire", tmp_path).splitlines()
    assert output[:4] == ["glb", "glb", "2", "2"]
    assert "forked" in output[4]
