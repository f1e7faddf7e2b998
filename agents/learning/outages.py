"""Postback outages: noticing them, and keeping them out of the conversion model.

A bucket that an outage touches has too few conversions, and one that its backlog touches too
many. Both kinds are skipped whole. The buckets around them are as unbiased as ever.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.learning.silence import EVERYONE, HOLD, LEARN, OPEN, SUSPICIOUS, WATCH, listen
from agents.plan import Plan
from streams.columns import Array
from streams.durations import SECOND
from streams.examples import Examples, Fact

_MAX_HELD = 250_000
_MAX_RECORDS = 1000
_REMEMBERED_CONVERSIONS = 400.0


class OutageGuard:
    def __init__(self, plan: Plan, empty: Examples, cell: int) -> None:
        self._settings, self._cell = plan.outage, cell
        self._column = plan.layout.column_of(plan.watched)
        self._field = plan.layout.columns[self._column]
        self._starts = np.array(plan.join.starts)
        # A shorter bucket's prediction may be made in the same step, so it is never relied on.
        self._is_long = np.array(plan.join.closes) >= cell
        self._watches = np.zeros(self._field.size + 1, WATCH)
        self._held, self._held_owners = empty, np.empty(0, np.int64)
        self._records: list[dict[str, Any]] = []

    def screen(self, rows: Examples, slots: Array, hazards: Array) -> Array:
        """Which rows may be learned now. `slots` are their watched field's, and `hazards`
        [b, K] what was predicted for the BUCKET rows' clicks."""
        closing = np.flatnonzero(rows.fact == Fact.BUCKET)
        at_risk = rows.outcome[closing] >= rows.bucket[closing]
        is_arrival = rows.fact == Fact.CONVERSION
        heard = is_arrival.copy()
        heard[closing[at_risk]] = True
        events, is_arrival = rows[heard], is_arrival[heard]
        expected = np.zeros(len(events), np.float32)
        buckets = events.bucket[~is_arrival]
        expected[~is_arrival] = np.where(self._is_long[buckets], hazards[at_risk, buckets], 0)
        since = self._began(events)
        lags = events.amounts[is_arrival, 0].astype(np.float64) * SECOND
        since[is_arrival] = events.due[is_arrival] - lags.astype(np.int64)
        owners, labels = self._owners(slots[heard]), events.outcome == events.bucket
        verdicts = listen(self._watches, owners, events.due, since, expected, labels, is_arrival)
        held = verdicts == HOLD
        self._held = Examples.concat([self._held, events[held]])
        self._held_owners = np.append(self._held_owners, owners[held])
        allowed = np.ones(len(rows), np.bool_)
        allowed[heard] = verdicts == LEARN
        return allowed

    def upkeep(self, clock: int, names: Mapping[int, str]) -> Examples:
        """Raise and end alarms. `names` are the watched values by slot. Returns the examples
        that were held and have turned out to be sound."""
        owners = np.array([EVERYONE, *self._owners(np.array(sorted(names), np.int64))])
        watches = self._watches[owners]
        ongoing = watches["touched_until"] == OPEN
        for owner in owners[ongoing].tolist():
            self._follow(owner, clock)
        for owner in owners[~ongoing & (watches["missing"] >= self._settings.missing)].tolist():
            self._raise(owner, clock, names.get(self._field.offset + owner - 1))
        self._learn_the_usual(owners)
        return self._release(clock) if len(self._held) else self._held

    def outages(self) -> list[dict[str, Any]]:
        """The latest outages. One advertiser's is left out where everyone's explains it."""
        common = [record for record in self._records if record["owner"] == EVERYONE]
        return [
            {key: record[key] for key in ("segment", "start", "noticed", "end")}
            for record in self._records
            if record["owner"] == EVERYONE or not any(_explains(c, record) for c in common)
        ]

    def forget(self, slots: Array, clock: int) -> None:
        owners = self._owners(slots[self._field.holds(slots)])
        self._watches[owners] = np.zeros(1, WATCH)
        for record in self._records:
            if record["end"] is None and record["owner"] in owners:
                record["end"] = clock

    def state(self) -> dict[str, Any]:
        raw = self._watches.view(np.uint8).reshape(len(self._watches), -1)
        used = np.flatnonzero(self._watches["last"] | (self._watches["expected"] > 0))
        held = {"held": self._held.arrays(), "held_owners": self._held_owners}
        return {"used": used, "watches": raw[used], "records": self._records, **held}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._watches[state["used"]] = state["watches"].reshape(-1).view(WATCH)
        self._held, self._held_owners = Examples(**state["held"]), state["held_owners"]
        self._records = state["records"]

    def _raise(self, owner: int, clock: int, name: str | None) -> None:
        watch = self._watches[owner]
        start = int(watch["last"])
        earlier = self._latest(owner)
        if earlier and start <= earlier["end"]:
            # One silence straight after another: this sender uploads in batches.
            watch["tolerated"] = max(
                watch["tolerated"], (earlier["end"] - earlier["start"]) * 3 // 2
            )
        if clock - start > watch["tolerated"]:
            watch["touched"], watch["touched_until"], watch["resumed"] = True, OPEN, OPEN
            record = {"segment": name, "start": start, "noticed": clock, "end": None}
            self._records.append({"owner": owner, **record})
            ended = [record for record in self._records if record["end"] is not None]
            if len(ended) > _MAX_RECORDS:
                self._records.remove(ended[0])

    def _follow(self, owner: int, clock: int) -> None:
        """End an alarm after a whole cell of normal arrivals, or when it has lasted too long."""
        watch, record = self._watches[owner], self._latest(owner)
        assert record is not None
        flood = 3 * watch["usual"] + 3 * np.sqrt(watch["usual"]) + 3
        backlog = watch["arrivals"] > flood or watch["stale"] > watch["arrivals"] / 4
        believed = clock - record["start"] > self._settings.longest
        if believed or (watch["resumed"] <= clock - self._cell and not backlog):
            watch["touched_until"] = record["end"] = clock
            watch["missing"] = 0
            if watch["resumed"] == OPEN:  # or the same silence would raise the alarm again
                silent = np.flatnonzero(self._watches["heard"]) if owner == EVERYONE else owner
                self._watches["heard"][silent], self._watches["missing"][silent] = False, 0

    def _learn_the_usual(self, owners: Array) -> None:
        watches = self._watches[owners]
        observed, expected = watches["observed"], watches["expected"]
        watches["trust"] = np.clip((observed - 2 * np.sqrt(observed)) / (expected + 1), 0, 1)
        fade = _REMEMBERED_CONVERSIONS / np.maximum(expected, _REMEMBERED_CONVERSIONS)
        observed *= fade
        expected *= fade
        normal = watches["touched_until"] != OPEN
        watches["usual"] += normal * (watches["arrivals"] - watches["usual"]) / 16
        watches["arrivals"] = watches["stale"] = 0
        self._watches[owners] = watches

    def _release(self, clock: int) -> Examples:
        held, owners = self._held, self._held_owners
        touched, doubtful = np.zeros((2, len(held)), np.bool_)
        for watches in (self._watches[owners], self._watches[[EVERYONE]]):
            touched |= watches["touched"] & (self._began(held) <= watches["touched_until"])
            silent = clock - watches["last"] > watches["tolerated"]
            doubtful |= silent & (watches["missing"] > SUSPICIOUS) & (len(held) < _MAX_HELD)
        self._held, self._held_owners = held[doubtful & ~touched], owners[doubtful & ~touched]
        return held[~doubtful & ~touched]

    def _latest(self, owner: int) -> dict[str, Any] | None:
        return next((r for r in reversed(self._records) if r["owner"] == owner), None)

    def _began(self, rows: Examples) -> Array:
        began: Array = rows.opened + self._starts[rows.bucket]
        return began

    def _owners(self, slots: Array) -> Array:
        own = slots.astype(np.int64) - self._field.offset + 1
        return np.where(self._field.holds(slots), own, EVERYONE)


def _explains(common: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    common_end, own_end = (OPEN if r["end"] is None else r["end"] for r in (common, own))
    return bool(common["noticed"] <= own["noticed"] <= common_end and own_end <= common_end)
