"""Joins each conversion to every goal that it bears on, in the order of their funnels."""

from dataclasses import replace

import numpy as np

from agents.joiner.activity import ActivityExtractor
from agents.joiner.counts import Counts
from agents.joiner.encoding import Events
from agents.joiner.goal_window import Fate, GoalWindow, Joined, orders_of
from agents.joiner.goals import Role
from agents.joiner.plan import JoinPlan
from agents.joiner.rows import about, as_float32
from agents.joiner.view_window import ViewWindow
from agents.joiner.windows import JoinWindows
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import GoalHead
from bidloop_contract.durations import SECOND
from bidloop_contract.events.kinds import Kind
from bidloop_contract.models.outputs import of_goal
from state.open_index import ALWAYS
from streams.activity import Credit
from streams.columns import order_of
from streams.examples import Examples, RowType, head_tag
from streams.named_columns import concatenate, taken


class _Round:
    """The events of one advance, and what has become of each so far."""

    def __init__(self, events: Events) -> None:
        self.events = replace(events, roles=events.roles.copy(), fate=events.fate.copy())
        self.used_at, self.persons = np.full(len(events), ALWAYS), events.person.copy()
        self.rows: list[Examples] = []

    def settle(self, own: Array, joined: Joined) -> None:
        self.events.fate[own] = np.maximum(self.events.fate[own], joined.fates)
        sooner = (joined.fates == Fate.USED) & (joined.at < self.used_at[own])
        self.used_at[own[sooner]] = joined.at[sooner]
        self.persons[own[sooner]] = joined.persons[sooner]


