"""Lengths of time. Every time and duration inside bidloop is a whole number of microseconds."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
HOUR_S, DAY_S = 3600, 86_400
"""For bidders, whose times are in seconds."""
LONGEST = 3650 * DAY

_UNITS = {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1000, "us": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(ms|us|[dhms])\s*"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_duration(text: object) -> int:
    """Microseconds in a duration as a config spells it.

    >>> parse_duration("1h30m") == 90 * MINUTE
    True
    """
    if not isinstance(text, str) or not re.fullmatch(f"({_PART})+", text.strip()):
        raise ValueError(f'{text!r} is not a duration. Write it like "90s", "10m", "2h" or "7d"')
    total = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, text))
    if total > LONGEST:
        raise ValueError(f"{text!r} is longer than the limit of {format_duration(LONGEST)}")
    return round(total)


def format_duration(micros: int) -> str:
    """The duration in the largest unit that holds it exactly.

    >>> format_duration(36 * HOUR), format_duration(2 * DAY), format_duration(0)
    ('36h', '2d', '0s')
    """
    if micros == 0:
        return "0s"
    return next(f"{micros // size}{unit}" for unit, size in _UNITS.items() if micros % size == 0)


def to_datetime(micros: int) -> datetime:
    """A time in epoch microseconds as a UTC datetime."""
    return _EPOCH + timedelta(microseconds=int(micros))


def format_time(micros: int) -> str:
    """A time in epoch microseconds as ISO 8601.

    >>> format_time(DAY)
    '1970-01-02T00:00:00Z'
    """
    return to_datetime(micros).isoformat().replace("+00:00", "Z")


Duration = Annotated[int, BeforeValidator(parse_duration), PlainSerializer(format_duration)]
"""A settings field that is written as "10m" and read as microseconds."""
