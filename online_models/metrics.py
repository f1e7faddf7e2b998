"""Exact measures of predicted probabilities, for whole arrays and for streams of batches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "Calibration",
    "Mean",
    "RankCounts",
    "ScoreBins",
    "auc",
    "calibration",
    "log_loss",
    "log_losses",
    "pr_auc",
]

Z_95 = 1.96
_LEAST_LIKELIHOOD = 1e-15


def log_losses(labels: ArrayLike, predictions: ArrayLike) -> NDArray[np.float64]:
    """Each row's −ln(the probability given to what happened), at most 34.5."""
    likelihood = np.subtract(predictions, np.logical_not(labels), dtype=np.float64)
    np.abs(likelihood, out=likelihood)
    np.maximum(likelihood, _LEAST_LIKELIHOOD, out=likelihood)
    return np.negative(np.log(likelihood, out=likelihood), out=likelihood)


def log_loss(labels: ArrayLike, predictions: ArrayLike) -> float:
    """
    >>> round(log_loss([1, 0], [0.5, 0.5]), 4)
    0.6931
    """
    return float(log_losses(labels, predictions).mean())


def auc(labels: ArrayLike, scores: ArrayLike) -> float | None:
    """The chance that a positive outranks a negative, a tie counting half. None if one is lacking.

    >>> auc([0, 0, 1, 1], [0.1, 0.4, 0.4, 0.8])
    0.875
    """
    return _rank(labels, scores).auc()


def pr_auc(labels: ArrayLike, scores: ArrayLike) -> float | None:
    """Average precision: the mean, over positives, of the precision at each one's score."""
    return _rank(labels, scores).pr_auc()


def calibration(labels: ArrayLike, predictions: ArrayLike) -> "Calibration":
    """
    >>> calibration([1, 0, 0, 0], [0.5, 0.5, 0.25, 0.25]).ratio
    1.5
    """
    predicted = float(np.sum(predictions, dtype=np.float64))
    return Calibration(np.size(labels), predicted, int(np.count_nonzero(labels)))


def wilson_interval(positives: float, rows: float, z: float = Z_95) -> tuple[float, float]:
    """For the number of positives to expect of so many such rows."""
    centre = positives + z * z / 2
    reach = z * math.sqrt(positives * (1 - positives / rows) + z * z / 4)
    shrink = rows / (rows + z * z)
    return (shrink * (centre - reach) if positives else 0.0), shrink * (centre + reach)


@dataclass(frozen=True)
class Calibration:
    """How many positives were predicted among some rows, and how many there were."""

    rows: int
    predicted: float
    actual: int

    @property
    def ratio(self) -> float | None:
        """Predicted over actual. Bids are too high by this factor."""
        return self.predicted / self.actual if self.actual else None

    def actual_interval(self, z: float = Z_95) -> tuple[float, float]:
        return wilson_interval(self.actual, max(self.rows, 1), z)

    def interval(self, z: float = Z_95) -> tuple[float, float]:
        """The ratios that chance leaves open. Without positives there is no upper bound."""
        fewest, most = self.actual_interval(z)
        return self.predicted / most, self.predicted / fewest if fewest else math.inf


class Mean:
    """A running mean with its standard error. Feed it differences for a paired comparison."""

    def __init__(self) -> None:
        self.count, self.total, self._squares = 0, 0.0, 0.0

    def add(self, values: NDArray[np.float64]) -> None:
        self.count += len(values)
        self.total += float(values.sum())
        self._squares += float(np.einsum("i,i", values, values))

    @property
    def value(self) -> float:
        return self.total / self.count

    @property
    def standard_error(self) -> float:
        if self.count < 2:
            return math.inf
        spread = max(self._squares - self.total * self.value, 0) / (self.count - 1)
        return math.sqrt(spread / self.count)


class RankCounts:
    """Exact AUC and PR-AUC in memory that grows with the positives alone.

    It starts from the scores of all positives, and counts negatives against them in batches.
    """

    _LONGEST_QUEUE = 8
    """Negatives wait until there are this many per distinct positive score: a search for each of
    those scores then serves them all."""

    def __init__(self, positives: NDArray[Any]) -> None:
        self._scores, self._positives = np.unique(positives, return_counts=True)
        self._under = np.zeros(len(self._scores), np.int64)
        self._tied = np.zeros_like(self._under)
        self._negatives = 0
        self._queue: list[NDArray[Any]] = []
        self._queued = 0

    def add_negatives(self, scores: NDArray[Any]) -> None:
        self._queue.append(np.array(scores))
        self._queued += len(scores)
        if self._queued >= self._LONGEST_QUEUE * len(self._scores):
            self._count_queue()

    def auc(self) -> float | None:
        self._count_queue()
        pairs = int(self._positives.sum()) * self._negatives
        beaten = self._under + self._tied / 2
        return float((beaten * self._positives).sum() / pairs) if pairs else None

    def pr_auc(self) -> float | None:
        self._count_queue()
        if not len(self._scores):
            return None
        found = self._positives[::-1].cumsum()[::-1]
        mistaken = self._negatives - self._under
        return float(np.average(found / (found + mistaken), weights=self._positives))

    def _count_queue(self) -> None:
        if self._queued:
            negatives = np.concatenate(self._queue)
            negatives.sort()
            under = negatives.searchsorted(self._scores, "left")
            tied = np.flatnonzero(negatives.take(under, mode="clip") == self._scores)
            self._tied[tied] += negatives.searchsorted(self._scores[tied], "right") - under[tied]
            self._under += under
            self._negatives += self._queued
        self._queue, self._queued = [], 0


class ScoreBins:
    """Sums by score, for quantiles of a stream. A bin is under 0.8% of its scores wide."""

    # The upper half of a positive float32 rises with it, and keeps 7 bits after the exponent.
    _COUNT = 1 << 15

    def __init__(self, sums: int) -> None:
        self.rows = np.zeros(self._COUNT, np.int64)
        self.sums = np.zeros((sums, self._COUNT))

    @staticmethod
    def of(scores: NDArray[Any]) -> NDArray[np.intp]:
        bits = np.ascontiguousarray(scores, np.float32).view(np.int32)
        return (bits >> 16).clip(0).astype(np.intp)

    def add(self, scores: NDArray[Any], *values: NDArray[Any]) -> None:
        bins = self.of(scores)
        self.rows += np.bincount(bins, minlength=self._COUNT)
        for sums, column in zip(self.sums, values, strict=True):
            sums += np.bincount(bins, column, self._COUNT)

    def quantiles(self, count: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Rows and sums of up to `count` groups of about equal size, from the lowest scores up."""
        middles = (self.rows.cumsum() - self.rows / 2) / max(self.rows.sum(), 1)
        groups = np.minimum((middles * count).astype(np.intp), count - 1)
        rows = np.bincount(groups, self.rows, count).astype(np.int64)
        sums = np.array([np.bincount(groups, column, count) for column in self.sums], np.float64)
        return rows[rows > 0], sums[:, rows > 0]


def _rank(labels: ArrayLike, scores: ArrayLike) -> RankCounts:
    positive, scores = np.asarray(labels, bool), np.asarray(scores)
    counts = RankCounts(scores[positive])
    counts.add_negatives(scores[~positive])
    return counts
