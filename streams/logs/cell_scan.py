"""Cuts a block of delimited lines into columns in one pass, and copies no long cell.

A general CSV reader tells neither a row's line nor its width, and finding those beside it cost
more than the reading.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from streams.decoding.text_views import columns_of, put_view
from streams.kernels import kernel, step
from streams.raw_bytes import (
    SPAN,
    above_at,
    address_of,
    byte_at,
    equal_at,
    fetch,
    first_bit,
)

PADDING = " \t\n\xa0"
"""What is stripped from around a cell."""

_QUOTE, _SPACE, _TAB, _LINE_FEED, _RETURN = b'" \t\n\r'
_AHEAD = 12


class Split(NamedTuple):
    columns: list[pl.Series]
    widths: Array
    """How many cells each line has, or 0 if all of them are empty."""


class Lines(NamedTuple):
    ends: Array
    """Where each line feed is."""
    plain: bool
    """All of it is ASCII, and has no carriage return."""


def find_lines(data: bytes) -> Lines:
    ends = np.empty(len(data), np.int32)  # only the pages that are written to take memory
    count, plain = _find_lines(np.frombuffer(data, np.uint8), ends)
    return Lines(ends[:count].astype(np.int64), plain)


def split(
    data: bytes, lines: Lines, separator: str, places: list[int], rough: bool
) -> Split | None:
    """The cells at these places of each line, or None if some line is not a row by itself.

    With `rough`, a line is looked at no further than the last of the places.
    """
    ends = lines.ends
    rows, cells = len(ends), len(places) * len(ends)
    firsts = np.full(places[-1] + 1, -1, np.int64)
    firsts[places] = np.arange(len(places)) * rows
    views, valid = np.empty((cells, 2), np.int64), np.full(cells // 8 + 1, 255, np.uint8)
    widths, doubled = np.empty(rows, np.int64), np.zeros(cells, np.bool_)
    rough, out = rough and b'"' not in data, (views, valid, widths, doubled)
    # The kernel reads past the end of a cell, so the last lines are read from a padded copy.
    safe = int(ends.searchsorted(len(data) - SPAN - 1))
    rest = int(ends[safe - 1]) + 1 if safe else 0
    for text, offset, span in (
        (data, 0, (0, safe)),
        (data[rest:] + bytes(SPAN), rest, (safe, rows)),
    ):
        chars = np.frombuffer(text, np.uint8)
        if not _split(chars, offset, ends, *span, ord(separator), firsts, rough, *out):
            return None
    columns = columns_of(views, valid, data, len(places))
    for column, marked in zip(columns, doubled.reshape(len(places), rows), strict=True):
        if marked.any():
            at = np.flatnonzero(marked)
            column.scatter(at, column[at].str.replace_all('""', '"', literal=True))
    if not lines.plain and "\xa0".encode() in data:
        columns = [column.str.strip_chars(PADDING).replace("", None) for column in columns]
    return Split(columns, widths)


@kernel
def _split(
    chars: Array,
    offset: int,
    ends: Array,
    first_row: int,
    last_row: int,
    separator: int,
    firsts: Array,
    rough: bool,
    views: Array,
    valid: Array,
    widths: Array,
    doubled: Array,
) -> bool:
    """`chars` starts at `offset` in the block. `firsts` has each place's first cell, or −1."""
    base = address_of(chars) - offset
    most = len(firsts) if rough else 1 << 62
    for row in range(first_row, last_row):
        at, end = base + (ends[row - 1] + 1 if row else 0), base + ends[row]
        place, filled = 0, 0
        fetch(base + ends[min(row + _AHEAD, last_row - 1)] + 1)
        # The separators of a stretch are found at once, so no cell waits for the one before it.
        stretch, coming = at, equal_at(at, separator)
        while at <= end and place < most:
            while not coming and stretch + SPAN < end:
                stretch += SPAN
                coming = equal_at(stretch, separator)
                fetch(stretch + 2048)
            start, twice = at, False
            stop = at = min(stretch + first_bit(coming), end)
            coming &= coming - 1
            if start < stop and (byte_at(start) <= _QUOTE or byte_at(stop - 1) <= _SPACE):
                start, stop, at, twice = _odd_cell(start, end, separator)
                if at < 0:
                    return False
                stretch, coming = at, equal_at(at, separator) & ~1
            filled |= stop - start
            first = firsts[np.uint64(place)] if place < len(firsts) else -1
            if first >= 0:
                put_view(views, first + row, start, stop - start, start - base)
                fetch(address_of(views) + 16 * (first + row + _AHEAD))
                if start == stop:
                    _clear(valid, first + row)
                if twice:
                    doubled[first + row] = True
            place, at = place + 1, at + 1
        widths[row] = place if filled or rough else 0
        for first in firsts[place:]:
            if first >= 0:
                views[first + row, 0] = views[first + row, 1] = 0
                _clear(valid, first + row)
    return True


@step
def _next(at: int, end: int, separator: int) -> int:
    """Where the next separator is, or else the end of the line."""
    found = equal_at(at, separator)
    while not found and at + SPAN < end:
        at += SPAN
        found = equal_at(at, separator)
    return min(at + first_bit(found), end)


@step
def _odd_cell(at: int, end: int, separator: int) -> tuple[int, int, int, bool]:
    """Of a cell that may have quotes or padding: where its text starts and stops, where the cell
    ends (−1 for a quote that is not closed properly), and whether it has doubled quotes."""
    twice = False
    while byte_at(at) == _SPACE and separator != _SPACE:
        at += 1
    if byte_at(at) == _QUOTE:
        start = at + 1
        at = _next(start, end, _QUOTE)
        while at < end and byte_at(at + 1) == _QUOTE:
            at, twice = _next(at + 2, end, _QUOTE), True
        stop, at = at, at + 1
        if at > end or (at < end and byte_at(at) != separator):
            return start, stop, -1, twice
    else:
        start = at
        stop = at = _next(at, end, separator)
    while start < stop and _is_blank(byte_at(start)):
        start += 1
    while start < stop and _is_blank(byte_at(stop - 1)):
        stop -= 1
    return start, stop, at, twice


@kernel
def _find_lines(chars: Array, ends: Array) -> tuple[int, bool]:
    count, odd, whole = np.uint64(0), 0, len(chars) - len(chars) % SPAN
    for at in range(0, whole, SPAN):
        address = address_of(chars) + at
        fetch(address + 2048)
        found = equal_at(address, _LINE_FEED)
        odd |= equal_at(address, _RETURN) | above_at(address, 127)
        while found:
            ends[count] = at + first_bit(found)
            count, found = count + np.uint64(1), found & (found - 1)
    for at in range(whole, len(chars)):
        odd |= chars[at] == _RETURN or chars[at] > 127
        if chars[at] == _LINE_FEED:
            ends[count], count = at, count + np.uint64(1)
    return int(count), not odd


@step
def _clear(valid: Array, cell: int) -> None:
    valid[cell >> 3] &= ~(1 << (cell & 7))


@step
def _is_blank(char: int) -> bool:
    return (char == _SPACE) | (char == _TAB)
