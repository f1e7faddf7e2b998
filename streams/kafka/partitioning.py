"""Which partition an id belongs in: the rule of Kafka's Java client and of kafka-python."""

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from streams.frames import text_buffers
from streams.kernels import kernel, step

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
    hashes = np.empty(len(ids), np.uint32)
    _murmur2(*text_buffers(ids), hashes)
    return hashes


@kernel
def _murmur2(offsets: Array, data: Array, hashes: Array) -> None:
    m = _u32(0x5BD1E995)
    for row in range(len(hashes)):
        text = data[offsets[row] : offsets[row + 1]]  # a slice never reaches beyond the data
        h, whole = _u32(0x9747B28C ^ len(text)), len(text) & ~3
        for at in range(0, whole, 4):
            word = _u32(_word(text, at, 4) * m)
            h = _u32(_u32(h * m) ^ _u32((word ^ (word >> _u32(24))) * m))
        if whole < len(text):
            h = _u32((h ^ _word(text, whole, len(text) - whole)) * m)
        h = _u32((h ^ (h >> _u32(13))) * m)
        hashes[row] = h ^ (h >> _u32(15))


@step
def _word(text: Array, at: int, count: int) -> np.uint32:
    word = _u32(0)
    for byte in range(count):
        word = _u32(word | (_u32(text[np.uint64(at + byte)]) << _u32(8 * byte)))
    return word
