"""Columns of text as polars holds them, so that kernels read and make them without a copy.

Each value is an Arrow string view: 16 bytes that hold the length and then up to 12 bytes of text,
padded with zeros, or else its first 4 bytes, a buffer's number and where in it the text starts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from bidloop_contract.arrays import Array
from streams.kernels import kernel, step
from streams.raw_bytes import address_of, byte_at, eight_at, fetch, four_at

INLINE = 12

_LOW_BYTES = [(1 << 8 * count) - 1 for count in range(8)] + [-1]
_HEADS = np.array([_LOW_BYTES[min(size, 4)] for size in range(INLINE + 1)])
_TAILS = np.array([_LOW_BYTES[max(size - 4, 0)] for size in range(INLINE + 1)])
_AHEAD = 16
_NEWEST = pl.CompatLevel.newest()


def fill_from(texts: pl.Series, fill: Callable[..., Any], out: Array, *more: Any) -> Array:
    """Call the kernel `fill(views, buffers, out, *more)` on each stretch. Null is the empty text.

    `views` has four uint32 for each text, `buffers` has addresses, and `out` a row for each text.
    """
    if texts.null_count() or texts.dtype != pl.String:
        texts = texts.cast(pl.String).fill_null("")
    done = 0
    for chunk in texts.get_chunks() if texts.n_chunks() > 1 else [texts]:
        if count := len(chunk):
            array = chunk.to_arrow(compat_level=_NEWEST)
            _, view_bytes, *buffers = array.buffers()
            views = np.frombuffer(view_bytes, np.uint32, 4 * count, 16 * array.offset)
            views.flags.writeable = False  # always, so that one compilation serves
            addresses = np.array([buffer.address if buffer else 0 for buffer in buffers], np.int64)
            fill(views, addresses, out[done : done + count], *more)
            done += count
    return out


@step
def text_at(views: Array, buffers: Array, row: int) -> tuple[int, int]:
    """The address and the length of a text. A later one is fetched meanwhile."""
    view = address_of(views) + 16 * row
    size = four_at(view)
    if size <= INLINE:
        return view + 4, size
    buffer = buffers[np.uint64(four_at(view + 8))]
    fetch(buffer + four_at(address_of(views) + 4 * min(4 * (row + _AHEAD), len(views) - 4) + 12))
    return buffer + four_at(view + 12), size


@step
def put_view(views: Array, cell: int, address: int, size: int, offset: int) -> None:
    """Set `views[cell]`, two int64, for a text that lies at `offset` in the only buffer.

    It reads 12 bytes from the address, however short the text is.
    """
    short, at = np.uint64(min(size, INLINE)), np.uint64(cell)
    views[at, 0] = size | (eight_at(address) & _HEADS[short]) << 32
    tail = eight_at(address + 4) & _TAILS[short]
    views[at, 1] = tail if size <= INLINE else offset << 32


def columns_of(views: Array, valid: Array, data: Any, count: int) -> list[pl.Series]:
    """`count` columns that lie end to end in `views`. `valid` has a bit for each cell."""
    buffers = [pa.py_buffer(buffer) for buffer in (valid, views, data)]
    cells, rows = (
        pl.Series(pa.Array.from_buffers(pa.string_view(), len(views), buffers)),
        len(views) // count,
    )
    return [cells.slice(column * rows, rows) for column in range(count)]


def whole_numbers(texts: pl.Series, digits: int) -> Array:
    """Each text that is so many digits, at most 18, as a number. Any other gives −1.

    >>> whole_numbers(pl.Series(["1736121600013", "173612160001x", "17", None]), 13).tolist()
    [1736121600013, -1, -1, -1]
    """
    return fill_from(texts, _whole_numbers, np.empty(len(texts), np.int64), digits)


def sizes_of(texts: pl.Series) -> Array:
    """Each text's length in bytes. polars' own costs more to call than this takes for thousands."""
    return fill_from(texts, _sizes_of, np.empty(len(texts), np.uint32))


def numbers_within(texts: pl.Series, like: bytes, spans: Sequence[tuple[int, int]]) -> Array:
    """[n, len(spans) + 1]: the number in each span of a text, and last whether the text is `like`
    in all but those digits.

    >>> numbers_within(pl.Series(["9:41", "9.41"]), b"0:00", [(0, 1), (2, 4)]).tolist()
    [[9, 41, 1], [9, 41, 0]]
    """
    lowest, reach = np.frombuffer(like, np.uint8).copy(), np.zeros(len(like), np.uint8)
    for start, end in spans:
        lowest[start:end], reach[start:end] = ord("0"), 9
    numbers = np.zeros((len(texts), len(spans) + 1), np.int64)
    bounds = np.array(spans, np.uint64).reshape(-1, 2)
    return fill_from(texts, _numbers_within, numbers, lowest, reach, bounds)


def classes_of(texts: pl.Series, classes: Array) -> Array:
    """For each text, the bitwise or of `classes` [256] over its bytes."""
    return fill_from(texts, _classes_of, np.empty(len(texts), np.uint8), classes)


@kernel
def _whole_numbers(views: Array, buffers: Array, numbers: Array, digits: int) -> None:
    for row in range(len(numbers)):
        at, size = text_at(views, buffers, row)
        number, wrong, end = 0, size != digits, at + size
        while at + 8 <= end and not wrong:
            word = eight_at(at) ^ 0x3030303030303030
            wrong = (word | word + 0x0606060606060606) & ~0x0F0F0F0F0F0F0F0F != 0
            word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF  # pairs, then fours, then all
            word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF
            number, at = number * 10**8 + ((word * 10_000 + (word >> 32)) & 0xFFFFFFFF), at + 8
        while at < end and not wrong:
            digit = byte_at(at) ^ 0x30
            number, wrong, at = number * 10 + digit, digit > 9, at + 1
        numbers[row] = -1 if wrong else number


@kernel
def _classes_of(views: Array, buffers: Array, found: Array, classes: Array) -> None:
    for row in range(len(found)):
        (at, size), seen = text_at(views, buffers, row), np.uint8(0)
        for address in range(at, at + size):
            seen |= classes[np.uint64(byte_at(address))]
        found[row] = seen


@kernel
def _sizes_of(views: Array, buffers: Array, sizes: Array) -> None:
    for row in range(len(sizes)):
        sizes[row] = views[4 * row]


@kernel
def _numbers_within(
    views: Array, buffers: Array, numbers: Array, lowest: Array, reach: Array, spans: Array
) -> None:
    for row in range(len(numbers)):
        at, size = text_at(views, buffers, row)
        if size != len(lowest):
            continue
        fits = True
        for place in range(len(lowest)):
            fits &= np.uint8(byte_at(at + place) - lowest[place]) <= reach[place]
        numbers[row, len(spans)] = fits
        for span in range(len(spans)):
            number = 0
            for address in range(at + np.int64(spans[span, 0]), at + np.int64(spans[span, 1])):
                number = number * 10 + (byte_at(address) & 15)
            numbers[row, span] = number
