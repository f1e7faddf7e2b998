"""What no fetch tells a role: changes to its topics and config, and other workers at work."""

from collections.abc import Collection
from time import monotonic

from kafka.errors import KafkaError

from bidloop_contract.kafka.cluster import Cluster, Topic
from streams.kafka.control import Control
from streams.kafka.reports import Report, read_report

_LOOK_S, _RETRY_S = 2.0, 1.0


class Lookout:
    def __init__(self, cluster: Cluster, topics: Collection[str], report: type[Report]) -> None:
        self._cluster, self._names, self._report = cluster, topics, report
        self._next_look = 0.0
        self.topics: dict[str, Topic] = {}
        self.attended: dict[int, Report] = {}
        """Of the units that were asked about, those that are at work, with their reports."""
        self.trouble: str | None = None
        self.control = Control()

    def look(self, units: Collection[int]) -> None:
        """Asks Kafka every few seconds, however often it is called."""
        if monotonic() < self._next_look:
            return
        try:
            self.topics = self._cluster.describe(self._names)
            self.control.catch_up(self._cluster)
            reports = {n: read_report(self._cluster, self._report, n) for n in units}
        except KafkaError as error:
            self.trouble, self.attended = f"cannot reach its topics ({error})", {}
        else:
            self.trouble = None
            self.attended = {
                number: last for number, last in reports.items() if last and last.is_at_work()
            }
        self._next_look = monotonic() + (_RETRY_S if self.trouble else _LOOK_S)
