"""Prometheus metrics. Several workers share theirs through files in PROMETHEUS_MULTIPROC_DIR."""

import dataclasses
import functools
import secrets
from collections.abc import Iterator
from pathlib import Path

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from listrec_jax.serving.results import ResultTable

_ANSWERS = "listrec_answers"
_DURATION_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


@dataclasses.dataclass
class _FileNamer:
    """Names this worker's files. If they are removed, a new name makes the library create them again."""

    directory: Path
    name: str = ""

    def __call__(self) -> str:
        if not (self.name and (self.directory / self.name).exists()):
            self.name = secrets.token_hex(8)
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.directory / self.name).touch()
        return self.name


class Metrics:
    """The metrics of one worker.

    Args:
        shared_directory: Where all workers write their values, or None if there is one worker.
    """

    def __init__(self, shared_directory: str | None = None) -> None:
        if shared_directory is not None:
            prometheus.values.ValueClass = prometheus.values.MultiProcessValue(
                _FileNamer(Path(shared_directory))
            )
        self._registry = registry = prometheus.CollectorRegistry()
        requests = prometheus.Counter(
            "listrec_requests", "Answered requests.", ["endpoint", "status"], registry=registry
        )
        durations = prometheus.Histogram(
            "listrec_request_duration_seconds",
            "Time from the request's headers to the start of the response.",
            ["endpoint"],
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        self._get_request_counter = functools.cache(requests.labels)
        self._get_duration_histogram = functools.cache(durations.labels)
        self.reloads = prometheus.Counter(
            "listrec_reloads", "Attempts of a worker to load another model.", ["outcome"], registry=registry
        )
        for outcome in ("success", "failure"):
            self.reloads.labels(outcome)
        self.model_version = prometheus.Gauge(
            "listrec_model_version",
            "The version in the live directory that was loaded last, or 0 for a run.",
            multiprocess_mode="mostrecent",
            registry=registry,
        )
        self.model_age = prometheus.Gauge(
            "listrec_model_age_seconds",
            "The time since the tables of the model were exported.",
            multiprocess_mode="mostrecent",
            registry=registry,
        )
        answers = prometheus.Counter(
            _ANSWERS, "Queries of `recommend` that got results.", ["source"], registry=registry
        )
        self._answer_counters = {source: answers.labels(source) for source in ("model", "popular")}
        if shared_directory is not None:
            self._registry = prometheus.CollectorRegistry()
            MultiProcessCollector(self._registry, shared_directory)

    def record_request(self, endpoint: str, status: int, seconds: float) -> None:
        self._get_request_counter(endpoint, status).inc()
        self._get_duration_histogram(endpoint).observe(seconds)

    def record_answers(self, table: ResultTable) -> None:
        """Counts each query once, by its first result."""
        ranks, sources = table.columns["rank"].tolist(), table.columns["source"].tolist()
        for rank, source in zip(ranks, sources, strict=True):
            if rank == ranks[0]:
                self._answer_counters[source].inc()

    def collect(self) -> Iterator[prometheus.Metric]:
        """Yields the metrics of all workers, and the fraction that derives from them."""
        yield from (metrics := list(self._registry.collect()))
        samples = (sample for metric in metrics for sample in metric.samples)
        counts = {
            sample.labels["source"]: sample.value for sample in samples if sample.name == f"{_ANSWERS}_total"
        }
        fraction = counts.get("popular", 0) / max(sum(counts.values()), 1)
        yield GaugeMetricFamily("listrec_fallback_fraction", "Of the answers since the start.", fraction)

    def render_text(self) -> bytes:
        """Returns the values of all workers in the text format."""
        return prometheus.generate_latest(self)
