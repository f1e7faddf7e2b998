"""What no fetch tells a role: whether its topics are still the same, and other workers at work."""

from collections.abc import Collection
from time import monotonic

from kafka.errors import KafkaError

from bidloop_contract.durations import SECOND
from bidloop_contract.kafka.cluster import Cluster, Topic
from streams.kafka.reports import Report, now, read_report

STILL_S = 30
"""A part that has done nothing for so long is not at work."""

_LOOK_S, _RETRY_S = 3.0, 1.0


class Lookout:
    def __init__(self, cluster: Cluster, topics: Collection[str], report: type[Report]) -> None:
        self._cluster, self._names, self._report = cluster, topics, report
        self._next_look = 0.0
        self.topics: dict[str, Topic] = {}
        self.attended: dict[int, Report] = {}
        """Of the units that were asked about, those that are at work, with their reports."""
        self.trouble: str | None = None

    def look(self, units: Collection[int]) -> None:
        """Asks Kafka every few seconds, however often it is called."""
        if monotonic() < self._next_look:
            return
        try:
            self.topics = self._cluster.describe(self._names)
            reports = {n: read_report(self._cluster, self._report, n) for n in units}
        except KafkaError as error:
            self.trouble, self.attended = f"cannot reach its topics ({error})", {}
        else:
            self.trouble = None
            self.attended = {
                number: last
                for number, last in reports.items()
                if last and not last.stopped and now() - last.at < STILL_S * SECOND
            }
        self._next_look = monotonic() + (_RETRY_S if self.trouble else _LOOK_S)
