"""Starts PostgreSQL and SeaweedFS, an S3 server, on loopback."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psycopg
import pytest

PASSWORD = "s3cret-pa55word"
BUCKET = "tests"


def require_program(name, package):
    if (path := shutil.which(name)) is None:
        assert not os.environ.get("LISTREC_REQUIRE_SERVERS"), f"{name} is not on PATH"
        pytest.skip(f"{name} is not on PATH; install {package}, for example from conda-forge")
    return Path(path)


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def wait_until(condition, timeout=60):
    """Returns the seconds until `condition` was true. An `OSError` or a database error counts as false."""
    start_time = time.monotonic()
    while True:
        with contextlib.suppress(OSError, psycopg.Error):
            if condition():
                return time.monotonic() - start_time
        assert time.monotonic() - start_time < timeout, "the condition did not become true"
        time.sleep(0.02)


class Postgresql:
    """It requires a password. PostgreSQL refuses to run as root, so root starts it as nobody."""

    def __init__(self):
        self.programs, (self.port,) = require_program("initdb", "postgresql").parent, find_free_ports(1)
        self.directory = Path(tempfile.mkdtemp(prefix="listrec-postgresql-"))
        self.options = {
            "user": "nobody" if os.geteuid() == 0 else None,
            "cwd": self.directory,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        (self.directory / "password").write_text(PASSWORD)
        if self.options["user"]:
            shutil.chown(self.directory, "nobody")
        flags = [
            "-D",
            "data",
            "-U",
            "site",
            "--pwfile=password",
            "-A",
            "scram-sha-256",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run([self.programs / "initdb", *flags], check=True, **self.options)
        self.start_process()

    def get_url(self, database="postgres"):
        return f"postgresql://site:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def start_process(self):
        flags = ["-D", "data", "-p", str(self.port), "-h", "127.0.0.1", "-k", ""]
        self.process = subprocess.Popen([self.programs / "postgres", *flags], **self.options)
        wait_until(lambda: psycopg.connect(self.get_url()).close() or True)

    def stop_process(self):
        """Stops without a checkpoint, as a crash would."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def create_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)


@contextlib.contextmanager
def run_postgresql():
    server = Postgresql()
    try:
        yield server
    finally:
        server.stop_process()
        shutil.rmtree(server.directory)


@contextlib.contextmanager
def run_s3_server():
    """Yields the environment of its clients. With an endpoint and keys, they ask no metadata address."""
    program, ports = require_program("weed", "seaweedfs"), find_free_ports(8)
    names = [
        f"{service}.port{suffix}"
        for service in ("s3", "filer", "master", "volume")
        for suffix in ("", ".grpc")
    ]
    with tempfile.TemporaryDirectory(prefix="listrec-s3-") as directory:
        identity = {
            "name": "site",
            "credentials": [{"accessKey": "site", "secretKey": PASSWORD}],
            "actions": ["Admin"],
        }
        Path(directory, "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
        flags += [f"-{service}.localSocket={directory}/{service}.sock" for service in ("s3", "filer")]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        flags += [
            "-dir=.",
            "-s3",
            "-s3.config=s3.json",
            "-master.volumeSizeLimitMB=512",
            "-volume.max=32",
            "-volume.minFreeSpace=0",
        ]
        process = subprocess.Popen(
            [program, "server", *flags], cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            wait_until(
                lambda: (
                    opener.open(
                        urllib.request.Request(
                            f"http://127.0.0.1:{ports[2]}/buckets/{BUCKET}/", method="POST"
                        )
                    ).close()
                    or True
                )
            )
            wait_until(lambda: opener.open(f"http://127.0.0.1:{ports[0]}/status").close() or True)
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
                "AWS_ACCESS_KEY_ID": "site",
                "AWS_SECRET_ACCESS_KEY": PASSWORD,
                "AWS_REGION": "us-east-1",
                "NO_PROXY": "127.0.0.1,localhost",
            }
        finally:
            process.kill()
            process.wait()


def write_tables(url, tables):
    """Replaces the tables in the database `url` by the frames `tables`."""
    import sqlalchemy as sa

    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        for name, table in tables.items():
            table.to_sql(name, connection, index=False, if_exists="replace")
