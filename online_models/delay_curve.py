"""A new service's guess at the conversions in the buckets that have not closed yet.

The orders that have arrived so far weigh a family of Weibull curves of delay. Where they cannot
tell the curves apart, a prior decides: that the window was chosen to hold most conversions.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array

_STEPS = 4096
"""Times are counted in so many steps of the window."""
_SCALES = np.geomspace(1e-3, 2, 60)[:, None, None]
_SHAPES = np.array([0.4, 0.55, 0.75, 1.0])[:, None]
_USUAL_SCALE, _USUAL_SPREAD = 0.2, 0.5
_LOG_PRIOR = np.log(
    (np.exp(-0.5 * (np.log(_SCALES / _USUAL_SCALE) / _USUAL_SPREAD) ** 2) + 0.05)
    * np.array([0.1, 0.1, 0.2, 0.6])[:, None]
).ravel()
_FITTED_SPAN, _BINS = 20, 12
"""Delays under a twentieth of the service's age say little of the tail, and are left out."""
_MOST_EVIDENCE = 1000
"""Orders. No real delays follow these curves so closely that more would tell them apart."""
_CAUTIOUS_FOR = 20 * 3600 * 10**6
"""Microseconds. A bid that is too high costs money, so early guesses are low ones."""
_REFIT_AFTER = 1.03


class DelayCurve:
    def __init__(self, closes: Sequence[int]) -> None:
        self._window, self._edges = max(closes[-1], 1), np.array(closes) / max(closes[-1], 1)
        self._start: int | None = None
        self._fitted_at = 0
        self._clicks, self._orders = np.zeros((2, _STEPS), np.int64)
        """Clicks by their time since the start, and their first orders by delay."""

    def add(self, clicked: Array, bought_click: Array, bought: Array) -> None:
        """When clicks came, and when orders and their clicks did."""
        if self._start is None and len(clicked):
            self._start = int(clicked[0])
        if self._start is not None:
            np.add.at(self._clicks, self._steps(clicked - self._start), 1)
            delays = (bought - bought_click)[bought_click >= self._start]
            np.add.at(self._orders, self._steps(delays), 1)

    def guess(self, now: int, closed: int) -> tuple[Array, Array] | None:
        """For each bucket after the `closed` ones, the chance of a first order in it, and the
        variance of its log. None where the last guess still stands."""
        age = 0 if self._start is None else now - self._start
        if age <= self._fitted_at * _REFIT_AFTER or (steps := int(self._steps(age))) < 1:
            return None
        self._fitted_at = age
        bins = np.unique(np.geomspace(steps / _FITTED_SPAN, steps, _BINS + 1).astype(int))
        # An order with some delay could only have come from the clicks that are at least so old.
        exposed = self._clicks[:steps].cumsum()[::-1]
        exposure = np.add.reduceat(exposed, bins[:-1]) / np.diff(bins)
        orders = np.add.reduceat(self._orders[:steps], bins[:-1])
        masses = _masses(bins / _STEPS)
        expected = masses @ exposure + 1e-300
        fit = np.log(masses) @ orders - orders.sum() * np.log(expected)
        fit = _LOG_PRIOR + fit * _MOST_EVIDENCE / max(orders.sum(), _MOST_EVIDENCE)
        weights = np.exp(fit - fit.max())
        weights /= weights.sum()
        chances = (orders.sum() + 0.1) / expected[:, None] * _masses(self._edges[closed - 1 :])
        logs = np.log(chances.clip(1e-9, 1))
        order = logs.argsort(axis=0)
        trust = min(age / min(_CAUTIOUS_FOR, self._window / 8), 1)
        below = (weights[order].cumsum(axis=0) < trust**3 / 2).sum(axis=0)
        chosen = np.take_along_axis(logs, order, axis=0)[below, np.arange(len(below))]
        return np.exp(chosen) * trust, weights @ (logs - chosen) ** 2

    def state(self) -> dict[str, Any]:
        counts = {"clicks": self._clicks, "orders": self._orders}
        return {"start": self._start, "fitted_at": self._fitted_at, **counts}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._start, self._fitted_at = state["start"], state["fitted_at"]
        self._clicks, self._orders = state["clicks"], state["orders"]

    def _steps(self, spans: Array | int) -> Array:
        steps: Array = np.clip(spans / self._window * _STEPS, 0, _STEPS - 1).astype(np.intp)
        return steps


def _masses(edges: Array) -> Array:
    """[curves, len(edges) − 1]: each curve's share of delays between these shares of the window."""
    later = np.exp(-((edges / _SCALES) ** _SHAPES)).reshape(-1, len(edges))
    masses: Array = np.maximum(-np.diff(later, axis=1), 1e-200)
    return masses
