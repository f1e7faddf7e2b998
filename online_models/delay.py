"""Ways to learn conversions that come late: delay buckets, and the baselines to compare with.

All read the same feedback, so they differ only in which examples they make of it, and when.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bidloop_contract.arrays import Array, Bools, Float32s, Int8s
from online_models.heads import Batch, Head, HeadScores
from online_models.teacher import Link


@dataclass(frozen=True)
class Feedback:
    """What each event of a batch says. Clicks that cannot be observed say nothing.

    For a later step or a view, the parent event stands in the place of the click.
    """

    asked: Bools
    """It is to be scored."""
    clicked: Float32s
    """An impression's label, or NaN."""
    opens: Bools
    """A click's window opens."""
    converts: Bools
    """A click's first order arrives, in `bucket`."""
    closes: Bools
    """A click's `bucket` closes."""
    bucket: Int8s
    converted_in: Int8s
    """Where a bucket closes: the bucket of the first order so far, or one beyond the last."""
    paid_in: Int8s
    """The same for the first order with a value above 0."""
    first_value: Float32s
    revenue: Float32s
    """Where the last bucket closes, net revenue. Where a click converts, that order's value."""
    earned: Float32s
    """Where a bucket closes, the net revenue that came in it."""
    head: Int8s
    """Where a goal is reached or a bucket closes, the number of the goal's head."""
    viewed: Bools
    """There, whether the funnel began with a view."""
    view_revenue: Bools
    """A bucket closes after a view-through. It says nothing of the chance of a click converting."""
    at_risk: Bools
    """A bucket closes on one who had not converted before it, even if that may not be learned."""
    will_convert: Array | None = None
    """Where a window opens: what only the oracle knows."""

    def of_head(self, number: int) -> "Feedback":
        own = self.head == number
        converts, closes, at_risk = self.converts & own, self.closes & own, self.at_risk & own
        return replace(self, converts=converts, closes=closes, at_risk=at_risk)

    def of_revenue(self, number: int, of_views: int | None) -> "Feedback":
        """For the goal of the head with this `number`, whose views have a head of their own."""
        own = self.head == number
        converts = self.converts & (own if of_views is None else own | (self.head == of_views))
        return replace(self, converts=converts, closes=(self.closes | self.view_revenue) & own)


HeadMaker = Callable[..., Head]
"""Takes a link, and optionally `buckets` and `fake_negatives`."""


def labels_where(chosen: Array, labels: Array) -> Array:
    return np.where(chosen, labels, np.float32(np.nan))


class DelayBuckets:
    """When a bucket closes on a click that had not converted before: did it convert in it?"""

    def __init__(self, make_head: HeadMaker, buckets: int) -> None:
        self.heads = [make_head(Link.HAZARD, buckets=buckets)]

    def run(self, batch: Batch, said: Feedback, shifts: Array | None = None) -> HeadScores:
        """Those who are at risk are scored too."""
        labels = labels_where(said.closes & said.at_risk, said.converted_in == said.bucket)
        asked = said.asked | said.at_risk
        return self.heads[0].run(batch, asked, labels, buckets=said.bucket, shifts=shifts)


class Waiting:
    """One label per click, as it stands when bucket `wait` closes. Later orders are ignored."""

    def __init__(self, make_head: HeadMaker, wait: int) -> None:
        self.heads, self._wait = [make_head(Link.LOGISTIC)], wait

    def run(self, batch: Batch, said: Feedback) -> HeadScores:
        due = said.closes & (said.bucket == self._wait)
        labels = labels_where(due, said.converted_in <= self._wait)
        return self.heads[0].run(batch, said.asked, labels)


class Oracle:
    """Knows each click's final label as it is clicked."""

    def __init__(self, make_head: HeadMaker) -> None:
        self.heads = [make_head(Link.LOGISTIC)]

    def run(self, batch: Batch, said: Feedback) -> HeadScores:
        if said.will_convert is None:
            raise ValueError('delay = "oracle" looks ahead, which only a backtest can')
        return self.heads[0].run(batch, said.asked, labels_where(said.opens, said.will_convert))


class FakeNegativeWeighting:
    """Ktena et al., 2019. Every click is a negative at once, and comes again as a positive if
    it converts. The kernel weighs them, since the weights use the current prediction."""

    def __init__(self, make_head: HeadMaker) -> None:
        self.heads = [make_head(Link.LOGISTIC, fake_negatives=True)]

    def run(self, batch: Batch, said: Feedback) -> HeadScores:
        labels = labels_where(said.opens | said.converts, said.converts)
        return self.heads[0].run(batch, said.asked, labels)


class ElapsedSampling:
    """ES-DFM, Yang et al., 2021. A click is labelled when bucket `wait` closes, and comes again
    as a positive if it converts later. Positives weigh 1 + p_dp and negatives (1 + p_dp)·p_rn.

    p_dp is the chance of such a delayed positive, and p_rn that an observed negative is a real
    one. Two further models learn them from closed windows.
    """

    def __init__(self, make_head: HeadMaker, wait: int, last: int) -> None:
        self.heads = [make_head(Link.LOGISTIC) for _ in range(3)]
        self._wait, self._last = wait, last

    def run(self, batch: Batch, said: Feedback) -> HeadScores:
        main, delayed, fake = self.heads
        observed = said.closes & (said.bucket == self._wait)
        repeated = said.converts & (said.bucket > self._wait)
        early, examples = said.converted_in <= self._wait, observed | repeated
        positive = repeated | early

        mature = said.closes & (said.bucket == self._last)
        late = ~early & (said.converted_in <= self._last)
        p_dp = _chance(delayed.run(batch, examples, labels_where(mature, late)))
        p_rn = 1 - _chance(fake.run(batch, examples, labels_where(mature & ~early, late)))
        importance = np.ones(len(examples), np.float32)
        importance[examples] = (1 + p_dp) * np.where(positive[examples], 1, p_rn)
        return main.run(batch, said.asked, labels_where(examples, positive), importance)


DelayMethod = DelayBuckets | Waiting | Oracle | FakeNegativeWeighting | ElapsedSampling


def delay_method(name: str, make_head: HeadMaker, buckets: int) -> DelayMethod:
    last = buckets - 1
    wait = min(1, last)  # an hour, for a window of days
    methods: dict[str, Callable[[], DelayMethod]] = {
        "buckets": lambda: DelayBuckets(make_head, buckets),
        "naive": lambda: Waiting(make_head, wait),
        "mature": lambda: Waiting(make_head, last),
        "oracle": lambda: Oracle(make_head),
        "fnw": lambda: FakeNegativeWeighting(make_head),
        "es-dfm": lambda: ElapsedSampling(make_head, wait, last),
    }
    return methods[name]()


def _chance(scores: HeadScores) -> Array:
    return Link.LOGISTIC.predict(np.ascontiguousarray(scores.asked[:, 0]))
