"""Open entries in memory, in order of opening, found by key and time."""

from typing import Any

import numpy as np
from numba import njit

from streams.columns import Array

ALWAYS = np.iinfo(np.int64).max
_SMALLEST = 1024


class OpenIndex:
    """An entry has a 64-bit key, the time it opened and a row of `notes` that may change.

    A key may open again later. Positions hold until the next `expire`.
    """

    def __init__(self, note: np.dtype[Any]) -> None:
        self._keys = np.empty(0, np.uint64)
        self._opened = np.empty(0, np.int64)
        self.notes = np.empty(0, note)
        self._count = 0
        self._rebuild(0, _SMALLEST)

    @property
    def keys(self) -> Array:
        return self._keys[: self._count]

    @property
    def opened(self) -> Array:
        return self._opened[: self._count]

    def __len__(self) -> int:
        return self._count

    def add(self, keys: Array, opened: Array, unless_since: Array | None = None) -> Array:
        """Add entries in order, each unless its key has opened at or after `unless_since`.

        Returns which of them were added. They are the last ones, and their notes are zero.
        """
        if self._count + len(keys) > len(self._keys):
            self._rebuild(0, (self._count + len(keys)) * 3 // 2)
        since = np.full(len(keys), ALWAYS) if unless_since is None else unless_since
        entries = self._places, self._keys, self._opened, self._count
        added: Array = _add(*entries, *map(_plain, (keys, opened, since)))
        self._count += int(np.count_nonzero(added))
        return added

    def find(self, keys: Array, earliest: Array, latest: Array) -> Array:
        """The position of each key's first entry that opened within the bounds, or −1."""
        entries = self._places, self._keys, self._opened
        positions: Array = _find(*entries, *map(_plain, (keys, earliest, latest)))
        return positions

    def opened_between(self, after: int, until: int) -> Array:
        return np.arange(*self.opened.searchsorted([after, until], side="right"))

    def expire(self, until: int) -> int:
        """Let go of entries that opened by `until`, once they are many enough to be worth
        moving the rest. Returns how far positions moved down."""
        dead = int(self.opened.searchsorted(until, side="right"))
        if dead < max(self._count // 4, _SMALLEST // 2):
            return 0
        self._rebuild(dead, min(len(self._keys), self._count * 3 // 2))
        return dead

    def _rebuild(self, first: int, capacity: int) -> None:
        keys, opened = self.keys[first:], self.opened[first:]
        notes = np.zeros((capacity, *self.notes.shape[1:]), self.notes.dtype)
        notes[: len(keys)] = self.notes[first : self._count]
        self.notes, self._count = notes, 0
        self._keys, self._opened = np.empty(capacity, np.uint64), np.empty(capacity, np.int64)
        self._places = np.full(1 << (capacity * 3 // 2).bit_length(), -1, np.int32)
        self.add(keys, opened)


def _plain(array: Array) -> Array:
    """The one kind of array that the kernels are compiled for."""
    flags = array.flags
    return array if flags.c_contiguous and flags.writeable else array.copy()


@njit(inline="always")
def _home(key: np.uint64, places: Array) -> np.int64:
    # The upper half, since the lower one chose the partition.
    return np.int64(key >> np.uint64(32)) & (len(places) - 1)


@njit(cache=True, nogil=True)
def _add(
    places: Array, held: Array, opened: Array, count: int, keys: Array, at: Array, since: Array
) -> Array:
    added = np.ones(len(keys), np.bool_)
    for i in range(len(keys)):
        place = _home(keys[i], places)
        while added[i] and places[place] >= 0:
            entry = places[place]
            added[i] = held[entry] != keys[i] or opened[entry] < since[i]
            place = (place + 1) & (len(places) - 1)
        if added[i]:
            places[place], held[count], opened[count] = count, keys[i], at[i]
            count += 1
    return added


@njit(cache=True, nogil=True)
def _find(
    places: Array, held: Array, opened: Array, keys: Array, earliest: Array, latest: Array
) -> Array:
    """Entries of one key lie along its probe path in the order in which they were added."""
    positions = np.full(len(keys), -1, np.int64)
    for i in range(len(keys)):
        place = _home(keys[i], places)
        while positions[i] < 0 and places[place] >= 0:
            entry = places[place]
            if held[entry] == keys[i] and earliest[i] <= opened[entry] <= latest[i]:
                positions[i] = entry
            place = (place + 1) & (len(places) - 1)
    return positions
