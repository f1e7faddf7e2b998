"""What every unit of work has in common: offsets to read from, checkpoints and a report."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from agents.runtime.fetches import Slices
from agents.runtime.service import Service
from bidloop_contract.durations import SECOND
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import Cluster, Partition, Topic
from state.checkpoints import Checkpoint, Checkpoints
from streams.kafka.reports import Report, now

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskContext:
    """What a role lends to one of its tasks."""

    service: Service
    cluster: Cluster
    folder: Path
    """On the worker's own disk."""
    unit: int
    cleanup: ExitStack
    """Unwound when the task is closed, or fails to open."""
    topics: Mapping[str, Topic]
    """Those that the role reads. When one changes, the task is opened anew."""
    last_report: Report
    """Of this unit, by whichever worker had it."""


class Task(ABC):
    """A stage with its state. After any error it is thrown away and opened anew."""

    offsets: dict[Partition, int]
    """Where to read next."""
    expendable: Collection[str] = ()
    """Topics whose lost records are not missed."""
    saves_at_rest = 1
    """How many checkpoints it saves of a state that no longer changes."""

    def __init__(self, context: TaskContext, name: str) -> None:
        self.name, self.service, self.cluster = name, context.service, context.cluster
        self.kafka, self.plan = context.service.kafka, context.service.plan
        self.checkpoints = context.service.checkpoints(name, context.last_report.checkpoint_place)
        ids = {name: topic.id for name, topic in context.topics.items() if topic.id}
        self._topic_ids = context.last_report.topic_ids | ids
        self._uploads = context.cleanup.enter_context(ThreadPoolExecutor(1, "checkpoints"))
        self._upload: Future[None] | None = None
        self._next_checkpoint = 0.0
        self._checkpointed: deque[tuple[int, ...]] = deque(maxlen=self.saves_at_rest)
        self._checkpointed_at: int | None = None
        self._checkpoint_problem: str | None = None

    def wanted(self) -> dict[Partition, int]:
        """The offsets of the partitions that are not held back."""
        return dict(self.offsets)

    @abstractmethod
    def step(self, slices: Slices) -> None:
        """Take slices that start at `offsets`. Called several times a second, with or without."""

    @abstractmethod
    def describe(self) -> Report:
        """The stage's own part of its report."""

    def rank(self) -> tuple[int, ...]:
        """Rises whenever there is something new to keep."""
        return (sum(self.offsets.values()),)

    def prepare_checkpoint(self) -> Callable[[], None] | None:
        """Freeze the state. What is returned saves it, on another thread."""
        return None

    def checkpoint(self, *, at_once: bool = False) -> None:
        """Start a checkpoint if one is due, or make one and wait."""
        if self._upload and (at_once or self._upload.done()):
            self._upload.result()
            self._upload = None
        if not self._upload and (at_once or monotonic() >= self._next_checkpoint):
            self._next_checkpoint = monotonic() + self.service.state.checkpoint_every / SECOND
            if self._checkpointed.count(self.rank()) == self.saves_at_rest:
                self._checkpointed_at = now()
            elif save := self.prepare_checkpoint():
                self._upload = self._uploads.submit(self._save, save, self.rank())
                if at_once:
                    self._upload.result()

    def report(self) -> Report:
        report = self.describe()
        report.worker = self.service.worker
        report.topic_ids = self._topic_ids
        report.checkpoint_place = self.service.state.checkpoints if self.checkpoints.used else None
        report.checkpointed_at = self._checkpointed_at
        report.checkpoint_problem = self._checkpoint_problem
        for (topic, number), offset in self.offsets.items():
            report.offsets.setdefault(topic, {})[number] = offset
        return report

    def check_topics(self, earlier: Report) -> None:
        """An offset of a topic that has been made anew since that report means other records."""
        for topic, was in earlier.topic_ids.items():
            if self._topic_ids.get(topic, was) == was:
                continue
            if topic in self.expendable:
                self.offsets |= self.cluster.starts(p for p in self.offsets if p[0] == topic)
            elif any(earlier.offsets.get(topic, {}).values()) and not self.service.accept_loss:
                raise InputError(
                    f'The topic "{topic}" was made anew since the {self.name} read it, so its '
                    "offsets now mean other records. To lose nothing, backtest your logs and "
                    "start a new service from that. To go on at the old offsets, without the "
                    "records before them, start once with `bidloop run --accept-loss`."
                )

    def pass_gap(self, partition: Partition) -> None:
        """The partition lacks the offset that we need. Go on only if the operator says so."""
        offset, start = self.offsets[partition], self.cluster.starts([partition])[partition]
        if partition[0] in self.expendable:
            self.offsets[partition] = start
            return
        where = f'partition {partition[1]} of "{partition[0]}"'
        if offset >= start:
            end = self.cluster.ends([partition])[partition]
            if offset <= end:  # the answer came from a broker that had just lost its lead
                return
            raise InputError(
                f"The {self.name} has read {where} up to offset {offset}, but it now ends at "
                f"{end}: the topic was made anew, or the brokers lost data. Its offsets now mean "
                "other records, so backtest your logs and start a new service from that."
            )
        loss = (
            f"Offsets {offset} to {start - 1} of {where} ({start - offset:,} records at most) "
            f"were deleted before the {self.name} could read them, and no checkpoint in "
            f"{self.checkpoints.place} is that recent."
        )
        if not self.service.accept_loss:
            raise InputError(
                f"{loss} To go on from offset {start} without them, start once with `bidloop run "
                "--accept-loss`. To lose nothing, backtest your logs and start a new service from "
                "that. Raise the topic's retention so that it outlasts a stop."
            )
        _log.warning("%s Going on from offset %d, as --accept-loss asks.", loss, start)
        self.offsets[partition] = start
        self._next_checkpoint = 0.0

    def find_checkpoints(self, store: Checkpoints, *, can_do_without: bool) -> list[Checkpoint]:
        """Newest first, and all of this service, format and config."""
        try:
            found = store.newest_first()
        except OSError as error:
            if not can_do_without:
                raise
            _log.warning("The %s goes on from its own disk: %s", self.name, error)
            return []
        for checkpoint in found:
            self.service.header.check(checkpoint.facts["stamp"], f"A checkpoint in {store.place}")
        return found

    def _save(self, save: Callable[[], None], rank: tuple[int, ...]) -> None:
        try:
            save()
        except OSError as error:
            self._checkpoint_problem = str(error)
            _log.error("The %s could not save a checkpoint, and will retry: %s", self.name, error)
        else:
            self._checkpointed.append(rank)
            self._checkpointed_at = now()
            self._checkpoint_problem = None


class StaleTaskError(Exception):
    """The task must be opened anew, since a command changes where it starts."""
