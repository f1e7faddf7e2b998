"""A run: evicted rows in the order of their keys. It never changes once it is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from bidloop_contract.arrays import Array, Int32s, Records, UInt64s, pack, unpack
from streams.named_columns import concatenate, taken

FACTS = np.dtype([("sweep", "<i4"), ("sightings", "<f4"), ("worth", "<f4")])
"""`sweep` is how many sweeps there had been when the value was last seen."""


class Part(NamedTuple):
    """Some weights of one head, for the values that it has learned."""

    at: Int32s
    """Rising: their places in the run."""
    rows: Array


@dataclass(frozen=True)
class Run:
    keys: UInt64s
    facts: Records
    parts: Mapping[str, Part]

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, places: Array) -> Self:
        """The values at these rising places."""
        parts = {}
        for name, part in self.parts.items():
            found, rows = matches(part.at, places.astype(np.int32))
            if len(found):
                parts[name] = Part(found.astype(np.int32), part.rows.take(rows, axis=0))
        return type(self)(self.keys[places], taken(self.facts, places), parts)

    @classmethod
    def merged(cls, runs: Sequence[Self]) -> Self:
        """Of a key that several have, the last run's row counts."""
        if len(runs) == 1:
            return runs[0]
        keys = np.concatenate([np.empty(0, np.uint64), *(run.keys for run in runs)])
        order = np.argsort(keys, kind="stable")
        order = order[np.diff(keys[order], append=np.uint64(0)) != 0]
        places = np.full(len(keys), -1, np.int32)
        places[order] = np.arange(len(order))
        starts, parts = np.cumsum([0, *map(len, runs)]), {}
        for name in sorted({name for run in runs for name in run.parts}):
            own = [
                (n, r.parts[name]) for n, r in zip(starts, runs, strict=False) if name in r.parts
            ]
            at = places[np.concatenate([start + part.at for start, part in own])]
            kept = np.argsort(at, kind="stable")[np.count_nonzero(at < 0) :]
            parts[name] = Part(at[kept], np.concatenate([p.rows for _, p in own]).take(kept, 0))
        facts = concatenate([np.empty(0, FACTS), *(run.facts for run in runs)])
        return cls(keys[order], taken(facts, order), parts)

    def to_bytes(self, note: Any = None) -> bytes:
        arrays: dict[str, Array] = {"keys": self.keys, "facts": self.facts}
        for name, part in self.parts.items():
            arrays |= {f"{name}/at": part.at, f"{name}/rows": part.rows}
        return pack(arrays, {"parts": list(self.parts), "note": note})

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> Self:
        arrays, stated = unpack(data)
        parts = {n: Part(arrays[f"{n}/at"], arrays[f"{n}/rows"]) for n in stated["parts"]}
        return cls(arrays["keys"], arrays["facts"], parts)


def matches(rising: Array, wanted: Array) -> tuple[Array, Array]:
    """Which of the `wanted` are among the `rising`, and where.

    >>> matches(np.array([2, 5, 7]), np.array([1, 5, 7, 9]))
    (array([1, 2]), array([1, 2]))
    """
    places = rising.searchsorted(wanted)
    found = np.flatnonzero(rising.take(places, mode="clip") == wanted if len(rising) else [])
    return found, places[found]
