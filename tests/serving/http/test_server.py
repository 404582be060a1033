"""`listrec serve` in real processes, on loopback."""

import contextlib
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest
import support
from prometheus_client.parser import text_string_to_metric_families
from tiny_runs import FIRST_IDS, damage_checkpoint, publish_run

from listrec_jax.storage import live_directory

pytestmark = pytest.mark.xdist_group("tiny")

TIMEOUT_SECONDS = 120
SECOND_IDS = FIRST_IDS | {"new", "d"}


@pytest.fixture
def live(make_tiny_run, tmp_path):
    publish_run(make_tiny_run(), tmp_path / "live")
    return tmp_path / "live"


@contextlib.contextmanager
def start_server(workdir, *flags):
    """Yields the process and a client that opens a connection for each request, so it reaches any worker."""
    arguments = "-m", "listrec_jax.cli", "serve", f"--workdir={workdir}", "--port=0", *flags
    with support.run_python(
        *arguments, wait=False, LISTREC_TOKEN="secret", TMPDIR=str(workdir.parent)
    ) as process:
        try:
            url = next(
                match[1] for line in process.stderr if (match := re.search(r"^serving .* on (\S+)", line))
            )
            headers = {"Authorization": "Bearer secret", "Connection": "close"}
            with httpx2.Client(
                base_url=url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False
            ) as client:
                yield process, client
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def request_list_ids(client):
    response = client.post("/v1/recommend", json={"users": "ann"}).raise_for_status()
    return frozenset(row["list_id"] for row in response.json()["results"])


def read_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


def is_refusing_connections(client):
    with socket.socket() as connection:
        return connection.connect_ex((client.base_url.host, client.base_url.port)) != 0


def test_two_workers_answer_every_request_across_twenty_publications(live, make_tiny_run):
    workdirs = make_tiny_run("first"), make_tiny_run("with_new")
    has_finished = threading.Event()

    def send_requests():
        results = []
        while not has_finished.wait(0.005):
            results.append(request_list_ids(client))
        return results

    with start_server(live, "--workers=2") as (process, client), ThreadPoolExecutor(3) as pool:
        client.delete("/v1/lists/b").raise_for_status()
        loads = [pool.submit(send_requests) for _ in range(3)]
        try:
            for index in range(20):
                version = publish_run(workdirs[index % 2], live)
                wait_until(lambda version=version: client.get("/healthz").json()["version"] == version)
        finally:
            has_finished.set()
        results = [result for load in loads for result in load.result()]
        assert set(results) == {frozenset(FIRST_IDS - {"b"}), frozenset(SECOND_IDS - {"b"})}
        assert read_metric(client, "listrec_requests_total", endpoint="recommend", status="200") == len(
            results
        )

        workers = psutil.Process(process.pid).children()
        process.kill()  # The workers must not keep the port.
        try:
            wait_until(lambda: is_refusing_connections(client))
        finally:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()


def test_damaged_run_sigkill_and_graceful_shutdown(live, make_tiny_run, monkeypatch):
    """The scenarios share two servers, because starting one takes seconds."""
    copy_run = live_directory._copy_run

    def copy_and_damage(source, target):
        artifact = copy_run(source, target)
        damage_checkpoint(target)
        return artifact

    with start_server(live) as (process, client):
        with monkeypatch.context() as patch:
            patch.setattr(live_directory, "_copy_run", copy_and_damage)
            publish_run(make_tiny_run("with_new"), live)
        wait_until(lambda: read_metric(client, "listrec_reloads_total", outcome="failure"))
        assert (request_list_ids(client), read_metric(client, "listrec_model_version")) == (FIRST_IDS, 1)
        publish_run(make_tiny_run("with_new"), live)
        wait_until(lambda: request_list_ids(client) == SECOND_IDS)

        client.put("/v1/lists/x", json={"items": [1]}).raise_for_status()
        client.delete("/v1/lists/a").raise_for_status()
        process.kill()

    with start_server(live) as (process, client):
        assert request_list_ids(client) == SECOND_IDS - {"a"} | {"x"}

        address = client.base_url.host, client.base_url.port
        with (
            socket.create_connection(address, TIMEOUT_SECONDS) as connection,
            connection.makefile("rb") as reader,
        ):
            connection.sendall(
                b"POST /v1/recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
                b"Content-Length: 2\r\nExpect: 100-continue\r\n\r\n"
            )
            assert reader.readline().startswith(b"HTTP/1.1 100")
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_refusing_connections(client))
            connection.sendall(b"{}")
            assert b"HTTP/1.1 200" in reader.read()
        assert (process.communicate(timeout=TIMEOUT_SECONDS), process.returncode) == (("", ""), 0)
