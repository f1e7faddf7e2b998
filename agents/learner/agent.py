"""The learner on Kafka.

Its state is a pure function of the examples and of the commands on the control topic.
So any checkpoint that lies before all later commands is a true past, whoever wrote it, and a
command is no more than a restart.
"""

import logging
from collections import deque
from collections.abc import AsyncIterable, Callable
from contextlib import closing
from dataclasses import replace
from time import monotonic, thread_time
from typing import Any

from pydantic import BaseModel

from agents.cluster import DaskCluster
from agents.learner.catalogue_watch import CatalogueWatch
from agents.learner.periods import on_grid
from agents.learner.sending import WorkSender
from agents.learner.servers import ParameterServers
from agents.learner.snapshots import Snapshot
from agents.learner.stage import Learner
from agents.plan import Plan
from agents.runtime.faust_hooks import Fetch
from agents.runtime.fetches import Slices
from agents.runtime.role_app import RoleApp
from agents.runtime.service import Service
from agents.runtime.task import StaleTaskError, Task, TaskContext
from agents.runtime.task_manager import Role
from bidloop_contract.durations import SECOND
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import Partition
from state.checkpoints import Checkpoint, Checkpoints, DamagedCheckpointError
from state.migrations.examples import read_example_batch
from streams.examples import NEVER, ExampleBatch
from streams.kafka.control import (
    ChangeBegins,
    Retune,
    control_partition,
    read_control,
    send_command,
)
from streams.kafka.outbox import Outbox
from streams.kafka.reports import LearnerReport, known_time, read_report, read_reports
from streams.kafka.snapshot_topic import SnapshotName, send_snapshot

_FILE = "learner.bin"
_WAITING_ROWS = 400_000
_REWORK_S = 5.0
_HASHING_SHARE = 0.005
_AT_REST_S, _LOOK_S = 1.0, 0.3
_REWIND_POINTS = 24
_END_OF_TIME = 2**62
_COMMANDS = ("generation", "retunes")

_log = logging.getLogger(__name__)


def role(service: Service) -> Role:
    kafka = service.kafka
    topics = {kafka.topic("examples"): kafka.partitions, kafka.topic("control"): 1}
    return Role("learner", topics, LearnerTask, LearnerReport)


def add_agent(app: RoleApp) -> None:
    @app.agent(app.inputs)
    async def learner(fetches: AsyncIterable[Fetch]) -> None:
        """Examples and commands in, snapshots out. One worker has all partitions."""
        async for fetch in fetches:
            await app.step_tasks(fetch)


class Position(BaseModel):
    """Where a learner stands in one partition of the examples."""

    offset: int = 0
    rows: int = 0
    """How many it has taken."""
    lost: int = 0
    """How many it has passed over with --accept-loss."""
    waiting: deque[tuple[int, int]] = deque()
    """The clock and the rows of each batch that waits for a slower joiner."""


class CheckpointFacts(BaseModel):
    stamp: dict[str, Any]
    generation: int
    retunes: int = 0
    config: int = 0
    clock: int
    positions: list[Position]


