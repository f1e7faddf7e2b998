"""Cuts a block of delimited lines into columns in one pass, and copies no long cell.

A general CSV reader tells neither a row's line nor its width, and finding those beside it cost
more than the reading. The cells become Arrow string views: 16 bytes that hold the length and then
up to 12 bytes of text, or else its first 4 bytes and where in the block it starts.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from streams.columns import Array
from streams.kernels import kernel, step, trailing_zeros

PADDING = " \t\n\xa0"
"""What is stripped from around a cell."""

_QUOTE, _SPACE, _TAB, _LINE_FEED = b'" \t\n'
_INLINE = 12
_ONES, _LOW_BITS = np.uint64(0x0101010101010101), np.uint64(0x7F7F7F7F7F7F7F7F)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


class Split(NamedTuple):
    columns: list[pl.Series]
    widths: Array
    """How many cells each line has, or 0 if all of them are empty."""


def line_ends(data: bytes) -> Array:
    """Where each line feed is."""
    whole = len(data) // 8
    ends = np.empty(8 * whole, np.int32)  # only the pages that are written to take memory
    count = _line_feeds(np.frombuffer(data, "<u8", whole), ends)
    rest = [at for at in range(8 * whole, len(data)) if data[at] == _LINE_FEED]
    return np.concatenate([ends[:count], rest], dtype=np.int64, casting="unsafe")


def split(data: bytes, ends: Array, separator: str, places: list[int], rough: bool) -> Split | None:
    """The cells at these places of each line, or None if some line is not a row by itself.

    With `rough`, a line is looked at no further than the last of the places.
    """
    data = data.ljust(8)
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))  # 8 bytes from every position
    slots = np.full(places[-1] + 1, -1, np.int64)
    slots[places] = range(len(places))
    views = np.zeros((len(places), len(ends), 2), np.uint64)
    widths, doubled = np.zeros(len(ends), np.int64), np.zeros(views.shape[:2], np.bool_)
    chars, rough = np.frombuffer(data, np.uint8), rough and b'"' not in data
    if not _split(chars, words, ends, ord(separator), slots, rough, views, widths, doubled):
        return None
    valid = np.packbits(views[:, :, 0] != 0, bitorder="little")
    buffers = [pa.py_buffer(buffer) for buffer in (valid, views, data)]
    cells = pl.Series(pa.Array.from_buffers(pa.string_view(), len(places) * len(ends), buffers))
    columns = [cells.slice(slot * len(ends), len(ends)) for slot in range(len(places))]
    for slot in np.flatnonzero(doubled.any(axis=1)).tolist():
        rows = np.flatnonzero(doubled[slot])
        columns[slot].scatter(rows, columns[slot][rows].str.replace_all('""', '"', literal=True))
    if b"\xa0" in data and "\xa0".encode() in data:
        columns = [column.str.strip_chars(PADDING).replace("", None) for column in columns]
    return Split(columns, widths)


@kernel
def _split(
    chars: Array,
    words: Array,
    ends: Array,
    separator: int,
    slots: Array,
    rough: bool,
    views: Array,
    widths: Array,
    doubled: Array,
) -> bool:
    separators = _ONES * np.uint64(separator)
    for row in range(len(ends)):
        at, end = ends[row - 1] + 1 if row else 0, ends[row]
        place, filled = 0, False
        while at <= end and not (rough and place == len(slots)):
            slot = slots[place] if place < len(slots) else -1
            while chars[np.uint64(at)] == _SPACE and separator != _SPACE:
                at += 1
            if chars[np.uint64(at)] == _QUOTE:
                start = at = at + 1
                while at < end and (chars[at] != _QUOTE or chars[at + 1] == _QUOTE):
                    if chars[at] == _QUOTE and slot >= 0:
                        doubled[slot, row] = True
                    at += 2 if chars[at] == _QUOTE else 1
                stop, at = at, at + 1
                if at > end or (at < end and chars[at] != separator):
                    return False
            else:
                start = at
                while at < end:  # eight bytes at a time: a separator leaves a zero byte
                    zeros = _zero_bytes(_word(words, at) ^ separators)
                    if zeros:
                        at += np.int64(trailing_zeros(zeros)) >> 3
                        break
                    at += 8
                stop = at = min(at, end)
            while start < stop and _is_blank(chars[np.uint64(start)]):
                start += 1
            while start < stop and _is_blank(chars[np.uint64(stop - 1)]):
                stop -= 1
            size = stop - start
            filled |= size > 0
            if slot >= 0:
                head = _word(words, start) & _LOW_BYTES[min(size, 4)]
                tail = _word(words, start + 4) & _LOW_BYTES[max(min(size - 4, 8), 0)]
                views[slot, row, 0] = np.uint64(size) | head << np.uint64(32)
                views[slot, row, 1] = tail if size <= _INLINE else np.uint64(start << 32)
            place, at = place + 1, at + 1
        widths[row] = place if filled or rough else 0
    return True


@kernel
def _line_feeds(words: Array, ends: Array) -> int:
    count, line_feeds = 0, _ONES * np.uint64(_LINE_FEED)
    for at in range(len(words)):
        zeros = _zero_bytes(words[at] ^ line_feeds)
        while zeros:
            ends[count] = 8 * at + (np.int64(trailing_zeros(zeros)) >> 3)
            count, zeros = count + 1, zeros & (zeros - np.uint64(1))
    return count


@step
def _word(words: Array, at: int) -> np.uint64:
    """The 8 bytes from here on, as far as there are any."""
    last = len(words) - 1
    word: np.uint64 = words[np.uint64(min(at, last))] >> np.uint64(8 * min(max(at - last, 0), 7))
    return word


@step
def _zero_bytes(word: np.uint64) -> np.uint64:
    """The high bit of each byte that is zero."""
    return ~((word & _LOW_BITS) + _LOW_BITS | word | _LOW_BITS)


@step
def _is_blank(char: int) -> bool:
    return (char == _SPACE) | (char == _TAB)
