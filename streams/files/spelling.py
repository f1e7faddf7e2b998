"""Settles from a sample what no single value can tell: day or month first, units, decimal marks."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from bidloop_contract.durations import DAY
from bidloop_contract.errors import InputError
from bidloop_contract.events.scalars import CURRENCY_SIGNS, NO_VALUE, NumberStyle
from bidloop_contract.events.time_styles import TimeStyle, read_time
from streams.decoding.cells import read_text
from streams.decoding.fields import Rows
from streams.decoding.layout import TIME_FIELDS, ColumnMapping
from streams.decoding.times import read_times

Warn = Callable[[str], None]

_SAMPLE = 300
_NO_COINCIDENCE = 3
_EXCEL_DAYS = range(36_526, 73_051)  # the years 2000 to 2099
_SLASHED = r"^([0-9]{1,2})[-/]([0-9]{1,2})[-/]([0-9]{2,4})"
_SHORT_YEAR = r"^[0-9]{2}[-/][0-9]{2}[-/][0-9]{2}\b"
_AMOUNT = rf"^[-+−( {CURRENCY_SIGNS}]*(?:{{}})[) {CURRENCY_SIGNS}]*$"
_EITHER = r"[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}"
_DECIMAL = (
    r"[0-9{other} '’\u00a0\u202f]*[{mark}][0-9]+|[1-9][0-9]{{0,2}}(?:[{other}][0-9]{{3}}){{2,}}"
)


def settle_times(
    samples: Sequence[tuple[str, Rows]], layout: ColumnMapping, warn: Warn
) -> TimeStyle:
    """The style of a table's times, from the first batch of some of its files."""
    style = layout.times
    columns = [
        (file, rows, column, read_text(rows.columns[column]).values)
        for file, rows in samples
        for column in layout.columns_of(TIME_FIELDS)
        if column in rows.columns and not rows.columns[column].dtype.is_temporal()
    ]
    if style.format or not columns:
        return style
    if any(text.head(_SAMPLE).str.contains(_SLASHED).any() for *_, text in columns):
        day_first = _day_first(columns, layout)
        if day_first and any(text.str.contains(_SHORT_YEAR).any() for *_, text in columns):
            warn(
                f"{layout.source.table} has dates with a two-digit year, which is taken to come "
                'last, as in "%d/%m/%y". Set time_format to confirm that or to say otherwise.'
            )
        return replace(style, day_first=day_first)
    main = [text for _, _, column, text in columns if column == layout.columns["time"]]
    values = [cell for cell in _spread(main) if cell.lower() not in NO_VALUE]
    numbers = [cell for cell in values if re.fullmatch(r"[0-9]{1,19}([.,][0-9]+)?", cell)]
    if len(numbers) <= len(values) * 0.9:
        return style
    pattern = _number_format(numbers, samples[0][0], layout)
    if pattern in ("seconds", "excel"):
        meaning = "seconds since the log began" if pattern == "seconds" else "a spreadsheet's days"
        warn(
            f'{layout.source.table} column "{layout.columns["time"]}" holds small numbers, which '
            f'are read as {meaning}. Set time_format to confirm "{pattern}" or to name another.'
        )
    return replace(style, format=pattern)


def all_at_midnight(
    samples: Sequence[tuple[str, Rows]], layout: ColumnMapping, style: TimeStyle
) -> bool:
    """Whether conversions are dates that a workbook, pandas or a database has given an hour."""
    column = layout.columns.get(layout.conversion_times()[0])
    cells = [rows.columns[column] for _, rows in samples if column in rows.columns]
    found = [read_times(part, replace(style, zone=None)).micros for part in cells]
    written = np.concatenate([np.empty(0, np.int64), *found])
    written = written[written > 0]
    return len(written) >= _NO_COINCIDENCE and not (written % DAY).any()


