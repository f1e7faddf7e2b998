"""Which partition an id belongs in: the rule of Kafka's Java client and of kafka-python."""

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from streams.decoding.text_views import fill_from, text_at
from streams.kernels import kernel
from streams.raw_bytes import four_at

_u32 = np.uint32


def partition_of(ids: pl.Series, partitions: int) -> Array:
    """Murmur2 of each id's UTF-8, without its sign bit, modulo the number of partitions.

    >>> partition_of(pl.Series(["a", "auction-17", "é"]), 4).tolist()
    [0, 1, 3]
    """
    if partitions == 1 or not len(ids):
        return np.zeros(len(ids), np.int32)
    return partition_of_hashes(murmur2(ids), partitions)


def partition_of_hashes(hashes: Array, partitions: int) -> Array:
    """The same from murmur2 hashes, or from wider numbers whose lower half they are."""
    return ((hashes & 0x7FFFFFFF) % partitions).astype(np.int32)


def murmur2(ids: pl.Series) -> Array:
    """The hash of Kafka's default partitioner."""
    return fill_from(ids, _murmur2, np.empty(len(ids), np.uint32))


@kernel
def _murmur2(views: Array, buffers: Array, hashes: Array) -> None:
    m = _u32(0x5BD1E995)
    for row in range(len(hashes)):
        at, size = text_at(views, buffers, row)
        h, end = _u32(0x9747B28C ^ size), at + size
        while at + 4 <= end:
            word = _u32(_u32(four_at(at)) * m)
            h, at = _u32(_u32(h * m) ^ _u32((word ^ (word >> _u32(24))) * m)), at + 4
        if at < end:  # before a short text lies its length, so this read is safe
            h = _u32((h ^ _u32(four_at(end - 4) >> 8 * (4 - (end - at)))) * m)
        h = _u32((h ^ (h >> _u32(13))) * m)
        hashes[row] = h ^ (h >> _u32(15))
