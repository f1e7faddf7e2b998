"""Whether a canary is promoted, rolled back or left to run. It may be asked at any time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from agents.settings.experiments import CanarySettings
from online_models.mixture import rules_out

ALPHA = 0.01
"""For each guardrail, over a whole trial."""
_PRIOR_EVENTS = 100
_WIDEST = 1e3
_LAST_LOOK_Z = -1.28
"""A trial ends once, and to hold a sound version back costs little: one in ten may be."""

Arm = Mapping[str, float]


class Ratio(NamedTuple):
    """The canary's rate over that of the version in service."""

    value: float
    low: float
    high: float
    z: float
    """How far it lies from 1, in standard errors."""


@dataclass(frozen=True)
class Ruling:
    promote: bool | None
    """None while the trial goes on."""
    reason: str
    guardrails: dict[str, Ratio]

    def record(self) -> dict[str, Any]:
        figures = {name: ratio._asdict() for name, ratio in self.guardrails.items()}
        return {"promoted": self.promote, "reason": self.reason, "guardrails": figures}


def rate_ratio(events: float, others: float, exposure: float) -> Ratio:
    """Bounds that hold at every look, for Poisson counts whose exposures are as `exposure` to 1.

    Given their total the counts are binomial, and a ratio is ruled out once a beta mixture around
    it is 1 / ALPHA times as likely.

    >>> [round(each, 2) for each in rate_ratio(100, 1000, 0.1)]
    [1.0, 0.67, 1.43, 0.0]
    """

    def stands(ratio: float) -> bool:
        p = ratio * exposure / (1 + ratio * exposure)
        return not rules_out((events, others), (p, 1 - p), _PRIOR_EVENTS, ALPHA)

    def edge(inside: float, outside: float) -> float:
        for _ in range(30):
            middle = math.sqrt(inside * outside)
            inside, outside = (middle, outside) if stands(middle) else (inside, middle)
        return outside

    value = events / others / exposure if others else _WIDEST if events else 1.0
    value = min(max(value, 1 / _WIDEST), _WIDEST)
    z = (events - others * exposure) / math.sqrt((events + others) * exposure or 1)
    return Ratio(value, edge(value, 1 / _WIDEST), edge(value, _WIDEST), z)


def guardrails(canary: Arm, control: Arm, share: float) -> dict[str, Ratio]:
    """Delivery against the configured share, and each kind of result for its cost."""

    def both(key: str) -> float:
        return canary[key] + control[key]

    found = {
        "delivery": rate_ratio(canary["impressions"], control["impressions"], share / (1 - share))
    }
    priced = both("priced") > both("impressions") / 2 and both("spend") > 0
    cost, cost_squares = ("spend", "spend_squares") if priced else ("impressions", "impressions")
    if not canary[cost] or not control[cost]:
        return found
    squares = {"clicks": "clicks", "conversions": "conversions"}
    if both("valued") > both("conversions") / 2:
        squares["revenue"] = "revenue_squares"
    for result in filter(both, squares):
        # Amounts of unequal size tell as much as fewer equal ones. Prices add their own chance.
        unit = both(squares[result]) / both(result)
        unit += both(result) * both(cost_squares) / both(cost) ** 2 if priced else 0
        counts = canary[result] / unit, control[result] / unit
        found[f"{result} per cost"] = rate_ratio(*counts, canary[cost] / control[cost])
    return found


def rule(
    tally: Mapping[str, Any] | None,
    share: float,
    settings: CanarySettings,
    *,
    converts: bool,
    ran_for: int,
) -> Ruling:
    """`tally` is the version's entry in `CanaryTally.summary`, and `converts` says whether the
    service has conversions, without which clicks are the goal."""
    ratios = guardrails(tally["canary"], tally["control"], share) if tally else {}
    goals = ("revenue per cost", "conversions per cost") if converts else ("clicks per cost",)
    goal = next((name for name in goals if name in ratios), None)
    floors = {n: 1 - (settings.tolerance if n == goal else settings.alarm) for n in ratios}

    def told(name: str) -> str:
        value, low, high, _ = ratios[name]
        return f"{name} is {value:.2f} ({low:.2f} to {high:.2f}) of the version in service's"

    for name, ratio in ratios.items():
        if ratio.high < floors[name]:
            return Ruling(False, told(name), ratios)
    sound = goal and all(ratios[name].low > floors[name] for name in ("delivery", goal))
    if goal and sound and ran_for >= settings.shortest:
        return Ruling(True, told(goal), ratios)
    standing = told(goal or "delivery") if ratios else "no impression was logged with `canary`"
    if ran_for < settings.longest:
        return Ruling(None, standing, ratios)
    if goal and ratios[goal].value < floors[goal] and ratios[goal].z < _LAST_LOOK_Z:
        return Ruling(False, f"probably worse at the end: {standing}", ratios)
    return Ruling(settings.undecided == "promote", f"undecided at the end: {standing}", ratios)
