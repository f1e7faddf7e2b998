"""One head's prior means for the creatives' weights and factors.

A weight is its prior mean, moved towards what its labels say by how sure they are. So the labels'
part can be read back, and regressed on the vectors. Each creative then counts once, however often
it was shown, and a new prior moves it only as far as its labels leave room.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array, Float32s
from online_models.content.regression import Evidence, Regression
from online_models.kalman import (
    FACTORS,
    LATENESS_VARIANCE,
    SWEPT,
    VARIANCE,
    WEIGHT,
    Priors,
    Weights,
)
from streams.columns import Columns

_LEAST_SURE = 0.01
"""A creative whose labels say less than this of its weight is not among the evidence."""
_OUTLIER = 4.0
"""In standard deviations."""


@dataclass(frozen=True)
class _Notes(Columns):
    """For each creative. [n, 1 + k] is for its weight and its factors."""

    rows: Array
    """In the table of weights, rising."""
    means: Float32s
    precisions: Float32s
    """The most that its labels have had. Drift takes that from the table, and leaves the weight."""
    campaigns: Float32s
    """The weights of its campaign, when that last had any."""
    foretold: Float32s
    """[n]: the mean of its weight before its first label."""


class ContentPriors:
    def __init__(self, priors: Priors, column: int, factors: int) -> None:
        self._variance, self._column = priors.variance, column
        self._means = np.array([WEIGHT, *range(FACTORS, FACTORS + factors)])
        self._variances = np.append(VARIANCE, self._means[1:] + factors)
        self.notes = self._blank(np.empty(0, np.int64))
        self.regression = Regression(np.zeros(1 + factors, np.float32))
        self.labelled, self.foretold = 0, 0.0
        """How many creatives have labels, and the share of their differences that was foretold."""

    def follow(self, weights: Weights, rows: Array) -> None:
        """These are the creatives' rows now. One that is new starts without the usual noise."""
        notes, is_new = self._blank(rows), weights.table[rows, VARIANCE] == 0
        _, now, before = np.intersect1d(rows * ~is_new, self.notes.rows, return_indices=True)
        for name, array in notes.arrays().items():
            array[now] = getattr(self.notes, name)[before]
        self.notes, new = notes, rows[is_new]
        weights.table[np.ix_(new, self._variances)] = self._prior(self._column)
        weights.notes[new, LATENESS_VARIANCE] = self._variance[self._column, 2]

    def observe(self, weights: Weights, campaigns: Array) -> None:
        """`campaigns` has the row of each one's campaign, or 0."""
        notes, table = self.notes, weights.table
        variances = table[np.ix_(notes.rows, self._variances)]
        precisions = 1 / variances - 1 / self._prior(self._column)
        np.maximum(notes.precisions, precisions, out=notes.precisions)
        notes.campaigns[campaigns > 0] = table[np.ix_(campaigns[campaigns > 0], self._means)]

    def fit(self, weights: Weights, blocks: Mapping[str, Array], campaigns: Array) -> None:
        """`blocks` has the creatives' vectors, and `campaigns` any label of their campaigns."""
        sure, prior = self._sureness(), self._prior(self._column)
        chosen = np.flatnonzero(sure[:, 0] > _LEAST_SURE)
        if len(chosen) < 3:
            return
        notes, sure = self.notes[chosen], sure[chosen].clip(1e-6)
        limits = _OUTLIER * np.sqrt(prior * sure)
        moves = weights.table[np.ix_(notes.rows, self._means)] - notes.means
        estimates = notes.means + moves.clip(-limits, limits) / sure
        groups, ratios = (
            np.unique(campaigns[chosen], return_inverse=True)[1],
            self._prior(0) / prior,
        )
        parts = [
            Evidence(
                estimates[:, own],
                sure[:, own].mean(1),
                groups,
                notes.campaigns[:, own],
                ratios[own][0],
            )
            for own in (slice(1), slice(1, None))[: len(prior)]
        ]
        self.regression = Regression.of({name: own[chosen] for name, own in blocks.items()}, parts)
        self.labelled, self.foretold = len(chosen), _foretold(parts[0], notes.foretold, prior[0])

    def apply(self, weights: Weights, blocks: Mapping[str, Array]) -> None:
        """Take up the regression's means."""
        notes, sure = self.notes, self._sureness()
        means = self.regression.predict(blocks, len(notes))
        moves = (means - notes.means) * (1 - sure)
        weights.table[np.ix_(notes.rows, self._means)] += moves
        weights.notes[notes.rows, SWEPT] += moves[:, 0]  # that was no sign of drift
        foretold = np.where(sure[:, 0] > _LEAST_SURE, notes.foretold, means[:, 0])
        self.notes = replace(notes, means=means, foretold=foretold)

    @contextmanager
    def centred(self, weights: Weights) -> Iterator[None]:
        """Meanwhile the table is as if all prior means were 0."""
        cells = np.ix_(self.notes.rows, self._means)
        weights.table[cells] -= self.notes.means
        yield
        weights.table[cells] += self.notes.means

    def state(self) -> dict[str, Any]:
        found = [self.labelled, self.foretold]
        return {"notes": self.notes.arrays(), "regression": vars(self.regression), "found": found}

    def restore(self, state: Mapping[str, Any]) -> None:
        """With another number of factors, what it knew of the weights stays."""
        notes, (self.labelled, self.foretold) = _Notes(**state["notes"]), state["found"]
        if notes.means.shape[1] == len(self._means):
            self.notes, self.regression = notes, Regression(**state["regression"])
            return
        self.notes = replace(self._blank(notes.rows), foretold=notes.foretold)
        for name in ("means", "precisions", "campaigns"):
            getattr(self.notes, name)[:, 0] = getattr(notes, name)[:, 0]

    def _prior(self, column: int) -> Array:
        return np.repeat(self._variance[column, :2], [1, len(self._means) - 1])

    def _sureness(self) -> Array:
        """From 0 to 1: the labels' share in each weight."""
        ratios = self.notes.precisions * self._prior(self._column)
        sure: Array = ratios / (1 + ratios)
        return sure

    def _blank(self, rows: Array) -> _Notes:
        means, precisions, campaigns = np.zeros((3, len(rows), len(self._means)), np.float32)
        return _Notes(rows.copy(), means, precisions, campaigns, np.zeros(len(rows), np.float32))


def _foretold(evidence: Evidence, means: Array, prior: float) -> float:
    """The share of the differences, less what is chance in the labels, that these means explain."""
    found = evidence.estimates + evidence.group_effects
    total, left = np.square(evidence.whitened(np.hstack([found, found - means[:, None]]))).sum(0)
    chance = prior * (1 - evidence.precisions).mean() * (len(found) - evidence.groups.max() - 1)
    return float(np.clip((total - left) / max(total - chance, total / 4, 1e-30), 0, 1))
