"""The text that a category is learned and scored as.

It takes two steps. `text_of` writes a typed value as text, and `spelled` makes one text of all the
ways in which logs write the same value. The readers take both. A bidder takes only the first,
since the second is in each version's graph.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache

import numpy as np

LIST_ITEM = r"""[^,;|\s\[\]{}"'](?:[^,;|]*[^,;|\s\[\]{}"'])?"""
"""One value of a multi-valued field that is written as text, such as "a, b" or "['a', 'b']"."""
PADDING = " \t\r\n\xa0"
# Python, polars and ONNX Runtime each read these patterns alike.
WHOLE_WITH_ZEROS = r"-?[0-9]+\.0+"
ENDS_IN_ZERO = r"-?[0-9]+\.[0-9]*0"
WITHOUT_ZEROS = r"-?[0-9]+(?:\.[0-9]*[1-9])?"
"""The start of such a number that counts."""

_WORDS = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false", "-0": "0"}
_WORDS |= dict.fromkeys(["NULL", "null", "\\N", "None", "nan", "NaN", "<NA>"], "")
_EXACT_BELOW = 1e15  # a spreadsheet keeps 15 digits
_FLOAT32_EXACT_BELOW = 2**24


def text_of(value: object) -> str:
    """
    >>> text_of(4.0), text_of(True), text_of(1e19), text_of(Decimal("4.50")), text_of(b"\\xff")
    ('4', 'true', '1e+19', '4.5', 'ff')
    """
    exact_below = _FLOAT32_EXACT_BELOW if isinstance(value, np.float32) else _EXACT_BELOW
    if isinstance(value, np.generic):  # through text, so that float32's 0.1 stays 0.1
        value = float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        exact = abs(value) < exact_below  # any other is written as an id that was rounded
        return str(int(value)) if exact else np.format_float_scientific(value, trim="-")
    if isinstance(value, Decimal):
        return _without_zeros(format(value, "f"), ENDS_IN_ZERO)
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
        return value.hex()
    return str(value)


def spelled(text: str, missing: tuple[str, ...] = (), *, name: bool = False) -> str:
    """`missing` are the config's words for no value. In a `name`, 1.10 is not 1.1.

    >>> [spelled(text, ("n/a",)) for text in ("True", " a b ", "4.0", "1.10", "n/a", "NA", "007")]
    ['true', 'a b', '4', '1.1', '', 'NA', '007']
    """
    text = _without_zeros(text.strip(PADDING), WHOLE_WITH_ZEROS if name else ENDS_IN_ZERO)
    return synonyms(missing).get(text, text)


@lru_cache
def synonyms(missing: tuple[str, ...]) -> dict[str, str]:
    """The words that stand for another, once padding and zeros are gone."""
    words = [_without_zeros(word.strip(PADDING), ENDS_IN_ZERO) for word in missing]
    none = {_WORDS.get(word, word) for word in words}
    return {word: "" if to in none else to for word, to in _WORDS.items()} | dict.fromkeys(
        sorted(none - {""}), ""
    )


def missing_numbers(missing: Iterable[str]) -> list[float]:
    """Those of the config's words for no value that a numeric feature can hold, such as -1."""
    return [float(word) for word in missing if re.fullmatch(r"-?[0-9]{1,30}(\.[0-9]+)?", word)]


def _without_zeros(text: str, pattern: str) -> str:
    return text.rstrip("0").removesuffix(".") if re.fullmatch(pattern, text) else text
