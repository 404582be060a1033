"""`listrec serve` in real processes, on loopback."""

import contextlib
import re
import shutil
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

from listrec_jax.storage import version_stores

pytestmark = pytest.mark.xdist_group("tiny")

TIMEOUT_SECONDS = 120
SECOND_IDS = FIRST_IDS | {"new", "d"}


@pytest.fixture
def live(make_tiny_run, tmp_path):
    publish_run(make_tiny_run(), tmp_path / "live")
    return tmp_path / "live"


@contextlib.contextmanager
def start_server(workdir, *flags, program=("-m", "listrec_jax.cli")):
    """Yields the process and a client that opens a connection for each request, so it reaches any worker."""
    arguments = *program, "serve", f"--workdir={workdir}", "--port=0", *flags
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
    copy_run = version_stores._copy_run

    def copy_and_damage(source, target, erasures):
        artifact = copy_run(source, target, erasures)
        damage_checkpoint(target)
        return artifact

    with start_server(live) as (process, client):
        with monkeypatch.context() as patch:
            patch.setattr(version_stores, "_copy_run", copy_and_damage)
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


LIMITED_SERVER = """
import resource, sys
from listrec_jax.cli import main
from listrec_jax.serving.http import protocol

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
protocol.REQUEST_TIMEOUT_SECONDS = 2
main(sys.argv[1:])
"""
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
PARTIAL_POST = (
    b"POST /v1/recommend HTTP/1.1\r\nHost: localhost\r\n"
    b"Content-Type: application/json\r\nContent-Length: 2\r\n\r\n{"
)


def open_connection(client, data=b""):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), TIMEOUT_SECONDS)
    connection.sendall(data)
    return connection


def read_until_closed(connection):
    with connection, contextlib.suppress(ConnectionError):
        return b"".join(iter(lambda: connection.recv(2**16), b""))
    return b""


def test_idle_partial_and_oversized_requests_hold_nothing(live):
    with start_server(live, program=("-c", LIMITED_SERVER)) as (_, client):
        client.get("/healthz").raise_for_status()
        for data in (b"", HEALTH_REQUEST[:20], PARTIAL_POST, HEALTH_REQUEST):
            connections = [open_connection(client, data) for _ in range(260)]
            client.get("/healthz").raise_for_status()
            for connection in connections:
                if data == HEALTH_REQUEST:
                    connection.close()
                else:
                    assert read_until_closed(connection) == b""
        with open_connection(client, HEALTH_REQUEST) as connection:
            time.sleep(5.5)  # Longer than the request timeout, and than uvicorn's default keep-alive.
            connection.sendall(HEALTH_REQUEST[:-2] + b"Connection: close\r\n\r\n")
            assert read_until_closed(connection).count(b"HTTP/1.1 200") == 2
        with (
            pytest.raises(ConnectionError),
            open_connection(client, HEALTH_REQUEST[:-2] + b"X: ") as connection,
        ):
            connection.sendall(b"x" * 40 * 2**20)


def test_workers_recreate_their_metrics_and_refuse_connections_after_sigterm(live):
    with start_server(live, "--workers=2") as (process, client):
        request_list_ids(client)
        (metrics_directory,) = live.parent.glob("listrec-metrics-*")
        shutil.rmtree(metrics_directory, ignore_errors=True)
        request_list_ids(client)
        assert read_metric(client, "listrec_requests_total", endpoint="recommend", status="200") == 1
        wait_until(
            lambda: len(list(metrics_directory.glob("counter_*"))) == 2 or not request_list_ids(client)
        )

        connection = open_connection(client, HEALTH_REQUEST)
        connection.recv(2**16)
        connection.sendall(PARTIAL_POST)
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: is_refusing_connections(client))
        connection.sendall(b"}")
        assert b'"results"' in read_until_closed(connection)
