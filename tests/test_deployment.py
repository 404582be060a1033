"""Runs the commands of the production guide's section on several machines, against real servers."""

import contextlib
import itertools
import os
import re
import shlex
import threading
import time

import httpx2
import pytest
import servers
import support

import listrec_jax as listrec

pytestmark = pytest.mark.xdist_group("servers")

GUIDE = (support.ROOT / "docs" / "guides" / "production.md").read_text("utf-8")
FIRST_NIGHT, SERVE, NEXT_NIGHT = re.findall(r"^```console\n(.*?)^```", GUIDE, re.S | re.M)


def parse_commands(block):
    return [shlex.split(os.path.expandvars(line))[1:] for line in block.splitlines()]


class Server:
    def __init__(self, directory, cleanup):
        directory.mkdir()
        with contextlib.chdir(directory):
            self.process = support.run_python(
                "-m", "listrec_jax.cli", *parse_commands(SERVE)[0], wait=False, TMPDIR=str(directory)
            )
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.kill)
        port = next(
            match[1] for line in self.process.stderr if (match := re.match(r"serving .*:(\d+)$", line))
        )
        threading.Thread(target=self.process.stderr.read, daemon=True).start()
        self.client = httpx2.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": "Bearer token"},
            trust_env=False,
            timeout=60,
        )
        self.is_killed = False

    def post_json(self, endpoint, **body):
        """Returns None if the server was killed."""
        try:
            return self.client.post(f"/v1/{endpoint}", json=body)
        except httpx2.TransportError:
            assert self.is_killed
            return None

    def kill_process(self):
        self.is_killed = True
        self.process.kill()


def test_no_write_is_lost_and_no_read_fails(postgresql, bucket, cli, tmp_path, monkeypatch):
    environment = {
        "TABLES": postgresql.create_database(),
        "LISTREC_STORE": postgresql.create_database(),
        "BUCKET": bucket,
        "PORT": "0",
        "LISTREC_TOKEN": "token",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    servers.write_tables(environment["TABLES"], support.make_small_tables())

    def run_commands(block):
        for command in parse_commands(block):
            status, _, errors = cli(*command, *["--config.report.enabled=false"] * (command[0] == "train"))
            assert status == 0, errors

    run_commands(FIRST_NIGHT)
    acknowledged, read_statuses, write_statuses, has_ended = [], [], set(), threading.Event()

    def send_requests():
        for index in itertools.takewhile(lambda _: not has_ended.wait(0.03), itertools.count()):
            server = running[index % 2]
            if response := server.post_json("recommend", users="u001"):
                read_statuses.append(response.status_code)
            # The site's tables never get these users, and only a dislike outlasts later tables.
            event = {"user_id": f"new{index}", "kind": "dislike", "list_id": f"l{index % 100:03}"}
            if response := server.post_json("events", events=[event]):
                write_statuses.add(response.status_code)
                acknowledged.extend([event] * (response.status_code == 204))

    with contextlib.ExitStack() as cleanup:
        running = [Server(tmp_path / name, cleanup) for name in ("first", "second")]
        (client := threading.Thread(target=send_requests)).start()
        cleanup.callback(client.join)
        cleanup.callback(has_ended.set)
        for night in range(10):
            monkeypatch.setenv("NIGHT", str(night))
            run_commands(NEXT_NIGHT)
            assert running[night % 2].client.delete(f"/v1/lists/l11{night}").status_code == 204
            if night == 3:
                running[0].kill_process()
                running[0] = Server(tmp_path / "third", cleanup)
            if night == 6:
                postgresql.stop_process()
                try:
                    servers.wait_until(lambda: 503 in write_statuses)
                    time.sleep(2)
                finally:
                    postgresql.start_process()
        assert client.is_alive()
        has_ended.set()
        client.join()
        time.sleep(1)

        assert set(read_statuses) == {200} and write_statuses == {204, 503} and len(acknowledged) > 50
        for server in running:
            servers.wait_until(
                lambda server=server: (
                    server.client.get("/healthz").json() == {"status": "ok", "model": "pif", "version": 11}
                )
            )
            for event in acknowledged:
                response = server.post_json(
                    "recommend", users=event["user_id"], allow=[event["list_id"], "l100"], distinct=False
                )
                assert [row["list_id"] for row in response.json()["results"]] == ["l100"]
            assert not server.post_json("recommend", allow=[f"l11{night}" for night in range(10)]).json()[
                "results"
            ]
    assert len(listrec.load(f"{bucket}/live").withdrawn) == 10
