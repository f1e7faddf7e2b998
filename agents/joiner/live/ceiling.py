"""No live event has arrived in the future, whatever its sender's clock says."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from agents.joiner.live.journal import Restamp
from bidloop_contract.arrays import Array
from bidloop_contract.durations import MINUTE
from streams.kafka.reports import now

_TOLERANCE = MINUTE


class Ceiling:
    """One input's. The wall clock judges a record once, and the journal repeats the verdict."""

    def __init__(self, topic: str, offset: int, journalled: Iterable[Restamp]) -> None:
        self._topic = topic
        self.pending = [r for r in journalled if r.topic == topic and r.end > offset]
        """From the journal, for records that have yet to be read again."""
        self._unsent: list[Restamp] = []
        self.restamped = 0

    def apply(self, frame: pl.DataFrame, judge_from: int) -> pl.DataFrame:
        """The wall clock judges the events from the offset `judge_from` on."""
        if not len(frame):
            return frame
        positions, received = frame["position"].to_numpy(), frame["received"].to_numpy().copy()
        new = positions >= judge_from
        verdicts = self._judge(positions[new], received[new])
        for restamp in (*self.pending, *verdicts):
            span = received[slice(*positions.searchsorted([restamp.start, restamp.end]))]
            ahead = span > restamp.above
            span[ahead] = restamp.instead
            self.restamped += int(ahead.sum())
        self.pending = [restamp for restamp in self.pending if restamp.end > positions[-1] + 1]
        self._unsent += verdicts
        return frame.with_columns(received=received)

    def take_unsent(self) -> list[Restamp]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def _judge(self, positions: Array, received: Array) -> list[Restamp]:
        wall = now()
        ahead = received > wall + _TOLERANCE
        if not ahead.any():
            return []
        # In a backlog, the wall clock too is far ahead of the neighbours.
        before = received[: ahead.argmax()]
        neighbours = np.concatenate([before[-1:], received[~ahead][:1], [wall]])
        restamp = Restamp(
            topic=self._topic,
            start=int(positions[ahead][0]),
            end=int(positions[ahead][-1]) + 1,
            above=wall + _TOLERANCE,
            instead=int(neighbours[0]),
        )
        return [restamp]
