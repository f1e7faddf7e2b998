"""What a conversion is worth: the chance that it pays, times its first order and what follows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from online_models.delay import Feedback, labels_where
from online_models.estimators import GammaRegressor
from online_models.heads import Batch, HeadScores, KalmanHead
from online_models.kalman import WEIGHT
from online_models.layout import Layout
from online_models.segments import segment_count
from online_models.settings import ModelSettings
from online_models.teacher import Link
from online_models.value.payers import Payers
from online_models.value.tail import BODY, Tail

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
            layout, settings, Link.LOG, buckets, GammaRegressor(drift=settings.drift)
        )
        self.head.priors = self.head.priors._replace(bucket_variance=0.05)
        self.head.priors.drift[0] /= 10  # baskets change more slowly than rates do
        self.head.loss = self.head.loss._replace(largest_ratio=BODY)
        segments = segment_count(layout)
        self.payers = Payers(segments, buckets)
        self._first_tail, self._later_tail = Tail(segments), Tail(segments)
        self._orders = np.zeros((segments, 2))
        """Per campaign, first orders and net revenue, in units of the order that was expected."""
        self._totals = np.zeros((1, 3))
        """First orders as expected, as they came, and their number. The Gamma loss balances
        ratios, so noise in the scores would leave the sum too high without this."""
        self.common_shift = 0.0
        self.shifts = np.zeros(segments, np.float32)
        """These two lead from the log of a quick first order to the log of the whole value."""

    def run(self, batch: Batch, said: Feedback) -> HeadScores:
        """`asked` has one column: the log of the value."""
        self.payers.add(batch.segments, said)
        settled = said.closes & (said.first_value > 0) & ~np.isnan(said.revenue)
        wanted = said.asked | settled
        labels = labels_where(said.closes & (said.paid_in == said.bucket), said.first_value)
        scores = self.head.run(batch, wanted, labels, buckets=said.bucket)
        quick = scores.asked[:, 0]
        self._settle(batch.segments[settled], said, settled, quick[settled[wanted]])
        known = ~np.isnan(scores.before)
        learned, before = scores.learned[known], scores.before[known]
        self._balance(batch.segments[learned], labels[learned], before)
        shift = self.common_shift + self.shifts[batch.segments[said.asked]]
        capped = np.minimum(labels[learned], BODY * np.exp(before))
        return HeadScores(
            (quick[said.asked[wanted]] + shift)[:, None],
            learned,
            before,
            capped,
            np.ones_like(before),
        )

    def refresh(self, segments: Array, shares: Array) -> None:
        """Work out the shifts anew. `segments` starts with 0, and `shares` [c, K] says in which
        buckets each one's orders come."""
        orders = self._orders[segments]
        total = orders.sum(axis=0) + _PRIOR_ORDERS
        common = total[_NET] / total[_FIRST]
        factors = (orders[:, _NET] + _PRIOR_ORDERS * common) / (orders[:, _FIRST] + _PRIOR_ORDERS)
        factors = np.maximum(factors, _LEAST_FACTOR)
        expected, came, count = self._totals[0]
        balance = 1 + (came / expected - 1) * count / (count + _PRIOR_TOTAL) if expected else 1
        first = factors * balance + np.minimum(factors, 1) * self._first_tail.refresh(segments)
        slower = (shares * np.exp([0, *self.head.model.weights.shared[1:, WEIGHT]])).sum(axis=1)
        whole = first * slower + self._later_tail.refresh(segments)
        shifts = np.log(whole * self.payers.refresh(segments))
        self.common_shift, self.shifts[segments] = float(shifts[0]), shifts - shifts[0]
        self._totals *= _REMEMBERED_ORDERS / max(count, _REMEMBERED_ORDERS)
        fade = _REMEMBERED_ORDERS / np.maximum(orders[:, _FIRST], _REMEMBERED_ORDERS)
        self._orders[segments] = orders * fade[:, None]

    def forget(self, segments: Array) -> None:
        self._orders[segments] = self.shifts[segments] = 0
        for part in self._parts().values():
            part.forget(segments)

    def state(self, segments: Array) -> dict[str, Any]:
        orders, shifts = self._orders[segments], self.shifts[segments]
        common = {"totals": self._totals, "common_shift": self.common_shift}
        parts = {name: part.state(segments) for name, part in self._parts().items()}
        return {"orders": orders, "shifts": shifts, **common, **parts}

    def restore(self, state: Mapping[str, Any], segments: Array) -> None:
        self._orders[segments], self.shifts[segments] = state["orders"], state["shifts"]
        self._totals, self.common_shift = state["totals"], state["common_shift"]
        for name, part in self._parts().items():
            if name in state:
                part.restore(state[name], segments)

    def _balance(self, segments: Array, orders: Array, scores: Array) -> None:
        expected = np.exp(scores.astype(np.float64))
        ratios = orders / expected
        weights = self._first_tail.add(segments, ratios, expected)
        totals = np.stack([weights, np.minimum(ratios, BODY) * weights, weights > 0], axis=1)
        np.add.at(self._totals, np.zeros(len(orders), np.intp), totals)  # in order, unlike a sum

    def _settle(self, segments: Array, said: Feedback, settled: Array, scores: Array) -> None:
        expected = np.exp(scores.astype(np.float64))
        known = np.flatnonzero(expected > 0)
        segments, expected = segments[known], expected[known]
        first, net = (a[settled][known] / expected for a in (said.first_value, said.revenue))
        later = net - first
        self._later_tail.add(segments, np.maximum(later, 0), expected)
        # A whale's first order shrinks together with its refund.
        shrink = np.minimum(BODY / first, 1)
        later = np.where(later < 0, later * shrink, later).clip(-2 * BODY, BODY)
        np.add.at(self._orders, segments, np.stack([first * shrink, first * shrink + later], 1))

    def _parts(self) -> dict[str, Payers | Tail]:
        return {"payers": self.payers, "first": self._first_tail, "later": self._later_tail}
