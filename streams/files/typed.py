"""Logs whose columns have types: Parquet files, and frames in memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from bidloop_contract.errors import InputError
from streams.decoding.fields import Rows
from streams.decoding.layout import ColumnMapping
from streams.files import headers
from streams.files.text import BLOCK_LINES


class TypedFile:
    """A position is the row's number, counted from 1. A struct's fields have dotted names."""

    def __init__(self, content: pl.DataFrame | Path, name: str, layout: ColumnMapping) -> None:
        self.name, self._content = name, content
        with self._readable():
            schema = (
                content.schema
                if isinstance(content, pl.DataFrame)
                else pl.Schema(pq.read_schema(content))
            )
        self._leaves = list(_leaves(schema))
        self.header = [".".join(path) for path in self._leaves]
        self._places = headers.locate(layout, self.header, name)

    def has(self, column: str) -> bool:
        return column in self._places

    def batches(self, columns: Sequence[str], rough: bool = False) -> Iterator[Rows]:
        paths = {
            column: self._leaves[self._places[column]] for column in columns if self.has(column)
        }
        start = 1
        with self._readable():
            for frame in self._frames(sorted({path[0] for path in paths.values()})):
                found = {column: _leaf(frame, path) for column, path in paths.items()}
                yield Rows(found, np.arange(len(frame)) + start)
                start += len(frame)

    def _frames(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        if isinstance(self._content, pl.DataFrame):
            yield from self._content.iter_slices(BLOCK_LINES)
            return
        # Unlike polars, pyarrow holds no whole row group. It does not check text, though.
        with pq.ParquetFile(self._content, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(BLOCK_LINES, columns=columns, use_threads=False):
                batch.validate(full=True)
                yield pl.DataFrame(batch)

    @contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except (
            pl.exceptions.PolarsError,
            pl.exceptions.PanicException,
            pa.ArrowException,
            OSError,
            UnicodeError,
        ) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{self.name}: it is damaged or cut off: {cause}.") from None


def _leaves(schema: Mapping[str, object]) -> Iterator[tuple[str, ...]]:
    for name, dtype in schema.items():
        if isinstance(dtype, pl.Struct):
            yield from ((name, *path) for path in _leaves(dtype.to_schema()))
        else:
            yield (name,)


def _leaf(frame: pl.DataFrame, path: tuple[str, ...]) -> pl.Series:
    column = frame.get_column(path[0])
    return _leaf(column.struct.unnest(), path[1:]) if path[1:] else column
