"""Training on simulated CPU devices, and in several processes on the loopback interface."""

import os
import signal
import socket
import time

import jax
import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax.storage import run_directory

pytestmark = pytest.mark.skipif(os.environ["JAX_PLATFORMS"] != "cpu", reason="it simulates CPU devices")

FEW_EPOCHS = {"model__epochs": 5}  # Collective operations are slow when the devices are on one core.
CHANGES = {"bpr": {}, "lme": FEW_EPOCHS, "lire": FEW_EPOCHS, "lire_plus": {"refit": False}, "max_credit": {}}
USER_COUNT = 299  # It is divisible by no device count.
TRAINING_SCRIPT = f"""
import sys, pathlib, support
from listrec_jax._internal import parallel

parallel.MIN_DEVICE_CELLS = 2000
directory = pathlib.Path(sys.argv[1])
for name, changes in {CHANGES}.items():
    run = support.train_run(name, support.make_small_dataset(), directory / name, **changes)
    run.recommend(run.users[:{USER_COUNT}]).to_parquet(directory / (name + ".parquet"))
support.train_run("bpr", support.make_small_dataset(), directory / "started on one")
support.stop_after_one_round(directory / "started on several")
"""


def assert_same_state(workdir, expected_workdir):
    state, expected_state = (
        run_directory.load_finished_artifact(path).state for path in (workdir, expected_workdir)
    )
    for (path, leaf), expected in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(expected_state), strict=True
    ):
        np.testing.assert_allclose(
            support.to_dense(leaf), support.to_dense(expected), atol=2e-3, err_msg=str(path)
        )


def test_result_does_not_depend_on_the_device_count(tmp_path, get_trained_workdir):
    support.stop_after_one_round(tmp_path / "started on one")
    support.run_python("-c", TRAINING_SCRIPT, tmp_path, JAX_NUM_CPU_DEVICES="4")
    support.train_run("bpr", support.make_small_dataset(), tmp_path / "started on several")
    for resumed_name in ("started on one", "started on several"):
        assert_same_state(tmp_path / resumed_name, get_trained_workdir("bpr"))
    for name, changes in CHANGES.items():
        single_device_run = support.train_run(
            name, support.make_small_dataset(), tmp_path / "one" / name, **changes
        )
        assert_same_state(tmp_path / name, single_device_run.workdir)
        expected_lists = pd.read_parquet(tmp_path / f"{name}.parquet").list_id
        for run in (listrec.load(tmp_path / name), single_device_run):
            assert (run.recommend(run.users[:USER_COUNT]).list_id == expected_lists).mean() > 0.99, name


HOST_CHANGES = {"train__rounds": 12, "train__patience": 12, "model__epochs": 2}
HOST_SCRIPT = f"""
import sys, support

workdir, port, index = sys.argv[1:]
support.train_run(
    "lire", support.make_small_dataset(), workdir, **{HOST_CHANGES}, train__checkpoint_seconds=0,
    hosts__enabled=True, hosts__coordinator="127.0.0.1:" + port, hosts__count=2, hosts__index=index,
    hosts__timeout=10,
)
"""


@pytest.fixture
def start_hosts():
    """Returns a function that starts the leader and one other host. All are killed after the test."""
    processes = []

    def start_two_hosts(workdir):
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        processes.extend(
            support.run_python("-c", HOST_SCRIPT, workdir, port, index, wait=False) for index in (0, 1)
        )
        return processes[-2:]

    yield start_two_hosts
    for process in processes:
        process.kill()
        process.communicate()


def wait_for_checkpoint(workdir, leader):
    deadline = time.monotonic() + 120
    while not list(workdir.glob("checkpoints/*[0-9]")):
        assert leader.poll() is None, leader.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_two_hosts_resume_after_one_is_terminated(tmp_path, start_hosts):
    leader, follower = start_hosts(tmp_path / "two")
    wait_for_checkpoint(tmp_path / "two", leader)
    follower.terminate()
    assert follower.wait(timeout=90) == -signal.SIGTERM
    leader.communicate(timeout=90)
    assert leader.returncode != 0
    for host in start_hosts(tmp_path / "two"):
        _, errors = host.communicate(timeout=120)
        assert host.returncode == 0, errors
    support.train_run("lire", support.make_small_dataset(), tmp_path / "one", **HOST_CHANGES)
    assert_same_state(tmp_path / "two", tmp_path / "one")


@pytest.mark.xdist_group("servers")
def test_two_hosts_share_only_a_bucket(bucket, start_hosts, tmp_path):
    for host in start_hosts(bucket):
        _, errors = host.communicate(timeout=120)
        assert host.returncode == 0, errors
    expected = support.train_run("lire", support.make_small_dataset(), tmp_path / "one", **HOST_CHANGES)
    for actual_leaf, expected_leaf in zip(
        *(jax.tree.leaves(run.params) for run in (listrec.load(bucket), expected)), strict=True
    ):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-3)
