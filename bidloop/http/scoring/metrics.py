"""The server's Prometheus metrics, in memory that its workers share.

Each worker writes its own cells, and whichever one is scraped reports them all.
"""

import time
from bisect import bisect_left
from collections.abc import Iterator
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from bidloop.bidder import Model

_STATUSES = (200, 400, 401, 404, 405, 413, 415, 421, 429, 431, 500, 503, 504)
_EDGES_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0)
_SECONDS, _CALLS, _ROWS, _GAPS, _QUEUE, _VERSION, _TRAINED_UNTIL, _IN_STEP, _FIRST_STATUS = range(9)
_STATUS_CELLS = {status: _FIRST_STATUS + at for at, status in enumerate(_STATUSES)}
_FIRST_BUCKET = _FIRST_STATUS + len(_STATUSES)
_WIDTH = _FIRST_BUCKET + len(_EDGES_S) + 1


def shared_cells(workers: int) -> Any:
    return RawArray("d", workers * _WIDTH)


class Metrics:
    def __init__(self, cells: Any, worker: int) -> None:
        self._all = np.frombuffer(cells).reshape(-1, _WIDTH)
        self._own: Any = self._all[worker].data  # a memoryview is quicker by the cell

    def count_response(self, status: int, arrived: float | None) -> None:
        self._own[_STATUS_CELLS[status]] += 1
        if status == 200 and arrived:
            seconds = time.monotonic() - arrived
            self._own[_SECONDS] += seconds
            self._own[_FIRST_BUCKET + bisect_left(_EDGES_S, seconds)] += 1

    def count_call(self, rows: int) -> None:
        self._own[_CALLS] += 1
        self._own[_ROWS] += rows

    def note_queue(self, rows: int) -> None:
        self._own[_QUEUE] = rows

    def note_model(self, model: Model) -> None:
        self._own[_IN_STEP] = model.problem is None
        self._own[_GAPS] = sum(list(model.missing_fields.values()))
        if model.ready:
            self._own[_VERSION] = model.version
            self._own[_TRAINED_UNTIL] = model.manifest.trained_until_time().timestamp()

    def all_ready(self) -> bool:
        """Whether every worker has a version: any of them may get the next connection."""
        return bool(self._all[:, _VERSION].all())

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        total = self._all.sum(axis=0)
        responses = CounterMetricFamily("bidloop_serve_responses", "By status.", labels=["status"])
        for status, cell in _STATUS_CELLS.items():
            responses.add_metric([str(status)], total[cell])
        yield responses
        yield HistogramMetricFamily(
            "bidloop_serve_request_seconds",
            "From a request's last byte to its answer, for status 200.",
            list(zip([*map(str, _EDGES_S), "+Inf"], total[_FIRST_BUCKET:].cumsum(), strict=True)),
            total[_SECONDS],
        )
        yield CounterMetricFamily("bidloop_serve_model_calls", "Batches scored.", total[_CALLS])
        yield CounterMetricFamily("bidloop_serve_rows", "Rows scored.", total[_ROWS])
        yield CounterMetricFamily(
            "bidloop_serve_missing_fields", "Usual or misspelt fields that rows lack.", total[_GAPS]
        )
        yield GaugeMetricFamily("bidloop_serve_queue_rows", "Rows that wait.", total[_QUEUE])
        ages = np.where(self._all[:, _VERSION], time.time() - self._all[:, _TRAINED_UNTIL], np.nan)
        for name, meaning, values in (
            ("version", "The version in service, or 0.", self._all[:, _VERSION]),
            ("version_age_seconds", "Since the newest event that it learned from.", ages),
            ("in_step", "0 while Kafka is away or `current` is refused.", self._all[:, _IN_STEP]),
        ):
            gauge = GaugeMetricFamily(f"bidloop_serve_{name}", meaning, labels=["worker"])
            for worker, value in enumerate(values):
                gauge.add_metric([str(worker)], value)
            yield gauge
