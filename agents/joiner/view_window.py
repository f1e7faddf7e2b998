"""View-through: a goal that is reached after an impression without a click."""

import numpy as np

from agents.joiner.encoding import Events
from agents.joiner.goal_window import Fate, GoalWindow, Joined
from agents.joiner.goals import Role
from agents.joiner.plan import JoinPlan
from agents.joiner.rows import about, closing
from agents.joiner.windows import JoinWindows
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import GoalHead
from streams.columns import order_of
from streams.examples import NEVER, NOT_CONVERTED, Examples, RowType, head_tag, is_sampled
from streams.named_columns import conform


class ViewWindow:
    """An impression that converts opens a window as a click does, and its orders join that.

    The labels are every such conversion, and the buckets of the impressions that are sampled.
    """

    def __init__(self, plan: JoinPlan, windows: JoinWindows, head: GoalHead) -> None:
        self._plan, self._windows, self.head = plan, windows, head
        self._closes, step = np.array(head.closes), plan.goals.steps[head.goal]
        note = np.dtype([(step.name, windows.note_of(step)), ("shown", "i8")], align=True)
        life = max(step.closes[-1], head.closes[-1])
        self._converted = windows.add(f"viewed.{head.goal}", life, windows.parent, note)
        self._orders = GoalWindow(
            plan, windows, step, self._converted, f"viewed_orders.{head.goal}"
        )
        self._orders.window = max(step.window, head.window)
        self._since = windows.since.get(head.name, NEVER)

    def join(self, events: Events) -> Joined:
        """Events that have waited for a click in vain."""
        at = events.arrival + self._plan.join.grace
        too_late = self._open(events, at)
        joined = self._orders.join(events, at, patience=0)
        joined.fates[too_late[joined.fates[too_late] == Fate.NO_PARENT]] = Fate.OUTSIDE_WINDOW
        return joined

    def closed(self, after: int, until: int) -> list[Examples]:
        revenue = self._orders.closed(after, until, RowType.VIEW_REVENUE)
        return [*self._closed_sample(after, until), *self._closed_others(after, until), *revenue]

    def redo_notes(self, clock: int) -> None:
        index = self._converted.index
        kept = index.opened_between(clock - self._converted.kept, clock)
        index.notes["shown"][kept] = self._converted.read(kept)["shown"]
        self._orders.redo_notes(clock)

    def _open(self, events: Events, at: Array) -> Array:
        """Returns the positions of the events that happened too long after their impression."""
        windows, step = self._windows, self._orders.head
        assert windows.archive
        own = np.flatnonzero((events.roles[step.name] == Role.GOAL) & ~(events.value < 0))
        own = own[order_of(at[own], events.key[own])]
        earliest = np.maximum(at[own] - self._closes[-1], self._since + 1)
        found, shown = windows.archive.find(events.key[own], earliest, at[own])
        own = own[found]
        unclicked = windows.unclicked(shown["key"], shown["opened"], at[own])
        own, shown = own[unclicked], shown[unclicked]
        records = conform(shown, windows.parent)
        records["clicked_at"] = np.minimum(shown["time"], shown["opened"])
        records["shown"], records["opened"], records["viewed"] = shown["opened"], at[own], True
        delay = np.minimum(events.time, events.arrival)[own] - records["clicked_at"]
        records = records[delay <= self.head.window]
        opened = records["shown"][self._converted.open(records)]
        index = self._converted.index
        index.notes["shown"][len(index) - len(opened) : len(index)] = opened
        too_late: Array = own[delay > self.head.window]
        return too_late

    def _closed_sample(self, after: int, until: int) -> list[Examples]:
        assert self._windows.sampled
        sampled = self._windows.sampled
        _, bucket, records = closing(sampled, self.head.closes, after, until, self._since)
        due = records["opened"] + self._closes[bucket]
        own = self._windows.unclicked(records["key"], records["opened"], due)
        records, bucket, due = records[own], bucket[own], due[own]
        index, converted_in = self._converted.index, np.full(len(due), NOT_CONVERTED)
        found = index.find(records["key"], records["opened"], due)
        waited = index.opened[found[found >= 0]] - records["opened"][found >= 0]
        converted_in[found >= 0] = self._closes.searchsorted(waited)
        return self._rows(records, bucket, converted_in)

    def _closed_others(self, after: int, until: int) -> list[Examples]:
        """An impression that is not sampled has one label: that of the bucket it converted in."""
        index = self._converted.index
        recent = index.opened_between(after - self.head.closes[-1], until)
        shown = index.notes["shown"][recent]
        # One that a longer window let in has no bucket in this one.
        inside = (index.opened[recent] - shown <= self._closes[-1]) & (shown > self._since)
        recent, shown = recent[inside], shown[inside]
        bucket = self._closes.searchsorted(index.opened[recent] - shown)
        due = shown + self._closes[bucket]
        own = (after < due) & (due <= until) & ~is_sampled(index.keys[recent])
        records, bucket = self._converted.read(recent[own]), bucket[own]
        records["opened"], seen = records["shown"], records["observable"]
        return self._rows(records[seen], bucket[seen], bucket[seen])

    def _rows(self, records: Array, bucket: Array, converted_in: Array) -> list[Examples]:
        if not (count := len(records)):
            return []
        labels = {"head": np.full(count, head_tag(self.head)), "viewed": np.ones(count)}
        labels |= {"bucket": bucket, "converted_in": converted_in}
        due = records["opened"] + self._closes[bucket]
        return [about(self._plan, records, RowType.BUCKET, due, **labels)]
