"""Rows held as numpy columns, and trees of arrays as bytes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bidloop_contract.arrays import Array, pack, unpack
from streams.named_columns import concatenate, conform, taken

_ARRAY = "\0array"


def pack_tree(tree: Mapping[str, Any]) -> bytes:
    """Nested dicts whose leaves are arrays or JSON, as bytes.

    >>> unpack_tree(pack_tree({"head": {"weights": np.ones(2), "steps": 5}}))
    {'head': {'weights': array([1., 1.]), 'steps': 5}}
    """
    arrays: dict[str, Array] = {}

    def name_array(array: Array) -> dict[str, str]:
        arrays[name := str(len(arrays))] = array
        return {_ARRAY: name}

    return pack(arrays, json.dumps(tree, default=name_array))


def unpack_tree(data: bytes) -> Any:
    arrays, text = unpack(data)
    return json.loads(
        text, object_hook=lambda node: arrays[node[_ARRAY]].copy() if _ARRAY in node else node
    )


def order_of(times: Array, *tie_breakers: Array) -> Array:
    """The stable order by time, then by each of the others.

    Rows come nearly in order of time, which is quick to sort. So only ties are sorted by the rest.

    >>> order_of(np.array([5, 5, 5, 2]), np.array([1, 0, 0, 9]), np.array([b"a", b"c", b"b", b"d"]))
    array([3, 2, 1, 0])
    """
    order = np.argsort(times, kind="stable")
    tied = np.zeros(len(order), np.bool_)
    tied[1:] = np.diff(times[order]) == 0
    tied[:-1] |= tied[1:]
    rows = order[tied]
    order[tied] = rows[np.lexsort([key[rows] for key in (*tie_breakers[::-1], times)])]
    return order


@dataclass(frozen=True)
class Columns:
    """Base of a dataclass whose fields are all arrays with one row per item."""

    def arrays(self) -> dict[str, Array]:
        return dict(vars(self))

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: slice | Array) -> Self:
        """The rows chosen by a slice, a mask or positions."""
        if isinstance(rows, slice):
            return type(self)(**{name: array[rows] for name, array in vars(self).items()})
        if rows.dtype == np.bool_:
            rows = np.flatnonzero(rows)
        return type(self)(**{name: taken(array, rows) for name, array in vars(self).items()})

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """One or more batches, end to end."""
        filled = [part for part in parts if len(part)] or parts[:1]
        if len(filled) == 1:
            return filled[0]
        return cls(
            **{name: concatenate([vars(p)[name] for p in filled]) for name in vars(filled[0])}
        )

    def like(self, other: Self) -> Self:
        """The same rows, whose records have just the columns that the other's have."""
        records = {name: a.dtype for name, a in vars(other).items() if a.dtype.names is not None}
        return replace(self, **{n: conform(vars(self)[n], dtype) for n, dtype in records.items()})

    def to_bytes(self) -> bytes:
        return pack(self.arrays())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        # Writable, since a numba kernel would be compiled a second time for read-only arrays.
        return cls(**unpack(bytearray(data))[0])
