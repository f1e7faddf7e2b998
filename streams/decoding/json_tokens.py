"""The steps of a kernel over single JSON values. They go by address.

A record ends with a zero byte, which is never valid JSON, so no loop needs another bound. The
buffer is padded for the reads beyond that.
"""

import numpy as np

from streams.kernels import step
from streams.raw_bytes import SPAN, byte_at, equal_at, first_bit, four_at, outside_at

# What a value is. PLAIN: an integer, or a string without escapes. STRINGS: a list of such strings.
ABSENT, PLAIN, BOOLEAN, FLOAT, ESCAPED, STRINGS, NESTED = range(7)

QUOTE, _BACKSLASH, _MINUS, _PLUS, _DOT, _ZERO, _U, _E, SPACE = b'"\\-+.0ue '
_NULL, _TRUE, _FALS = np.frombuffer(b"nulltruefals", "<u4").tolist()
_IS_ESCAPE = np.isin(np.arange(256), list(b'"\\/bfnrt'))
_IS_SPACE = np.isin(np.arange(256), list(b" \t\r\n"))
_IS_HEX = np.isin(np.arange(256), list(b"0123456789abcdefABCDEF"))


@step
def after_space(at: int) -> int:
    while _IS_SPACE[np.uint64(byte_at(at))]:
        at += 1
    return at


@step
def after_scalar(at: int) -> tuple[int, int]:
    """Where the value that starts here ends, or -1, and its kind."""
    if byte_at(at) == QUOTE:
        return after_string(at)
    if four_at(at) == _NULL or four_at(at) == _TRUE:
        return at + 4, ABSENT if four_at(at) == _NULL else BOOLEAN
    if four_at(at) == _FALS and byte_at(at + 4) == _E:
        return at + 5, BOOLEAN
    negative, kind = byte_at(at) == _MINUS, PLAIN
    at += negative
    if byte_at(at) == _ZERO:
        at, kind = at + 1, FLOAT if negative else PLAIN
    else:
        at = _after_digits(at)
    if at >= 0 and byte_at(at) == _DOT:
        at, kind = _after_digits(at + 1), FLOAT
    if at >= 0 and byte_at(at) | 32 == _E:
        signed = (byte_at(at + 1) == _PLUS) | (byte_at(at + 1) == _MINUS)
        at, kind = _after_digits(at + 1 + signed), FLOAT
    return at, kind


@step
def after_string(at: int) -> tuple[int, int]:
    """Where the string that opens here ends, or -1, and its kind."""
    kind, at = PLAIN, at + 1
    while at >= 0:
        stops = equal_at(at, QUOTE) | equal_at(at, _BACKSLASH) | outside_at(at, SPACE)
        if not stops:
            at += SPAN
            continue
        at += first_bit(stops)
        if byte_at(at) == QUOTE:
            return at + 1, kind
        if byte_at(at) == _BACKSLASH:
            at, kind = _after_escape(at + 1), ESCAPED
        else:
            at = _after_letter(at)
    return -1, kind


@step
def _after_escape(at: int) -> int:
    if byte_at(at) != _U:
        return at + 1 if _IS_ESCAPE[byte_at(at)] else -1
    for digit in range(1, 5):
        if not _IS_HEX[byte_at(at + digit)]:
            return -1
    return at + 5


@step
def _after_letter(at: int) -> int:
    """One of several bytes in UTF-8: in its shortest form, no surrogate, and within Unicode."""
    first, second = byte_at(at), byte_at(at + 1)
    size = 2 if first < 0xE0 else 3 if first < 0xF0 else 4
    low = 0xA0 if first == 0xE0 else 0x90 if first == 0xF0 else 0x80
    high = 0x9F if first == 0xED else 0x8F if first == 0xF4 else 0xBF
    sound = 0xC2 <= first <= 0xF4 and low <= second <= high
    for later in range(2, size):
        sound &= byte_at(at + later) & 0xC0 == 0x80
    return at + size if sound else -1


@step
def _after_digits(start: int) -> int:
    at = start
    while _ZERO <= byte_at(at) <= _ZERO + 9:
        at += 1
    return at if at > start else -1
