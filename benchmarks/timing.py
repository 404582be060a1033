"""Shared by the benchmarks: interleaved timing, peak memory, table output and briefly trained models."""

import argparse
import concurrent.futures
import contextlib
import logging
import multiprocessing
import statistics
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import jax
import psutil
from ml_collections import ConfigDict

import listrec_jax as listrec
from listrec_jax._internal import csr, parallel
from listrec_jax.data import splits
from listrec_jax.models import registry
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.types import PyTree

type Usage = dict[str, float]  # "seconds" and "GiB"

KEY = jax.random.PRNGKey(0)
warnings.filterwarnings("ignore", module="implicit")
logging.getLogger("listrec").setLevel(logging.ERROR)


def parse_options(description: str | None, **defaults: Sequence[str] | Sequence[int]) -> argparse.Namespace:
    """Returns `--data`, and a flag of one or more values for each of `defaults`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="the directory with youshu and the other real data sets")
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", nargs="+", default=default, type=type(default[0]))
    return parser.parse_args()


def time_call(function: Callable[[], object]) -> float:
    """Returns the seconds that `function` takes, including any device work behind its result."""
    start_time = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start_time


def time_interleaved(*functions: Callable[[], object], repeats: int = 5) -> list[float]:
    """Returns the median warm seconds of each function. Calls alternate, to spread the noise evenly."""
    rounds = [[time_call(function) for function in functions] for _ in range(repeats + 1)]
    return [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]


@contextlib.contextmanager
def track_peak_memory(process_id: int | None = None) -> Iterator[Usage]:
    """Yields a dict that receives the block's `seconds` and the peak resident `GiB`, sampled every 10 ms."""
    process, has_ended, usage = psutil.Process(process_id), threading.Event(), {"GiB": 0.0}

    def poll_memory() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while True:
                usage["GiB"] = max(usage["GiB"], process.memory_info().rss / 2**30)
                if has_ended.wait(0.01):
                    return

    thread, start_time = threading.Thread(target=poll_memory), time.perf_counter()
    thread.start()
    try:
        yield usage
    finally:
        usage["seconds"] = time.perf_counter() - start_time
        has_ended.set()
        thread.join()


def format_usage(usage: Mapping[str, float]) -> str:
    return f"{usage['seconds']:.3g} s, {usage['GiB']:.2f} GiB"


def measure_call(function: Callable[[], object]) -> Usage:
    with track_peak_memory() as usage:
        jax.block_until_ready(function())
    return usage


def measure_command(*arguments: str, environment: Mapping[str, str] | None = None) -> Usage:
    """Runs `listrec` with `arguments` in a new process. Raises `RuntimeError` if it fails."""
    command = [sys.executable, "-m", "listrec_jax.cli", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=environment)
    with track_peak_memory(process.pid) as usage:
        _, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"listrec {' '.join(arguments)} failed: {errors.decode()}")
    return usage


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Runs `function` in a new process, so that its peak memory is its own."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_row(*cells: object) -> None:
    """Prints one row of a Markdown table."""

    def format_cell(cell: object) -> str:
        return format(cell, ".3g" if cell < 1000 else ",.0f") if isinstance(cell, float) else str(cell)

    print(f"| {' | '.join(map(format_cell, cells))} |", flush=True)


def print_header(*column_names: str) -> None:
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def train_one_round(
    name: str, dataset: listrec.Dataset, settings: dict[str, object] | None = None
) -> ModelArtifact:
    """Returns the config `name` after one round on all data, for timing what follows training."""
    config = listrec.load_config(name, settings)
    model = registry.build_model(config.model, splits.build_feedback(dataset))
    state, _ = model.advance(KEY, model.init(KEY))
    return make_artifact(config, dataset, model, state)


def make_artifact(
    config: ConfigDict, dataset: listrec.Dataset, model: listrec.Model, state: PyTree
) -> ModelArtifact:
    return ModelArtifact(
        settings=config.model.to_dict(),
        state=parallel.copy_to_host(model.strip_optimizer_state(state)),
        data=model.data,
        unseen_items=csr.make_empty(*model.data.consumed.shape),
        unseen_lists=csr.make_empty(*model.data.follows.shape),
        catalog=dataset.catalog,
        metrics={"model": config.label},
    )
