"""One role of a worker: it keeps a task open for each unit of work that its group assigns."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from kafka.errors import AuthorizationError, KafkaError

from agents.cluster import ClusterAwayError
from agents.runtime.fetches import Slices
from agents.runtime.lookout import Lookout
from agents.runtime.service import Service
from agents.runtime.task import StaleTaskError, Task, TaskContext
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import Cluster, Partition, open_producer
from bidloop_contract.kafka.topics import ensure_topics
from state.checkpoints import remove_folder
from state.worker_folders import unit_folder
from streams.kafka.outbox import Outbox
from streams.kafka.reports import HEARTBEAT_S, STILL_S, Report, now, read_report, send_report

_RETRY_S = 1.0
_REPORT_S = 0.5

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Role:
    """One kind of work, such as the joiner's. It is one consumer group."""

    name: str
    topics: Mapping[str, int]
    """What it reads, and the fewest partitions that each topic can have."""
    open_task: Callable[[TaskContext], Task]
    report: type[Report]
    shared: bool = False
    """Each partition number is a unit of its own. Otherwise all partitions are one unit."""
    reports_itself: bool = False
    """The task's report is its state, so only a transaction under its name may write it."""


@dataclass
class _Unit:
    task: Task | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)
    retry_at: float = 0.0
    described_at: float = 0.0
    reported_at: float = 0.0
    reported: dict[str, Any] | None = None


