"""Finds slots in a list, several times faster than a binary search for each."""

import numpy as np

from bidloop_contract.arrays import Array

_GOLDEN = np.uint32(2_654_435_761)


class SlotIndex:
    """A direct-mapped table answers for most slots, and a binary search for the rest.

    >>> SlotIndex(np.array([70, -1, 5])).find(np.array([[5, 6], [-1, 70]]), absent=9).tolist()
    [[2, 9], [1, 0]]
    """

    def __init__(self, slots: Array) -> None:
        self._slots = slots.astype(np.int32)
        self._order = np.argsort(slots).astype(np.int32)
        self._sorted = self._slots[self._order]
        bits = min(len(slots).bit_length() + 3, 24)
        self._shift = np.uint32(32 - bits)
        self._table = np.zeros(2**bits, np.int32)
        # Written backwards so that the first slots, which callers make the frequent ones, win.
        self._table[self._cells(self._slots)[::-1]] = np.arange(len(slots))[::-1]

    def find(self, slots: Array, absent: Array | int) -> Array:
        """The position of each slot, or `absent`, which may differ by column."""
        flat = np.ascontiguousarray(slots, np.int32).reshape(-1)
        found = self._table.take(self._cells(flat))
        missed = np.flatnonzero(self._slots.take(found) != flat)
        nearest = np.minimum(np.searchsorted(self._sorted, flat[missed]), len(self._sorted) - 1)
        fallback = np.broadcast_to(absent, slots.shape[-1:])[missed % slots.shape[-1]]
        there = self._sorted[nearest] == flat[missed]
        found[missed] = np.where(there, self._order[nearest], fallback)
        return found.reshape(slots.shape)

    def _cells(self, slots: Array) -> Array:
        return (slots.view(np.uint32) * _GOLDEN) >> self._shift
