"""What a cross of two fields would add to a head, measured by shadow weights on its residuals."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bidloop_contract.arrays import Array, Float32s, Int32s
from online_models.teacher import Link
from streams.columns import Columns
from streams.kernels import compiled

_VARIANCES = np.array([0.05, 0.3, 1.5], np.float32)
"""The priors under which each pair is tried."""
_NEGATIVES = 4.0
"""About so many are kept for each positive."""
_LAG = 32
"""A row is predicted without the latest rows, which are one in so many. A burst of one user's
events would otherwise predict itself, and a bidder's version is never that fresh."""
_FIRST, _SECOND = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)


@dataclass(frozen=True)
class Residuals(Columns):
    """All positives and some negatives, oldest first."""

    slots: Int32s
    scores: Float32s
    """The log-odds of a positive among rows that are kept as these were."""
    labels: Float32s


def thinned(link: Link, scores: Array, labels: Array, kept_before: float) -> tuple[Array, Array]:
    """Which examples to keep, and their log-odds among those. Likely negatives are preferred."""
    rates = np.exp(scores.clip(-30, 3))
    odds = (np.expm1(rates) if link is Link.HAZARD else rates) / np.float32(kept_before)
    shares = np.minimum(_NEGATIVES * odds, 1)
    # A score's last bits are as good as a coin, and the same in any batch.
    draws = scores.view(np.uint32) * np.uint32(2_654_435_761) / 2.0**32
    kept = np.flatnonzero((labels > 0) | (draws < shares))
    return kept, np.log(odds[kept] / shares[kept])


class Gain(NamedTuple):
    nats: float
    """By how much the shadow weights lowered the loss, each before it had learned that row."""
    variance: float
    """The prior under which they did best."""


class Shadow:
    def __init__(self, columns: Array, scores: Array, labels: Array) -> None:
        """`columns` [W, n] has the rows' slots."""
        self._columns, self._scores, self._labels = columns, scores, labels
        chances = Link.LOGISTIC.predict(scores)
        self._errors, self._curvatures = labels - chances, chances * (1 - chances)
        self.loss = float(np.logaddexp(0, np.where(labels > 0, -scores, scores)).sum())
        self._tallies = np.empty((2 << len(scores).bit_length(), 2), np.float32)
        self._alone: dict[int, float] = {}

    @classmethod
    def of(cls, rows: Residuals) -> Self:
        return cls(np.ascontiguousarray(rows.slots.T), rows.scores, rows.labels)

    def without(self, effects: Array) -> Self:
        """As if the head had lacked this part of each score."""
        return type(self)(self._columns, self._scores - effects, self._labels)

    def gain(self, first: int, second: int) -> Gain:
        """That of a pair of columns, beyond what each gains alone by mending its own weights."""
        for column in {first, second} - self._alone.keys():
            self._alone[column] = max(float(self._gains(column, column).max()), 0.0)
        gains = self._gains(first, second)
        beyond = float(gains.max()) - self._alone[first] - self._alone[second]
        return Gain(beyond, float(_VARIANCES[gains.argmax()]))

    def weights(self, values: Array, variance: float) -> Array:
        """[values, 2]: what each value has learned, and its variance. Values count from 0."""
        precisions = np.bincount(values, self._curvatures) + 1 / variance
        return np.stack([np.bincount(values, self._errors) / precisions, 1 / precisions], axis=1)

    def _gains(self, first: int, second: int) -> Array:
        gains, pair = np.zeros(len(_VARIANCES)), (self._columns[first], self._columns[second])
        self._tallies.fill(0)
        _try(*pair, self._errors, self._curvatures, self._tallies, gains)
        return gains


@compiled(cache=True, allocates=True)
def _try(
    firsts: Array, seconds: Array, errors: Array, curvatures: Array, tallies: Array, gains: Array
) -> None:
    """The loss is taken to second order."""
    mixed = (firsts.astype(np.uint64) * _FIRST + seconds.astype(np.uint64)) * _SECOND
    cells, lag = (mixed >> np.uint64(32)) & np.uint64(len(tallies) - 1), len(errors) // _LAG + 1
    for row in range(lag, len(errors)):
        tallies[cells[row - lag], 0] += errors[row - lag]
        tallies[cells[row - lag], 1] += curvatures[row - lag]
        for at in range(len(_VARIANCES)):
            weight = tallies[cells[row], 0] / (tallies[cells[row], 1] + 1 / _VARIANCES[at])
            gains[at] += weight * (errors[row] - weight * curvatures[row] / 2)
