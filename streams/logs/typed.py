"""Logs whose columns have types: Parquet files, and frames in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl

from streams.errors import InputError
from streams.layout import Layout
from streams.logs import headers
from streams.logs.text import BLOCK_LINES
from streams.mapping import Rows


class TypedFile:
    """A position is the row's number, counted from 1. A struct's fields have dotted names."""

    def __init__(self, content: pl.DataFrame | Path, name: str, layout: Layout) -> None:
        self.name, self._content = name, content
        with self._readable():
            schema = self._scan().collect_schema()
        self._leaves = [
            leaf
            for at, (column, dtype) in enumerate(schema.items())
            for leaf in _leaves(column, pl.nth(at), dtype)
        ]
        self.header = [column for column, _ in self._leaves]
        self._places = headers.locate(layout, self.header, name)

    def has(self, column: str) -> bool:
        return column in self._places

    def batches(self, columns: Sequence[str], rough: bool = False) -> Iterator[Rows]:
        columns = [column for column in columns if self.has(column)]
        chosen = [self._leaves[self._places[c]][1].alias(str(at)) for at, c in enumerate(columns)]
        with self._readable():
            length = self._scan().select(pl.len()).collect().item()
        step = 4 * BLOCK_LINES  # a row group is decoded whole, however little of it is asked for
        for start in range(0, length, step):
            with self._readable():
                frame = self._scan().slice(start, step).select(chosen).collect()
            for at in range(0, len(frame), BLOCK_LINES):
                batch = frame.slice(at, BLOCK_LINES)
                found = dict(zip(columns, batch.get_columns(), strict=True))
                yield Rows(found, np.arange(len(batch)) + start + at + 1)

    def _scan(self) -> pl.LazyFrame:
        if isinstance(self._content, Path):
            return pl.scan_parquet(self._content, glob=False, hive_partitioning=False)
        return self._content.lazy()

    @contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{self.name}: it is damaged or cut off: {cause}.") from None


def _leaves(name: str, value: pl.Expr, dtype: object) -> Iterator[tuple[str, pl.Expr]]:
    if isinstance(dtype, pl.Struct):
        for at, field in enumerate(dtype.fields):
            yield from _leaves(f"{name}.{field.name}", value.struct[at], field.dtype)
    else:
        yield name, value
