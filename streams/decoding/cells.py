"""Columns of any type, read as the text, numbers and flags that events hold.

Each reader takes the common spelling a column at a time, and looks at the other values one by one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import polars as pl

from bidloop_contract.durations import SECOND
from bidloop_contract.events.feature_text import LIST_ITEM, text_of
from bidloop_contract.events.scalars import (
    FLAGS,
    FLOAT_ID,
    NO_ID,
    NO_VALUE,
    ROUNDED,
    ROUNDED_ID,
    NumberStyle,
    parse_count,
    parse_flag,
    parse_number,
)
from bidloop_contract.limits import MAX_ID_BYTES

_ODD_ID = f"^(?:{NO_ID[1:-1]}|{FLOAT_ID[1:-1]}|{ROUNDED_ID[1:-1]})$"


class Cells(NamedTuple):
    values: pl.Series
    problems: dict[int, str]
    """What is wrong, by row. The value there is null."""


def read_text(cells: pl.Series) -> Cells:
    if cells.dtype == pl.String:
        return Cells(cells, {})
    if cells.dtype.is_float():
        write = (lambda n: text_of(np.float32(n))) if cells.dtype == pl.Float32 else text_of
        return one_by_one(cells.fill_nan(None), write, pl.String())
    if cells.dtype == pl.Binary or cells.dtype.is_decimal():
        return one_by_one(cells, text_of, pl.String())
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Duration):
        return _all_wrong(cells, "is not a single value", pl.String())
    return Cells(cells.cast(pl.String), {})


def read_label(cells: pl.Series) -> Cells:
    """Text that is kept, such as a campaign, and so is limited in length."""
    text, problems = read_text(cells)
    lengths = text.str.len_bytes().fill_null(0).to_numpy()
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
    text, problems = read_label(cells)
    if text.str.contains(_ODD_ID).any():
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
        lists = cells.cast(pl.List(cells.dtype.inner)).list.drop_nulls()
        if cells.dtype.inner != pl.String:
            as_text = pl.element().map_batches(
                lambda items: read_text(items).values, pl.String, is_elementwise=True
            )
            lists = lists.list.eval(as_text).list.drop_nulls()
        return Cells(lists, {})
    text, problems = read_text(cells)
    return Cells(text.str.extract_all(LIST_ITEM), problems)


def read_flag(cells: pl.Series) -> Cells:
    if cells.dtype == pl.Boolean:
        return Cells(cells, {})
    text, problems = read_text(cells)
    flags = text.replace_strict(FLAGS, default=None, return_dtype=pl.Boolean)
    return _patched(Cells(flags, problems), text, parse_flag)


def read_count(cells: pl.Series) -> Cells:
    """How often something happened: a flag, a count, or −1 for not at all."""
    text, problems = read_text(cells)
    counts = text.replace_strict(FLAGS, default=None, return_dtype=pl.Boolean).cast(pl.Float64)
    return _patched(Cells(counts, problems), text, parse_count)


def read_delay(style: NumberStyle, scale: float, cells: pl.Series) -> Cells:
    """In seconds. `scale` applies to numbers, and not to a column of durations."""
    if cells.dtype == pl.Duration:
        return Cells(cells.dt.total_microseconds() / SECOND, {})
    numbers, problems = read_number(cells, style)
    return Cells(numbers * scale, problems)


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


def fixed_text(value: bytes) -> str:
    """A value of a binary column of fixed width, which at 16 bytes holds UUIDs."""
    return str(UUID(bytes=value)) if len(value) == 16 else text_of(value)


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
