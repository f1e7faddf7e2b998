"""Entries on disk, found by their key and the time at which they opened."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from bidloop_contract.arrays import Array, pack, unpack, whole
from bidloop_contract.store import Store
from streams.hashing import mix
from streams.named_columns import Dtype, concatenate, conform, taken

_BLOCK, _CACHED_BLOCKS = 2048, 48


class PredictionLog:
    """Entries have `key` and `opened`, and come in the order of `opened`.

    A label says when its parent opened, which names the one block to look in. So memory holds only
    the time at which each block begins, and the block that is being filled.
    """

    def __init__(self, store: Store, prefix: bytes, record: Dtype) -> None:
        self._store, self._prefix, self._record = store, prefix, record
        saved = store.get(prefix)
        arrays = unpack(saved)[0] if saved else {"starts": np.empty(0), "tail": np.empty(0, record)}
        self._starts: list[int] = arrays["starts"].tolist()
        self._tail = conform(arrays["tail"], record)
        self._cache: dict[int, tuple[Array, Array, Array]] = {}
        """The least recently used come first. A block holds whole instants, so it can be large."""

    def append(self, entries: Array) -> None:
        if not len(entries):
            return
        tail = concatenate([self._tail, entries]) if len(self._tail) else entries
        opened, first = np.ascontiguousarray(tail["opened"]), 0
        while first + _BLOCK < len(tail):
            end = int(opened.searchsorted(opened[first + _BLOCK - 1], "right"))
            if end == len(tail):  # more of that instant may come
                break
            self._starts.append(int(opened[first]))
            self._store.put(self._key(self._starts[-1]), pack({"entries": tail[first:end]}))
            first = end
        self._tail = whole(tail)[first:].copy().view(tail.dtype) if first else tail

    def find(self, keys: Array, opened: Array) -> tuple[Array, Array]:
        """Which of these there are, in their order, and their entries."""
        starts = np.array([*self._starts, *self._tail["opened"][:1]], np.int64)
        blocks, names = starts.searchsorted(opened, "right") - 1, mix(keys, opened)
        order = np.argsort(blocks, kind="stable")
        found, parts = [order[:0]], []
        for asking in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            if len(asking) and (number := blocks[asking[0]]) >= 0:
                is_tail = number == len(self._starts)
                held, places, entries = (
                    _indexed(self._tail) if is_tail else self._block(self._starts[number])
                )
                at = held.searchsorted(names[asking]).clip(max=len(held) - 1)
                there = held[at] == names[asking]
                found.append(asking[there])
                parts.append(taken(entries, places[at[there]]))
        positions, entries = np.concatenate(found), concatenate(parts or [self._tail[:0]])
        if (positions[1:] > positions[:-1]).all():
            return positions, entries
        order = np.argsort(positions, kind="stable")
        return positions[order], taken(entries, order)

    def stored(self) -> Iterator[Array]:
        yield from (self._read(start)[2] for start in self._starts)
        yield self._tail

    def expire(self, until: int) -> None:
        """Let go of what opened before this time, a block at a time."""
        ends = [*self._starts[1:], *self._tail["opened"][:1].tolist()]
        for start in self._starts[: (count := bisect_right(ends, until))]:
            self._store.delete(self._key(start))
            self._cache.pop(start, None)
        del self._starts[:count]
        if not self._starts:
            self._tail = self._tail[self._tail["opened"].searchsorted(until) :]

    def save(self) -> None:
        """Stage the rest, for the store's next commit."""
        starts = np.array(self._starts, np.int64)
        self._store.put(self._prefix, pack({"starts": starts, "tail": self._tail}))

    def _block(self, start: int) -> tuple[Array, Array, Array]:
        self._cache[start] = block = self._cache.pop(start, None) or self._read(start)
        if len(self._cache) > _CACHED_BLOCKS:
            del self._cache[next(iter(self._cache))]
        return block

    def _read(self, start: int) -> tuple[Array, Array, Array]:
        if (value := self._store.get(self._key(start))) is None:
            raise OSError(f"the state in {self._store.path} is damaged: a block is missing")
        return _indexed(conform(unpack(value)[0]["entries"], self._record))

    def _key(self, start: int) -> bytes:
        return self._prefix + (start + 2**63).to_bytes(8, "big")


def _indexed(entries: Array) -> tuple[Array, Array, Array]:
    """The entries' names in rising order, the place of each, and the entries."""
    names = mix(entries["key"], entries["opened"])
    places = np.argsort(names)
    return names[places], places, entries
