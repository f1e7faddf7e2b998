"""The joiner of one partition, on Kafka."""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncIterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from agents.joiner.live.ceiling import Ceiling
from agents.joiner.live.idleness import Idleness
from agents.joiner.live.intake import InputState, Intake
from agents.joiner.live.journal import Entry, IdleAdvance, Sent, read_journal
from agents.joiner.live.progress import JoinerProgress, check_rekeying
from agents.joiner.stage import Joiner
from agents.runtime.faust_hooks import Fetch
from agents.runtime.fetches import Slice, Slices
from agents.runtime.monitoring.feeds import fates_of
from agents.runtime.role_app import RoleApp
from agents.runtime.schemas import SchemaGate
from agents.runtime.service import Service
from agents.runtime.stored_task import StoredTask
from agents.runtime.task import StaleTaskError, TaskContext
from agents.runtime.task_manager import Role
from bidloop_contract.durations import HOUR
from bidloop_contract.events.kinds import Kind
from bidloop_contract.limits import RECORD_BYTES
from state.open_index import ALWAYS
from streams.examples import NEVER, ExampleBatch
from streams.frames import Rejection
from streams.kafka.activity_topic import send_activity
from streams.kafka.reports import JoinerReport, known_time, now

_BUFFERED_EVENTS = 100_000


def role(service: Service) -> Role:
    kafka = service.kafka
    topics = {kafka.keyed_topic(kind): kafka.partitions for kind in service.plan.kinds}
    return Role("joiner", topics, JoinerTask, JoinerReport, shared=True)


def add_agent(app: RoleApp) -> None:
    @app.agent(app.inputs)
    async def joiner(fetches: AsyncIterable[Fetch]) -> None:
        """Events in, examples out. Workers share the partitions."""
        async for fetch in fetches:
            await app.step_tasks(fetch)

    app.on_partitions_revoked.connect(app.checkpoint_tasks)


