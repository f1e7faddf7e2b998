"""From the records of one input partition to calls on a joiner."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from pydantic import BaseModel

from agents.joiner.live.ceiling import Ceiling
from agents.joiner.stage import Joiner
from agents.runtime.monitoring.recent import Recent
from agents.runtime.service import Service
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from streams.decoding.codec import Decoder
from streams.decoding.packing import homes_of
from streams.decoding.registry import Registry
from streams.examples import NEVER
from streams.frames import Reason, Rejection
from streams.kafka.marks import MARK_KEY, BadRow, Watermark, parse_mark
from streams.kafka.reports import now

_RECENT_EVENTS = 2000
_MISPLACED_AT_LEAST = 20
_MISPLACED_SHARE = 0.05


class InputState(BaseModel):
    """What is stored of an input, beside its offset."""

    ticked: bool = False
    reorder: int | None = None
    """The setting in force, once it has been changed."""
    config: int = 0
    """The number of the config for which its events are read."""
    frontier: int = NEVER
    """The events that were read for earlier ones arrive by this time."""
    newest: int | None = None
    """The latest arrival among the events that came without watermarks."""
    skew: int = 0
    """That arrival less its record's time."""
    recent: float = 0
    misplaced: float = 0
    """Of the `recent` events, those whose id belongs in another partition."""
    recent_fates: Recent = Recent()


class Intake:
    def __init__(
        self,
        service: Service,
        joiner: Joiner,
        kind: Kind,
        number: int,
        state: InputState,
        ceiling: Ceiling,
        registry: Registry | None = None,
    ) -> None:
        self.kind, self.state, self.ceiling = kind, state, ceiling
        self.topic = service.kafka.keyed_topic(kind)
        self.partition = self.topic, number
        self._service, self._joiner = service, joiner
        self._source = f"{self.topic}[{number}]"
        self._registry = registry
        self._configure()

    def read_for(self, config: int) -> None:
        if (watermark := self._joiner.watermarks[self.kind]) > NEVER:
            self.state.frontier = watermark + (self.state.reorder or 0) + 1
        self.state.config = config
        self._configure()

    def take(self, records: Sequence[Any], sent: int) -> list[tuple[int, Rejection]]:
        """Push events and watermarks in their order. Returns what was rejected, with its offset.

        Records below the offset `sent` are being read again.
        """
        events, rejected, watermarks = [], [], []
        for record in records:
            mark = parse_mark(record.value) if record.key == MARK_KEY else None
            if mark is None:  # one that only looks like a mark is the decoder's to reject
                events.append(record)
            elif isinstance(mark, Watermark):
                watermarks.append((record.offset, mark.until))
                self.state.ticked, self.state.newest = not mark.last, None
            else:
                rejected.append((record.offset, self._rejection_of(mark)))
        rejected += self._take_events(events, watermarks, sent)
        rejected.sort(key=lambda pair: pair[0])
        for _, rejection in rejected:
            self._joiner.reject(self.kind, rejection.reason, 1)
        return rejected

    def refuse_if_misplaced(self) -> None:
        """Dropping a stray event is harmless. Dropping many would bias every rate."""
        state = self.state
        if state.misplaced >= max(_MISPLACED_AT_LEAST, _MISPLACED_SHARE * state.recent):
            raise InputError(
                f"{state.misplaced / state.recent:.0%} of the latest events in partition "
                f'{self.partition[1]} of "{self.topic}" belong in another partition, where they '
                "would meet the rest of their auction. Their producer uses another key than the "
                "id, or another partitioner than murmur2 (librdkafka needs "
                f'partitioner=murmur2_random). Stop all workers, add "{self.kind}s" to rekey '
                "under [kafka] and start them again: nothing is lost."
            )

    def _configure(self) -> None:
        watermark = self._joiner.watermarks[self.kind]
        self._plan, sources = self._service.reading(self.state.config, watermark)
        self._decoder = Decoder(sources, self.kind, registry=self._registry)
        after = self._service.revisions[self.state.config].after
        self._holds_from = after if after is not None and after > watermark else None

    def _take_events(
        self, records: Sequence[Any], watermarks: list[tuple[int, int]], sent: int
    ) -> list[tuple[int, Rejection]]:
        """Decoding has a fixed cost, so all events are decoded together."""
        if not records:
            for _, until in watermarks:
                self._joiner.set_watermark(self.kind, until)
            return []
        if self._holds_from is not None and self._joiner.watermarks[self.kind] >= self._holds_from:
            self._configure()
        offsets = np.array([record.offset for record in records])
        times = np.array([record.timestamp or 0 for record in records]).clip(0) * 1000
        values = [record.value for record in records]
        frame, rejections = self._decoder.decode(values, offsets, times, self._source)
        frame, strays = self._without_strays(frame)
        # Events that come with watermarks are a log's, whose times hold as they do in a backtest.
        live_from = offsets[-1] + 1 if self.state.ticked else watermarks[-1][0] if watermarks else 0
        frame = self.ceiling.apply(frame, max(sent, live_from))
        positions = frame["position"].to_numpy()
        among = [(int(positions.searchsorted(offset)), until) for offset, until in watermarks]
        since = among[-1][0] if among else 0
        if since < len(frame) and not self.state.ticked:
            arrivals = frame["received"].to_numpy()
            newest = since + int(arrivals[since:].argmax())
            if self.state.newest is None or arrivals[newest] >= self.state.newest:
                self.state.newest = received = int(arrivals[newest])
                written = int(times[offsets.searchsorted(positions[newest])])
                self.state.skew = received - min(written, now())
        self._joiner.push(self.kind, frame, among, self._plan)
        return [(rejection.position, rejection) for rejection in (*rejections, *strays)]

    def _without_strays(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, list[Rejection]]:
        partitions = self._service.kafka.partitions
        if partitions == 1 or not len(frame):
            return frame, []
        homes = homes_of(frame, partitions)
        stray = homes != self.partition[1]
        kept = _RECENT_EVENTS / (_RECENT_EVENTS + len(frame))
        self.state.recent = self.state.recent * kept + len(frame)
        self.state.misplaced = self.state.misplaced * kept + int(stray.sum())
        if not stray.any():
            return frame, []
        problem = "its id belongs in partition {}: key records by id, or use rekey under [kafka]"
        return frame.filter(~stray), [
            Rejection(self.kind, Reason.INVALID, self._source, offset, problem.format(home))
            for offset, home in zip(frame["position"].filter(stray), homes[stray], strict=True)
        ]

    def _rejection_of(self, row: BadRow) -> Rejection:
        return Rejection(self.kind, row.reason, row.source, row.position, row.problem)
