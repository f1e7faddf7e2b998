"""Whole columns of times, read by polars. The result is that of `time_styles.parse_time`."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array, Bools, Int64s
from bidloop_contract.durations import DAY
from bidloop_contract.events.scalars import is_never
from bidloop_contract.events.time_styles import (
    LATEST,
    NOT_A_TIME,
    TimeStyle,
    read_time,
    to_utc,
    zone_named,
)
from streams.decoding.cells import read_text
from streams.decoding.time_formats import format_of

NO_TIME = np.iinfo(np.int64).min
"""Stands where a cell is empty or wrong."""

_MOST_FORMATS = 12
_WORTH_A_FORMAT = 8
_YEAR_2100 = 47_482 * DAY
"""From here on polars knows of no daylight saving."""


@dataclass
class Times:
    micros: Int64s
    local: Bools
    """Which were written without an offset."""
    date_only: Bools
    problems: dict[int, str] = field(default_factory=dict)
    in_repeated_hour: int = 0

    def fail(self, rows: Array, problem: str) -> None:
        self.micros[rows] = NO_TIME
        self.problems |= dict.fromkeys(rows.tolist(), problem)


def read_times(cells: pl.Series, style: TimeStyle) -> Times:
    """Epoch microseconds. The stand-ins for "never", such as -1, are read as empty."""
    local, date_only = np.zeros((2, len(cells)), np.bool_)
    times = Times(np.full(len(cells), NO_TIME), local, date_only)
    if isinstance(cells.dtype, pl.Datetime | pl.Date):
        times.micros = cells.dt.epoch("us").fill_null(NO_TIME).to_numpy(writable=True)
        times.local[:] = not getattr(cells.dtype, "time_zone", None)
        times.local &= (times.micros >= -DAY) & (times.micros <= LATEST)
        times.date_only[:] = cells.dtype == pl.Date
    else:
        if cells.dtype.is_float():  # exactly, where a long one as text would look rounded
            numbers = cells.fill_nan(None).to_list()
            cells = pl.Series(
                [n if n is None else _positional(n) for n in numbers], dtype=pl.String
            )
        text, times.problems = read_text(cells)
        _read_text(text, style, times)
    if style.day_end:
        times.date_only |= style.midnight_is_date and times.micros % DAY == 0
        times.date_only &= times.micros > 0  # 0 is how some databases spell "never"
        times.micros[times.date_only] += DAY - 1
    if style.zone:
        _apply_zone(times, style, style.zone)
    wild = (times.micros != NO_TIME) & ((times.micros < 0) | (times.micros > LATEST))
    times.fail(np.flatnonzero(wild), NOT_A_TIME)
    return times


def _positional(number: float) -> str:
    return np.format_float_positional(number, trim="-")


def _read_text(text: pl.Series, style: TimeStyle, times: Times) -> None:
    """Nearly every value is written like the first: take those together, then the next format."""
    left = np.flatnonzero(text.is_not_null().to_numpy())
    for attempt in range(_MOST_FORMATS):
        if len(left) < _WORTH_A_FORMAT:
            break
        read = _read_alike(
            text if attempt == 0 and not text.has_nulls() else text[left], left, style, times
        )
        # An odd value goes to the back, with those that are spelled the same, such as "NULL".
        left = left[~read] if read[0] else _odd_last(text, left)
    for row, cell in zip(left.tolist(), text[left].to_list(), strict=True):
        try:
            times.micros[row], times.local[row], times.date_only[row] = read_time(cell, style)
        except ValueError as error:
            if not is_never(cell):
                times.problems[row] = str(error)


def _odd_last(text: pl.Series, rows: Array) -> Array:
    odd = (text[rows] == text[int(rows[0])]).to_numpy()
    return np.concatenate([rows[~odd], rows[odd]])


def _read_alike(text: pl.Series, rows: Array, style: TimeStyle, times: Times) -> Array:
    """Read the values that have the format of the first, and return which those are."""
    nothing = np.zeros(len(rows), np.bool_)
    try:
        reading = read_time(text[0], style)
    except ValueError:
        return nothing
    if not (found := format_of(text[0], style)):
        return nothing
    written, read = found.read(text)
    if not read[0]:
        return nothing
    micros = written + (reading.micros - written[0])  # the offset, which all of them share
    read &= (micros >= -DAY) & (micros <= LATEST)
    rows = rows[read]
    times.micros[rows] = micros[read]
    times.local[rows], times.date_only[rows] = reading.local, reading.date_only
    return read


def _apply_zone(times: Times, style: TimeStyle, zone: str) -> None:
    rows = np.flatnonzero(times.local)
    walls = times.micros[rows]
    times.micros[rows] = instants = _instants(walls, zone)
    odd = (instants == NO_TIME) | (walls >= _YEAR_2100)
    for row, wall in zip(rows[odd].tolist(), walls[odd].tolist(), strict=True):
        try:
            times.micros[row], repeated = to_utc(wall, style)
            times.in_repeated_hour += repeated
        except ValueError as error:
            times.problems[row] = str(error)


def _instants(walls: Array, zone: str) -> Array:
    """NO_TIME where the clocks skip or repeat a time."""
    if (offset := zone_named(zone).utcoffset(None)) is not None:
        return walls - offset // timedelta(microseconds=1)
    with suppress(pl.exceptions.ComputeError):  # a zone that is newer than polars
        moments = pl.Series(walls).cast(pl.Datetime("us"))
        zoned = moments.dt.replace_time_zone(zone, ambiguous="null", non_existent="null")
        return zoned.dt.epoch().fill_null(NO_TIME).to_numpy()
    return np.full(len(walls), NO_TIME)
