"""An alarm: what it has seen, when it is over, and what to tell an operator."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agents.learner.guard.watches import CLICKS, SUSPICIOUS
from bidloop_contract.config.goals import GoalHead
from bidloop_contract.durations import HOUR

_STILL_ASTRAY, _SHORTEST_LULL = -0.5, 3 * HOUR
_SIZES = 0.15, 0.3, 0.48, 0.6, 0.85, 1.05, 1.4
_HOURS = 0, 7, 7, 16, 17, 30
"""How long a change of each size, as the log of a ratio, must last before it is believed.
Markets move by a third, seldom by half, and next to never by three quarters."""


@dataclass
class Alarm:
    owner: int
    """The number of its watch, or −1 once that is forgotten."""
    feed: int
    field: str | None
    segment: str | None
    """These two are None for all traffic."""
    start: int
    noticed: int
    observed: float
    expected: float
    until: int
    """Events went astray from `start` to here, and the two counts above are of that time."""
    most_per_label: float | None = None
    """In a surge of clicks, the rate that was predicted before. The first bots, which are learned
    before any is held, can raise a new site's predictions so far that the rest look normal."""
    observed_since: float = 0.0
    expected_since: float = 0.0
    late: float = 0.0
    """Clicks that came after their window."""
    end: int | None = None
    believed: bool = False

    @property
    def falls(self) -> bool:
        return self.observed <= self.expected

    @property
    def recovery(self) -> float:
        """The log of how much better normal traffic explains the time since `until`."""
        ratio = ratio_of(self.observed, self.expected)
        return self.expected_since * (ratio - 1) - self.observed_since * math.log(ratio)

    def follow(self, observed: float, expected: float, stale: float, clock: int) -> bool:
        """Take in one period. Returns whether traffic is normal again, and any backlog through."""
        self.observed_since += observed
        self.expected_since += expected
        if self.recovery < _STILL_ASTRAY:
            self.observed += self.observed_since
            self.expected += self.expected_since
            self.observed_since, self.expected_since, self.until = 0.0, 0.0, clock
        floods = observed > 1.5 * expected and surprise(observed, expected) > SUSPICIOUS
        # A site that was blocked, or a campaign that was paused, shows no recovery.
        ceased = clock - self.until > max(_SHORTEST_LULL, (self.until - self.start) / 2)
        return (self.recovery > SUSPICIOUS or ceased) and not floods and stale <= observed / 4

    @property
    def was_delay(self) -> bool:
        """Whether most of what was missing came after all."""
        made_up = self.late + self.observed_since - self.expected_since
        return self.falls and made_up > (self.expected - self.observed) / 2

    def describe(self, heads: Sequence[GoalHead]) -> dict[str, Any]:
        told = "field", "segment", "start", "noticed", "end", "believed"
        counts = {"observed": round(self.observed), "expected": round(self.expected)}
        cause, remedy = self._advice()
        facts = {name: getattr(self, name) for name in told}
        if self.feed != CLICKS and (head := heads[self.feed - 1]).goal:
            facts |= {"goal": head.goal, "view_through": head.of_views}
        feed = "clicks" if self.feed == CLICKS else "conversions"
        return {"feed": feed, **facts, **counts, "cause": cause, "remedy": remedy}

    def _advice(self) -> tuple[str, str]:
        sender = "the click server" if self.feed == CLICKS else "the postbacks"
        if self.was_delay:
            return "came late", f"Look for a backlog between {sender} and bidloop."
        if self.falls:
            return "went missing", f"Check {sender}, and that they carry the auction's id."
        if self.feed == CLICKS:
            return "surged", "Look for bots, and stop buying from their source."
        return "surged", "Look for fake postbacks, or a tag that fires on the wrong page."


def feed_name(described: Mapping[str, Any]) -> str:
    """
    >>> feed_name({"feed": "conversions", "goal": "install", "view_through": True})
    'view-through "install" conversions'
    """
    goal = described.get("goal") and f'"{described["goal"]}"'
    return " ".join(
        filter(None, [described.get("view_through") and "view-through", goal, described["feed"]])
    )


def ratio_of(observed: float, expected: float) -> float:
    return (observed + 0.5) / (expected + 0.5)


def surprise(observed: float, expected: float) -> float:
    """Half the Poisson deviance. For a silence, it is the number of events that are missing.

    >>> surprise(0, 15), round(surprise(70, 100), 1)
    (15.0, 5.0)
    """
    return expected - observed + observed * math.log(max(observed, 1e-9) / max(expected, 1e-9))


def patience(change: float, longest: int) -> float:
    """How long a change by this log of a ratio is doubted."""
    waits = np.minimum([*(hours * HOUR for hours in _HOURS), longest], longest)
    return float(np.interp(abs(change), _SIZES, waits))
