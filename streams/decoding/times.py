"""Whole columns of times, read with numpy. The result is that of `time_styles.parse_time`."""

import re
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.durations import DAY, HOUR, MINUTE, SECOND
from bidloop_contract.events.time_styles import (
    COMPACT_BY_DIGITS,
    LATEST,
    NOT_A_TIME,
    UNIT_BY_DIGITS,
    UNITS,
    TimeStyle,
    match_date,
    read_time,
    to_utc,
)
from streams.decoding.cells import is_never, read_text
from streams.decoding.text_views import numbers_within, sizes_of, whole_numbers

NO_TIME = np.iinfo(np.int64).min
"""Stands where a cell is empty or wrong."""

_MOST_LAYOUTS = 24
_WORTH_A_LAYOUT = 8
_DIRECTIVES = {
    "Y": r"(?P<Y>\d{4})",
    "y": r"(?P<Y>[0-5]\d)",
    "f": r"(?P<f>\d{1,6})",
} | {name: rf"(?P<{name}>\d\d)" for name in "mdHMS"}


@dataclass
class Times:
    micros: Array
    local: Array
    """Which were written without an offset."""
    date_only: Array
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
        _apply_zone(times, style)
    wild = (times.micros != NO_TIME) & ((times.micros < 0) | (times.micros > LATEST))
    times.fail(np.flatnonzero(wild), NOT_A_TIME)
    return times


def _positional(number: float) -> str:
    return np.format_float_positional(number, trim="-")


def _read_text(text: pl.Series, style: TimeStyle, times: Times) -> None:
    """Nearly every value is laid out like the first: take those together, then the next layout."""
    if len(text) and (micros := _as_counts(text, style)) is not None and micros.min() >= 0:
        times.micros = micros
        return
    lengths = sizes_of(text)
    left = np.flatnonzero(lengths > 0)
    odd = []
    for _ in range(_MOST_LAYOUTS):
        if len(left) < _WORTH_A_LAYOUT:
            break
        alike = lengths[left] == lengths[left[0]]
        rows = left[alike]
        done = _read_alike(
            text if len(rows) == len(text) else text.gather(rows), rows, style, times
        )
        if not done[0]:
            odd.append(left[0])
            done[0] = True
        alike[alike] = done
        left = left[~alike]
    rest = np.array([*odd, *left], np.int64)
    for row, cell in zip(
        rest.tolist(), text.gather(rest).to_list() if len(rest) else (), strict=True
    ):
        try:
            times.micros[row], times.local[row], times.date_only[row] = read_time(cell, style)
        except ValueError as error:
            if not is_never(cell):
                times.problems[row] = str(error)


