"""The first rows of a log, and what each of its columns looks like."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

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
from streams.decoding.names import plain
from streams.decoding.times import NO_TIME, read_times
from streams.files.files import open_file
from streams.files.log_file import LogFile
from streams.files.paths import LogPath
from streams.files.typed import TypedFile

SAMPLE_ROWS = 100_000

Log = LogPath | pl.DataFrame

_MOST_FILES = 40
_ENVELOPE = re.compile(r"^(?:_airbyte_data|data|payload|properties|after|record|body)\.")
"""What loaders and connectors wrap an event in."""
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
        name = _ENVELOPE.sub("", self.name)
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower().strip("_")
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
    def is_label(self) -> bool:
        """A flag, −1 and 1, or a small count that is often none."""
        counts, problems = cells.read_count(self.values)
        if problems or not self.distinct:
            return False
        return self.is_flag or bool((counts <= 9).all() and (counts == 0).any())

    @cached_property
    def ids(self) -> pl.Series:
        """As loosely as two logs may share them. Null for a placeholder."""
        return cells.read_id(self.text).values.str.to_lowercase()

    @cached_property
    def times(self) -> pl.Series:
        return pl.Series(read_times(self.text, TimeStyle(day_first=True, day_end=True)).micros)

    @cached_property
    def numbers(self) -> pl.Series | None:
        """Of the probe, if nearly all of it is numbers."""
        style = self._number_style
        return cells.read_number(self.probe, style).values.drop_nulls() if style else None

    @property
    def no_numbers(self) -> int:
        """How many of all its values are none."""
        return len(cells.read_number(self.values, self._number_style or NumberStyle()).problems)

    @cached_property
    def _number_style(self) -> NumberStyle | None:
        signs = self.probe.str.extract(f"[{CURRENCY_SIGNS}]", 0).drop_nulls()
        for mark in ".,":
            style = NumberStyle(mark, signs[0] if len(signs) else "")
            problems = cells.read_number(self.probe, style).problems
            if len(self.probe) and len(problems) <= len(self.probe) * (1 - _NEARLY_ALL):
                return style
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


@dataclass(eq=False)
class Sample:
    """Files that are one log."""

    paths: list[LogPath]
    name: str
    columns: list[Column]
    headerless: bool = False
    kind: Kind | None = None
    only: dict[str, list[str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    """Columns that have no name of their own."""

    def __len__(self) -> int:
        return len(self.columns[0].text) if self.columns else 0

    @property
    def size(self) -> int:
        return sum(path.size for path in self.paths)

    def column(self, name: str) -> Column | None:
        return next((column for column in self.columns if plain(column.name) == plain(name)), None)

    def where(self, column: Column, values: list[str], kind: Kind) -> "Sample":
        chosen = column.text.is_in(values)
        columns = [Column(c.name, c.text.filter(chosen), c.is_list) for c in self.columns]
        return replace(self, columns=columns, kind=kind, only={column.name: values})


class Header(NamedTuple):
    names: list[str]
    made_up: bool


def header_of(log: Log, name: str) -> Header | None:
    """None for an empty file."""
    file = _open(log, name, [], headerless=False)
    if file is None:
        return None
    own = [c for c in file.header if not (isinstance(log, LogPath) and c in log.partition)]
    if file.separator and _is_data(own, file.first_rows):
        width = max([len(own), *map(len, file.first_rows)])
        return Header([f"c{number + 1}" for number in range(width)], True)
    return Header(list(file.header), False)


def sample_of(logs: Sequence[tuple[Log, str, Header]]) -> Sample:
    """The first rows of these files, by their names, and some of the last, which may be newer."""
    twice = {c for *_, header in logs for c, count in Counter(header.names).items() if count > 1}
    spelled = {plain(c): c for *_, header in logs for c in header.names if c and c not in twice}
    names, headerless = list(spelled.values()), logs[0][2].made_up
    parts: dict[str, list[pl.Series]] = {column: [] for column in names}
    lists, size = set(), 0
    for at, (log, name, _) in enumerate(logs):
        if at + 1 < len(logs) and (size >= SAMPLE_ROWS or at >= _MOST_FILES):
            continue
        file = _open(log, name, names, headerless)
        for rows in file.batches(names) if file else ():
            for column in names:
                found = rows.columns.get(column, pl.Series([None] * len(rows.positions)))
                if isinstance(found.dtype, pl.List | pl.Array):
                    lists.add(column)
                    found = cells.read_list(found).values.list.join(",")
                if rows.problems.get(column):  # JSON that is no single value
                    lists.add(column)
                if found.dtype == pl.Duration:
                    found = cells.read_delay(NumberStyle(), 1, found).values
                parts[column].append(cells.read_text(found).values.rename(""))
            if (size := size + len(rows.positions)) >= SAMPLE_ROWS:
                break
    empty = pl.Series("", [], pl.String)
    columns = [Column(c, pl.concat([empty, *parts[c]]), c in lists) for c in names]
    paths = [log for log, *_ in logs if isinstance(log, LogPath)]
    return Sample(paths, logs[0][1], columns, headerless, ignored=sorted(twice - {""}))


def _open(log: Log, name: str, names: list[str], headerless: bool) -> LogFile | None:
    layout = replace(
        ColumnMapping.of(Sources(), Kind.CLICK),
        source=Clicks(columns=tuple(names) if headerless else ()),
        id=tuple(names),
        columns={},
    )
    if isinstance(log, LogPath):
        return open_file(log, name, layout, lambda warning: None)
    return TypedFile(log, name, layout)


def _is_data(first: list[str], rows: Sequence[Sequence[str]]) -> bool:
    """Names are no numbers or dates, and do not come again further down."""
    figures = sum(bool(re.fullmatch(r"[-+]?\d[\d\s.,:/TZ+-]*", cell)) for cell in first)
    others = [list(row) for row in rows if row != first]
    again = sum(any(r[at : at + 1] == [c] for r in others) for at, c in enumerate(first) if c)
    dated = any(re.match(r"\d{4}-\d\d-\d\d.\d|\d{10}", cell) for cell in first)
    return dated or max(figures, again) >= max(len(first) / 5, 1)
