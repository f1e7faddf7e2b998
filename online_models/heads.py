"""A head: one model that scores and learns a stretch of events in their order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from bidloop_contract.arrays import Array, Float32s, Float64s, Int32s, Int64s, Records, UInt64s
from online_models.estimators import KalmanFM, KalmanLR, KalmanModel
from online_models.field_priors import FieldPriors
from online_models.kalman import FACTORS, VARIANCE, WEIGHT, Loss, steps_of
from online_models.layout import IndexSource, Layout
from online_models.settings import ModelSettings
from online_models.teacher import Link, TeacherHead


@dataclass(frozen=True)
class Batch:
    """Events in order. Each array has a row per event."""

    rows: Int32s
    """[n, W]: its rows in the weight tables."""
    segments: Int32s
    """One more than its campaign's slot, so 0 for none."""
    features: Records
    """As they came. See `streams.features`."""
    keys: UInt64s
    """The key of each row of the weight tables, and so the one array that is not by event."""
    draws: Float64s
    """From 0 to 1, fixed by the event. A negative is kept if this is below `keep_negatives`."""


class HeadScores(NamedTuple):
    asked: Float32s
    """[m, K]: for the events that were to be scored, a score per bucket."""
    learned: Int64s
    """The positions of the events that were learned."""
    before: Float32s
    """The score of each of those just before, in its own bucket."""
    labels: Float32s | None = None
    weights: Float32s | None = None
    """For a head of revenue, each as it was learned, and its weight in Gamma loss."""


class Head(Protocol):
    link: Link

    def run(
        self,
        batch: Batch,
        asked: Array,
        labels: Array,
        importance: Array | None = None,
        buckets: Array | None = None,
        shifts: Array | None = None,
    ) -> HeadScores:
        """Score the events that are `asked`, and learn those whose label is not NaN."""

    def reserve(self, rows: int) -> None: ...

    def scorer(self, rows: Array) -> TeacherHead:
        """These rows' weights, for the first bucket and without a campaign's offsets."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any], earlier: Layout) -> None: ...


def sample_negatives(labels: Array, draws: Array, keep: float) -> Array:
    return labels if keep == 1 else np.where((labels == 0) & (draws >= keep), np.nan, labels)


def segment_count(layout: Layout) -> int:
    return layout.fields[0].rare_slot + 2


class KalmanHead:
    """One of our estimators, with a prior for each field and offsets for the delay buckets."""

    def __init__(
        self,
        layout: Layout,
        settings: ModelSettings,
        link: Link,
        buckets: int = 1,
        model: KalmanModel | None = None,
        fake_negatives: bool = False,
        poisson: bool = False,
    ) -> None:
        if model is None and settings.kind == "fm":
            model = KalmanFM(drift=settings.drift, factors=settings.factors, seed=settings.seed)
        self.model, self.link = model or KalmanLR(drift=settings.drift), link
        self._by_campaign = (link is Link.HAZARD or poisson) and buckets > 1
        self.model.lay_out(buckets, segment_count(layout) if self._by_campaign else 1)
        keep = 1.0 if link is Link.LOG else settings.keep_negatives
        self.loss = Loss(int(link), keep, fake_negatives, poisson=poisson)
        self.priors = self.model.priors(len(layout.columns), len(layout.fields))
        self.priors.drift[0] = settings.campaign_drift
        self.priors = self.priors._replace(offset_drift=float(settings.campaign_drift))
        for field in layout.having(IndexSource.HOUR, IndexSource.WEEKDAY):
            # In the first days they cannot be told from a trend, so they must earn their weight.
            self.priors.variance[layout.column_of(field.name)] /= 20
        self._field_priors = FieldPriors(layout, self.priors)

    def run(
        self,
        batch: Batch,
        asked: Array,
        labels: Array,
        importance: Array | None = None,
        buckets: Array | None = None,
        shifts: Array | None = None,
    ) -> HeadScores:
        labels = sample_negatives(labels, batch.draws, self.loss.keep_negatives)
        learning = ~np.isnan(labels)
        picks = np.flatnonzero(asked | learning)
        steps = steps_of(
            picks,
            labels[picks],
            None if importance is None else importance[picks],
            None if buckets is None else buckets[picks],
            batch.segments[picks] if self._by_campaign else None,
            None if shifts is None else shifts[picks],
        )
        scores = self.model.test_then_train(
            batch.rows, steps, self.priors, self.loss, keys=batch.keys
        )
        learned = np.flatnonzero(learning[picks])
        before = scores[learned, steps.buckets[learned]]
        return HeadScores(scores.compress(asked[picks], axis=0), picks[learned], before)

    def adapt_priors(self, slot_of: Array) -> None:
        self._field_priors.adapt(self.model.weights.table, slot_of)

    def unsettle(self, row: int | None, change: float) -> None:
        """Move one weight, or the bias, half of the way, and let the next labels decide."""
        table, shared, _ = self.model.weights
        pair = shared[0] if row is None else table[row]
        if pair[VARIANCE] > 0:
            pair[WEIGHT] += change / 2
            pair[VARIANCE] += change**2 / 4

    def clear(self, rows: Array) -> None:
        """Take these rows' effect away, and keep their variances."""
        table = self.model.weights.table
        table[rows, WEIGHT] = table[rows, FACTORS : FACTORS + self.model.factors] = 0

    def reserve(self, rows: int) -> None:
        self.model.reserve(rows)

    def forget(self, rows: Array, segments: Array) -> None:
        self.model.weights.table[rows] = 0
        if self._by_campaign:
            self.model.weights.offsets[segments] = 0

    def scorer(self, rows: Array) -> TeacherHead:
        table = self.model.weights.table
        factors = table[rows, FACTORS : FACTORS + self.model.factors]
        return TeacherHead(self.link, self.model.bias, table[rows, WEIGHT], factors)

    def state(self) -> dict[str, Any]:
        return self.model.state() | self._field_priors.state()

    def restore(self, state: Mapping[str, Any], earlier: Layout) -> None:
        self.model.restore(state)
        self._field_priors.restore(state, earlier)
