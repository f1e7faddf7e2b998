"""A join window: records in RocksDB, behind an index in memory that is rebuilt on start."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.store import Store
from state.blocks import Blocks
from state.open_index import OpenIndex
from streams.named_columns import taken

_RECORDS_AT_ONCE = 1 << 16


class Window:
    """Records that stay open for `life`, end included. Each has the fields `key` and `opened`."""

    def __init__(
        self, store: Store, prefix: bytes, life: int, record: np.dtype[Any], note: np.dtype[Any]
    ) -> None:
        self.life, self.record = life, record
        self.kept = life
        """How long a record stays stored and its key taken. That may be longer than it is open."""
        self.index = OpenIndex(note)
        self._blocks = Blocks(store, prefix, record)
        for records in self._blocks.load():
            self.index.add(records["key"], records["opened"])
        self._first = self._blocks.end - len(self.index)

    def open(self, records: Array, arrived: Array | None = None) -> Array:
        """Open the records in order, but not one whose key has been taken since it arrived.

        Returns which were opened. By default a record arrived when it opens.
        """
        since = (records["opened"] if arrived is None else arrived) - self.kept
        added = self.index.add(records["key"], records["opened"], since)
        self._blocks.append(records if added.all() else taken(records, added))
        return added

    def find(self, keys: Array, arrived: Array, patience: int | Array = 0) -> Array:
        """The position of the record that is open at `arrived`, or else that opens first
        within `patience` after it, or −1."""
        return self.index.find(keys, arrived - self.life, arrived + patience)

    def read(self, positions: Array) -> Array:
        return self._blocks.read(positions + self._first)

    def stored(self, clock: int) -> Iterator[Array]:
        """The records that are kept beyond `clock`, some at a time."""
        positions = self.index.opened_between(clock - self.kept, clock)
        for start in range(0, len(positions), _RECORDS_AT_ONCE):
            yield self.read(positions[start : start + _RECORDS_AT_ONCE])

    def expire(self, clock: int, *, exactly: bool = False) -> None:
        """Delete what is not kept beyond `clock`. Positions change."""
        closed = int(self.index.opened.searchsorted(clock - self.kept, side="right"))
        self._blocks.delete_before(self._first + closed, exactly=exactly)
        self._first += self.index.expire(clock - self.kept)
