"""One role of a worker: it keeps a desk open for each unit of work that its group assigns."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, thread_time

from kafka.errors import AuthorizationError, KafkaError

from agents.live.consuming.fetches import Slices
from agents.live.desk import Desk, Seat, StaleDeskError
from agents.live.service import Service
from streams.errors import InputError
from streams.kafka.cluster import Cluster, Partition, open_producer
from streams.kafka.reports import HEARTBEAT_S, Report, read_report, send_report
from streams.kafka.topics import ensure_topics

_RETRY_S = 1.0
_REPORT_S = 0.5
_REPORT_SHARE = 0.03

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Duty:
    name: str
    topics: list[str]
    open_desk: Callable[[Seat], Desk]
    report: type[Report]
    shared: bool = False
    """Each partition number is a unit of its own. Otherwise all partitions are one unit."""
    reports_itself: bool = False
    """The desk's report is its state, so nothing but its own transactions may write it."""


@dataclass
class _Unit:
    desk: Desk | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)
    retry_at: float = 0.0
    reported_at: float = 0.0
    report_every: float = _REPORT_S
    reported_rank: tuple[int, ...] | None = None


class Role:
    """All methods belong to one thread. Others may read `reports`, `lags` and the two flags."""

    def __init__(self, service: Service, duty: Duty, folder: Path) -> None:
        self.service, self.duty, self.folder = service, duty, folder
        self.reports: Mapping[int, Report] = {}
        self.lags: Mapping[Partition, int] = {}
        self.ready = False
        """It is a member of its group, and every desk that it should have is open."""
        self.stirred_at = monotonic()
        self._units: dict[int, _Unit] = {}
        self._generation = 0
        self._cluster = Cluster(service.kafka)
        self._reporter = open_producer(service.kafka, enable_idempotence=False, acks=1)

    def wanted(self, assigned: set[Partition], generation: int) -> dict[Partition, int]:
        """Open and close desks to fit the assignment, and say where each reads next."""
        self.stirred_at = monotonic()
        numbers = {self._unit_of(partition) for partition in assigned}
        if max(numbers, default=0) >= self.service.kafka.partitions:
            ensure_topics(self.service.kafka, self.service.plan.kinds)  # names the one that grew
        for number in self._units.keys() - numbers:
            self._release(number)
        if generation > self._generation + 1:  # others may have held our units in between
            for number in self._units:
                self._close(number)
        self._generation = generation
        offsets: dict[Partition, int] = {}
        for number in sorted(numbers):
            unit = self._units.setdefault(number, _Unit())
            with self._guarded(number):
                if unit.desk is None and monotonic() >= unit.retry_at:
                    self.ready = False
                    seat = Seat(self.service, self._cluster, self.folder, number, unit.cleanup)
                    unit.desk = self.duty.open_desk(seat)
                    _log.info("The %s is at work", unit.desk.name)
                if unit.desk:
                    offsets |= unit.desk.wanted()
        self.ready = all(unit.desk for unit in self._units.values())
        self.lags = {p: lag for p, lag in self.lags.items() if p in assigned}
        return {partition: offset for partition, offset in offsets.items() if partition in assigned}

    def step(self, slices: Slices) -> None:
        self.lags = {**self.lags, **{p: s.lag for p, s in slices.items() if s.lag is not None}}
        for number, unit in self._units.items():
            if (desk := unit.desk) is None:
                continue
            own = {p: piece for p, piece in slices.items() if desk.offsets.get(p) == piece.start}
            with self._guarded(number):
                for partition in [p for p, piece in own.items() if piece.missing]:
                    del own[partition]
                    desk.pass_gap(partition)
                desk.step(own)
                desk.checkpoint()
                pause = HEARTBEAT_S if desk.rank() == unit.reported_rank else unit.report_every
                if monotonic() >= unit.reported_at + pause:
                    started = thread_time()
                    self.reports = {**self.reports, number: (report := desk.report())}
                    if not self.duty.reports_itself:
                        send_report(self._reporter, self.service.kafka, report, number)
                    unit.reported_at, unit.reported_rank = monotonic(), desk.rank()
                    # The learner's report hashes all weights, which must not hold it up.
                    fair = (thread_time() - started) / _REPORT_SHARE
                    unit.report_every = min(max(fair, _REPORT_S), HEARTBEAT_S)

    def checkpoint(self) -> None:
        """Before a rebalance, so that the next owner has little to read again."""
        for number, unit in self._units.items():
            with self._guarded(number):
                if unit.desk:
                    unit.desk.checkpoint(at_once=True)

    def close(self) -> None:
        self.ready = False
        try:
            self.checkpoint()
        finally:
            for number in self._units:
                self._close(number)
            with suppress(KafkaError):
                self._reporter.close(timeout=2)
            self._cluster.close()

    def _unit_of(self, partition: Partition) -> int:
        return partition[1] if self.duty.shared else 0

    def _release(self, number: int) -> None:
        desk = self._units[number].desk
        kept = desk is not None and desk.checkpoint(at_once=True)
        self._close(number)
        del self._units[number]
        if desk:
            _log.info("The %s has moved to another worker", desk.name)
            if kept:
                desk.discard_local_state()

    def _close(self, number: int) -> None:
        unit = self._units[number]
        unit.desk, unit.reported_rank = None, None
        self.reports = {n: report for n, report in self.reports.items() if n != number}
        unit.cleanup.close()

    def _tell_why_stopped(self, number: int, error: Exception) -> None:
        """In the unit's last report, for `bidloop status`."""
        if not self.duty.reports_itself:
            last = read_report(self._cluster, self.duty.report, number) or self.duty.report()
            last.worker, last.stopped = self.service.worker, str(error) or repr(error)
            send_report(self._reporter, self.service.kafka, last, number)

    @contextmanager
    def _guarded(self, number: int) -> Iterator[None]:
        """A desk that has failed half-way never takes another step and is never saved."""
        try:
            try:
                yield
            except AuthorizationError as error:
                raise InputError(
                    f"Kafka refuses the {self.duty.name} ({error}). Grant the rights that "
                    "docs/operations.md lists."
                ) from None
        except StaleDeskError:
            self._close(number)
        except KafkaError as error:
            _log.warning(
                "The %s lost Kafka, or another worker took over, so it starts again from its "
                "state: %s",
                self.duty.name,
                error,
            )
            self._close(number)
            self._units[number].retry_at = monotonic() + _RETRY_S
        except Exception as error:
            with suppress(KafkaError):
                self._tell_why_stopped(number, error)
            with suppress(Exception):
                self._close(number)
            raise
