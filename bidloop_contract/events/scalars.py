"""The spellings of numbers, flags and ids, one value at a time. `cells` reads whole columns."""

import re
from dataclasses import dataclass

NO_VALUE = frozenset(["", "null", "none", "nil", "nan", "nat", "n/a", "na", "#n/a", "-", "\\n"])
"""How exports spell an absent time, number or flag. Not so in text, where "NA" is Namibia."""
CURRENCY_SIGNS = "$€£¥₹₽₩"
_MACRO = r"[\w.:-]*[g-z_][\w.:-]*"  # hexadecimal digits in braces are a GUID
NO_ID = (
    r"^(?i:\s*|-+1?|#n/a|\\n|0{8}(?:-?0{4}){3}-?0{12}|\[object object\]"
    r"|[(<\[-]?(?:null|none|nil|nan|n/?a|undefined|unknown|empty|missing"
    r"|not[ _-]?(?:set|provided|available))[)>\]-]?"
    rf"|\$?\{{+{_MACRO}\}}+|%+{_MACRO}%+|__{_MACRO}__|\[{_MACRO}\]"
    rf"|(?:%24)?(?:%7B)+{_MACRO}(?:%7D)+)$"
)
"""What many rows share by accident: a placeholder, a zeroed device id or an unexpanded macro."""
FLOAT_ID = r"^(-?[0-9]+)\.0+$"
ROUNDED_ID = r"^-?(?:[0-9][eE]\+[0-9]+|[0-9][.,][0-9]+[eE]\+?[0-9]+|(?:9|[0-9]{2,})[0-9]{15}\.0)$"
ROUNDED = "is an id that a spreadsheet or a float has rounded (export it again, as text)"
OPEN_NUMBER = 'could have a decimal or a thousands comma (set decimal to "," or ".")'

_NO_ID = re.compile(NO_ID)
_TRUE = ("1", "1.0", "1,0", "true", "t", "yes", "y")
_FALSE = ("0", "0.0", "0,0", "false", "f", "no", "n")
FLAGS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False) | dict.fromkeys(NO_VALUE)
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:[{marks} '’]\d{{2,3}})*[{marks} '’]\d{{3}}(?:[{decimal}]\d*)?"


@dataclass(frozen=True)
class NumberStyle:
    """What has to be known, beyond a value itself, to read it as a number."""

    decimal: str | None = None
    sign: str = ""
    """The one currency sign that amounts may carry."""


def is_placeholder(text: object) -> bool:
    """Whether this is no id, though it stands in the place of one."""
    return text is None or bool(_NO_ID.fullmatch(str(text)))


def is_never(text: str) -> bool:
    """Whether this is one of the ways in which exports leave out a time."""
    return text.strip().lower() in NO_VALUE or text in ("0", "-1") or text.startswith("0000-00-00")


def parse_flag(text: str) -> bool | None:
    try:
        return FLAGS[text.strip().lower()]
    except KeyError:
        raise ValueError("is neither true (1, yes) nor false (0, no)") from None


def parse_count(text: str) -> float | None:
    """A label, as data sets write it.

    >>> [parse_count(text) for text in ("Yes", "-1", "+1", "2.0", "not clicked")]
    [1.0, 0.0, 1.0, 2.0, 0.0]
    """
    text = text.strip().lower()
    if found := re.fullmatch(r"(-1|\+?[0-9]{1,9})(?:[.,]0+)?", text):
        return max(float(found[1]), 0.0)
    if found := re.fullmatch(r"(not?[ _-]?)?(?:click|clicked|converted|conversion)", text):
        return float(not found[1])
    return None if (flag := parse_flag(text)) is None else float(flag)


def parse_number(text: str, style: NumberStyle) -> float | None:
    """A number as people write it.

    >>> parse_number("1.234,5", NumberStyle()), parse_number("($3)", NumberStyle(sign="$"))
    (1234.5, -3.0)
    """
    text = " ".join(text.split()).replace("−", "-")
    if text.lower() in NO_VALUE:
        return None
    if style.sign:
        text = re.sub(f" ?{re.escape(style.sign)} ?", "", text, count=1)
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    readings = {_with_decimal(text, mark) for mark in style.decimal or ".,"} - {None}
    if _PLAIN.fullmatch(text) and (style.decimal != "," or "e" in text.lower()):
        return float(text)
    if len(readings) == 1:
        return readings.pop()
    if readings:
        raise ValueError(OPEN_NUMBER)
    if any(sign in text for sign in CURRENCY_SIGNS):
        raise ValueError("has a currency sign (give the currency a column of its own)")
    mark = f' with the decimal mark "{style.decimal}"' if style.decimal else ""
    raise ValueError(f"is not a number{mark}")


def _with_decimal(text: str, decimal: str) -> float | None:
    grouping = "," if decimal == "." else "."
    if re.fullmatch(_GROUPED.format(marks=grouping, decimal=decimal), text, re.ASCII):
        text = re.sub(f"[{grouping} '’]", "", text)
    plain = text.replace(decimal, ".")
    return float(plain) if grouping not in text and _PLAIN.fullmatch(plain) else None
