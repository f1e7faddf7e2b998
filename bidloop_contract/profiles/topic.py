"""The profiles topic: compacted, with a record for each user and one about each partition."""

from typing import Any

from pydantic import BaseModel

FORMAT = 1
ABOUT_KEY = b"about"
"""Every other key is a pseudonym of 8 bytes, big-endian."""

SHARED_SETTINGS = {
    *("horizons", "expire_after", "vertical", "features"),
    *("sequence", "cohort", "labels", "imported"),
}


class About(BaseModel):
    """The last record of each transaction."""

    format: int = FORMAT
    key: str
    """`Pseudonyms.check`."""
    history: dict[str, Any]
    """What a bidder needs of the [history] table."""
    offset: int = 0
    """The profiles hold this partition's activity below that offset."""
    clock: int | None = None
    """And all activity up to this time."""
