"""On the default JAX backend: the tests, whole commands, `implicit`'s code for it, and epochs at scale.

On a GPU, install `implicit[gpu]`. To check the script on a CPU, pass `--scale 1`.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Subprocesses and `implicit` share the GPU.

import als
import jax
import numpy as np
from scale import ONE_EPOCH, generate_tables
from scipy.sparse import csr_matrix
from timing import (
    KEY,
    format_usage,
    make_artifact,
    measure_command,
    parse_options,
    print_header,
    print_row,
    time_call,
    time_interleaved,
)
from training import benchmark_throughput

import listrec_jax as listrec
from listrec_jax._internal.resources import get_cpu_count
from listrec_jax.data import splits
from listrec_jax.data.interactions import Feedback
from listrec_jax.models import registry

TESTED_PACKAGES = ("coverage", "evaluation", "models", "retrieval", "serving", "training")
COMMAND_CONFIGS = ("bpr", "lire", "lire_plus", "als")
BPR_EPOCH_COUNT = 100  # The default of `implicit`.


def run_tests() -> int:
    """Runs the tests of the packages that use a device, and returns pytest's exit status."""
    root = Path(__file__).parents[1]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", str(min(get_cpu_count(), 12))]
    environment = os.environ | {"LISTREC_TEST_PLATFORM": jax.default_backend().replace("gpu", "cuda")}
    paths = [f"tests/{name}" for name in TESTED_PACKAGES]
    return subprocess.run([*command, *paths], cwd=root, env=environment, check=False).returncode


def benchmark_commands(data_directory: Path | None) -> None:
    """Times `listrec train` with an empty compilation cache, on Youshu or else on the demo data."""
    data_flags = [f"--config.data.path={data_directory / 'youshu'}"] if data_directory else []
    print_header("listrec train", "time and host memory", "test AUC", "test Recall@20")
    for name in COMMAND_CONFIGS:
        with tempfile.TemporaryDirectory() as directory:
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{directory}/cache"}
            flags = f"--config={name}", f"--workdir={directory}/run", *data_flags
            usage = format_usage(measure_command("train", *flags, environment=environment))
            metrics = json.loads(Path(directory, "run", "metrics.json").read_bytes())["test"]
            print_row(name, usage, metrics["auc"], metrics["recall@20"])


def benchmark_top_k(dataset: listrec.Dataset, data: Feedback) -> None:
    """Times the top 20 from each library's own ALS model."""
    config = listrec.load_config("als", {"model.epochs": als.SWEEP_COUNT})
    model = registry.build_model(config.model, data)
    run = listrec.Recommender(make_artifact(config, dataset, model, als.fit_als(data, model.config)), Path())
    peer, follows = als.fit_implicit(data, model.config), csr_matrix(data.follows)
    seconds, peer_seconds = time_interleaved(
        functools.partial(run.recommend, all_users=True, k=20),
        functools.partial(peer.recommend, np.arange(data.user_count), follows, N=20),
        repeats=1,
    )
    print_header("users", "lists", "top 20 for all, s", "implicit", "ratio")
    print_row(data.user_count, data.list_count, seconds, peer_seconds, peer_seconds / seconds)


def benchmark_epochs(data: Feedback) -> None:
    print_header(f"{data.user_count:,} users", "initialize, s", "first round of one epoch, s", "second, s")
    for name, settings in ONE_EPOCH.items():
        model = registry.build_model(listrec.load_config(name, settings).model, data)
        initialize = functools.cache(functools.partial(model.init, KEY))
        seconds = time_call(initialize)
        advance = functools.partial(
            model.advance, KEY, jax.device_put(initialize()) if name == "lire" else initialize()
        )
        print_row(name, seconds, time_call(advance), time_call(advance))


if __name__ == "__main__":
    options = parse_options(__doc__, parts=["tests", "commands", "bpr", "als", "epochs"], scale=[100])
    print(jax.devices()[0].device_kind, f"JAX {jax.__version__}", sep=", ", flush=True)
    test_status = run_tests() if "tests" in options.parts else 0
    if "commands" in options.parts:
        benchmark_commands(options.data)
    if {"bpr", "als", "epochs"}.intersection(options.parts):
        dataset = listrec.from_frames(**generate_tables(*options.scale))
        data = splits.build_feedback(dataset)
        if "bpr" in options.parts:
            benchmark_throughput({f"{data.follows.nnz:,} follows": data.follows}, BPR_EPOCH_COUNT)
        if "als" in options.parts:
            als.print_timings("generated", data, [32, 64])
            benchmark_top_k(dataset, data)
        if "epochs" in options.parts:
            benchmark_epochs(splits.split_dataset(dataset, seed=0).train)
    sys.exit(test_status)
