"""Measures `listrec serve` on loopback against Cornac's server and an empty FastAPI endpoint, and edits."""

import collections
import contextlib
import functools
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from timing import parse_options, print_header, print_row, time_call, train_one_round

import listrec_jax as listrec
from listrec_jax.storage.run_directory import RunDirectory, RunHeader

type Load = tuple[int, Sequence[bytes]]  # A port, and the requests to send to it.

K = 10
CONNECTION_COUNT = 4
WARMUP_SECONDS = 2
STARTUP_TIMEOUT_SECONDS = 120
BRIEF_TRAINING = {"lire_plus": {"model.steps": 5}, "bpr": {"model.epochs": 5, "model.dim": 64}}

EMPTY_SERVER = """
import sys, fastapi, uvicorn
app = fastapi.FastAPI()
@app.get("/")
async def get_nothing():
    return {}
uvicorn.run(app, port=int(sys.argv[1]), log_level="warning")
"""
CORNAC_TRAINING = """
import json, sys, cornac
data = cornac.data.Dataset.from_uir([(*pair, 1.0) for pair in json.load(sys.stdin)])
cornac.models.BPR(k=64, max_iter=5).fit(data).save(sys.argv[1], save_trainset=True)
"""


def generate_large_dataset() -> listrec.Dataset:
    return listrec.generate(users=20_000, lists=100_000, list_length=37, items_per_user=17).dataset()


def save_run(name: str, get_dataset: Callable[[], listrec.Dataset], workdir: Path) -> Path:
    """Saves `name` after a few steps, unless `workdir` has a run. Further training changes no timing."""
    if not workdir.exists():
        directory = RunDirectory(workdir)
        directory.save_artifact(train_one_round(name, get_dataset(), BRIEF_TRAINING[name]))
        directory.write_header(RunHeader({}, finished=True))
    return workdir


@contextlib.contextmanager
def start_server(*arguments: str, **environment: str) -> Iterator[tuple[int, psutil.Process]]:
    """Runs a command in which PORT stands for a free port, and yields the port and the process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [argument.replace("PORT", str(port)) for argument in arguments]
    output = subprocess.DEVNULL
    with subprocess.Popen(command, env=os.environ | environment, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while not is_listening(port):
                assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.1)
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()


def is_listening(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def encode_request(path: str, body: object = None) -> bytes:
    if body is None:
        return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    content = json.dumps(body)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode()


def send_requests(port: int, requests: Sequence[bytes], seconds: float) -> list[float]:
    """Returns the latencies on one connection. An HTTP library would cost more than some of the servers."""
    latencies, deadline, connection = [], time.perf_counter() + seconds, None
    for request in itertools.cycle(requests):
        start_time = time.perf_counter()
        if start_time > deadline:
            break
        connection = connection or socket.create_connection(("127.0.0.1", port))
        connection.sendall(request)
        head, _, content = connection.recv(2**16).partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        length = int(re.findall(rb"(?i)content-length: (\d+)", head)[0])
        if len(content) < length:
            connection.recv(length - len(content), socket.MSG_WAITALL)
        latencies.append(time.perf_counter() - start_time)
        if b"connection: close" in head.lower():
            connection = connection.close()
    if connection:
        connection.close()
    return latencies


def measure_load(servers: Mapping[str, Load], seconds: int) -> None:
    """The servers alternate each second. A connection sends its next request as soon as it has a response."""
    latencies = collections.defaultdict(list)
    with ThreadPoolExecutor(CONNECTION_COUNT) as pool:
        for second, (label, (port, requests)) in itertools.product(
            range(-WARMUP_SECONDS, seconds), servers.items()
        ):
            shards = [requests[index::CONNECTION_COUNT] for index in range(CONNECTION_COUNT)]
            results = list(pool.map(functools.partial(send_requests, port, seconds=1), shards))
            latencies[label] += itertools.chain(*results) if second >= 0 else ()
    for label, values in latencies.items():
        median, p99 = 1000 * np.percentile(values, [50, 99])
        print_row(label, len(values) / seconds, median, p99, p99 / median)


@contextlib.contextmanager
def start_listrec(
    workdir: Path, user_ids: Sequence[str], worker_count: int
) -> Iterator[tuple[Load, psutil.Process]]:
    user_ids = np.random.default_rng(0).permutation(user_ids).tolist()
    requests = [encode_request("/v1/recommend", {"users": user_id, "k": K}) for user_id in user_ids]
    flags = f"--workdir={workdir}", "--port=PORT", f"--workers={worker_count}"
    with start_server(sys.executable, "-m", "listrec_jax.cli", "serve", *flags) as (port, server):
        send_requests(port, [encode_request("/healthz")], 0.01)  # Waits for the first worker.
        yield (port, requests), server


def measure_listrec(label: str, workdir: Path, worker_count: int, seconds: int) -> str:
    """Prints the throughput, and returns a description of the memory use."""
    label = f"{label}, {worker_count} workers"
    with start_listrec(workdir, listrec.load(workdir).users, worker_count) as (load, server):
        measure_load({label: load}, seconds)
        usages = [process.memory_full_info() for process in (server, *server.children())]
    return (
        f"{label}: {sum(usage.pss for usage in usages) / 2**20:.0f} MiB PSS; "
        f"by process, unshared: {', '.join(f'{usage.uss / 2**20:.0f}' for usage in usages)}"
    )


def compare_with_cornac(dataset: listrec.Dataset, workdir: Path, python: str, seconds: int) -> None:
    """BPR on the same follows, in Cornac's Flask application under each suitable gunicorn worker class."""
    user_ids = dataset.catalog.users.ids.take(dataset.follows.users).to_pylist()
    list_ids = dataset.catalog.lists.ids.take(dataset.follows.targets).to_pylist()
    paths = [f"/recommend?uid={user_id}&k={K}&remove_seen=true" for user_id in dict.fromkeys(user_ids)]
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        pairs = json.dumps(list(zip(user_ids, list_ids, strict=True))).encode()
        subprocess.run(
            [python, "-c", CORNAC_TRAINING, directory], input=pairs, check=True, capture_output=True
        )
        environment = {
            "MODEL_PATH": f"{directory}/BPR",
            "MODEL_CLASS": "cornac.models.BPR",
            "HOME": directory,
            "OMP_NUM_THREADS": "1",  # With more threads than free cores, Cornac is over ten times slower.
            "OPENBLAS_NUM_THREADS": "1",
        }
        servers = {"BPR on Youshu": stack.enter_context(start_listrec(workdir, sorted(set(user_ids)), 1))[0]}
        for worker_class in ("sync", "gthread"):
            flags = "--bind=127.0.0.1:PORT", f"--worker-class={worker_class}", "cornac.serving.app:app"
            port, _ = stack.enter_context(start_server(python, "-m", "gunicorn", *flags, **environment))
            servers[f"Cornac BPR, gunicorn {worker_class}"] = port, list(map(encode_request, paths))
        measure_load(servers, seconds)


