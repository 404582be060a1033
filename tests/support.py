"""Data and helper functions that several test files use."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from scipy.sparse import issparse

import listrec_jax as listrec
from listrec_jax._internal import csr, parallel
from listrec_jax.config.overrides import expand_key
from listrec_jax.data import splits
from listrec_jax.evaluation.evaluator import Evaluator
from listrec_jax.experiments import fitting
from listrec_jax.models import operations, registry
from listrec_jax.retrieval.masks import Mask
from listrec_jax.storage import checkpoints

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
REAL = Path(os.environ.get("LISTREC_DATA", ROOT.parent / "shared" / "data"))
needs_real_data = pytest.mark.skipif(
    not REAL.is_dir(), reason="set LISTREC_DATA to a directory with the real data sets"
)

FORMAT_2_CONFIGS = [
    "glb", "ppop", "pif", "bpr", "lme", "lire", "lire_uniform", "lire_dcg", "ind_credit", "max_credit",
    "decay_credit", "lire_plus", "user_knn", "list_knn", "als", "tfidf", "fm", "topic_mf", "lightgcn", "ease",
    "multicbr",
]  # fmt: skip
CONFIGS = [*FORMAT_2_CONFIGS, "gf_cf"]
SMALL = {
    "users": 300,
    "lists": 120,
    "items": 900,
    "list_length": 14,
    "items_per_user": 15,
    "lists_per_user": 10,
}
SMALL_FLAGS = [f"--config.data.generated.{name}={value}" for name, value in SMALL.items()]
QUICK = {"model.dim": 12, "model.rank": 24, "model.topics": 12, "eval.topics": 12, "report.enabled": False}
PRIVATE, OWNED, OWNER = "l007", "l011", "u005"


@functools.cache
def make_small_tables():
    """Returns synthetic tables in which one followed list is private and one has an owner."""
    tables = dict(listrec.generate(**SMALL).tables)
    lists = tables["lists"].assign(recommendable=True, owner_id="")
    lists.loc[lists.list_id == PRIVATE, ["title", "recommendable"]] = "My secret shelf", False
    lists.loc[lists.list_id == OWNED, "owner_id"] = OWNER
    return tables | {"lists": lists}


@functools.cache
def make_small_dataset():
    return listrec.from_frames(**make_small_tables())


def make_config(name, **changes):
    """Returns a config with a small model. In `changes`, model__dim stands for model.dim."""
    config = listrec.blend(["ease", "pif", "als"]) if name == "blend" else name
    config = listrec.load_config(config, {"task": changes.pop("task")} if "task" in changes else {})
    settings = {key: value for key, value in QUICK.items() if expand_key(config, key)}
    settings["train.rounds"] = min(config.train.rounds, 3)
    settings |= {keyword.replace("__", "."): value for keyword, value in changes.items()}
    return listrec.load_config(config, settings)


def train_run(name, data, workdir, **changes):
    return listrec.train(make_config(name, **changes), data, workdir=workdir)


def fit_model(config, dataset):
    """Returns the model, its best state and that state's validation metrics. It writes no run."""
    split = splits.split_dataset(dataset, seed=0)
    model = registry.build_model(config.model, split.train)
    validation = fitting.make_validation(model, config, Evaluator(split, dataset.catalog, config))
    *_, train_state = fitting.run_rounds(model, config, config.train.rounds, validation)
    return model, train_state.best_state, train_state.best_metrics


def compute_all_scores(model, state, histories):
    """Returns the [users, lists] scores that `rank_lists` computes."""
    scores = np.zeros(histories.lists.shape)
    mask = Mask(np.ones(model.data.list_count, bool), csr.make_empty(*scores.shape))
    operations.rank_lists(
        model, model.prepare_state(parallel.copy_to_host(state)), histories, mask, 1, scores.__setitem__
    )
    return scores


def to_dense(matrix):
    return matrix.toarray() if issparse(matrix) else np.asarray(matrix)


def get_ordered_items(data, index):
    row = data.item_positions[[index]]
    return row.indices[np.argsort(row.data)].tolist()


def run_python(*arguments, wait=True, **environment):
    """Runs an interpreter that can import this module. Returns its output, or the process if not `wait`."""
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    if not wait:
        return process
    try:
        output, errors = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def interrupt_after_checkpoint():
    """Returns a context in which saving a checkpoint succeeds and then raises KeyboardInterrupt."""
    save_checkpoint = checkpoints.save_checkpoint

    def save_and_interrupt(directory, checkpoint):
        save_checkpoint(directory, checkpoint)
        if directory.name != "record":  # A run cannot resume from its record, so each attempt rewrites it.
            raise KeyboardInterrupt

    return mock.patch.object(checkpoints, "save_checkpoint", save_and_interrupt)


@contextlib.contextmanager
def disallow_implicit_transfers():
    """Applies to every thread, whereas `jax.transfer_guard` would miss the worker threads."""
    previous_guard = jax.config.jax_transfer_guard
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        yield
    finally:
        jax.config.update("jax_transfer_guard", previous_guard or "allow")


def stop_after_one_round(workdir):
    """Leaves an unfinished run of bpr on the small data."""
    with interrupt_after_checkpoint(), pytest.raises(KeyboardInterrupt):
        train_run("bpr", make_small_dataset(), workdir, train__checkpoint_seconds=0)


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Makes writes beyond `byte_count` fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def post_json(run, endpoint, body):
    """Returns the body of the response of the HTTP application, which is called in this process."""
    from fastapi.testclient import TestClient

    from listrec_jax.serving.http.access import AccessPolicy
    from listrec_jax.serving.http.app import create_app

    client = TestClient(create_app(run, AccessPolicy.from_address("127.0.0.1", None)), "http://127.0.0.1")
    return client.post(f"/v1/{endpoint}", json=body).json()
