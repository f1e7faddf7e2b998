"""When snapshots fall, and the examples that go with them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from agents.learner.snapshots import Labelled, Snapshot, Traffic
from agents.plan import Plan
from bidloop_contract.models.outputs import VALUE, kind_of
from online_models.teacher import Teacher
from streams.columns import Columns
from streams.examples import NEVER

_Rows = TypeVar("_Rows", bound=Columns)


def on_grid(time: int, step: int) -> int:
    """The first multiple of `step` at or after `time`."""
    return -(-time // step) * step


class Latest(Generic[_Rows]):
    """The last `limit` rows that were added."""

    def __init__(self, empty: _Rows, limit: int) -> None:
        self._empty, self._limit = empty, limit
        self.reset()

    def add(self, rows: _Rows) -> None:
        if len(rows):
            self._parts.append(rows)
            self._count += len(rows)
        if self._count > 2 * self._limit or len(self._parts) > 1000:
            self.rows()

    def rows(self) -> _Rows:
        rows = self._empty.concat(self._parts)[-self._limit :]
        self.reset(rows)
        return rows

    def reset(self, rows: _Rows | None = None) -> None:
        self._parts = [self._empty if rows is None else rows]
        self._count = len(self._parts[0])


class SnapshotSchedule:
    """A snapshot is taken at each multiple of `every` that follows an event. It leaves once the
    gate's examples have fallen due."""

    def __init__(
        self, plan: Plan, freeze: Callable[[], tuple[Teacher, Mapping[str, int | None]]]
    ) -> None:
        """`freeze` gives the models as they are, and the horizons."""
        self._freeze = freeze
        self._every = plan.publish.every if plan.timed else None
        due, slots = np.empty(0, np.int64), np.empty((0, len(plan.layout.columns)), np.int32)
        number = np.empty(0, np.float32)
        none, heads = (
            Labelled(due, slots, number, number, number, np.empty(0, np.int8)),
            plan.goals.head_names,
        )
        traffic = Traffic(due, slots, np.empty((0, len(heads)), np.float32))
        self.traffic = Latest(traffic, plan.net.sample)
        self._seen = {head: Latest(none, plan.net.sample) for head in heads}
        self._unseen = {h: Latest(none, plan.net.sample) for h in heads if kind_of(h) != VALUE}
        self._next: int | None = None
        self._last = NEVER
        self._waiting: Snapshot | None = None

    def add(self, head: str, rows: Labelled) -> None:
        self._seen[head].add(rows)
        if self._waiting and head in self._unseen:
            self._unseen[head].add(rows)

    def stops(self, next_due: int | None) -> list[int]:
        """The times at which the learner must call `reach`."""
        if self._every and self._next is None and next_due is not None:
            self._next = on_grid(next_due, self._every)
        stops = [] if self._next is None else [self._next]
        return [*stops, self._gate_closes(self._waiting)] if self._waiting else stops

    def reach(self, clock: int, *, drifted: bool) -> tuple[Snapshot | None, bool]:
        """The snapshot whose gate closes now, if any, and whether a new one fell."""
        ready = None
        if self._waiting and clock >= self._gate_closes(self._waiting):
            ready, self._waiting = replace(self._waiting, unseen=_rows(self._unseen)), None
        due = self._next is not None and clock >= self._next
        if due:
            self._next = None
        if self._waiting or not (due or (drifted and self._has_room(clock))):
            return ready, False
        self._waiting, self._last = self.snapshot(clock, "schedule" if due else "drift"), clock
        return ready, True

    def snapshot(self, clock: int, cause: str) -> Snapshot:
        for sample in self._unseen.values():
            sample.reset()
        teacher, horizons = self._freeze()
        samples = self.traffic.rows(), _rows(self._seen), _rows(self._unseen)
        return Snapshot(clock, cause, horizons, teacher, *samples)

    def state(self) -> dict[str, Any]:
        return {
            "traffic": self.traffic.rows().arrays(),
            "samples": [
                {head: rows.arrays() for head, rows in _rows(own).items()}
                for own in (self._seen, self._unseen)
            ],
            "times": [self._every, self._next, self._last],
            "waiting": self._waiting and np.frombuffer(self._waiting.to_bytes(), np.uint8),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.traffic.reset(Traffic(**state["traffic"]))
        for own, saved in zip((self._seen, self._unseen), state["samples"], strict=True):
            for head, sample in own.items():
                sample.reset(Labelled(**saved[head]))
        every, upcoming, self._last = state["times"]
        self._next = upcoming if every == self._every else None
        if state["waiting"] is not None and every == self._every:
            self._waiting = Snapshot.from_bytes(state["waiting"].tobytes())

    def _gate_closes(self, snapshot: Snapshot) -> int:
        return snapshot.time + (self._every or 0) // 4

    def _has_room(self, clock: int) -> bool:
        """An early snapshot's gate must lie between those of the scheduled ones."""
        if not self._every:
            return False
        gate = self._every // 4
        return self._last + gate <= clock <= on_grid(clock, self._every) - gate


def _rows(samples: Mapping[str, Latest[Labelled]]) -> dict[str, Labelled]:
    return {head: sample.rows() for head, sample in samples.items()}