class JoinerTask(StoredTask[JoinerProgress]):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, "joiner", JoinerProgress)
        progress, revisions = self.progress, self.service.revisions
        first_plan = revisions[0].plan.tuned(self.service.metadata.tuning)
        plan, *upcoming = (revision.plan.joining for revision in revisions[progress.config :])
        self._joiner = Joiner(plan, self.store, self.number, self.service.outcomes.record, upcoming)
        if self.is_new and (backtest := self.service.backtest()):
            with self.copies_of(backtest / "state" / "joiner") as others:
                self._joiner.adopt(others, self.kafka.partitions)
        self._journal = self.kafka.topic("journal"), self.number
        ahead, self._journal_end = read_journal(
            self.cluster, self._journal, progress.journal, progress.sent
        )
        self.offsets, self._intakes, self._schemas = {}, [], SchemaGate(self.kafka)
        for kind in self.plan.kinds:
            topic, _ = partition = self.kafka.keyed_topic(kind), self.number
            self.offsets[partition] = progress.offsets.get(topic, self.service.origin(partition))
            state = progress.inputs.setdefault(kind, InputState())
            state.reorder = first_plan.join.reorder if state.reorder is None else state.reorder
            self._joiner.set_reorder(kind, state.reorder)
            ceiling = Ceiling(topic, self.offsets[partition], ahead.restamps)
            intake = Intake(
                self.service,
                self._joiner,
                kind,
                self.number,
                state,
                ceiling,
                self._schemas.registry,
            )
            self._intakes.append(intake)
        progress.sent = ahead.sent
        self._moves = [move for move in ahead.moves if (move.topic, self.number) in self.offsets]
        check_rekeying(progress, self.service, self.number)
        self._idleness = Idleness(self.service, self.cluster, self._intakes)
        self._totals = self._count()
        self._last_entry: Any = None
        self._has_advanced = False
        self.commit()

    def wanted(self) -> dict[tuple[str, int], int]:
        """When much is waiting for the clock, only the inputs that hold the clock back."""
        if (
            self.service.revisions[-1].after is None
            and self._agreed() == len(self.service.revisions) - 1
        ):
            return {}  # the clock stands until the change has its time
        if self._joiner.buffered < _BUFFERED_EVENTS:
            return self._schemas.wanted(self.offsets)
        marks = self._joiner.watermarks
        slowest = [i.partition for i in self._intakes if marks[i.kind] == min(marks.values())]
        return self._schemas.wanted({partition: self.offsets[partition] for partition in slowest})

    def step(self, slices: Slices) -> None:
        slices = self._schemas.readable(slices)
        before = dict(self.offsets), len(self._moves)
        moves = [self._make(move) for move in self._changes_of_settings()]
        rejections = [r for i in self._intakes for r in self._take(i, slices.get(i.partition))]
        moves += map(
            self._make, self._idleness.advances(slices, self.offsets, self._joiner.watermarks)
        )
        if self._has_advanced and not moves and (self.offsets, len(self._moves)) == before:
            return
        self._has_advanced, upcoming = True, self.service.revisions[self.progress.config + 1 :]
        stood_at = NEVER if self.progress.sent.clock is None else self.progress.sent.clock
        until = min((stood_at if r.after is None else r.after for r in upcoming), default=ALWAYS)
        batch = replace(self._joiner.advance(until), config=self.progress.config)
        batches, sent = self._unsent(batch)
        self._note_recent()
        has_news = sent != self.progress.sent or moves
        self.commit(partial(self._send, batches, sent, rejections, moves) if has_news else None)
        if upcoming and upcoming[0].after is not None and self._joiner.clock >= upcoming[0].after:
            self._joiner.hand_over(upcoming[0].plan.joining)
            self.progress.config += 1
            self.commit()
            raise StaleTaskError

    def describe(self) -> JoinerReport:
        report = JoinerReport(
            events=self._joiner.counts.to_json(),
            clock=known_time(self._joiner.clock),
            watermarks={str(k): known_time(t) for k, t in self._joiner.watermarks.items()},
            skew=self._idleness.skew,
            recent={
                str(kind): own.recent_fates.tally(now())
                for kind, own in self.progress.inputs.items()
            },
            held_up=self._schemas.problem,
            event_names=dict(self._joiner.event_names),
            view_through=self._joiner.counts.view_through,
            config=self._agreed(),
            frontier=max(
                self.progress.sent.clock or NEVER, *(i.state.frontier for i in self._intakes)
            ),
        )
        # With the topics that it used to read: a new rekeyer goes on from there.
        report.offsets = {t: {self.number: at} for t, at in self.progress.offsets.items()}
        return report

    def _count(self) -> dict[Kind, Counter[str]]:
        """Running totals, of which only the changes matter."""
        counts = self._joiner.counts.to_json()
        return {
            i.kind: fates_of(
                counts[i.kind],
                i.ceiling.restamped,
                self._joiner.event_names if i.kind is Kind.CONVERSION else {},
                self._joiner.counts.view_through if i.kind is Kind.CONVERSION else 0,
            )
            for i in self._intakes
        }

    def _note_recent(self) -> None:
        before, self._totals = self._totals, self._count()
        for kind, state in self.progress.inputs.items():
            state.recent_fates.add(self._totals[kind] - before[kind], now())

    def _agreed(self) -> int:
        return min(intake.state.config for intake in self._intakes)

    def _changes_of_settings(self) -> list[IdleAdvance]:
        """A new value holds from the first record whose output has yet to be sent."""
        reorder, sent = self.plan.join.reorder, self.progress.sent.offsets
        wanted, moves = {"reorder": reorder, "config": len(self.service.revisions) - 1}, []
        for intake in () if self._moves else self._intakes:
            changed = {key: own for key, own in wanted.items() if getattr(intake.state, key) != own}
            if changed and (offset := self.offsets[intake.partition]) >= sent.get(intake.topic, 0):
                moves.append(
                    IdleAdvance(kind=intake.kind, topic=intake.topic, offset=offset, **changed)
                )
        return moves

    def _make(self, move: IdleAdvance) -> IdleAdvance:
        self._joiner.set_watermark(move.kind, move.until)
        if move.config is not None:
            if move.config >= len(self.service.revisions):
                raise StaleTaskError
            next(own for own in self._intakes if own.kind is move.kind).read_for(move.config)
        if move.reorder is not None:
            self.progress.inputs[move.kind].reorder = move.reorder
            self._joiner.set_reorder(move.kind, move.reorder)
        return move

    def _take(self, intake: Intake, piece: Slice | None) -> list[Rejection]:
        """Push the records with the journal's moves between them. Returns new rejections."""
        records, end = (piece.records, piece.end) if piece else ((), self.offsets[intake.partition])
        rejected, start, noted = [], 0, self.progress.sent.offsets.get(intake.topic, 0)
        for move in self._moves:
            if move.topic == intake.topic and move.offset <= end:
                stop = bisect_left(records, move.offset, start, key=lambda record: record.offset)
                rejected += intake.take(records[start:stop], noted)
                self._make(move)
                start = stop
        self._moves = [m for m in self._moves if m.topic != intake.topic or m.offset > end]
        rejected += intake.take(records[start:], noted)
        self.offsets[intake.partition] = end
        if records and records[0].offset >= noted and not self.service.accept_loss:
            intake.refuse_if_misplaced()
        return [rejection for offset, rejection in rejected if offset >= noted]

    def _unsent(self, batch: ExampleBatch) -> tuple[list[ExampleBatch], Sent]:
        """The rows that have not gone out yet, and how far the output will then have got."""
        was = self.progress.sent
        reached = {t: max(at, was.offsets.get(t, 0)) for (t, _), at in self.offsets.items()}
        sent = Sent(offsets=was.offsets | reached, rows=was.rows, clock=was.clock)
        batches = []
        if known_time(batch.clock) is not None and (was.clock is None or batch.clock > was.clock):
            rows = batch.examples
            if was.clock is not None:  # after a crash, the first of them have gone out before
                rows = rows[int(np.searchsorted(rows.due, was.clock, "right")) :]
            sent.rows, sent.clock = was.rows + len(rows), batch.clock
            row_bytes = sum(array[:1].nbytes for array in rows.arrays().values())
            fresh = replace(batch, first=was.rows, examples=rows)
            batches = fresh.split(max(RECORD_BYTES // max(row_bytes, 1), 1))
        return batches, sent

    def _send(
        self,
        batches: list[ExampleBatch],
        sent: Sent,
        rejections: list[Rejection],
        moves: list[IdleAdvance],
    ) -> None:
        send, since = self.outbox.send, self.progress.sent.clock
        for batch in batches:
            send(self.kafka.topic("examples"), batch.to_bytes(), partition=self.number)
        if batches and self.plan.history:
            self._send_activity(NEVER if since is None else since)
        for rejection in rejections:
            send(self.kafka.topic("rejected"), json.dumps(vars(rejection)).encode())
        restamps = [r for intake in self._intakes for r in intake.ceiling.take_unsent()]
        entry = Entry(sent=sent, moves=moves, restamps=restamps).model_dump_json().encode()
        self.progress.sent = sent
        self._last_entry = send(self._journal[0], entry, partition=self.number)

    def _send_activity(self, since: int) -> None:
        """Claims and links wait for every joiner's clock. Expiry needs it only now and then."""
        assert self.plan.history
        activity, clock = self._joiner.activity, self._joiner.clock
        at_once = self.service.attributes or self.plan.identity
        grid = 1 if at_once else min(self.plan.history.expire_after // 100, HOUR)
        told = (self.number, clock) if clock // grid > since // grid else None
        send_activity(
            self.outbox, self.kafka, activity[activity.due > since], self.service.profilers, told
        )

    def note_progress(self) -> None:
        progress = self.progress
        if self._last_entry:
            self._journal_end = self._last_entry.value.offset + 1
        progress.offsets |= {topic: offset for (topic, _), offset in self.offsets.items()}
        if not self._moves and not any(intake.ceiling.pending for intake in self._intakes):
            progress.journal = self._journal_end
