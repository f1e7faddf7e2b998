"""Records that are too many for an index in memory, and are seldom looked for."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.durations import MINUTE
from bidloop_contract.store import Store
from state.blocks import Blocks
from state.open_index import ALWAYS, OpenIndex
from streams.named_columns import taken

RUN = 1 << 19
"""So many records' keys are sorted and written at a time. No more are in memory."""
_PAGE_BITS = 11
_ENTRY = np.dtype([("key", "<u8"), ("place", "<u4")])


class Archive:
    """Records with a `key` and the time that they `opened`, kept for `life`.

    The index of a run is cut into pages by the keys' first bits, so a search reads one page of
    each run.
    """

    def __init__(self, store: Store, prefix: bytes, life: int, record: np.dtype[Any]) -> None:
        self._store, self._prefix, self._life = store, prefix + b"index/", life
        self._blocks = Blocks(store, prefix + b"records/", record)
        self._latest = OpenIndex(np.dtype("?"))
        """The run that is not full yet. It orders its keys by the record's number."""
        self._minutes: deque[tuple[int, int]] = deque()
        """Each minute that has records, and the number after its last."""
        count = 0
        for records in self._blocks.load():
            self._note(records, write=False)
            count += len(records)
        self._first = self._blocks.end - count

    def append(self, records: Array) -> None:
        if len(records):
            self._blocks.append(records)
            self._note(records, write=True)

    def find(self, keys: Array, earliest: Array, latest: Array) -> tuple[Array, Array]:
        """Which keys have a record that opened within the bounds, and the last such of each."""
        askers, numbers = self._numbers_of(keys)
        records = self._blocks.read(numbers)
        fits = (earliest[askers] <= records["opened"]) & (records["opened"] <= latest[askers])
        inside = np.flatnonzero(fits)[np.argsort(-numbers[fits])]
        found, last = np.unique(askers[inside], return_index=True)
        return found, taken(records, inside[last])

    def stored(self, size: int = 1 << 16) -> Iterator[Array]:
        for start in range(self._first, self._blocks.end, size):
            yield self._blocks.read(np.arange(start, min(start + size, self._blocks.end)))

    def expire(self, clock: int) -> None:
        before = self._first
        while self._minutes and (self._minutes[0][0] + 1) * MINUTE <= clock - self._life:
            self._first = self._minutes.popleft()[1]
        self._blocks.delete_before(self._first)
        for run in range(before // RUN, self._first // RUN):
            for page in range(1 << _PAGE_BITS):
                self._store.delete(self._page(run, page))

    def _note(self, records: Array, *, write: bool) -> None:
        """Take in the records that the blocks now end with."""
        end, minute = self._blocks.end, int(records["opened"][-1]) // MINUTE
        if self._minutes and self._minutes[-1][0] == minute:
            self._minutes.pop()
        self._minutes.append((minute, end))
        numbers = np.arange(end - len(records), end)
        for run in range(int(numbers[0]) // RUN, (end - 1) // RUN + 1):
            own = numbers // RUN == run
            self._latest.add(records["key"][own], numbers[own])
            if (run + 1) * RUN <= end:
                if write:
                    self._write_run(run)
                self._latest = OpenIndex(np.dtype("?"))

    def _write_run(self, run: int) -> None:
        order = np.argsort(self._latest.keys, kind="stable")
        entries = np.empty(len(order), _ENTRY)
        entries["key"], entries["place"] = (
            self._latest.keys[order],
            self._latest.opened[order] % RUN,
        )
        bounds = _page_of(entries["key"]).searchsorted(np.arange(1, 1 << _PAGE_BITS))
        for page, own in enumerate(np.split(entries, bounds)):
            self._store.put(self._page(run, page), own.tobytes())

    def _numbers_of(self, keys: Array) -> tuple[Array, Array]:
        """For each record that has one of the keys, that key's position and the record's number."""
        askers, numbers = [np.empty(0, np.intp)], [np.empty(0, np.int64)]
        asking, since = np.arange(len(keys)), np.zeros(len(keys), np.int64)
        while len(asking):  # an id can come again
            found = self._latest.find(keys[asking], since, np.full(len(asking), ALWAYS))
            asking, since = asking[found >= 0], self._latest.opened[found[found >= 0]] + 1
            askers.append(asking)
            numbers.append(since - 1)
        pages = np.unique(_page_of(keys)).tolist()
        for run in range(self._first // RUN, self._blocks.end // RUN if pages else 0):
            stored = self._store.get_many([self._page(run, page) for page in pages])
            entries = np.frombuffer(b"".join(filter(None, stored)), _ENTRY)
            first, end = (entries["key"].searchsorted(keys, side) for side in ("left", "right"))
            for repeat in range(int((end - first).max())):
                askers.append(np.flatnonzero(first + repeat < end))
                places = entries["place"][first[askers[-1]] + repeat]
                numbers.append(run * RUN + places.astype(np.int64))
        kept = np.concatenate(numbers) >= self._first
        return np.concatenate(askers)[kept], np.concatenate(numbers)[kept]

    def _page(self, run: int, page: int) -> bytes:
        return self._prefix + run.to_bytes(8, "big") + page.to_bytes(2, "big")


def _page_of(keys: Array) -> Array:
    pages: Array = (keys >> np.uint64(64 - _PAGE_BITS)).astype(np.int64)
    return pages
