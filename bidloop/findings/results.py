"""What some of a campaign's traffic will have brought once its pending conversions are in.

Only closed delay buckets count, so a click weighs as much as the share of its conversions that has
had time to arrive. The rate among those is then applied to all clicks.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array

_PRIOR_CONVERSIONS = 30  # a campaign's delays and orders are the common ones until it has so many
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

    @classmethod
    def of(cls, closed: pl.DataFrame, buckets: int, common: Self | None = None) -> Self:
        """A bucket that has never closed is taken to bring as much as the last that has."""
        clicks, conversions = (
            np.bincount(closed["bucket"].to_numpy(), closed[name].to_numpy(), buckets)
            for name in ("closed", "conversions")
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
        return cls(rates / max(rates.sum(), 1e-300), order, spread, max(repeat, 0))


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
    def of(cls, shown: pl.DataFrame, closed: pl.DataFrame, habits: Habits) -> Self:
        sums = _sums(shown) | _sums(closed)
        weighed = float(closed["closed"].to_numpy() @ habits.shares[closed["bucket"].to_numpy()])
        spend = None
        if sums["priced"] >= sums["bought"] / 2:
            spend = sums["spend"] * sums["bought"] / max(sums["priced"], 1)
        order = habits.order and (sums["value"] + habits.order) / (sums["valued"] + 1)
        ripe = min(weighed / sums["clicks"], 1) if sums["clicks"] else 1
        net = order and order * habits.repeat
        return cls(sums["bought"], spend, sums["conversions"], ripe, net, habits.spread)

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
