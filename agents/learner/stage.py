"""The learner: scores each impression, learns each label and makes snapshots, all in one order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from agents.learner.canary_tally import CanaryTally
from agents.learner.contest import Contest
from agents.learner.currencies import Currencies
from agents.learner.drift import DriftMonitor
from agents.learner.feedback import Labels, feedback_of, outside
from agents.learner.guard import Guard
from agents.learner.merge import Merge
from agents.learner.periods import Periods, on_grid
from agents.learner.snapshot_schedule import SnapshotSchedule
from agents.learner.snapshots import Snapshot
from agents.learner.steps import Step, Work, predictions_of
from agents.learner.trainer import Trainer
from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.durations import format_duration
from bidloop_contract.errors import InputError
from online_models.heads import Batch
from online_models.shards.evicted import Bounds, runs_in_use
from online_models.shards.server import Hold, ParameterServer, Servers
from online_models.slot_table import SWEEPS_TO_FORGET
from state.migrations import STATE_FORMAT
from state.migrations.learner import upgrade_learner
from streams.columns import pack_tree, unpack_tree
from streams.creatives.vectors import CreativeVectors
from streams.examples import NEVER, NOT_CONVERTED, ExampleBatch, Examples
from streams.features import CAMPAIGN

_ROWS_AT_ONCE = 1 << 15


class Learner:
    """Its weights are a pure function of the joiners' rows, however these were cut or merged."""

    def __init__(
        self,
        plan: Plan,
        partitions: int,
        upcoming: Sequence[Plan] = (),
        servers: Servers | None = None,
    ) -> None:
        """Rows that are ahead of the clock keep what the `upcoming` plans need of them."""
        self._plan, self._servers = plan, servers or ParameterServer()
        self.clock = NEVER
        self.skips: list[tuple[int, int]] = []
        """Ranges of time that teach nothing."""
        self.converters: Array | None = None
        """For the oracle: from `converters_of`."""
        self._empty = plan.joining.including(later.joining for later in upcoming).no_examples
        self._merge = Merge(self._empty, partitions)
        plans = plan, *plan.challengers.values()
        self._trainers = [Trainer(own, self._servers, plan.trainers) for own in plans]
        self._trainer = self._trainers[0]
        self._challengers = dict(zip(plan.challengers, self._trainers[1:], strict=True))
        self._contests = {name: Contest() for name in plan.challengers}
        self.funnel = self._trainer.funnel
        self._periods, self._schedule = Periods(plan), SnapshotSchedule(self._trainer)
        self._guard = Guard(plan, [trainer.funnel for trainer in self._trainers], self._periods)
        watches_drift = bool(plan.publish.every and plan.publish.on_drift and plan.timed)
        self._drift = DriftMonitor(plan.goals, watches_drift)
        self._canary, self._currencies = CanaryTally(plan), Currencies()
        # No stretch of rows can bring more new values than half a working set.
        most = min(own.features.working_set // 2 // len(own.layout.columns) for own in plans)
        self._stretch = min(max(most, 1), _ROWS_AT_ONCE)

    def push(self, batch: ExampleBatch) -> None:
        self._merge.push(batch)

    def advance(self, until: int | None = None, *, patient: bool = False) -> Iterator[Step]:
        """Work up to the slowest joiner's clock. The state is whole between any two steps.

        If `patient`, it leaves a step for later that only that clock would end. The steps then do
        not depend on how the rows came.
        """
        end = self._merge.clock if until is None else min(until, self._merge.clock)
        periods = self._periods
        while self.clock < end:
            next_due = self._merge.next_due()
            stops = self._schedule.stops(next_due)
            if next_due is not None:
                periods.begin(next_due)
                if self._guard.active and not periods.is_long:
                    stops.append(on_grid(next_due, self._guard.step))
            stops += [] if periods.end is None else [periods.end]
            stretches, begun = divmod(self._merge.popped, self._stretch)
            most = periods.room(self._merge.ready, self._stretch - begun)
            if patient and len(self._merge.ready) < most and all(stop > end for stop in stops):
                return
            rows, self.clock = self._merge.pop(min([end, *stops]), most)
            work = self._handle(rows.like(self._plan.joining.no_examples)) if len(rows) else None
            if self._merge.popped // self._stretch > stretches:
                self._make_room()
            periods.add(rows, self.clock)
            drifted = self.clock == periods.end and self._upkeep()
            snapshot, fell = self._schedule.reach(self.clock, drifted=drifted)
            if fell:
                self._drift.reset()
            yield Step(work, snapshot)

    def rests(self) -> bool:
        """Whether its last snapshot stands until traffic comes again."""
        return self._schedule.rests(self.clock)

    def final_snapshot(self) -> Snapshot:
        """The models as they stand at the end of a log."""
        return self._trainer.snapshot(self.clock, "end")

    def know(self, catalogue: CreativeVectors) -> bool:
        """The creatives from now on. Returns whether they are others than before."""
        known = [trainer.funnel.creatives for trainer in self._trainers]
        return sum(own.know(catalogue) for own in known if own) > 0

    def skip(self, start: int, end: int) -> None:
        self.skips.append((start, end))

    def repartition(self, partitions: int) -> None:
        """Go on with new joiners, which number their rows from 0. Call it after `advance`."""
        popped, self._merge = self._merge.popped, Merge(self._empty, partitions, self.clock)
        self._merge.popped = popped

    def changed(self, plan: Plan, upcoming: Sequence[Plan], promoted: str | None = None) -> Self:
        """A learner that goes on from here with another plan, and soon has a snapshot to show.

        With `promoted`, that challenger's models become those in service.
        """
        new = type(self)(plan, 1, upcoming, self._servers)
        new.clock, new.skips, new._periods.last_end = self.clock, self.skips, self._periods.last_end
        for name in ("merge", "canary", "currencies"):
            new._parts()[name].restore(self._parts()[name].state())
        new._trainer.take_over(self._challengers[promoted] if promoted else self._trainer)
        same = replace(plan, challengers={}).fingerprint() == (
            replace(self._plan, challengers={}).fingerprint()
        )
        for name, trainer in new._challengers.items():
            trainer.take_over(self._challengers.get(name, new._trainer))
            earlier = self._plan.challengers.get(name)
            if same and earlier and earlier.settings() == trainer.plan.settings():
                new._contests[name] = self._contests[name]
        new._guard.take_over(self._guard, self.clock)
        if self.clock > NEVER:
            new._periods.begin(self.clock + 1)
            new._schedule.take(self.clock, "change")
        new._hold_runs()
        return new

    def weights_sha256(self) -> str:
        return self.funnel.weights_sha256()

    def runs(self) -> set[str]:
        """The files of evicted weights that `to_bytes` names."""
        return {name for held in self._runs_in_use().values() for name in held.runs}

    def problems(self) -> Iterator[str]:
        if self.funnel.creatives:
            yield from self.funnel.creatives.problems()
        evicted, capacity = self.funnel.evicted, self._plan.features.capacity
        if evicted.shed and len(evicted) > capacity // 2:
            yield (
                f"The parameter servers are full, so the {evicted.shed:,} least useful values have "
                "lost their weights. To keep more, raise capacity under [features]."
            )

    def summary(self) -> dict[str, Any]:
        """`calibration` and `campaigns` are of closed labels, with a half-life of a day."""
        horizon = self._trainer.horizons[self._plan.goals.heads[0].name].edge
        creatives = self.funnel.creatives
        return {
            "horizon": None if horizon is None else format_duration(horizon),
            "calibration": self._drift.summary(),
            "campaigns": self._drift.largest(self.funnel.table.names[CAMPAIGN]),
            "outages": self._guard.alarms(),
            "crosses": self._trainer.crosses.found(),
            "creatives": creatives and creatives.summary(self.funnel.named_heads()),
            "values": {
                "in_memory": len(self.funnel.table),
                "evicted": len(self.funnel.evicted),
                "shed": self.funnel.evicted.shed,
            },
            "canary": self._canary.summary(),
            "problems": [*self._currencies.problems(), *self.problems()],
            "challengers": {name: contest.result() for name, contest in self._contests.items()},
        }

    def to_bytes(self) -> bytes:
        states = {name: part.state() for name, part in self._parts().items()}
        return pack_tree(
            {"format": STATE_FORMAT, "clock": self.clock, "skips": self.skips, **states}
        )

    @classmethod
    def from_bytes(
        cls,
        plan: Plan,
        data: bytes,
        upcoming: Sequence[Plan] = (),
        servers: Servers | None = None,
        *,
        own: bool = False,
    ) -> Self:
        """`own` says that the bytes come from this process's own directory."""
        if plan.has_stock_model and not own:
            raise InputError(
                "a stock River model's state is a pickle, which is read only from the worker's "
                'own directory. Leave [state] checkpoints unset, or use kind = "fm" or "lr".'
            )
        learner, state = cls(plan, 1, upcoming, servers), unpack_tree(data)
        upgrade_learner(state, plan.layout.record, [vars(field) for field in plan.layout.fields])
        learner.clock = state["clock"]
        learner.skips = [(start, end) for start, end in state["skips"]]
        for name, part in learner._parts().items():
            if name in state:
                part.restore(state[name])
        learner._hold_runs()
        return learner

    def _handle(self, rows: Examples) -> Work:
        plan, trainer = self._plan, self._trainer
        rows = self._currencies.screen(rows)
        batch, allowed = trainer.look_up(rows), outside(rows, self.skips, plan)
        if self._guard.active:
            allowed &= self._guard.screen(rows, batch.rows, trainer.first_chances)
        labels = Labels.of(rows, plan, allowed)
        said = feedback_of(rows, plan, allowed, labels.asked, self.converters)
        ours = trainer.handle(rows, batch, said, labels)
        theirs = [c.handle(rows, c.look_up(rows), said, labels) for c in self._challengers.values()]
        if self._guard.active:
            self._guard.expect(ours.chance, ours.chance_next, labels.stands_for)
        for contest, own in zip(self._contests.values(), theirs, strict=True):
            contest.add(rows.due, labels, ours, own)
        self._drift.add(labels, batch.rows[:, 0], ours.chance)
        self._canary.add(rows, self.clock)
        return Work.of(
            self._with_free_conversions(rows, batch, labels.buckets),
            *(predictions_of(plan, ours, theirs), ours.slots),
            first_closed={name: own.first_closed for name, own in trainer.horizons.items()},
        )

    def _with_free_conversions(
        self, rows: Examples, batch: Batch, closing: Mapping[str, Array]
    ) -> Examples:
        """An install that never paid has no value in the logs. Its outcome is a revenue of 0."""
        for head in self._plan.goals.steps.values():
            own = closing.get(head.name, rows.key[:0])
            last = own[rows.bucket[own] == len(head.edges) - 1]
            blank = (rows.converted_in[last] != NOT_CONVERTED) & np.isnan(rows.first_value[last])
            if blank.any():
                payers = self.funnel.values[head.goal].payers
                free = last[blank & payers.blank_is_free[batch.segments[last]]]
                first_value, revenue = rows.first_value.copy(), rows.revenue.copy()
                first_value[free] = revenue[free] = 0
                rows = replace(rows, first_value=first_value, revenue=revenue)
        return rows

    def _upkeep(self) -> bool:
        """What is done at the end of each period. Returns whether rates have changed."""
        changed, before = self._learn_held(), self._periods.last_end
        for trainer in self._trainers:
            sweep = (trainer.plan.features.forget_after or 0) // SWEEPS_TO_FORGET
            if sweep and NEVER < before < self.clock // sweep * sweep:
                self._let_go(trainer, trainer.funnel.forget_stale())
            trainer.upkeep(self.clock)
        self._periods.close(self.clock, hurry=self._guard.is_alert())
        return self._drift.close_period(self.clock - before) or (
            changed and self._plan.publish.on_drift
        )

    def _make_room(self) -> None:
        for trainer in self._trainers:
            bounds = Bounds(trainer.plan.features.working_set, trainer.plan.features.capacity)
            if len(rows := trainer.funnel.make_room(bounds)):
                self._let_go(trainer, rows)

    def _let_go(self, trainer: Trainer, table_rows: Array) -> None:
        if trainer is self._trainer:
            self._guard.forget(table_rows, self.clock)
            self._drift.forget(table_rows)
        self._hold_runs()

    def _hold_runs(self) -> None:
        self._servers.ask(self._runs_in_use())

    def _runs_in_use(self) -> dict[int, Hold]:
        return runs_in_use(trainer.funnel.evicted for trainer in self._trainers)

    def _learn_held(self) -> bool:
        """Learn the labels that the guard lets go. Returns whether it believed a change."""
        rows, believed = self._guard.close_period(self.clock)
        if len(rows):
            allowed = outside(rows, self.skips, self._plan)
            rows = replace(rows, due=np.full(len(rows), self.clock))  # samples stay in order
            said = feedback_of(rows, self._plan, allowed, np.zeros_like(allowed), self.converters)
            for trainer in self._trainers:
                trainer.learn(rows, trainer.look_up(rows), said)
        return believed

    def _parts(self) -> dict[str, Any]:
        parts = {"merge": self._merge, "periods": self._periods, **self._trainer.parts()}
        for name, trainer in self._challengers.items():
            own = trainer.parts() | {"contest": self._contests[name]}
            parts |= {f"challengers.{name}.{key}": part for key, part in own.items()}
        parts |= {"canary": self._canary, "currencies": self._currencies}
        return parts | {"schedule": self._schedule, "guard": self._guard, "drift": self._drift}
