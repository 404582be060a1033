import functools
import os
import secrets
import shutil
import tempfile
from pathlib import Path

import pytest

# These must be set before JAX is imported. Workers and subprocesses inherit one new compilation cache.
os.environ["JAX_PLATFORMS"] = os.environ.get("LISTREC_TEST_PLATFORM", "cpu")
os.environ.pop("LISTREC_STORE", None)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Subprocesses share a GPU with this process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle threads would spin on the other worker's core.
if _OWNS_CACHE := "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="listrec-tests-")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def pytest_unconfigure():
    if _OWNS_CACHE:
        shutil.rmtree(os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)


@pytest.fixture(scope="session")
def get_trained_workdir(tmp_path_factory):
    """A function that returns the directory of a config's run on the small data set, trained once."""
    import support

    @functools.cache
    def train_config(name):
        return support.train_run(name, support.make_small_dataset(), tmp_path_factory.mktemp(name)).workdir

    return train_config


@pytest.fixture(scope="session")
def make_tiny_run(tmp_path_factory):
    """A function that returns a new copy of a run on `tiny_runs.TABLES[name]`, as if it was trained now."""
    import tiny_runs

    @functools.cache
    def train_once(name, model):
        return tiny_runs.train_tiny_run(name, model, tmp_path_factory.mktemp("tiny"))

    def copy_trained_run(name="first", model="pif"):
        workdir = shutil.copytree(train_once(name, model), tmp_path_factory.mktemp(name) / "run")
        tiny_runs.set_export_time(workdir)
        return workdir

    return copy_trained_run


@pytest.fixture
def copy_run(tmp_path):
    """A function that copies a run directory, so that stored edits do not reach the tests that share it."""

    def copy_directory(workdir):
        return shutil.copytree(workdir, Path(tempfile.mkdtemp(dir=tmp_path), "run"))

    return copy_directory


@pytest.fixture
def cli(capsys):
    """A function that runs `listrec` in this process, and returns its exit status, stdout and stderr."""
    from listrec_jax.cli import main

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture(autouse=True)
def clear_custom_metrics():
    from listrec_jax.evaluation import metric_registry

    yield
    metric_registry.CUSTOM_METRICS.clear()


@pytest.fixture(scope="session")
def postgresql():
    import servers

    with servers.run_postgresql() as server:
        yield server


@pytest.fixture
def database(postgresql):
    """The URL of an empty database."""
    return postgresql.create_database()


@pytest.fixture(scope="session")
def s3_environment():
    import servers

    with servers.run_s3_server() as environment:
        yield environment


@pytest.fixture
def bucket(s3_environment, monkeypatch):
    """The URL of an empty prefix, with the server's endpoint and keys in the environment."""
    import servers

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{servers.BUCKET}/{secrets.token_hex(4)}"
