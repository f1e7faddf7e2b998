"""Finds the wanted values in JSON records, without making a Python object of any.

One pass checks a record's grammar and depth, and notes where the values at given paths lie. For a
24-field event that takes a fraction of what decoding it into objects and those into columns does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from streams.columns import Array
from streams.json_values import JsonPath
from streams.kernels import kernel, step
from streams.limits import MAX_NESTING

# What a value is. PLAIN: an integer, or a string without escapes. STRINGS: a list of such strings.
ABSENT, PLAIN, BOOLEAN, FLOAT, ESCAPED, STRINGS, NESTED = range(7)
# What became of a record.
GOOD, MALFORMED, DEEP, NOT_AN_OBJECT, ESCAPED_KEY = range(5)

# The columns of the table of nodes, which has a row for the record and for each step of a path.
_KEY, _KEY_END, _INDEX, _CHILD, _SIBLING = range(5)
_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _DOT, _ZERO, _U, _E = b'"\\,:-+.0ue'
_OBJECT, _LIST = b"{["
_CLOSER = 2  # how far } and ] are from { and [
_IS_ESCAPE = np.isin(np.arange(256), list(b'"\\/bfnrt'))
_IS_SPACE = np.isin(np.arange(256), list(b" \t\r\n"))
_IS_HEX = np.isin(np.arange(256), list(b"0123456789abcdefABCDEF"))
_WORDS = np.frombuffer(b"null true false ", np.uint8)


class Paths(NamedTuple):
    """The paths to look for, as arrays."""

    nodes: Array
    keys: Array
    choices: Array
    """For each column its nodes, the preferred first, padded with 0."""

    @classmethod
    def of(cls, columns: Sequence[Sequence[JsonPath]]) -> "Paths":
        numbers: dict[JsonPath, int] = {(): 0}
        nodes, keys = [[0, 0, -1, 0, 0]], bytearray(b" ")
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
                        nodes.append([len(keys), len(keys) + len(spelled), index, 0, 0])
                        keys += spelled
                        nodes[parent][_CHILD] = first = nodes[parent][_CHILD] or node
                        nodes[last_child.get(parent, node)][_SIBLING] = node
                        nodes[node][_SIBLING], last_child[parent] = first, node  # a ring
                choices[column, choice] = numbers[path]
        return cls(np.array(nodes, np.int32), np.frombuffer(bytes(keys), np.uint8), choices)


def scan(data: Array, ends: Array, paths: Paths, rewritten: bool) -> tuple[Array, Array, Array]:
    """Each record's fate, and by column and record each value's kind and its span in `data`.

    Each record ends with a zero byte, which is never valid JSON, so no loop needs another bound.
    `rewritten` says that keys are escaped only where they have to be.
    """
    fates = np.zeros(len(ends), np.int8)
    kinds = np.zeros((len(paths.choices), len(ends)), np.int8)
    spans = np.zeros((*kinds.shape, 2), np.int32)
    found, stack = (
        np.zeros((len(paths.nodes), 3), np.int32),
        np.zeros((MAX_NESTING + 1, 5), np.int64),
    )
    _scan(data, np.append(-1, ends), *paths, rewritten, found, stack, fates, kinds, spans)
    return fates, kinds, spans


def gather(data: Array, spans: Array) -> tuple[Array, Array]:
    """The text of these spans, end to end, as the offsets and bytes of an Arrow array."""
    spans = spans.reshape(-1, 2)
    offsets = np.zeros(len(spans) + 1, np.int64)
    np.cumsum(spans[:, 1] - spans[:, 0], out=offsets[1:])
    text = np.empty(offsets[-1], np.uint8)
    _copy(data, spans, text)
    return offsets, text


@kernel
def _copy(data: Array, spans: Array, text: Array) -> None:
    size = 0
    for cell in range(len(spans)):
        for at in range(spans[cell, 0], spans[cell, 1]):
            text[np.uint64(size)] = data[np.uint64(at)]
            size += 1


@kernel
def _scan(
    data: Array,
    ends: Array,
    nodes: Array,
    keys: Array,
    choices: Array,
    rewritten: bool,
    found: Array,
    stack: Array,
    fates: Array,
    kinds: Array,
    spans: Array,
) -> None:
    for record in range(len(fates)):
        for node in range(len(nodes)):
            found[node, 0] = ABSENT
        start, end = ends[record] + 1, ends[record + 1]
        fates[record] = _record(data, start, end, nodes, keys, found, stack, rewritten)
        for column in range(len(choices) if fates[record] == GOOD else 0):
            for choice in range(choices.shape[1]):
                node = choices[column, choice]
                if node and found[node, 0] != ABSENT:
                    kinds[column, record] = found[node, 0]
                    spans[column, record, 0] = found[node, 1]
                    spans[column, record, 1] = found[node, 2]
                    break


@step
def _record(
    data: Array,
    at: int,
    end: int,
    nodes: Array,
    keys: Array,
    found: Array,
    stack: Array,
    rewritten: bool,
) -> int:
    """Walk one record. The stack holds, for each open object or list: its node (-1 off the paths),
    its start, its kind so far, how many items it has had, and the child to try first."""
    depth, node, escaped_key = 0, 0, False
    at = _space(data, at)
    if data[at] != _OBJECT:
        return NOT_AN_OBJECT
    while True:
        start, char = at, data[at]
        opened = (char == _OBJECT) | (char == _LIST)
        if opened:
            if depth == MAX_NESTING:
                return DEEP
            depth += 1
            stack[depth, 0], stack[depth, 1], stack[depth, 3] = node, at, 0
            stack[depth, 2] = STRINGS if char == _LIST else NESTED
            stack[depth, 4] = nodes[node, _CHILD] if node >= 0 else 0
            stack[depth - 1, 2] = NESTED
            at += 1
        else:
            at, kind = _scalar(data, at)
            if at < 0:
                return MALFORMED
            bare = 1 if char == _QUOTE and kind == PLAIN else 0
            if not bare:
                stack[depth, 2] = NESTED
            if node > 0 and kind != ABSENT:
                found[node, 0], found[node, 1], found[node, 2] = kind, start + bare, at - bare
        at = _space(data, at)
        while data[at] == data[stack[depth, 1]] + _CLOSER:
            node = stack[depth, 0]
            if node > 0:
                found[node, 0], found[node, 1] = stack[depth, 2], stack[depth, 1]
                found[node, 2] = at + 1
            at, depth, opened = _space(data, at + 1), depth - 1, False
            if depth == 0:
                return MALFORMED if at != end else ESCAPED_KEY if escaped_key else GOOD
        if not opened:
            if data[at] != _COMMA:
                return MALFORMED
            at = _space(data, at + 1)
        key, key_end = at + 1, -1
        if data[stack[depth, 1]] == _OBJECT:
            if data[at] != _QUOTE:
                return MALFORMED
            at, kind = _string(data, at)
            if at < 0:
                return MALFORMED
            escaped_key |= kind == ESCAPED and stack[depth, 4] > 0 and not rewritten
            key_end, at = at - 1, _space(data, at)
            if data[at] != _COLON:
                return MALFORMED
            at = _space(data, at + 1)
        # Keys mostly come in one order, so the search starts after the last one found.
        node, child = -1, stack[depth, 4]
        while child:
            if key_end < 0:
                same = nodes[child, _INDEX] == stack[depth, 3]
            else:
                same = nodes[child, _KEY_END] - nodes[child, _KEY] == key_end - key
                for n in range(key_end - key if same else 0):
                    if data[np.uint64(key + n)] != keys[np.uint64(nodes[child, _KEY] + n)]:
                        same = False
                        break
            if same:
                node, stack[depth, 4] = child, nodes[child, _SIBLING]
                break
            child = nodes[child, _SIBLING]
            if child == stack[depth, 4]:
                break
        stack[depth, 3] += 1


@step
def _space(data: Array, at: int) -> int:
    while _IS_SPACE[data[np.uint64(at)]]:
        at += 1
    return at


@step
def _string(data: Array, at: int) -> tuple[int, int]:
    """Where the string that opens here ends, or -1, and its kind."""
    kind = PLAIN
    while True:
        at += 1
        char = data[np.uint64(at)]
        if char == _QUOTE:
            return at + 1, kind
        if char < 32:
            return -1, kind
        if char == _BACKSLASH:
            at, kind = at + 1, ESCAPED
            if data[at] == _U:
                for _ in range(4):
                    at += 1
                    if not _IS_HEX[data[at]]:
                        return -1, kind
            elif not _IS_ESCAPE[data[at]]:
                return -1, kind


@step
def _scalar(data: Array, at: int) -> tuple[int, int]:
    """Where the value that starts here ends, or -1, and its kind."""
    if data[at] == _QUOTE:
        return _string(data, at)
    for word in range(0, 15, 5):
        if data[at] == _WORDS[word]:
            letter = word
            while not _IS_SPACE[_WORDS[letter]]:
                if data[at] != _WORDS[letter]:
                    return -1, ABSENT
                at, letter = at + 1, letter + 1
            return at, BOOLEAN if word else ABSENT
    negative, kind = data[at] == _MINUS, PLAIN
    at += negative
    if data[at] == _ZERO:
        at, kind = at + 1, FLOAT if negative else PLAIN
    else:
        at = _digits(data, at)
    if at >= 0 and data[at] == _DOT:
        at, kind = _digits(data, at + 1), FLOAT
    if at >= 0 and data[at] | 32 == _E:
        signed = (data[at + 1] == _PLUS) | (data[at + 1] == _MINUS)
        at, kind = _digits(data, at + 1 + signed), FLOAT
    return at, kind


@step
def _digits(data: Array, start: int) -> int:
    at = start
    while _ZERO <= data[at] <= _ZERO + 9:
        at += 1
    return at if at > start else -1
