"""One goal's orders, joined to its parent events, and its delay buckets as they close."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from agents.joiner.activity import inherited
from agents.joiner.encoding import Events
from agents.joiner.goals import Role
from agents.joiner.orders import ORDER, add_orders
from agents.joiner.plan import JoinPlan
from agents.joiner.rows import about, as_float32, closing
from agents.joiner.windows import JoinWindows
from bidloop_contract.arrays import Array, Int8s, Int64s, Records
from bidloop_contract.config.goals import GoalHead
from state.window import Window
from streams.columns import order_of
from streams.examples import NEVER, NOT_CONVERTED, Examples, RowType, head_tag
from streams.hashing import mix
from streams.named_columns import taken


class Fate(IntEnum):
    """What became of an event with one goal. Of several, the highest is the one that counts."""

    NO_PARENT = -1
    UNMATCHED = 0
    OUTSIDE_WINDOW = 1
    DUPLICATE = 2
    USED = 3


class Joined(NamedTuple):
    fates: Int8s
    at: Int64s
    """When each event was joined."""
    persons: Records
    """Whose it is, by its parent."""
    firsts: Int64s
    """The positions of the events that reached the goal."""
    parents: Records
    """Their parent events."""


class GoalWindow:
    def __init__(
        self, plan: JoinPlan, windows: JoinWindows, head: GoalHead, parents: Window, name: str
    ) -> None:
        self._plan, self.head, self._parents = plan, head, parents
        self._closes, self._life = np.array(head.closes), head.closes[-1]
        self.window, self._since = head.window, windows.since.get(head.name, NEVER)
        self.orders = windows.add(name, self._life, ORDER, auction="click")

    def join(self, events: Events, arrival: Array, patience: int) -> Joined:
        """A parent that opens within `patience` after an event's `arrival` is its own too."""
        index, roles = self._parents.index, events.roles[self.head.name]
        earliest = np.maximum(arrival - self._life, self._since + 1)
        positions = index.find(events.key, earliest, arrival + patience)
        fates = np.where(positions < 0, Fate.NO_PARENT, Fate.OUTSIDE_WINDOW).astype(np.int8)
        found = np.flatnonzero(positions >= 0)
        parents, at, persons = self._parents.read(positions[found]), arrival.copy(), events.person
        at[found] = np.maximum(arrival[found], parents["opened"])
        # One that names a parent cannot have preceded it, so a delay below zero is a clock's error.
        delay = np.minimum(events.time, events.arrival)[found] - parents["clicked_at"]
        inside = np.flatnonzero(delay <= self.window)
        inside = inside[order_of(at[found[inside]], events.key[found[inside]])]
        own = found[inside]

        orders = orders_of(events, own, at[own])
        # An order repeats only those of its own parent, and not of an earlier one of that id.
        orders["key"] = mix(events.order[own], index.opened[positions[own]])
        orders["is_goal"] = roles[own] == Role.GOAL
        orders["role"] = Role.NONE if self._plan.goals.is_plain else roles[own]
        added = self.orders.open(orders)
        used, inside = own[added], inside[added]
        firsts, earned = self._note(orders[added], positions[used])
        idle = (roles[used] == Role.OTHER_GOAL) & (earned == 0)
        fates[own], fates[used] = Fate.DUPLICATE, np.where(idle, Fate.UNMATCHED, Fate.USED)
        if persons.itemsize:
            persons = persons.copy()
            persons[used] = inherited(persons[used], parents["person"][inside])
        return Joined(fates, at, persons, used[firsts], taken(parents, inside[firsts]))

    def closed(self, after: int, until: int, row_type: RowType) -> list[Examples]:
        closed, bucket, records = closing(
            self._parents, self.head.closes, after, until, self._since
        )
        if not len(closed):
            return []
        own = self._parents.index.notes[self.head.name][closed]
        # The notes may already know of orders that arrived after the bucket closed.
        notes, earned = own["totals"], own["earned"]
        converted = notes["converted"] & (notes["bucket"] <= bucket)
        paid = converted & (notes["paid_in"] <= bucket)
        blank = np.where(converted & notes["valued"], 0, np.nan)
        first_value = np.where(paid, notes["first_value"], blank)
        complete = (bucket == len(self._closes) - 1) & ~np.isnan(first_value)
        labels = {
            "head": np.full(len(closed), head_tag(self.head)),
            "viewed": records["viewed"],
            "bucket": bucket,
            "converted_in": np.where(converted, notes["bucket"], NOT_CONVERTED),
            "paid_in": np.where(paid, notes["paid_in"], NOT_CONVERTED),
            "first_value": first_value,
            "revenue": as_float32(np.where(complete, notes["revenue"], np.nan)),
            "currency": notes["currency"] * paid,
        }
        if earned.size:
            labels["earned"] = earned[np.arange(len(closed)), bucket]
        due = records["opened"] + self._closes[bucket]
        return [about(self._plan, records, row_type, due, **labels)]

    def redo_notes(self, clock: int) -> None:
        for orders in self.orders.stored(clock):
            at = orders["opened"]
            parents = self._parents.index.find(orders["click"], at - self._life, at)
            self._note(orders[parents >= 0], parents[parents >= 0])

    def _note(self, orders: Array, parents: Array) -> tuple[Array, Array]:
        """Add orders to their parents. Returns which are a parent's first, and what each earned."""
        index = self._parents.index
        notes = index.notes[self.head.name]
        firsts, earned = np.empty(len(orders), np.bool_), np.zeros(len(orders))
        buckets = self._closes.searchsorted(orders["opened"] - index.opened[parents])
        touched, which = np.unique(parents, return_inverse=True)
        totals = notes["totals"][touched]
        add_orders(totals, which, orders, buckets, firsts, earned)
        notes["totals"][touched] = totals
        if notes["earned"].size:
            np.add.at(notes["earned"], (parents, buckets), earned.clip(-1e30, 1e30))
        return firsts, earned


def orders_of(events: Events, chosen: Array, at: Array) -> Array:
    orders = np.zeros(len(chosen), ORDER)
    orders["key"], orders["opened"], orders["click"] = events.order[chosen], at, events.key[chosen]
    for name in ("value", "is_goal", "currency"):
        orders[name] = getattr(events, name)[chosen]
    return orders