def _spread(columns: Sequence[pl.Series]) -> Iterator[str]:
    for column in columns:
        filled = column.drop_nulls()
        yield from filled.gather_every(len(filled) // _SAMPLE + 1)


def _number_format(numbers: list[str], file: str, layout: ColumnMapping) -> str | None:
    def most(fits: Callable[[str], bool]) -> bool:
        return sum(map(fits, numbers)) > len(numbers) * 0.95

    def spelled(pattern: str) -> bool:
        return most(lambda cell: ("%y" in pattern or cell[:2] == "20") and _reads(cell, pattern))

    def whole(cell: str) -> int:
        return int(re.split("[.,]", cell)[0])

    fitting = [pattern for pattern in ("%Y%m%d%H", "%y%m%d%H", "%Y%m%d") if spelled(pattern)]
    if len(fitting) > 1:
        raise InputError(
            f'{file}, column "{layout.columns["time"]}": "{numbers[0]}" could be a day or an hour. '
            f'Set time_format under {layout.source.table} to "%Y%m%d" or "%y%m%d%H".'
        )
    if fitting:
        return fitting[0]
    if most(lambda cell: whole(cell) in _EXCEL_DAYS) and not most(str.isdecimal):
        return "excel"
    return "seconds" if most(lambda cell: whole(cell) < 10**9) else None


def _reads(cell: str, pattern: str) -> bool:
    try:
        read_time(cell, TimeStyle(pattern))
    except ValueError:
        return False
    return True


def _day_first(columns: Sequence[tuple[str, Rows, str, pl.Series]], layout: ColumnMapping) -> bool:
    evidence = [0, 0]
    for *_, text in columns:
        for part in (0, 1):
            evidence[part] += int((text.str.extract(_SLASHED, part + 1).cast(int) > 12).sum())
    if min(evidence) * 100 < max(evidence):
        return evidence[0] > evidence[1]
    file, rows, column, text = next(c for c in columns if c[3].str.contains(_SLASHED).any())
    row = text.str.contains(_SLASHED).arg_true()[0]
    date = text.str.extract(_SLASHED, 0)[row]
    clock = ":".join(("%H", "%M", "%S")[: text[row].count(":") + 1]) if ":" in text[row] else ""
    raise InputError(
        f'{file}, line {rows.positions[row]}, column "{column}": "{date}" could have the day or '
        f"the month first. Set time_format under {layout.source.table}, for example "
        f'"{f"%d/%m/%Y {clock}".strip()}".'
    )


def settle_numbers(
    rows: Rows, layout: ColumnMapping, file: str, commas_likely: bool
) -> NumberStyle:
    """The style of a file's numbers, from its first batch.

    `commas_likely` says that the file looks like one from a country that writes 1.234 for 1234.
    """
    columns = {
        column: text
        for column in layout.number_columns()
        if (text := rows.columns.get(column)) is not None and text.dtype == pl.String
    }
    if not columns:
        return layout.numbers
    text = pl.concat([column.drop_nulls().rename("") for column in columns.values()])
    if not commas_likely and not text.str.contains(f"[,{CURRENCY_SIGNS}]").any():
        return layout.numbers
    signs = text.str.extract(f"[{CURRENCY_SIGNS}]", 0).drop_nulls().unique().to_list()
    style = NumberStyle(layout.numbers.decimal, signs[0] if len(signs) == 1 else "")
    if style.decimal:
        return style
    either = {mark: _AMOUNT.format(_EITHER.format(mark=mark)) for mark in ".,"}
    shown = [
        mark
        for mark, other in (".,", ",.")
        if (
            text.str.contains(_AMOUNT.format(_DECIMAL.format(mark=mark, other=other)))
            & ~text.str.contains(either[mark])
            & ~text.str.contains(rf"^[^{other}]*[{mark}].*[{mark}]")
        ).any()
    ]
    if len(shown) == 1:
        return replace(style, decimal=shown[0])
    for column, cells in columns.items():
        for mark in ".," if commas_likely or shown else ",":
            for row in cells.str.contains(either[mark]).arg_true().head(1):
                raise InputError(
                    f'{file}, line {rows.positions[row]}, column "{column}": in "{cells[row]}", '
                    f'"{mark}" could mark decimals or thousands. '
                    f'Set decimal under {layout.source.table} to "," or ".".'
                )
    return style
