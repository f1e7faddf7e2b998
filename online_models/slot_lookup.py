"""The kernels that find each value's row of weights by its key, admitting new values as they go.

Nearly every value has its row already. `find_known` gives those, a column at a time. `admit` then
settles the rest, in the order of the events. Where rows have been evicted, `name_unknown` first
gives the keys to ask the parameter servers for.
"""

from typing import Any, NamedTuple

import numpy as np

from bidloop_contract.arrays import (
    Array,
    Bools,
    Float32s,
    Float64s,
    Int32s,
    Int64s,
    Records,
    UInt8s,
    UInt32s,
    UInt64s,
)
from online_models.layout import CROSS_MODULUS, CROSS_MULTIPLIER, IndexSource
from streams.kernels import compiled, kernel, prefetch, step

MAX_PROBES = 64
"""How far from its hashed index an exact value may land. Beyond that the field is full."""

NO_OWNER = -1
"""Of a cross's cell that was admitted with no event. The next value in it becomes its owner."""

CELL = np.dtype(
    [
        ("key", "<u8"),
        ("row", "<i4"),  # 0 in an empty cell. Until it is admitted, minus the times it was seen
        ("owner", "<i4"),  # the whole hash of its first value, by which collisions are counted
    ]
)
COLUMN = np.dtype(
    [
        ("key", "<u8"),  # its field's
        *((name, "<i8") for name in ("source", "offset", "size", "min_count")),
        *((name, "<i8") for name in ("word", "check")),  # where it is in an event's features
        *((name, "<i8") for name in ("first", "last")),  # of its edges or its parts
        *((name, "<i8") for name in ("missing_row", "rare_row", "seen", "collided")),
    ]
)

_UNKNOWN = -1
_TILE = 128  # so many events' features and rows stay in the first-level cache
_ODD = np.uint64(0x9E3779B97F4A7C15)
_index = np.uint32  # an index with no sign needs no test for counting from the end
_HOUR = 3_600_000_000
_THURSDAY = 3  # 1970-01-01


class Index(NamedTuple):
    columns: Records
    """Of COLUMN, one for each column of slots."""
    edges: Float32s
    parts: Array
    cells: Array
    """Of CELL: a hash table with linear probing, whose length is a power of two."""
    taken: Array
    """By slot, whether an exact value has it."""


class WeightRows(NamedTuple):
    """What is known of each row of weights."""

    slots: Int32s
    keys: UInt64s
    ages: UInt8s
    """The sweeps since it was last seen."""
    sightings: Float32s
    since: Float32s
    """How many events had been sighted before those sightings began."""


class Asked(NamedTuple):
    """[n, W]: the keys that had no row, and the sightings of those that were evicted, or else NaN.
    Both are empty if none ever was."""

    keys: UInt64s
    sightings: Float32s


class LookupBatch(NamedTuple):
    words: UInt32s
    """[n, C] uint32: their features."""
    times: Int64s
    sighted: Bools
    """Which count towards admitting a value."""
    sighted_so_far: Float64s
    rows: Int32s
    """[n, W] int32, to be filled."""


@compiled(cache=True, allocates=True)
def find_known(index: Index, table: WeightRows, events: LookupBatch) -> None:
    """Fill `events.rows`, with −1 where `admit` has to decide.

    A tile's cells are all asked for before the first is read, so that the waits overlap.
    """
    cells, rows, sighted = index.cells, events.rows, events.sighted
    values, owners = np.empty(_TILE, np.uint64), np.empty(_TILE, np.int32)
    for first in range(0, len(rows), _TILE):
        count = min(_TILE, len(rows) - first)
        for j in range(len(index.columns)):
            column, seen, collided = index.columns[j], 0, 0
            field, missing = column.key, np.uint64(column.size)
            _read_values(column, index.edges, events, first, values[:count], owners)
            for at in range(count):
                prefetch(cells, _home(cells, field ^ values[at]))
            for at in range(count):
                i, cell = _index(first + at), cells[_place(cells, field ^ values[at])]
                row, known = cell.row, cell.row > 0
                rows[i, j] = (
                    row if known else column.missing_row if values[at] == missing else _UNKNOWN
                )
                seen += known & sighted[i]
                collided += known & sighted[i] & (cell.owner != owners[at])
                if known:
                    table.ages[_index(row)] = 0
                    table.sightings[_index(row)] += np.float32(sighted[i])
            column.seen += seen
            column.collided += collided


