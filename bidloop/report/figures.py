"""How figures are written, the same in the page and in the terminal. None is a dash."""

import math
from collections.abc import Sequence
from datetime import datetime

from bidloop_contract.durations import DAY, HOUR, MINUTE, SECOND, to_datetime

NONE = "–"


def count(value: float | None) -> str:
    """
    >>> count(1234567.8), count(3.14), count(3)
    ('1,234,568', '3.1', '3')
    """
    if value is None:
        return NONE
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.1f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def digits(value: float | None, significant: int = 4) -> str:
    """
    >>> digits(0.0093456), digits(0.5), digits(0)
    ('0.009346', '0.5000', '0')
    """
    if not value:
        return NONE if value is None else "0"
    return f"{value:,.{min(max(significant - 1 - math.floor(math.log10(abs(value))), 0), 9)}f}"


def percent(share: float | None, signed: bool = False) -> str:
    """
    >>> percent(0.0023), percent(0.256), percent(-0.031, signed=True)
    ('0.23%', '26%', '−3.1%')
    """
    if share is None:
        return NONE
    sign = "−" if share < 0 else "+" if signed and share else ""
    return f"{sign}{digits(100 * abs(share), 2)}%"


def ratio(value: float | None) -> str:
    return NONE if value is None else f"{value:,.2f}"


def interval(bounds: Sequence[float] | None) -> str:
    return NONE if bounds is None else f"{ratio(bounds[0])}–{ratio(bounds[1])}"


def size(byte_count: int | None) -> str:
    return NONE if byte_count is None else f"{digits(byte_count / 1e6, 2)} MB"


def micros(time: int | str) -> int:
    """A time that the summary gives as ISO 8601 or as epoch microseconds."""
    if isinstance(time, str):
        return round(datetime.fromisoformat(time).timestamp() * SECOND)
    return time


def moment(time: int | str | None) -> str:
    """
    >>> moment(DAY + HOUR)
    '2 Jan 1970 01:00'
    """
    if time is None:
        return NONE
    return f"{to_datetime(micros(time)):%d %b %Y %H:%M}".removeprefix("0")


def span(duration: float) -> str:
    """
    >>> span(36 * HOUR), span(90 * SECOND)
    ('1.5d', '1.5m')
    """
    units = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND}
    unit = next((unit for unit, size in units.items() if duration >= size), "s")
    return f"{round(duration / units[unit], 1):g}{unit}"
