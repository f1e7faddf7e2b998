"""The guard: it keeps labels that an accident upstream has spoiled away from the models.

Labels from a suspicious stretch are held. They are learned if the stretch turns out normal or the
change lasts, and skipped if it was an accident.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import Any

import numpy as np

from agents.learner.feedback import by_bucket, heads_of, is_late_click
from agents.learner.first_chances import FirstChances
from agents.learner.guard import screening, watches
from agents.learner.guard.alarms import Alarm
from agents.learner.guard.roster import Roster
from agents.learner.guard.rulings import Rulings
from agents.learner.guard.screening import ACCIDENT, HOLD, LEARN, Heard, Windows
from agents.learner.guard.watches import CLICKS, EVERYONE
from agents.learner.periods import Periods, on_grid
from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import VIEW_SAMPLE
from bidloop_contract.durations import MINUTE, SECOND
from bidloop_contract.events.kinds import Kind
from bidloop_contract.models.outputs import P_CLICK
from online_models.carry_over import Rebucketing
from online_models.funnel import Funnel
from online_models.slot_table import SlotTable
from streams.examples import NEVER, Examples, RowType, head_tag, is_sampled
from streams.hashing import mix

MAX_HELD = 250_000
"""Labels of clicks, and as many of goals. Of more, a random sample is held."""
_LONG_SILENCE = 0.2
"""As a habit, this is about six hours without a conversion."""


class Guard:
    def __init__(self, plan: Plan, funnels: Sequence[Funnel], periods: Periods) -> None:
        """It goes by the first of the funnels, and tells all of what it believes."""
        self._plan, self._funnels, self._periods = plan, funnels, periods
        empty = plan.joining.no_examples
        self.active = plan.outage.detect and plan.timed
        self.step = periods.shortest
        """In a short period, no stretch that the learner handles at once may pass a multiple of
        this, so that the prediction for a label is on record by the time that it is screened."""
        if self.active and Kind.IMPRESSION in plan.kinds:
            self.step = min(self.step, max(plan.join.click_window, MINUTE))
        self._heads = plan.goals.heads
        self._windows = _windows_of(plan)
        self._roster = Roster(plan)
        self._rulings = Rulings(
            plan.outage, lambda owner: self._roster.name_of(owner, self._table.names)
        )
        self._held = [[empty], [empty]]
        """The labels of clicks, and those of goals."""
        self._unheard: list[Heard] = []
        """A long period is handled at once, so its labels reach the watches only at its end."""
        self._accidents = np.empty(0, ACCIDENT)
        self._closed = self._opened = NEVER
        self._first = np.full(self._windows.starts.shape, NEVER)
        """When it began to watch each bucket."""

    def screen(self, rows: Examples, table_rows: Array, chances: FirstChances) -> Array:
        """Which rows may be learned now. The others are held or skipped."""
        if self._opened < rows.due[0] and not self._periods.is_long:
            self._open_period(on_grid(int(rows.due[0]), self._periods.shortest))
        roster = self._roster
        roster.enrol(rows, table_rows)
        labels = (rows.row_type == RowType.CLICK_LABEL) | is_late_click(rows, self._plan)
        if self._plan.model.delay == "buckets":
            labels |= rows.row_type >= RowType.BUCKET
            labels |= rows.row_type == RowType.CONVERSION
        at = np.flatnonzero(labels)
        heard, verdicts = self._hear(rows, table_rows, at), np.empty(len(at), np.int8)
        known = roster.watches, self._accidents, self._windows
        if self._periods.is_long:
            screening.judge(*known, heard, verdicts)
        else:
            self._recall(heard, rows, at, chances)
            screening.listen(*known, heard, 0, len(at), verdicts)
        self._screened = heard, at
        if len(held := at[verdicts == HOLD]):
            converts = rows.row_type[held] >= RowType.BUCKET
            self._hold(0, rows[held[~converts]])
            self._hold(1, rows[held[converts]])
        allowed = np.ones(len(rows), np.bool_)
        allowed[at] = verdicts == LEARN
        return allowed

    def expect(self, chance: Array, chance_next: Array, stands_for: Array) -> None:
        """What was predicted for the rows just screened, as `Forecasts` and `Labels` have it."""
        heard, at = self._screened
        weights = stands_for[at]
        heard.chance_next[:] = chance_next[at] * weights
        if self._periods.is_long:
            chances = np.where(weights > 0, chance[at] * weights, 0)
            heard.chance[:] = np.where(heard.bucket == 0, chances, np.nan)
            self._unheard.append(heard)
        else:
            screening.fill(self._roster.pools, heard, 0, len(at))

    def is_alert(self) -> bool:
        """Whether it has an alarm to follow, or labels to let go."""
        return bool(self._rulings.open_alarms()) or any(map(len, chain(*self._held)))

    def close_period(self, clock: int) -> tuple[Examples, bool]:
        """Returns the labels that are held no longer, and whether a change was believed."""
        if not self.active:
            return self._release(), False
        self._catch_up(clock)
        roster, short = self._roster, self._periods.shortest
        suspects = np.empty(roster.watches.shape, np.bool_)
        beliefs = []
        if watches.find_suspects(roster.watches, clock, suspects) or self._rulings.open_alarms():
            beliefs = self._rulings.rule(roster.watches, roster.kinds, suspects, clock)
            self._list_accidents(clock)
        watches.close_period(roster.watches, suspects, clock, max(clock - self._closed, short))
        self._closed = clock
        for (owner, feed, change), funnel in product(beliefs, self._funnels):
            (row,) = funnel.table.rows_like(self._table, roster.rows[[owner]]).tolist()
            name = self._plan.goals.head_names[feed]
            if change is not None:
                funnel.expect_change(name, None if owner == EVERYONE else row, change)
            elif owner == EVERYONE:  # a campaign's own delays move freely as it is
                funnel.models[name].expect_other_delays()
        for head, usual in zip(self._heads, roster.watches["usual"][EVERYONE, 1:], strict=True):
            for funnel in self._funnels if usual[0] > _LONG_SILENCE else ():
                funnel.expect_uploads(head.name, clock)
        return self._release(), any(belief.change for belief in beliefs)

    @property
    def _table(self) -> SlotTable:
        return self._funnels[0].table

    def forget(self, table_rows: Array, clock: int) -> None:
        self._catch_up(clock)
        self._renumber(self._roster.forget(table_rows), clock)

    def take_over(self, old: "Guard", clock: int) -> None:
        """Go on from the guard of another plan, for the heads and buckets that are still there."""
        old._catch_up(clock)
        kept, (clicks, goals) = [], map(_sampled, old._held)
        self._held[0] = [clicks.like(self._plan.joining.no_examples)]
        for was, head in self._plan.goals.kept_from(old._plan.goals):
            numbers, buckets = (
                (old._heads.index(was), self._heads.index(head)),
                Rebucketing.of(was, head),
            )
            kept.append((*numbers, buckets))
            same = buckets.nearest[buckets.same]
            self._first[numbers[1], np.flatnonzero(buckets.same)] = old._first[numbers[0], same]
            if buckets.same[: len(was.edges)].all():  # or its labels are of other buckets
                own = goals[(goals.head == head_tag(was)) & (goals.bucket < len(same))]
                own = replace(own, head=np.full(len(own), head_tag(head), np.uint32))
                self._held[1].append(own.like(self._plan.joining.no_examples))
        self._held[1] = [Examples.merged(self._held[1])]
        feeds = {CLICKS: CLICKS} | {was + 1: now + 1 for was, now, _ in kept}
        alarms = [alarm for alarm in old._rulings.alarms if alarm.feed in feeds]
        self._rulings.alarms = [replace(alarm, feed=feeds[alarm.feed]) for alarm in alarms]
        self._closed = old._closed
        rows = self._table.rows_like(old._table, old._roster.rows)
        self._renumber(self._roster.take_over(old._roster, rows, kept), clock)

    def alarms(self) -> list[dict[str, Any]]:
        return [alarm.describe(self._heads) for alarm in self._rulings.alarms]

    def state(self) -> dict[str, Any]:
        return {
            "roster": self._roster.state() if self.active else None,
            "alarms": [vars(alarm) for alarm in self._rulings.alarms],
            "held": [_sampled(parts).arrays() for parts in self._held],
            "unheard": [*map(list, self._unheard and [_joined(self._unheard)])],
            "times": [self._first, self._closed, self._opened],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._rulings.alarms = [Alarm(**alarm) for alarm in state["alarms"]]
        self._held = [
            [Examples(**columns).like(self._plan.joining.no_examples)] for columns in state["held"]
        ]
        if self.active and state["roster"]:
            self._roster.restore(state["roster"])
            self._first, self._closed, self._opened = state["times"]
            self._unheard = [Heard(*columns) for columns in state["unheard"]]
        else:  # it starts afresh, and lets go of what it held
            for alarm in self._rulings.alarms:
                alarm.owner = EVERYONE if alarm.owner == EVERYONE else -1
            for alarm in self._rulings.open_alarms():
                alarm.end, alarm.believed = alarm.until, True
        self._list_accidents(self._closed)
        self._trust_buckets()

    def _renumber(self, numbers: Array, clock: int) -> None:
        """An alarm ends with its watch."""
        for alarm in self._rulings.alarms:
            alarm.owner = int(numbers[alarm.owner]) if alarm.owner >= 0 else -1
            if alarm.owner < 0 and alarm.end is None:
                alarm.end = clock
        self._list_accidents(clock)

    def _open_period(self, ends: int) -> None:
        self._first[self._first == NEVER] = ends
        self._closed = ends - self._periods.shortest if self._closed == NEVER else self._closed
        self._opened, roster = ends, self._roster
        self._trust_buckets()
        screening.drain(roster.watches, roster.pools, self._windows, self._closed, ends)
        if self._rulings.open_alarms():
            for feed in range(1, len(self._heads) + 1):
                self._discount_alarmed(feed)

    def _catch_up(self, clock: int) -> None:
        if self._unheard:
            heard, roster, self._unheard = _joined(self._unheard), self._roster, []
            span = max(self._closed, self._opened), clock, self._periods.shortest
            known = roster.watches, roster.pools, self._accidents, self._windows
            screening.catch_up(*known, heard, span, np.empty(len(heard.due), np.int8))
            self._opened = clock
            self._trust_buckets()

    def _trust_buckets(self) -> None:
        """Predictions for a bucket are guesses until it has closed."""
        *_, starts, closes, trusted = self._windows
        trusted[:] = (starts >= self.step) & (closes + starts <= self._opened - self._first)

    def _discount_alarmed(self, feed: int) -> None:
        """Conversions under an alarm reach no other watch, so none may wait for them."""
        watched, kinds = self._roster.watches[:, feed], self._roster.kinds
        fewest, alarmed = watched["flow"][:, 0].copy(), watched["alarmed"]
        for kind in np.unique(kinds[alarmed]).tolist():
            share = fewest[alarmed & (kinds == kind)].sum() / max(fewest[EVERYONE], 1e-30)
            watched["flow"][~alarmed & (kinds != kind), 0] *= max(1 - share, 0)

    def _hear(self, rows: Examples, table_rows: Array, at: Array) -> Heard:
        due, row_type = rows.due[at], rows.row_type[at]
        happened, arrivals = due.copy(), np.flatnonzero(row_type == RowType.CONVERSION)
        happened[arrivals] -= (rows.lag[at[arrivals]].clip(0, 1e9) * SECOND).astype(np.int64)
        chance, sound = np.full(len(at), np.nan), np.zeros(len(at), np.bool_)
        owners = self._roster.owners(table_rows, rows.due).take(at, axis=0)
        known = rows.opened[at], rows.bucket[at], rows.clicked[at], rows.converted_in[at], happened
        of_goals = (row_type >= RowType.BUCKET) | (row_type == RowType.CONVERSION)
        feed = (heads_of(rows, self._plan.goals)[at] + 1) * of_goals
        return Heard(due, row_type, feed, *known, chance, chance.copy(), sound, owners)

    def _recall(self, heard: Heard, rows: Examples, at: Array, chances: FirstChances) -> None:
        """Fill in the predictions that were made in an earlier step."""
        earlier = -(-heard.opened // self.step) * self.step < heard.due
        shown = np.flatnonzero(earlier & (heard.row_type == RowType.CLICK_LABEL))
        heard.chance[shown] = chances.recall(P_CLICK, rows, at[shown])
        closes = earlier & (heard.row_type == RowType.BUCKET) & (heard.bucket == 0)
        for feed, head in enumerate(self._heads, 1):
            if len(closing := np.flatnonzero(closes & (heard.feed == feed))):
                found = chances.recall(head.name, rows, at[closing])
                if head.of_views:
                    found = np.where(is_sampled(rows.key[at[closing]]), VIEW_SAMPLE * found, 0)
                heard.chance[closing] = found

    def _hold(self, feed: int, rows: Examples) -> None:
        self._held[feed].append(rows)
        if sum(map(len, self._held[feed])) > 2 * MAX_HELD:
            self._held[feed] = [_sampled(self._held[feed])]

    def _release(self) -> Examples:
        return Examples.concat([self._judge_held(feed) for feed in range(len(self._held))])

    def _judge_held(self, feed: int) -> Examples:
        held = _sampled(self._held[feed])
        self._held[feed] = [held]
        if not len(held):
            return held
        unsighted = np.zeros(len(held), np.bool_)
        table_rows = self._table.look_up(held.features, held.time, unsighted, held.texts)
        heard = self._hear(held, table_rows, np.arange(len(held)))
        verdicts = np.empty(len(held), np.int8)
        screening.judge(self._roster.watches, self._accidents, self._windows, heard, verdicts)
        self._held[feed] = [held[verdicts == HOLD]]
        return held[verdicts == LEARN]

    def _list_accidents(self, clock: int) -> None:
        """Those that are over, and that a label still to come can have touched."""
        oldest = clock - int(self._windows.closes.max()) - self._plan.join.memory
        found = [
            (alarm.owner, alarm.feed, alarm.start, alarm.end)
            for alarm in self._rulings.alarms
            if alarm.end is not None and alarm.end >= oldest and not alarm.believed
        ]
        self._accidents = np.array(found, ACCIDENT)


def _windows_of(plan: Plan) -> Windows:
    goals = plan.goals
    feeds = {None: CLICKS} | {goal: 1 + goals.heads.index(h) for goal, h in goals.steps.items()}
    parents = np.array([feeds[head.goal if head.of_views else head.after] for head in goals.heads])
    buckets = np.array([len(head.edges) for head in goals.heads])
    starts = by_bucket([head.starts for head in goals.heads])
    closes = by_bucket([head.closes for head in goals.heads])
    return Windows(plan.join.click_window, parents, buckets, starts, closes, starts < 0)


def _joined(parts: list[Heard]) -> Heard:
    return Heard(*map(np.concatenate, zip(*parts, strict=True)))


def _sampled(parts: list[Examples]) -> Examples:
    """The rows with the lowest hashes, which are the same however they came in."""
    rows = Examples.concat(parts)
    if len(rows) <= MAX_HELD:
        return rows
    draws = mix(rows.key, rows.due)
    return rows[draws <= np.partition(draws, MAX_HELD - 1)[MAX_HELD - 1]]