@compiled(cache=True, allocates=True)
def name_unknown(
    index: Index, known: WeightRows, events: LookupBatch, start: int, keys: Array
) -> None:
    """Fill `keys` from `start` on, for the hashed values and crosses that have no row."""
    indexes, values, owners = _scratch(index)
    for i in range(start, len(keys)):
        for j in range(len(indexes)):
            key = _settle(index, known, events, i, j, indexes, values, owners)
            unknown = events.rows[i, j] == _UNKNOWN and _can_leave(index.columns[j])
            if unknown and index.cells[_place(index.cells, key)].row <= 0:
                keys[i, j] = key


@compiled(cache=True, allocates=True)
def admit(
    index: Index,
    known: WeightRows,
    free: Array,
    room: int,
    events: LookupBatch,
    asked: Asked,
    start: int,
) -> tuple[int, int, int]:
    """Complete `events.rows` from `start` on.

    New rows come from the end of `free`, and `room` is how many more cells may be filled. Returns
    where it stopped, and what is left of both. It stops early if either runs short, or at a cross
    that was not asked for since a new exact value got another index than was foreseen.
    """
    rows, width, spare = events.rows, len(index.columns), len(free)
    indexes, values, owners = _scratch(index)
    for i in range(start, len(rows)):
        if min(spare, room) < width:
            return i, spare, room
        least = np.int32(0)
        for j in range(width):
            least = min(least, rows[i, j])
        if least != _UNKNOWN:
            continue
        for j in range(width):
            key = _settle(index, known, events, i, j, indexes, values, owners)
            if rows[i, j] != _UNKNOWN:
                continue
            column, cell, stored = index.columns[j], index.cells[_place(index.cells, key)], False
            if len(asked.keys) and cell.row <= 0 and _can_leave(column):
                if asked.keys[i, j] != key:
                    return i, spare, room
                stored = not np.isnan(asked.sightings[i, j])
            sighted, has_room = events.sighted[i], indexes[j] < column.size
            if cell.row <= 0 and has_room and (sighted or stored):
                if cell.row == 0:
                    cell.key, cell.owner, room = key, owners[0], room - 1
                cell.row -= 1
                if stored or -cell.row >= column.min_count:
                    spare -= 1
                    known.sightings[free[spare]] = (
                        asked.sightings[i, j] if stored else -cell.row - 1
                    )
                    known.since[free[spare]] = 0 if stored else events.sighted_so_far[i]
                    cell.row, slot = free[spare], column.offset + indexes[j]
                    known.slots[cell.row], known.keys[cell.row] = slot, key
                    if column.source == IndexSource.EXACT:
                        index.taken[slot] = True
            rows[i, j] = cell.row if cell.row > 0 else column.rare_row
            known.ages[rows[i, j]] = 0
            if sighted:
                if column.source == IndexSource.CROSS and cell.owner == NO_OWNER:
                    cell.owner = owners[0]
                column.seen += 1
                column.collided += cell.owner != owners[0] or not has_room
                known.sightings[rows[i, j]] += np.float32(1)
    return len(rows), spare, room


@compiled(allocates=True)
def _scratch(index: Index) -> tuple[Array, Array, Array]:
    return np.empty(len(index.columns), np.int64), np.empty(1, np.uint64), np.empty(1, np.int32)


