"""The values at given paths of JSON records.

msgspec decodes each record by itself, into structs that have only the wanted keys. That takes half
the time of decoding it into dicts. A number with a fraction or an exponent stays as it was
written. It comes as bytes, which tells it from a string.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import reduce
from operator import iadd
from typing import Any, NoReturn

import msgspec
from msgspec.structs import astuple

from bidloop_contract.events.json_values import JsonPath

OBJECTS = (msgspec.Struct, dict)
"""What a JSON object is decoded to."""

_NO_FIELD_NAME = re.compile(r'^\d+$|["\\\x00-\x1f]')  # an index, or a name that msgspec refuses


class PathDecoder:
    """
    >>> decoder = PathDecoder([("imp", "0", "floor"), ("id",)])
    >>> found = Found(decoder.decode([b'{"id": 7, "imp": [{"floor": 0.50}]}', b"{}"]))
    >>> found.at(("id",)), found.at(("imp", "0", "floor")), found.at(("site",))
    ([7, None], [b'0.50', None], ())
    """

    def __init__(self, paths: Collection[JsonPath]) -> None:
        self._decoder = msgspec.json.Decoder(_type_of(paths), float_hook=str.encode)

    def decode(self, records: Sequence[bytes]) -> list[Any]:
        """Each record's value, or None if it is not JSON in UTF-8."""
        decoded = []
        for record in records:
            try:  # as text, since msgspec does not check the UTF-8 of what it skips
                decoded.append(self._decoder.decode(record.decode()))
            except ValueError:
                decoded.append(_decode_unusual(record))
        return decoded


class Found:
    """What a batch of decoded records holds."""

    def __init__(self, records: Sequence[Any]) -> None:
        self._values: dict[JsonPath, Sequence[Any]] = {}
        self._keep((), records)

    def at(self, path: JsonPath) -> Sequence[Any]:
        """Each record's value or None. It is empty if no record has a value there."""
        parents = self.at(path[:-1]) if path else ()
        if path not in self._values:
            key, attribute = path[-1], _attribute(path[-1])
            self._keep(path, [_member(parent, key, attribute) for parent in parents])
        return self._values[path]

    def _keep(self, path: JsonPath, values: Sequence[Any]) -> None:
        given = bool(values) and (values[0] is not None or values.count(None) < len(values))
        self._values[path] = values if given else ()
        if given and isinstance(first := values[0], msgspec.Struct):
            with suppress(TypeError):  # if all are structs, they are taken apart at once
                members: list[Any] = reduce(iadd, map(astuple, values), [])
                keys = first.__struct_encode_fields__
                for at, key in enumerate(keys):
                    self._keep((*path, key), members[at :: len(keys)])


def _type_of(paths: Collection[JsonPath]) -> Any:
    """A struct with the paths' first keys, unless the whole value is wanted."""
    keys = list(dict.fromkeys(path[0] for path in paths if path))
    if () in paths or any(map(_NO_FIELD_NAME.search, keys)):
        return Any
    fields = [
        (_attribute(key), _type_of([path[1:] for path in paths if path[0] == key]), None)
        for key in keys
    ]
    names = {_attribute(key): key for key in keys}
    return msgspec.defstruct("Object", fields, rename=names, gc=False) | None


def _attribute(key: str) -> str:
    """A key can be any text, and a struct's attribute cannot."""
    return f"key_{key.encode().hex()}"


def _member(parent: Any, key: str, attribute: str) -> Any:
    if isinstance(parent, dict):
        return parent.get(key)
    if isinstance(parent, list):
        return parent[int(key)] if key.isdecimal() and int(key) < len(parent) else None
    return getattr(parent, attribute, None)


def _decode_unusual(record: bytes) -> Any:
    """What msgspec refuses may be JSON all the same: with a plain value where a path goes on, or
    with half a surrogate pair, as when JavaScript cuts an emoji in two."""
    try:
        return json.loads(record.decode(), parse_float=str.encode, parse_constant=_refuse)
    except ValueError:
        return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
