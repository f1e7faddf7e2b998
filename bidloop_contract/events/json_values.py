"""Single JSON records: decoding one within the limits, and saying why one cannot be."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from bidloop_contract.limits import MAX_NESTING, MAX_RECORD_BYTES, TOO_DEEP, TOO_LONG

FORMAT = 1
"""The version of the records that our own producers write."""

JsonPath = tuple[str, ...]
Reshape = Callable[[dict[str, Any]], dict[str, Any]]
"""Rewrites a record before it is read. A ValueError says why it cannot."""

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


def decode_object(record: bytes) -> dict[str, Any]:
    """The record, or a ValueError that quotes none of it."""
    if problem := _beyond_limit(record):
        raise ValueError(problem)
    try:
        decoded = msgspec.json.decode(record)
    except (UnicodeError, msgspec.DecodeError) as error:
        hint = ". Write null for NaN" if re.search(rb": ?-?(NaN|Infinity)", record) else ""
        raise ValueError(f"the record {explain_json(error)}{hint}") from None
    if not isinstance(decoded, dict):
        raise ValueError("the record is not a JSON object")
    return decoded


def beyond_limits(records: Sequence[bytes]) -> dict[int, str]:
    """The records that are too long or too deep to be decoded, by their place."""
    sizes = np.fromiter(map(len, records), np.int64, len(records))
    opens = np.frombuffer(b"".join(records), np.uint8) | 0x20 == ord("{")  # or [
    brackets = np.diff(np.flatnonzero(opens).searchsorted(sizes.cumsum()), prepend=0)
    suspects = np.flatnonzero((sizes > MAX_RECORD_BYTES) | (brackets > MAX_NESTING)).tolist()
    return {at: problem for at in suspects if (problem := _beyond_limit(records[at]))}


def to_json(value: Any) -> bytes:
    """numpy's values are written as Python's, and whatever else JSON lacks as text."""
    return msgspec.json.encode(value, enc_hook=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # so that float32's 0.1 stays 0.1
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def explain_json(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "is not UTF-8"
    detail = str(error).removeprefix("JSON is malformed: ").partition(" - at `")[0]
    return f"is not valid JSON: {detail[0].lower()}{detail[1:]}"


def paths_of(column: str, feature: bool) -> list[JsonPath]:
    """Where a column may be: in `features`, under its dotted path, or under a key with dots."""
    paths = [tuple(column.split(".")), (column,)]
    if feature:
        paths.insert(0, ("features", column))
    return list(dict.fromkeys(paths))


def follow(value: Any, path: str) -> Any:
    """What lies at a dotted path within decoded JSON, or None. A number picks from a list.

    >>> follow({"imp": [{"id": "1"}]}, "imp.0.id")
    '1'
    """
    for key in path.split("."):
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def _beyond_limit(record: bytes) -> str | None:
    if len(record) > MAX_RECORD_BYTES:
        return TOO_LONG
    if record.count(b"{") + record.count(b"[") > MAX_NESTING and _nesting(record) > MAX_NESTING:
        return TOO_DEEP
    return None


def _nesting(record: bytes) -> int:
    chars = np.frombuffer(_STRING.sub(b"", record), np.uint8) | 0x20  # makes [ and ] into { and }
    steps = (chars == ord("{")).view(np.int8) - (chars == ord("}")).view(np.int8)
    return int(np.cumsum(steps[steps != 0], dtype=np.int32).max(initial=0))
