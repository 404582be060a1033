"""Fetches and verifies the files of a public data set. No other data module uses the network."""

import hashlib
import shutil
from pathlib import Path

import tqdm

from listrec_jax.data.readers.sources import Source
from listrec_jax.errors import ListrecError

TIMEOUT_SECONDS = 20.0
BACKOFF_SECONDS = 1.0
_RETRY_COUNT = 5
_RETRY_STATUSES = (429, 500, 502, 503, 504)
_MAX_RETRY_AFTER_SECONDS = 60
_CHUNK_SIZE = 2**16


def fetch_files(source: Source, output_directory: Path, manual_directory: Path) -> None:
    """Writes the files of `source` to `output_directory`. A file in `manual_directory` is not downloaded."""
    for name, checksum in source.files.items():
        url, path, manual_path = source.url + name, output_directory / name, manual_directory / name
        if manual_path.exists():
            shutil.copyfile(manual_path, path)
        else:
            try:
                _download_file(url, path)
            except OSError as error:
                all_urls = "".join(f"\n  {source.url}{file_name}" for file_name in source.files)
                raise ListrecError(
                    f"could not download {url} ({error}). "
                    f"Fetch these and put them in {manual_directory}:{all_urls}"
                ) from error
        if checksum is not None and _compute_checksum(path) != checksum:
            origin = manual_path if manual_path.exists() else url
            raise ListrecError(f"{origin} does not have the expected checksum, so it was not used")


def _download_file(url: str, path: Path) -> None:
    """Raises `OSError` on failure. TFDS's downloader has no timeout, and caches error pages."""
    import requests

    retry = requests.adapters.Retry(
        total=_RETRY_COUNT,
        connect=1,
        read=1,
        backoff_factor=BACKOFF_SECONDS,
        status_forcelist=_RETRY_STATUSES,
        retry_after_max=_MAX_RETRY_AFTER_SECONDS,
    )
    with requests.Session() as session, path.open("w+b") as file:
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        with session.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
            response.raise_for_status()
            size = int(response.headers.get("Content-Length", 0))
            with tqdm.tqdm.wrapattr(file, "write", total=size, desc=path.name, disable=None) as output:
                for chunk in response.iter_content(_CHUNK_SIZE):
                    output.write(chunk)
        file.seek(0)
        if file.read(_CHUNK_SIZE).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise OSError("the server returned an HTML page")


def _compute_checksum(path: Path) -> tuple[int, str]:
    with path.open("rb") as file:
        return path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest()
