"""The fixed layout of a profile, and the shorter form in which it is stored and sent."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.durations import SECOND

TALLIES = ("views", "clicks", "conversions", "spend", "dwell")
VERTICALS, CAMPAIGNS, LABELS = 8, 12, 16
RECENT_VIEWS, RECENT = 3, 8
"""Views have places of their own among the recent events, or they would push out all others."""
FREQUENCY_HALF_LIFE_S = DAY_S = 86_400


@cache
def record_type(horizons: int) -> np.dtype[Any]:
    """Every field is made of 4-byte words. Times are epoch seconds, and 0 is never."""
    tallies = (horizons, len(TALLIES))
    return np.dtype(
        [
            ("updated", "<u4"),  # the time to which all counts have been decayed
            ("last", "<u4", 3),  # view, click and conversion
            ("totals", "<f4", tallies),
            ("verticals", "<u4", VERTICALS),
            ("by_vertical", "<f4", (VERTICALS, *tallies)),
            ("campaigns", "<u4", CAMPAIGNS),
            ("frequency", "<f4", CAMPAIGNS),
            ("today", "<u4", CAMPAIGNS),  # the day since 1970 in the upper half, its views below
            ("recent", "<u4", (RECENT, 3)),  # time, act and vertical
            ("labels", "<u4", LABELS),
        ]
    )


def words_of(records: Array) -> Array:
    """[n, W] uint32, sharing the records' memory."""
    return records.view("<u4").reshape(len(records), records.itemsize // 4)


def to_seconds(micros: Array) -> Array:
    seconds: Array = np.clip(micros // SECOND, 1, 2**32 - 1)
    return seconds


def encode(records: Array) -> list[bytes]:
    """For each, a bit per word, padded to whole words, and then the words that are not zero.

    >>> records = np.zeros(1, record_type(3))
    >>> records["updated"] = 7
    >>> len(encode(records)[0]), decode(encode(records), record_type(3))["updated"].tolist()
    (32, [7])
    """
    words = words_of(records)
    head = _head_words(words.shape[1])
    kept = np.ones((len(words), head * 33), np.bool_)
    kept[:, head + words.shape[1] :] = False
    kept[:, head : head + words.shape[1]] = words != 0
    bits = np.packbits(kept[:, head:], axis=1, bitorder="little").view("<u4")
    kept = kept[:, : head + words.shape[1]]
    data = np.hstack([bits, words])[kept].tobytes()
    return [data[a:b] for a, b in pairwise([0, *(4 * kept.sum(axis=1).cumsum()).tolist()])]


def decode(values: Sequence[bytes | None], record: np.dtype[Any]) -> Array:
    """None gives an empty profile. Raises a ValueError for bytes of another layout."""
    width = record.itemsize // 4
    head = _head_words(width) * 4
    records = np.zeros(len(values), record)
    blank = bytes(head)
    bits = np.frombuffer(b"".join([value[:head] if value else blank for value in values]), np.uint8)
    filled = np.frombuffer(b"".join([value[head:] for value in values if value]), "<u4")
    present = np.unpackbits(bits.reshape(len(values), head), axis=1, count=width, bitorder="little")
    if np.count_nonzero(present) != len(filled):
        raise ValueError("a stored profile is damaged, or has another number of horizons")
    words_of(records)[present.view(np.bool_)] = filled
    return records


def updated_of(value: bytes, horizons: int) -> int:
    """When an encoded profile last changed, without decoding the rest."""
    head = _head_words(record_type(horizons).itemsize // 4) * 4
    return int.from_bytes(value[head : head + 4], "little")


def _head_words(width: int) -> int:
    return -(-width // 32)
