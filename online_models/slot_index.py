"""Finds slots in a list, many times faster than a binary search for each."""

import numpy as np

from bidloop_contract.arrays import Array
from streams.kernels import kernel, step

_GOLDEN, _EMPTY = np.uint64(0x9E3779B97F4A7C15), -1


class SlotIndex:
    """A hash table with linear probing.

    >>> SlotIndex(np.array([70, -1, 5])).find(np.array([[5, 6], [-1, 70]]), absent=9).tolist()
    [[2, 9], [1, 0]]
    """

    def __init__(self, slots: Array) -> None:
        self._cells = np.full((4 << len(slots).bit_length(), 2), _EMPTY, np.int32)
        """A slot and its position."""
        _insert(self._cells, slots.astype(np.int32))

    def find(self, slots: Array, absent: Array | int) -> Array:
        """The position of each slot, or `absent`, which may differ by column."""
        defaults = np.array(absent, np.int32, ndmin=1)
        found = np.array(slots, np.int32, order="C")
        _replace(self._cells, found.reshape(-1, len(defaults)), defaults)
        return found


@kernel
def _insert(cells: Array, slots: Array) -> None:
    for position in range(len(slots)):
        at = _place(cells, slots[position])
        cells[at, 0], cells[at, 1] = slots[position], position


@kernel
def _replace(cells: Array, slots: Array, absent: Array) -> None:
    for i in range(len(slots)):
        for j in range(len(absent)):
            position = cells[_place(cells, slots[i, j]), 1]
            slots[i, j] = absent[j] if position == _EMPTY else position


@step
def _place(cells: Array, slot: np.int32) -> np.uint64:
    mask = np.uint64(len(cells) - 1)
    at: np.uint64 = (np.uint64(slot) * _GOLDEN >> np.uint64(32)) & mask
    while (cells[at, 0] != slot) & (cells[at, 1] != _EMPTY):
        at = (at + np.uint64(1)) & mask
    return at
