"""JSON records as columns. msgspec skips whatever the layout does not ask for."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import astuple

from streams.cells import LIST_ITEM, text_of
from streams.columns import Array
from streams.layout import Layout
from streams.limits import MAX_NESTING, MAX_RECORD_BYTES, TOO_DEEP, TOO_LONG
from streams.mapping import Rows

JsonPath = tuple[str, ...]
Reshape = Callable[[bytes], bytes]
"""Rewrites a record before it is read. A ValueError says why it cannot."""

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOTHING = type(None)


def paths_of(column: str, feature: bool) -> list[JsonPath]:
    """Where a column may be: under its dotted path, or a key with dots, or in `features`."""
    paths = [tuple(column.split(".")), (column,)]
    if feature:
        paths.insert(0, ("features", column))
    return list(dict.fromkeys(paths))


class JsonRows:
    """Reads the given columns, each from the first of its paths that a record has."""

    def __init__(
        self,
        paths: Mapping[str, Sequence[JsonPath]],
        layout: Layout,
        reshape: Reshape | None = None,
    ) -> None:
        self._paths, self._reshape = paths, reshape
        self._numbers = set(layout.number_columns())
        self._numbers -= {*layout.id, *layout.columns_of((), layout.names.categorical)}
        self._lists = set(layout.columns_of((), layout.names.multi_valued))
        self._optional = set(layout.columns.values()) - layout.required
        self._tree = _Branch([path for choices in paths.values() for path in choices])
        self._decode = msgspec.json.Decoder(self._tree.struct).decode

    def read(self, records: Sequence[bytes], positions: Array) -> Rows:
        refused = over_the_limits(records)
        decoded = self._decode_all(records, refused)
        rows = Rows({}, np.delete(positions, list(refused)) if refused else positions)
        rows.broken = [(int(positions[at]), problem) for at, problem in refused.items()]
        leaves = self._tree.leaves(decoded) if decoded else {}
        for column, paths in self._paths.items():
            found = [leaves[path] for path in paths if path in leaves]
            if not found:
                continue
            values = found[0]
            for other in found[1:]:
                values = [b if a is None else a for a, b in zip(values, other, strict=True)]
            problems: dict[int, str] = {}
            if column in self._lists:
                rows.columns[column] = _lists(values, problems)
            else:
                rows.columns[column] = _scalars(values, column in self._numbers, problems)
            # An object that merely shares a field's name, as OpenRTB's `user` does, is not that field.
            if problems and column not in self._optional:
                rows.problems[column] = problems
        return rows

    def _decode_all(self, records: Sequence[bytes], refused: dict[int, str]) -> list[Any]:
        decode, reshape = self._decode, self._reshape
        decoded = []
        for at, record in enumerate(records):
            if at not in refused:
                try:
                    decoded.append(decode(reshape(record) if reshape else record))
                except (ValueError, msgspec.DecodeError) as error:
                    refused[at] = explain_json(error)
        return decoded


def over_the_limits(records: Sequence[bytes]) -> dict[int, str]:
    """The records that are too long or too deep to be decoded at all."""
    lengths = np.fromiter(map(len, records), np.int64, len(records))
    refused = dict.fromkeys(np.flatnonzero(lengths > MAX_RECORD_BYTES).tolist(), TOO_LONG)
    opening = (np.frombuffer(b"".join(records) + b" ", np.uint8) | 0x20) == ord("{")  # or [
    counts = np.add.reduceat(opening.view(np.uint8), np.cumsum(lengths) - lengths, dtype=np.int32)
    for at in np.flatnonzero(counts > MAX_NESTING).tolist():
        if at not in refused and nesting(records[at]) > MAX_NESTING:
            refused[at] = TOO_DEEP
    return refused


def nesting(record: bytes) -> int:
    """How deep JSON goes, found without decoding it."""
    chars = np.frombuffer(_STRING.sub(b"", record), np.uint8) | 0x20
    steps = (chars == ord("{")).view(np.int8) - (chars == ord("}")).view(np.int8)
    return int(np.cumsum(steps[steps != 0], dtype=np.int32).max(initial=0))


def explain_json(error: Exception) -> str:
    """Why a record cannot be decoded, in words that quote none of it."""
    if isinstance(error, UnicodeDecodeError):
        return "the record is not UTF-8"
    if isinstance(error, msgspec.ValidationError):
        if str(error).startswith("Expected `object") and " - at " not in str(error):
            return "the record is not a JSON object"
        return f"the record does not fit: {error}"
    if isinstance(error, msgspec.DecodeError):
        detail = str(error).removeprefix("JSON is malformed: ")
        return f"the record is not valid JSON: {detail[0].lower()}{detail[1:]}"
    return str(error)


class _Branch:
    """An object in the record, as a struct with a slot for each key that a path goes through."""

    def __init__(self, paths: Sequence[JsonPath]) -> None:
        self._below: dict[str, list[JsonPath]] = {}
        for key, *rest in paths:
            self._below.setdefault(key, []).append(tuple(rest))
        self._branches = {
            key: _Branch(rests)
            for key, rests in self._below.items()
            if all(rest and not rest[0].isdecimal() for rest in rests)
        }
        slots = [
            (f"k{at}", self._branches[key].struct | None if key in self._branches else Any, None)
            for at, key in enumerate(self._below)
        ]
        keys = {f"k{at}": key for at, key in enumerate(self._below)}
        self.struct: Any = msgspec.defstruct("Record", slots, rename=keys, gc=False)

    def leaves(self, objects: Sequence[Any]) -> dict[JsonPath, Sequence[Any]]:
        """The values at each path that some record has."""
        leaves: dict[JsonPath, Sequence[Any]] = {}
        columns = zip(*map(astuple, objects), strict=True)
        for (key, rests), values in zip(self._below.items(), columns, strict=True):
            if values[0] is None and values.count(None) == len(values):
                continue
            if branch := self._branches.get(key):
                empty = branch.struct()
                below = branch.leaves([empty if value is None else value for value in values])
                leaves |= {(key, *path): found for path, found in below.items()}
            else:
                for rest in rests:
                    leaves[key, *rest] = [follow(v, rest) for v in values] if rest else values
        return leaves


def follow(value: Any, path: JsonPath) -> Any:
    """What lies at a path within decoded JSON, or None. A number picks from a list."""
    for key in path:
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def _scalars(values: Sequence[Any], numbers: bool, problems: dict[int, str]) -> pl.Series:
    """A column that reads the same whichever records happen to share the batch."""
    types = set(map(type, values)) - {_NOTHING}
    try:
        if types <= {str}:
            return pl.Series(values, dtype=pl.String)
        if numbers and types <= {int, float}:
            return pl.Series(np.array(values, np.float64), nan_to_null=True)
        if types == {int}:
            return pl.Series(values, dtype=pl.Int64).cast(pl.String)
    except (OverflowError, TypeError):  # an integer beyond 64 bits
        pass
    if types & {dict, list}:
        nested = [at for at, value in enumerate(values) if isinstance(value, dict | list)]
        problems |= dict.fromkeys(nested, "is not a single value")
        values = [None if at in problems else value for at, value in enumerate(values)]
    spell = _number_text if numbers else text_of
    return pl.Series([v if v is None else spell(v) for v in values], dtype=pl.String)


def _number_text(value: str | float) -> str:
    """With an exponent, a float reads the same under either decimal mark."""
    if isinstance(value, float):
        return f"{value:.17e}"
    return value if isinstance(value, str) else str(int(value))


def _lists(values: Sequence[Any], problems: dict[int, str]) -> pl.Series:
    """polars builds lists slowly from Python's, and quickly from JSON."""
    lists: list[list[str] | None] = []
    for at, value in enumerate(values):
        if isinstance(value, str):
            value = re.findall(LIST_ITEM, value)
        listed = value if isinstance(value, list) else [value]
        types = set(map(type, listed))
        if types & {dict, list}:
            problems[at] = "is not a list of single values"
        if value is None or at in problems:
            lists.append(None)
        else:
            lists.append(
                listed if types == {str} else [text_of(v) for v in listed if v is not None]
            )
    encoded = msgspec.json.Encoder().encode_lines(lists).decode().split("\n")[:-1]
    return pl.Series(encoded, dtype=pl.String).str.json_decode(pl.List(pl.String))
