"""The joiner's three windows, and what each remembers."""

from typing import Any

import numpy as np

from agents.joiner.activity import person_record
from agents.joiner.orders import CLICK_NOTE, ORDER, add_orders
from agents.joiner.plan import JoinPlan
from bidloop_contract.arrays import Array
from bidloop_contract.store import Store
from state.window import Window
from streams.hashing import mix
from streams.kafka.partitioning import partition_of_hashes

_KEYED = [("key", "<u8"), ("opened", "<i8")]


class JoinWindows:
    """Stored records never change. What happened to them since, the notes, follows from the
    records of the next window, and is worked out again on start."""

    def __init__(self, plan: JoinPlan, store: Store, clock: int) -> None:
        self._closes, self._click_window = np.array(plan.join.closes), plan.join.click_window
        life, memory = plan.join.closes[-1], max(plan.join.memory, plan.join.click_window)
        shown: list[Any] = [("time", "<i8"), ("features", plan.record), ("observable", "?")]
        shown += [("person", person_record(plan))]
        impression = np.dtype([*_KEYED, *shown], align=True)
        click = np.dtype([*_KEYED, ("clicked_at", "<i8"), ("shown", "<i8"), *shown], align=True)
        self.impressions = Window(store, b"window/impressions/", memory, impression, np.dtype("?"))
        """Its note: whether a click came within the click window."""
        self.clicks = Window(store, b"window/clicks/", life, click, CLICK_NOTE)
        """`time` and `shown` are when its impression happened and arrived."""
        self.clicks.kept = max(life, memory)  # or a repeat would join that impression again
        self.orders = Window(store, b"window/orders/", life, ORDER, np.dtype("?"))
        self._redo_notes(clock)

    def note_clicks(self, clicks: Array) -> None:
        index = self.impressions.index
        clicks = clicks[clicks["opened"] - clicks["shown"] <= self._click_window]
        parents = index.find(clicks["key"], clicks["shown"], clicks["shown"])
        index.notes[parents[parents >= 0]] = True

    def order_keys(self, orders: Array, parents: Array) -> Array:
        """An order repeats only those of its own click, and not of an earlier one of that id."""
        return mix(orders, self.clicks.index.opened[parents])

    def note_orders(self, orders: Array, parents: Array) -> Array:
        """Add orders to their clicks. Returns the positions of those that are a click's first."""
        index, firsts = self.clicks.index, np.empty(len(orders), np.bool_)
        buckets = self._closes.searchsorted(orders["opened"] - index.opened[parents])
        add_orders(index.notes, parents, orders, buckets, firsts)
        return np.flatnonzero(firsts)

    def expire(self, clock: int) -> None:
        for window in (self.impressions, self.clicks, self.orders):
            window.expire(clock)

    def adopt(self, other: "JoinWindows", clock: int, partition: int, partitions: int) -> None:
        """Copy the records of one partition's ids."""
        for name, key in (("impressions", "key"), ("clicks", "key"), ("orders", "click")):
            for records in getattr(other, name).stored(clock):
                getattr(self, name).open(
                    records[partition_of_hashes(records[key], partitions) == partition]
                )
        self._redo_notes(clock)

    def _redo_notes(self, clock: int) -> None:
        recent = self.clicks.index.opened_between(clock - self._click_window, clock)
        self.note_clicks(self.clicks.read(recent))
        for orders in self.orders.stored(clock):
            parents = self.clicks.find(orders["click"], orders["opened"])
            self.note_orders(orders[parents >= 0], parents[parents >= 0])


def as_float32(amounts: Array) -> Array:
    limit = np.finfo(np.float32).max
    return np.clip(amounts, -limit, limit).astype(np.float32)
