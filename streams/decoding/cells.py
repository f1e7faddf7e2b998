"""Columns of any type, read as the text, numbers and flags that events hold.

Each reader takes the common spelling a column at a time, and looks at the other values one by one.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from bidloop_contract.events.feature_text import LIST_ITEM, NO_ID, text_of
from bidloop_contract.limits import MAX_ID_BYTES

NO_VALUE = frozenset(["", "null", "none", "nil", "nan", "nat", "n/a", "na", "#n/a", "-", "\\n"])
"""How exports spell an absent time, number or flag. Not so in text, where "NA" is Namibia."""
CURRENCY_SIGNS = "$€£¥₹₽₩"
ROUNDED_ID = r"^-?[0-9](?:[.,][0-9]+)?[eE]\+[0-9]+$"
ROUNDED = "is an id that a spreadsheet has rounded (export it again, as text)"
OPEN_NUMBER = 'could have a decimal or a thousands comma (set decimal to "," or ".")'

_TRUE = ("1", "1.0", "1,0", "true", "t", "yes", "y")
_FALSE = ("0", "0.0", "0,0", "false", "f", "no", "n")
_FLAGS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False) | dict.fromkeys(NO_VALUE)
FLOAT_ID = r"^(-?[0-9]+)\.0+$"
_ODD_ID = f"^(?:{NO_ID[1:-1]}|{FLOAT_ID[1:-1]}|{ROUNDED_ID[1:-1]})$"
_TELLING, _DOUBTFUL = 1, 2
_ID_BYTES = np.zeros(256, np.uint8)
"""An id with a telling byte and no doubtful one is never odd, which is quicker to find out."""
_ID_BYTES[list(b"123456789")], _ID_BYTES[list(b".+{")] = _TELLING, _DOUBTFUL
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:[{marks} '’]\d{{2,3}})*[{marks} '’]\d{{3}}(?:[{decimal}]\d*)?"


class Cells(NamedTuple):
    values: pl.Series
    problems: dict[int, str]
    """What is wrong, by row. The value there is null."""


@dataclass(frozen=True)
class NumberStyle:
    """What has to be known, beyond a value itself, to read it as a number."""

    decimal: str | None = None
    sign: str = ""
    """The one currency sign that amounts may carry."""


def is_never(text: str) -> bool:
    """Whether this is one of the ways in which exports leave out a time."""
    return text.strip().lower() in NO_VALUE or text in ("0", "-1") or text.startswith("0000-00-00")


def read_text(cells: pl.Series) -> Cells:
    if cells.dtype == pl.String:
        return Cells(cells, {})
    if cells.dtype.is_float():
        floats = cells.cast(pl.String).cast(pl.Float64) if cells.dtype == pl.Float32 else cells
        return one_by_one(floats.fill_nan(None), text_of, pl.String())
    if cells.dtype == pl.Binary:
        return one_by_one(cells, _text_or_hex, pl.String())
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Duration):
        return _all_wrong(cells, "is not a single value", pl.String())
    return Cells(cells.cast(pl.String), {})


def read_label(cells: pl.Series) -> Cells:
    """Text that is kept, such as a campaign, and so is limited in length."""
    from streams.decoding.text_views import (
        sizes_of,  # reading a config needs this module, but no numba
    )

    text, problems = read_text(cells)
    lengths = sizes_of(text)
    too_long = np.flatnonzero(lengths > MAX_ID_BYTES).tolist()
    problems |= dict.fromkeys(too_long, f"is longer than {MAX_ID_BYTES} bytes")
    if len(empty := np.flatnonzero(lengths == 0)) > text.null_count():
        text = text.clone().scatter(empty, None)
    return Cells(text, problems)


def read_currency(cells: pl.Series) -> Cells:
    codes, problems = read_label(cells)
    codes = codes.str.strip_chars().str.to_uppercase()
    none = codes.str.to_lowercase().is_in(list(NO_VALUE))
    return Cells(codes.scatter(none.arg_true(), None), problems)


def read_id(cells: pl.Series) -> Cells:
    """An id. What many rows would share by accident, such as "null" or a macro, is none."""
    from streams.decoding.text_views import classes_of

    text, problems = read_label(cells)
    doubtful = (classes_of(text.drop_nulls(), _ID_BYTES) != _TELLING).any()
    if doubtful and text.str.contains(_ODD_ID).any():
        rounded = text.str.contains(ROUNDED_ID).arg_true().to_list()
        problems |= dict.fromkeys(rounded, ROUNDED)
        text = text.clone().scatter(text.str.contains(NO_ID).arg_true(), None)
        text = text.str.replace(FLOAT_ID, "${1}")
    return Cells(text, problems)


def read_list(cells: pl.Series) -> Cells:
    """Several values: a list, or text split at commas, semicolons and bars."""
    if isinstance(cells.dtype, pl.List | pl.Array):
        if cells.dtype.inner.is_nested():
            return _all_wrong(cells, "is not a list of single values", pl.List(pl.String))
        lists = cells.cast(pl.List(pl.String))
        if cells.dtype.inner.is_float():
            lists = lists.list.eval(pl.element().str.strip_suffix(".0"))
        return Cells(lists.list.drop_nulls(), {})
    text, problems = read_text(cells)
    return Cells(text.str.extract_all(LIST_ITEM), problems)


def read_flag(cells: pl.Series) -> Cells:
    if cells.dtype == pl.Boolean:
        return Cells(cells, {})
    text, problems = read_text(cells)
    flags = text.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)
    return _patched(Cells(flags, problems), text, parse_flag)


def parse_flag(text: str) -> bool | None:
    try:
        return _FLAGS[text.strip().lower()]
    except KeyError:
        raise ValueError("is neither true (1, yes) nor false (0, no)") from None


def read_number(cells: pl.Series, style: NumberStyle) -> Cells:
    """Finite numbers as Float64."""
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        numbers, problems = Cells(cells.cast(pl.Float64), {})
    else:
        text, problems = read_text(cells)
        plain = text.cast(pl.Int64, strict=False) if style.decimal == "," else text
        quick = Cells(plain.cast(pl.Float64, strict=False), problems)
        numbers, problems = _patched(quick, text, lambda cell: parse_number(cell, style))
    array = numbers.to_numpy()
    odd = np.flatnonzero(~np.isfinite(array))
    if len(odd) > numbers.null_count():
        problems |= dict.fromkeys(np.flatnonzero(np.isinf(array)).tolist(), "is infinite")
        numbers = numbers.clone().scatter(odd, None)
    return Cells(numbers, problems)


def parse_number(text: str, style: NumberStyle) -> float | None:
    """A number as people write it.

    >>> parse_number("1.234,5", NumberStyle()), parse_number("($3)", NumberStyle(sign="$"))
    (1234.5, -3.0)
    """
    text = " ".join(text.split()).replace("−", "-")
    if text.lower() in NO_VALUE:
        return None
    if style.sign:
        text = re.sub(f" ?{re.escape(style.sign)} ?", "", text, count=1)
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    readings = {_with_decimal(text, mark) for mark in style.decimal or ".,"} - {None}
    if _PLAIN.fullmatch(text) and (style.decimal != "," or "e" in text.lower()):
        return float(text)
    if len(readings) == 1:
        return readings.pop()
    if readings:
        raise ValueError(OPEN_NUMBER)
    if any(sign in text for sign in CURRENCY_SIGNS):
        raise ValueError("has a currency sign (give the currency a column of its own)")
    mark = f' with the decimal mark "{style.decimal}"' if style.decimal else ""
    raise ValueError(f"is not a number{mark}")


def _with_decimal(text: str, decimal: str) -> float | None:
    grouping = "," if decimal == "." else "."
    if re.fullmatch(_GROUPED.format(marks=grouping, decimal=decimal), text, re.ASCII):
        text = re.sub(f"[{grouping} '’]", "", text)
    plain = text.replace(decimal, ".")
    return float(plain) if grouping not in text and _PLAIN.fullmatch(plain) else None


def one_by_one(cells: pl.Series, parse: Callable[[Any], Any], dtype: pl.DataType) -> Cells:
    """Parse each distinct value. A ValueError becomes a problem of the rows that hold it."""
    values = cells.to_list()
    parsed, failed = {}, {}
    for value in set(values) - {None}:
        try:
            parsed[value] = parse(value)
        except ValueError as error:
            failed[value] = str(error)
    problems = {row: failed[v] for row, v in enumerate(values) if v in failed} if failed else {}
    return Cells(pl.Series(cells.name, list(map(parsed.get, values)), dtype), problems)


def _patched(quick: Cells, text: pl.Series, parse: Callable[[str], Any]) -> Cells:
    """Fill in what the quick reading left null."""
    if quick.values.null_count() == text.null_count():
        return quick
    rows = (quick.values.is_null() & text.is_not_null()).arg_true()
    values, problems = one_by_one(text.gather(rows), parse, quick.values.dtype)
    at = rows.to_list()
    return Cells(
        quick.values.scatter(rows, values),
        quick.problems | {at[row]: problem for row, problem in problems.items()},
    )


def _all_wrong(cells: pl.Series, problem: str, dtype: pl.DataType) -> Cells:
    rows = cells.is_not_null().arg_true().to_list()
    return Cells(pl.Series(cells.name, [None] * len(cells), dtype), dict.fromkeys(rows, problem))


def _text_or_hex(value: bytes) -> str:
    """Bytes as text, and a binary id such as a UUID as hexadecimal."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()
