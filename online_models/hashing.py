"""MurmurHash3 (x86, 32 bits) over UTF-8, as ONNX Runtime and scikit-learn compute it."""

from collections.abc import Sequence

import numpy as np

from bidloop_contract.arrays import Array
from online_models.compiled import compiled

_u32 = np.uint32


def murmur3(texts: Sequence[str], seed: int = 0) -> Array:
    """The hash of each text. With seed 0 the empty text gives 0, which stands for missing.

    >>> murmur3(["hello", ""]).tolist()
    [613153351, 0]
    """
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    offsets.flags.writeable = False  # as Arrow's buffers are, so that one compilation serves both
    return hash_texts(offsets, np.frombuffer(b"".join(encoded), np.uint8), seed)


@compiled(cache=True, allocates=True)
def hash_texts(offsets: Array, data: Array, seed: int) -> Array:
    """The hash of each `data[offsets[i]:offsets[i + 1]]`."""
    hashes = np.empty(len(offsets) - 1, np.uint32)
    for i in range(len(hashes)):
        end = min(np.uint64(offsets[i + 1]), np.uint64(len(data)))  # numba checks no bounds
        at = min(np.uint64(offsets[i]), end)
        length, h = _u32(end - at), _u32(seed)
        while at + _u32(4) <= end:
            h = _rotate(_u32(h ^ _scramble(_word(data, at, np.uint64(4)))), 13)
            h = _u32(h * _u32(5) + _u32(0xE6546B64))
            at += _u32(4)
        h = _u32(h ^ _scramble(_word(data, at, end - at)) ^ length)
        h = _u32((h ^ (h >> _u32(16))) * _u32(0x85EBCA6B))
        h = _u32((h ^ (h >> _u32(13))) * _u32(0xC2B2AE35))
        hashes[i] = h ^ (h >> _u32(16))
    return hashes


@compiled()
def _word(data: Array, at: np.uint64, count: np.uint64) -> np.uint32:
    word = _u32(0)
    for byte in range(count):
        word = _u32(word | (_u32(data[at + np.uint64(byte)]) << _u32(8 * byte)))
    return word


@compiled()
def _scramble(word: np.uint32) -> np.uint32:
    return _u32(_rotate(_u32(word * _u32(0xCC9E2D51)), 15) * _u32(0x1B873593))


@compiled()
def _rotate(word: np.uint32, bits: int) -> np.uint32:
    return _u32((word << _u32(bits)) | (word >> _u32(32 - bits)))
