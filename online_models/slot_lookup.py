"""The kernel that turns codes into rows of a weight table, admitting new values as it goes."""

from typing import Any

import numpy as np

from online_models.compiled import compiled
from online_models.lanes import prefetch
from online_models.layout import CROSS_MODULUS, CROSS_MULTIPLIER, Array, Source

MAX_PROBES = 64
"""How far from its hashed place an exact value may land. Beyond that the field is full."""

# A column's description.
SOURCE, CODE, SECOND_CODE, OFFSET, SIZE, FIRST, LAST, MIN_COUNT, MISSING_ROW, RARE_ROW = range(10)
# A slot's cell. STATE is its row if positive, and otherwise minus the times that it was seen.
STATE, OWNER = range(2)
# A column's tallies.
SEEN, COLLIDED = range(2)

_LOOK_AHEAD = 4
_index = np.uint32  # an index with no sign needs no test for counting from the end
_HOUR = 3_600_000_000
_THURSDAY = 3  # 1970-01-01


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
    """Fill `rows` from `start` on. Only `sighted` events count towards admitting a value.

    New rows come from the end of `free[:spare]`. Returns where it stopped, which is early if
    free rows ran short, and how many are left. `index` [W] is scratch.
    """
    width = len(columns)
    numbers = codes.view(np.float32)
    for i in range(start, len(codes)):
        if spare < width:
            return i, spare
        upcoming = min(i + _LOOK_AHEAD, len(codes) - 1)
        for j in range(width):
            source, size = columns[j, SOURCE], columns[j, SIZE]
            code = np.int64(codes[i, _index(columns[j, CODE])])
            owner = np.int32(0)
            if source == Source.HASHED:
                later = np.int64(codes[upcoming, _index(columns[j, CODE])])
                prefetch(cells, columns[j, OFFSET] + _modulo(later, size), STATE)
                owner = np.int32(code)
                index[j] = _modulo(code, size) if code else size
            elif source == Source.EXACT:
                owner = np.int32(codes[i, columns[j, SECOND_CODE]]) or np.int32(1)
                home = _modulo(code, size)
                index[j] = _probe(cells, columns[j, OFFSET], size, home, owner) if code else size
            elif source == Source.NUMBER:
                number = numbers[i, columns[j, CODE]]
                known = edges[columns[j, FIRST] : columns[j, LAST]]
                index[j] = size if np.isnan(number) else _count_up_to(known, number)
            elif source == Source.HOUR:
                index[j] = times[i] // _HOUR % 24
            elif source == Source.WEEKDAY:
                index[j] = (times[i] // (24 * _HOUR) + _THURSDAY) % 7
            else:
                mixed = 0
                for part in range(columns[j, FIRST], columns[j, LAST]):
                    mixed = (mixed * CROSS_MULTIPLIER + index[parts[part]]) % CROSS_MODULUS
                owner = np.int32(mixed)
                index[j] = _modulo(mixed, size)

            if index[j] >= size:
                rows[i, j] = columns[j, MISSING_ROW if index[j] == size else RARE_ROW]
                if sighted[i] and index[j] > size:
                    tallies[j, SEEN] += 1
                    tallies[j, COLLIDED] += 1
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
