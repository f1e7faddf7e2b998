"""Named columns of a plain table, in any format that logs can have."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import polars as pl
from pydantic import ValidationError

from bidloop_contract.config.source_tables import Clicks
from bidloop_contract.config.sources import Sources
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import FeatureNames, Kind
from bidloop_contract.events.scalars import NumberStyle
from bidloop_contract.limits import LARGEST_NUMBER
from streams.decoding import cells
from streams.decoding.cells import Cells
from streams.decoding.fields import Rows
from streams.decoding.layout import ColumnMapping
from streams.files.files import no_column, number_style, open_file
from streams.files.log_file import LogFile
from streams.files.paths import LogPath

MAX_ROWS = 20_000_000
LINE = "\0line"
"""The frame's column of line numbers, named as no file's column can be."""

_SETTING = re.compile(r"([Ss]et) (decimal|encoding|separator|sheet)\b(?: under \[clicks\])?")


def read_table(
    path: Path | LogPath,
    labels: Sequence[str],
    numbers: Sequence[str],
    warn: Callable[[str], None],
    optional: Sequence[str] = (),
    *,
    texts: Sequence[str] = (),
    lists: Sequence[str] = (),
    table: str | None = None,
    **dialect: Any,
) -> pl.DataFrame:
    """Empty cells are null. Any other bad cell or row stops the reading, since to leave out a
    few large outcomes can turn a result round. `optional` are labels that the file may lack.
    It may lack `texts` too, which can be long, and `lists`, which come as text with commas.
    `dialect` holds keys of a log's table. Users give them as options, or under this `table`."""
    try:
        source = Clicks(**dialect)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        raise InputError(f"--{first['loc'][0]}: {problem}.") from None
    layout = replace(
        ColumnMapping.of(Sources(), Kind.CLICK),
        source=source,
        id=(*labels, *optional),
        columns={},
        names=FeatureNames(tuple(texts), tuple(numbers), tuple(lists)),
        features={name: name for name in (*numbers, *texts, *lists)},
        required=frozenset([*labels, *numbers]),
        numbers=NumberStyle(source.decimal),
    )
    name = path.address if isinstance(path, LogPath) else str(path)
    where = path if isinstance(path, LogPath) else LogPath(fsspec.filesystem("file"), name)
    reworded = partial(_SETTING.sub, rf"\1 \2 under [{table}]" if table else r"\1 --\2")
    try:
        file = open_file(where, name, layout, lambda message: warn(reworded(message)))
        frames = list(_frames(file, layout)) if file else []
    except InputError as error:
        raise InputError(reworded(str(error))) from None
    if not frames:
        raise InputError(f"{name}: the table has no rows.")
    return pl.concat(frames)


def _frames(file: LogFile, layout: ColumnMapping) -> Iterator[pl.DataFrame]:
    wanted, count, style = layout.wanted(), 0, layout.numbers
    for column in wanted:
        if column in layout.required and not file.has(column):
            raise no_column(file, column)
    for rows in file.batches(wanted):
        for line, problem in rows.broken:
            raise InputError(f"{file.name}, line {line}: {problem}.")
        if not len(rows.positions):
            continue
        if not count:
            style = number_style(file, rows, layout)
        if (count := count + len(rows.positions)) > MAX_ROWS:
            raise InputError(f"{file.name}: the limit is {MAX_ROWS:,} rows. Sum them by user.")
        readers: dict[str, Callable[[pl.Series], Cells]]
        readers = dict.fromkeys(layout.names.categorical, cells.read_text)
        readers |= dict.fromkeys(layout.names.numeric, partial(_numbers, style=style))
        readers |= dict.fromkeys(layout.names.multi_valued, _joined)
        found = {c: _column(rows, c, readers.get(c, cells.read_label), file) for c in wanted}
        yield pl.DataFrame(found | {LINE: pl.Series(rows.positions, dtype=pl.Int64)})


def _column(rows: Rows, name: str, read: Callable[[pl.Series], Cells], file: LogFile) -> pl.Series:
    raw = rows.columns.get(name, pl.Series([None] * len(rows.positions), dtype=pl.String))
    values, problems = read(raw)
    if problems := problems | rows.problems.get(name, {}):
        row = min(problems)
        raise InputError(
            f'{file.name}, line {rows.positions[row]}, column "{name}": the value {problems[row]}.'
        )
    return values + "" if values.dtype == pl.String else values  # a copy lets go of the block


def _joined(raw: pl.Series) -> Cells:
    if not isinstance(raw.dtype, pl.List | pl.Array) or raw.dtype.inner.is_nested():
        return cells.read_text(raw)
    return Cells(raw.cast(pl.List(pl.String)).list.join(",", ignore_nulls=False), {})


def _numbers(raw: pl.Series, style: NumberStyle) -> Cells:
    values, problems = cells.read_number(raw, style)
    if problems and not (flags := cells.read_flag(raw)).problems:
        return Cells(flags.values.cast(pl.Float64), {})
    too_large = (values.abs() > LARGEST_NUMBER).arg_true().to_list()
    return Cells(values, problems | dict.fromkeys(too_large, "is too large"))
