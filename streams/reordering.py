"""Sorting and merging rows that are nearly in order, several times as fast as numpy alone."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from bidloop_contract.arrays import Array
from streams.columns import Columns
from streams.kernels import kernel, step
from streams.raw_bytes import copy_bytes

_Rows = TypeVar("_Rows", bound=Columns)
_FEW = 48
"""So many rows of one instant are sorted by insertion."""


def order_of(times: Array, *tie_breakers: Array) -> Array:
    """The stable order by time, then by each of the others: integers from 0, or bytes.

    >>> order_of(np.array([5, 5, 5, 2]), np.array([1, 0, 0, 9]), np.array([b"a", b"c", b"b", b"d"]))
    array([3, 2, 1, 0])
    """
    order = np.argsort(times, kind="stable")
    in_order = times.take(order)
    words = np.column_stack([_as_words(key) for key in tie_breakers])
    crowded = np.zeros(len(order), np.bool_)
    if _break_ties(in_order, words, order, crowded):
        rows = order[crowded]
        order[crowded] = rows[np.lexsort([*words[rows].T[::-1], in_order[crowded]])]
    return order


def interleave(parts: Sequence[_Rows], order: Array) -> _Rows:
    """`concat(parts)[order]`, which copies each wide row only once."""
    filled = [part for part in parts if len(part)]
    if len(filled) < 2:
        return parts[0].concat(parts)[order]
    sizes = [len(part) for part in filled]
    owners = np.repeat(np.arange(len(filled)), sizes).take(order)
    rows = order - np.cumsum([0, *sizes]).take(owners)
    columns = {}
    for name in vars(filled[0]):
        arrays = [vars(part)[name] for part in filled]
        if max(array[:1].nbytes for array in arrays) <= 16:  # numpy has quick loops for these
            columns[name] = np.concatenate(arrays).take(order, axis=0)
        else:
            columns[name] = _gathered(arrays, owners, rows)
    return type(filled[0])(**columns)


def _as_words(key: Array) -> Array:
    if key.dtype.kind != "S":
        return key.astype(np.uint64, copy=False)
    count = -(-key.itemsize // 8)
    return key.astype(f"S{8 * count}").view(">u8").reshape(len(key), count).astype(np.uint64)


def _gathered(arrays: Sequence[Array], owners: Array, rows: Array) -> Array:
    dtype, shape = np.result_type(*arrays), arrays[0].shape[1:]
    blank = np.zeros((1, *shape), dtype)
    sources = []
    for array in arrays:
        if array.dtype.kind == "S" and array.itemsize == 1 and not array.view(np.uint8).any():
            array = np.broadcast_to(blank, array.shape)  # cheaper than widening it
        elif array.dtype != dtype or not array[:1].flags.c_contiguous:
            array = np.ascontiguousarray(array, dtype)
        sources.append(array)
    layouts = np.array([(array.ctypes.data, array.strides[0]) for array in sources])
    whole = np.empty((len(rows), *shape), dtype)
    _gather(layouts, owners, rows, whole.ctypes.data, dtype.itemsize * math.prod(shape))
    return whole


@kernel
def _gather(layouts: Array, owners: Array, rows: Array, target: int, size: int) -> None:
    """`layouts` has each source's address and stride."""
    for at in range(len(rows)):
        owner = np.uint64(owners[at])
        copy_bytes(target + at * size, layouts[owner, 0] + rows[at] * layouts[owner, 1], size)


@kernel
def _break_ties(times: Array, words: Array, order: Array, crowded: Array) -> bool:
    """Sort each instant of few rows, and mark the rows of the others. Returns whether any are."""
    start, left_some = 0, False
    for end in range(1, len(times) + 1):
        if end < len(times) and times[end] == times[start]:
            continue
        if end - start > _FEW:
            crowded[start:end] = left_some = True
        else:
            for at in range(start + 1, end):
                row = order[at]
                while at > start and _precedes(words, row, order[at - 1]):
                    order[at], at = order[at - 1], at - 1
                order[at] = row
        start = end
    return left_some


@step
def _precedes(words: Array, row: int, other: int) -> bool:
    for word in range(words.shape[1]):
        own, others = words[np.uint64(row), word], words[np.uint64(other), word]
        if own != others:
            return bool(own < others)
    return False
