"""The [publish] table."""

from typing import Annotated

from pydantic import BeforeValidator, ByteSize, Field, PlainSerializer

from bidloop_contract.config.section import Section
from bidloop_contract.durations import (
    SECOND,
    format_duration,
    parse_duration,
)

DurationOrNever = Annotated[
    int | None,
    BeforeValidator(lambda text: None if text == "never" else parse_duration(text)),
    PlainSerializer(lambda micros: "never" if micros is None else format_duration(micros)),
]


class PublishSettings(Section):
    """When versions are made."""

    every: DurationOrNever = Field(default="2h", ge=SECOND)  # type: ignore[assignment]
    """The time between versions, or "never". A backtest also publishes at its end. Both pause
    once traffic has stopped."""
    on_drift: bool = True
    """Publish early when a large campaign's rates move away from the version in service."""
    max_size: ByteSize = Field(default="32MB", ge=250_000, le=2**30)  # type: ignore[assignment]
    """The most that a version's model file may take. The values that matter least are left out."""
    keep: int = Field(default=20, ge=2)
    """How many of the latest versions are kept."""
