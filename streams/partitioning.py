"""Which partition an id belongs in: the rule of Kafka's Java client and of kafka-python."""

import numpy as np
import polars as pl
from numba import njit

from streams.columns import Array
from streams.frames import text_buffers

_u32 = np.uint32


def partition_of(ids: pl.Series, partitions: int) -> Array:
    """Murmur2 of each id's UTF-8, without its sign bit, modulo the number of partitions.

    >>> partition_of(pl.Series(["a", "auction-17", "é"]), 4).tolist()
    [0, 1, 3]
    """
    if partitions == 1 or not len(ids):
        return np.zeros(len(ids), np.int32)
    return partition_of_hashes(murmur2(*text_buffers(ids)), partitions)


def partition_of_hashes(hashes: Array, partitions: int) -> Array:
    """The same from murmur2 hashes, or from wider numbers whose lower half they are."""
    return ((hashes & 0x7FFFFFFF) % partitions).astype(np.int32)


@njit(cache=True, nogil=True)
def murmur2(offsets: Array, data: Array) -> Array:
    """The hash of Kafka's default partitioner."""
    hashes, m = np.empty(len(offsets) - 1, np.uint32), _u32(0x5BD1E995)
    for i in range(len(hashes)):
        h = _u32(0x9747B28C ^ (offsets[i + 1] - offsets[i]))
        for at in range(offsets[i], offsets[i + 1], 4):
            word, size = _u32(0), min(4, offsets[i + 1] - at)
            for byte in range(size):
                word = _u32(word | (_u32(data[at + byte]) << _u32(8 * byte)))
            if size == 4:
                word = _u32(word * m)
                h = _u32(_u32(h * m) ^ _u32((word ^ (word >> _u32(24))) * m))
            else:
                h = _u32((h ^ word) * m)
        h = _u32((h ^ (h >> _u32(13))) * m)
        hashes[i] = h ^ (h >> _u32(15))
    return hashes
