"""Which partition an id belongs in: the rule of Kafka's Java client and of kafka-python."""

import numpy as np
import polars as pl
import pyarrow as pa

from streams.columns import Array

_SEED = np.uint32(0x9747B28C)
_MIX = np.uint32(0x5BD1E995)


def partition_of(ids: pl.Series, partitions: int) -> Array:
    """Murmur2 of each id's UTF-8, without its sign bit, modulo the number of partitions.

    >>> partition_of(pl.Series(["a", "auction-17", "é"]), 4).tolist()
    [0, 1, 3]
    """
    result = np.zeros(len(ids), np.int32)
    if partitions == 1 or not len(ids):
        return result
    column = ids.rechunk().to_arrow().cast(pa.large_binary())
    _, offsets, data = column.buffers()
    bounds = np.frombuffer(offsets, np.int64)[column.offset :][: len(ids) + 1]
    text, lengths = np.frombuffer(data or b"", np.uint8), np.diff(bounds)
    for length in np.unique(lengths).tolist():
        rows = np.flatnonzero(lengths == length)
        padded = np.zeros((len(rows), length + -length % 4), np.uint8)
        padded[:, :length] = text[bounds[rows, None] + np.arange(length)]
        result[rows] = (_murmur2(padded.view("<u4"), length) & 0x7FFFFFFF) % partitions
    return result


def _murmur2(words: Array, length: int) -> Array:
    hashes = np.full(len(words), _SEED ^ np.uint32(length))
    for column in range(length // 4):
        word = words[:, column] * _MIX
        hashes = (hashes * _MIX) ^ ((word ^ (word >> 24)) * _MIX)
    if length % 4:
        hashes = (hashes ^ words[:, -1]) * _MIX
    hashes = (hashes ^ (hashes >> 13)) * _MIX
    return hashes ^ (hashes >> 15)
