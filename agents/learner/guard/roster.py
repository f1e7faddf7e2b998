"""Who is watched: everyone, and each advertiser and publisher from its first click."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agents.learner.guard.rulings import ADVERTISER, PUBLISHER
from agents.learner.guard.watches import CLICKS, EVERYONE, OPEN, WATCH
from agents.plan import Plan
from bidloop_contract.arrays import Array, Float64s, Int32s, Records
from online_models.carry_over import Rebucketing
from streams.examples import Examples, RowType

_ENTRY = np.dtype([("row", "i4"), ("kind", "i1"), ("since", "i8")])
_INHERITED = "limits", "heard", "first_heard"
_PRIOR_EVENTS = 4.0
_MISSING = "(none)"

KeptHead = tuple[int, int, Rebucketing]
"""A goal head's number before and after a change, and how its buckets have moved."""


class Roster:
    """`watches` [n, 2] has one for each feed, and `pools` what each still expects by bucket."""

    watches: Records
    pools: Float64s
    _entries: Records
    _owner_of: Int32s
    _room: list[Array]

    def __init__(self, plan: Plan) -> None:
        fields = {ADVERTISER: plan.watched, PUBLISHER: plan.publisher}
        self._fields = {kind: name for kind, name in fields.items() if name}
        if plan.publisher == plan.watched:
            del self._fields[PUBLISHER]
        self._columns = {kind: plan.layout.column_of(name) for kind, name in self._fields.items()}
        heads = plan.goals.heads
        pools = np.zeros((1, len(heads), max(len(head.edges) for head in heads), 2, 2))
        self._take(np.zeros(1, _ENTRY), _new_watches(1, 1 + len(heads)), pools)

    @property
    def kinds(self) -> Array:
        return self._entries["kind"]

    @property
    def rows(self) -> Array:
        """Each one's value, as its row in the slot table."""
        return self._entries["row"]

    def name_of(
        self, owner: int, names: Mapping[str, Mapping[int, str]]
    ) -> tuple[str | None, str | None]:
        """Its field and value. `names` are the slot table's."""
        if owner == EVERYONE:
            return None, None
        field = self._fields[int(self.kinds[owner])]
        return field, names[field].get(int(self.rows[owner]), _MISSING)

    def enrol(self, rows: Examples, table_rows: Array) -> None:
        """Give a watch to each value that is clicked for the first time."""
        clicks = np.flatnonzero(
            (rows.row_type == RowType.CLICK) | (rows.row_type == RowType.LONE_CLICK)
        )
        values = table_rows[clicks][:, list(self._columns.values())].ravel()
        fresh = np.flatnonzero((values > 0) & (self._owners_of(values) == EVERYONE))
        if len(fresh):
            fresh = fresh[np.sort(np.unique(values[fresh], return_index=True)[1])]
            click, column = np.divmod(fresh, len(self._columns))
            entries = np.zeros(len(fresh), _ENTRY)
            entries["row"], entries["since"] = values[fresh], rows.due[clicks[click]]
            entries["kind"] = np.array(list(self._columns))[column]
            self._add(entries)

    def owners(self, table_rows: Array, due: Array) -> Array:
        """[n, 3]: the watches that these rows had when they fell due."""
        owners = np.zeros((len(due), 3), np.int32)
        for kind, column in self._columns.items():
            found = self._owners_of(table_rows[:, column])
            owners[:, kind] = found * (self._entries["since"].take(found) <= due)
        return owners

    def forget(self, table_rows: Array) -> Array:
        """Drop these values' watches. Returns each old watch's new number, or −1."""
        kept = ~np.isin(self._entries["row"], table_rows)
        self._take(self._entries[kept], self.watches[kept], self.pools[kept])
        return np.where(kept, kept.cumsum() - 1, -1)

    def take_over(self, old: "Roster", rows: Array, heads: Sequence[KeptHead]) -> Array:
        """Keep the watches whose field is still watched. `rows` are their values' new rows.

        Returns each old watch's new number, or −1.
        """
        kinds = [kind for kind, name in old._fields.items() if self._fields.get(kind) == name]
        kept = np.isin(old.kinds, kinds) & (rows > 0)
        kept[EVERYONE] = True
        entries, count = old._entries[kept], int(kept.sum())
        entries["row"] = rows[kept]
        watches = _new_watches(count, self.watches.shape[1])
        pools = np.zeros((count, *self.pools.shape[1:]))
        watches[:, CLICKS] = old.watches[kept, CLICKS]
        for was, now, buckets in heads:
            watches[:, now + 1] = old.watches[kept, was + 1]
            pools[:, now, np.flatnonzero(buckets.same)] = old.pools[kept, was][
                :, buckets.nearest[buckets.same]
            ]
        self._take(entries, watches, pools)
        return np.where(kept, kept.cumsum() - 1, -1)

    def state(self) -> dict[str, Any]:
        return {"entries": self._entries, "watches": self.watches, "pools": self.pools}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._take(state["entries"].view(_ENTRY), state["watches"].view(WATCH), state["pools"])

    def _owners_of(self, table_rows: Array) -> Array:
        return self._owner_of.take(table_rows, mode="clip")

    def _add(self, entries: Array) -> None:
        watches, publishers = (
            _new_watches(len(entries), self.watches.shape[1]),
            entries["kind"] == PUBLISHER,
        )
        # A new site is judged at once, by everyone's habits. Of a new advertiser nothing is known.
        for name in _INHERITED:
            watches[name][publishers] = self.watches[name][EVERYONE]
        watches["level"][publishers], watches["high"][publishers] = _PRIOR_EVENTS, 2.0
        before, count = len(self._entries), len(self._entries) + len(entries)
        if count > len(self._room[0]):
            self._room = [_lengthened(part[:before], 2 * count) for part in self._room]
        self._use(count)
        self._entries[before:], self.watches[before:] = entries, watches
        if (needed := entries["row"].max() + 2) > len(self._owner_of):
            self._owner_of = _lengthened(self._owner_of, 2 * needed)
        self._owner_of[entries["row"]] = np.arange(before, count)

    def _take(self, entries: Array, watches: Array, pools: Array) -> None:
        self._room = [entries, watches, pools]
        self._use(len(entries))
        self._owner_of = np.zeros(entries["row"].max() + 2, np.int32)
        self._owner_of[entries["row"]] = np.arange(len(entries))

    def _use(self, count: int) -> None:
        """The rest is room to grow, since most batches bring a new publisher."""
        self._entries, self.watches, self.pools = (part[:count] for part in self._room)


def _new_watches(count: int, feeds: int) -> Array:
    watches = np.zeros((count, feeds), WATCH)
    watches["limits"], watches["doubted_since"], watches["high"] = np.inf, OPEN, 1.0
    return watches


def _lengthened(array: Array, length: int) -> Array:
    longer = np.zeros((length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer
