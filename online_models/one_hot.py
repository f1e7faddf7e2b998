"""River's dicts and data frames as rows of a table of weights, for the estimators' own methods."""

from collections.abc import Hashable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from bidloop_contract.arrays import Array
from streams.hashing import murmur3

LARGEST_FEATURE = 1e10
"""A step takes a number's fourth power, in float32."""
SCALE_FIRST = "Scale the numbers first, as river.preprocessing.StandardScaler does"

Features = Mapping[Hashable, Any]


class Encoded(NamedTuple):
    rows: Array
    """[n, W] int32, rising along each event. 0 stands for nothing."""
    values: Array
    """[n, W] float32."""


def encode_one(x: Features, size: int) -> Encoded:
    """Text is one-hot, numbers count as they are, and None and NaN are missing."""
    rows, values = _hashed([_term(name, value) for name, value in x.items()], size)
    return _merged(rows[None], values[None])


def encode_many(frame: nw.DataFrame[Any], size: int) -> Encoded:
    """What `encode_one` gives for each row."""
    shape = len(frame.columns), len(frame)
    rows, values = np.empty(shape, np.int32), np.empty(shape, np.float32)
    for at, name in enumerate(frame.columns):
        column = frame.get_column(name)
        if column.dtype.is_numeric():
            numbers = np.asarray(column.cast(nw.Float64).to_numpy(), np.float64)
            known = ~np.isnan(numbers)
            (row,), _ = _hashed([_term(name, np.abs(numbers[known]).max(initial=0))], size)
            rows[at], values[at] = row * known, np.where(known, numbers, 0)
        else:
            places: dict[Any, int] = {}
            picks = [places.setdefault(value, len(places)) for value in column.to_list()]
            found = _hashed([_term(name, value) for value in places], size)
            rows[at], values[at] = (each.take(picks) for each in found)
    return _merged(rows.T, values.T)


def _term(name: Any, value: Any) -> tuple[str, float]:
    """A feature's name and size. numpy's scalars count as Python's."""
    name, value = (part.item() if isinstance(part, np.generic) else part for part in (name, value))
    if value is None or type(value).__name__ == "NAType" or value != value:
        return "", 0.0
    if not isinstance(value, Real | Decimal):
        return f"{name!r}={value}", 1.0
    if abs(float(value)) > LARGEST_FEATURE:
        raise ValueError(f"{name!r} is infinite, or beyond ±{LARGEST_FEATURE:g}. {SCALE_FIRST}")
    return repr(name), float(value)


def _hashed(terms: list[tuple[str, float]], size: int) -> tuple[Array, Array]:
    hashes = murmur3([name for name, _ in terms])
    rows = np.where(hashes, 1 + hashes % size, 0).astype(np.int32)
    return rows, np.array([value for _, value in terms], np.float32)


def _merged(rows: Array, values: Array) -> Encoded:
    """Names that share a row must move it once, or its variance could turn negative."""
    order = np.argsort(rows, axis=1)
    rows, values = (np.take_along_axis(each, order, axis=1).copy() for each in (rows, values))
    for event, column in np.argwhere((rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] > 0)).tolist():
        values[event, column + 1] += values[event, column]
        rows[event, column] = values[event, column] = 0
    return Encoded(rows, values)
