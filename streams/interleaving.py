"""Several streams in order of time, as one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from bidloop_contract.arrays import Array
from streams.named_columns import concatenate

_Rows = TypeVar("_Rows", bound=Any)
END = 2**63 - 1
"""The time that a stream has reached once it has nothing more to give."""


def slowest_first(
    streams: Iterable[Iterator[_Rows]], reach: Callable[[_Rows], int]
) -> Iterator[tuple[_Rows | None, int]]:
    """The next item of the stream that is furthest behind, and the time that all have reached.

    None stands for the end of a stream. After the last one's, that time is END.
    """
    reached = dict.fromkeys(streams, -END)
    while reached:
        slowest = min(reached, key=reached.__getitem__)
        if (item := next(slowest, None)) is None:
            del reached[slowest]
        else:
            reached[slowest] = reach(item)
        yield item, min(reached.values(), default=END)


def in_step(
    streams: Iterable[Iterable[_Rows]], times_of: Callable[[_Rows], Array]
) -> Iterator[list[_Rows]]:
    """For one stretch of time after the other, the streams' rows in it. No instant is split.

    >>> import numpy as np
    >>> streams = [[np.array([1, 4]), np.array([4, 9])], [np.array([2, 3, 4, 5])]]
    >>> [sorted(np.concatenate(own).tolist()) for own in in_step(streams, lambda rows: rows)]
    [[1, 2, 3], [4, 4, 4], [5], [9]]
    """
    held: list[_Rows] = []
    filled = (filter(len, stream) for stream in streams)
    for new, floor in slowest_first(filled, lambda rows: int(times_of(rows)[-1])):
        held += [] if new is None else [new]
        cuts = [(rows, int(times_of(rows).searchsorted(floor))) for rows in held]
        held = [rows[cut:] for rows, cut in cuts if cut < len(rows)]
        if due := [rows[:cut] for rows, cut in cuts if cut]:
            yield due


def by_opening(streams: Iterable[Iterable[Array]]) -> Iterator[Array]:
    """Records that have the column `opened`."""
    for parts in in_step(streams, lambda records: records["opened"]):
        records = concatenate(parts)
        yield records[records["opened"].argsort(kind="stable")]
