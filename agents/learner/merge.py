"""The joiners' outputs as one stream, in an order that does not depend on the partitioning."""

from collections.abc import Mapping
from typing import Any

from streams.examples import NEVER, ExampleBatch, Examples


class GapError(Exception):
    """Rows of a joiner are missing, so the learner would no longer repeat the backtest."""


class Merge:
    def __init__(self, empty: Examples, partitions: int, clock: int = NEVER) -> None:
        self._expected = [0] * partitions
        self._clocks = [clock] * partitions
        self._ahead: list[list[Examples]] = [[] for _ in range(partitions)]
        self._ready, self._empty = empty, empty
        self.popped, self._gathered = 0, NEVER

    @property
    def clock(self) -> int:
        """The slowest joiner's."""
        return min(self._clocks)

    @property
    def ready(self) -> Examples:
        """After `next_due`: the rows that `pop` can give."""
        return self._ready

    def push(self, batch: ExampleBatch) -> None:
        partition, expected = batch.partition, self._expected[batch.partition]
        if batch.first > expected:
            raise GapError(
                f"joiner {partition} continues at its row {batch.first}, but the learner has "
                f"seen only {expected} of its rows"
            )
        rows = batch.examples[expected - batch.first :].like(self._empty)
        if len(rows):
            self._ahead[partition].append(rows)
            self._expected[partition] += len(rows)
        self._clocks[partition] = max(self._clocks[partition], batch.clock)

    def next_due(self) -> int | None:
        """When the first row is due, of those that every joiner's clock has passed."""
        if not len(self._ready) or self._gathered < self.clock:
            self._gather()
        return int(self._ready.due[0]) if len(self._ready) else None

    def pop(self, until: int, most: int) -> tuple[Examples, int]:
        """After `next_due`: the rows due by `until`, or by an earlier time that is returned too.

        It stops after `most` rows, at the end of that instant.
        """
        due = self._ready.due
        if len(due):
            until = min(until, int(due[min(len(due), most) - 1]))
        count = int(due.searchsorted(until, side="right"))
        rows, self._ready = self._ready[:count], self._ready[count:]
        self.popped += count
        return rows, until

    def state(self) -> dict[str, Any]:
        ahead = [Examples.concat([self._empty, *parts]).arrays() for parts in self._ahead]
        ready = self._ready.arrays()
        marks = {"expected": self._expected, "clocks": self._clocks, "popped": self.popped}
        return marks | {"ahead": ahead, "ready": ready}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._expected, self._clocks = state["expected"], state["clocks"]
        self.popped = state["popped"]
        ready, *ahead = (Examples(**r).like(self._empty) for r in (state["ready"], *state["ahead"]))
        self._ready, self._ahead = ready, [[rows] if len(rows) else [] for rows in ahead]

    def _gather(self) -> None:
        parts, clock = [self._empty], self.clock
        for ahead in self._ahead:
            while ahead and ahead[0].due[0] <= clock:
                count = int(ahead[0].due.searchsorted(clock, side="right"))
                parts.append(ahead[0][:count])
                ahead[0] = ahead[0][count:]
                if not len(ahead[0]):
                    del ahead[0]
        new = Examples.merged(parts) if len(self._ahead) > 1 else Examples.concat(parts)
        self._ready, self._gathered = Examples.concat([self._ready, new]), clock
