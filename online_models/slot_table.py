"""Which values have weights, and in which row of the weight tables each one lives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from online_models import slot_lookup
from online_models.layout import NO_SLOT, Field, IndexSource, Layout
from online_models.slot_index import SlotIndex
from online_models.slot_lookup import CELL, COLUMN, Asked, Index, LookupBatch, WeightRows
from streams.features import CHECK_SEED, field_key
from streams.hashing import murmur3
from streams.named_columns import blank, conform

SWEEPS_TO_FORGET = 4
_FREE = -2
_NOTHING_ASKED = Asked(np.empty((0, 0), np.uint64), np.empty((0, 0), np.float32))
_UNCOUNTED = 3.0
"""The sightings of a value that comes with weights and no count."""


class SlotTable:
    """A value is found by a 64-bit key of its field and itself, so memory follows those in use.

    Rows go to values in order of first need. Row 0 is NO_SLOT, and each field keeps a row for its
    missing value and one for its rare values.
    """

    def __init__(self, layout: Layout, min_count: int = 1) -> None:
        self.layout = layout
        self.slot_of, self.key_of = np.array([NO_SLOT], np.int32), np.zeros(1, np.uint64)
        self.names: dict[str, dict[int, str]] = {field.name: {} for field in layout.fields}
        """By field, the value in each row, where events bring that field's text."""
        self.ages = np.zeros(1, np.uint8)
        self.sightings, self.since = np.zeros(1, np.float32), np.zeros(1, np.float32)
        self.events = 0.0
        """All that were sighted. Each sweep halves this, and the two counts of each row."""
        self._named = np.ones(1, np.bool_)
        self._free, self._room = np.empty(0, np.int32), 0
        self._index = _empty_index(layout, min_count)
        self._find_lasting_rows()
        self._rebuild(np.empty(0, CELL))

    def look_up(
        self,
        features: Array,
        times: Array,
        sighted: Array,
        texts: Array,
        recall: Callable[[Array, Array], Array] | None = None,
    ) -> Array:
        """The rows [n, W] of these events. A feature that they lack is missing.

        Those `sighted` count towards admitting a value, and their `texts` name it. An evicted value
        gets a row again at once: `recall` gives `Asked.sightings` for keys and their fields.
        """
        record, width = self.layout.record, len(self.layout.columns)
        words = conform(features, record).view(np.uint32).reshape(-1, record.itemsize // 4)
        rows, so_far = np.empty((len(features), width), np.int32), self.events + sighted.cumsum()
        events = LookupBatch(words, times, sighted, so_far, rows)
        slot_lookup.find_known(self._index, self._known(), events)
        self.events += int(np.count_nonzero(sighted))
        done, asked, ran_short = 0, _NOTHING_ASKED, False
        while done < len(features):
            if len(self._free) < width:
                self._grow()
            if self._room < width:
                self._rebuild(self._entries())
            if recall and not ran_short:
                asked = self._ask(recall, events, done)
            done, spare, self._room = slot_lookup.admit(
                self._index, self._known(), self._free, self._room, events, asked, done
            )
            self._free, ran_short = self._free[:spare], min(spare, self._room) < width
        self._name(rows, sighted, texts)
        return rows

    def admit(self, name: str, values: Sequence[str]) -> None:
        """Give slots to these values of an exact field, as if each had just been seen."""
        features, count = blank(len(values), self.layout.record), len(values)
        features["hash"][name], features["check"][name] = (
            murmur3(values),
            murmur3(values, CHECK_SEED),
        )
        texts = np.array([value.encode() for value in values])
        sighted = np.ones(count, np.bool_)
        self.look_up(
            features, np.zeros(count, np.int64), sighted, texts.view([(name, texts.dtype)])
        )

    def admit_slots(self, field: Field, slots: Array) -> Array:
        """Give rows to these slots of a cross that has none yet. Returns the rows."""
        while len(self._free) < len(slots):
            self._grow()
        self._free, rows = np.split(self._free, [len(self._free) - len(slots)])
        entries = np.zeros(len(slots), CELL)
        entries["key"] = np.uint64(field_key(field.name)) ^ (slots - field.offset).astype(np.uint64)
        entries["row"], entries["owner"] = rows, slot_lookup.NO_OWNER
        self.slot_of[rows], self.key_of[rows], self.ages[rows] = slots, entries["key"], 0
        self.sightings[rows], self.since[rows] = _UNCOUNTED, self.events
        self._rebuild(np.concatenate([self._entries(), entries]))
        return rows

    def slots_of(self, rows: Array, events: Array) -> Array:
        """[m, W]: the slots of some of the events that `look_up` gave these rows."""
        return self.slot_of.take(rows.take(events, axis=0))

    def rows_at(self, slots: Array) -> Array:
        """The row of each slot, or 0 for one that is not in use."""
        return SlotIndex(self.slot_of).find(slots, absent=0)

    def rows_like(self, other: "SlotTable", rows: Array) -> Array:
        """The rows of the values that have these rows in another table, or 0."""
        own, keys = self.rows_in_use(), other.key_of[rows]
        own = own[np.argsort(self.key_of[own])]
        found = own[self.key_of[own].searchsorted(keys).clip(max=len(own) - 1)]
        return np.where(self.key_of[found] == keys, found, 0)

    def rows_with(self, keys: Array) -> Array:
        """Those of these values' keys, or 0."""
        return slot_lookup.rows_of_keys(self._index.cells, keys)

    def fields_of(self, rows: Array) -> Array:
        """Each row's field, by its place in the layout."""
        return np.searchsorted(self.layout.offsets, self.slot_of[rows], "right") - 1

    def value_rows(self, fields: Sequence[Field]) -> Array:
        """Those of these fields' values, without the missing and rare ones."""
        ends = np.array([f.offset + f.size if f in fields else 0 for f in self.layout.fields])
        rows = np.flatnonzero(self.slot_of > NO_SLOT)
        found: Array = rows[self.slot_of[rows] < ends[self.fields_of(rows)]]
        return found

    def __len__(self) -> int:
        return len(self.slot_of) - len(self._free)

    def bound_counts(self, most: int) -> None:
        """Of the values that are still below `min_count`, remember at most so many.

        It is the sketch of Misra and Gries: all counts fall together, and those at 0 are dropped.
        """
        if len(self._index.cells) // 2 - self._room - len(self) > most:
            entries = self._entries()
            counted = entries["row"] < 0
            entries["row"][counted] -= np.sort(entries["row"][counted])[most // 2]
            self._rebuild(entries[~counted | (entries["row"] < 0)])

    def evict(self, rows: Array) -> None:
        """Their keys are found no longer. They must be released."""
        entries, leaves = self._entries(), np.zeros(len(self.slot_of), np.bool_)
        leaves[rows] = True
        self._rebuild(entries[~leaves[entries["row"].clip(0)]])

    def sweep(self) -> Array:
        """Forget values unseen through SWEEPS_TO_FORGET whole sweeps. Returns their rows."""
        entries = self._entries()
        entries = entries[entries["row"] > 0]
        self.ages[entries["row"]] += 1
        is_stale = self.ages[entries["row"]] > SWEEPS_TO_FORGET
        self._rebuild(entries[~is_stale])
        self.sightings /= 2
        self.since /= 2
        self.events /= 2
        stale: Array = entries["row"][is_stale]
        return stale

    def release(self, rows: Array) -> None:
        """Let other values have the rows that were swept or evicted."""
        for names in filter(None, self.names.values()):
            for row in rows[self._named[rows]].tolist():
                names.pop(row, None)
        self.slot_of[rows], self._named[rows] = _FREE, False
        self._free = np.concatenate([self._free, rows.astype(np.int32)])

    def rows_in_use(self) -> Array:
        """In the order of their slots."""
        rows = np.flatnonzero(self.slot_of != _FREE)
        return rows[np.argsort(self.slot_of[rows])]

    def rows_of(self, field: Field) -> Array:
        """Those of its values that are in use."""
        return np.flatnonzero(field.holds(self.slot_of))

    def vocabulary(self) -> dict[str, dict[str, int]]:
        """For each exact field, the slot of each value, in the order of the slots."""
        vocabulary = {}
        for name in self.layout.exact:
            slots = self.slot_of[list(self.names[name])].tolist()
            pairs = sorted(zip(slots, self.names[name].values(), strict=True))
            vocabulary[name] = {text: slot for slot, text in pairs}
        return vocabulary

    def usage(self) -> list[dict[str, Any]]:
        """Per field, how full it is, and the share of its values seen that found their slot
        taken by another. For an exact field, those are the values for which it had no room."""
        report = []
        for field in self.layout.fields:
            columns = self._index.columns[self.layout.columns_of(field)]
            rate = float(columns["collided"].sum() / max(columns["seen"].sum(), 1))
            in_use = len(self.rows_of(field))
            report.append(
                {"name": field.name, "size": field.size, "in_use": in_use, "collision_rate": rate}
            )
        return report

    def state(self) -> dict[str, Any]:
        columns = self._index.columns
        return {
            "entries": self._entries(),
            "slot_of": self.slot_of,
            "ages": self.ages,
            "counts": [self.sightings, self.since, self.events],
            "free": self._free,
            "tallies": np.stack([columns["seen"], columns["collided"]], axis=1),
            "names": {field: sorted(names.items()) for field, names in self.names.items()},
        }

    def restore(self, state: Mapping[str, Any], earlier: Layout) -> Array:
        """Take up the state of a table with the `earlier` layout. Every value keeps its row.

        Returns the rows of the fields that are gone, to be cleared and released.
        """
        stored, entries = state["slot_of"], state["entries"]
        self.slot_of, self.ages, self._free = stored.copy(), state["ages"], state["free"]
        self.sightings, self.since, self.events = state["counts"]
        self.key_of, self._named = np.zeros(len(stored), np.uint64), stored == NO_SLOT
        admitted = entries[entries["row"] > 0]
        self.key_of[admitted["row"]] = admitted["key"]
        self.slot_of[stored > NO_SLOT] = _FREE
        for old, field in self.layout.kept_from(earlier):
            own = (old.offset <= stored) & (stored <= old.rare_slot)
            self.slot_of[own] = stored[own] - old.offset + field.offset
            self.names[field.name] = dict(state["names"].get(field.name, ()))
            self._named[list(self.names[field.name])] = True
            tallies = state["tallies"][earlier.columns_of(old)].sum(axis=0)
            column = self._index.columns[self.layout.column_of(field.name)]
            column["seen"], column["collided"] = tallies
        gone = np.flatnonzero((stored > NO_SLOT) & (self.slot_of == _FREE))
        self._find_lasting_rows()
        self._rebuild(entries[~np.isin(entries["row"], gone)])
        return gone

    def _ask(
        self, recall: Callable[[Array, Array], Array], events: LookupBatch, start: int
    ) -> Asked:
        shape, fields = events.rows.shape, self.layout.fields
        asked = Asked(np.zeros(shape, np.uint64), np.full(shape, np.nan, np.float32))
        slot_lookup.name_unknown(self._index, self._known(), events, start, asked.keys)
        if len(cells := np.flatnonzero(asked.keys)):
            owners = np.repeat(np.arange(len(fields)), [field.width for field in fields])
            asked.sightings.put(cells, recall(asked.keys.take(cells), owners[cells % shape[1]]))
        return asked

    def _known(self) -> WeightRows:
        return WeightRows(self.slot_of, self.key_of, self.ages, self.sightings, self.since)

    def _entries(self) -> Array:
        """The cells in use, in an order that does not depend on the table's length."""
        cells, places = self._index.cells, np.full(len(self.slot_of), -1, np.int32)
        used = np.flatnonzero(cells["row"])
        rows = cells["row"][used]
        places[rows[rows > 0]], counted = used[rows > 0], used[rows < 0]
        counted = counted[np.argsort(cells["key"][counted])]
        return cells.take(np.concatenate([places[places >= 0], counted]))

    def _rebuild(self, entries: Array) -> None:
        """The oldest values go in first, so the usual ones are found at the first try."""
        length = 1 << (3 * (len(entries) + len(self.layout.columns)) + 1024).bit_length()
        cells, taken = np.zeros(length, CELL), np.zeros(self.layout.slot_count, np.bool_)
        slot_lookup.insert(cells, entries)
        slots = self.slot_of[entries["row"][entries["row"] > 0]]
        for field in self.layout.having(IndexSource.EXACT):
            taken[slots[field.holds(slots)]] = True
        self._index = self._index._replace(cells=cells, taken=taken)
        self._room = length // 2 - len(entries)

    def _find_lasting_rows(self) -> None:
        """Find each field's missing and rare rows, or make them."""
        lasting = {slot: f for f in self.layout.fields for slot in (f.missing_slot, f.rare_slot)}
        new = np.setdiff1d(list(lasting), self.slot_of)
        self._lengthen(len(new))
        self.slot_of[len(self.slot_of) - len(new) :] = new
        rows = np.flatnonzero(np.isin(self.slot_of, list(lasting)))
        row_of = dict(zip(self.slot_of[rows].tolist(), rows.tolist(), strict=True))
        self._named[rows] = True
        for column, field in zip(self._index.columns, self.layout.columns, strict=True):
            for name, slot in (("missing_row", field.missing_slot), ("rare_row", field.rare_slot)):
                column[name] = row_of[slot]
                if slot != NO_SLOT:
                    self.key_of[row_of[slot]] = column["key"] ^ np.uint64(slot - field.offset)

    def _name(self, rows: Array, sighted: Array, texts: Array) -> None:
        """A row is named after the first value that is sighted in it."""
        for name in self.names.keys() & set(texts.dtype.names or ()):
            own = rows[:, self.layout.column_of(name)]
            if len(events := np.flatnonzero(sighted & ~self._named.take(own))):
                found, first = np.unique(own[events], return_index=True)
                values = (text.decode(errors="ignore") for text in texts[name][events[first]])
                self.names[name].update(zip(found.tolist(), values, strict=True))
                self._named[found] = True

    def _grow(self) -> None:
        before = len(self.slot_of)
        self._lengthen(max(before // 4, 1024, len(self.layout.columns)))
        fresh = np.arange(before, len(self.slot_of), dtype=np.int32)
        self._free = np.concatenate([fresh[::-1], self._free])

    def _lengthen(self, added: int) -> None:
        self.slot_of = np.pad(self.slot_of, (0, added), constant_values=_FREE)
        for name in ("key_of", "ages", "sightings", "since", "_named"):
            setattr(self, name, np.pad(getattr(self, name), (0, added)))


def _empty_index(layout: Layout, min_count: int) -> Index:
    columns = np.zeros(len(layout.columns), COLUMN)
    inputs = len(layout.categorical) + len(layout.numeric)
    edges: list[float] = []
    parts: list[int] = []
    for at, (column, field) in enumerate(zip(columns, layout.columns, strict=True)):
        column["key"], column["source"] = field_key(field.name), field.source
        column["offset"], column["size"] = field.offset, field.size
        column["min_count"] = (
            min_count if field.source in (IndexSource.HASHED, IndexSource.CROSS) else 1
        )
        column["word"] = at if at < inputs else 0
        if field.source is IndexSource.EXACT:
            column["check"] = inputs + layout.exact.index(field.name)
        column["first"] = len(parts) if field.parts else len(edges)
        column["last"] = column["first"] + len(field.parts or field.edges)
        edges += field.edges
        parts += map(layout.column_of, field.parts)
    nothing = np.empty(0, CELL), np.empty(0, np.bool_)
    return Index(columns, np.array(edges, np.float32), np.array(parts, np.int64), *nothing)
