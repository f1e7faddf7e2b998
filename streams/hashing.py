"""Columns of text as hashes, or as bytes of one width. Null is the empty text."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from bidloop_contract.arrays import Array
from bidloop_contract.limits import MAX_ID_BYTES
from streams.frames import INLINE_BYTES, text_buffers, text_views
from streams.kernels import kernel, step

_u32 = np.uint32
_ODD = np.uint64(0x9E3779B97F4A7C15)


def murmur3(texts: pl.Series | Sequence[str], seed: int = 0) -> Array:
    """MurmurHash3 (x86, 32 bits) over UTF-8, as ONNX Runtime and scikit-learn compute it.

    With seed 0 the empty text gives 0, which stands for missing.

    >>> murmur3(pl.Series(["hello", None])).tolist()
    [613153351, 0]
    """
    texts = texts if isinstance(texts, pl.Series) else pl.Series(texts, dtype=pl.String)
    hashes, views = np.empty(len(texts), np.uint32), text_views(texts)
    # Most values are short enough to lie within their view, and so need not be copied.
    long = np.flatnonzero(views[:, 0] > INLINE_BYTES)
    _murmur3_of_views(views, seed, hashes)
    if len(long):
        _murmur3(*text_buffers(texts.gather(long)), seed, long, hashes)
    return hashes


def murmur2(ids: pl.Series) -> Array:
    """The hash of Kafka's default partitioner."""
    hashes = np.empty(len(ids), np.uint32)
    _murmur2(*text_buffers(ids), hashes)
    return hashes


def keys_of(ids: pl.Series) -> Array:
    """Kafka's murmur2 in the lower half, and MurmurHash3 in the upper."""
    keys: Array = murmur3(ids).astype(np.uint64) << np.uint64(32) | murmur2(ids)
    return keys


def padded(texts: pl.Series) -> Array:
    """The texts as bytes of one width, which is a multiple of 4."""
    offsets, data = text_buffers(texts)
    longest = min(int(np.diff(offsets).max(initial=1)), MAX_ID_BYTES)
    rows = np.zeros((len(texts), longest + -longest % 4), np.uint8)
    _copy_to_rows(offsets, data, rows)
    return rows.view(f"S{rows.shape[1]}")[:, 0]


def unpadded(texts: Array) -> pl.Series:
    """The reverse of `padded`. An empty text is null, and so is one that was cut in a character."""
    rows = np.ascontiguousarray(texts).view(np.uint8).reshape(len(texts), texts.itemsize)
    offsets, data = np.zeros(len(rows) + 1, np.int64), np.empty(rows.size, np.uint8)
    _copy_from_rows(rows, offsets, data)
    filled = np.packbits(np.diff(offsets) > 0, bitorder="little")
    buffers = [pa.py_buffer(array) for array in (filled, offsets, data)]
    found = pl.Series(pa.Array.from_buffers(pa.large_binary(), len(rows), buffers))
    return found.cast(pl.String, strict=False)


def mix(*parts: Array) -> Array:
    """One 64-bit hash of several 64-bit columns."""
    mixed = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        mixed = (mixed ^ part.astype(np.uint64)) * _ODD
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _ODD
        mixed ^= mixed >> np.uint64(29)
    return mixed


@kernel
def _murmur3(offsets: Array, data: Array, seed: int, rows: Array, hashes: Array) -> None:
    for i in range(len(rows)):
        text = data[offsets[i] : offsets[i + 1]]  # a slice never reaches beyond the data
        h, whole = _u32(seed), len(text) & ~3
        for at in range(0, whole, 4):
            h = _absorb(h, _word(text, at, 4))
        hashes[rows[i]] = _finish(h, _word(text, whole, len(text) - whole), len(text))


@kernel
def _murmur3_of_views(views: Array, seed: int, hashes: Array) -> None:
    """Right for the texts that lie within their view."""
    for row in range(len(hashes)):
        h, tail, length = _u32(seed), _u32(0), views[row, 0]
        for at in range(3):
            word = views[row, at + 1]
            h = _absorb(h, word) if at < length >> 2 else h
            tail = word if at == length >> 2 else tail
        hashes[row] = _finish(h, tail, length)


@kernel
def _murmur2(offsets: Array, data: Array, hashes: Array) -> None:
    m = _u32(0x5BD1E995)
    for row in range(len(hashes)):
        text = data[offsets[row] : offsets[row + 1]]
        h, whole = _u32(0x9747B28C ^ len(text)), len(text) & ~3
        for at in range(0, whole, 4):
            word = _u32(_word(text, at, 4) * m)
            h = _u32(_u32(h * m) ^ _u32((word ^ (word >> _u32(24))) * m))
        if whole < len(text):
            h = _u32((h ^ _word(text, whole, len(text) - whole)) * m)
        h = _u32((h ^ (h >> _u32(13))) * m)
        hashes[row] = h ^ (h >> _u32(15))


@kernel
def _copy_to_rows(offsets: Array, data: Array, rows: Array) -> None:
    for row in range(len(rows)):
        text = data[offsets[row] : offsets[row + 1]]
        for at in range(min(len(text), rows.shape[1])):
            rows[row, at] = text[at]


@kernel
def _copy_from_rows(rows: Array, offsets: Array, data: Array) -> None:
    for row in range(len(rows)):
        length, start = rows.shape[1], offsets[row]
        while length and not rows[row, length - 1]:
            length -= 1
        for at in range(length):
            data[start + at] = rows[row, at]
        offsets[row + 1] = start + length


@step
def _word(text: Array, at: int, count: int) -> np.uint32:
    word = _u32(0)
    for byte in range(count):
        word = _u32(word | (_u32(text[np.uint64(at + byte)]) << _u32(8 * byte)))
    return word


@step
def _absorb(h: np.uint32, word: np.uint32) -> np.uint32:
    return _u32(_rotate(_u32(h ^ _scramble(word)), 13) * _u32(5) + _u32(0xE6546B64))


@step
def _finish(h: np.uint32, tail: np.uint32, length: int) -> np.uint32:
    h = _u32(h ^ _scramble(tail) ^ _u32(length))
    h = _u32((h ^ (h >> _u32(16))) * _u32(0x85EBCA6B))
    h = _u32((h ^ (h >> _u32(13))) * _u32(0xC2B2AE35))
    return _u32(h ^ (h >> _u32(16)))


@step
def _scramble(word: np.uint32) -> np.uint32:
    return _u32(_rotate(_u32(word * _u32(0xCC9E2D51)), 15) * _u32(0x1B873593))


@step
def _rotate(word: np.uint32, bits: int) -> np.uint32:
    return _u32((word << _u32(bits)) | (word >> _u32(32 - bits)))
