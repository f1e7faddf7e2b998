"""Which partition an id belongs in: the rule of Kafka's Java client and of kafka-python."""

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from streams.hashing import murmur2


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