def _as_counts(text: pl.Series, style: TimeStyle) -> Array | None:
    """The commonest layout, by a shorter way: whole units since 1970, in as many digits as the
    first value has. Other values give −1, and a first value of another layout None."""
    first = text[0] or ""
    unit = int(UNITS.get(style.format or UNIT_BY_DIGITS.get(len(first), ""), 0))
    if unit < 1 or not first.isdigit() or len(first) >= 19:
        return None
    counts = whole_numbers(text, len(first))
    return np.where(
        (counts >= 10 ** (len(first) - 1)) & (counts <= LATEST // unit), counts * unit, -1
    )


def _read_alike(text: pl.Series, rows: Array, style: TimeStyle, times: Times) -> Array:
    """Read the values, all of one length, that differ from the first only in their digits."""
    first = text[0]
    try:
        reading = read_time(first, style)
    except ValueError:
        return np.zeros(len(rows), np.bool_)
    if (counts := _as_counts(text, style)) is not None:
        whole: Array = counts >= 0
        times.micros[rows[whole]] = counts[whole]
        return whole
    spans = _spans(first, style) if first.isascii() else {}
    if "f" in spans and spans["f"][1] > (finest := spans["f"][0] + 6):
        spans |= {"f": (spans["f"][0], finest), "beyond": (finest, spans["f"][1])}
    *numbers, alike = numbers_within(text, first.encode(), list(spans.values())).T
    parts = dict(zip(spans, numbers, strict=True))
    fits: Array = alike.astype(np.bool_)
    micros = np.zeros(len(rows), np.int64)
    if "count" in parts:
        unit = UNITS[style.format or UNIT_BY_DIGITS[spans["count"][1]]]
        micros = parts["count"] * max(int(unit), 1)
        fits &= (parts["count"] >= 10 ** (spans["count"][1] - 1)) | bool(style.format)
    elif parts:
        micros = _from_calendar(parts, spans["Y"][1] - spans["Y"][0], fits)
    if "f" in parts:
        start, end = spans["f"]
        micros = micros + parts["f"] * 10 ** (6 - (end - start))
    if not fits[0]:
        return np.zeros(len(rows), np.bool_)
    micros += reading.micros - micros[0]  # the offset, which all of them share
    fits &= (micros >= -DAY) & (micros <= LATEST)
    times.micros[rows[fits]] = micros[fits]
    times.local[rows[fits]], times.date_only[rows[fits]] = reading.local, reading.date_only
    return fits


def _spans(text: str, style: TimeStyle) -> dict[str, tuple[int, int]]:
    """Where the digits of each part stand, or nothing if this layout needs reading one by one."""
    pattern = style.format
    if found := re.fullmatch(r"(\d+)(?:\.(\d+))?", text):
        digits = len(found[1])
        pattern = pattern or UNIT_BY_DIGITS.get(digits) or COMPACT_BY_DIGITS[digits]
        if pattern in UNITS:
            if pattern == "nanoseconds":
                return {"count": (0, 16), "beyond": (16, 19)} if len(text) == digits == 19 else {}
            if 10**digits * UNITS[pattern] > 10 * LATEST or (found[2] and pattern != "seconds"):
                return {}
            return {"count": (0, digits)} | ({"f": found.span(2)} if found[2] else {})
    if pattern:
        if not re.fullmatch(r"([^%]|%[YymdHMSf])+", pattern):
            return {}
        layout = re.sub("%(.)", lambda directive: _DIRECTIVES[directive[1]], re.escape(pattern))
        found = re.fullmatch(layout, text)
    else:
        found = match_date(text)
    if not found:
        return {}
    order = {"first": "d", "second": "m"} if style.day_first else {"first": "m", "second": "d"}
    named = {order.get(k, k): found.span(k) for k, part in found.groupdict().items() if part}
    if "half" in named or not {"Y", "m", "d"} <= named.keys():
        return {}
    if pattern and not style.format:  # a compact time is only known as one if it starts with 20
        named["Y"] = (2, 4)
    return {name: span for name, span in named.items() if name in _DIRECTIVES}


def _from_calendar(parts: dict[str, Array], year_digits: int, fits: Array) -> Array:
    """Microseconds of calendar times. Clears `fits` where there is no such time."""
    year = parts["Y"] + (2000 if year_digits == 2 else 0)
    month, day = parts["m"], parts["d"]
    fits &= (
        (year >= 1970)
        & (month >= 1)
        & (month <= 12)
        & (year < (2060 if year_digits == 2 else 9999))
    )
    months = np.where(fits, (year - 1970) * 12 + month - 1, 0)
    starts = np.arange(months.max() + 2).astype("M8[M]").astype("M8[D]").astype(np.int64)
    days = starts[months] + day - 1
    fits &= (day >= 1) & (days < starts[months + 1])
    micros: Array = days * DAY
    for name, limit, unit in (("H", 24, HOUR), ("M", 60, MINUTE), ("S", 60, SECOND)):
        if name in parts:
            fits &= parts[name] < limit
            micros += parts[name] * unit
    return micros


def _apply_zone(times: Times, style: TimeStyle) -> None:
    """Offsets change on whole minutes, so one look-up serves a minute, and mostly a day."""
    rows = np.flatnonzero(times.local)
    wall = times.micros[rows]
    days, day_of = np.unique(wall // DAY, return_inverse=True)
    shifts = np.array([_shift_all_day(day * DAY, style) for day in days.tolist()], np.int64)
    changing = shifts[day_of] == NO_TIME
    times.micros[rows] = wall + np.where(changing, 0, shifts[day_of])
    rows, minutes = rows[changing], wall[changing] // MINUTE * MINUTE
    for minute in np.unique(minutes).tolist():
        within = rows[minutes == minute]
        try:
            instant, repeated = to_utc(minute, style)
        except ValueError as error:
            times.fail(within, str(error))
        else:
            times.micros[within] += instant - minute
            times.in_repeated_hour += len(within) * repeated


def _shift_all_day(start: int, style: TimeStyle) -> int:
    try:
        shifts = {
            (to_utc(at, style)[0] - at, to_utc(at, style)[1]) for at in (start, start + DAY - 1)
        }
    except ValueError:
        return NO_TIME
    (shift, repeated), *others = shifts
    return NO_TIME if others or repeated else shift
