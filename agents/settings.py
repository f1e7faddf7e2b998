"""The [publish] and [outage] tables of the config."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer

from bidloop_contract.config.section import Section
from bidloop_contract.durations import (
    SECOND,
    Duration,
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


class OutageSettings(Section):
    """When clicks or conversions that stray from what was predicted are taken for an accident."""

    detect: bool = True
    """Look for accidents at all."""
    missing: float = Field(default=15, ge=6, le=1e6)
    """An alarm takes as much evidence as so many expected events of which none came."""
    field: str | None = None
    """The exact field that stands for the advertiser. By default the campaign's parent in the
    hierarchy, else "advertiser" if that is a feature, else campaign."""
    publisher: str | None = None
    """The feature that stands for the publisher. By default the first that is called publisher,
    site, app, domain or the like."""
    longest: Duration = Field(default="3d", gt=0)  # type: ignore[assignment]
    """Any change that lasts for so long is believed, and learning resumes."""
