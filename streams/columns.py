"""Rows held as numpy columns, and the one binary format that arrays are stored and sent in."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

_ALIGNMENT = 8
_ARRAY = "\0array"
_PLAIN_KINDS = "biufS"  # never objects: nothing that we read may be unpickled


def pack(arrays: Mapping[str, Array], facts: Any = None) -> bytes:
    """Named arrays and any JSON beside them, as bytes.

    The layout is a 4-byte little-endian length, a JSON header with each array's name, type and
    shape, and then the arrays, each padded to 8 bytes.

    >>> arrays, facts = unpack(pack({"due": np.arange(3)}, {"clock": 7}))
    >>> arrays["due"].tolist(), facts
    ([0, 1, 2], {'clock': 7})
    """
    layout = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    header = json.dumps({"arrays": layout, "facts": facts}).encode()
    header += b" " * (-(len(header) + 4) % _ALIGNMENT)
    parts: list[Any] = [len(header).to_bytes(4, "little"), header]
    for array in arrays.values():
        parts += [np.ascontiguousarray(array).reshape(-1), bytes(-array.nbytes % _ALIGNMENT)]
    return b"".join(parts)


def unpack(data: bytes) -> tuple[dict[str, Array], Any]:
    """The arrays (read-only views of `data`) and the JSON that `pack` was given."""
    offset = 4 + int.from_bytes(data[:4], "little")
    header = json.loads(data[4:offset])
    arrays = {}
    for name, type_name, shape in header["arrays"]:
        dtype = np.dtype(type_name)
        if dtype.kind not in _PLAIN_KINDS:
            raise ValueError(f"array {name!r} has the type {type_name}, which is never stored")
        arrays[name] = array = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        offset += array.nbytes + -array.nbytes % _ALIGNMENT
    return arrays, header["facts"]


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
        return type(self)(**{name: array.take(rows, axis=0) for name, array in vars(self).items()})

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """One or more batches, end to end."""
        filled = [part for part in parts if len(part)] or parts[:1]
        if len(filled) == 1:
            return filled[0]
        return cls(
            **{name: np.concatenate([vars(p)[name] for p in filled]) for name in vars(filled[0])}
        )

    def to_bytes(self) -> bytes:
        return pack(self.arrays())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        # Copied, since a numba kernel would be compiled a second time for read-only arrays.
        return cls(**{name: array.copy() for name, array in unpack(data)[0].items()})
