"""The publisher on Kafka: it turns the newest cut into a version, and carries out pins."""

import logging
from collections.abc import AsyncIterable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from kafka.errors import KafkaError

from agents.learner.snapshots import Snapshot
from agents.publisher.stage import PublishDecision, Publisher
from agents.publisher.trials import Trials
from agents.runtime.faust_hooks import Fetch
from agents.runtime.fetches import Slices
from agents.runtime.role_app import RoleApp
from agents.runtime.service import Service
from agents.runtime.task import StaleTaskError, Task, TaskContext
from agents.runtime.task_manager import Role
from bidloop_contract.kafka.cluster import client_options
from bidloop_contract.kafka.model_topic import ModelReader
from bidloop_contract.models.manifest import Version
from state.checkpoints import DamagedCheckpointError
from streams.kafka.control import control_partition, read_control
from streams.kafka.model_writer import ModelWriter
from streams.kafka.reports import PublisherReport
from streams.kafka.snapshot_topic import SnapshotAssembler, SnapshotName

_FILE = "publisher.bin"
_CHECKPOINTS_KEPT = 2

_log = logging.getLogger(__name__)


def role(service: Service) -> Role:
    topics = {service.kafka.topic("cuts"): 1, service.kafka.topic("control"): 1}
    return Role("publisher", topics, PublisherTask, PublisherReport)


def add_agent(app: RoleApp) -> None:
    @app.agent(app.inputs)
    async def publisher(fetches: AsyncIterable[Fetch]) -> None:
        """Snapshots and commands in, versions out."""
        async for fetch in fetches:
            await app.step_tasks(fetch)


class _Deciding(NamedTuple):
    snapshot: SnapshotName
    resume_at: int
    decision: Future[PublishDecision]


