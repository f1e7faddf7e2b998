"""Streams the closed labels that a backtest wrote, as numpy columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

Array = NDArray[Any]
Rows = dict[str, Array]

MOST_CAMPAIGNS = 100_000
"""Later campaigns count in the totals, but not one by one."""
_BATCH = 1 << 16


class Outcomes:
    """One outcomes file. A null reads as NaN, or as −1 in an integer column.

    Campaigns read as positions in `campaigns`, where 0 stands for none.
    """

    def __init__(self, out: Path, name: str) -> None:
        self._path = out / "outcomes" / f"{name}.parquet"
        self._filled = _filled_columns(self._path) if self._path.exists() else set()
        self.campaigns: dict[str | None, int] = {None: 0}

    def has(self, column: str) -> bool:
        """Whether the column holds anything but nulls."""
        return column in self._filled

    def read(self, columns: Sequence[str]) -> Iterator[Rows]:
        if not self._filled:
            return
        stored = [name for name in columns if self.has(name)]
        named = ["campaign"] if "campaign" in stored else None
        with pq.ParquetFile(self._path, read_dictionary=named, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH, columns=stored, use_threads=False):
                if len(batch):
                    yield {name: self._column(batch, name) for name in columns}

    def _column(self, batch: pa.RecordBatch, name: str) -> Array:
        if not self.has(name):
            blank = {"campaign": 0, "converted_in": -1}.get(name, np.float32("nan"))
            return np.full(len(batch), blank)
        column = batch[name]
        if name == "campaign":
            codes = np.array([*map(self._code, column.dictionary.to_pylist()), 0])
            return codes.take(_to_numpy(column.indices, -1))
        return _to_numpy(column, -1 if pa.types.is_integer(column.type) else np.nan)

    def _code(self, campaign: str) -> int:
        if len(self.campaigns) > MOST_CAMPAIGNS:
            return self.campaigns.get(campaign, 0)
        return self.campaigns.setdefault(campaign, len(self.campaigns))


def select(rows: Rows, keep: Array) -> Rows:
    if keep.all():
        return rows
    positions = np.flatnonzero(keep)
    return {name: column.take(positions) for name, column in rows.items()}


def _to_numpy(column: pa.Array, blank: float) -> Array:
    # By its buffers, since pyarrow's own conversion imports pandas wherever that is installed.
    def bits(buffer: pa.Buffer) -> Array:
        unpacked = np.unpackbits(np.frombuffer(buffer, np.uint8), bitorder="little")
        return unpacked[column.offset : column.offset + len(column)].view(bool)

    valid, data = column.buffers()
    if pa.types.is_boolean(column.type):
        return bits(data)
    kind = "f" if pa.types.is_floating(column.type) else str(column.type)[0]
    dtype = np.dtype(f"{kind}{column.type.byte_width}")
    values = np.frombuffer(data, dtype, len(column), column.offset * dtype.itemsize)
    if kind == "u" and column.null_count:
        values = values.astype(np.int64)
    return np.where(bits(valid), values, blank) if column.null_count else values


def _filled_columns(path: Path) -> set[str]:
    metadata, filled = pq.read_metadata(path), set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            counted = column.is_stats_set and column.statistics.has_null_count
            if (column.statistics.null_count if counted else 0) < group.num_rows:
                filled.add(column.path_in_schema)
    return filled
