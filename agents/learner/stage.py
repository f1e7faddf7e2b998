"""The learner: scores each impression, learns each label and makes snapshots, all in one order."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from agents.learner.canary_tally import CanaryTally
from agents.learner.currencies import Currencies
from agents.learner.drift import DriftMonitor
from agents.learner.feedback import (
    draws_of,
    feedback_of,
    is_asked,
    is_scored,
    outside,
    sample_of,
)
from agents.learner.guard import Guard
from agents.learner.horizon import Horizon
from agents.learner.merge import Merge
from agents.learner.prediction_log import PredictionLog
from agents.learner.snapshot_schedule import SnapshotSchedule, on_grid
from agents.learner.snapshots import Snapshot, Traffic
from agents.learner.steps import Entries, Serve, Step, Work
from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import GoalHead
from bidloop_contract.durations import MINUTE, format_duration
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from bidloop_contract.models.outputs import P_CONVERSION
from online_models.funnel import Funnel, Outcome
from online_models.heads import Batch
from online_models.slot_table import SWEEPS_TO_FORGET
from online_models.teacher import Teacher
from state.migrations import STATE_FORMAT
from state.migrations.learner import upgrade_learner
from streams.columns import pack_tree, unpack_tree
from streams.examples import NEVER, NOT_CONVERTED, ExampleBatch, Examples, RowType, head_tag

_UNTIMED_CELLS = 256, 8192
"""The fewest and most rows between two upkeeps, in a log without time."""


class Learner:
    """Its weights are a pure function of the joiners' rows, however these were cut or merged."""

    def __init__(self, plan: Plan, partitions: int) -> None:
        self._plan = plan
        self.clock = NEVER
        self.skips: list[tuple[int, int]] = []
        """Ranges of time that teach nothing."""
        self.serve: Serve | None = None
        self.converters: Array | None = None
        """For the oracle: from `converters_of`."""
        self._empty = plan.joining.no_examples
        self._merge = Merge(self._empty, partitions)
        clicks = Kind.IMPRESSION in plan.kinds and Kind.CLICK in plan.kinds
        self.funnel = Funnel(
            *(plan.layout, plan.model, plan.features.min_count, plan.goals),
            clicks=clicks,
            conversions=Kind.CONVERSION in plan.kinds,
        )
        self._horizons = {head.name: Horizon(head) for head in plan.goals.heads}
        finest = min(head.edges[0] for head in plan.goals.heads)
        self._cell = min(max(finest, MINUTE), 15 * MINUTE)
        self._predictions = PredictionLog(plan)
        self._schedule = SnapshotSchedule(plan, self._freeze)
        self._guard = Guard(plan, self.funnel, self._empty, self._cell)
        self._publishes = plan.publish.every is not None
        self._drift = DriftMonitor(
            plan.goals, self._publishes and plan.publish.on_drift and plan.timed
        )
        self._canary, self._currencies = CanaryTally(plan), Currencies()
        self._cell_ends: int | None = None
        self._last_upkeep = NEVER

    @property
    def buffered(self) -> int:
        return self._merge.buffered

    @property
    def horizons(self) -> dict[str, int | None]:
        """By goal head, the longest bucket edge that has closed."""
        return {name: horizon.edge for name, horizon in self._horizons.items()}

    def push(self, batch: ExampleBatch) -> None:
        self._merge.push(batch)

    def advance(self, until: int | None = None) -> Iterator[Step]:
        """Work up to the slowest joiner's clock. The state is whole between any two steps."""
        end = self._merge.clock if until is None else min(until, self._merge.clock)
        while self.clock < end:
            next_due = self._merge.next_due()
            if self._cell_ends is None and next_due is not None:
                self._cell_ends = on_grid(next_due, self._cell_at(next_due))
            stops = [end, *self._schedule.stops(next_due)]
            stops += [] if self._cell_ends is None else [self._cell_ends]
            if self._guard.active and next_due is not None:
                stops.append(on_grid(next_due, self._guard.step))
            rows, self.clock = self._merge.pop(min(stops))
            work = self._handle(rows) if len(rows) else None
            drifted = self.clock == self._cell_ends and self._upkeep()
            snapshot, fell = self._schedule.reach(self.clock, drifted=drifted)
            if fell:
                self._drift.reset()
            yield Step(work, snapshot)

    def final_snapshot(self) -> Snapshot:
        """The models as they stand at the end of a log."""
        return self._schedule.snapshot(self.clock, "end")

    def skip(self, start: int, end: int) -> None:
        self.skips.append((start, end))

    def repartition(self, partitions: int) -> None:
        """Go on with new joiners, which number their rows from 0. Call it after `advance`."""
        self._merge = Merge(self._empty, partitions, self.clock)

    def weights_sha256(self) -> str:
        return self.funnel.weights_sha256()

    def summary(self) -> dict[str, Any]:
        """`calibration` is predicted over observed on closed labels, with a half-life of a day."""
        horizon = self.horizons[self._plan.goals.heads[0].name]
        return {
            "horizon": None if horizon is None else format_duration(horizon),
            "calibration": self._drift.summary(),
            "outages": self._guard.alarms(),
            "canary": self._canary.summary(),
            "problems": self._currencies.problems(),
        }

    def to_bytes(self) -> bytes:
        marks = [self.clock, self._cell_ends, self._last_upkeep]
        states = {name: part.state() for name, part in self._parts().items()}
        return pack_tree({"format": STATE_FORMAT, "marks": marks, "skips": self.skips, **states})

    @classmethod
    def from_bytes(cls, plan: Plan, data: bytes, *, own: bool = False) -> Self:
        """`own` says that the bytes come from this process's own directory."""
        if plan.model.kind == "river" and not own:
            raise InputError(
                "a stock River model's state is a pickle, which is read only from the worker's "
                'own directory. Leave [state] checkpoints unset, or use kind = "fm" or "lr".'
            )
        learner, state = cls(plan, 1), unpack_tree(data)
        upgrade_learner(state, plan.layout.record, [vars(field) for field in plan.layout.fields])
        learner.clock, learner._cell_ends, learner._last_upkeep = state["marks"]
        learner.skips = [(start, end) for start, end in state["skips"]]
        for name, part in learner._parts().items():
            if name in state:
                part.restore(state[name])
        return learner

    def _cell_at(self, time: int) -> int:
        """The grid on which the models are kept up. It depends on no setting that may change."""
        if self._plan.timed:
            return self._cell
        fewest, most = _UNTIMED_CELLS
        return min(max(1 << (time // 32).bit_length(), fewest), most)

    def _handle(self, rows: Examples) -> Work:
        rows = self._currencies.screen(rows)
        batch = self._look_up(rows)
        closing = self._closing(rows)
        allowed = outside(rows, self.skips, self._plan)
        if self._guard.active:
            allowed &= self._guard.screen(rows, batch.rows, self._predictions)
        for head, own in closing.items():
            self._horizons[head.name].close(rows.bucket[own])
        asked = is_asked(rows, self._plan)
        outcome = self._learn(rows, batch, allowed, asked)
        scored, versions = self._record(rows, batch, np.flatnonzero(asked), outcome)
        labels = np.flatnonzero(rows.row_type == RowType.CLICK_LABEL)
        work = Work(
            rows=self._with_free_conversions(rows, batch, closing),
            campaigns=batch.rows[:, 0],
            scored=scored,
            served_versions=versions,
            impressions=Entries(labels, self._predictions.of_impressions(rows, labels)),
            buckets={
                head: Entries(own, self._predictions.of_parents(head, rows, own))
                for head, own in closing.items()
            },
        )
        self._predictions.expire(self.clock)
        self._drift.add(work, allowed)
        self._canary.add(rows, self.clock)
        return work

    def _closing(self, rows: Examples) -> dict[GoalHead, Array]:
        """The positions of the buckets, for each head that has any."""
        buckets = np.flatnonzero(rows.row_type == RowType.BUCKET)
        found = ((h, buckets[rows.head[buckets] == head_tag(h)]) for h in self._plan.goals.heads)
        return {head: own for head, own in found if len(own)}

    def _record(
        self, rows: Examples, batch: Batch, asked: Array, outcome: Outcome
    ) -> tuple[Entries, Array]:
        """Log the predictions. Returns those for new traffic, and their versions."""
        new = is_scored(rows)[asked]
        online = self.funnel.predictions(outcome.scores, batch.segments[asked] - 1)
        versions, served = np.zeros(len(asked), np.int64), np.full_like(online, np.nan)
        if self._publishes and len(asked):
            slots = self.funnel.table.slots_of(batch.rows, asked)
            traffic = Traffic(rows.due[asked], slots, outcome.scores)
            self._schedule.traffic.add(traffic if new.all() else traffic[new])
            if self.serve:
                versions, served = self.serve(slots, rows.due[asked])
                served[rows.viewed[asked]] = np.nan  # its later steps are those after a click
        entries = np.empty(len(asked), self._predictions.entry)
        incumbent = rows.incumbent_p_click[asked], rows.incumbent_p_conversion[asked]
        entries["predictions"] = np.column_stack([online, served, *incumbent])
        entries["scored_at"] = rows.due[asked]
        for name, hazards in outcome.hazards.items():
            entries[name] = hazards
        self._predictions.record(rows, asked, entries)
        chosen = slice(None) if new.all() else new
        return Entries(asked[chosen], entries[chosen]), versions[chosen]

    def _with_free_conversions(
        self, rows: Examples, batch: Batch, closing: dict[GoalHead, Array]
    ) -> Examples:
        """An install that never paid has no value in the logs. Its outcome is a revenue of 0."""
        for head, own in closing.items():
            last = own[rows.bucket[own] == len(head.edges) - 1]
            blank = (rows.converted_in[last] != NOT_CONVERTED) & np.isnan(rows.first_value[last])
            if blank.any() and not head.of_views:
                payers = self.funnel.values[head.goal].payers
                free = last[blank & payers.blank_is_free[batch.segments[last]]]
                first_value, revenue = rows.first_value.copy(), rows.revenue.copy()
                first_value[free] = revenue[free] = 0
                rows = replace(rows, first_value=first_value, revenue=revenue)
        return rows

    def _look_up(self, rows: Examples) -> Batch:
        draws = draws_of(rows, self._plan)
        return self.funnel.look_up(rows.features, rows.time, is_scored(rows), rows.texts, draws)

    def _learn(self, rows: Examples, batch: Batch, allowed: Array, asked: Array) -> Outcome:
        said = feedback_of(rows, self._plan, allowed, asked, self.converters)
        outcome = self.funnel.run(batch, said)
        for number, horizon in enumerate(self._horizons.values()):
            if horizon.is_short:
                horizon.add(rows, said.of_head(number))
        for head, scores in outcome.heads.items() if self._publishes else ():
            if len(scores.learned) and (
                head != P_CONVERSION or self._plan.model.delay == "buckets"
            ):
                slots = self.funnel.table.slots_of(batch.rows, scores.learned)
                self._schedule.add(head, sample_of(head, rows, slots, scores, self._plan))
        return outcome

    def _upkeep(self) -> bool:
        """What is done at the end of each cell of the grid. Returns whether rates have changed."""
        changed = self._learn_held()
        forget_after = self._plan.features.forget_after
        if forget_after and self._last_upkeep > NEVER:
            sweep = forget_after // SWEEPS_TO_FORGET
            if self.clock // sweep > self._last_upkeep // sweep:
                self._guard.forget(self.funnel.forget_stale(), self.clock)
        for name, horizon in self._horizons.items():
            if guess := horizon.guess(self.clock):
                self.funnel.models[name].guess_buckets(*guess)
        self.funnel.upkeep()
        elapsed = self.clock - self._last_upkeep
        self._cell_ends, self._last_upkeep = None, self.clock
        return self._drift.close_cell(elapsed) or (changed and self._plan.publish.on_drift)

    def _learn_held(self) -> bool:
        """Learn the labels that the guard lets go. Returns whether it believed a change."""
        rows, believed = self._guard.close_cell(self.clock)
        if len(rows):
            allowed = outside(rows, self.skips, self._plan)
            rows = replace(rows, due=np.full(len(rows), self.clock))  # samples stay in order
            self._learn(rows, self._look_up(rows), allowed, asked=np.zeros_like(allowed))
        return believed

    def _freeze(self) -> tuple[Teacher, dict[str, int | None]]:
        return self.funnel.teacher(), self.horizons if self._plan.timed else {}

    def _parts(self) -> dict[str, Any]:
        parts = {"merge": self._merge, "funnel": self.funnel, "predictions": self._predictions}
        parts |= {"canary": self._canary, "currencies": self._currencies}
        parts |= {f"horizon.{name}": horizon for name, horizon in self._horizons.items()}
        return parts | {"schedule": self._schedule, "guard": self._guard, "drift": self._drift}
