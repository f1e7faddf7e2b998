"""The hashes of columns of text, read where polars keeps them.

They equal those of `online_models.hashing` and `streams.kafka.partitioning`.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.limits import MAX_ID_BYTES
from streams.decoding.text_views import INLINE, fill_from, sizes_of, text_at
from streams.kafka.partitioning import murmur2
from streams.kernels import kernel, step
from streams.raw_bytes import four_at

_u32 = np.uint32


def murmur3(texts: pl.Series, seed: int = 0) -> Array:
    """
    >>> murmur3(pl.Series(["hello", None])).tolist()
    [613153351, 0]
    """
    return fill_from(texts, _murmur3, np.empty(len(texts), np.uint32), seed)


def keys_of(ids: pl.Series) -> Array:
    """Kafka's murmur2 in the lower half, and MurmurHash3 in the upper."""
    keys: Array = murmur3(ids).astype(np.uint64) << np.uint64(32) | murmur2(ids)
    return keys


def padded(texts: pl.Series) -> Array:
    """The texts as bytes of one width."""
    width = min(int(sizes_of(texts).max(initial=1)), MAX_ID_BYTES)
    words = fill_from(texts, _pad, np.empty((len(texts), -(-width // 4)), np.uint32))
    fixed: Array = words.view(f"S{4 * words.shape[1]}")[:, 0]
    return fixed


def side_by_side(columns: Sequence[Array]) -> Array:
    """[n, C] from C columns of uint32, several times as fast as numpy's."""
    rows = np.empty((len(columns[0]), len(columns)), np.uint32)
    sources = [np.ascontiguousarray(column, np.uint32) for column in columns]
    _transpose(np.array([source.ctypes.data for source in sources]), rows)
    return rows


@kernel
def _murmur3(views: Array, buffers: Array, hashes: Array, seed: int) -> None:
    """The first loop has no branch, so it takes many texts at once. It is right for those that
    lie within their view, since a word of zeros leaves a hash as it is."""
    longest = _u32(0)
    for row in range(len(hashes)):
        size, h = views[4 * row], _u32(seed)
        longest = max(longest, size)
        for word in range(1, 4):
            h = _u32(h ^ _scramble(views[4 * row + word]))
            h = _turn(h) if size >= _u32(4 * word) else h
        hashes[row] = _finish(_u32(h ^ size))
    for row in range(len(hashes) if longest > INLINE else 0):
        if views[4 * row] > INLINE:
            (at, length), h = text_at(views, buffers, row), _u32(seed)
            end = at + length
            while at + 4 <= end:
                h, at = _turn(_u32(h ^ _scramble(_u32(four_at(at))))), at + 4
            rest = four_at(end - 4) >> 8 * (4 - (end - at))
            hashes[row] = _finish(_u32(h ^ _scramble(_u32(rest)) ^ _u32(length)))


@kernel
def _pad(views: Array, buffers: Array, words: Array) -> None:
    for row in range(len(words)):
        at, size = text_at(views, buffers, row)
        for word in range(words.shape[1]):
            start = min(4 * word, size - 4)  # before a short text lies its length, so this is safe
            words[row, word] = four_at(at + start) >> 8 * min(4 * word - start, 4)


@kernel
def _transpose(addresses: Array, rows: Array) -> None:
    for row in range(len(rows)):
        for column in range(len(addresses)):
            rows[row, column] = four_at(addresses[column] + 4 * row)


@step
def _scramble(word: np.uint32) -> np.uint32:
    return _u32(_rotate(_u32(word * _u32(0xCC9E2D51)), 15) * _u32(0x1B873593))


@step
def _turn(h: np.uint32) -> np.uint32:
    return _u32(_rotate(h, 13) * _u32(5) + _u32(0xE6546B64))


@step
def _finish(h: np.uint32) -> np.uint32:
    h = _u32((h ^ (h >> _u32(16))) * _u32(0x85EBCA6B))
    h = _u32((h ^ (h >> _u32(13))) * _u32(0xC2B2AE35))
    return _u32(h ^ (h >> _u32(16)))


@step
def _rotate(word: np.uint32, bits: int) -> np.uint32:
    return _u32((word << _u32(bits)) | (word >> _u32(32 - bits)))
