"""One table's files: opened and checked together, then read as frames of events."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import polars as pl

from bidloop_contract.config.source_tables import OUTCOME_FIELDS
from bidloop_contract.errors import InputError
from streams.decoding.cells import read_currency
from streams.decoding.fields import Rows
from streams.decoding.layout import NO_ID_COLUMN, OUTCOMES, ColumnMapping
from streams.decoding.mapping import Mapped, arrivals, map_rows
from streams.decoding.times import read_times
from streams.files import spelling, suspicions
from streams.files.files import listed, no_column, number_style
from streams.files.log_file import LogFile
from streams.files.ordering import Run, Span
from streams.files.zones import stated_zone, zone_column
from streams.frames import Rejection

_SAMPLED_FILES = 12
_ENOUGH_TO_JUDGE = 20
_FILE_SHIFT = 40

ForEach = Callable[[Callable[[int], Any], range], Iterable[Any]]
"""`map`, or the same on other machines."""


@dataclass
class ReadCounts:
    """What one reading of a file, or of several, has come to."""

    good: int = 0
    filtered: int = 0
    broken: int = 0
    problems: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    """Where each problem first occurred."""
    currencies: set[str] = field(default_factory=set)

    def refuse_if_mostly_bad(self, name: str, at_least: int = 1, share: float = 0.5) -> None:
        bad = self.problems.total()
        if bad + self.good >= at_least and bad > (bad + self.good) * share:
            problem = self.problems.most_common(1)[0][0]
            raise InputError(
                f"{self.first[problem]}: {problem}. {bad:,} of {bad + self.good:,} rows read from "
                f"{name} are bad, so the run stops."
            )


@dataclass
class LogPass:
    """One pass over the logs."""

    rejections: list[Rejection] = field(default_factory=list)
    batches: int = 0
    tallies: dict[tuple[str, str], ReadCounts] = field(default_factory=dict)
    """By table and file."""
    warnings: Sequence[str] = ()
    """Those of another process."""


class LogTable:
    def __init__(
        self,
        layout: ColumnMapping,
        files: Sequence[LogFile],
        now: int,
        warn: Callable[[str], None],
        for_each: ForEach = map,
    ) -> None:
        self.name, self.files = layout.source.table, files
        self.shares_files: set[str] = set()
        """Files that an earlier table reads too, and whose broken rows it has counted."""
        self._now, self._warn = now, warn
        self._currencies: set[str] = set()
        self.layout = self._fitted(layout)
        self.timed, self.has_ids = "time" in self.layout.columns, bool(self.layout.id)
        self.local_times = False
        self._zones = {file.name: stated_zone(file, self.layout, warn) for file in files}
        sampled = files[:: len(files) // _SAMPLED_FILES + 1]
        columns = self.layout.wanted()
        samples = [(f.name, rows) for f in sampled if (rows := _first_rows(f, columns)) is not None]
        if self.timed:
            style = spelling.settle_times(samples, self.layout, warn)
            dates = spelling.all_at_midnight(samples, self.layout, style)
            self.layout = replace(self.layout, times=replace(style, midnight_is_date=dates))
        for name, rows in samples:
            self._try_out(name, rows)
        self.spans = list(for_each(self._spans, range(len(files))))

    def runs(self, reading: LogPass) -> list[Run]:
        return [
            Run(spans, partial(self._frames, at, reading)) for at, spans in enumerate(self.spans)
        ]

    def has(self, field_name: str) -> bool:
        column = self.layout.columns.get(field_name)
        return column is not None and any(file.has(column) for file in self.files)

    def _fitted(self, layout: ColumnMapping) -> ColumnMapping:
        """The layout, less the id and the time if the files have none."""
        absent = set()
        # Without these, an older file's rows would be unjoinable or count as not converted.
        vital = {*layout.id, *layout.columns_of(("time", *OUTCOME_FIELDS)), *layout.source.only}
        for column in layout.wanted():
            lacking = [file for file in self.files if not file.has(column)]
            everywhere = len(lacking) == len(self.files)
            if lacking and column in (layout.required if everywhere else vital):
                raise _missing(lacking[0], column, layout)
            if everywhere:
                absent.add(column)
            elif lacking:
                others = f" and {len(lacking) - 1:,} more have" if lacking[1:] else " has"
                self._warn(
                    f'{lacking[0].name}{others} no column "{column}", unlike other files. '
                    "There it is read as empty."
                )
        columns = dict(layout.columns)
        if "time" not in columns or columns["time"] in absent:
            columns.pop("time", None)
            timed = (*OUTCOMES, "converted_after")
            if self.files and (needing := next((n for n in timed if n in columns), None)):
                raise self.lacks("time", f"which {needing} needs")
        for sign in suspicions.overlooked_columns(
            self.files[0].header if self.files else (), absent, layout
        ):
            self._warn(f"{self.name} {sign}")
        ids = () if self.files and absent & set(layout.id) else layout.id
        who = set(layout.columns_of(("user", "campaign"))) - absent
        if layout.by_user and not ids and len(who) == 2:
            ids = layout.id or (NO_ID_COLUMN,)
            if layout.id:
                self._warn(
                    f'{self.name} has no column "id", so its rows are attributed by user and '
                    'campaign. Set id = "COLUMN" if it has the auction, or id = "" to confirm.'
                )
        return replace(layout, id=ids, columns=columns)

    def lacks(self, field_name: str, why: str) -> InputError:
        file = self.files[0]
        return InputError(
            f'{file.name}: there is no column "{field_name}", {why}. Set {field_name} = "COLUMN" '
            f"under {self.name}. The file has: {listed(file.header)}."
        )

    def refuse_mixed(self, currencies: set[str], name: str) -> None:
        if len(currencies) > 1:
            raise InputError(
                f'{name}, column "{self.layout.columns["currency"]}": the amounts are in several '
                f"currencies ({listed(sorted(currencies))}). Add a [currencies] table with what "
                "each is worth, such as USD = 1.0 and EUR = 1.08."
            )

    def _layout_of(self, file: LogFile, first_rows: Rows | None = None) -> ColumnMapping:
        """With the file's own time zone, and the style of its numbers."""
        layout = self.layout
        if zone := self._zones[file.name]:
            layout = replace(layout, times=replace(layout.times, zone=zone))
        if first_rows is None:
            return layout
        return replace(layout, numbers=number_style(file, first_rows, layout))

    def _try_out(self, name: str, rows: Rows) -> None:
        """Say now what the first rows already show, not after an hour of reading."""
        for signs in (suspicions.changed_values, suspicions.merged_orders):
            for sign in signs(rows, self.layout):
                self._warn(f"{self.name} {sign}")
        file = next(file for file in self.files if file.name == name)
        tally = ReadCounts()
        self._count(self._map(rows, self._layout_of(file, rows), name), name, tally)
        tally.refuse_if_mostly_bad(name, _ENOUGH_TO_JUDGE, share=0.9)
        times = rows.columns.get(self.layout.columns.get("time", ""))
        if times is not None and not self._zones[name]:
            self.local_times |= bool(read_times(times.head(50), self.layout.times).local.any())
            if self.local_times and not self.layout.times.zone and (column := zone_column(file)):
                self._warn(
                    f'{self.name} has a column "{column}", but its times are read as UTC. If they '
                    f"are in that zone, set timezone under {self.name}."
                )

    def _spans(self, number: int) -> list[Span]:
        """A first pass over the times alone, which tells how far from sorted the file is."""
        file = self.files[number]
        if not self.timed:
            return [
                Span(len(rows.positions), ())
                for rows in file.batches(self._any_column(file), rough=True)
            ]
        source = self.layout.source
        columns = [*self.layout.columns_of(("time", "received")), *source.only, *source.skip]
        batches = file.batches(columns, rough=True)
        return [Span.of(arrivals(rows, self._layout_of(file), self._now)) for rows in batches]

    def _any_column(self, file: LogFile) -> list[str]:
        return [column for column in self.layout.wanted() if file.has(column)][:1]

    def _frames(self, number: int, reading: LogPass) -> Iterator[pl.DataFrame]:
        file, spans = self.files[number], self.spans[number]
        tally = reading.tallies[self.name, file.name] = ReadCounts()
        layout, batches = None, file.batches(self.layout.wanted())
        for at, span in enumerate(spans):
            rows = next(batches, None)
            if rows is None:
                raise _changed(file)
            if layout is None and len(rows.positions):
                layout = self._layout_of(file, rows)
            tally.broken += len(rows.broken)
            mapped = self._map(rows, layout or self.layout, file.name)
            reading.rejections += self._count(mapped, file.name, tally)
            reading.batches += 1
            tally.currencies = set(self._currencies)
            frame = mapped.frame
            if self.timed and len(frame) and frame["received"].to_numpy().min() < span.marks[0]:
                raise _changed(file)
            if at + 1 == len(spans):
                tally.refuse_if_mostly_bad(file.name, _ENOUGH_TO_JUDGE if self.files[1:] else 1)
            yield frame.with_columns(pl.col("position") + (number << _FILE_SHIFT))

    def _map(self, rows: Rows, layout: ColumnMapping, name: str) -> Mapped:
        if name in self.shares_files:
            rows.broken = []
        mapped = map_rows(rows, layout, self._now)
        for note in mapped.notes:
            self._warn(f"{self.name} {note}")
        column = layout.columns.get("currency", "")
        money = [pl.col(name) != 0 for name in ("value", "price") if name in mapped.frame.columns]
        if money and not layout.currencies and column in rows.columns:
            paid = mapped.frame.filter(pl.any_horizontal(money))["position"]
            codes = read_currency(rows.columns[column]).values
            codes = codes.filter(pl.Series(rows.positions).is_in(paid.implode())).drop_nulls()
            self._currencies |= set(codes.unique())
            self.refuse_mixed(self._currencies, name)
        return mapped

    def _count(self, mapped: Mapped, name: str, tally: ReadCounts) -> list[Rejection]:
        tally.good += len(mapped.frame)
        tally.filtered += mapped.filtered
        for line, kind, _, problem in mapped.rejected:
            if kind is self.layout.kind:
                problem = problem.partition(" (byte ")[0]
                tally.problems[problem] += 1
                tally.first.setdefault(problem, f"{name}, line {line}")
        return [Rejection(kind, why, name, line, text) for line, kind, why, text in mapped.rejected]


def _first_rows(file: LogFile, columns: Sequence[str]) -> Rows | None:
    return next(
        (rows for rows in file.batches(columns) if len(rows.positions) or rows.broken), None
    )


def _missing(file: LogFile, column: str, layout: ColumnMapping) -> InputError:
    headless = file.separator is not None and not any(map(file.has, layout.wanted()))
    hint = "If the file has no header, name its columns with columns = [...]. " * headless
    return no_column(file, column, f", which {layout.source.table} needs", hint)


def _changed(file: LogFile) -> InputError:
    return InputError(f"{file.name}: the file changed while it was being read. Use a copy.")
