"""Estimates by user, with intervals that hold however often one looks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from bidloop_contract.arrays import Array
from online_models.mixture import rules_out

ALPHA = 0.05
MIXTURE_USERS = 500
"""Fixed in advance, as it must be. Intervals are narrowest, in standard errors, at 4,000 users."""
SPLIT_ALPHA = 0.001
_SPLIT_PRIOR = 1000


def width(users: float, alpha: float) -> float:
    """Half of a normal-mixture confidence sequence, in standard errors.

    >>> [round(width(users, 0.05), 2) for users in (100, 4000, 10**6)]
    [6.09, 3.04, 3.69]
    """
    r = users / MIXTURE_USERS
    return math.sqrt((1 + 1 / r) * math.log((1 + r) / alpha**2))


class Estimate(NamedTuple):
    value: float
    error: float
    """The standard error."""
    users: float
    """How many users, evenly split in two, would tell as much."""

    def bounds(self, alpha: float = ALPHA) -> tuple[float, float]:
        half = self.error * width(self.users, alpha)
        return self.value - half, self.value + half

    def figure(self, alpha: float = ALPHA, scale: float = 1.0) -> dict[str, float]:
        low, high = self.bounds(alpha)
        return {"value": self.value * scale, "low": low * scale, "high": high * scale}

    def verdict(self, alpha: float) -> str:
        low, high = self.bounds(alpha)
        return "better" if low > 0 else "worse" if high < 0 else "undecided"


@dataclass(frozen=True)
class Moments:
    """One cell's users, as the means and covariances of their measures."""

    n: float
    mean: Array
    covariance: Array

    @classmethod
    def of(cls, values: Array) -> Self:
        """From a row per user."""
        mean = values.mean(axis=0)
        centred = values - mean
        return cls(len(values), mean, centred.T @ centred / max(len(values) - 1, 1))

    @classmethod
    def among(cls, values: Array, n: float) -> Self:
        """From the users who left a trace, of `n` expected. How many did is chance too, so the
        variance is about zero and not about the mean."""
        return cls(n, values.sum(axis=0) / n, values.T @ values / n)


@dataclass(frozen=True)
class Contrast:
    """A weighted sum of the cells' means, to first order."""

    value: float
    weights: Mapping[str, Array]
    """By cell, a weight for each measure."""

    def __add__(self, other: Self) -> Self:
        both = {n: own + other.weights[n] for n, own in self.weights.items() if n in other.weights}
        weights = {**self.weights, **other.weights, **both}
        return replace(self, value=self.value + other.value, weights=weights)

    def __mul__(self, factor: float) -> Self:
        weights = {name: weight * factor for name, weight in self.weights.items()}
        return replace(self, value=self.value * factor, weights=weights)

    def __sub__(self, other: Self) -> Self:
        return self + other * -1.0

    def __truediv__(self, other: Self) -> Self:
        """By the delta method."""
        ratio = self.value / other.value
        return replace((self - other * ratio) * (1 / other.value), value=ratio)


class Cells:
    """The cells of one experiment. `covariate` is a measure from before it began."""

    def __init__(
        self, moments: Mapping[str, Moments], measures: Sequence[str], covariate: str | None = None
    ) -> None:
        self.moments = moments
        self._units = dict(zip(measures, np.eye(len(measures)), strict=True))
        self._covariate = self._units[covariate] if covariate else None
        self._pools: dict[tuple[str, ...], Array] = {}

    def mean(self, cell: str, measure: str) -> Contrast:
        return self._mean(cell, self._units[measure])

    def lift(self, cell: str, control: str, measure: str) -> Contrast:
        """The difference in means, less what the covariate explains of it (CUPED)."""
        weights = self._adjusted(measure)
        return self._mean(cell, weights) - self._mean(control, weights)

    def variance_removed(self, measure: str) -> float:
        pooled, raw, adjusted = self._pooled(), self._units[measure], self._adjusted(measure)
        before = raw @ pooled @ raw
        return float(1 - adjusted @ pooled @ adjusted / before) if before > 0 else 0.0

    def estimate(self, contrast: Contrast, outcome: str) -> Estimate:
        """A small cell that has yet to meet its big spenders looks poor and steady. So the
        variance of `outcome` is the cells' own or the pooled one, whichever gives more."""
        unit, adjusted = self._units[outcome], self._adjusted(outcome)
        pooled = adjusted @ self._pooled(list(contrast.weights)) @ adjusted
        own = shortfall = sizes = floor = 0.0
        for name, weights in contrast.weights.items():
            cell, square = self.moments[name], float(weights @ unit) ** 2
            own += weights @ cell.covariance @ weights / cell.n
            shortfall += square * (pooled - adjusted @ cell.covariance @ adjusted) / cell.n
            sizes += 1 / cell.n
            floor += square / cell.n**2
        variance = own + max(shortfall, 0.0)
        if not self.varies(outcome, list(contrast.weights)):  # as if one user had differed
            size = max(abs(self.mean(name, outcome).value) for name in contrast.weights)
            variance = max(variance, floor * (size or 1.0) ** 2)
        users = len(contrast.weights) ** 2 / sizes
        return Estimate(contrast.value, math.sqrt(max(variance, 0.0)), users)

    def varies(self, measure: str, names: Sequence[str] = ()) -> bool:
        unit = self._units[measure]
        size = max(abs(self.mean(name, measure).value) for name in names or self.moments)
        return bool(unit @ self._pooled(names) @ unit > (1e-12 * size) ** 2)

    def _mean(self, cell: str, weights: Array) -> Contrast:
        return Contrast(float(weights @ self.moments[cell].mean), {cell: weights})

    def _adjusted(self, measure: str) -> Array:
        unit, before = self._units[measure], self._covariate
        if before is None or (shared := self._pooled() @ before) @ before <= 0:
            return unit
        adjusted: Array = unit - before * (unit @ shared / (before @ shared))
        return adjusted

    def _pooled(self, names: Sequence[str] = ()) -> Array:
        if (key := tuple(sorted(names or self.moments))) not in self._pools:
            freedom = {name: max(self.moments[name].n - 1, 1e-9) for name in key}
            spread = np.add.reduce([self.moments[n].covariance * f for n, f in freedom.items()])
            self._pools[key] = spread / sum(freedom.values())
        return self._pools[key]


def split_warning(users: Mapping[str, int], shares: Mapping[str, float]) -> str | None:
    """A Dirichlet-multinomial mixture test, which errs once in 1,000 experiments at most.

    >>> split_warning({"a": 5050, "b": 4950}, {"a": 0.5, "b": 0.5})
    """
    total = sum(users.values())
    counts = [users.get(name, 0) for name in shares]
    if not rules_out(counts, list(shares.values()), _SPLIT_PRIOR, SPLIT_ALPHA):
        return None
    found = ", ".join(
        f'"{name}" has {users.get(name, 0) / total:.2%} instead of {share:.2%}'
        for name, share in shares.items()
    )
    return (
        f"The split of users is not what was configured: {found}. Some users are missing or "
        "misassigned, so the cells may differ for other reasons. Find the cause before deciding."
    )
