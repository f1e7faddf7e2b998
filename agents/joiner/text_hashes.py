"""Columns of text as hashes, or as bytes of one width. Null is the empty text."""

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.limits import MAX_ID_BYTES
from online_models.hashing import hash_texts
from streams.frames import text_buffers
from streams.kafka.partitioning import murmur2
from streams.kernels import kernel


def murmur3(texts: pl.Series, seed: int = 0) -> Array:
    """
    >>> murmur3(pl.Series(["hello", None])).tolist()
    [613153351, 0]
    """
    return hash_texts(*text_buffers(texts), seed)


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


@kernel
def _copy_to_rows(offsets: Array, data: Array, rows: Array) -> None:
    for row in range(len(rows)):
        text = data[offsets[row] : offsets[row + 1]]
        for at in range(min(len(text), rows.shape[1])):
            rows[row, at] = text[at]
