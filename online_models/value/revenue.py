"""A goal's revenue to the end of its window, learned bucket by bucket from the features."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from online_models.delay import Feedback, labels_where
from online_models.estimators import GammaRegressor
from online_models.heads import Batch, HeadScores, KalmanHead
from online_models.kalman import VARIANCE, WEIGHT
from online_models.layout import Layout
from online_models.segments import segment_count, sparse_zeros
from online_models.settings import ModelSettings
from online_models.teacher import Link
from online_models.value.payers import Payers

_SIZES = np.exp2(np.arange(-16, 48) + 0.5)
"""Amounts are counted by their power of two."""
_FEWEST, _OWN_SIZES, _REMEMBERED = 5, 30, 5000.0
_BEYOND_OTHERS = 4.0
"""No amount counts for more than so many times the third largest."""
_PRIOR_UNITS = 30.0
_BIAS_VARIANCE, _OFFSET_VARIANCE = 0.05, 1e-6
_TINY = 1e-20
_UNIT, _CAP, _NET_CAP = range(3)


class RevenueModel:
    """When a bucket closes on one who has converted: how much did they bring in that bucket?

    It is a Poisson regression, so the predictions for each value of a feature add up to its
    revenue. A bucket has one level for those who converted in it, and one for those from before.
    Levels differ a thousandfold, so they are counted and not learned. The regression would
    otherwise blame a new bucket's surprise on the features of its first users.
    """

    def __init__(self, layout: Layout, settings: ModelSettings, buckets: int) -> None:
        model, segments = GammaRegressor(drift=settings.drift), segment_count(layout)
        self.head = KalmanHead(layout, settings, Link.LOG, 2 * buckets - 1, model, poisson=True)
        self.head.priors.drift[0] /= 10  # baskets change more slowly than rates do
        self.head.priors = self.head.priors._replace(offset_variance=0.1)
        model.weights.shared[:] = 0, _OFFSET_VARIANCE, 0  # these only follow a level's drift
        model.weights.shared[0, VARIANCE] = _BIAS_VARIANCE
        self._tallies = np.zeros((2 * buckets - 1, 2))
        """In units: each level's revenue, and what the regression gave without the level."""
        self._levels = np.full(2 * buckets - 1, np.nan)
        """Their ratio at the last refresh. NaN until the bucket has closed."""
        self._trust = np.zeros(2 * buckets - 1)
        """How much a label counts. While its level is unsure, so is what it says of features."""
        self.payers, self._buckets = Payers(segments, buckets), buckets
        self._sizes = sparse_zeros((segments, len(_SIZES)), np.float32)
        self._scales = np.zeros((segments, 3))
        """The amount that counts as one event, and the most that counts in the regression and in
        the net sum. A campaign that has none yet takes those of segment 0."""
        self._sums = np.zeros((segments, 2))
        """In units: what the regression was taught, and net revenue, with refunds and whales."""
        self._totals = np.zeros((1, 2))
        """In units: what it was taught, and what it had predicted for that. A large amount moves
        the weights by less than its share, so without this the sum would stay too low."""
        self.common_shift = np.nan
        self.shifts = np.zeros(segments, np.float32)
        """These two lead from the score without any offset to the log of the whole value."""

    def run(self, batch: Batch, said: Feedback) -> HeadScores:
        """`asked` has one column: the log of the value."""
        self.payers.add(batch.segments, said)
        told = np.flatnonzero(said.closes & (said.converted_in <= said.bucket))
        segments, earned = batch.segments[told], said.earned[told]
        known = ~np.isnan(said.first_value[told]) | self.payers.blank_is_free[segments]
        known &= ~np.isnan(earned)
        told, segments, earned = told[known], segments[known], earned[known]
        powers = (np.floor(np.log2(earned[earned > 0])) + 16).clip(0, len(_SIZES) - 1)
        np.add.at(self._sizes, (segments[earned > 0], powers.astype(np.intp)), 1)

        scales = self._scales[segments * (self._scales[segments, _UNIT] > 0)]
        unit, cap, net_cap = scales.T
        labels, importance = np.full((2, len(said.asked)), np.nan, np.float32)
        labels[told] = labels_where(unit > 0, earned.clip(0, cap))
        importance[told] = 1 / np.maximum(unit, 1e-30)
        places = said.bucket + (said.converted_in < said.bucket) * (self._buckets - 1)
        trust, shifts = np.zeros((2, len(labels)), np.float32)
        trust[told] = self._trust[places[told]]
        has_level = trust > 0
        shifts[has_level] = np.log(self._levels[places[has_level]])
        # An event that is only scored gets no campaign's offset, since the shifts hold those.
        unscored = replace(batch, segments=batch.segments * ~said.asked)
        scores = self.head.run(unscored, said.asked, labels, importance * trust, places, shifts)
        learned = scores.learned
        tallied = np.stack([labels[learned], np.exp(scores.before - shifts[learned])], axis=1)
        np.add.at(self._tallies, places[learned], tallied * importance[learned, None])
        sums = np.stack([labels[told], earned.clip(-cap, net_cap)], 1) * importance[told, None]
        np.add.at(self._sums, segments[unit > 0], sums[unit > 0])

        own = batch.segments[said.asked]
        base = scores.asked[:, 0] + self.common_shift + self.shifts[own]
        learned, before = learned[has_level[learned]], scores.before[has_level[learned]]
        weights = np.exp(before) * importance[learned]
        totals = np.stack([labels[learned] * importance[learned], weights], axis=1)
        np.add.at(self._totals, np.zeros(len(learned), np.intp), totals)  # in order, unlike a sum
        return HeadScores(base[:, None], learned, before, labels[learned], weights)

    def refresh(self, segments: Array, shares: Array) -> None:
        """Work out the shifts anew. `segments` starts with 0, and `shares` [c, K] says in which
        buckets each one's conversions come."""
        self.payers.refresh(segments)
        self._rescale(segments)
        closed = self._tallies[:, 1] > 0
        self._levels[closed] = self._tallies[closed, 0] / self._tallies[closed, 1]
        self._trust = self._tallies[:, 0] / (self._tallies[:, 0] + _PRIOR_UNITS)
        if not self._trust.any():
            return
        taught, net = self._sums[segments].T
        common = (net.sum() + _PRIOR_UNITS) / (taught.sum() + _PRIOR_UNITS)
        factors = np.maximum((net + _PRIOR_UNITS * common) / (taught + _PRIOR_UNITS), 0.01)
        came, predicted = self._totals[0] + _PRIOR_UNITS
        self._totals *= _REMEMBERED / max(came, _REMEMBERED)
        shifts = np.log(self.by_edge(segments, shares)[:, -1] * factors * came / predicted)
        self.common_shift, self.shifts[segments] = float(shifts[0]), shifts - shifts[0]
        self._sums[segments] *= _REMEMBERED / np.maximum(taught, _REMEMBERED)[:, None]

    def by_edge(self, segments: Array, shares: Array) -> Array:
        """[c, K]: the value within each edge, given a conversion by then, for a score of zero."""
        shared, offsets = self.head.model.weights.shared, self.head.model.weights.offsets
        own = np.append(0, shared[1:, WEIGHT]) + offsets[segments % len(offsets), :, WEIGHT]
        first, later = np.hsplit(np.exp(own) * np.nan_to_num(self._levels), [self._buckets])
        # A bucket that has never closed takes the others' mean.
        shares = np.where(np.isnan(self._levels[: self._buckets]), _TINY, shares + _TINY)
        so_far = shares.cumsum(axis=1)
        brought = shares * first + np.pad(so_far[:, :-1] * later, [(0, 0), (1, 0)])
        values: Array = np.maximum(brought.cumsum(axis=1) / so_far, _TINY)
        return values

    def forget(self, segments: Array) -> None:
        self.payers.forget(segments)
        for array in self._arrays().values():
            array[segments] = 0

    def state(self, segments: Array) -> dict[str, Any]:
        own = {name: array[segments] for name, array in self._arrays().items()}
        own |= {"tallies": self._tallies, "levels": self._levels, "trust": self._trust}
        own["totals"] = self._totals
        return own | {"common_shift": self.common_shift, "payers": self.payers.state(segments)}

    def restore(self, state: Mapping[str, Any], segments: Array) -> None:
        for name, array in self._arrays().items():
            array[segments] = state[name]
        self._tallies, self._levels, self._trust = state["tallies"], state["levels"], state["trust"]
        self._totals, self.common_shift = state["totals"], state["common_shift"]
        self.payers.restore(state["payers"], segments)

    def _arrays(self) -> dict[str, Array]:
        return {
            "sizes": self._sizes,
            "scales": self._scales,
            "sums": self._sums,
            "shifts": self.shifts,
        }

    def _rescale(self, segments: Array) -> None:
        """The unit is the amount that the average money came in, which is how noisy sums are."""
        sizes = self._sizes[segments].astype(np.float64)
        counts, together = sizes.sum(axis=1), sizes.sum(axis=0)
        self._sizes[segments] *= _REMEMBERED / np.maximum(counts, _REMEMBERED)[:, None]
        if together.sum() < _FEWEST:
            return
        sizes[0], sizes[counts < _OWN_SIZES] = together, together
        third = (sizes[:, ::-1].cumsum(axis=1) >= 3).argmax(axis=1)
        caps = _BEYOND_OTHERS * _SIZES[::-1][third]
        capped = np.minimum(_SIZES, caps[:, None])
        units = (sizes * capped**2).sum(axis=1) / (sizes * capped).sum(axis=1)
        self._scales[segments] = np.stack([units, caps, np.maximum(caps, caps[0])], axis=1)
