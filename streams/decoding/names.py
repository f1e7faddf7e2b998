"""When two names of a column are the same name."""

import re
import unicodedata
from functools import lru_cache

_NOT_A_LETTER = re.compile(r"[\W_]+")


@lru_cache(maxsize=10_000)
def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation.

    >>> plain(" Click Time") == plain("click_time") == plain("clickTime")
    True
    """
    return _NOT_A_LETTER.sub("", unicodedata.normalize("NFKC", name).casefold()) or name.strip()
