"""The chance of reaching a goal from its parent event, and the delays with which that comes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bidloop_contract.arrays import Array, Float32s
from bidloop_contract.config.goals import VIEW_SAMPLE, GoalHead
from online_models.delay import DelayBuckets, Feedback, HeadMaker, delay_method
from online_models.heads import Batch, HeadScores, KalmanHead
from online_models.kalman import SHOWN, VARIANCE, WEIGHT
from online_models.teacher import Link, TeacherHead

_REMEMBERED_ORDERS = 10_000.0
_LEAST_GUESS, _SUREST_GUESS = 1e-4, 0.1
_PRIOR_ORDERS, _REMEMBERED_FOR_LIFT = 20.0, 3000.0


class GoalScores(NamedTuple):
    head: HeadScores
    asked: Float32s
    """The asked events' scores, for the whole window."""
    hazards: Float32s
    """[m, K]: their hazard in each bucket. NaN with a baseline."""
    at_risk: Float32s
    """The same for those who are at risk in a bucket that closes, before that was learned."""


class GoalModel:
    def __init__(self, head: GoalHead, delay: str, make_head: HeadMaker, after_views: bool) -> None:
        """`after_views` says that the step before may be a view-through."""
        self._of_views, self._buckets = head.of_views, len(head.edges)
        self._delay = delay_method(delay, make_head, self._buckets)
        self.heads, self.link = self._delay.heads, self._delay.heads[0].link
        self.kalman = self.heads[0] if isinstance(self.heads[0], KalmanHead) else None
        self._delays = np.zeros((2, self._buckets))
        """Per bucket, parents at risk and first orders, over all campaigns."""
        self._lifts = after_views and self.kalman is not None
        self._by_origin = np.zeros((2, 2))
        """After a click and after a view: the orders that were expected of a click, and came."""
        self.view_lift = 1.0
        """Those who came by a view go on so much more or less often."""

    def run(self, batch: Batch, said: Feedback) -> GoalScores:
        if self._lifts and isinstance(self._delay, DelayBuckets):
            result = self._delay.run(batch, said, said.viewed * np.log(self.view_lift))
            self._tally_origins(result, said)
        else:
            result = self._delay.run(batch, said)
        buckets, converted_in = said.bucket[said.closes], said.converted_in[said.closes]
        np.add.at(self._delays[0], buckets[converted_in >= buckets], 1.0)
        np.add.at(self._delays[1], buckets[converted_in == buckets], 1.0)
        if not isinstance(self._delay, DelayBuckets):
            counts = len(result.asked), np.count_nonzero(said.at_risk)
            hazards, at_risk = (np.full((n, self._buckets), np.nan, np.float32) for n in counts)
            return GoalScores(result, result.asked[:, 0], hazards, at_risk)
        both, asked = np.exp(result.asked.clip(-np.inf, 30)), said.asked[said.asked | said.at_risk]
        hazards, at_risk = both.compress(asked, axis=0), both.compress(~asked, axis=0)
        total = sum(hazards.T[1:], start=hazards[:, 0])
        scores = np.log(np.maximum(total, np.finfo(np.float32).tiny))
        return GoalScores(result, scores, hazards, at_risk)

    def refresh(self, segments: Array) -> Array:
        """Returns [c, K]: in which buckets each of these campaigns' first orders come."""
        shares = self.order_shares(segments)
        self._delays *= _REMEMBERED_ORDERS / max(self._delays[1].sum(), _REMEMBERED_ORDERS)
        (expected, came), (expected_of_views, came_of_views) = self._by_origin
        usual = (came + _PRIOR_ORDERS) / (expected + _PRIOR_ORDERS)
        lift = (came_of_views / usual + _PRIOR_ORDERS) / (expected_of_views + _PRIOR_ORDERS)
        self.view_lift = float(lift)
        self._by_origin *= _REMEMBERED_FOR_LIFT / max(came + came_of_views, _REMEMBERED_FOR_LIFT)
        return shares

    def order_shares(self, segments: Array) -> Array:
        at_risk, orders = self._counts()
        left = np.cumprod(1 - np.append(0, orders / (at_risk + 1))[:-1])
        chances = self.bucket_hazards(segments) * left
        shares: Array = chances / chances.sum(axis=1, keepdims=True)
        return shares

    def bucket_hazards(self, segments: Array) -> Array:
        """[c, K]: each bucket's hazard for a score of zero. Where the head knows no buckets, the
        common rates stand in, which have the right proportions."""
        if self.kalman and self.link is Link.HAZARD:
            shared, offsets = self.kalman.model.weights.shared, self.kalman.model.weights.offsets
            common = shared[:, WEIGHT] + shared[:, SHOWN]
            common[0] = 0
            own = offsets[segments % len(offsets), :, WEIGHT]  # one bucket has no offsets
            hazards: Array = np.exp(common + own)
            return hazards
        at_risk, orders = self._counts()
        closed = (at_risk > 0) | (np.arange(len(at_risk)) == 0)
        return np.tile(closed * (orders + 0.01) / (at_risk + 1), (len(segments), 1))

    def expect_other_delays(self) -> None:
        """Let the next labels share the conversions out among the buckets anew."""
        if self.kalman:
            variances = self.kalman.model.weights.shared[:, VARIANCE]
            variances[variances > 0] += self.kalman.priors.bucket_variance

    def guess_buckets(self, chances: Array, variances: Array) -> None:
        """Start the last buckets, which have not closed, at these chances of a first order."""
        if not self.kalman or self.link is not Link.HAZARD:
            return
        shared, closed = self.kalman.model.weights.shared, self._buckets - len(chances)
        at_risk, orders = self._counts()[:, :closed]
        # The score differs by click, so the guess is scaled as the closed buckets' weights are.
        weights = np.exp([0, *shared[1:closed, WEIGHT]])
        unit = (orders.sum() + 1) / max(at_risk @ weights, 1)
        left = np.prod(1 - orders / (at_risk + 1))
        hazards = -np.diff(np.log(np.maximum(left - np.append(0, chances).cumsum(), left / 4)))
        shared[closed:, WEIGHT] = np.log(np.maximum(hazards / unit, _LEAST_GUESS))
        shared[closed:, VARIANCE] = variances.clip(
            _SUREST_GUESS, self.kalman.priors.bucket_variance
        )
        shared[closed:, SHOWN] = 0

    def scorer(self, rows: Array, segments: Array) -> TeacherHead:
        scorer = self.heads[0].scorer(rows)
        if not isinstance(self._delay, DelayBuckets):
            return scorer
        hazards = self.bucket_hazards(segments)
        shares = (hazards / hazards.sum(axis=1, keepdims=True)).astype(np.float32)
        scorer = scorer.shifted(np.log(hazards.sum(axis=1))) if scorer.copied else scorer
        return replace(scorer, hazard_shares=shares)

    def state(self) -> dict[str, Any]:
        return {"delays": self._delays, "by_origin": self._by_origin, "lift": self.view_lift}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._delays, self._by_origin = state["delays"], state["by_origin"]
        self.view_lift = state["lift"]

    def _counts(self) -> Array:
        """`_delays`, as if no view had been left out."""
        at_risk, orders = self._delays
        return (
            np.array([orders + (at_risk - orders) * VIEW_SAMPLE, orders])
            if self._of_views
            else self._delays
        )

    def _tally_origins(self, result: HeadScores, said: Feedback) -> None:
        viewed, learned = said.viewed[result.learned], result.learned
        expected = Link.HAZARD.predict(result.before - viewed * np.log(self.view_lift))
        came = said.converted_in[learned] == said.bucket[learned]
        assert self.kalman
        expected *= np.where(came, 1, 1 / self.kalman.loss.keep_negatives)
        np.add.at(self._by_origin, viewed.astype(np.intp), np.stack([expected, came], axis=1))
