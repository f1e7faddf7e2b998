"""What some of a campaign's traffic will have brought once its pending conversions are in.

Only closed delay buckets count, so a click weighs as much as the share of its conversions that has
had time to arrive. The rate among those is then applied to all clicks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import VIEW_SAMPLE

_PRIOR_CONVERSIONS = 30  # a campaign's delays and orders are the common ones until it has so many
_PRIOR_VIEWS = 10 * VIEW_SAMPLE  # a small sample of views cannot tell how many are pending
_CURVE_DOUBT = 0.15  # of what is pending, for delays that have changed


@dataclass(frozen=True)
class Habits:
    """How a campaign's buyers order."""

    shares: Array
    """By bucket, of all conversions."""
    order: float | None
    """The mean first order."""
    spread: float
    """The mean square of a first order, over the square of the mean."""
    repeat: float
    """Net revenue over first orders."""
    earnings: Array | None = None
    """Where revenue is told by bucket, each one's share. `order` is then all of it."""

    @classmethod
    def of(cls, closed: pl.DataFrame, buckets: int, common: Self | None = None) -> Self:
        """A bucket that has never closed is taken to bring as much as the last that has."""
        clicks, conversions, earned = (
            np.bincount(closed["bucket"].to_numpy(), closed[name].to_numpy(), buckets)
            for name in ("closed", "conversions", "earned")
        )
        sums, rates = _sums(closed), conversions / np.maximum(clicks, 1)
        if common is None:
            reached = int(np.count_nonzero(clicks))
            rates[reached:] = rates[reached - 1]
            order = sums["value"] / sums["valued"] if sums["value"] > 0 else None
            repeat = sums["settled_net"] / sums["settled_first"] if sums["settled_first"] > 0 else 1
        else:
            rate = (conversions.sum() + 0.5) / max(clicks @ common.shares, 1)
            prior = _PRIOR_CONVERSIONS / rate  # in clicks
            rates = (conversions + prior * rate * common.shares) / (clicks + prior)
            order = sums["value"] / sums["valued"] if sums["value"] > 0 else common.order
            weight = _PRIOR_CONVERSIONS * (order or 1)
            repeat = sums["settled_net"] + weight * common.repeat
            repeat /= max(sums["settled_first"], 0) + weight
        spread = sums["square"] * sums["valued"] / sums["value"] ** 2 if sums["value"] > 0 else 1
        if common and sums["valued"] < _PRIOR_CONVERSIONS:
            spread = max(spread, common.spread)
        shares, earnings = rates / max(rates.sum(), 1e-300), common.earnings if common else None
        if common is None and sums["earned"] > 0:
            earnings = np.maximum(earned, 0) / np.maximum(clicks, 1)
            earnings[reached:] = earnings[reached - 1]
            earnings /= earnings.sum()
        if earnings is None:
            return cls(shares, order, spread, max(repeat, 0))
        if sums["earned"] <= 0:
            return cls(
                shares,
                common.order if common else None,
                common.spread if common else 1,
                1,
                earnings,
            )
        order = sums["earned"] * float(clicks @ shares) / float(clicks @ earnings)
        order /= max(sums["conversions"], 1)
        spread = sums["earned_square"] * conversions.sum() / sums["earned"] ** 2
        return cls(shares, order, max(spread, common.spread if common else 1), 1, earnings)


class Leg(NamedTuple):
    """One head on the way to a campaign's goal."""

    number: int
    of_views: bool
    habits: Habits

    def rows(self, closed: pl.DataFrame) -> pl.DataFrame:
        """Those within the campaign's window."""
        return closed.filter(
            pl.col("head") == self.number, pl.col("bucket") < len(self.habits.shares)
        )


@dataclass(frozen=True)
class Result:
    bought: float
    """Impressions, or clicks where these stand alone."""
    spend: float | None
    """None unless most of them have a price."""
    arrived: float
    """Conversions in closed buckets."""
    ripe: float
    """The share of its conversions that those are expected to be."""
    order: float | None
    """Net revenue from a conversion."""
    spread: float

    @classmethod
    def of(cls, shown: pl.DataFrame, closed: pl.DataFrame, funnel: Sequence[Leg]) -> Self:
        """A later step starts from what the step before will have brought."""
        sums, spend = _sums(shown), None
        if sums["priced"] >= sums["bought"] / 2:
            spend = sums["spend"] * sums["bought"] / max(sums["priced"], 1)
        parents, arrived, overall = sums["clicks"], 0.0, 1.0
        for leg in funnel:
            own = leg.rows(closed)
            weighed = float(own["closed"].to_numpy() @ leg.habits.shares[own["bucket"].to_numpy()])
            starts = sums["impressions"] - sums["clicks"] if leg.of_views else parents
            prior, came = _PRIOR_VIEWS * leg.of_views, float(own["conversions"].sum())
            ripe = min((weighed + prior) / (starts + prior), 1) if starts > 0 else 1
            brings = came / ripe if ripe else 0
            if leg.of_views:
                parents, arrived = parents + brings, arrived + came
                overall = arrived / parents if parents else min(overall, ripe)
            else:
                parents, arrived, overall = brings, came, ripe if starts else overall
                habits, orders = leg.habits, _sums(own)
        net = habits.order
        if net and habits.earnings is None:
            net = (orders["value"] + net) / (orders["valued"] + 1) * habits.repeat
        return cls(sums["bought"], spend, arrived, overall, net, habits.spread)

    @property
    def conversions(self) -> float:
        return self.arrived / self.ripe if self.ripe else 0

    def at_most(self, doubt: float, *, in_revenue: bool = False) -> float:
        """The conversions that it is worth, but for a chance of `doubt`. Orders vary in size."""
        from scipy.special import gammaincinv  # slow to import, and most backtests never ask

        if not self.ripe:
            return math.inf
        lumps = self.spread if in_revenue else 1
        arrived = float(gammaincinv(self.arrived / lumps + 1, 1 - doubt)) * lumps
        return arrived / self.ripe * (1 + _CURVE_DOUBT * (1 - self.ripe))


def _sums(table: pl.DataFrame) -> dict[str, float]:
    return table.select(pl.col(pl.Float64).sum()).row(0, named=True)
