"""Many events to a record, as columns. docs/inputs.md describes the format.

A record is MARK and then arrays as `pack` writes them, four at most to a column.
"""

from collections.abc import Callable, Iterator, Mapping

from bidloop_contract.arrays import Array, pack
from bidloop_contract.limits import RECORD_BYTES

MARK = b"\0bidloop-pack"
FORMAT = 1

_ROWS_AT_FIRST = 2000


def pack_rows(count: int, arrays_of: Callable[[slice], Mapping[str, Array]]) -> Iterator[bytes]:
    """So many rows in order, in records that a broker takes."""
    start, step = 0, _ROWS_AT_FIRST
    while start < count:
        stop = min(start + step, count)
        facts = {"format": FORMAT, "rows": stop - start}
        record = MARK + pack(arrays_of(slice(start, stop)), facts)
        if len(record) > RECORD_BYTES and step > 1:
            step //= 2
        else:
            start = stop
            yield record
