"""Reads the records of `streams.decoding.packing`, trusting nothing in them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import index
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from bidloop_contract.arrays import Array, unpack
from bidloop_contract.events.kinds import FeatureNames
from bidloop_contract.events.packed import FORMAT, MARK
from streams.frames import DERIVED_SCHEMA, EVENT_SCHEMA, feature_schema, slot_column

_NUMBERS = {
    np.dtype(name): dtype
    for name, dtype in {
        "<i1": pl.Int8(),
        "<i8": pl.Int64(),
        "<u4": pl.UInt32(),
        "<u8": pl.UInt64(),
        "<f4": pl.Float32(),
        "<f8": pl.Float64(),
        "?": pl.Boolean(),
    }.items()
}


def column_types(names: FeatureNames) -> dict[str, pl.DataType]:
    """The columns that a service with these features reads."""
    reduced: dict[str, pl.DataType] = {slot_column(n): pl.UInt32() for n in names.categorical}
    reduced |= {slot_column(name): pl.List(pl.UInt32) for name in names.multi_valued}
    return {**EVENT_SCHEMA, **DERIVED_SCHEMA, **feature_schema(names), **reduced}


def unpacked(record: bytes, types: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """The columns that are among `types`. Raises a ValueError that quotes no value."""
    return _frame([_Record.of(0, record)], types).drop("record")


def unpacked_together(
    records: Iterable[bytes], types: Mapping[str, pl.DataType]
) -> tuple[list[pl.DataFrame], dict[int, str]]:
    """Likewise, with each event's `record` by number, and what is wrong with each bad record."""
    opened, frames, problems = [], [], {}
    for number, record in enumerate(records):
        try:
            opened.append(_Record.of(number, record))
        except ValueError as error:
            problems[number] = str(error)
    for _, group in groupby(opened, lambda record: record.arrays.keys()):
        alike = list(group)
        try:  # a column has a fixed cost, which is then paid once
            frames.append(_frame(alike, types))
        except ValueError:
            for one in alike:
                try:
                    frames.append(_frame([one], types))
                except ValueError as error:
                    problems[one.number] = str(error)
    return frames, problems


class _Record(NamedTuple):
    number: int
    rows: int
    arrays: Mapping[str, Array]

    @classmethod
    def of(cls, number: int, record: bytes) -> "_Record":
        with _as_damage():
            arrays, facts = unpack(record[len(MARK) :])
            stated, rows = facts["format"], index(facts["rows"])
        if stated != FORMAT:
            raise ValueError(f"the packed record is not of format {FORMAT}")
        return cls(number, rows, arrays)


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, IndexError, OverflowError, RecursionError):
        raise ValueError("the packed record is damaged") from None


def _frame(records: Sequence[_Record], types: Mapping[str, pl.DataType]) -> pl.DataFrame:
    names, rows = [n for n in types if n in records[0].arrays], sum(r.rows for r in records)
    with _as_damage():
        columns = [_column(name, _end_to_end(name, records)) for name in names]
    for column in columns:
        if column.dtype != types[column.name] or len(column) != rows:
            raise ValueError(f'the packed column "{column.name}" has the wrong type or length')
    if not {"time", "received"} <= {column.name for column in columns}:
        raise ValueError('the packed record lacks "time" or "received"')
    numbers = np.repeat([record.number for record in records], [record.rows for record in records])
    return pl.DataFrame([*columns, pl.Series("record", numbers)])


def _end_to_end(name: str, records: Sequence[_Record]) -> Mapping[str, Array]:
    """A column's arrays as if all rows were in one record. Each must fit the one above it exactly,
    or a record could reach into its neighbour."""
    if len(records) == 1:
        return records[0].arrays
    arrays, counts = {}, np.array([record.rows for record in records], np.int64)
    for key in (f"{name}/null", f"{name}/lists", f"{name}/texts", name):
        if key not in records[0].arrays:
            continue
        parts = [record.arrays[key] for record in records]
        whole, sizes = np.concatenate(parts, casting="no"), np.array([part.size for part in parts])
        are_offsets = key not in (name, f"{name}/null")
        if whole.ndim != 1 or (sizes != counts + are_offsets).any() or counts.min() < 0:
            raise ValueError
        if are_offsets:
            firsts = sizes.cumsum() - sizes
            if whole[firsts].any():
                raise ValueError
            counts = whole[firsts + counts].astype(np.int64)
            whole += np.repeat(counts.cumsum() - counts, sizes).astype(np.int32)
            whole = np.delete(whole, firsts[1:])
        arrays[key] = whole
    return arrays


def _column(name: str, arrays: Mapping[str, Array]) -> pl.Series:
    values = arrays[name].reshape(-1).copy()  # Arrow wants its buffers aligned
    if f"{name}/texts" in arrays:
        column = _cut(pa.string(), arrays[f"{name}/texts"], [pa.py_buffer(values)])
    else:
        column = pl.Series(values, dtype=_NUMBERS[values.dtype], nan_to_null=True)
    if f"{name}/lists" in arrays:
        items = column.to_arrow()
        column = _cut(pa.list_(items.type), arrays[f"{name}/lists"], [], [items])
    if f"{name}/null" in arrays:
        null = pl.Series(arrays[f"{name}/null"].reshape(len(column)) != 0)
        column = column.clear(len(column)).zip_with(null, column)
    return column.alias(name)


def _cut(
    kind: pa.DataType, offsets: Array, data: list[pa.Buffer], items: list[pa.Array] | None = None
) -> pl.Series:
    buffers = [None, pa.py_buffer(offsets.reshape(-1).astype("<i4", casting="equiv")), *data]
    array = pa.Array.from_buffers(kind, offsets.size - 1, buffers, children=items)
    array.validate(full=True)
    return pl.Series(array)
