"""Logs whose columns have types: Parquet files, and frames in memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice, product

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from bidloop_contract.errors import InputError
from bidloop_contract.limits import MAX_COLUMNS
from streams.decoding.cells import fixed_text, one_by_one, read_text
from streams.decoding.fields import Rows
from streams.decoding.json_paths import TYPED_SLOTS
from streams.decoding.layout import ColumnMapping
from streams.decoding.names import plain
from streams.files import headers
from streams.files.log_file import LogFile
from streams.files.paths import LogPath, cause_of
from streams.files.text import BLOCK_LINES

_Path = tuple[str, ...]
_KEY_ROWS = 2000


class TypedFile(LogFile):
    """A position is the row's number, counted from 1.

    A struct's fields have dotted names, and so have the keys of a map or of a list of parameters.
    """

    def __init__(self, content: pl.DataFrame | LogPath, name: str, layout: ColumnMapping) -> None:
        self.name, self._content = name, content
        self._uuids: set[_Path] = set()
        renamed = content.renamed if isinstance(content, LogPath) else {}
        with self._readable():
            leaves = dict(_leaves(self._schema()))
            maps = [path for path, dtype in leaves.items() if _is_map(dtype)]
            self._leaves = [path for path in leaves if path not in maps]
            self._leaves += self._keys_of(maps, layout)[: max(MAX_COLUMNS - len(leaves), 0)]
        self.header = [".".join(renamed.get(key, key) for key in path) for path in self._leaves]
        self._places = headers.locate(layout, self.header, name)

    def has(self, column: str) -> bool:
        return column in self._places

    def batches(self, columns: Sequence[str], rough: bool = False) -> Iterator[Rows]:
        paths = {c: self._leaves[self._places[c]] for c in columns if self.has(c)}
        kept = self._content.kept if isinstance(self._content, LogPath) else None
        start = 0
        with self._readable():
            for frame, size in self._frames(sorted({path[0] for path in paths.values()})):
                found = {column: self._leaf(frame, path) for column, path in paths.items()}
                rows = Rows(found, np.arange(size) + start + 1)
                if kept is not None:
                    live = np.ones(size, np.bool_)
                    live[: len(kept[start : start + size])] = kept[start : start + size]
                    rows = Rows({c: v.filter(live) for c, v in found.items()}, rows.positions[live])
                yield rows
                start += size

    def _schema(self) -> Mapping[str, pl.DataType]:
        if isinstance(self._content, pl.DataFrame):
            return self._content.schema
        with self._content.open() as file:
            schema = pq.read_schema(file)
        self._uuids = set(_uuids(schema))
        return pl.DataFrame(schema.empty_table()).schema

    def _keys_of(self, maps: list[_Path], layout: ColumnMapping) -> list[_Path]:
        """Those in the first rows, and any that the config names, which may first come late."""
        keys = {
            (*path, column.removeprefix(f"{'.'.join(path)}.")): None
            for path in maps
            for column in layout.wanted()
            if column.startswith(f"{'.'.join(path)}.")
        }
        named = {plain(".".join(path)) for path in keys}
        frames = self._frames(sorted({path[0] for path in maps}), _KEY_ROWS) if maps else ()
        for (first, _), path in product(islice(frames, 1), maps):
            pairs = _pairs(self._leaf(first, path))
            for key in pairs["key"].drop_nulls().unique(maintain_order=True):
                if plain(".".join((*path, key))) not in named:
                    named.add(plain(".".join((*path, key))))
                    keys[*path, key] = None
        return list(keys)

    def _frames(
        self, columns: list[str], rows: int = BLOCK_LINES
    ) -> Iterator[tuple[pl.DataFrame, int]]:
        """With the number of rows, which a frame without columns need not know."""
        if isinstance(self._content, pl.DataFrame):
            yield from ((frame, len(frame)) for frame in self._content.iter_slices(rows))
            return
        # Unlike polars, pyarrow holds no whole row group. It does not check text, though.
        with self._content.open() as raw:
            file = pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            for batch in file.iter_batches(rows, columns=columns, use_threads=False):
                batch.validate(full=True)
                yield pl.DataFrame(batch), batch.num_rows

    def _leaf(self, frame: pl.DataFrame, path: _Path) -> pl.Series:
        column = frame.get_column(path[0])
        for key in path[1:]:
            column = _by_key(column, key) if _is_map(column.dtype) else column.struct.unnest()[key]
        return one_by_one(column, fixed_text, pl.String()).values if path in self._uuids else column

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
            raise InputError(f"{self.name}: it is damaged or cut off: {cause_of(error)}.") from None


def _leaves(schema: Mapping[str, object]) -> Iterator[tuple[_Path, object]]:
    for name, dtype in schema.items():
        if isinstance(dtype, pl.Struct):
            yield from (((name, *path), leaf) for path, leaf in _leaves(dtype.to_schema()))
        else:
            yield (name,), dtype


def _uuids(fields: pa.Schema | pa.StructType) -> Iterator[_Path]:
    """polars reads them as any other bytes."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from ((field.name, *path) for path in _uuids(field.type))
        elif field.type in (pa.uuid(), pa.binary(16)):
            yield (field.name,)


def _is_map(dtype: object) -> bool:
    if isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct):
        return dtype.inner.to_schema().keys() == {"key", "value"}
    return isinstance(dtype, pl.Map)


def _pairs(maps: pl.Series) -> pl.DataFrame:
    """Each `key` as text, with its `value` and its `row`."""
    entries = maps.map.entries() if isinstance(maps.dtype, pl.Map) else maps
    pairs = entries.to_frame("pair").with_row_index("row").explode("pair").unnest("pair")
    return pairs.with_columns(key=read_text(pairs["key"]).values)


def _by_key(maps: pl.Series, key: str) -> pl.Series:
    """GA4 has a slot for each type of value, and fills one."""
    pairs = _pairs(maps)
    alike = [own for own in pairs["key"].drop_nulls().unique() if plain(own) == plain(key)]
    pairs = pairs.filter(pl.col("key").is_in(alike)).sort(pl.col("key") != key, maintain_order=True)
    rows = pl.int_range(len(maps), dtype=pl.UInt32, eager=True).to_frame("row")
    first = pairs.unique("row", keep="first")
    values = rows.join(first, on="row", how="left", maintain_order="left")["value"]
    if not isinstance(values.dtype, pl.Struct):
        return values
    slots = [read_text(values.struct[s]).values for s in TYPED_SLOTS if s in values.struct.fields]
    return pl.select(pl.coalesce(slots)).to_series() if slots else values
