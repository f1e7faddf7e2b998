"""JSON records as columns of text. What a record gives never depends on the others."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from bidloop_contract.arrays import Array
from bidloop_contract.events.feature_text import LIST_ITEM, text_of
from bidloop_contract.events.json_values import JsonPath, Reshape, beyond_limits, decode_object
from streams.decoding.fields import Rows
from streams.decoding.foreign import looks_like
from streams.decoding.json_paths import OBJECTS, Found, PathDecoder
from streams.decoding.layout import DISPENSABLE, ColumnMapping

_FEATURES = ("features",)
_RECORDS_AT_ONCE = 1024  # their Python objects fit the CPU's cache, which saves a third of the time

_Problems = dict[int, str]
"""What is wrong, by row."""


class JsonRows:
    """Reads the given columns, each from the first of its paths that a record has."""

    def __init__(
        self,
        paths: Mapping[str, Sequence[JsonPath]],
        layout: ColumnMapping,
        reshape: Reshape | None = None,
    ) -> None:
        self._paths, self._reshape = paths, reshape
        wanted = [path for choices in paths.values() for path in choices]
        if not any(path[:1] == _FEATURES for path in wanted):
            wanted.append(_FEATURES)
        self._decoder = PathDecoder(wanted)
        self._has_features = bool(layout.features)
        self._numbers = set(layout.number_columns())
        self._numbers -= {*layout.id, *layout.columns_of((), layout.names.categorical)}
        self._as_number = _with_exponent if layout.numbers.decimal == "," else _as_number
        self._lists = set(layout.columns_of((), layout.names.multi_valued))
        self._dispensable = set(layout.columns_of(DISPENSABLE)) - set(layout.features.values())

    def read(self, records: Sequence[bytes], positions: Array) -> Rows:
        starts = range(0, len(records) or 1, _RECORDS_AT_ONCE)
        batches = [slice(start, start + _RECORDS_AT_ONCE) for start in starts]
        return _end_to_end([self._read(records[batch], positions[batch]) for batch in batches])

    def _read(self, records: Sequence[bytes], positions: Array) -> Rows:
        decoded, refused = self._decode(records)
        found = Found(decoded)
        if self._has_features:
            odd = _other_than((*OBJECTS, NoneType), found.at(_FEATURES))
            refused |= dict.fromkeys(odd, '"features" is not a JSON object')
        # In the same order in every batch, since a row is rejected for the first of its problems.
        rows = Rows({}, positions, problems={column: {} for column in self._paths})
        if refused:
            rows.broken = [(int(positions[at]), problem) for at, problem in sorted(refused.items())]
            rows.positions = np.delete(positions, list(refused))
            found = Found([record for at, record in enumerate(decoded) if at not in refused])
        for column, paths in self._paths.items():
            if values := _first_given([found.at(path) for path in paths]):
                rows.columns[column], problems = self._cells(column, values)
                if column not in self._dispensable:
                    rows.problems[column] = problems
        return rows

    def _decode(self, records: Sequence[bytes]) -> tuple[list[Any], _Problems]:
        """Each record's value, and what is wrong with those that are no objects."""
        refused = beyond_limits(records)
        records = list(records)
        for at in refused:
            records[at] = b""
        if self._reshape:
            refused = _reshape_all(records, self._reshape) | refused
        decoded = self._decoder.decode(records)
        bad = _other_than(OBJECTS, decoded)
        return decoded, {at: refused.get(at) or _why_not(records[at]) for at in bad}

    def _cells(self, column: str, values: Sequence[Any]) -> tuple[pl.Series, _Problems]:
        if column in self._lists:
            lists, problems = _spelled(values, _as_list)
            return pl.Series(pa.array(lists, pa.large_list(pa.large_string()))), problems
        if isinstance(values[0], str | None):
            with suppress(TypeError, UnicodeError):  # most columns hold nothing but strings
                return pl.Series(values, dtype=pl.String), {}
        kinds = set(map(type, values)) - {NoneType}
        if kinds == {int}:  # such as times
            with suppress(TypeError, OverflowError):
                return pl.Series(values, dtype=pl.Int64).cast(pl.String), {}
        if kinds == {bytes} and column in self._numbers and self._as_number is _as_number:
            return pl.Series(values, dtype=pl.Binary).cast(pl.String), {}
        texts, problems = _spelled(values, self._as_number if column in self._numbers else _as_text)
        return pl.Series(texts, dtype=pl.String), problems


def _reshape_all(records: list[bytes], reshape: Reshape) -> _Problems:
    """In place. A record that cannot be reshaped is left empty."""
    problems = {}
    for at, record in enumerate(records):
        try:
            records[at] = msgspec.json.encode(reshape(decode_object(record)))
        except ValueError as error:
            records[at], problems[at] = b"", str(error)
    return problems


def _other_than(types: tuple[type, ...], values: Sequence[Any]) -> list[int]:
    """The places of the values of other types. Few types occur, so each is looked at once."""
    odd = {kind for kind in set(map(type, values)) if not issubclass(kind, types)}
    return [at for at, value in enumerate(values) if type(value) in odd] if odd else []


def _first_given(choices: list[Sequence[Any]]) -> Sequence[Any]:
    values, *later = list(filter(None, choices)) or [()]
    for others in later:
        values = [other if own is None else own for own, other in zip(values, others, strict=True)]
    return values


def _end_to_end(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    whole, start = Rows({}, np.concatenate([part.positions for part in parts])), 0
    for column, sample in {c: cells for part in parts for c, cells in part.columns.items()}.items():
        pieces = [
            part.columns[column] if column in part.columns else sample.clear(len(part.positions))
            for part in parts
        ]
        whole.columns[column] = pl.concat(pieces, rechunk=True)
    for part in parts:
        whole.broken += part.broken
        for column, problems in part.problems.items():
            moved = {start + row: problem for row, problem in problems.items()}
            whole.problems.setdefault(column, {}).update(moved)
        start += len(part.positions)
    return whole


def _spelled(values: Sequence[Any], spell: Callable[[Any], Any]) -> tuple[list[Any], _Problems]:
    spelled, problems = [], {}
    for row, value in enumerate(values):
        try:
            spelled.append(None if value is None else spell(value))
        except (TypeError, ValueError) as error:
            problems[row] = str(error) if isinstance(error, TypeError) else "cannot be decoded"
            spelled.append(None)
    return spelled, problems


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        value.encode()  # raises on half a surrogate pair
        return value
    if isinstance(value, bytes):
        return text_of(_finite(value))
    if isinstance(value, int):
        return text_of(value)
    raise TypeError("is not a single value")


def _as_number(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return _as_text(int(value) if isinstance(value, bool) else value)


def _with_exponent(value: Any) -> str:
    """With an exponent, a number reads the same under either decimal mark."""
    return f"{_finite(value):.17e}" if isinstance(value, bytes) else _as_number(value)


def _as_list(value: Any) -> list[str]:
    if isinstance(value, str):
        return re.findall(LIST_ITEM, _as_text(value))
    listed = value if isinstance(value, list) else [value]
    try:
        return [_as_text(item) for item in listed if item is not None]
    except TypeError:
        raise TypeError("is not a list of single values") from None


def _finite(written: bytes) -> float:
    if math.isinf(number := float(written)):
        raise ValueError("the number is too large")
    return number


def _why_not(record: bytes) -> str:
    if form := looks_like(record):
        return f"the record is not valid JSON, and looks like {form}"
    try:
        record.decode()
        decode_object(record)
    except UnicodeError:
        return "the record is not UTF-8"
    except ValueError as error:
        return str(error) if record else "the record is empty"
    return "the record is not valid JSON"
