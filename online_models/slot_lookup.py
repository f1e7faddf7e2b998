"""The kernels that turn codes into rows of a weight table, admitting new values as they go.

Nearly every value has its row already. `find_known` gives those, a column at a time and without
branches. `look_up` then settles the rest, in the order of the events.
"""

from typing import Any

import numpy as np

from online_models.compiled import compiled
from online_models.lanes import item
from online_models.layout import CROSS_MODULUS, CROSS_MULTIPLIER, Array, Source

MAX_PROBES = 64
"""How far from its hashed place an exact value may land. Beyond that the field is full."""

# A column's description.
SOURCE, CODE, SECOND_CODE, OFFSET, SIZE, FIRST, LAST, MIN_COUNT, MISSING_ROW, RARE_ROW = range(10)
# A slot's cell. STATE is its row if positive, and otherwise minus the times that it was seen.
STATE, OWNER = range(2)
# A column's tallies.
SEEN, COLLIDED = range(2)

_UNKNOWN = -1
TILE = 128
"""So many events' codes and rows stay in the first-level cache."""
_index = np.uint32  # an index with no sign needs no test for counting from the end
_HOUR = 3_600_000_000
_THURSDAY = 3  # 1970-01-01


@compiled(cache=True)
def find_known(
    columns: Array,
    edges: Array,
    cells: Array,
    age: Array,
    tallies: Array,
    codes: Array,
    times: Array,
    sighted: Array,
    rows: Array,
    scratch: Array,
) -> None:
    """Fill `rows`, with −1 where `look_up` has to decide. `scratch` is [4, TILE] int32.

    The loops are short, so that most are vectorised and the one that reads cells has many reads
    under way at once.
    """
    slots, owners, found, holders = scratch[0], scratch[1], scratch[2], scratch[3]
    for first in range(0, len(codes), TILE):
        tile = slice(first, first + TILE)
        own_codes, own_times, own_rows, is_new = codes[tile], times[tile], rows[tile], sighted[tile]
        for j in range(len(columns)):
            column, count = columns[j], len(own_codes)
            _find_homes(column, edges, own_codes, own_times, slots, owners)
            for i in range(count):
                found[i], holders[i] = (
                    item(cells, _index(slots[i]), STATE),
                    cells[_index(slots[i]), OWNER],
                )
            shares, seen, collided = column[SOURCE] == Source.HASHED, np.int32(0), np.int32(0)
            nowhere, missing = (
                np.int32(column[OFFSET] + column[SIZE]),
                np.int32(column[MISSING_ROW]),
            )
            for i in range(count):
                other = holders[i] != owners[i]
                known = (found[i] > 0) & (shares | (not other))
                seen = np.int32(seen + (known & is_new[i]))
                collided = np.int32(collided + (known & is_new[i] & other))
                found[i] = found[i] if known else missing if slots[i] == nowhere else _UNKNOWN
            tallies[j, SEEN] += seen
            tallies[j, COLLIDED] += collided
            for i in range(count):
                own_rows[i, j] = row = item(scratch, 2, i)
                if row > 0 and age[_index(row)]:
                    age[_index(row)] = 0


@compiled(forceinline=True)
def _find_homes(
    column: Array, edges: Array, codes: Array, times: Array, slots: Array, owners: Array
) -> None:
    """Each event's slot, before any probing, and what marks that slot as its own."""
    source, size, offset = column[SOURCE], column[SIZE], column[OFFSET]
    code, second, count = _index(column[CODE]), _index(column[SECOND_CODE]), len(codes)
    if source == Source.HASHED or source == Source.EXACT:
        for i in range(count):
            owners[i] = item(codes, i, code)
        for i in range(count):
            slots[i] = offset + (
                _modulo(np.int64(np.uint32(owners[i])), size) if owners[i] else size
            )
        for i in range(count if source == Source.EXACT else 0):
            owners[i] = item(codes, i, second) or 1
        return
    numbers, known = codes.view(np.float32), edges[column[FIRST] : column[LAST]]
    for i in range(count):
        if source == Source.NUMBER:
            index = size if np.isnan(numbers[i, code]) else _count_up_to(known, numbers[i, code])
        else:  # a cross gets the rare slot, whose cell is never used
            index = size + 1 if source == Source.CROSS else _of_time(source, times[i])
        slots[i], owners[i] = offset + index, 0


