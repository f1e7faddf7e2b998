"""How many of a head's delay buckets have ever closed, and the guess at the others."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import VIEW_SAMPLE, GoalHead
from online_models.delay import Feedback
from online_models.delay_curve import DelayCurve
from streams.examples import Examples, is_sampled


class Horizon:
    def __init__(self, head: GoalHead) -> None:
        self._head = head
        self._curve: DelayCurve | None = DelayCurve(head.closes)
        self.first_closed: list[int] = []
        """When each bucket that has closed did so for the first time."""

    @property
    def edge(self) -> int | None:
        """The longest that has closed."""
        return self._head.edges[len(self.first_closed) - 1] if self.first_closed else None

    @property
    def is_whole(self) -> bool:
        return len(self.first_closed) == len(self._head.edges)

    @property
    def guesses(self) -> bool:
        return bool(self._curve and self.first_closed) and not self.is_whole

    def close(self, buckets: Array, due: Array) -> None:
        later = range(len(self.first_closed), int(buckets.max()) + 1)
        self.first_closed = [*self.first_closed, *(int(due[buckets >= k][0]) for k in later)]

    def take_over(self, old: "Horizon") -> None:
        """After a change of the buckets there is no more guessing: it needs all parents so far."""
        if old._head.closes == self._head.closes:
            self.restore(old.state())
        elif old.first_closed:
            covering = np.searchsorted(old._head.edges, self._head.edges)
            self.first_closed = [old.first_closed[k] for k in covering if k < len(old.first_closed)]
            self._curve = None

    def add(self, rows: Examples, said: Feedback) -> None:
        """`said` is this head's alone."""
        first = said.closes & (rows.bucket == 0)
        parents = rows.opened[first]
        if self._head.of_views:
            parents = parents[is_sampled(rows.key[first])].repeat(VIEW_SAMPLE)
        assert self._curve
        self._curve.add(parents, rows.opened[said.converts], rows.due[said.converts])

    def guess(self, now: int) -> tuple[Array, Array] | None:
        return (
            self._curve.guess(now, len(self.first_closed)) if self._curve and self.guesses else None
        )

    def state(self) -> dict[str, Any]:
        return {"first_closed": self.first_closed, "curve": self._curve and self._curve.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.first_closed = state["first_closed"]
        if self._curve and state["curve"]:
            self._curve.restore(state["curve"])
        else:
            self._curve = None
