"""The server's Prometheus metrics.

Several workers use prometheus-client's multiprocess mode: each writes its own files in one folder,
and whichever is scraped reports them all.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from bidloop.bidder import Model

_STATUSES = (200, 400, 401, 404, 405, 408, 413, 415, 421, 429, 431, 500, 503, 504)
_EDGES_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)
_PREFIX = "bidloop_serve"


@contextmanager
def shared_by_workers() -> Iterator[None]:
    """Processes that are spawned within this share their metrics."""
    with TemporaryDirectory(prefix="bidloop-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["PROMETHEUS_MULTIPROC_DIR"]


class Metrics:
    def __init__(self, worker: int = 0, workers: int = 1) -> None:
        self._workers, self._registry = workers, CollectorRegistry()
        if workers > 1:
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        own = None if workers > 1 else self._registry
        counter = partial(Counter, namespace=_PREFIX, registry=own)
        gauge = partial(Gauge, namespace=_PREFIX, registry=own, multiprocess_mode="sum")

        def by_worker(name: str, meaning: str) -> Gauge:
            return gauge(name, meaning, ["worker"]).labels(worker)

        responses = counter("responses", "By status.", ["status"])
        self._responses = {status: responses.labels(status) for status in _STATUSES}
        self._seconds = Histogram(
            f"{_PREFIX}_request_seconds",
            "From a request's last byte to its answer, for status 200.",
            buckets=_EDGES_S,
            registry=own,
        )
        self._calls = counter("model_calls", "Batches scored.")
        self._rows = counter("rows", "Rows scored.")
        self._gaps = counter("missing_fields", "Usual or misspelt fields that rows lack.")
        self._gaps_counted = 0
        self._queue = gauge("queue_rows", "Rows that wait.")
        self._version = by_worker("version", "The version in service, or 0.")
        self._age = by_worker("version_age_seconds", "Since the newest event that it learned from.")
        self._in_step = by_worker("in_step", "0 while Kafka is away or `current` is refused.")

    def count_response(self, status: int) -> None:
        self._responses[status].inc()

    def note_delay(self, seconds: float) -> None:
        self._seconds.observe(seconds)

    def count_call(self, rows: int) -> None:
        self._calls.inc()
        self._rows.inc(rows)

    def note_queue(self, rows: int) -> None:
        self._queue.set(rows)

    def note_model(self, model: Model) -> None:
        gaps = sum(list(model.missing_fields.values()))
        self._gaps.inc(max(gaps - self._gaps_counted, 0))
        self._gaps_counted = gaps
        self._in_step.set(model.problem is None)
        if model.ready:
            self._version.set(model.version)
            self._age.set(time.time() - model.manifest.trained_until_time().timestamp())
        else:
            self._age.set(math.nan)

    def all_ready(self) -> bool:
        """Whether every worker has a version: any of them may get the next connection."""
        samples = (sample for family in self._registry.collect() for sample in family.samples)
        ready = [s for s in samples if s.name == f"{_PREFIX}_version" and s.value]
        return len(ready) == self._workers

    def render(self) -> bytes:
        return generate_latest(self._registry)