@step
def _settle(
    index: Index,
    known: WeightRows,
    events: LookupBatch,
    i: int,
    j: int,
    indexes: Array,
    values: Array,
    owners: Array,
) -> np.uint64:
    """Put a column's index into `indexes`, which has those of the columns before it.

    If its row is unknown, this returns its key and leaves its owner in `owners`.
    """
    column, row = index.columns[j], events.rows[i, j]
    if row != _UNKNOWN and row != column.rare_row:
        indexes[j] = column.size if row == column.missing_row else known.slots[row] - column.offset
        return np.uint64(0)
    _read_values(column, index.edges, events, i, values, owners)
    if column.source == IndexSource.CROSS:
        values[0], owners[0] = _crossed(column, index.parts, indexes)
    key: np.uint64 = column.key ^ values[0]
    indexes[j] = values[0]
    if column.source == IndexSource.EXACT:
        row = index.cells[_place(index.cells, key)].row
        if row > 0:
            indexes[j] = known.slots[row] - column.offset
        else:
            indexes[j] = _free_index(index.taken, column, values[0], events.sighted[i])
    return key


@step
def _can_leave(column: Any) -> bool:
    return bool((column.source == IndexSource.HASHED) | (column.source == IndexSource.CROSS))


@compiled(cache=True, allocates=True)
def rows_of_keys(cells: Array, keys: Array) -> Array:
    """0 for a key that has no row."""
    rows = np.empty(len(keys), np.int32)
    for at in range(len(keys)):
        rows[at] = max(cells[_place(cells, keys[at])].row, 0)
    return rows


@kernel
def insert(cells: Array, entries: Array) -> None:
    for entry in entries:
        cells[_place(cells, entry.key)] = entry


@step
def _place(cells: Array, key: np.uint64) -> np.uint64:
    """The cell that has the key, or else the empty one where it belongs."""
    at = _home(cells, key)
    while (cells[at].key != key) & (cells[at].row != 0):
        at = (at + np.uint64(1)) & np.uint64(len(cells) - 1)
    return at


@step
def _home(cells: Array, key: np.uint64) -> np.uint64:
    home: np.uint64 = (key * _ODD >> np.uint64(32)) & np.uint64(len(cells) - 1)
    return home


@step
def _read_values(
    column: Any, edges: Array, events: LookupBatch, first: int, values: Array, owners: Array
) -> None:
    """From the `first` event on: each one's part of the key, or `size` for none, and its owner."""
    size, source = np.uint64(column.size), column.source
    words, times = events.words[first:, column.word], events.times[first:]
    owners[:] = 0
    if source == IndexSource.HASHED:
        for at in range(len(values)):
            values[at], owners[at] = _modulo(words[at], size) if words[at] else size, words[at]
    elif source == IndexSource.EXACT:
        for at in range(len(values)):
            check = np.uint64(events.words[first + at, column.check]) << np.uint64(32)
            values[at] = check | np.uint64(words[at]) if words[at] else size
    elif source == IndexSource.NUMBER:
        own = edges[column.first : column.last]
        for at in range(len(values)):
            number = np.uint32(words[at]).view(np.float32)
            values[at] = column.size if np.isnan(number) else np.searchsorted(own, number, "right")
    elif source == IndexSource.HOUR:
        for at in range(len(values)):
            values[at] = times[at] // _HOUR % 24
    elif source == IndexSource.WEEKDAY:
        for at in range(len(values)):
            values[at] = (times[at] // (24 * _HOUR) + _THURSDAY) % 7
    else:  # a cross waits for its parts, and no cell has this
        values[:] = column.size + 1


@compiled()
def _crossed(column: Any, parts: Array, indexes: Array) -> tuple[np.uint64, np.int32]:
    mixed = 0
    for part in parts[column.first : column.last]:
        mixed = (mixed * CROSS_MULTIPLIER + indexes[part]) % CROSS_MODULUS
    return np.uint64(mixed % column.size), np.int32(mixed)


@step
def _modulo(word: Any, size: np.uint64) -> np.uint64:
    below = size - np.uint64(1)
    index: np.uint64 = np.uint64(word) & below if size & below == 0 else np.uint64(word) % size
    return index


@compiled()
def _free_index(taken: Array, column: Any, value: np.uint64, sighted: bool) -> int:
    """Where a new exact value would go. It is the rare index if it is not to have one."""
    home = np.int64(np.uint32(value))
    for tried in range(min(column.size, MAX_PROBES) if sighted else 0):
        if not taken[column.offset + (home + tried) % column.size]:
            return int((home + tried) % column.size)
    return int(column.size + 1)
