"""What a conversion is worth: the first order's value, times a factor for repeats and refunds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from online_models.delay import Feedback, labels_where
from online_models.estimators import GammaRegressor
from online_models.heads import Batch, KalmanHead, Scores, segment_count
from online_models.kalman import MAX_VALUE_RATIO, WEIGHT
from online_models.layout import Array, Layout
from online_models.settings import ModelSettings
from online_models.snapshot import Link

_PRIOR_ORDERS = 30.0
"""A campaign's repeat factor leans on the common one as if on this many orders."""
_PRIOR_TOTAL = 300.0
_REMEMBERED_ORDERS = 3000.0
_LEAST_FACTOR = 0.01
_FIRST, _NET = range(2)


class ValueModel:
    """Each bucket has an offset, so that quick converters do not speak for slow ones."""

    def __init__(self, layout: Layout, settings: ModelSettings, buckets: int) -> None:
        self.head = KalmanHead(
            layout, settings, Link.LOG, buckets, GammaRegressor(0, settings.drift)
        )
        self.head.priors = self.head.priors._replace(bucket_variance=0.05)
        self.head.priors.drift[0] /= 10  # baskets change more slowly than rates do
        self._orders = np.zeros((segment_count(layout), 2))
        """Per campaign, first orders and net revenue, in units of the order that was expected."""
        self._totals = np.zeros((1, 3))
        """First orders as expected, as they came, and their number. The Gamma loss balances
        ratios, so noise in the scores would leave the sum too high without this."""
        self.common_shift = 0.0
        self.shifts = np.zeros(segment_count(layout), np.float32)
        """These two lead from the log of a quick first order to the log of the whole value."""

    def run(self, batch: Batch, said: Feedback) -> Scores:
        """`asked` has one column: the log of the value."""
        first = said.closes & (said.converted_in == said.bucket)
        settled = said.closes & ~np.isnan(said.revenue)
        wanted = said.asked | settled
        labels = labels_where(first, said.first_value)
        scores = self.head.run(batch, wanted, labels, buckets=said.bucket)
        quick = scores.asked[:, 0]
        self._settle(batch.segments[settled], said, settled, quick[settled[wanted]])
        shift = self.common_shift + self.shifts[batch.segments[said.asked]]
        known = ~np.isnan(scores.before)
        expected = np.exp(scores.before[known].astype(np.float64))
        orders = np.minimum(labels[scores.learned[known]], MAX_VALUE_RATIO * expected)
        totals = np.stack([expected, orders, np.ones(len(orders))], axis=1)
        np.add.at(self._totals, np.zeros(len(orders), np.intp), totals)  # in order, unlike a sum
        whole = (quick[said.asked[wanted]] + shift)[:, None]
        return Scores(whole, scores.learned[known], scores.before[known])

    def refresh(self, segments: Array, shares: Array) -> None:
        """Work out the shifts anew. `segments` starts with 0, and `shares` [c, K] says in which
        buckets each one's orders come."""
        orders = self._orders[segments]
        total = orders.sum(axis=0) + _PRIOR_ORDERS
        common = total[_NET] / total[_FIRST]
        factors = (orders[:, _NET] + _PRIOR_ORDERS * common) / (orders[:, _FIRST] + _PRIOR_ORDERS)
        later = np.exp([0, *self.head.model.weights.shared[1:, WEIGHT]])
        shifts = np.log(np.maximum(factors, _LEAST_FACTOR) * (shares * later).sum(axis=1))
        expected, came, count = self._totals[0]
        balance = 1 + (came / expected - 1) * count / (count + _PRIOR_TOTAL) if expected else 1
        self._totals *= _REMEMBERED_ORDERS / max(count, _REMEMBERED_ORDERS)
        self.common_shift = float(shifts[0] + np.log(balance))
        self.shifts[segments] = shifts - shifts[0]
        fade = _REMEMBERED_ORDERS / np.maximum(orders[:, _FIRST], _REMEMBERED_ORDERS)
        self._orders[segments] = orders * fade[:, None]

    def forget(self, segments: Array) -> None:
        self._orders[segments] = self.shifts[segments] = 0

    def state(self, segments: Array) -> dict[str, Any]:
        orders, shifts = self._orders[segments], self.shifts[segments]
        common = {"totals": self._totals, "common_shift": self.common_shift}
        return {"orders": orders, "shifts": shifts, **common}

    def restore(self, state: Mapping[str, Any], segments: Array) -> None:
        self._orders[segments], self.shifts[segments] = state["orders"], state["shifts"]
        self._totals, self.common_shift = state["totals"], state["common_shift"]

    def _settle(self, segments: Array, said: Feedback, settled: Array, scores: Array) -> None:
        amounts = np.stack([said.first_value[settled], said.revenue[settled]], axis=1)
        units = np.nan_to_num(amounts / np.exp(scores.astype(np.float64))[:, None])
        # A huge first order shrinks together with its refund. A huge later one is cut off.
        units /= np.maximum(units[:, [_FIRST]] / MAX_VALUE_RATIO, 1)
        np.add.at(self._orders, segments, units.clip(-MAX_VALUE_RATIO, 2 * MAX_VALUE_RATIO))
