"""The first rows of a log, and what each of its columns looks like."""

import re
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from bidloop_contract.config.source_tables import Clicks
from bidloop_contract.config.sources import Sources
from bidloop_contract.durations import DAY
from bidloop_contract.events.kinds import Kind
from bidloop_contract.events.scalars import CURRENCY_SIGNS, NO_VALUE, NumberStyle
from bidloop_contract.events.time_styles import TimeStyle
from streams.decoding import cells
from streams.decoding.layout import ColumnMapping
from streams.decoding.times import NO_TIME, read_times
from streams.files.delimited import DelimitedFile
from streams.files.files import LogFile, open_file
from streams.files.headers import plain
from streams.files.typed import TypedFile

SAMPLE_ROWS = 100_000

_PROBE = 500
_NEARLY_ALL = 0.95
_YEAR_2005 = 12_784 * DAY


@dataclass(eq=False)
class Column:
    name: str
    text: pl.Series
    """Null where empty. A list is joined with commas."""
    is_list: bool = False

    def named(self, pattern: str) -> bool:
        """Whether the name's words, in lower case and joined by "_", hold the pattern."""
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", self.name).lower().strip("_")
        return bool(re.search(rf"(?:^|_)(?:{pattern})(?:_|$)", words))

    @cached_property
    def values(self) -> pl.Series:
        return self.text.filter(~self.text.str.to_lowercase().is_in(list(NO_VALUE)))

    @cached_property
    def distinct(self) -> int:
        return self.values.n_unique()

    @cached_property
    def probe(self) -> pl.Series:
        return self.values.gather_every(len(self.values) // _PROBE + 1)

    @property
    def filled(self) -> float:
        return len(self.values) / max(len(self.text), 1)

    @property
    def uniqueness(self) -> float:
        return self.distinct / max(len(self.values), 1)

    @cached_property
    def is_flag(self) -> bool:
        return self.distinct <= 4 and not cells.read_flag(self.probe).problems

    @cached_property
    def numbers(self) -> pl.Series | None:
        for mark in ".,":
            signs = self.probe.str.extract(f"[{CURRENCY_SIGNS}]", 0).drop_nulls()
            style = NumberStyle(mark, signs[0] if len(signs) else "")
            numbers, problems = cells.read_number(self.probe, style)
            if len(self.probe) and len(problems) <= len(self.probe) * (1 - _NEARLY_ALL):
                return numbers.drop_nulls()
        return None

    @cached_property
    def typical_time(self) -> float | None:
        """The median, if these are times that need no setting, or only the order of the date."""
        probe = self.probe.filter(~self.probe.is_in(["0", "-1"]))
        for day_first in (True, False):
            micros = read_times(probe, TimeStyle(day_first=day_first)).micros
            good = micros != NO_TIME
            if self.numbers is not None:  # long ids have the length of an epoch time too
                good &= (micros > _YEAR_2005) & (micros < time.time_ns() // 1000 + 400 * DAY)
            if len(probe) and good.mean() >= 0.9:
                return float(np.median(micros[good]))
        return None


@dataclass
class Sample:
    """Files that share a layout."""

    paths: list[Path]
    name: str
    columns: list[Column]
    headerless: bool = False
    size: int = 0
    kind: Kind | None = None
    only: dict[str, list[str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    """Columns that have no name of their own."""

    def __len__(self) -> int:
        return len(self.columns[0].text) if self.columns else 0

    def column(self, name: str) -> Column | None:
        return next((column for column in self.columns if plain(column.name) == plain(name)), None)

    def where(self, column: Column, values: list[str], kind: Kind) -> "Sample":
        chosen = column.text.is_in(values)
        columns = [Column(c.name, c.text.filter(chosen), c.is_list) for c in self.columns]
        return replace(self, columns=columns, kind=kind, only={column.name: values})


def header_of(log: Path | pl.DataFrame, name: str) -> tuple[list[str], bool] | None:
    """The columns' names, and whether they had to be made up. None for an empty file."""
    file = _open(log, name, [], headerless=False)
    if file is None:
        return None
    if isinstance(file, DelimitedFile) and _is_data(file.header, file.first_rows):
        width = max([len(file.header), *map(len, file.first_rows)])
        return [f"c{number + 1}" for number in range(width)], True
    return list(file.header), False


def sample_of(log: Path | pl.DataFrame, name: str, header: list[str], headerless: bool) -> Sample:
    names = [column for column in header if column and header.count(column) == 1]
    file = _open(log, name, names, headerless)
    parts: dict[str, list[pl.Series]] = {column: [] for column in names}
    lists, size = set(), 0
    for rows in file.batches(names) if file else ():
        for column in names:
            found = rows.columns.get(column, pl.Series([None] * len(rows.positions)))
            if isinstance(found.dtype, pl.List | pl.Array):
                lists.add(column)
                found = cells.read_list(found).values.list.join(",")
            if rows.problems.get(column):  # JSON that is no single value
                lists.add(column)
            parts[column].append(cells.read_text(found).values.rename(""))
        if (size := size + len(rows.positions)) >= SAMPLE_ROWS:
            break
    empty = pl.Series("", [], pl.String)
    columns = [Column(c, pl.concat([empty, *parts[c]]), c in lists) for c in names]
    paths = [log] if isinstance(log, Path) else []
    ignored = sorted({column for column in header if column} - set(names))
    return Sample(paths, name, columns, headerless, ignored=ignored)


def _open(
    log: Path | pl.DataFrame, name: str, names: list[str], headerless: bool
) -> LogFile | None:
    layout = replace(
        ColumnMapping.of(Sources(), Kind.CLICK),
        source=Clicks(columns=tuple(names) if headerless else ()),
        id=tuple(names),
        columns={},
    )
    if isinstance(log, Path):
        return open_file(log, name, layout, lambda warning: None)
    return TypedFile(log, name, layout)


def _is_data(first: list[str], rows: list[list[str]]) -> bool:
    """Names are no numbers or dates, and do not come again further down."""
    figures = sum(bool(re.fullmatch(r"[-+]?\d[\d\s.,:/TZ+-]*", cell)) for cell in first)
    others = [row for row in rows if row != first]
    again = sum(any(r[at : at + 1] == [c] for r in others) for at, c in enumerate(first) if c)
    dated = any(re.match(r"\d{4}-\d\d-\d\d.\d|\d{10}", cell) for cell in first)
    return dated or max(figures, again) >= max(len(first) / 5, 1)
