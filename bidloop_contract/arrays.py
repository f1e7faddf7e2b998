"""The one binary format that arrays are stored and sent in."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

_ALIGNMENT = 8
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
