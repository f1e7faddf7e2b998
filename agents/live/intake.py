"""From the records of one input partition to calls on a joiner."""

from collections.abc import Sequence
from typing import Any

import polars as pl
from pydantic import BaseModel

from agents.joiner import Joiner
from agents.live.service import Service
from streams.codec import Decoder
from streams.errors import InputError
from streams.frames import Kind, Reason, Rejection
from streams.marks import MARK_KEY, BadRow, Tick, parse_mark
from streams.packing import homes_of

_RECENT_EVENTS = 2000
_MISPLACED_AT_LEAST = 20
_MISPLACED_SHARE = 0.05


class InputState(BaseModel):
    """What is stored of an input, beside its offset."""

    ticked: bool = False
    reorder: int | None = None
    """The setting in force, once it has been changed."""
    newest: int | None = None
    """The latest arrival among the events that came without ticks."""
    skew: int = 0
    """That arrival less its record's time."""
    recent: float = 0
    misplaced: float = 0
    """Of the `recent` events, those whose id belongs in another partition."""


class Intake:
    def __init__(
        self, service: Service, joiner: Joiner, kind: Kind, number: int, state: InputState
    ) -> None:
        self.kind, self.state = kind, state
        self.topic = service.kafka.keyed_topic(kind)
        self.partition = self.topic, number
        self._service, self._joiner = service, joiner
        self._source = f"{self.topic}[{number}]"
        self._decoder = Decoder(service.sources, kind)

    def take(self, records: Sequence[Any]) -> list[tuple[int, Rejection]]:
        """Push events and ticks in their order. Returns what was rejected, with its offset."""
        rejected: list[tuple[int, Rejection]] = []
        start = 0
        for at in [at for at, record in enumerate(records) if record.key == MARK_KEY]:
            if mark := parse_mark(records[at].value):  # anything else is the decoder's to reject
                rejected += self._take_events(records[start:at])
                start = at + 1
                if isinstance(mark, Tick):
                    self._joiner.tick(self.kind, mark.until)
                    self.state.ticked, self.state.newest = not mark.last, None
                else:
                    rejected.append((records[at].offset, self._rejection_of(mark)))
        rejected += self._take_events(records[start:])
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

    def _take_events(self, records: Sequence[Any]) -> list[tuple[int, Rejection]]:
        if not records:
            return []
        offsets = [record.offset for record in records]
        times = [(record.timestamp or 0) * 1000 for record in records]
        values = [record.value for record in records]
        frame, rejections = self._decoder.decode(values, offsets, times, self._source)
        frame, strays = self._without_strays(frame)
        if len(frame):
            if not self.state.ticked:
                newest = frame["received"].arg_max() or 0
                received, offset = frame["received"][newest], frame["position"][newest]
                if self.state.newest is None or received >= self.state.newest:
                    self.state.newest = received
                    self.state.skew = received - times[offsets.index(offset)]
            self._joiner.push(self.kind, frame)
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
