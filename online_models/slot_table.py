"""Which slots are in use, and in which row of the weight tables each one lives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from online_models import slot_lookup
from online_models.layout import NO_SLOT, Array, Field, Layout, Source
from online_models.slot_lookup import COLLIDED, SEEN, STATE

SECOND_SEED = 1
"""The seed of an exact field's second hash."""
SWEEPS_TO_FORGET = 4
_FREE = -2


class SlotTable:
    """Rows go to slots in order of first need, so weights stay compact however sparse slots are.

    Row 0 is NO_SLOT. The rows after it are each field's missing and rare slots, for good.
    """

    def __init__(self, layout: Layout, min_count: int = 1) -> None:
        self.layout = layout
        special = {slot for f in layout.fields for slot in (f.missing_slot, f.rare_slot)}
        self.slot_of = np.array(sorted(special | {NO_SLOT}), np.int32)
        self.names: dict[int, str] = {}
        """The value in each row of an exact field."""
        self._fixed = len(self.slot_of)
        self._cells = np.zeros((layout.slot_count, 2), np.int32)
        self._age = np.zeros(self._fixed, np.uint8)
        self._free = np.empty(0, np.int32)
        self._tallies = np.zeros((len(layout.columns), 2), np.int64)
        self._description = _describe(layout, min_count, self.slot_of.tolist())
        self._exact_columns = [layout.column_of(name) for name in layout.exact]

    def look_up(self, codes: Array, times: Array, sighted: Array, names: Array) -> Array:
        """The rows [n, W] of these events. Those `sighted` count towards admitting a value, and
        have the `names` [n, E] of their exact fields' values."""
        rows = np.empty((len(codes), len(self.layout.columns)), np.int32)
        index, done = np.empty(rows.shape[1], np.int64), 0
        known = self._cells, self._age, self._tallies
        scratch = np.empty((4, slot_lookup.TILE), np.int32)
        slot_lookup.find_known(*self._description[:2], *known, codes, times, sighted, rows, scratch)
        while True:
            state = self._cells, self.slot_of, self._age, self._free, self._tallies
            start, events = done, (codes, times, sighted, rows, index)
            done, spare = slot_lookup.look_up(
                *self._description, *state, *events, start, len(self._free)
            )
            if spare < len(self._free):
                self._name(self._free[spare:], rows[start:done], names[start:done])
            self._free = self._free[:spare]
            if done == len(codes):
                return rows
            self._grow()

    def slots_of(self, rows: Array, events: Array) -> Array:
        """[m, W]: the slots of some of the events that `look_up` gave these rows."""
        slots = np.empty((len(events), rows.shape[1]), np.int32)
        slot_lookup.find_slots(self.slot_of, rows, events, slots)
        return slots

    def sweep(self) -> Array:
        """Forget values unseen through SWEEPS_TO_FORGET whole sweeps. Returns their rows."""
        held_back = np.flatnonzero(self._cells[:, STATE] < 0)
        self._cells[held_back, STATE] = 0
        used = self._fixed + np.flatnonzero(self.slot_of[self._fixed :] != _FREE)
        self._age[used] += 1
        stale: Array = used[self._age[used] > SWEEPS_TO_FORGET]
        self._cells[self.slot_of[stale], STATE] = 0
        for row in stale.tolist():
            self.names.pop(row, None)
        return stale

    def release(self, rows: Array) -> None:
        """Let other values have the rows that `sweep` returned."""
        self.slot_of[rows] = _FREE
        self._free = np.concatenate([self._free, rows.astype(np.int32)])

    def rows_in_use(self) -> Array:
        """In the order of their slots."""
        rows = np.flatnonzero(self.slot_of != _FREE)
        return rows[np.argsort(self.slot_of[rows])]

    def rows_of(self, field: Field) -> Array:
        """Those of its values that are in use."""
        return np.flatnonzero(field.holds(self.slot_of))

    def vocabulary(self) -> dict[str, dict[str, int]]:
        """For each exact field, the slot of each value."""
        named = sorted((int(self.slot_of[row]), name) for row, name in self.names.items())
        return {
            field.name: {name: slot for slot, name in named if field.holds(slot)}
            for field in self.layout.having(Source.EXACT)
        }

    def usage(self) -> list[dict[str, Any]]:
        """Per field, how full it is, and the share of its values seen that found their slot
        taken by another. For an exact field, those are the values for which it had no room."""
        slots = np.sort(self.slot_of[self._fixed :])
        report = []
        for field in self.layout.fields:
            column = self.layout.column_of(field.name)
            tallies = self._tallies[column : column + field.width].sum(axis=0)
            low, high = np.searchsorted(slots, [field.offset, field.offset + field.size])
            rate = float(tallies[COLLIDED] / max(tallies[SEEN], 1))
            in_use = int(high - low)
            report.append(
                {"name": field.name, "size": field.size, "in_use": in_use, "collision_rate": rate}
            )
        return report

    def state(self) -> dict[str, Array]:
        touched = np.flatnonzero(self._cells.view(np.int64))
        return {
            "touched": touched.astype(np.int32),
            "cells": self._cells[touched],
            "slot_of": self.slot_of,
            "age": self._age,
            "free": self._free,
            "tallies": self._tallies,
            "named": np.array(list(self.names), np.int32),
            "names": np.array([name.encode() for name in self.names.values()], np.bytes_),
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        self._cells[state["touched"]] = state["cells"]
        self.slot_of, self._age = state["slot_of"], state["age"]
        self._free, self._tallies = state["free"], state["tallies"]
        names = (name.decode() for name in state["names"].tolist())
        self.names = dict(zip(state["named"].tolist(), names, strict=True))

    def _name(self, admitted: Array, rows: Array, names: Array) -> None:
        """The first event that has a new row is the one that it was admitted for."""
        slots = self.slot_of[admitted]
        for position, column in enumerate(self._exact_columns):
            new = admitted[self.layout.columns[column].holds(slots)]
            if len(new):
                events = np.flatnonzero(np.isin(rows[:, column], new))
                found, first = np.unique(rows[events, column], return_index=True)
                texts = (name.decode() for name in names[events[first], position].tolist())
                self.names.update(zip(found.tolist(), texts, strict=True))

    def _grow(self) -> None:
        before = len(self.slot_of)
        added = max(before // 2, 1024, len(self.layout.columns))
        self.slot_of = np.concatenate([self.slot_of, np.full(added, _FREE, np.int32)])
        self._age = np.concatenate([self._age, np.zeros(added, np.uint8)])
        fresh = np.arange(before, before + added, dtype=np.int32)
        self._free = np.concatenate([fresh[::-1], self._free])


def _describe(layout: Layout, min_count: int, fixed: list[int]) -> tuple[Array, Array, Array]:
    """The columns, all numbers' edges and all crosses' parts, as the kernel reads them."""
    inputs = len(layout.categorical) + len(layout.numeric)
    columns: list[list[int]] = []
    edges: list[float] = []
    parts: list[int] = []
    for column, field in enumerate(layout.columns):
        first = len(parts) if field.parts else len(edges)
        edges += field.edges
        parts += map(layout.column_of, field.parts)
        exact = field.source is Source.EXACT
        columns.append(
            [
                field.source,
                column if column < inputs else 0,
                inputs + layout.exact.index(field.name) if exact else 0,
                field.offset,
                field.size,
                first,
                first + len(field.parts or field.edges),
                min_count if field.source in (Source.HASHED, Source.CROSS) else 1,
                fixed.index(field.missing_slot),
                fixed.index(field.rare_slot),
            ]
        )
    return np.array(columns, np.int64), np.array(edges, np.float32), np.array(parts, np.int64)
