"""The types of arrays, and the one binary format that they are stored and sent in."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Bools = npt.NDArray[np.bool_]
Int8s = npt.NDArray[np.int8]
Int32s = npt.NDArray[np.int32]
Int64s = npt.NDArray[np.int64]
UInt8s = npt.NDArray[np.uint8]
UInt32s = npt.NDArray[np.uint32]
UInt64s = npt.NDArray[np.uint64]
Float32s = npt.NDArray[np.float32]
Float64s = npt.NDArray[np.float64]
Records = npt.NDArray[np.void]
ByteStrings = npt.NDArray[np.bytes_]

_ALIGNMENT = 8


def pack(arrays: Mapping[str, Array], facts: Any = None) -> bytes:
    """Named arrays and any JSON beside them, as bytes.

    The layout is a 4-byte little-endian length, a JSON header with each array's name, type and
    shape, and then the arrays, each padded to 8 bytes. The type of records names their columns.

    >>> arrays, facts = unpack(pack({"due": np.arange(3)}, {"clock": 7}))
    >>> arrays["due"].tolist(), facts
    ([0, 1, 2], {'clock': 7})
    """
    layout = [(name, _spelled(array.dtype), array.shape) for name, array in arrays.items()]
    header = json.dumps({"arrays": layout, "facts": facts}).encode()
    header += b" " * (-(len(header) + 4) % _ALIGNMENT)
    parts: list[Any] = [len(header).to_bytes(4, "little"), header]
    for array in (array for array in arrays.values() if array.nbytes):
        parts += [np.ascontiguousarray(whole(array)).reshape(-1), bytes(-array.nbytes % _ALIGNMENT)]
    return b"".join(parts)


def unpack(data: bytes | bytearray | memoryview) -> tuple[dict[str, Array], Any]:
    """The arrays (views of `data`) and the JSON that `pack` was given."""
    offset = 4 + int.from_bytes(data[:4], "little")
    header = json.loads(bytes(data[4:offset]))
    arrays = {}
    for name, type_name, shape in header["arrays"]:
        dtype = _read_type(type_name)
        count = math.prod(shape)
        array = (
            np.frombuffer(data, dtype, count, offset) if dtype.itemsize else np.empty(count, dtype)
        )
        arrays[name] = array.reshape(shape)
        offset += array.nbytes + -array.nbytes % _ALIGNMENT
    return arrays, header["facts"]


def whole(array: Array) -> Array:
    """Records as plain bytes, which numpy copies twenty times as fast as column by column."""
    return array.view(f"V{array.itemsize}") if array.dtype.names and array.itemsize else array


@lru_cache
def _spelled(dtype: np.dtype[Any]) -> str:
    return dtype.str if dtype.names is None else json.dumps(_described(dtype))


def _described(dtype: np.dtype[Any]) -> Any:
    """In a form that numpy reads back."""
    if dtype.fields is None:
        return f"{dtype.shape}{dtype.base.str}" if dtype.shape else dtype.str
    return {
        "names": list(dtype.fields),
        "formats": [_described(column[0]) for column in dtype.fields.values()],
        "offsets": [column[1] for column in dtype.fields.values()],
        "itemsize": dtype.itemsize,
    }


@lru_cache
def _read_type(spelled: str) -> np.dtype[Any]:
    dtype = np.dtype(json.loads(spelled) if spelled[:1] == "{" else spelled)
    if dtype.hasobject or dtype.kind not in "biufSV":  # nothing that we read may be unpickled
        raise ValueError(f"the type {spelled} is never stored")
    return dtype
