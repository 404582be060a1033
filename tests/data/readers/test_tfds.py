"""Downloads, from a server on loopback."""

import dataclasses
import functools
import hashlib
import http.server
import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.data.readers import fetching, sources


@dataclasses.dataclass
class Site:
    directory: Path
    failures: list[str] = dataclasses.field(default_factory=list)  # one for each of the next requests
    is_closed: threading.Event = dataclasses.field(default_factory=threading.Event)


class RequestHandler(http.server.SimpleHTTPRequestHandler):
    def __init__(self, site, *arguments):
        self.site = site
        super().__init__(*arguments, directory=site.directory)

    def do_GET(self):
        if not self.site.failures:
            return super().do_GET()
        failure = self.site.failures.pop()
        if failure == "rate limit":
            return self.send_error(429)
        if failure != "no response":
            body = b"\n<!DOCTYPE html>\t<p>Sign in</p>\n" if failure == "html" else b"0\t0\n"
            self.send_response(200)
            self.send_header("Content-Length", str(len(body) + (failure != "html")))
            self.end_headers()
            self.wfile.write(body)
        if failure in ("no response", "stalled body"):
            self.site.is_closed.wait()


def compute_checksum(path):
    return path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    resolve_address = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve_address(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A directory in the bundle layout, served as youshu with checksums and as netease without."""
    pytest.importorskip("tensorflow_datasets")
    site = Site(tmp_path / "site")
    listrec.export(site.directory, support.make_small_dataset())
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(RequestHandler, site))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/"
    checksums = {name: compute_checksum(site.directory / name) for name in sources.SOURCES["youshu"].files}
    monkeypatch.setitem(sources.SOURCES, "youshu", sources.Source(url, checksums, "Synthetic."))
    monkeypatch.setitem(
        sources.SOURCES, "netease", sources.Source(url, dict.fromkeys(checksums), "Synthetic.")
    )
    monkeypatch.setattr(sources, "_STACK_EXCHANGE_URL", url)
    monkeypatch.setattr(fetching, "BACKOFF_SECONDS", 0)
    yield site
    site.is_closed.set()
    server.shutdown()
    server.server_close()


def test_download_equals_the_directory_and_is_cached(site, tmp_path, cli):
    expected = listrec.read(site.directory)
    site.failures += ["rate limit"] * 2
    exit_code, output, _ = cli(
        "inspect", "--config.data.name=youshu", f"--config.data.cache={tmp_path}/cache"
    )
    assert exit_code == 0 and output.startswith("Counts")
    shutil.rmtree(site.directory)
    cached = listrec.download("youshu", tmp_path / "cache")
    assert (cached.fingerprint, cached.notes) == (expected.fingerprint, expected.notes)
    assert cached.is_research_layout


def test_stack_exchange_download_equals_the_dump(site, tmp_path):
    py7zr = pytest.importorskip("py7zr")
    dump = support.CASES / "stack-exchange-2025"
    with py7zr.SevenZipFile(site.directory / "keys.stackexchange.com.7z", "w") as archive:
        archive.write(dump / "Posts.xml", "Posts.xml")
    dataset = listrec.download("stack_exchange/keys", tmp_path / "cache")
    assert dataset.fingerprint == listrec.read(dump).fingerprint
    assert not dataset.is_research_layout


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("no response", "timed out"),
        ("stalled body", "timed out"),
        ("truncated body", "IncompleteRead"),
        ("rate limit", "429"),
        ("html", "HTML page"),
    ],
)
def test_failed_download_is_an_error_and_is_not_cached(site, tmp_path, monkeypatch, failure, message):
    site.failures += [failure] * 10
    with monkeypatch.context() as patch, pytest.raises(ListrecError, match=f"could not download.*{message}"):
        patch.setattr(fetching, "TIMEOUT_SECONDS", 0.2 if message == "timed out" else 30)
        listrec.download("netease", tmp_path / "cache")
    site.failures.clear()
    assert (
        listrec.download("netease", tmp_path / "cache").fingerprint
        == listrec.read(site.directory).fingerprint
    )


def test_checksum_mismatch_is_an_error(site, tmp_path):
    (site.directory / "user_item.txt").write_text("0\t0\n")
    with pytest.raises(ListrecError, match="checksum"):
        listrec.download("youshu", tmp_path / "cache")


def test_offline_error_names_the_files_and_the_manual_directory(site, tmp_path):
    files = site.directory.rename(tmp_path / "files")
    with pytest.raises(ListrecError, match="user_bundle_tune") as error:
        listrec.download("youshu", tmp_path / "cache")
    shutil.copytree(files, str(error.value).partition("put them in ")[2].partition(":\n")[0])
    assert listrec.download("youshu", tmp_path / "cache").fingerprint == listrec.read(files).fingerprint


def test_download_without_tfds_is_an_error_that_names_the_python_version(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ListrecError, match=r"Python 3\.14"):
        listrec.download("youshu", tmp_path)


@pytest.mark.parametrize(
    ("site_name", "file_name"),
    [
        ("stackoverflow", "stackoverflow.com-Posts.7z"),
        ("stackoverflow.com", "stackoverflow.com-Posts.7z"),
        ("pt.stackoverflow", "pt.stackoverflow.com.7z"),
        ("mathoverflow", "mathoverflow.net.7z"),
        ("meta.askubuntu", "meta.askubuntu.com.7z"),
        ("stackapps", "stackapps.com.7z"),
        ("unix.meta", "unix.meta.stackexchange.com.7z"),
    ],
)
def test_stack_exchange_file_name(site_name, file_name):
    assert list(sources.make_stack_exchange_source(site_name).files) == [file_name]


@support.needs_real_data
@pytest.mark.parametrize("name", ["youshu", "spotify"])
def test_pinned_checksums_match_the_real_files(name):
    checksums = sources.SOURCES[name].files
    assert checksums == {file: compute_checksum(support.REAL / name / file) for file in checksums}
