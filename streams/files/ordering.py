"""Puts events in order of arrival, in memory where they are nearly so and on disk where not."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from streams.files.disk_sort import sort_on_disk
from streams.interleaving import END

MOST_HELD = 400_000
"""Rows of one table that wait in memory for their turn."""

_STEP, _USUAL_COLUMNS = 70_000, 20
"""So many rows go on at once, and fewer of a table with more columns."""
_MARKS = 16

Step = tuple[pl.DataFrame | None, int]
"""The next events in order, if any, and a floor: no later event was received before it."""


@dataclass(frozen=True)
class Span:
    """When the rows of one batch arrived."""

    rows: int
    marks: tuple[int, ...]
    """The least time, and then the greatest of each equal share of the rows."""

    @classmethod
    def of(cls, received: Array) -> "Span":
        if not len(received):
            return cls(0, (END,))
        places = np.linspace(0, len(received) - 1, _MARKS + 1).astype(np.int64)
        return cls(len(received), tuple(np.sort(received, kind="stable")[places].tolist()))


@dataclass(frozen=True)
class Run:
    """Batches that can only be read one after the other, with a span for each."""

    spans: Sequence[Span]
    read: Callable[[], Iterator[pl.DataFrame]]


class ReorderQueue:
    """Events that wait for their turn: by `received`, and then by `position` in the log."""

    def __init__(self) -> None:
        self._pieces: list[tuple[pl.DataFrame, Array]] = []

    def add(self, frame: pl.DataFrame) -> None:
        if len(frame):
            frame = _in_order(frame)
            self._pieces.append((frame, frame["received"].to_numpy()))

    def greatest(self) -> int:
        return max((int(received[-1]) for _, received in self._pieces), default=-1)

    def time_of_row(self, row: int) -> int:
        """When the event that is this far from the front arrived."""
        heads = [received[: row + 1] for _, received in self._pieces]
        if sum(map(len, heads)) <= row:
            return END
        return int(np.partition(np.concatenate(heads), row)[row])

    def take(self, until: int) -> pl.DataFrame | None:
        """Remove and return those received by then."""
        due, pieces, self._pieces = [], self._pieces, []
        for frame, received in pieces:
            cut = int(np.searchsorted(received, until, side="right"))
            if cut:
                due.append(frame.slice(0, cut))
            if cut < len(received):
                self._pieces.append((frame.slice(cut) if cut else frame, received[cut:]))
        if len(due) > 1:
            return _in_order(pl.concat(due, how="diagonal"))
        return due[0] if due else None


def in_order(runs: Sequence[Run], scratch: Path) -> Iterator[Step]:
    """All events of the runs. Nothing is left in `scratch` afterwards."""
    if _most_held(runs) <= MOST_HELD:
        yield from _merge(runs)
        return
    floor = min(span.marks[0] for run in runs for span in run.spans)
    waiting = ReorderQueue()
    for frame in sort_on_disk((frame for run in runs for frame in run.read()), scratch, _STEP):
        if frame is not None:
            waiting.add(frame)
            floor = frame["received"][-1]  # the next frame may have more of that instant
        yield waiting.take(floor - 1), floor
    yield waiting.take(END), END


def _schedule(runs: Sequence[Run]) -> Iterator[tuple[int, int, int]]:
    """Which batch of which run to read next, and the floor of all that is unread after it."""
    floors = [
        [*itertools.accumulate((span.marks[0] for span in reversed(run.spans)), min)][::-1]
        for run in runs
    ]
    heap = sorted((floor[0], run, 0) for run, floor in enumerate(floors) if floor)
    while heap:
        _, run, batch = heapq.heappop(heap)
        if batch + 1 < len(floors[run]):
            heapq.heappush(heap, (floors[run][batch + 1], run, batch + 1))
        yield run, batch, heap[0][0] if heap else END


def _most_held(runs: Sequence[Run]) -> float:
    """How many rows `_merge` would hold at once."""
    shares: list[tuple[int, float]] = []
    held = most = 0.0
    for run, batch, floor in _schedule(runs):
        span = runs[run].spans[batch]
        for mark in span.marks[1:]:
            heapq.heappush(shares, (mark, span.rows / _MARKS))
        held += span.rows
        most = max(most, held)
        while shares and shares[0][0] < floor:
            held -= heapq.heappop(shares)[1]
    return most


def _merge(runs: Sequence[Run]) -> Iterator[Step]:
    readers: dict[int, Iterator[pl.DataFrame]] = {}
    waiting, fresh = ReorderQueue(), 0.0
    for run, batch, floor in _schedule(runs):
        if batch == 0:
            readers[run] = runs[run].read()
        frame = next(readers[run])
        if batch + 1 == len(runs[run].spans):
            next(readers.pop(run), None)  # lets the reader finish, and close its file
        waiting.add(frame)
        fresh += max(len(frame) * max(frame.width / _USUAL_COLUMNS, 1), _STEP // 100)
        if fresh >= _STEP or floor == END:
            yield waiting.take(floor - 1), floor
            fresh = 0


def _in_order(frame: pl.DataFrame) -> pl.DataFrame:
    received, position = frame["received"].to_numpy(), frame["position"].to_numpy()
    steps = np.diff(received)
    if ((steps > 0) | ((steps == 0) & (np.diff(position) >= 0))).all():
        return frame
    return frame[np.lexsort((position, received))]
