"""The [join] table."""

from itertools import pairwise
from typing import Literal, Self

from pydantic import Field, model_validator

from bidloop_contract.config.section import Section
from bidloop_contract.durations import DAY, HOUR, MINUTE, SECOND, Duration

_LADDER = (
    *(SECOND, 10 * SECOND, MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 6 * HOUR),
    *(days * DAY for days in (1, 2, 4, 7, 14, 30, 60, 120, 365)),
)
MAX_BUCKETS = 24


def bucket_edges(window: int, chosen: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """Where each delay bucket ends. The last is the window.

    >>> from bidloop_contract.durations import format_duration
    >>> [format_duration(edge) for edge in bucket_edges(7 * DAY)]
    ['15m', '1h', '6h', '1d', '2d', '4d', '7d']
    >>> [format_duration(edge) for edge in bucket_edges(2 * HOUR)]
    ['1m', '5m', '15m', '1h', '2h']
    """
    if chosen is not None:
        return (*(edge for edge in chosen if edge != window), window)
    finest = min(15 * MINUTE, window // 200)
    return (*(edge for edge in _LADDER if finest <= edge <= window * 2 // 3), window)


class JoinSettings(Section):
    """How long events wait for each other."""

    click_window: Duration = Field(default="10m")  # type: ignore[assignment]
    """How long after an impression a click counts."""
    memory: Duration = Field(default="6h")  # type: ignore[assignment]
    """How long an impression is remembered, for a click that is delivered late or a repeat."""
    conversion_window: Duration = Field(default="7d")  # type: ignore[assignment]
    """How long after its click a conversion counts. With [goals], each has its own `window`."""
    grace: Duration = Field(default="1h")  # type: ignore[assignment]
    """How long an event waits for its parent, and how late a conversion may arrive."""
    reorder: Duration = Field(default="1m")  # type: ignore[assignment]
    """How far out of order one input may be."""
    buckets: tuple[Duration, ...] | None = Field(default=None, max_length=MAX_BUCKETS - 1)
    """The edges of the delay buckets. By default they follow from the conversion window."""
    goal: str | None = None
    """The `event` that counts as a conversion. By default, any but browsing and refunds."""
    attribution: Literal["click", "view", "none"] = "click"
    """What a conversion with a user and no id goes to: that user's last click on its campaign, or
    with "view", failing that, the last impression. With "none" it is invalid."""
    view_window: Duration = Field(default="1d")  # type: ignore[assignment]
    """With attribution = "view", how long after an impression. The models need [goals] for that."""

    @model_validator(mode="after")
    def _buckets_rise(self) -> Self:
        edges = bucket_edges(self.conversion_window, self.buckets)
        if self.buckets and any(a >= b for a, b in pairwise((0, *edges))):
            raise ValueError("buckets must rise, from above zero to at most conversion_window")
        return self

    @property
    def goal_name(self) -> str:
        """What campaigns and the manifest call the only goal of a config without [goals]."""
        return self.goal or "conversion"

    def without_time(self) -> Self:
        """For logs with no time: a row is scored and learned in the same instant."""
        spans = "click_window", "memory", "conversion_window", "grace", "reorder"
        return self.model_copy(update=dict.fromkeys(spans, 0) | {"buckets": None})
