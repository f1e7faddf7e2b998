"""Plain dicts as the input tensors of a version.

Rows of strings and numbers never meet a Python loop per cell. Anything else takes a slower path,
which converts what the contract allows and explains what it does not.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import numpy as np
import numpy.typing as npt

from bidloop.bidder.scoring.gaps import Gaps
from bidloop_contract.errors import InputError
from bidloop_contract.events.feature_text import LIST_ITEM, text_of
from bidloop_contract.events.scalars import NO_VALUE
from bidloop_contract.models.manifest import Manifest

Array = npt.NDArray[Any]
Row = Mapping[str, Any]
Tensors = dict[str, Array]

LATEST_TIME = 10**10
"""In the year 2286. Anything later is in milliseconds or finer."""

_WORTH_SHARING = 4  # with fewer rows, it is quicker to look up the shared fields for each
_CLOCKS = (int, float, np.integer, np.floating)
_SCALARS = (int, float, np.number, np.bool_, Decimal, UUID, date)
_PLAIN_NUMBERS = {int, float, type(None)}


class RowError(InputError, ValueError):
    """A row holds something that the model cannot take."""


class RowEncoder:
    """Orders, pads and converts the fields that one manifest names. Other keys are ignored."""

    def __init__(self, manifest: Manifest) -> None:
        self._categorical = _TextColumns(tuple(manifest.categorical))
        self._fields = frozenset(manifest.categorical)
        self._numeric = tuple(manifest.numeric)
        self._no_value = NO_VALUE | {word.lower() for word in manifest.missing}
        self._nulls = (None,) * len(self._numeric)
        self._timed = "time" in manifest.inputs
        self.gaps = Gaps(manifest)

    def encode(self, rows: Sequence[Row], shared: Row | None = None) -> Tensors:
        """The tensors of these rows. What a row lacks comes from `shared`, or is missing."""
        try:
            keys = set().union(*rows)
            if "features" in keys:
                rows = [flat(row) for row in rows]
                keys = set().union(*rows)
            shared = shared and flat(shared)
            tensors = {}
            if self._categorical.names:
                tensors["categorical"] = self._texts(rows, shared, keys)
            if self._numeric:
                tensors["numeric"] = self._numbers(rows, shared)
            if self._timed:
                tensors["time"] = _times(rows, shared, keys)
        except (TypeError, AttributeError):
            raise RowError("give a list of rows, each a dict of fields") from None
        self.gaps.note(tensors, keys.union(shared or ()), len(rows))
        return tensors

    def _texts(self, rows: Sequence[Row], shared: Row | None, keys: set[str]) -> Array:
        if not shared or len(rows) < _WORTH_SHARING:
            return self._categorical.encode(rows, shared)
        texts = self._categorical.encode([shared], None).repeat(len(rows), axis=0)
        places, own = _columns_among(self._categorical.names, self._fields & keys)
        if places:
            texts[:, places] = own.encode(rows, shared)
        return texts

    def _numbers(self, rows: Sequence[Row], shared: Row | None) -> Array:
        names, width = self._numeric, len(self._numeric)
        cells = _cells(rows, names, self._nulls, shared)
        if _PLAIN_NUMBERS.issuperset(map(type, cells)):
            with suppress(OverflowError):
                return np.array(cells, np.float32).reshape(-1, width)
        numbers = [
            _number(names[at % width], cell, self._no_value) for at, cell in enumerate(cells)
        ]
        return np.array(numbers, np.float32).reshape(-1, width)


class _TextColumns:
    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self._blanks = ("",) * len(names)
        self._multi_valued = [
            (name, [at for at, other in enumerate(names) if other == name])
            for name, width in Counter(names).items()
            if width > 1
        ]

    def encode(self, rows: Sequence[Row], shared: Row | None) -> Array:
        names, width = self.names, len(self.names)
        cells = _cells(rows, names, self._blanks, shared)
        for name, columns in self._multi_valued:
            for start in range(0, len(cells), width):
                values = _padded(name, cells[start + columns[0]], len(columns))
                for column, value in zip(columns, values, strict=True):
                    cells[start + column] = value
        try:
            whole = "".join(cells)  # the quickest test that each one is a string
        except TypeError:
            cells = [
                cell if type(cell) is str else text_for(names[at % width], cell)
                for at, cell in enumerate(cells)
            ]
            whole = "".join(cells)
        if not whole.isascii():
            try:
                whole.encode()
            except UnicodeEncodeError:
                raise RowError("a value holds half a surrogate pair, which is no text") from None
        return np.fromiter(cells, object, len(cells)).reshape(-1, width)


@lru_cache(maxsize=64)
def _columns_among(names: tuple[str, ...], keys: frozenset[str]) -> tuple[list[int], _TextColumns]:
    places = [at for at, name in enumerate(names) if name in keys]
    return places, _TextColumns(tuple(names[at] for at in places))


def flat(row: Row) -> Row:
    """A row that is shaped like an impression event keeps its features one level down."""
    features = row.get("features")
    return {**features, **row} if features and isinstance(features, Mapping) else row


def _cells(
    rows: Sequence[Row], names: Sequence[str], missing: Sequence[Any], shared: Row | None
) -> list[Any]:
    defaults = list(map(shared.get, names, missing)) if shared else missing
    cells: list[Any] = []
    for row in rows:
        cells += map(row.get, names, defaults)
    return cells


def text_for(name: str, value: object) -> str:
    if value is None:
        return ""
    if type(value) is int or isinstance(value, str):
        return f"{value}"
    if isinstance(value, _SCALARS) and not isinstance(value, datetime):
        return "" if value != value else text_of(value)  # a data frame's missing value is NaN
    raise RowError(f'"{name}" takes one string, number or boolean, not {type(value).__name__}')


def _padded(name: str, given: object, width: int) -> list[str]:
    if isinstance(given, str):
        values = re.findall(LIST_ITEM, given)
    elif isinstance(given, list | tuple | np.ndarray):
        values = [text_for(name, value) for value in given if value is not None]
    elif isinstance(given, set | frozenset):
        values = sorted(text_for(name, value) for value in given)
    else:
        values = [text_for(name, given)]
    return [*values, *[""] * width][:width]


def _number(name: str, value: Any, no_value: frozenset[str]) -> float:
    if value is None or (isinstance(value, str) and value.strip().lower() in no_value):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise RowError(f'"{name}" takes a number') from None


def _times(rows: Sequence[Row], shared: Row | None, keys: set[str]) -> Array:
    given = shared.get("time") if shared else None
    default = int(time.time()) if given is None else seconds_of(given)
    if "time" not in keys:
        return np.array([default] * len(rows), np.int64)
    seconds = [default if (own := row.get("time")) is None else seconds_of(own) for row in rows]
    return np.array(seconds, np.int64)


def seconds_of(moment: Any) -> int:
    if type(moment) is int and 0 <= moment < LATEST_TIME:
        return moment
    if isinstance(moment, str):
        with suppress(ValueError):
            moment = datetime.fromisoformat(moment)
    if isinstance(moment, datetime) and moment.tzinfo:
        moment = moment.timestamp()
    if isinstance(moment, _CLOCKS) and not isinstance(moment, bool) and 0 <= moment < LATEST_TIME:
        return math.floor(moment)
    raise RowError(
        '"time" takes epoch seconds (not milliseconds), or a date and time with its offset, '
        'such as "2026-03-01T12:00:00Z"'
    )
