"""Numpy records whose columns go by name, so that a column can come or go without moving others."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array, whole

Dtype = np.dtype[Any]


def conform(records: Array, wanted: Dtype) -> Array:
    """The records with just the `wanted` columns. One that they lack is NaN, or else zero.

    A column of bytes keeps its own width, and a list keeps as many items as fit.

    >>> older = np.array([(7, 0.5)], [("site", "u4"), ("floor", "f4")])
    >>> conform(older, np.dtype([("age", "f4"), ("os", "u4"), ("site", "u4")])).tolist()
    [(nan, 0, 7)]
    """
    dtype = _with_own_widths(records.dtype, wanted)
    if records.dtype == dtype:
        return records
    conformed = blank(len(records), dtype)
    _copy(records, conformed)
    return conformed


def blank(count: int, dtype: Dtype) -> Array:
    """So many records in which everything is missing."""
    return (
        whole(_blank(dtype)).repeat(count).view(dtype) if dtype.itemsize else np.zeros(count, dtype)
    )


def concatenate(parts: Sequence[Array]) -> Array:
    """Arrays end to end. Records must have the same columns."""
    if len(parts) == 1:
        return parts[0]
    dtype = parts[0].dtype
    if dtype.names and dtype.itemsize and all(part.dtype == dtype for part in parts):
        return np.concatenate([whole(part) for part in parts]).view(dtype)
    return np.concatenate(parts)


def taken(array: Array, rows: Array) -> Array:
    """The rows at these positions, or of this mask. Records are copied whole."""
    positions = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
    return whole(array).take(positions, axis=0).view(array.dtype)


@lru_cache
def _with_own_widths(own: Dtype, wanted: Dtype) -> Dtype:
    names = wanted.names or ()
    texts = {name for name in names if wanted[name].kind == "S" and name in (own.names or ())}
    return np.dtype([(n, (own if n in texts else wanted)[n]) for n in names]) if texts else wanted


@lru_cache
def _blank(dtype: Dtype) -> Array:
    record = np.zeros(1, dtype)
    for name in dtype.names or ():
        if dtype[name].names:
            record[name] = _blank(dtype[name])
        elif dtype[name].kind == "f":
            record[name] = np.nan
    return record


def _copy(source: Array, target: Array) -> None:
    for name in set(source.dtype.names or ()) & set(target.dtype.names or ()):
        old, new = source[name], target[name]
        if new.dtype.names and new.dtype == old.dtype:
            whole(new)[:] = whole(old)
        elif new.dtype.names is not None:
            _copy(old, new)
        elif old.ndim == new.ndim == 1:
            new[:] = old
        elif old.ndim == new.ndim:
            width = min(old.shape[1], new.shape[1])
            new[:, :width] = old[:, :width]
