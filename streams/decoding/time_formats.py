"""Chooses the format in which polars reads all times that are written like one example.

polars is more lenient than `time_styles.read_time`. So each format comes with a regular expression
for the values on which the two agree, and no value reads otherwise for the example beside it.
"""

import re
from typing import NamedTuple

import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.events.time_styles import (
    COMPACT_BY_DIGITS,
    UNIT_BY_DIGITS,
    UNITS,
    TimeStyle,
    match_date,
)

_MOST_DIGITS = {"seconds": 11, "milliseconds": 14, "microseconds": 17, "nanoseconds": 19}
"""Of a count that is within the range of times."""
_DIRECTIVES = {
    "%Y": "(?:19[7-9][0-9]|2[0-9]{3})",
    "%y": "[0-5][0-9]",
    "%M": "[0-5][0-9]",
    "%S": "[0-5][0-9]",
    "%3f": "[0-9]{3}",
    "%6f": "[0-9]{6}",
    "%9f": "[0-9]{9}",
} | dict.fromkeys(("%m", "%d", "%H"), "[0-9]{2}")
_UNPADDED = dict.fromkeys(("%m", "%d", "%H"), "[0-9]{1,2}")


class TimeFormat(NamedTuple):
    pattern: str
    """One of the `UNITS`, or a strptime format as polars spells it."""
    shape: str
    """A regular expression for the values that are read by it."""

    def read(self, text: pl.Series) -> tuple[Array, Array]:
        """Microseconds as written, without any offset, and which values have this format."""
        micros = self._micros(text)
        fits = text.str.contains(f"^{self.shape}$").to_numpy() & micros.is_not_null().to_numpy()
        return micros.fill_null(0).to_numpy(), fits

    def _micros(self, text: pl.Series) -> pl.Series:
        if self.pattern == "nanoseconds":
            return text.cast(pl.Int64, strict=False) // 1000
        if self.pattern == "seconds" and "." in self.shape:
            return text.cast(pl.Decimal(18, 6), strict=False).to_physical().cast(pl.Int64)
        if self.pattern in UNITS:
            return text.cast(pl.Int64, strict=False) * int(UNITS[self.pattern])
        pattern = self.pattern
        if "%H" in pattern and "%M" not in pattern:  # polars takes no hour without its minute
            text, pattern = text + ":00", pattern + ":%M"
        return text.str.to_datetime(pattern, time_unit="us", strict=False, cache=False).dt.epoch()


def format_of(example: str, style: TimeStyle) -> TimeFormat | None:
    """For a value that `read_time` takes. None where such values have to be read one by one."""
    if number := re.fullmatch(r"([0-9]+)(\.[0-9]{1,6})?", example):
        digits = len(number[1])
        if (unit := style.format or UNIT_BY_DIGITS.get(digits)) in UNITS:
            most = _MOST_DIGITS[str(unit)]
            shape = f"[0-9]{{1,{most}}}" if style.format else f"[1-9][0-9]{{{digits - 1}}}"
            fraction = r"(?:\.[0-9]{1,6})?" if number[2] and unit == "seconds" else ""
            return TimeFormat(str(unit), shape + fraction) if digits <= most else None
        if not style.format:  # a compact time is only known as one if it starts with 20
            return _fitting(COMPACT_BY_DIGITS[digits].replace("%Y", "20%y"), example)
    pattern = style.format or _pattern_of(example, style.day_first)
    return _fitting(pattern, example) if pattern and "%" in pattern else None


def _pattern_of(example: str, day_first: bool | None) -> str | None:
    """The example with a directive in place of each part. Any offset stays as it is written."""
    found = match_date(example)
    if not found or found["half"] or "month" in found.groupdict():
        return None
    directives = {name: f"%{name}" for name in "YmdHMSf"}
    directives |= zip(("first", "second"), ("%d", "%m") if day_first else ("%m", "%d"), strict=True)
    directives["Y"] = "%Y" if len(found["Y"]) == 4 else "%y"
    parts = [name for name, part in found.groupdict().items() if part and name in directives]
    for name in sorted(parts, key=found.start, reverse=True):
        example = example[: found.start(name)] + directives[name] + example[found.end(name) :]
    return example


def _fitting(pattern: str, example: str) -> TimeFormat | None:
    """With as many digits in its fraction as the example has."""
    clock = [part in pattern for part in ("%H", "%M", "%S", "%f")]
    if clock != sorted(clock, reverse=True):  # polars takes no part without those above it
        return None
    packed = re.search("%.[%0-9]|[0-9]%", pattern)  # only its width tells where a number ends
    shapes = _DIRECTIVES if packed else _DIRECTIVES | _UNPADDED
    for fraction in ("%3f", "%6f", "%9f"):
        pieces = re.split("(%[369]?.)", spelled := pattern.replace("%f", fraction))
        if not set(pieces[1::2]) <= shapes.keys():
            return None
        shape = "".join(shapes.get(piece) or pl.escape_regex(piece) for piece in pieces)
        if re.fullmatch(shape, example):
            return TimeFormat(spelled, shape)
    return None
