"""A monotonic correction of a head's score, learned from closed labels.

The correction is a shift at each knot, joined by straight lines and level beyond the ends.
"""

from dataclasses import dataclass, field

import numpy as np

from bidloop_contract.arrays import Array, Float64s
from online_models.distillation.losses import curvature, loss, score_of, slope
from online_models.teacher import Link

KNOTS = np.arange(-14.0, 5.0)
"""Scores, one apart."""

_MEMORIES = np.array([4000.0, 400.0])
"""After how many positives the long and the short tally have faded by a factor of e."""
_LEAST_SLOPE = 0.25
_DOUBT = 3.0
"""The gain in log-likelihood that a correction must exceed. Chance alone gives about 1."""
_LEVEL, _BEND, _REACH = 0.1, 0.1, 2.5
_PRIOR = np.linalg.inv(
    _LEVEL**2
    + _BEND**2 * np.exp(-0.5 * np.square(np.subtract.outer(KNOTS, KNOTS) / _REACH))
    + 1e-5 * np.eye(len(KNOTS))
)
"""The precision of the shifts before any label: near zero, and smooth."""


def calibrated(scores: Array, shifts: Array) -> Array:
    return np.asarray(scores + np.interp(scores, KNOTS, shifts))


@dataclass
class Calibrator:
    tallies: Float64s = field(default_factory=lambda: np.zeros((len(_MEMORIES), 3, len(KNOTS))))
    """For each memory, the examples, predicted positives and real positives near each knot."""

    def observe(self, scores: Array, predicted: Array, labels: Array, weights: Array) -> None:
        """Count examples, oldest first, whose labels the predictions had not seen."""
        place = np.clip(scores - KNOTS[0], 0, len(KNOTS) - 1.001)
        left = place.astype(np.intp)
        # Age is in predicted positives: by real ones, a label would decide its own weight.
        passed = np.cumsum(predicted * weights, dtype=np.float64)
        for tally, memory in zip(self.tallies, _MEMORIES, strict=True):
            tally *= np.exp(-passed[-1] / memory)
            faded = weights * np.exp((passed - passed[-1]) / memory)
            for sums, amounts in zip(tally, (1, predicted, labels), strict=True):
                sums += np.bincount(left, faded * amounts * (left + 1 - place), len(KNOTS))
                sums += np.bincount(left + 1, faded * amounts * (place - left), len(KNOTS))

    def shifts(self, link: Link) -> Array:
        """The long tally's fit, as far as it beats chance and the short tally still bears it out.

        The online models correct themselves, so an old gap may be gone already.
        """
        counts = self.tallies[:, 0]
        predicted, rates = self.tallies[:, 1:].swapaxes(0, 1) / np.maximum(counts, 1e-12)
        scores = score_of(link, predicted)
        shifts = np.zeros(len(KNOTS))
        for _ in range(6):
            gradient = counts[0] * slope(link, scores[0] + shifts, rates[0]) + _PRIOR @ shifts
            hessian = np.diag(counts[0] * curvature(link, scores[0] + shifts)) + _PRIOR
            shifts -= np.clip(np.linalg.solve(hessian, gradient), -0.5, 0.5)

        def gain(memory: int, share: float) -> float:
            before = loss(link, scores[memory], rates[memory])
            after = loss(link, scores[memory] + share * shifts, rates[memory])
            return float(counts[memory] @ (before - after))

        if gain(0, 1) <= _DOUBT:
            return np.zeros(len(KNOTS))
        lately = max(np.linspace(0, 1, 11).tolist(), key=lambda share: gain(1, share))
        shifts *= min(lately, 1 - _DOUBT / gain(0, 1))
        # Shrinking the whole keeps the order of any two scores, and the curve's shape.
        steepest_fall = max(-np.diff(shifts).min(), 1e-9)
        return np.asarray(shifts * min(1, (1 - _LEAST_SLOPE) / steepest_fall))