def measure_edits(label: str, workdir: Path, stored_counts: Sequence[int] = (0, 5000)) -> None:
    """Times one edit, and a load, after `stored_counts` lists were added and half as many withdrawn."""
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        run = listrec.load(shutil.copytree(workdir, Path(directory, "run")))
        item_ids = run.items.item_id.to_numpy()
        for count in stored_counts:
            run.add_lists({f"added-{index}": generator.choice(item_ids, 30) for index in range(count)})
            run.withdraw(run.lists.list_id[:count:2])
            seconds = collections.defaultdict(list)
            for index in range(3):
                list_id, items = f"timed-{count}-{index}", generator.choice(item_ids, 30)
                seconds["add"].append(time_call(lambda: run.add_lists({list_id: items})))  # noqa: B023
                seconds["withdraw"].append(time_call(lambda: run.withdraw(list_id)))  # noqa: B023
            load_seconds = time_call(lambda: listrec.load(run.workdir))
            print_row(
                label, count, *(1000 * np.median(times) for times in seconds.values()), 1000 * load_seconds
            )


def main() -> None:
    options = parse_options(
        __doc__,
        parts=["youshu", "cornac", "empty", "large", "edits"],
        workers=[1, 2],
        seconds=[10],
        cornac_python=[sys.executable],
        runs=["runs/http-benchmark"],  # Trained runs are kept here.
    )
    (seconds,), workdirs, memory_lines = options.seconds, {}, []
    if options.data and {"youshu", "cornac"} & set(options.parts):
        youshu = listrec.read(options.data / "youshu")
    if options.data and "youshu" in options.parts:
        workdirs["Youshu"] = save_run("lire_plus", lambda: youshu, Path(options.runs[0], "youshu"))
    if "large" in options.parts:
        workdirs["100,000 lists"] = save_run(
            "lire_plus", generate_large_dataset, Path(options.runs[0], "large")
        )

    print_header("server", "requests/s", "median, ms", "p99, ms", "p99 ÷ median")
    for label, workdir in workdirs.items():
        memory_lines += [measure_listrec(label, workdir, count, seconds) for count in options.workers]
    if options.data and "cornac" in options.parts:
        bpr_workdir = save_run("bpr", lambda: youshu, Path(options.runs[0], "bpr"))
        compare_with_cornac(youshu, bpr_workdir, options.cornac_python[0], seconds)
    if "empty" in options.parts:
        with start_server(sys.executable, "-c", EMPTY_SERVER, "PORT") as (port, _):
            measure_load(
                {"empty FastAPI endpoint": (port, [encode_request("/")] * CONNECTION_COUNT)}, seconds
            )
    print("", *memory_lines, sep="\n")
    if "edits" in options.parts:
        print_header("data", "stored additions", "add_lists, ms", "withdraw, ms", "load, ms")
        for label, workdir in workdirs.items():
            measure_edits(label, workdir)


if __name__ == "__main__":
    main()
