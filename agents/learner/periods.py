"""The periods of time after which the models are kept up and the guard rules."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.plan import Plan
from bidloop_contract.durations import DAY, HOUR, MINUTE
from streams.examples import NEVER, Examples, RowType

_LONGEST = 8 * HOUR
_FULL = 2048
"""A long period ends early after so many rows, and is chosen to hold at most half of them."""
_WEIGHTS = np.array([{RowType.CLICK: 256, RowType.CONVERSION: 64}.get(own, 1) for own in RowType])
"""A positive counts as many rows. The guard hears of them only at the period's end, and by then a
flood or a silence must have done little harm."""
_AGE_IN_PERIODS = 32
"""A young model changes fast, so its periods are short."""
_UNTIMED = 256, 8192
"""The fewest and most rows in a period, in a log without time."""


def on_grid(time: int, step: int) -> int:
    """The first multiple of `step` at or after `time`."""
    return -(-time // step) * step


class Periods:
    """Each period has a fixed cost. So on thin traffic they grow long, and a log costs by its
    events and not by its calendar. They depend on no setting that is tuned."""

    def __init__(self, plan: Plan) -> None:
        finest = min(head.edges[0] for head in plan.goals.heads)
        self.shortest = self._length = min(max(finest, MINUTE), 15 * MINUTE)
        self._timed = plan.timed
        self._rows = self._daily = self._age = 0
        self.end: int | None = None
        """Of the current one. None until a row has begun it."""
        self.last_end = NEVER

    @property
    def is_long(self) -> bool:
        return self._length > self.shortest

    def begin(self, due: int) -> None:
        """Unless one has begun, do so for a row that is due then."""
        if self.end is None:
            fewest, most = _UNTIMED
            by_rows = min(max(1 << (due // 32).bit_length(), fewest), most)
            self.end = on_grid(due, self._length if self._timed else by_rows)

    def room(self, upcoming: Examples, most: int) -> int:
        """How many rows the current one can take, up to `most`."""
        if not self.is_long:
            return most
        filled = self._rows + _WEIGHTS[upcoming.row_type[:_FULL]].cumsum()
        return min(int(filled.searchsorted(_FULL)) + 1, most) if (filled >= _FULL).any() else most

    def add(self, rows: Examples, clock: int) -> None:
        self._rows += int(_WEIGHTS.take(rows.row_type).sum())
        if self.is_long and self._rows >= _FULL:
            self.end = clock

    def close(self, clock: int, *, hurry: bool) -> None:
        """With `hurry`, the next one is short whatever the traffic."""
        elapsed = min(clock - self.last_end, DAY) if self.last_end > NEVER else self.shortest
        self._age += elapsed
        # By the last day too, or an accident's silence would itself make the periods long.
        self._daily = self._daily * (DAY - elapsed) // DAY + self._rows
        half_full = _FULL / 2 / max(self._rows / elapsed, self._daily / DAY, 1 / DAY)
        longest = min(_LONGEST, half_full, self._age // _AGE_IN_PERIODS)
        self._length = self.shortest
        while self._timed and not hurry and 2 * self._length <= longest:
            self._length *= 2
        self.end, self.last_end, self._rows = None, clock, 0

    def state(self) -> dict[str, Any]:
        counts = [self._length // self.shortest, self._rows, self._daily, self._age]
        return {"ends": [self.end, self.last_end], "counts": counts}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.end, self.last_end = state["ends"]
        times, self._rows, self._daily, self._age = state["counts"]
        self._length = self.shortest * times
