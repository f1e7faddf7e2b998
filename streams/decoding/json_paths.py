"""The values at given paths of JSON records.

msgspec decodes each record by itself, into structs that have only the wanted keys. That takes half
the time of decoding it into dicts. A number with a fraction or an exponent stays as it was
written. It comes as bytes, which tells it from a string.

A key may be spelled in another way than its path, as a file's column may. So a record with a key
that the structs have never met is decoded into dicts, where such keys can be compared.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import iadd
from typing import Any, NoReturn

import msgspec
from msgspec.structs import astuple

from bidloop_contract.events.json_values import JsonPath
from streams.decoding.names import plain

OBJECTS = (msgspec.Struct, dict)
"""What a JSON object is decoded to."""

TYPED_SLOTS = ("string_value", "int_value", "double_value", "float_value")

# An index, or a name that msgspec refuses.
_NO_FIELD_NAME = re.compile(r'^\d+$|["\\\x00-\x1f\ud800-\udfff]')
_KEY, _PAIR = {"key"}, {"key", "value"}
_LEARNED_FROM = 20
_MOST_UNWANTED = 500
_ANY = msgspec.json.Decoder(float_hook=str.encode)


class PathDecoder:
    """
    >>> decoder = PathDecoder([("imp", "0", "floor"), ("id",)])
    >>> found = Found(decoder.decode([b'{"id": 7, "imp": [{"floor": 0.50}]}', b"{}"]))
    >>> found.at(("id",)), found.at(("imp", "0", "floor")), found.at(("site",))
    ([7, None], [b'0.50', None], ())
    """

    def __init__(self, paths: Collection[JsonPath]) -> None:
        self._paths = paths
        self._unwanted: set[JsonPath] = set()
        self._decoder = self._new_decoder()

    def decode(self, records: Sequence[bytes]) -> list[Any]:
        """Each record's value, or None if it is not JSON in UTF-8."""
        decoded, unusual = [], []
        for record in records:
            try:  # as text, since msgspec does not check the UTF-8 of what it skips
                decoded.append(self._decoder.decode(record.decode()))
            except ValueError:
                decoded.append(_decode_unusual(record))
                unusual.append(decoded[-1])
        met = self._unwanted | {
            path for value in unusual[:_LEARNED_FROM] for path in _unwanted(value, self._paths)
        }
        if len(self._unwanted) < len(met) <= _MOST_UNWANTED:
            self._unwanted = met
            self._decoder = self._new_decoder()
        return decoded

    def _new_decoder(self) -> msgspec.json.Decoder[Any]:
        return msgspec.json.Decoder(_type_of(self._paths, self._unwanted), float_hook=str.encode)


class Found:
    """What a batch of decoded records holds."""

    def __init__(self, records: Sequence[Any]) -> None:
        self._values: dict[JsonPath, Sequence[Any]] = {}
        self._keep((), records)

    def at(self, path: JsonPath) -> Sequence[Any]:
        """Each record's value or None. It is empty if no record has a value there."""
        parents = self.at(path[:-1]) if path else ()
        if path not in self._values:
            self._keep(path, _members(parents, path[-1]))
        return self._values[path]

    def _keep(self, path: JsonPath, values: Sequence[Any]) -> None:
        given = bool(values) and (values[0] is not None or values.count(None) < len(values))
        self._values[path] = values if given else ()
        if given and isinstance(first := values[0], msgspec.Struct):
            with suppress(TypeError):  # if all are structs, they are taken apart at once
                members: list[Any] = reduce(iadd, map(astuple, values), [])
                keys = first.__struct_encode_fields__
                for at, key in enumerate(keys):
                    if first.__struct_fields__[at].startswith("key_"):
                        self._keep((*path, key), members[at :: len(keys)])


def _type_of(paths: Collection[JsonPath], unwanted: Collection[JsonPath]) -> Any:
    """A struct with the paths' first keys, unless the whole value is wanted."""
    keys = list(dict.fromkeys(path[0] for path in paths if path))
    if () in paths or any(map(_NO_FIELD_NAME.search, keys)):
        return Any
    types = {_attribute(key): _type_of(_below(paths, key), _below(unwanted, key)) for key in keys}
    names = {_attribute(key): key for key in keys}
    for at, key in enumerate(sorted(path[0] for path in unwanted if len(path) == 1)):
        types[f"unwanted_{at}"], names[f"unwanted_{at}"] = msgspec.Raw, key
    fields = [(attribute, kind, None) for attribute, kind in types.items()]
    options: dict[str, Any] = {"rename": names, "gc": False, "forbid_unknown_fields": True}
    return msgspec.defstruct("Object", fields, **options) | None


def _below(paths: Collection[JsonPath], key: str) -> list[JsonPath]:
    return [path[1:] for path in paths if path[0] == key]


def _unwanted(value: Any, paths: Collection[JsonPath]) -> Iterator[JsonPath]:
    """The keys that are none of the paths' keys, however they are spelled."""
    if isinstance(value, dict) and () not in paths:
        wanted = {plain(path[0]) for path in paths}
        for key, member in value.items():
            if below := _below(paths, key):
                yield from ((key, *path) for path in _unwanted(member, below))
            elif plain(key) not in wanted and not _NO_FIELD_NAME.search(key):
                yield (key,)


def _attribute(key: str) -> str:
    """A key can be any text, and a struct's attribute cannot."""
    return f"key_{key.encode().hex()}"


def _members(parents: Sequence[Any], key: str) -> list[Any]:
    """An exact key beats one that is spelled in another way."""
    keys = set().union(*(parent for parent in parents if isinstance(parent, dict)))
    alike, attribute = (
        sorted(k for k in keys if k != key and plain(k) == plain(key)),
        _attribute(key),
    )

    def member(parent: Any) -> Any:
        if isinstance(parent, dict):
            return parent.get(
                key if key in parent else next((k for k in alike if k in parent), key)
            )
        return (
            _in_list(parent, key) if isinstance(parent, list) else getattr(parent, attribute, None)
        )

    return list(map(member, parents))


def _in_list(items: list[Any], key: str) -> Any:
    if (parameters := as_parameters(items)) is not None:
        return parameters.get(key)
    return items[int(key)] if key.isdecimal() and int(key) < len(items) else None


def as_parameters(items: list[Any]) -> dict[str, Any] | None:
    """A list of keys and values as a dict. GA4 has a slot for each type, and fills one.

    >>> as_parameters([{"key": "page", "value": {"string_value": None, "int_value": 3}}])
    {'page': 3}
    """
    if not items or not all(
        isinstance(item, dict) and _KEY <= item.keys() <= _PAIR for item in items
    ):
        return None
    parameters = {}
    for item in reversed(items):  # the first of a key counts
        value = item.get("value")
        if isinstance(value, dict) and not value.keys().isdisjoint(TYPED_SLOTS):
            value = next((value[s] for s in TYPED_SLOTS if value.get(s) is not None), None)
        parameters[str(item.get("key"))] = value
    return parameters


def _decode_unusual(record: bytes) -> Any:
    """What msgspec refuses may be JSON all the same: with a plain value where a path goes on, or
    with half a surrogate pair, as when JavaScript cuts an emoji in two."""
    with suppress(ValueError):
        return _ANY.decode(record.decode())
    try:
        return json.loads(record.decode(), parse_float=str.encode, parse_constant=_refuse)
    except ValueError:
        return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
