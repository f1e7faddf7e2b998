"""The common rate by the time of the click, so that a late label speaks only of its own time.

Clicks fall into cohorts of some hours. The kernel adds a cohort's level to the score and tallies
what its labels say of that level. Here the tallies are smoothed under several kinds of drift,
from none to a steep trend, and each kind counts by how well it explains them.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded

from bidloop_contract.arrays import Array
from bidloop_contract.durations import DAY, HOUR
from online_models.kalman import LEVEL

COHORTS = 128
_SHORTEST, _IN_A_WINDOW, _FITS_IN_A_COHORT = 6 * HOUR, 28, 3
_SETTLING = 2 * DAY
"""A new model's errors fade, which looks like a trend. So its first labels count as predicted."""
_WALKS = (1e-5, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
"""The variance that the level gains in a day."""
_TRENDS, _TREND_DAYS = (0.01, 0.02, 0.04, 0.08), 20
"""The usual size of a lasting change per day, and how long it lasts."""
_ODDS_OF_STILLNESS = 6.0
"""Before any label, the first kind is so much likelier than any other."""
_MOST_STEP = 0.2


class Level:
    def __init__(self, window: int) -> None:
        self._width = max(_SHORTEST, window // _IN_A_WINDOW)
        self._fitted: int | None = None
        self._counts_from = 0
        self.cohorts = np.zeros((COHORTS, 3))
        """Oldest first. Levels count from the last one's, which the bias holds."""

    def cohorts_of(self, times: Array) -> Array:
        if self._fitted is None:
            return np.full(len(times), COHORTS - 1)
        ages = self._fitted // self._width - times // self._width
        return np.asarray(COHORTS - 1 - ages.clip(0, COHORTS - 1))

    def fit(self, clock: int) -> float:
        """Returns what to add to the bias."""
        last, every = self._fitted, self._width // _FITS_IN_A_COHORT
        if last is not None and clock // every == last // every:
            return 0.0
        self._fitted, cohorts = clock, self.cohorts
        if last is None:
            self.start_afresh(clock)
        elif new := min(clock // self._width - last // self._width, COHORTS):
            cohorts[:] = np.pad(cohorts[new:], [(0, new), (0, 0)])
        starts = (clock // self._width - np.arange(COHORTS)[::-1]) * self._width
        levels, came, expected = cohorts.T
        # The weights have learned these labels. Without them, the next few would set the level.
        settling = starts < self._counts_from
        came[settling] = expected[settling]
        found = _smoothed(came + expected * (levels - 1), expected, self._width / DAY)
        found = found.clip(levels - _MOST_STEP, levels + _MOST_STEP)  # a step of Newton's method
        expected *= np.exp(found - levels)
        levels[:] = found - found[-1]
        return float(found[-1])

    def start_afresh(self, clock: int) -> None:
        self._counts_from = clock + _SETTLING
        self.cohorts[:, LEVEL] = 0

    def state(self) -> dict[str, Any]:
        times = [self._fitted, self._counts_from]
        return {"width": self._width, "times": times, "cohorts": self.cohorts}

    def restore(self, state: Mapping[str, Any]) -> None:
        if state["width"] == self._width:
            (self._fitted, self._counts_from), self.cohorts[:] = state["times"], state["cohorts"]


def _smoothed(pulls: Array, precisions: Array, days: float) -> Array:
    levels, evidence = [], []
    for prior, log_odds in _kinds(days):
        bands = prior.copy()
        bands[0] += precisions
        root = cholesky_banded(bands, lower=True, check_finite=False)
        levels.append(cho_solve_banded((root, True), pulls, check_finite=False))
        evidence.append(log_odds + (pulls * levels[-1]).sum() / 2 - np.log(root[0]).sum())
    shares = np.exp(np.array(evidence) - max(evidence))
    return np.asarray(np.average(levels, axis=0, weights=shares))


@cache
def _kinds(days: float) -> list[tuple[Array, float]]:
    """For cohorts of so many days: each kind's precision matrix as three bands, and the log of its
    prior odds times the root of that matrix's determinant."""
    kept = math.exp(-days / _TREND_DAYS)
    steps = [(variance * days, 0.0) for variance in _WALKS]
    steps += [((slope * days) ** 2 * (1 - kept**2), kept) for slope in _TRENDS]
    changes = np.diff(np.eye(COHORTS), axis=0)
    kinds: list[tuple[Array, float]] = []
    for variance, share in steps:  # each change repeats a share of the one before
        first = math.sqrt(1 - share**2)
        surprises = np.vstack([changes[:1] * first, changes[1:] - share * changes[:-1]])
        matrix = np.einsum("ij,ik", surprises, surprises) / variance
        matrix[-1, -1] += 1
        bands = np.stack([np.pad(np.diag(matrix, -k), (0, k)) for k in range(3)])
        odds = 1.0 if kinds else _ODDS_OF_STILLNESS
        kinds.append((bands, math.log(odds * first) - (COHORTS - 1) / 2 * math.log(variance)))
    return kinds
