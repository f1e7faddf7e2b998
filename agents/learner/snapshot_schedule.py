"""When snapshots fall."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from agents.learner.periods import on_grid
from agents.learner.snapshots import Snapshot
from agents.learner.trainer import Trainer
from bidloop_contract.durations import HOUR
from streams.examples import NEVER

_SILENCE = 6 * HOUR


class SnapshotSchedule:
    """A snapshot is taken at each multiple of `every` that follows an event. It leaves once the
    gate's examples have fallen due."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._samples = trainer, trainer.samples
        self._every = trainer.plan.publish.every if trainer.plan.timed else None
        self._next: int | None = None
        self._last = NEVER
        self._waiting: Snapshot | None = None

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
            ready, self._waiting = replace(self._waiting, unseen=self._samples.unseen()), None
            self._samples.gate_is_open = False
        due = self._next is not None and clock >= self._next
        if due:
            self._next = None
        if self._waiting or not (due or (drifted and self._has_room(clock))) or self.rests(clock):
            return ready, False
        self.take(clock, "schedule" if due else "drift")
        return ready, True

    def rests(self, clock: int) -> bool:
        """Whether traffic has stopped, and the last snapshot has seen all of it and every bucket.

        Only late buckets close then. With no early ones to offset them, they would skew
        the values that convert early.
        """
        trainer, scored = self._trainer, self._samples.traffic.rows().due
        horizons = [trainer.horizons[head.name] for head in trainer.plan.converting]
        return (
            not self._waiting
            and len(scored) > 0
            and int(scored[-1]) <= min(self._last, clock - _SILENCE - 1)
            and all(own.is_whole and own.first_closed[-1] <= self._last for own in horizons)
        )

    def take(self, clock: int, cause: str) -> None:
        if self._every:
            self._waiting, self._last = self._trainer.snapshot(clock, cause), clock

    def state(self) -> dict[str, Any]:
        return {
            "times": [self._every, self._next, self._last],
            "waiting": self._waiting and np.frombuffer(self._waiting.to_bytes(), np.uint8),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        every, upcoming, self._last = state["times"]
        self._next = upcoming if every == self._every else None
        if state["waiting"] is not None and every == self._every:
            self._waiting = Snapshot.from_bytes(state["waiting"].tobytes())
            self._samples.gate_is_open = True

    def _gate_closes(self, snapshot: Snapshot) -> int:
        return snapshot.time + (self._every or 0) // 4

    def _has_room(self, clock: int) -> bool:
        """An early snapshot's gate must lie between those of the scheduled ones."""
        if not self._every:
            return False
        gate = self._every // 4
        return self._last + gate <= clock <= on_grid(clock, self._every) - gate
