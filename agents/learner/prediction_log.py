"""Each prediction as it was made, kept until its labels close. Metrics rest on these."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.events.kinds import Kind
from online_models.teacher import HEADS
from state.open_index import OpenIndex
from streams.examples import Examples, RowType

PREDICTIONS = (
    *HEADS,
    *(f"served_{head}" for head in HEADS),
    *(f"incumbent_{head}" for head in HEADS[:2]),
)


class PredictionLog:
    """An entry has `scored_at`, `predictions` in the order of PREDICTIONS, and `hazards`."""

    def __init__(self, plan: Plan) -> None:
        self._join, self._converts = plan.join, Kind.CONVERSION in plan.kinds
        self.entry = np.dtype(
            [
                ("scored_at", "<i8"),
                ("predictions", "<f4", (len(PREDICTIONS),)),
                ("hazards", "<f4", (len(plan.join.edges) if self._converts else 0,)),
            ]
        )
        self._unknown = np.zeros(1, self.entry)
        self._unknown["predictions"] = self._unknown["hazards"] = np.nan
        self._raw = np.dtype((np.void, self.entry.itemsize))  # copied whole, not field by field
        self._impressions, self._clicks = OpenIndex(self._raw), OpenIndex(self._raw)

    def record(self, rows: Examples, scored: Array, entries: Array) -> None:
        """Keep an entry for each of the `scored` positions, and pass entries on to clicks."""
        shown = np.flatnonzero(rows.row_type[scored] == RowType.IMPRESSION)
        raw = entries.view(self._raw)
        _add(self._impressions, rows, scored[shown], raw.take(shown))
        opens = (rows.row_type == RowType.CLICK) | (rows.row_type == RowType.LONE_CLICK)
        clicks = np.flatnonzero(opens & rows.observable & self._converts)
        kept = self._recall(self._impressions, rows, clicks).view(self._raw)
        own = np.isin(clicks, scored, kind="table")
        kept[own] = raw[scored.searchsorted(clicks[own])]
        _add(self._clicks, rows, clicks, kept)

    def of_impressions(self, rows: Examples, labels: Array) -> Array:
        return self._recall(self._impressions, rows, labels)

    def of_clicks(self, rows: Examples, buckets: Array) -> Array:
        return self._recall(self._clicks, rows, buckets)

    def expire(self, clock: int) -> None:
        self._impressions.expire(clock - self._join.click_window)
        self._clicks.expire(clock - self._join.closes[-1])

    def state(self) -> dict[str, Any]:
        return {
            name: [index.keys, index.opened, index.notes[: len(index)].view(np.uint8)]
            for name, index in (("impressions", self._impressions), ("clicks", self._clicks))
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, index in (("impressions", self._impressions), ("clicks", self._clicks)):
            keys, opened, notes = state[name]
            index.add(keys, opened)
            index.notes[: len(keys)] = notes.view(self._raw)

    def _recall(self, index: OpenIndex, rows: Examples, positions: Array) -> Array:
        opened = rows.opened[positions]
        found = index.find(rows.key[positions], opened, opened)
        entries: Array = index.notes.take(found).view(self.entry)
        entries[found < 0] = self._unknown  # only after an operator has accepted a loss
        return entries


def _add(index: OpenIndex, rows: Examples, positions: Array, entries: Array) -> None:
    index.add(rows.key[positions], rows.due[positions])
    index.notes[len(index) - len(positions) : len(index)] = entries
