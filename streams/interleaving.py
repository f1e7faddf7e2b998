"""Several streams in order of time, as one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from bidloop_contract.arrays import Array
from streams.named_columns import concatenate

_Rows = TypeVar("_Rows", bound=Any)


def in_step(
    streams: Iterable[Iterable[_Rows]], times_of: Callable[[_Rows], Array]
) -> Iterator[list[_Rows]]:
    """For one stretch of time after the other, the streams' rows in it. No instant is split.

    >>> import numpy as np
    >>> streams = [[np.array([1, 4]), np.array([4, 9])], [np.array([2, 3, 4, 5])]]
    >>> [sorted(np.concatenate(own).tolist()) for own in in_step(streams, lambda rows: rows)]
    [[1, 2, 3], [4, 4, 4], [5], [9]]
    """
    reading = dict.fromkeys((filter(len, stream) for stream in streams), -(2**63))
    held: list[_Rows] = []
    while reading:
        slowest = min(reading, key=reading.__getitem__)
        if (rows := next(slowest, None)) is None:
            del reading[slowest]
        else:
            held.append(rows)
            reading[slowest] = int(times_of(rows)[-1])
        floor = min(reading.values(), default=2**63 - 1)
        cuts = [(rows, int(times_of(rows).searchsorted(floor))) for rows in held]
        held = [rows[cut:] for rows, cut in cuts if cut < len(rows)]
        if due := [rows[:cut] for rows, cut in cuts if cut]:
            yield due


def by_opening(streams: Iterable[Iterable[Array]]) -> Iterator[Array]:
    """Records that have the column `opened`."""
    for parts in in_step(streams, lambda records: records["opened"]):
        records = concatenate(parts)
        yield records[records["opened"].argsort(kind="stable")]
