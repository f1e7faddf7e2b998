"""Numbered records in RocksDB, many to a key: ten times as fast as a key each."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array, pack, unpack, whole
from bidloop_contract.store import Store
from streams.named_columns import conform, taken

_BLOCK_BYTES = 128 << 10
_SMALL_BYTES = 8 << 10  # thin traffic rewrites its last block until it is so large
_CACHE_BYTES = 16 << 20


class Blocks:
    """Records are appended, never changed, and deleted from the oldest on.

    Each block names its columns. One that an older block lacks is read as missing.
    """

    def __init__(self, store: Store, prefix: bytes, record: np.dtype[Any]) -> None:
        self._store, self._prefix, self._record = store, prefix, record
        self._raw = np.dtype((np.void, record.itemsize))  # copied whole, not field by field
        self._starts: list[int] = []
        self._cache: OrderedDict[int, Array] = OrderedDict()
        self._cached_bytes = 0
        self.end = 0
        """The number of the next record."""

    def load(self) -> Iterator[Array]:
        """Take up the stored blocks, and yield each. Call it once, before anything else."""
        for key, value in self._store.scan(self._prefix):
            records = self._records_in(value)
            self._starts.append(int.from_bytes(key[-8:], "big"))
            self.end = self._starts[-1] + len(records)
            yield records

    def append(self, records: Array) -> None:
        if self._starts and len(records):
            start = self._starts[-1]
            if self._is_small(self.end - start + len(records)):
                self._write(start, np.concatenate([self._block(start), whole(records)]))
                self.end += len(records)
                return
        per_block = max(_BLOCK_BYTES // self._record.itemsize, 1)
        for first in range(0, len(records), per_block):
            block = records[first : first + per_block]
            self._write(self.end, block)
            self._starts.append(self.end)
            self.end += len(block)

    def read(self, numbers: Array) -> Array:
        if (numbers[1:] < numbers[:-1]).any():
            order = np.argsort(numbers)
            places = np.empty_like(order)
            places[order] = np.arange(len(order))
            return taken(self.read(numbers[order]), places)
        records = np.empty(len(numbers), self._raw)
        done = 0
        while done < len(numbers):
            start = self._starts[bisect_right(self._starts, int(numbers[done])) - 1]
            block = self._block(start)
            upto = int(numbers.searchsorted(start + len(block)))
            block.take(numbers[done:upto] - start, out=records[done:upto], mode="clip")
            done = upto
        return records.view(self._record)

    def delete_before(self, number: int, *, exactly: bool = False) -> None:
        """Delete the earlier records. Unless `exactly`, a large block goes only whole."""
        deleted = 0
        for start, end in pairwise(self._bounds()):
            if end > number:
                # A small one may span days.
                if start < number and (exactly or self._is_small(end - start)):
                    self._write(number, self._block(start)[number - start :])
                    self._delete(start)
                    self._starts[deleted] = number
                break
            self._delete(start)
            deleted += 1
        del self._starts[:deleted]

    def _is_small(self, count: int) -> bool:
        return count * self._record.itemsize <= _SMALL_BYTES

    def _write(self, start: int, records: Array) -> None:
        self._store.put(self._key(start), pack({"records": records.view(self._record)}))
        self._uncache(start)

    def _delete(self, start: int) -> None:
        self._store.delete(self._key(start))
        self._uncache(start)

    def _uncache(self, start: int) -> None:
        if start in self._cache:
            self._cached_bytes -= self._cache.pop(start).nbytes

    def _bounds(self) -> Iterator[int]:
        yield from self._starts
        yield self.end

    def _block(self, start: int) -> Array:
        if start in self._cache:
            self._cache.move_to_end(start)
            return self._cache[start]
        value = self._store.get(self._key(start))
        if value is None:
            raise OSError(f"the state in {self._store.path} is damaged: a block is missing")
        block = self._cache[start] = whole(self._records_in(value))
        self._cached_bytes += block.nbytes
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return block

    def _records_in(self, block: bytes) -> Array:
        return conform(unpack(block)[0]["records"], self._record)

    def _key(self, start: int) -> bytes:
        return self._prefix + start.to_bytes(8, "big")
