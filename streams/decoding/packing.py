"""Many events to a record, as columns. docs/inputs.md describes the format.

A record is MARK and then arrays as `streams.columns.pack` writes them, three at most to a column.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl
import pyarrow as pa

from streams.columns import Array, pack, unpack
from streams.frames import DERIVED_SCHEMA, EVENT_SCHEMA, FeatureNames, slot_column, text_buffers
from streams.kafka.outbox import RECORD_BYTES, Outbox
from streams.kafka.partitioning import partition_of, partition_of_hashes

MARK = b"\0bidloop-pack"
FORMAT = 1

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
_ROWS_AT_FIRST = 2000


def packed(frame: pl.DataFrame) -> Iterator[bytes]:
    """The frame's events in order, in records that a broker takes."""
    frame, rows = frame.drop("position", strict=False), _ROWS_AT_FIRST
    while len(frame):
        arrays = {key: a for column in frame[:rows] for key, a in _arrays(column).items()}
        record = MARK + pack(arrays, {"format": FORMAT, "rows": min(rows, len(frame))})
        if len(record) > RECORD_BYTES and rows > 1:
            rows //= 2
        else:
            frame = frame[rows:]
            yield record


def send_packed(
    outbox: Outbox, topic: str, frame: pl.DataFrame, partitions: int, time_ms: int | None = None
) -> None:
    """Each event to the partition of its auction, within the caller's transaction."""
    homes = homes_of(frame, partitions)
    for home in np.unique(homes).tolist():
        for record in packed(frame.filter(homes == home)):
            outbox.send(topic, record, partition=home, timestamp_ms=time_ms)


def homes_of(frame: pl.DataFrame, partitions: int) -> Array:
    """An attributed conversion goes by its auction's `key`, and any other event by its id."""
    homes = partition_of(frame["id"], partitions)
    if "key" not in frame:
        return homes
    by_key = partition_of_hashes(frame["key"].fill_null(0).to_numpy(), partitions)
    return np.where(frame["key"].is_null().to_numpy(), homes, by_key)


def column_types(names: FeatureNames) -> dict[str, pl.DataType]:
    """The columns that a service with these features reads."""
    reduced: dict[str, pl.DataType] = {slot_column(n): pl.UInt32() for n in names.categorical}
    reduced |= {slot_column(name): pl.List(pl.UInt32) for name in names.multi_valued}
    return {**EVENT_SCHEMA, **DERIVED_SCHEMA, **names.schema(), **reduced}


def unpacked(record: bytes, types: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """The columns that are among `types`. Raises a ValueError that quotes no value."""
    try:
        arrays, facts = unpack(record[len(MARK) :])
        stated, rows = facts["format"], facts["rows"]
        columns = [_column(name, arrays) for name in types if name in arrays and stated == FORMAT]
    except (ValueError, TypeError, KeyError, IndexError, OverflowError, RecursionError):
        raise ValueError("the packed record is damaged") from None
    if stated != FORMAT:
        raise ValueError(f"the packed record is not of format {FORMAT}")
    for column in columns:
        if column.dtype != types[column.name] or len(column) != rows:
            raise ValueError(f'the packed column "{column.name}" has the wrong type or length')
    if not {"time", "received"} <= {column.name for column in columns}:
        raise ValueError('the packed record lacks "time" or "received"')
    return pl.DataFrame(columns)


def _arrays(column: pl.Series) -> dict[str, Array]:
    name, arrays = column.name, {}
    if column.has_nulls():
        arrays[f"{name}/null"] = column.is_null().to_numpy()
    if isinstance(column.dtype, pl.List):
        lengths = column.list.len().fill_null(0).to_numpy()
        arrays[f"{name}/lists"] = np.append(0, lengths.cumsum()).astype("<i4")
        column = column.filter(lengths > 0).explode() if lengths.any() else column.explode()[:0]
    if column.dtype == pl.String:
        offsets, data = text_buffers(column)
        arrays[f"{name}/texts"] = (offsets - offsets[0]).astype("<i4")
        return arrays | {name: data[offsets[0] : offsets[-1]]}
    return arrays | {name: column.fill_null(strategy="zero").to_numpy()}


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