class LearnerTask(Task):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, "learner")
        self._outbox = context.cleanup.enter_context(closing(Outbox(self.kafka, self.name)))
        self._on_disk = Checkpoints(str(context.folder), "snapshots")
        self._control, self._commands = read_control(self.cluster), control_partition(self.kafka)
        self._examples = [(self.kafka.topic("examples"), n) for n in range(self.kafka.partitions)]
        self._config, self._sender = 0, WorkSender(self._outbox, self.kafka)
        scheduler = self.service.scheduler
        cluster = context.cleanup.enter_context(DaskCluster(scheduler)) if scheduler else None
        self._servers = ParameterServers(self.checkpoints, cluster)
        self._learner, self._positions = self._restore() or self._begin()
        self._learner.skips = self._control.skips()
        self._record_changed_settings()
        self.offsets = {p: at.offset for p, at in zip(self._examples, self._positions, strict=True)}
        self.offsets[self._commands] = self._control.end
        last = self.cluster.last([(self.kafka.topic("cuts"), 0)]).values()
        self._last_snapshot = next(
            (SnapshotName(*map(int, r.key.split(b"/")[:2])) for r in last), None
        )
        self._kept: list[Checkpoint] = []
        self._unsaved_s, self._saving_s = 0.0, 0.0
        self._sha256, self._hashed_clock = self._learner.weights_sha256(), self._learner.clock
        self._next_hash = self._learned_at = self._next_look = 0.0
        self._sent_until = self._learner.clock
        self._watch = None
        self._told: object = None
        if settings := self.plan.creatives:
            watch = CatalogueWatch(settings, self.plan.missing)
            self._watch = context.cleanup.enter_context(closing(watch))

    def wanted(self) -> dict[Partition, int]:
        """A joiner that is far ahead of the slowest is held back.

        So are all, until a new service's creatives are encoded: its first labels need them.
        """
        if self._watch and self._learner.clock == NEVER and not self._watch.has_tried.is_set():
            return {self._commands: self.offsets[self._commands]}
        most = _WAITING_ROWS // len(self._examples)
        ahead = {
            partition
            for partition, at in zip(self._examples, self._positions, strict=True)
            if sum(rows + 100 for clock, rows in at.waiting) > most  # a batch weighs something too
        }
        return {p: offset for p, offset in self.offsets.items() if p not in ahead}

    def step(self, slices: Slices) -> None:
        started, known = monotonic(), (self._control.generation, len(self._control.retunes))
        if commands := slices.get(self._commands):
            self._control.apply(commands.records)
            if (self._control.generation, len(self._control.retunes)) != known:
                raise StaleTaskError
        self._time_change()
        self._sender.send_if_due()
        if self._tell_creatives():
            self._save_to_disk()  # or a restart would take them up at another moment
        first_record = self.service.revisions[0].plan.layout.record
        for partition, position in zip(self._examples, self._positions, strict=True):
            for record in slices[partition].records if partition in slices else ():
                self._push(read_example_batch(record.value, first_record), position)
        self.offsets |= {partition: piece.end for partition, piece in slices.items()}
        if not any(piece.records for piece in slices.values()):
            return
        if newest := self._learn():
            self._send(newest)
        for position in self._positions:
            while position.waiting and position.waiting[0][0] <= self._learner.clock:
                position.waiting.popleft()
        self._unsaved_s += monotonic() - started
        if self._unsaved_s > max(_REWORK_S, 10 * self._saving_s):
            self._save_to_disk()
        self._learned_at = monotonic()

    def rank(self) -> tuple[int, ...]:
        read = sum(self.offsets[partition] for partition in self._examples)
        return self._learner.clock, self._control.generation, read

    def describe(self) -> LearnerReport:
        self._hash_if_time_allows()
        if self._sender.is_idle:
            self._sent_until = self._learner.clock
        summary = self._learner.summary()
        summary["problems"] += self._watch.problems if self._watch else []
        return LearnerReport(
            clock=known_time(self._learner.clock),
            sent_until=known_time(max(self._sent_until, self._sender.sent_until)),
            config=self._config,
            generation=self._control.generation,
            weights_sha256=self._sha256,
            weights_are_older=self._hashed_clock != self._learner.clock,
            summary=summary,
            last_cut=self._last_snapshot,
            rewind_points=[
                (facts.clock, [position.offset for position in facts.positions])
                for facts in (CheckpointFacts.model_validate(kept.facts) for kept in self._kept)
            ],
        )

    def prepare_checkpoint(self) -> Callable[[], None]:
        self._sender.send()
        data, rank, facts = self._learner.to_bytes(), self.rank(), self._checkpoint_facts()
        runs = self._learner.runs()

        def save() -> None:
            self.checkpoints.save({_FILE: data}, rank, facts, runs)
            found = self.checkpoints.newest_first()
            # An order that we have not heard of yet is not ours to judge.
            ours = [c for c in found if all(c.facts.get(n, 0) <= facts[n] for n in _COMMANDS)]
            kept = thin_out([*filter(self._holds, ours)], self.service.state.keep_checkpoints)
            self.checkpoints.remove(c for c in ours if c not in kept)
            self._kept = kept

        return save

    def _hash_if_time_allows(self) -> None:
        """Hashing a large model takes seconds, so it waits for a lull or gets a tiny share."""
        due = min(self._next_hash, self._learned_at + _AT_REST_S)
        if self._hashed_clock != self._learner.clock and monotonic() >= due:
            started = thread_time()
            self._sha256, self._hashed_clock = self._learner.weights_sha256(), self._learner.clock
            self._next_hash = monotonic() + (thread_time() - started) / _HASHING_SHARE

    def _learn(self) -> Snapshot | None:
        """Advance, under the settings of each stretch of time. Returns the newest snapshot."""
        newest = None
        while True:
            upcoming = self.service.revisions[self._config + 1 :][:1]
            change = upcoming[0].after if upcoming else None
            retune = self._control.tuning_after(self._learner.clock)[1]
            until = min((time for time in (change, retune) if time is not None), default=None)
            for step in self._learner.advance(until):
                newest = step.snapshot or newest
                if step.work and self.service.outcomes.record:
                    self._sender.add(step.work, self._config)
            if until is None or self._learner.clock < until:
                return newest
            if until == retune:
                self._learner = self._opened(self._learner.to_bytes(), until, own=True)
            if until == change:
                self._config += 1
                plans = self._plan_after(until), self.service.plans_after(self._config)
                self._learner = self._learner.changed(*plans, upcoming[0].change.promoted)
                self._tell_creatives()
                _log.info("The learner has moved to config %d", self._config)

    def _tell_creatives(self) -> bool:
        """Returns whether the learner has news of them."""
        latest, told = self._watch and self._watch.latest, self._told
        self._told = latest, self._config
        return bool(latest and self._told != told and self._learner.know(latest))

    def _opened(self, data: bytes, clock: int, *, own: bool) -> Learner:
        upcoming = self.service.plans_after(self._config)
        return Learner.from_bytes(self._plan_after(clock), data, upcoming, self._servers, own=own)

    def _plan_after(self, clock: int) -> Plan:
        plan = self.service.revisions[self._config].plan
        return plan.tuned(self._control.tuning_after(clock)[0])

    def _time_change(self) -> None:
        """Once every joiner has stopped its clock for a change, say from when it holds."""
        *earlier, latest = self.service.revisions
        if latest.after is not None or monotonic() < self._next_look:
            return
        self._next_look, joiners = monotonic() + _LOOK_S, read_reports(self.cluster).joiners
        agreed = [own.frontier for own in joiners if own and own.config >= latest.change.number]
        if len(agreed) == len(joiners):
            after = max(earlier[-1].after or NEVER, *agreed)
            after = after if after == NEVER else on_grid(after, SECOND)
            send_command(self.kafka, ChangeBegins(number=latest.change.number, after=after))
            raise StaleTaskError

    def _record_changed_settings(self) -> None:
        """They hold from where the learner had got to, so that catching up repeats the past."""
        control, tuning = self._control, self.plan.tuning()
        if tuning != control.tuning_after(_END_OF_TIME)[0]:
            reported = read_report(self.cluster, LearnerReport) or LearnerReport()
            reached = [self._learner.clock, *(retune.after for retune in control.retunes)]
            if reported.generation == control.generation and reported.clock is not None:
                reached.append(reported.clock)
            send_command(self.kafka, Retune(after=max(reached), tuning=tuning))
            _log.info("The learner has recorded changed settings on the control topic")
            raise StaleTaskError

    def _push(self, batch: ExampleBatch, position: Position) -> None:
        if not any(r.after is not None for r in self.service.revisions[batch.config :]):
            raise StaleTaskError  # it has yet to hear of that config
        missing = batch.first - position.lost - position.rows
        if missing > 0 and not self.service.accept_loss:
            raise InputError(
                f"{missing:,} examples of joiner-{batch.partition} are missing from "
                f'"{self._examples[0][0]}". To go on without them, start once with '
                "`bidloop run --accept-loss`."
            )
        position.lost += max(missing, 0)
        batch = replace(batch, first=batch.first - position.lost)
        self._learner.push(batch)
        position.rows = max(position.rows, batch.first + len(batch.examples))
        position.waiting.append((batch.clock, len(batch.examples)))

    def _send(self, snapshot: Snapshot) -> None:
        """After a crash or a rewind, snapshots that are older than the last stay back."""
        name, last = SnapshotName(self._control.generation, snapshot.time), self._last_snapshot
        if last is None or (name > last and name.time >= last.time):
            send_snapshot(self._outbox, self.kafka.topic("cuts"), name, snapshot.to_bytes())
            self._last_snapshot = name

    def _checkpoint_facts(self) -> dict[str, Any]:
        for partition, position in zip(self._examples, self._positions, strict=True):
            position.offset = self.offsets[partition]
        facts = CheckpointFacts(
            stamp=self.service.header.model_dump(),
            generation=self._control.generation,
            retunes=len(self._control.retunes),
            config=self._config,
            clock=self.rank()[0],
            positions=self._positions,
        )
        return facts.model_dump(mode="json")

    def _save_to_disk(self) -> None:
        """To the worker's own disk, so that a restart has only seconds of work to do again."""
        self._sender.send()
        started = monotonic()
        new = self._on_disk.save(
            {_FILE: self._learner.to_bytes()}, self.rank(), self._checkpoint_facts()
        )
        self._on_disk.remove(c for c in self._on_disk.newest_first() if c.name != new.name)
        self._unsaved_s, self._saving_s = 0.0, monotonic() - started

    def _holds(self, checkpoint: Checkpoint) -> bool:
        facts = checkpoint.facts
        return self._control.holds(facts["generation"], facts["clock"], facts.get("retunes", 0))

    def _restore(self) -> tuple[Learner, list[Position]] | None:
        own = [*filter(self._holds, self.find_checkpoints(self._on_disk, can_do_without=False))]
        shared = self.find_checkpoints(self.checkpoints, can_do_without=bool(own))
        places = [(c, self._on_disk) for c in own]
        places += [(c, self.checkpoints) for c in shared if self._holds(c)]
        for checkpoint, store in sorted(places, key=lambda place: place[0].rank, reverse=True):
            facts = CheckpointFacts.model_validate(checkpoint.facts)
            self._config, own_folder = facts.config, self.service.state.checkpoints is None
            try:
                learner = self._opened(store.read(checkpoint, _FILE), facts.clock, own=own_folder)
            except DamagedCheckpointError as error:
                _log.warning("The learner tries an older state: %s", error)
                store.remove([checkpoint])
                continue
            _log.info("The learner restored checkpoint %s from %s", checkpoint.name, store.place)
            return learner, facts.positions
        self._config = 0
        return None

    def _begin(self) -> tuple[Learner, list[Position]]:
        if backtest := self.service.backtest():
            for run in backtest.glob("state/weights/files/*"):
                self.checkpoints.put_file(run.read_bytes())
            learner = self._opened((backtest / "state" / _FILE).read_bytes(), NEVER, own=False)
            learner.repartition(self.kafka.partitions)
        else:
            plan, upcoming = self._plan_after(NEVER), self.service.plans_after(0)
            learner = Learner(plan, self.kafka.partitions, upcoming, self._servers)
        return learner, [Position() for _ in self._examples]


def thin_out(newest_first: list[Checkpoint], reach: int) -> list[Checkpoint]:
    """The two newest, and the oldest of each 24th of `reach`, back to the first beyond it."""
    if not newest_first:
        return []
    spacing, horizon = max(reach // _REWIND_POINTS, 1), newest_first[0].rank[0] - reach
    points = list({c.rank[0] // spacing: c for c in newest_first}.values())
    within = sum(c.rank[0] > horizon for c in points)
    names = {c.name for c in (*newest_first[:2], *points[: within + 1])}
    return [c for c in newest_first if c.name in names]
