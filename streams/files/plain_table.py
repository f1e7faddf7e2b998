"""Named columns of a plain table, in any format that logs can have."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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
    **dialect: Any,
) -> pl.DataFrame:
    """Empty cells are null. Any other bad cell or row stops the reading, since to leave out a
    few large outcomes can turn a result round. `optional` are labels that the file may lack.
    `dialect` holds keys of a log's table."""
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
        names=FeatureNames(numeric=tuple(numbers)),
        features={name: name for name in numbers},
        required=frozenset([*labels, *numbers]),
        numbers=NumberStyle(source.decimal),
    )
    name = path.address if isinstance(path, LogPath) else str(path)
    where = path if isinstance(path, LogPath) else LogPath(fsspec.filesystem("file"), name)
    try:
        file = open_file(where, name, layout, lambda message: warn(_for_options(message)))
        frames = list(_frames(file, layout)) if file else []
    except InputError as error:
        raise InputError(_for_options(str(error))) from None
    if not frames:
        raise InputError(f"{name}: the table has no rows.")
    return pl.concat(frames)


def _for_options(message: str) -> str:
    """The readers speak of a config's keys, which are options here."""
    return _SETTING.sub(r"\1 --\2", message)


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
        found = {c: _column(rows, c, style if c in layout.features else None, file) for c in wanted}
        yield pl.DataFrame(found | {LINE: pl.Series(rows.positions, dtype=pl.Int64)})


def _column(rows: Rows, name: str, style: NumberStyle | None, file: LogFile) -> pl.Series:
    raw = rows.columns.get(name, pl.Series([None] * len(rows.positions), dtype=pl.String))
    values, problems = _numbers(raw, style) if style else cells.read_label(raw)
    if problems := problems | rows.problems.get(name, {}):
        row = min(problems)
        raise InputError(
            f'{file.name}, line {rows.positions[row]}, column "{name}": the value {problems[row]}.'
        )
    return values if style else values + ""  # a copy, which lets go of the file's block


def _numbers(raw: pl.Series, style: NumberStyle) -> Cells:
    values, problems = cells.read_number(raw, style)
    if problems and not (flags := cells.read_flag(raw)).problems:
        return Cells(flags.values.cast(pl.Float64), {})
    too_large = (values.abs() > LARGEST_NUMBER).arg_true().to_list()
    return Cells(values, problems | dict.fromkeys(too_large, "is too large"))
