"""The spellings of a time, read one value at a time. `times` reads whole columns."""

import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from bidloop_contract.durations import DAY, HOUR, MINUTE, SECOND

LATEST = 253_402_214_400 * SECOND
"""The start of the last day of the year 9999. Times lie between the epoch and this."""

UNITS = {
    "seconds": Decimal(SECOND),
    "milliseconds": Decimal(1000),
    "microseconds": Decimal(1),
    "nanoseconds": Decimal("0.001"),
}
UNIT_BY_DIGITS = {10: "seconds", 13: "milliseconds", 16: "microseconds", 19: "nanoseconds"}
"""From 2001 to 2286, the length of an epoch time gives its unit."""
COMPACT_BY_DIGITS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S", 17: "%Y%m%d%H%M%S%f"}

NOT_A_TIME = "is not a time in a known form (set time_format)"
OPEN_ORDER = 'could have the day or the month first (set time_format, such as "%d/%m/%Y %H:%M:%S")'
NO_UNIT = 'is a number that is no epoch time (set time_format, such as "seconds")'
ROUNDED = "is a time that a spreadsheet has rounded (export it again, as text)"
SKIPPED_HOUR = "is a local time that daylight saving skips (check timezone)"

_LONGEST = 80
_EPOCH = datetime(1970, 1, 1)
_EXCEL_EPOCH_DAYS = 25_569
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS.split(), start=1)
    for spelling in (name, name[:3], name[:4])
}
_FLAGS = re.ASCII | re.IGNORECASE
_OFFSET = r"(?:UTC|GMT)?(?P<sign>[+-])(?P<hours>[01]?\d|2[0-3])(?::?(?P<minutes>[0-5]\d))?"
_CLOCK = (
    r"(?:(?:T|,? +|[:_])(?P<H>\d\d?):(?P<M>\d\d)(?::(?P<S>\d\d)(?:[.,](?P<f>\d{1,9}))?)?"
    rf" ?(?P<half>[ap]m)? ?(?:(?P<utc>Z|UTC|GMT)|{_OFFSET}(?: UTC)?)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR = r"(?P<Y>\d{4}|\d\d)"
_DATES = [
    re.compile(date + _CLOCK, _FLAGS)
    for date in (
        r"(?P<Y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)",
        rf"(?P<d>\d\d?)\.(?P<m>\d\d?)\.{_YEAR}",
        rf"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/]{_YEAR}",
        rf"{_WEEKDAY}(?P<d>\d\d?)[-/ ](?P<month>[a-z]{{3,9}})\.?[-/ ]{_YEAR}",
        rf"{_WEEKDAY}(?P<month>[a-z]{{3,9}})\.? (?P<d>\d\d?),? (?P<Y>\d{{4}})",
    )
]
_BASIC_ISO = re.compile(r"(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)(.*)", _FLAGS)
_CLOCK_IN_FORMAT = re.compile(r"[ T,:_]*%[HIcX].*")
_WITH_ZONE = re.compile(r"(.*[\dZ]) ?\[?([A-Z][a-z]+/[A-Za-z_/-]+)]?", re.ASCII)
_NUMBER = re.compile(r"(\d+)(?:[.,]\d+)?", _FLAGS)
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?e\+?(\d\d?)", _FLAGS)


@dataclass(frozen=True)
class TimeStyle:
    """What has to be known, beyond a value itself, to read it as a time."""

    format: str | None = None
    zone: str | None = None
    repeated_hour: Literal["earlier", "later"] | None = None
    day_first: bool | None = None
    day_end: bool = False
    """A date without an hour stands for the last instant of its day, not for the first."""
    midnight_is_date: bool = False
    """The column holds dates, though it spells them with 00:00:00."""


class ParsedTime(NamedTuple):
    micros: int
    local: bool
    """Read off a wall clock, so that the zone still has to be applied."""
    date_only: bool = False


def check_timezone(name: str) -> str:
    try:
        zone_named(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f'{name!r} is not a time zone. Write it like "Asia/Shanghai", "UTC" or "+08:00"'
        ) from None
    return name


def check_time_format(pattern: str) -> str:
    if pattern in UNITS or pattern == "excel":
        return pattern
    pattern = pattern.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S")
    pattern = re.sub(r"%(\.?)[369]?f", r"\1%f", pattern).replace("%:z", "%z")
    if _spells_date(pattern):
        return pattern
    units = ", ".join(f'"{unit}"' for unit in (*UNITS, "excel"))
    raise ValueError(
        f'{pattern!r} does not spell a date. Write it like "%d/%m/%Y %H:%M", or as one of {units}'
    )


@lru_cache
def _spells_date(pattern: str) -> bool:
    day = datetime(2020, 11, 23, tzinfo=UTC)
    try:
        return datetime.strptime(day.strftime(pattern), pattern).date() == day.date()
    except (ValueError, re.error):
        return False


def zone_named(name: str) -> tzinfo:
    if found := re.fullmatch(_OFFSET, name, _FLAGS):
        return timezone(timedelta(microseconds=_offset(found.groupdict())))
    return UTC if name.upper() in ("UTC", "GMT", "Z") else ZoneInfo(name)


def parse_time(text: str, style: TimeStyle) -> int:
    """Epoch microseconds, or a ValueError that says what is wrong without quoting the text.

    >>> parse_time("1970-01-01 08:00:01", TimeStyle(zone="Asia/Shanghai"))
    1000000
    """
    reading = read_time(text, style)
    written = reading.micros + (DAY - 1) * (reading.date_only and style.day_end)
    micros = to_utc(written, style)[0] if reading.local else written
    if not 0 <= micros <= LATEST:
        raise ValueError(NOT_A_TIME)
    return micros


def to_utc(local: int, style: TimeStyle) -> tuple[int, bool]:
    """A wall-clock time as an instant, and whether the clock showed that time twice."""
    if not style.zone:
        return local, False
    wall, zone = _EPOCH + timedelta(microseconds=local), zone_named(style.zone)
    earlier, later = (_micros(wall.replace(tzinfo=zone, fold=fold)) for fold in (0, 1))
    if later < earlier:
        raise ValueError(SKIPPED_HOUR)
    return later if style.repeated_hour == "later" else earlier, earlier != later


def read_time(text: str, style: TimeStyle) -> ParsedTime:
    """The time as written, before any zone is applied."""
    if len(text) > _LONGEST:
        raise ValueError(NOT_A_TIME)
    text = " ".join(text.split())
    if found := _WITH_ZONE.fullmatch(text):
        return _in_zone(read_time(found[1], style), found[2], style)
    if found := _SCIENTIFIC.fullmatch(text):
        if len(found[1] or "") < min(int(found[2]), 9):
            raise ValueError(ROUNDED)
        text = format(Decimal(text.replace(",", ".")), "f")
    pattern = style.format
    reading = _by_format(text, pattern, style.day_end) if pattern else _by_shape(text, style)
    if not -DAY <= reading.micros <= LATEST:
        raise ValueError(NOT_A_TIME)
    return reading


def match_date(text: str) -> re.Match[str] | None:
    """The named parts of a written date."""
    return next((found for date in _DATES if (found := date.fullmatch(text))), None)


def _in_zone(written: ParsedTime, zone: str, style: TimeStyle) -> ParsedTime:
    try:
        check_timezone(zone)
    except ValueError:
        raise ValueError("names a time zone that does not exist") from None
    if not written.local:
        return written
    micros, _ = to_utc(written.micros, replace(style, zone=zone))
    return ParsedTime(micros, local=False, date_only=written.date_only)


def _by_format(text: str, pattern: str, or_date: bool = False) -> ParsedTime:
    if "%" in pattern:
        if reading := _strptime(text, pattern):
            return reading
        # A table has one format, and its conversions may have a date where its clicks have times.
        date = _CLOCK_IN_FORMAT.sub("", pattern)
        if or_date and _spells_date(date) and (reading := _strptime(text, date)):
            return reading
    elif _NUMBER.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if pattern == "excel":  # a count of days, whose digits hold no more than milliseconds
            micros = round((number - _EXCEL_EPOCH_DAYS) * DAY / 1000) * 1000
            return ParsedTime(micros, local=True, date_only=text.isdigit())
        return ParsedTime(int(number * UNITS[pattern]), local=False)
    # A date that starts with its year means the same under any format that the user had in mind.
    if re.match(r"\d{4}-\d\d-\d\d", text) and not pattern.startswith("%Y-%d"):
        return _by_shape(text, TimeStyle())
    raise ValueError(f'does not fit the time_format "{pattern}"')


def _strptime(text: str, pattern: str) -> ParsedTime | None:
    if re.fullmatch(r"(%[YymdHMSf])+", pattern):  # strptime would let a short value borrow digits
        width = len(_EPOCH.strftime(pattern.replace("%f", "")))
        if len(text) - width not in ((3, 6) if "%f" in pattern else (0,)):
            return None
    try:
        moment = datetime.strptime(text, pattern)
    except ValueError:
        return None
    in_utc = "%Z" in pattern or pattern.replace("%Z", "").endswith("Z")
    local = moment.tzinfo is None and not in_utc
    return ParsedTime(_micros(moment), local, date_only=not _CLOCK_IN_FORMAT.search(pattern))


def _by_shape(text: str, style: TimeStyle) -> ParsedTime:
    if number := _NUMBER.fullmatch(text):
        digits = len(number[1])
        if digits in UNIT_BY_DIGITS and text[0] != "0":
            return _by_format(text, UNIT_BY_DIGITS[digits])
        if digits in COMPACT_BY_DIGITS and text.startswith("20"):
            return _by_format(text, COMPACT_BY_DIGITS[digits])
        raise ValueError(NO_UNIT)
    if basic := _BASIC_ISO.fullmatch(text):
        text = "{}-{}-{}T{}:{}:{}{}".format(*basic.groups())
    if not (found := match_date(text)):
        raise ValueError(NOT_A_TIME)
    parts = found.groupdict()
    if parts.get("first"):
        if style.day_first is None:
            raise ValueError(OPEN_ORDER)
        order = ("first", "second") if style.day_first else ("second", "first")
        parts["d"], parts["m"] = (parts[key] for key in order)
    if month := parts.get("month"):
        parts["m"] = str(_MONTH_NUMBERS.get(month.lower(), 0))
    year, month_number, day, hour, minute, second = (int(parts[key] or 0) for key in "YmdHMS")
    if half := parts["half"]:
        hour = hour % 12 + 12 * (half.lower() == "pm") if hour <= 12 else 24
    try:
        year += 2000 if len(parts["Y"] or "") == 2 else 0
        wall = datetime(year, month_number, day, hour, minute, 59 if second == 60 else second)
    except ValueError:
        raise ValueError("is a date or an hour that does not exist") from None
    fraction = int((parts["f"] or "").ljust(6, "0")[:6]) + SECOND * (second == 60)
    local = not (parts["utc"] or parts["sign"])
    return ParsedTime(_micros(wall) + fraction - _offset(parts), local, date_only=not parts["H"])


def _offset(parts: dict[str, str | None]) -> int:
    size = int(parts["hours"] or 0) * HOUR + int(parts["minutes"] or 0) * MINUTE
    return -size if parts["sign"] == "-" else size


def _micros(moment: datetime) -> int:
    since = moment.replace(tzinfo=None) - _EPOCH - (moment.utcoffset() or timedelta())
    return since // timedelta(microseconds=1)
