"""The kernels that find each value's row of weights by its key, admitting new values as they go.

Nearly every value has its row already. `find_known` gives those, a column at a time. `admit` then
settles the rest, in the order of the events.
"""

from typing import Any, NamedTuple

import numpy as np

from bidloop_contract.arrays import (
    Array,
    Bools,
    Float32s,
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


class LookupBatch(NamedTuple):
    words: UInt32s
    """[n, C] uint32: their features."""
    times: Int64s
    sighted: Bools
    """Which count towards admitting a value."""
    rows: Int32s
    """[n, W] int32, to be filled."""


@compiled(cache=True, allocates=True)
def find_known(index: Index, ages: Array, events: LookupBatch) -> None:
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
                if known and ages[_index(row)]:
                    ages[_index(row)] = 0
            column.seen += seen
            column.collided += collided


@compiled(cache=True, allocates=True)
def admit(
    index: Index, known: WeightRows, free: Array, room: int, events: LookupBatch, start: int
) -> tuple[int, int, int]:
    """Complete `events.rows` from `start` on.

    New rows come from the end of `free`, and `room` is how many more cells may be filled. Returns
    where it stopped, which is early if either ran short, and what is left of both.
    """
    rows, width, spare = events.rows, len(index.columns), len(free)
    indexes, values, owners = (
        np.empty(width, np.int64),
        np.empty(1, np.uint64),
        np.empty(1, np.int32),
    )
    for i in range(start, len(rows)):
        if min(spare, room) < width:
            return i, spare, room
        least = np.int32(0)
        for j in range(width):
            least = min(least, rows[i, j])
        if least != _UNKNOWN:
            continue
        for j in range(width):
            column = index.columns[j]
            if rows[i, j] != _UNKNOWN:
                missing = rows[i, j] == column.missing_row
                indexes[j] = column.size if missing else known.slots[rows[i, j]] - column.offset
                continue
            _read_values(column, index.edges, events, i, values, owners)
            value, owner = values[0], owners[0]
            if column.source == IndexSource.CROSS:
                value, owner = _crossed(column, index.parts, indexes)
            cell, indexes[j] = index.cells[_place(index.cells, column.key ^ value)], value
            if column.source == IndexSource.EXACT and cell.row > 0:
                indexes[j] = known.slots[cell.row] - column.offset
            elif column.source == IndexSource.EXACT:
                indexes[j] = _free_index(index.taken, column, value, events.sighted[i])
            if events.sighted[i]:
                has_room = indexes[j] < column.size
                if cell.row == 0 and has_room:
                    cell.key, cell.owner, room = column.key ^ value, owner, room - 1
                if column.source == IndexSource.CROSS and cell.owner == NO_OWNER:
                    cell.owner = owner
                column.seen += 1
                column.collided += cell.owner != owner or not has_room
                if cell.row <= 0 and has_room:
                    cell.row -= 1
                    if -cell.row >= column.min_count:
                        spare -= 1
                        cell.row, slot = free[spare], column.offset + indexes[j]
                        known.slots[cell.row], known.keys[cell.row] = slot, cell.key
                        if column.source == IndexSource.EXACT:
                            index.taken[slot] = True
            rows[i, j] = cell.row if cell.row > 0 else column.rare_row
            known.ages[rows[i, j]] = 0
    return len(rows), spare, room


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
