"""The text that a feature's value is hashed as. Log readers and bidders must agree on it."""

import numpy as np

LIST_ITEM = r"""[^,;|\s\[\]{}"'](?:[^,;|]*[^,;|\s\[\]{}"'])?"""
"""One value of a multi-valued field that is written as text, such as "a, b" or "['a', 'b']"."""
NO_ID = (
    r"^(?i:\s*|null|none|nan|n/a|#n/a|undefined|\\n|0{8}(?:-0{4}){3}-0{12}"
    r"|\$?\{+[\w.:-]*[g-z_][\w.:-]*\}+)$"
)

_EXACT_BELOW = 1e15  # a spreadsheet keeps 15 digits


def text_of(value: str | float | bool) -> str:
    """A JSON or spreadsheet value as the text that is hashed.

    >>> text_of(4.0), text_of(True), text_of(1e19)
    ('4', 'true', '1e+19')
    """
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        exact = abs(value) < _EXACT_BELOW
        return str(int(value)) if exact else np.format_float_scientific(value, trim="-")
    return str(value)
