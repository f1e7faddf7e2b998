"""Open entries in memory, in order of opening, found by key and time."""

from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from streams.kernels import kernel, prefetch, step

ALWAYS = np.iinfo(np.int64).max
_SMALLEST = 1024
_AHEAD = 8


class OpenIndex:
    """An entry has a 64-bit key, the time it opened and a row of `notes` that may change.

    A key may open again later. Positions hold until the next `expire`.
    """

    def __init__(self, note: np.dtype[Any]) -> None:
        self._keys = np.empty(0, np.uint64)
        self._opened = np.empty(0, np.int64)
        self.notes = np.empty(0, note)
        self._places = np.empty(0, np.int32)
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
        added, first = np.empty(len(keys), np.bool_), self._count
        _add(*entries, _plain(keys), _plain(opened), _plain(since), added)
        self._count += int(np.count_nonzero(added))
        self.notes[first : self._count].view(np.uint8).fill(0)
        return added

    def find(self, keys: Array, earliest: Array, latest: Array) -> Array:
        """The position of each key's first entry that opened within the bounds, or −1."""
        entries = self._places, self._keys, self._opened
        positions = np.empty(len(keys), np.int64)
        _find(*entries, _plain(keys), _plain(earliest), _plain(latest), positions)
        return positions

    def opened_between(self, after: int, until: int) -> Array:
        return np.arange(*self.opened.searchsorted([after, until], side="right"))

    def expire(self, until: int) -> int:
        """Let go of entries that opened by `until`, once they are many enough to be worth
        moving the rest. Returns how far positions moved down."""
        dead = int(self.opened.searchsorted(until, side="right"))
        if dead < max(self._count // 3, _SMALLEST // 2):
            return 0
        roomy = len(self._keys) > 2 * self._count
        self._rebuild(dead, self._count * 3 // 2 if roomy else len(self._keys))
        return dead

    def _rebuild(self, first: int, capacity: int) -> None:
        kept = slice(first, self._count)
        self._keys, self._opened, self.notes = (
            _moved_down(array, kept, capacity) for array in (self._keys, self._opened, self.notes)
        )
        self._count -= first
        size = 1 << (capacity * 3 // 2).bit_length()
        if size != len(self._places):
            self._places = np.empty(size, np.int32)
        self._places.fill(-1)
        _place_all(self._places, self.keys)


def _moved_down(array: Array, kept: slice, capacity: int) -> Array:
    """In place where the size stays, since fresh memory costs more than the move."""
    count = kept.stop - kept.start
    target = array if capacity == len(array) else np.empty(capacity, array.dtype)
    raw = np.dtype((np.uint8, (array.itemsize,)))  # moved as bytes, not field by field
    target.view(raw)[:count].reshape(-1)[:] = array.view(raw)[kept].reshape(-1)
    return target


def _plain(array: Array) -> Array:
    """The one kind of array that the kernels are compiled for."""
    flags = array.flags
    return array if flags.c_contiguous and flags.writeable else array.copy()


@step
def _home(key: np.uint64, places: Array) -> np.int64:
    # The upper half, since the lower one chose the partition.
    return np.int64(key >> np.uint64(32)) & (len(places) - 1)


@step
def _fetch_ahead(places: Array, held: Array, keys: Array, i: int) -> None:
    """A later key's place, and the entry at a nearer key's place, which has come by now."""
    far, near = (min(i + 2 * _AHEAD, len(keys) - 1), min(i + _AHEAD, len(keys) - 1))
    prefetch(places, _home(keys[far], places))
    prefetch(held, places[_home(keys[near], places)])


@kernel
def _add(
    places: Array,
    held: Array,
    opened: Array,
    count: int,
    keys: Array,
    at: Array,
    since: Array,
    added: Array,
) -> None:
    for i in range(len(keys)):
        _fetch_ahead(places, held, keys, i)
        place, new = _home(keys[i], places), True
        while new and places[place] >= 0:
            entry = places[place]
            new = held[entry] != keys[i] or opened[entry] < since[i]
            place = (place + 1) & (len(places) - 1)
        added[i] = new
        if new:
            places[place], held[count], opened[count] = count, keys[i], at[i]
            count += 1


@kernel
def _place_all(places: Array, held: Array) -> None:
    for entry in range(len(held)):
        prefetch(places, _home(held[min(entry + 2 * _AHEAD, len(held) - 1)], places))
        place = _home(held[entry], places)
        while places[place] >= 0:
            place = (place + 1) & (len(places) - 1)
        places[place] = entry


@kernel
def _find(
    places: Array,
    held: Array,
    opened: Array,
    keys: Array,
    earliest: Array,
    latest: Array,
    positions: Array,
) -> None:
    """Entries of one key lie along its probe path in the order in which they were added."""
    for i in range(len(keys)):
        _fetch_ahead(places, held, keys, i)
        place = _home(keys[i], places)
        while places[place] >= 0:
            entry = places[place]
            if held[entry] == keys[i] and earliest[i] <= opened[entry] <= latest[i]:
                break
            place = (place + 1) & (len(places) - 1)
        positions[i] = places[place]
