"""The [publish] table."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer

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
    """The time between versions, or "never". A backtest also publishes at its end."""
    on_drift: bool = True
    """Publish early when a large campaign's rates move away from the version in service."""
    keep: int = Field(default=20, ge=2)
    """How many of the latest versions are kept."""
