"""Counts the collector's answers, and logs what it refuses without flooding the log."""

import logging
import time

from prometheus_client import CollectorRegistry, Counter, generate_latest

_QUIET_SECONDS = 60
_log = logging.getLogger(__name__)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._responses = self._counter("responses", "By route and status.", "route", "status")
        self._values = self._counter("values_lost", "Postbacks taken without their value.", "route")
        self._evicted = self._counter("connections_evicted", "Idle ones closed to make room.")
        self._quiet_until: dict[str, float] = {}

    def count_response(self, route: str, status: int, problem: str | None = None) -> None:
        self._responses.labels(route, status).inc()
        if problem:
            self._warn(f"A request to {route} was refused with {status}", problem)

    def count_lost_value(self, route: str, problem: str) -> None:
        self._values.labels(route).inc()
        self._warn(f"A postback to {route} was taken in part", problem)

    def count_eviction(self) -> None:
        self._evicted.inc()
        self._warn("An idle connection was closed", "too many are open")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"bidloop_collect_{name}", meaning, labels, registry=self._registry)

    def _warn(self, what: str, why: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until.get(what, now):
            self._quiet_until[what] = now + _QUIET_SECONDS
            _log.warning("%s: %s. /metrics counts any more in the next minute.", what, why)