@compiled(cache=True)
def look_up(
    columns: Array,
    edges: Array,
    parts: Array,
    cells: Array,
    slot_of: Array,
    age: Array,
    free: Array,
    tallies: Array,
    codes: Array,
    times: Array,
    sighted: Array,
    rows: Array,
    index: Array,
    start: int,
    spare: int,
) -> tuple[int, int]:
    """Complete `rows` from `start` on. Only `sighted` events count towards admitting a value.

    New rows come from the end of `free[:spare]`. Returns where it stopped, which is early if
    free rows ran short, and how many are left. `index` [W] is scratch.
    """
    width = len(columns)
    numbers = codes.view(np.float32)
    for i in range(start, len(codes)):
        if spare < width:
            return i, spare
        least = np.int32(0)
        for j in range(width):
            least = min(least, rows[i, j])
        for j in range(width if least == _UNKNOWN else 0):
            if rows[i, j] != _UNKNOWN:
                index[j] = _UNKNOWN
                continue
            source, size, code = columns[j, SOURCE], columns[j, SIZE], columns[j, CODE]
            owner = np.int32(0)
            if source == Source.HASHED:
                owner, index[j] = np.int32(codes[i, code]), _modulo(np.int64(codes[i, code]), size)
            elif source == Source.EXACT:
                owner = np.int32(codes[i, columns[j, SECOND_CODE]]) or np.int32(1)
                home = _modulo(np.int64(codes[i, code]), size)
                index[j] = _probe(cells, columns[j, OFFSET], size, home, owner)
            elif source == Source.HOUR or source == Source.WEEKDAY:
                index[j] = _of_time(source, times[i])
            elif source == Source.NUMBER:
                index[j] = _count_up_to(
                    edges[columns[j, FIRST] : columns[j, LAST]], numbers[i, code]
                )
            else:
                mixed = 0
                for part in parts[columns[j, FIRST] : columns[j, LAST]]:
                    if index[part] == _UNKNOWN:  # it was found before, so its row tells
                        row, own = rows[i, part], columns[part]
                        index[part] = (
                            own[SIZE] if row == own[MISSING_ROW] else slot_of[row] - own[OFFSET]
                        )
                    mixed = (mixed * CROSS_MULTIPLIER + index[part]) % CROSS_MODULUS
                owner = np.int32(mixed)
                index[j] = _modulo(mixed, size)

            if index[j] > size:  # an exact field has no room for it
                rows[i, j] = columns[j, RARE_ROW]
                tallies[j, SEEN] += sighted[i]
                tallies[j, COLLIDED] += sighted[i]
                continue
            slot = _index(columns[j, OFFSET] + index[j])
            row = cells[slot, STATE]
            if sighted[i]:
                if row == 0:
                    cells[slot, OWNER] = owner
                tallies[j, SEEN] += 1
                tallies[j, COLLIDED] += cells[slot, OWNER] != owner
                if row <= 0:
                    row -= 1
                    if -row >= columns[j, MIN_COUNT]:
                        spare -= 1
                        row = free[spare]
                        slot_of[row] = slot
                    cells[slot, STATE] = row
            if row > 0:
                age[_index(row)] = 0
                rows[i, j] = row
            else:
                rows[i, j] = columns[j, RARE_ROW]
                if source == Source.EXACT:
                    index[j] = size + 1
    return len(codes), spare


@compiled(cache=True)
def find_slots(slot_of: Array, rows: Array, events: Array, slots: Array) -> None:
    for at, event in enumerate(events):
        for j in range(rows.shape[1]):
            slots[at, j] = slot_of[_index(item(rows, event, j))]


@compiled()
def _of_time(source: int, time: int) -> int:
    return time // _HOUR % 24 if source == Source.HOUR else (time // (24 * _HOUR) + _THURSDAY) % 7


@compiled()
def _modulo(code: Any, size: int) -> int:
    index: int = code & (size - 1) if size & (size - 1) == 0 else code % size
    return index


@compiled()
def _probe(cells: Array, offset: int, size: int, index: int, owner: np.int32) -> int:
    """The index that `owner` holds, or else the first free one, or else the rare one."""
    first_free = size + 1
    for _ in range(min(size, MAX_PROBES)):
        if cells[offset + index, STATE] > 0:
            if cells[offset + index, OWNER] == owner:
                return index
        else:
            first_free = index if first_free > size else first_free
            if cells[offset + index, OWNER] == 0:  # never used, so nothing lies beyond it
                break
        index = index + 1 if index + 1 < size else 0
    return first_free


@compiled()
def _count_up_to(edges: Array, number: float) -> int:
    low, high = 0, len(edges)
    while low < high:
        middle = (low + high) // 2
        if edges[middle] <= number:
            low = middle + 1
        else:
            high = middle
    return low
