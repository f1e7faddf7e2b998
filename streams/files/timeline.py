"""All tables on one timeline, with the outcomes on their rows as events of their own."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from streams.decoding.layout import OUTCOMES
from streams.decoding.times import NO_TIME
from streams.files.ordering import ReorderQueue, Run, Step, in_order
from streams.files.table import LogPass, LogTable, ReadCounts
from streams.frames import LogSlice
from streams.interleaving import END

SLICE_ROWS = 120_000

_RANK_DIGITS = 8
_TABLE_SHIFT = 60


class Timeline:
    """Logs that can be read from the start, any number of times."""

    def __init__(
        self, tables: Sequence[LogTable], scratch: Path, warnings: dict[str, None]
    ) -> None:
        self.tables, self._scratch, self._warnings = tables, scratch, warnings
        self.timed = all(table.timed for table in tables)
        """False without a time column: a row's time is then its number."""

    @property
    def warnings(self) -> list[str]:
        """What the user should know about how the logs were read. Reading can add to it."""
        return list(self._warnings)

    def warn(self, message: str) -> None:
        self._warnings[message] = None

    def start(self) -> int:
        """A time at or before the first arrival."""
        spans = (span for table in self.tables for spans in table.spans for span in spans)
        return min((span.marks[0] for span in spans if span.rows and len(span.marks)), default=0)

    def has(self, field: str) -> bool:
        return any(table.has(field) for table in self.tables)

    def has_conversions_without_id(self) -> bool:
        """This reads the conversions, if they have users."""
        tables = (table for table in self.tables if table.layout.by_user and table.has("user"))
        runs = (run for table in tables for run in table.runs(LogPass()))
        return any(frame["id"].has_nulls() for run in runs for frame in run.read())

    def __iter__(self) -> Iterator[LogSlice]:
        for piece in self.slices(LogPass()):
            yield replace(piece, frames={k: f.drop("position") for k, f in piece.frames.items()})

    def slices(self, reading: LogPass, share: slice | None = None) -> Iterator[LogSlice]:
        """Events have their `position` in the logs too.

        With a `share` of each table's files, it is left to the caller to `account` for them all.
        """
        runs = [table.runs(reading)[share or slice(None)] for table in self.tables]
        spans = [span for own in runs for run in own for span in run.spans]
        batches, rows = len(spans), sum(span.rows for span in spans)
        steps = list(map(self._steps, self.tables, runs))
        floors = [-1] * len(steps)
        waiting = {kind: ReorderQueue() for kind in Kind}
        greatest, ordered = -1, 0
        while min(floors) < END:
            slowest = floors.index(min(floors))
            frame, floors[slowest] = next(steps[slowest], (None, END))
            if frame is not None:
                ordered += len(frame)
                for kind, events in _events(frame, self.tables[slowest]):
                    waiting[kind].add(events)
                    greatest = max(greatest, waiting[kind].greatest())
            finished = min(floors) == END
            if finished:
                for _ in itertools.chain(*steps):
                    pass  # the last batches may hold only bad rows, and a sort has files to remove
                if share is None:
                    self.account([reading])
            # Never past the greatest time so far, which may turn out to be the end.
            known = min(min(floors) - 1, greatest)
            progress = (reading.batches / max(batches, 1) + ordered / max(rows, 1)) / 2
            while True:
                until = min(known, *(held.time_of_row(SLICE_ROWS) for held in waiting.values()))
                due = {kind: held.take(until) for kind, held in waiting.items()}
                frames = {kind: f for kind, f in due.items() if f is not None}
                last = finished and until == known
                if frames or reading.rejections or last or frame is None:
                    done = 1.0 if last else min(progress, 1.0)
                    rejections, reading.rejections = reading.rejections, []
                    yield LogSlice(frames, until if until >= 0 else None, rejections, done)
                if until == known:
                    break

    def _steps(self, table: LogTable, runs: Sequence[Run]) -> Iterator[Step]:
        if table.timed:
            yield from in_order(runs, self._scratch)
            return
        count = 1
        for frame in itertools.chain.from_iterable(run.read() for run in runs):
            number = pl.int_range(count, count + len(frame), dtype=pl.Int64, eager=True)
            count += len(frame)
            yield frame.with_columns(time=number, received=number) if len(frame) else None, count

    def account(self, readings: Sequence[LogPass]) -> None:
        """Warn of, or refuse, what only all files together show."""
        tallies = {key: tally for reading in readings for key, tally in reading.tallies.items()}
        for reading in readings:
            self._warnings |= dict.fromkeys(reading.warnings)
        rows: dict[str, int] = {}
        claimed: Counter[str] = Counter()
        for table in self.tables:
            whole = ReadCounts()
            for (name, file), tally in tallies.items():
                if name == table.name:
                    table.refuse_mixed(whole.currencies | tally.currencies, file)
                    whole.currencies |= tally.currencies
                    whole.good += tally.good
                    whole.problems += tally.problems
                    whole.first = tally.first | whole.first
                    taken = tally.good + tally.problems.total()
                    rows.setdefault(file, taken + tally.filtered)
                    claimed[file] += taken
            whole.refuse_if_mostly_bad(table.name)
            if not whole.good:
                self._warnings[f"{table.name} has no events."] = None
        left_out = {file: rows[file] - claimed[file] for file in rows if rows[file] > claimed[file]}
        if left_out:
            where = next(iter(left_out)) + (" and other files" if len(left_out) > 1 else "")
            count = sum(left_out.values())
            self._warnings[f"only and skip leave out {count:,} rows of {where}."] = None
        if not any(tally.good for tally in tallies.values()):
            why = " Check only and skip, which leave out every row." if left_out else ""
            raise InputError(f"{self.tables[0].files[0].name}: the logs hold no events.{why}")


def _events(frame: pl.DataFrame, table: LogTable) -> Iterator[tuple[Kind, pl.DataFrame]]:
    """A table's rows, which hold all of each instant, and the events that are their outcomes."""
    own_kind = table.layout.kind
    if not table.has_ids:
        frame = frame.with_columns(id=_ranked_ids(frame["received"]))
    frame = frame.with_columns(pl.col("position") + (list(Kind).index(own_kind) << _TABLE_SHIFT))
    carried = {Kind.CLICK: [], Kind.CONVERSION: ["value", "currency"]}
    for column, (_, kind) in OUTCOMES.items():
        if column in frame.columns:
            time = pl.col(column) if table.timed else pl.col("time")
            outcomes = frame.filter(pl.col(column) != NO_TIME).select(
                pl.col("id") + "",  # a copy, or a few waiting ids would keep their whole batch
                "position",
                *(name for name in carried[kind] if name in frame.columns),
                time=time,
                received=pl.max_horizontal(time, "received"),  # not known before its row is
            )
            yield kind, outcomes
    of_outcomes = [*OUTCOMES, *([] if own_kind is Kind.CONVERSION else carried[Kind.CONVERSION])]
    yield own_kind, frame.drop(of_outcomes, strict=False)


def _ranked_ids(received: pl.Series) -> pl.Series:
    times = received.to_numpy()
    rows = np.arange(len(times))
    firsts = np.maximum.accumulate(np.where(np.diff(times, prepend=-1) != 0, rows, 0))
    ranks = pl.Series(rows - firsts).cast(pl.String).str.zfill(_RANK_DIGITS)
    return received.cast(pl.String) + "-" + ranks
