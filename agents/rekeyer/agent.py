"""Copies inputs that are partitioned some other way to topics that are partitioned by id.

The copies are packed, and hold pseudonyms and slots where the inputs hold what is personal.
Its only state is its offsets, which it writes in the same transaction as the copies.
"""

from collections import deque
from collections.abc import AsyncIterable
from contextlib import closing
from time import monotonic
from typing import NamedTuple

import polars as pl

from agents.joiner.plan import JoinPlan
from agents.joiner.privacy import depersonalised
from agents.runtime.faust_hooks import Fetch
from agents.runtime.fetches import Slices
from agents.runtime.role_app import RoleApp
from agents.runtime.schemas import SchemaGate
from agents.runtime.service import Service
from agents.runtime.task import Task, TaskContext
from agents.runtime.task_manager import Role
from bidloop_contract.durations import HOUR, SECOND
from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka.cluster import Partition
from streams.decoding.codec import Decoder
from streams.decoding.packing import send_packed
from streams.examples import NEVER
from streams.kafka.activity_topic import send_claims
from streams.kafka.marks import MARK_KEY, BadRow
from streams.kafka.outbox import Outbox
from streams.kafka.reports import RekeyerReport, Report, now, read_reports, send_report

_WAITING_RECORDS = 10_000


def role(service: Service) -> Role:
    kafka, kinds = service.kafka, service.plan.kinds
    topics = {kafka.input_topic(kind): 1 for kind in kinds if f"{kind}s" in kafka.rekey}
    return Role("rekeyer", topics, RekeyerTask, RekeyerReport, reports_itself=True)


def add_agent(app: RoleApp) -> None:
    @app.agent(app.inputs)
    async def rekeyer(fetches: AsyncIterable[Fetch]) -> None:
        """Events in, and the same events out by auction. One worker has all partitions."""
        async for fetch in fetches:
            await app.step_tasks(fetch)


class _Record(NamedTuple):
    timestamp: int
    source: str
    offset: int
    value: bytes | None


class RekeyerTask(Task):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, "rekeyer")
        outbox = Outbox(self.kafka, self.name, linger_ms=20, batch_size=1 << 18)
        self._outbox = context.cleanup.enter_context(closing(outbox))
        kinds = [kind for kind in self.plan.kinds if f"{kind}s" in self.kafka.rekey]
        self._kinds = {self.kafka.input_topic(kind): kind for kind in kinds}
        self._schemas = SchemaGate(self.kafka)
        self._readers: dict[tuple[Kind, bool], tuple[JoinPlan, Decoder]] = {}
        reports = read_reports(self.cluster)
        # Joiners may have read the first part of a topic themselves, before it was listed.
        known = [report.offsets for report in (reports.rekeyer, *reports.joiners) if report]
        self.offsets = {
            (topic, n): max(
                [self.service.origin((topic, n)), *(o.get(topic, {}).get(n, 0) for o in known)]
            )
            for topic in self._kinds
            for n in range(context.topics[topic].partitions)
        }
        for joiner in reports.joiners:
            if joiner and not reports.rekeyer:
                self.check_topics(joiner)
        self._waiting: dict[Partition, deque[_Record]] = {p: deque() for p in self.offsets}
        self._drained_at = reports.rekeyer.drained_at if reports.rekeyer else None
        self._next_look = 0.0
        self._target: tuple[int, dict[Partition, int]] | None = None

    def wanted(self) -> dict[Partition, int]:
        roomy = {
            p: at for p, at in self.offsets.items() if len(self._waiting[p]) < _WAITING_RECORDS
        }
        return self._schemas.wanted(roomy)

    def step(self, slices: Slices) -> None:
        wall_ms = now() // 1000  # a record from the future would hold up those behind it
        for partition, piece in self._schemas.readable(slices).items():
            source = f"{partition[0]}[{partition[1]}]"
            self._waiting[partition].extend(
                _Record(min(max(r.timestamp or 0, 0), wall_ms), source, r.offset, r.value)
                for r in piece.records
            )
            self.offsets[partition] = piece.end
        if not any(self._waiting.values()) and monotonic() < self._next_look:
            return
        self._next_look = monotonic() + min(self.kafka.idle / SECOND / 2, 5)
        asked_at, ends = now(), self.cluster.ends(self.offsets)
        self._target = self._target or (asked_at, ends)
        with self._outbox.transaction():
            for topic, kind in self._kinds.items():
                self._copy(kind, self._ripe(topic, ends))
            if all(self._copied(p) >= end for p, end in self._target[1].items()):
                self._drained_at, self._target = self._target[0], None
            send_report(self._outbox, self.kafka, self.report())

    def describe(self) -> RekeyerReport:
        return RekeyerReport(drained_at=self._drained_at, held_up=self._schemas.problem)

    def report(self) -> Report:
        report = super().report()
        for topic, number in self.offsets:
            report.offsets[topic][number] = self._copied((topic, number))
        return report

    def _copied(self, partition: Partition) -> int:
        waiting = self._waiting[partition]
        return waiting[0].offset if waiting else self.offsets[partition]

    def _ripe(self, topic: str, ends: dict[Partition, int]) -> list[_Record]:
        """The records that no unread one precedes, by time. Else a backlog would come out late."""
        queues = {p: waiting for p, waiting in self._waiting.items() if p[0] == topic}
        behind = [waiting for p, waiting in queues.items() if self.offsets[p] < ends[p]]
        if not all(behind):
            return []
        horizon = min((max(r.timestamp for r in waiting) for waiting in behind), default=None)
        ripe = []
        for waiting in queues.values():
            while waiting and (horizon is None or waiting[0].timestamp <= horizon):
                ripe.append(waiting.popleft())
        return sorted(ripe, key=lambda record: record.timestamp)

    def _reader(self, kind: Kind, arrivals_after: int) -> tuple[JoinPlan, Decoder]:
        service, after = self.service, self.service.revisions[-1].after
        if (key := (kind, after is not None and after <= arrivals_after)) not in self._readers:
            plan, sources = service.reading(len(service.revisions) - 1, arrivals_after)
            decoder = Decoder(
                sources, kind, by_user=service.attributes, registry=self._schemas.registry
            )
            self._readers[key] = plan, decoder
        return self._readers[key]

    def _copy(self, kind: Kind, records: list[_Record]) -> None:
        values, times = [r.value for r in records], [r.timestamp * 1000 for r in records]
        plan, decoder = self._reader(kind, min(times, default=NEVER) - HOUR)
        frame, rejections = decoder.decode(values, range(len(records)), times, "")
        topic, send = self.kafka.keyed_topic(kind), self._outbox.send
        frame = depersonalised(plan, frame)
        if frame["id"].has_nulls():
            # Claims wait together, until the clock has reached the latest.
            claims = frame.filter(pl.col("id").is_null())
            claims = claims.with_columns(pl.col("received").clip(upper_bound=now()))
            send_claims(self._outbox, self.kafka, claims, self.service.profilers)
        if records:  # with the originals' time, from which an idle clock is told
            time_ms = max(records[-1].timestamp, 0)
            send_packed(self._outbox, topic, frame.drop_nulls("id"), self.kafka.partitions, time_ms)
        for rejection in rejections:  # a joiner counts it, and notes where the original is
            record = records[rejection.position]
            place = {"source": record.source, "position": record.offset}
            note = BadRow.model_validate(vars(rejection) | place)
            send(topic, note.model_dump_json().encode(), MARK_KEY)