class ConversionJoin:
    def __init__(self, plan: JoinPlan, windows: JoinWindows, extractor: ActivityExtractor) -> None:
        self._plan, self._windows, self._extractor = plan, windows, extractor
        steps = plan.goals.steps
        followed = {head.after for head in steps.values()}
        self._reached = {
            goal: windows.add_parents(f"reached.{goal}", goal) for goal in steps if goal in followed
        }
        self._goals = [
            GoalWindow(
                plan,
                windows,
                head,
                self._reached.get(head.after or "", windows.clicks),
                of_goal("orders", goal),
            )
            for goal, head in steps.items()
        ]
        self._views = {goal: ViewWindow(plan, windows, h) for goal, h in plan.goals.views.items()}

    def join(self, events: Events, clock: int, counts: Counts) -> tuple[list[Examples], Events]:
        """Returns the rows, and the events that still wait for a parent."""
        has_auction = events.credit <= (Credit.VIEW if self._views else Credit.CLICK)
        if not has_auction.all():
            _count(counts, self._take_without_auction(events[~has_auction]))
            events = events[has_auction]
        now = _Round(events)
        waits, uncounted = np.zeros((2, len(events)), np.bool_)
        for goal in self._goals:
            given_up = self._join_goal(goal, now, clock)
            waits |= now.events.roles[goal.head.name] != Role.NONE
            if not goal.head.after and goal.head.goal not in self._views:
                reaching = given_up[events.roles[goal.head.name][given_up] == Role.GOAL]
                uncounted[reaching] = self._follows_a_view(events, reaching)
        counts.view_through += int(np.count_nonzero(uncounted & (now.events.fate < Fate.USED)))
        new = np.flatnonzero((now.used_at < ALWAYS) & (events.fate < Fate.USED))
        new = new[order_of(now.used_at[new], events.key[new])]
        orders = orders_of(events, new, now.used_at[new])
        # Attribution by user gives a later step the auction of the step before.
        auctions = events.key[new] if self._plan.goals.default else 0
        self._extractor.note_orders(now.persons[new], orders, events.time[new], auctions)
        _count(counts, now.events.fate[~waits])
        return now.rows, now.events[waits]

    def closed(self, after: int, until: int) -> list[Examples]:
        rows = [r for goal in self._goals for r in goal.closed(after, until, RowType.BUCKET)]
        return rows + [r for view in self._views.values() for r in view.closed(after, until)]

    def redo_notes(self, clock: int) -> None:
        for goal in self._goals:
            goal.redo_notes(clock)
        for view in self._views.values():
            view.redo_notes(clock)

    def _join_goal(self, goal: GoalWindow, now: _Round, clock: int) -> Array:
        """Returns the positions of the events that have waited for this goal's parent in vain."""
        head, roles = goal.head, now.events.roles[goal.head.name]
        own = np.flatnonzero(roles)
        if not len(own):
            return own
        # A step after a view is joined only once it has waited for a click.
        follows_views = head.after and self._plan.goals.views_before(head.goal)
        patience = self._plan.join.grace * (2 if follows_views else 1)
        events = now.events if len(own) == len(roles) else now.events[own]
        joined = goal.join(events, events.arrival, patience)
        now.settle(own, joined)
        reached = [self._reach(head, events, joined, now)]
        orphans = joined.fates == Fate.NO_PARENT
        expired = orphans & (events.arrival + patience <= clock)
        if (view := self._views.get(head.goal)) and expired.any():
            unclicked = events[expired]
            now.settle(own[expired], joined := view.join(unclicked))
            reached.append(self._reach(view.head, unclicked, joined, now))
        roles[own[~orphans | expired]] = Role.NONE
        if head.goal in self._reached:
            records = concatenate(reached)
            in_order = order_of(records["opened"], records["key"])
            self._reached[head.goal].open(taken(records, in_order))
        given_up: Array = own[expired]
        return given_up

    def _reach(self, head: GoalHead, events: Events, joined: Joined, now: _Round) -> Array:
        """Tell of the events that reached a goal. Returns them as the next step's parents."""
        records, at = joined.parents, joined.at[joined.firsts]
        seen = np.flatnonzero(records["observable"])
        if len(seen):
            first, opened = (
                joined.firsts[seen],
                records["shown" if head.of_views else "opened"][seen],
            )
            arrived = events.arrival[first] if head.of_views else at[seen]
            labels = {
                "head": np.full(len(seen), head_tag(head)),
                "viewed": records["viewed"][seen],
                "opened": opened,
                "bucket": np.searchsorted(head.closes, at[seen] - opened),
                "first_value": as_float32(events.value[first]),
                "lag": (arrived - events.time[first]) / SECOND,
                "currency": events.currency[first],
            }
            now.rows.append(
                about(self._plan, records[seen], RowType.CONVERSION, at[seen], **labels)
            )
        happened = np.minimum(events.time, events.arrival)[joined.firsts]
        records["opened"], records["clicked_at"] = at, np.maximum(happened, records["clicked_at"])
        return records

    def _follows_a_view(self, events: Events, chosen: Array) -> Array:
        """Which have an impression, as far as it is remembered, and no click."""
        keys, at = events.key[chosen], events.arrival[chosen] + self._plan.join.grace
        impressions, clicks = self._windows.impressions, self._windows.clicks
        return (impressions.find(keys, at) >= 0) & (
            clicks.index.find(keys, at - clicks.kept, at) < 0
        )

    def _take_without_auction(self, events: Events) -> Array:
        """Conversions that attribution found no click for. They reach profiles, and no model."""
        orders = orders_of(events, np.arange(len(events)), events.arrival)
        blank = orders.copy()
        blank["value"], blank["is_goal"] = np.nan, False  # so they add nothing to a later click
        added = self._goals[0].orders.open(blank)
        self._extractor.note_orders(events.person[added], orders[added], events.time[added])
        fates = np.where(events.credit == Credit.NOTHING, Fate.UNMATCHED, Fate.USED)
        return np.where(added, fates, Fate.DUPLICATE)


def _count(counts: Counts, fates: Array) -> None:
    for fate, count in enumerate(np.bincount(fates).tolist()):
        counts.add(Kind.CONVERSION, Fate(fate).name.lower(), count)
