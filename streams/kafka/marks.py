"""The two records on an input topic that are no events. Both have the key MARK_KEY."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from streams.frames import Reason

MARK_KEY = b"\0bidloop"

_LATEST_TIME = 2**62


class Watermark(BaseModel):
    """No later record of this partition was received at or before `until`."""

    type: Literal["tick"] = "tick"
    until: int = Field(ge=-_LATEST_TIME, lt=_LATEST_TIME)
    last: bool = False
    """No more watermarks follow, so the input may count as idle again once plain events flow."""


class BadRow(BaseModel):
    """Stands for a row that `replay` could not read, so that the service counts it too."""

    type: Literal["bad_row"] = "bad_row"
    reason: Reason
    source: str = Field(max_length=4096)
    position: int
    problem: str = Field(max_length=4096)


_MARK: TypeAdapter[Watermark | BadRow] = TypeAdapter(
    Annotated[Watermark | BadRow, Field(discriminator="type")]
)


def parse_mark(value: bytes | None) -> Watermark | BadRow | None:
    """None if it is neither.

    >>> parse_mark(b'{"type": "tick", "until": 5}')
    Watermark(type='tick', until=5, last=False)
    """
    try:
        return _MARK.validate_json(value or b"")
    except ValidationError:
        return None
