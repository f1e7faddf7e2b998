"""What a user can do, and the tags by which a profile remembers it."""

import unicodedata
import zlib
from enum import IntEnum


class Act(IntEnum):
    VIEW = 0
    CLICK = 1
    CONVERSION = 2
    REFUND = 3
    LABEL = 4
    """The user gets the label whose tag stands in `campaign`."""
    UNLABEL = 5
    LOGIN = 6
    SIGNAL = 7
    """These two are sightings, which serve the links. Their pseudonym stands in `key`."""


def tag_of(name: str | None) -> int:
    """What stands for a campaign, a vertical or a label in a profile: its CRC-32. 0 is none."""
    return (zlib.crc32(name.encode(errors="replace")) or 1) if name else 0


def plain_label(name: str) -> str:
    """People type labels, so their case and spelling of spaces do not matter.

    >>> plain_label(" High  Value")
    'high_value'
    """
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())
