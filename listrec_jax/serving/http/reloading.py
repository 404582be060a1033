"""Keeps a worker's model current."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from listrec_jax._internal.logs import logger
from listrec_jax.errors import ListrecError
from listrec_jax.serving.http.metrics import Metrics
from listrec_jax.serving.recommender import Recommender
from listrec_jax.storage.live_directory import LiveDirectory
from listrec_jax.storage.log_store import LogError

POLL_SECONDS = 0.25
RETRY_SECONDS, STORAGE_RETRY_SECONDS = 30, 2


class Reloader:
    """Loads each published model in a background thread. A model that cannot be loaded replaces nothing."""

    def __init__(self, recommender: Recommender, metrics: Metrics) -> None:
        self._recommender = recommender
        self._metrics = metrics
        self._failure: tuple[int | None, float] | None = None  # The version, and when to retry it.
        self._warm_up()

    @contextlib.contextmanager
    def run_in_background(self) -> Iterator[None]:
        has_stopped = threading.Event()

        def poll_until_stopped() -> None:
            while not has_stopped.wait(POLL_SECONDS):
                self._reload_model()
                with contextlib.suppress(Exception):  # Requests report the error.
                    self._warm_up()

        threading.Thread(target=poll_until_stopped, name="listrec-reloader", daemon=True).start()
        try:
            yield
        finally:
            has_stopped.set()

    def _reload_model(self) -> None:
        version = None
        with contextlib.suppress(ListrecError, OSError):  # `reload` raises the same error.
            version = (
                self._recommender.version and LiveDirectory(self._recommender.workdir).read_current_version()
            )
            if version == self._recommender.version:
                return
        if self._failure and self._failure[0] == version and time.monotonic() < self._failure[1]:
            return
        try:
            if self._recommender.reload():
                self._metrics.reloads.labels("success").inc()
                logger.info("loaded version %d", self._recommender.version)
        except Exception as error:  # A plugin's model can raise anything, and the thread must go on.
            delay = STORAGE_RETRY_SECONDS if isinstance(error, LogError | OSError) else RETRY_SECONDS
            self._failure = version, time.monotonic() + delay
            self._metrics.reloads.labels("failure").inc()
            logger.error("still serving version %s: %s", self._recommender.version, error)

    def _warm_up(self) -> None:
        self._metrics.model_version.set(self._recommender.version or 0)
        self._metrics.model_age.set(time.time() - (self._recommender.exported_at or math.nan))
        self._recommender.warm_up()
