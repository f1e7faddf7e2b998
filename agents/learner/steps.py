"""What the learner gives back for each stretch of events."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from agents.learner.feedback import is_scored
from agents.learner.snapshots import Snapshot
from agents.learner.trainer import Forecasts
from agents.plan import Plan
from bidloop_contract.arrays import Array, Float32s, Int32s
from bidloop_contract.config.goals import GoalHead
from bidloop_contract.models.outputs import P_CLICK
from streams.columns import pack_tree, unpack_tree
from streams.examples import Examples
from streams.named_columns import concatenate

_ROWS_AT_ONCE = 1 << 16


def hazard_column(plan: Plan, head: GoalHead, edge: int) -> str:
    """It bears the edge and not its number, so it outlasts a change of the buckets."""
    return f"hazard.{plan.table_of(head)}.{edge}"


def prediction_columns(plan: Plan) -> list[str]:
    """The online models' predictions, each goal head's hazard up to each edge, and the chances
    that the challengers give."""
    hazards = (hazard_column(plan, h, edge) for h in plan.converting for edge in h.edges)
    rivals = (f"challenger_{name}_{own}" for name in plan.challengers for own in _chances(plan))
    return [*plan.goals.predicted, *hazards, *rivals]


def predictions_of(plan: Plan, ours: Forecasts, challengers: Sequence[Forecasts]) -> Array:
    chances = [plan.goals.predicted.index(name) for name in _chances(plan)]
    hazards = (own.cumsum(axis=1) for own in ours.hazards.values())
    return np.hstack(
        [ours.predictions, *hazards, *(c.predictions[:, chances] for c in challengers)]
    )


def _chances(plan: Plan) -> list[str]:
    return [P_CLICK, *(head.name for head in plan.converting)]


@dataclass(frozen=True)
class Work:
    """A stretch of rows with what was predicted for them, which is all that the recorder needs."""

    rows: Examples
    """Without their features."""
    predictions: Float32s
    """For the scored rows, in the order of `prediction_columns`. It may have no columns."""
    slots: Int32s
    """Theirs too."""
    first_closed: Mapping[str, Sequence[int]]
    """By goal head, when each bucket that has closed did so for the first time."""

    @classmethod
    def of(cls, rows: Examples, *scored: Array, first_closed: Mapping[str, Sequence[int]]) -> Self:
        """Without predictions and slots, where there is no learner."""
        nothing: Array = np.empty((np.count_nonzero(is_scored(rows)), 0), np.float32)
        predictions, slots = scored or (nothing, nothing)
        return cls(
            replace(rows, features=np.empty(len(rows), [])), predictions, slots, first_closed
        )

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        predictions = concatenate([part.predictions for part in parts])
        slots = concatenate([part.slots for part in parts])
        rows = Examples.concat([part.rows for part in parts])
        return cls(rows, predictions, slots, parts[-1].first_closed)

    def __getitem__(self, chosen: Array) -> Self:
        """The rows of a mask."""
        own = chosen[is_scored(self.rows)]
        predictions, slots = self.predictions.compress(own, 0), self.slots.compress(own, 0)
        return type(self)(self.rows[chosen], predictions, slots, self.first_closed)

    def split(self, most_bytes: int) -> Iterator[Self]:
        arrays = *self.rows.arrays().values(), self.predictions, self.slots
        most = max(most_bytes // sum(array[:1].nbytes for array in arrays), 1)
        before = np.append(0, is_scored(self.rows).cumsum())
        for start in range(0, len(self.rows), most):
            own = slice(before[start], before[min(start + most, len(self.rows))])
            rows = self.rows[start : start + most]
            yield type(self)(rows, self.predictions[own], self.slots[own], self.first_closed)

    def to_bytes(self) -> bytes:
        return pack_tree(vars(self) | {"rows": self.rows.arrays()})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stored = unpack_tree(data)
        return cls(**stored | {"rows": Examples(**stored["rows"])})


class Gathering:
    """The learner's steps are small, and each call of a recorder has a fixed cost."""

    def __init__(self, record: Callable[[Work], None]) -> None:
        self._record, self._rows = record, 0
        self.waiting: list[Work] = []

    def add(self, work: Work) -> None:
        self.waiting.append(work)
        self._rows += len(work.rows) + 64
        if self._rows >= _ROWS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if self.waiting:
            self._record(Work.concat(self.waiting))
        self.waiting, self._rows = [], 0


@dataclass(frozen=True)
class Step:
    work: Work | None
    snapshot: Snapshot | None
    """One whose gate has just closed."""
