"""How many of a head's delay buckets have ever closed, and the guess at the others."""

from collections.abc import Mapping
from typing import Any

from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import VIEW_SAMPLE, GoalHead
from online_models.delay import Feedback
from online_models.delay_curve import DelayCurve
from streams.examples import Examples, is_sampled


class Horizon:
    def __init__(self, head: GoalHead) -> None:
        self._head, self._closed, self._curve = head, 0, DelayCurve(head.closes)

    @property
    def edge(self) -> int | None:
        """The longest that has closed."""
        return self._head.edges[self._closed - 1] if self._closed else None

    @property
    def is_short(self) -> bool:
        return 0 < self._closed < len(self._head.edges)

    def close(self, buckets: Array) -> None:
        self._closed = max(self._closed, int(buckets.max(initial=-1)) + 1)

    def add(self, rows: Examples, said: Feedback) -> None:
        """`said` is this head's alone."""
        first = said.closes & (rows.bucket == 0)
        parents = rows.opened[first]
        if self._head.of_views:
            parents = parents[is_sampled(rows.key[first])].repeat(VIEW_SAMPLE)
        self._curve.add(parents, rows.opened[said.converts], rows.due[said.converts])

    def guess(self, now: int) -> tuple[Array, Array] | None:
        return self._curve.guess(now, self._closed) if self.is_short else None

    def state(self) -> dict[str, Any]:
        return {"closed": self._closed, "curve": self._curve.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._closed = state["closed"]
        if state["curve"]:
            self._curve.restore(state["curve"])
