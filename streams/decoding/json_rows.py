"""JSON records as columns of text. Only odd values, such as escaped ones, pass through Python."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.events.feature_text import LIST_ITEM, text_of
from bidloop_contract.events.json_values import JsonPath, Reshape, decode_object
from bidloop_contract.limits import MAX_RECORD_BYTES, TOO_LONG
from streams.decoding import json_scan
from streams.decoding.fields import Rows
from streams.decoding.json_scan import ESCAPED_KEY, GOOD
from streams.decoding.json_tokens import ABSENT, BOOLEAN, FLOAT, PLAIN, STRINGS
from streams.decoding.layout import DISPENSABLE, Layout
from streams.decoding.text_views import columns_of
from streams.kafka.records import Values

_FEATURES = ("features",)


class JsonRows:
    """Reads the given columns, each from the first of its paths that a record has."""

    def __init__(
        self,
        paths: Mapping[str, Sequence[JsonPath]],
        layout: Layout,
        reshape: Reshape | None = None,
    ) -> None:
        self._columns, self._reshape = list(paths), reshape
        self._paths = json_scan.Paths.of([*paths.values(), [_FEATURES]])
        self._has_features = bool(layout.features)
        self._numbers = set(layout.number_columns())
        self._numbers -= {*layout.id, *layout.columns_of((), layout.names.categorical)}
        self._decimal_comma = layout.numbers.decimal == ","
        self._lists = set(layout.columns_of((), layout.names.multi_valued))
        self._dispensable = set(layout.columns_of(DISPENSABLE)) - set(layout.features.values())

    def read(self, records: Sequence[bytes], positions: Array) -> Rows:
        refused: dict[int, str] = {}
        if self._reshape:
            records = self._rewritten(records, range(len(records)), refused)
        values = Values.of(records)
        fates, kinds, views = json_scan.scan(values, self._paths, rewritten=bool(self._reshape))
        too_long = values.sizes > MAX_RECORD_BYTES
        # A key that may be one of ours, spelled another way.
        if len(escaped := np.flatnonzero((fates == ESCAPED_KEY) & ~too_long)):
            values = Values.of(self._rewritten(values, escaped.tolist(), refused))
            fates, kinds, views = json_scan.scan(values, self._paths, rewritten=True)
        refused |= dict.fromkeys(np.flatnonzero(values.sizes > MAX_RECORD_BYTES).tolist(), TOO_LONG)
        for at in np.flatnonzero(fates != GOOD).tolist():
            if at not in refused:
                refused[at] = _why_not(values[at])
        if self._has_features:
            is_object = (kinds[-1] >= STRINGS) & (views[-1, :, 0] >> 32 & 255 == ord("{"))
            for at in np.flatnonzero((kinds[-1] != ABSENT) & ~is_object).tolist():
                refused.setdefault(at, '"features" is not a JSON object')
        if refused:
            kept = np.delete(np.arange(len(values)), list(refused))
            kinds, views = kinds.take(kept, axis=1), views.take(kept, axis=1)
        rows = Rows({}, positions[kept] if refused else positions)
        rows.broken = [(int(positions[at]), problem) for at, problem in refused.items()]
        self._fill(rows, values.data, kinds[:-1], views[:-1])
        return rows

    def _rewritten(
        self, records: Sequence[bytes], which: Sequence[int], refused: dict[int, str]
    ) -> list[bytes]:
        records = list(records)
        for at in which:
            try:
                decoded = decode_object(records[at])
                records[at] = msgspec.json.encode((self._reshape or dict)(decoded))
            except ValueError as error:
                records[at], refused[at] = b"", str(error)
        return records

    def _fill(self, rows: Rows, data: Array, kinds: Array, views: Array) -> None:
        if not kinds.size:
            return
        oddest, valid = kinds.max(axis=1), np.packbits(kinds != ABSENT, bitorder="little")
        cells = columns_of(views.reshape(-1, 2), valid, data, len(kinds))
        for number in np.flatnonzero(oddest).tolist():
            column, values = self._columns[number], cells[number]
            problems: dict[int, str] = {}
            if column in self._lists:
                odd = (kinds[number] != STRINGS) & (kinds[number] != ABSENT)
                values = _respelled(values, kinds[number], odd, _as_list, problems)
                values = values.str.json_decode(pl.List(pl.String))
            elif oddest[number] > PLAIN and column in self._numbers:
                odd = (kinds[number] > PLAIN) & ((kinds[number] != FLOAT) | self._decimal_comma)
                values = _respelled(values, kinds[number], odd, _as_number, problems)
            elif oddest[number] > BOOLEAN:
                values = _respelled(
                    values, kinds[number], kinds[number] > BOOLEAN, _as_text, problems
                )
            rows.columns[column] = values
            if column not in self._dispensable:
                rows.problems[column] = problems


def _respelled(
    values: pl.Series,
    kinds: Array,
    odd: Array,
    spell: Callable[[Any], str],
    problems: dict[int, str],
) -> pl.Series:
    """The column, with the odd values decoded from their JSON and spelled as text."""
    rows = np.flatnonzero(odd)
    if not len(rows):
        return values
    spelled: list[str | None] = []
    for row, kind, text in zip(rows.tolist(), kinds[rows].tolist(), values[rows], strict=True):
        try:
            spelled.append(spell(text if kind == PLAIN else msgspec.json.decode(text)))
        except (TypeError, ValueError, msgspec.DecodeError) as error:
            problems[row] = str(error) if isinstance(error, TypeError) else "cannot be decoded"
            spelled.append(None)
    return values.scatter(rows, pl.Series(spelled, dtype=pl.String))


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise TypeError("is not a single value")
    return text_of(value)


def _as_number(value: Any) -> str:
    """With an exponent, a number reads the same under either decimal mark."""
    return f"{value:.17e}" if isinstance(value, float | int) else _as_text(value)


def _as_list(value: Any) -> str:
    listed = re.findall(LIST_ITEM, value) if isinstance(value, str) else value
    listed = listed if isinstance(listed, list) else [listed]
    if any(isinstance(item, dict | list) for item in listed):
        raise TypeError("is not a list of single values")
    return msgspec.json.encode([text_of(item) for item in listed if item is not None]).decode()


def _why_not(record: bytes) -> str:
    if not _is_utf8(record):
        return "the record is not UTF-8"
    try:
        decode_object(record)
    except ValueError as error:
        return str(error) if record else "the record is empty"
    return "the record is not valid JSON"


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False