class PublisherTask(Task):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, "publisher")
        self._writer = ModelWriter(
            self.kafka.topic("models"),
            client_options(self.kafka),
            keep=self.plan.publish.keep,
            transactional_id=self.kafka.topic(self.name),
        )
        context.cleanup.callback(self._close_writer)
        self._trials = Trials(self.plan, self.cluster, self._writer)
        self._control, self._commands = read_control(self.cluster), control_partition(self.kafka)
        self._snapshots = self.kafka.topic("cuts"), 0
        self.expendable = [self._snapshots[0]]
        self.offsets = {self._commands: self._control.end, self._snapshots: 0}
        self._considered: SnapshotName | None = None
        self._resume_at = self._held_in_a_row = 0
        self._publisher = self._restore() or self._begin()
        self.offsets[self._snapshots] = self._resume_at
        self._assembler = SnapshotAssembler(self._considered)
        self._distilling = context.cleanup.enter_context(ThreadPoolExecutor(1, "distilling"))
        self._deciding: _Deciding | None = None
        self._current_moved = True  # so the gate must be told what bidders hold
        self._apply_pin()

    def step(self, slices: Slices) -> None:
        if (commands := slices.get(self._commands)) and commands.records:
            generation = self._control.generation
            self._control.apply(commands.records)
            if self._control.generation > generation:
                self._writer.end_trial(False, {"reason": "a rewind took back what it had learned"})
            self._apply_pin()
        self.offsets |= {partition: piece.end for partition, piece in slices.items()}
        snapshots, assembler = slices.get(self._snapshots), self._assembler
        assembler.take(snapshots.records if snapshots else ())
        if self._deciding and self._deciding.decision.done():
            self._act_on(self._deciding)
        self._current_moved |= self._trials.watch()
        if self._deciding or assembler.waiting is None or assembler.newest is None:
            return
        if self._writer.catalog.on_trial:  # the newest snapshot waits for the verdict
            return
        # While more is coming, there may be a newer snapshot.
        if snapshots and (not snapshots.records or not snapshots.lag):
            data, assembler.waiting = assembler.waiting, None
            self._start_on(assembler.newest, data)

    def describe(self) -> PublisherReport:
        catalog = self._writer.catalog
        manifest = catalog.manifests.get(catalog.current or 0)
        return PublisherReport(
            version=catalog.current,
            trained_until=manifest and round(manifest.trained_until_time().timestamp() * 1e6),
            pinned=catalog.pinned,
            held_in_a_row=self._held_in_a_row,
            last_cut=self._considered,
            canary=self._trials.standing(),
            problems=self._trials.problems(),
        )

    def rank(self) -> tuple[int, ...]:
        return (*(self._considered or (-1, 0)), sum(self.offsets.values()))

    def prepare_checkpoint(self) -> Callable[[], None] | None:
        if self._deciding:
            return None
        data, rank = self._publisher.to_bytes(), self.rank()
        facts = {
            "stamp": self.service.header.model_dump(),
            "considered": self._considered,
            "config": [own.plan is self._publisher.plan for own in self.service.revisions].index(
                True
            ),
            "resume_at": self._resume_at,
            "held_in_a_row": self._held_in_a_row,
        }

        def save() -> None:
            self.checkpoints.save({_FILE: data}, rank, facts)
            self.checkpoints.remove(self.checkpoints.newest_first()[_CHECKPOINTS_KEPT:])

        return save

    def _start_on(self, name: SnapshotName, data: bytes) -> None:
        """On another thread, so that a rollback never waits for the net."""
        taken_back = name.generation < self._control.generation  # by a rewind
        if taken_back or name == self._writer.catalog.service.last_cut:  # or just before a crash
            self._considered = name
            return
        if not self.service.knows(read_control(self.cluster).changes):
            raise StaleTaskError
        plan = self.service.revision_at(name.time).plan
        self._publisher.follow(plan)
        if name.generation > (self._considered.generation if self._considered else 0):
            self._publisher = Publisher(plan)  # the net has learned from that too
        elif self._current_moved and (current := self._writer.catalog.current) is not None:
            with ModelReader(self.kafka.topic("models"), client_options(self.kafka)) as reader:
                reader.catch_up()
                self._publisher.serve(reader.fetch(current))
        self._current_moved = False
        self._publisher.next_version = self._writer.next_version
        decision = self._distilling.submit(self._publisher.consider, Snapshot.from_bytes(data))
        resume_at = (
            self.offsets[self._snapshots] if self._assembler.between_snapshots else self._resume_at
        )
        self._deciding = _Deciding(name, resume_at, decision)

    def _act_on(self, deciding: _Deciding) -> None:
        decision = deciding.decision.result()
        if deciding.snapshot.generation < self._control.generation:
            _log.info("Dropped a candidate, since a rewind came while it was being made")
        elif decision.version:
            self._writer.publish(
                decision.version, snapshot=deciding.snapshot, trial=self._trials.new()
            )
            self._current_moved |= bool(self._writer.catalog.on_trial)  # it may never serve
            _log.info("Published version %d", decision.version.manifest.version)
        else:
            self._writer.hold(decision.record)
            _log.warning("The gate held a candidate back: %s", decision.record["reason"])
        self._held_in_a_row = 0 if decision.version else self._held_in_a_row + 1
        self._considered, self._resume_at, self._deciding = (
            deciding.snapshot,
            deciding.resume_at,
            None,
        )
        self.checkpoint(at_once=True)

    def _apply_pin(self) -> None:
        wanted, catalog = self._control.pinned, self._writer.catalog
        before = catalog.current
        if wanted is None:
            self._writer.unpin(None if catalog.pinned is None else self._trials.new())
        elif catalog.is_whole(wanted):
            self._writer.pin(wanted)
        else:
            _log.error("Version %d cannot be pinned: it is no longer on the model topic", wanted)
        if catalog.current is not None and catalog.current != before:
            _log.info("Version %d is in service, as ordered", catalog.current)
            self._current_moved = True

    def _restore(self) -> Publisher | None:
        for checkpoint in self.find_checkpoints(self.checkpoints, can_do_without=False):
            try:
                data = self.checkpoints.read(checkpoint, _FILE)
            except DamagedCheckpointError as error:
                _log.warning("The publisher tries an older state: %s", error)
                self.checkpoints.remove([checkpoint])
                continue
            facts = checkpoint.facts
            self._considered = SnapshotName(*facts["considered"]) if facts["considered"] else None
            self._resume_at, self._held_in_a_row = facts["resume_at"], facts["held_in_a_row"]
            return Publisher.from_bytes(self.service.revisions[facts.get("config", 0)].plan, data)
        return None

    def _begin(self) -> Publisher:
        """A warm service serves the backtest's last version from its first minute."""
        backtest, plan = self.service.backtest(), self.service.revisions[0].plan
        if backtest is None or not (backtest / "state" / _FILE).exists():
            return Publisher(plan)
        versions = [path for path in backtest.glob("models/*") if path.name.isdecimal()]
        if versions and self._writer.catalog.current is None:
            self._writer.publish(Version.read(max(versions, key=lambda path: int(path.name))))
        return Publisher.from_bytes(plan, (backtest / "state" / _FILE).read_bytes())

    def _close_writer(self) -> None:
        with suppress(KafkaError):
            self._writer.close()
