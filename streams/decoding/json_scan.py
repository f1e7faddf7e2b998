"""Finds the wanted values in JSON records, without making a Python object of any.

One pass checks a record's grammar and depth, and notes where the values at given paths lie. For a
24-field event that takes a fraction of what decoding it into objects and those into columns does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.events.json_values import JsonPath
from bidloop_contract.limits import MAX_NESTING
from streams.decoding.json_tokens import (
    ABSENT,
    ESCAPED,
    NESTED,
    PLAIN,
    QUOTE,
    SPACE,
    STRINGS,
    after_scalar,
    after_space,
    after_string,
)
from streams.decoding.text_views import put_view
from streams.kafka.records import Values
from streams.kernels import kernel, step
from streams.raw_bytes import SPAN, address_of, byte_at, fetch, unlike_at

# What became of a record.
GOOD, MALFORMED, DEEP, NOT_AN_OBJECT, ESCAPED_KEY = range(5)

# The columns of the table of nodes, which has a row for the record and for each step of a path.
# _NEXT is the key that last came after this one, and _BITS has one for each byte of `"key":`.
_KEY, _KEY_END, _INDEX, _CHILD, _SIBLING, _NEXT, _BITS, _KIND, _START, _STOP = range(10)
_COMMA, _COLON, _OBJECT, _LIST = b",:{["
_CLOSER = 2  # how far } and ] are from { and [


class Paths(NamedTuple):
    """The paths to look for, as arrays."""

    nodes: Array
    keys: Array
    choices: Array
    """For each column its nodes, the preferred first, padded with 0."""

    @classmethod
    def of(cls, columns: Sequence[Sequence[JsonPath]]) -> "Paths":
        numbers: dict[JsonPath, int] = {(): 0}
        nodes, keys = [[0, 0, -1, *[0] * 7]], bytearray()
        choices = np.zeros((len(columns), max(map(len, columns), default=0)), np.int32)
        last_child: dict[int, int] = {}
        for column, paths in enumerate(columns):
            for choice, path in enumerate(paths):
                for depth, key in enumerate(path):
                    if path[: depth + 1] not in numbers:
                        parent = numbers[path[:depth]]
                        node = numbers[path[: depth + 1]] = len(nodes)
                        spelled = msgspec.json.encode(key)[1:-1]
                        index = int(key) if key.isdecimal() and len(key) < 7 else -1
                        quick = len(spelled) + 3 <= SPAN and b"\\" not in spelled
                        bits, at = (1 << len(spelled) + 3) - 1 if quick else 0, len(keys) + 1
                        nodes.append([at, at + len(spelled), index, 0, 0, 0, bits, 0, 0, 0])
                        keys += b'"%b":' % spelled
                        nodes[parent][_CHILD] = first = nodes[parent][_CHILD] or node
                        nodes[last_child.get(parent, node)][_SIBLING] = node
                        nodes[node][_SIBLING], last_child[parent] = first, node  # a ring
                choices[column, choice] = numbers[path]
        padded = np.frombuffer(bytes(keys) + bytes(SPAN), np.uint8)
        return cls(np.array(nodes, np.int64), padded, choices)


def scan(records: Values, paths: Paths, rewritten: bool) -> tuple[Array, Array, Array]:
    """Each record's fate, and by column and record each value's kind and its view of the data.

    `rewritten` says that keys are escaped only where they have to be.
    """
    fates = np.zeros(len(records), np.int8)
    kinds = np.zeros((len(paths.choices), len(records)), np.int8)
    views, stack = np.zeros((kinds.size, 2), np.int64), np.zeros((MAX_NESTING + 1, 6), np.int64)
    spans = np.ascontiguousarray(records.starts), np.ascontiguousarray(records.sizes)
    sought = paths.nodes.copy(), paths.keys, paths.choices
    _scan(records.data, *spans, *sought, rewritten, stack, fates, kinds, views)
    return fates, kinds, views.reshape(*kinds.shape, 2)


@kernel
def _scan(
    data: Array,
    starts: Array,
    sizes: Array,
    nodes: Array,
    keys: Array,
    choices: Array,
    rewritten: bool,
    stack: Array,
    fates: Array,
    kinds: Array,
    views: Array,
) -> None:
    base = address_of(data)
    for record in range(len(fates)):
        for node in range(len(nodes)):
            nodes[node, _KIND] = ABSENT
        start = base + starts[record]
        fate = _record(start, start + sizes[record], nodes, address_of(keys), stack, rewritten)
        fates[record] = fate
        for column in range(len(choices) if fate == GOOD else 0):
            for choice in range(choices.shape[1]):
                found = nodes[np.uint64(choices[column, choice])]
                if found[_KIND] != ABSENT:
                    kinds[column, record], at = found[_KIND], found[_START]
                    put_view(views, column * len(fates) + record, at, found[_STOP] - at, at - base)
                    break


@step
def _record(at: int, end: int, nodes: Array, keys: int, stack: Array, rewritten: bool) -> int:
    """Walk one record. The stack holds, for each open object or list: its node (-1 off the paths),
    its start, its kind so far, how many items it has had, the child to try first, and the last
    child that it had."""
    depth, node, escaped_key = np.uint64(0), 0, False
    at, one = after_space(at), np.uint64(1)
    if byte_at(at) != _OBJECT:
        return NOT_AN_OBJECT
    while True:
        start, char = at, byte_at(at)
        opened = (char == _OBJECT) | (char == _LIST)
        if opened:
            if depth == MAX_NESTING:
                return DEEP
            stack[depth, 2], depth = NESTED, depth + one
            stack[depth, 0], stack[depth, 1], stack[depth, 3], stack[depth, 5] = node, at, 0, 0
            stack[depth, 2] = STRINGS if char == _LIST else NESTED
            stack[depth, 4] = nodes[node, _CHILD] if node >= 0 else 0
            at += 1
        else:
            at, kind = after_scalar(at)
            if at < 0:
                return MALFORMED
            bare = 1 if char == QUOTE and kind == PLAIN else 0
            if not bare:
                stack[depth, 2] = NESTED
            if node > 0 and kind != ABSENT:
                _note(nodes, node, kind, start + bare, at - bare)
            if stack[depth, 5]:
                at, stack[depth, 5] = _expected_members(at, nodes, keys, stack[depth, 5])
        at = after_space(at)
        while byte_at(at) == byte_at(stack[depth, 1]) + _CLOSER:
            if stack[depth, 0] > 0:
                _note(nodes, stack[depth, 0], stack[depth, 2], stack[depth, 1], at + 1)
            at, depth, opened = after_space(at + 1), depth - one, False
            if depth == 0:
                return MALFORMED if at != end else ESCAPED_KEY if escaped_key else GOOD
        if not opened:
            if byte_at(at) != _COMMA:
                return MALFORMED
            at = after_space(at + 1)
        key, key_end = at + 1, -1
        if byte_at(stack[depth, 1]) == _OBJECT:
            if byte_at(at) != QUOTE:
                return MALFORMED
            at, kind = after_string(at)
            if at < 0:
                return MALFORMED
            escaped_key |= kind == ESCAPED and stack[depth, 4] > 0 and not rewritten
            key_end, at = at - 1, after_space(at)
            if byte_at(at) != _COLON:
                return MALFORMED
            at = after_space(at + 1)
        node = _child(nodes, keys, stack[depth, 4], key, key_end, stack[depth, 3])
        stack[depth, 3] += 1
        if node > 0:
            stack[depth, 4] = nodes[node, _SIBLING]
            if key_end >= 0:
                nodes[stack[depth, 5], _NEXT], stack[depth, 5] = node, node


@step
def _expected_members(at: int, nodes: Array, keys: int, last: int) -> tuple[int, int]:
    """Take members for as long as they are plain strings under the key that came next last time,
    which is nearly all of most records. Returns where that ends, and the last one's node."""
    while byte_at(at) == _COMMA:
        node = np.uint64(nodes[np.uint64(last), _NEXT])
        key, bits = at + 1 + (byte_at(at + 1) == SPACE), nodes[node, _BITS]
        if not bits or unlike_at(key, keys + nodes[node, _KEY] - 1) & bits:
            break
        start = key + 3 + nodes[node, _KEY_END] - nodes[node, _KEY]
        start += byte_at(start) == SPACE
        fetch(start + 2048)
        if byte_at(start) != QUOTE:
            break
        stop, kind = after_string(start)
        if stop < 0 or kind != PLAIN:
            break
        _note(nodes, node, PLAIN, start + 1, stop - 1)
        at, last = stop, np.int64(node)  # type: ignore[assignment]
    return at, last


@step
def _child(nodes: Array, keys: int, first: int, key: int, key_end: int, index: int) -> int:
    """The node of a key, or without one of a list's index, or -1. The search starts at `first`."""
    child = first
    while child:
        own = nodes[np.uint64(child)]
        same = own[_INDEX] == index if key_end < 0 else own[_KEY_END] - own[_KEY] == key_end - key
        for n in range(key_end - key if same else 0):
            if byte_at(key + n) != byte_at(keys + own[_KEY] + n):
                same = False
                break
        if same:
            return child
        child = own[_SIBLING] if own[_SIBLING] != first else 0
    return -1


@step
def _note(nodes: Array, node: Any, kind: int, start: int, stop: int) -> None:
    row = np.uint64(node)
    nodes[row, _KIND], nodes[row, _START], nodes[row, _STOP] = kind, start, stop