class TaskManager:
    """All methods belong to one thread. Others may read `reports`, `lags` and `trouble`."""

    def __init__(self, service: Service, role: Role, folder: Path) -> None:
        self.service, self.role, self.folder = service, role, folder
        self.reports: Mapping[int, Report] = {}
        self.lags: Mapping[Partition, int] = {}
        self.stirred_at = monotonic()
        self._unready: str | None = "has not joined its group"
        self._units: dict[int, _Unit] = {}
        self._all_units = range(service.kafka.partitions if role.shared else 1)
        self._generation, self._born = 0, now()
        self._cluster = Cluster(service.kafka)
        self._lookout = Lookout(self._cluster, role.topics, role.report)
        self._reporter = open_producer(service.kafka, enable_idempotence=False, acks=1)

    @property
    def trouble(self) -> str | None:
        """Why the role is not at work here, nor standing by for a worker that is."""
        if monotonic() - self.stirred_at > STILL_S:
            return self._unready or f"has done nothing for {STILL_S} s"
        return self._lookout.trouble or self._unready

    def wanted(self, assigned: set[Partition], generation: int) -> dict[Partition, int]:
        """Open and close tasks to fit the assignment, and say where each reads next."""
        numbers = {n for n in map(self._unit_of, assigned) if n in self._all_units}
        if not numbers:
            self.stirred_at = monotonic()
        for number in self._units.keys() - numbers:
            self._release(number)
        if generation > self._generation + 1:  # others may have held our units in between
            for number in self._units:
                self._close(number)
        self._generation = generation
        self._look_around(numbers)
        offsets: dict[Partition, int] = {}
        for number in sorted(numbers):
            unit = self._units.setdefault(number, _Unit())
            with self._guarded(number):
                if unit.task is None and not self._lookout.trouble and monotonic() >= unit.retry_at:
                    unit.task = self._open(number, unit.cleanup)
                if unit.task:
                    offsets |= unit.task.wanted()
        if not generation:
            self._unready = "has not joined its group"
        elif not all(unit.task for unit in self._units.values()):
            self._unready = "is opening its state"
        elif offsets.keys() - assigned:
            self._unready = "has not been given all of its partitions"
        elif not numbers and len(self._lookout.attended) < len(self._all_units):
            self._unready = "stands by, but no other worker does the work"
        else:
            self._unready = None
        self.lags = {p: lag for p, lag in self.lags.items() if p in assigned}
        return {partition: offset for partition, offset in offsets.items() if partition in assigned}

    def step(self, slices: Slices) -> None:
        self.stirred_at = monotonic()
        self.lags = {**self.lags, **{p: s.lag for p, s in slices.items() if s.lag is not None}}
        for number, unit in self._units.items():
            if (task := unit.task) is None:
                continue
            own = {p: piece for p, piece in slices.items() if task.offsets.get(p) == piece.start}
            with self._guarded(number):
                for partition in [p for p, piece in own.items() if piece.missing]:
                    del own[partition]
                    task.pass_gap(partition)
                task.step(own)
                task.checkpoint()
                if monotonic() >= unit.described_at + _REPORT_S:
                    self._report(number, task)

    def checkpoint(self) -> None:
        for number, unit in self._units.items():
            with self._guarded(number):
                if unit.task:
                    unit.task.checkpoint(at_once=True)

    def close(self) -> None:
        self._unready = "is stopping"
        try:
            self.checkpoint()
        finally:
            for number in self._units:
                self._close(number)
            with suppress(KafkaError):
                self._reporter.close(timeout=2)
            self._cluster.close()

    def _look_around(self, own: set[int]) -> None:
        """A standby asks after every unit, and any other worker after those that it once had."""
        left = [n for n in self._all_units if n not in own and unit_folder(self.folder, n).exists()]
        before = self._lookout.topics
        self._lookout.look(left if own else self._all_units)
        if self._lookout.topics != before:
            for number in self._units:
                self._close(number)
        self._follow_changes()
        for number in left:
            last = self._lookout.attended.get(number)
            # What stayed here would keep forgotten users and expired events for ever.
            if last and last.worker != self.service.worker and self._is_saved(last):
                folder = unit_folder(self.folder, number)
                for copy in (*self.folder.glob(f"{folder.name}.*"), folder):
                    remove_folder(copy)

    def _follow_changes(self) -> None:
        """Every task is opened anew under a changed config."""
        if not self.service.knows(changes := self._lookout.control.changes):
            self.service = self.service.following(changes)
            for number in self._units:
                self._close(number)

    def _is_saved(self, report: Report) -> bool:
        """A report from before this process began may be that of its former self."""
        return (report.checkpointed_at or 0) > self._born

    def _open(self, number: int, cleanup: ExitStack) -> Task:
        self._lookout.control.catch_up(self._cluster)
        self._follow_changes()
        self._unready, service, topics = "is opening its state", self.service, self._lookout.topics
        if {name: topic.partitions for name, topic in topics.items()} != self.role.topics:
            # Refuses one that has grown, unless the rekeyer reads it.
            optional = {"profiles": bool(service.plan.history), "outcomes": service.outcomes.record}
            ensure_topics(service.kafka, service.plan.kinds, **optional)
        last = read_report(self._cluster, self.role.report, number) or Report()
        context = TaskContext(service, self._cluster, self.folder, number, cleanup, topics, last)
        task = self.role.open_task(context)
        task.check_topics(last)
        _log.info("The %s is at work", task.name)
        return task

    def _report(self, number: int, task: Task) -> None:
        """Kafka gets a report when it has news, and now and then as a sign of life."""
        unit, report = self._units[number], task.report()
        self.reports = {**self.reports, number: report}
        unit.described_at, news = monotonic(), report.model_dump(exclude={"at"})
        if news != unit.reported or monotonic() >= unit.reported_at + HEARTBEAT_S:
            if not self.role.reports_itself:
                send_report(self._reporter, self.service.kafka, report, number)
            unit.reported_at, unit.reported = monotonic(), news

    def _unit_of(self, partition: Partition) -> int:
        return partition[1] if self.role.shared else 0

    def _release(self, number: int) -> None:
        if task := self._units[number].task:
            with suppress(KafkaError):  # its new owner has fenced it
                task.checkpoint(at_once=True)
            _log.info("The %s has moved to another worker", task.name)
        self._close(number)
        del self._units[number]

    def _close(self, number: int) -> None:
        unit = self._units[number]
        unit.task, unit.reported = None, None
        self.reports = {n: report for n, report in self.reports.items() if n != number}
        unit.cleanup.close()

    def _tell_why_stopped(self, number: int, error: Exception) -> None:
        """In the unit's last report, for `bidloop status`."""
        kafka, sender = self.service.kafka, self._reporter
        with ExitStack() as stack:
            if self.role.reports_itself:  # fence whoever could write newer offsets meanwhile
                sender = stack.enter_context(closing(Outbox(kafka, self.role.name)))
                stack.enter_context(sender.transaction())
            last = read_report(self._cluster, self.role.report, number) or self.role.report()
            last.worker, last.stopped = self.service.worker, str(error) or repr(error)
            send_report(sender, kafka, last, number)

    @contextmanager
    def _guarded(self, number: int) -> Iterator[None]:
        """A task that has failed half-way never takes another step and is never saved."""
        try:
            try:
                yield
            except AuthorizationError as error:
                raise InputError(
                    f"Kafka refuses the {self.role.name} ({error}). Grant the rights that "
                    "docs/operations.md lists."
                ) from None
        except StaleTaskError:
            self._close(number)
        except ClusterAwayError as error:
            _log.warning("The %s waits for its parameter servers: %s", self.role.name, error)
            with suppress(KafkaError):
                self._tell_why_stopped(number, ClusterAwayError(f"{error}. It keeps trying."))
            self._close(number)
            self._units[number].retry_at = monotonic() + _RETRY_S
        except KafkaError as error:
            _log.warning(
                "The %s lost Kafka, or another worker took over, so it starts again from its "
                "state: %s",
                self.role.name,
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
