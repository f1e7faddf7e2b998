"""A head: one model that scores and learns a stretch of events in their order."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from bidloop_contract.arrays import Array, Float32s, Float64s, Int32s, Int64s, Records, UInt64s
from online_models import trainers
from online_models.content.priors import ContentPriors
from online_models.estimators import KalmanFM, KalmanLR, KalmanModel
from online_models.field_drift import FieldDrift
from online_models.field_priors import FieldPriors
from online_models.kalman import (
    FACTORS,
    LATENESS,
    LATENESS_VARIANCE,
    SWEPT,
    VARIANCE,
    WEIGHT,
    Loss,
    steps_of,
)
from online_models.layout import IndexSource, Layout
from online_models.level import Level
from online_models.segments import segment_count
from online_models.settings import ModelSettings
from online_models.teacher import Link, TeacherHead


@dataclass(frozen=True)
class Batch:
    """Events in order. Each array has a row per event."""

    rows: Int32s
    """[n, W]: its rows in the weight tables."""
    segments: Int32s
    """One more than its campaign's slot, so 0 for none."""
    opened: Int64s
    """When the impression, or the event that its label counts from, arrived."""
    features: Records
    """As they came. See `streams.features`."""
    keys: UInt64s
    """The key of each row of the weight tables, and so the one array that is not by event."""
    draws: Float64s
    """From 0 to 1, fixed by the event. A negative is kept if this is below `keep_negatives`."""
    events_before: int = 0


class HeadScores(NamedTuple):
    asked: Float32s
    """[m, K]: for the events that were to be scored, a score per bucket."""
    learned: Int64s
    """The positions of the events that were learned."""
    before: Float32s
    """The score of each of those just before, in its own bucket."""
    labels: Float32s | None = None
    """Each one's label. None for a stock model."""
    weights: Float32s | None = None
    """For a head of revenue, each one's weight in Gamma loss."""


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
        window: int = 0,
        lateness: bool = False,
    ) -> None:
        """`window` is how long its labels take at most."""
        if model is None and settings.kind == "fm":
            model = KalmanFM(drift=settings.drift, factors=settings.factors, seed=settings.seed)
        self.model, self.link = model or KalmanLR(drift=settings.drift), link
        self.tag = ""
        """Tells its evicted rows from those of any other head, also an earlier one."""
        self.trainers = 1
        self.content: ContentPriors | None = None
        self._by_campaign = (link is Link.HAZARD or poisson) and buckets > 1
        self.level, self.drift = Level(window), FieldDrift(layout)
        segments = segment_count(layout) if self._by_campaign else 1
        self.model.lay_out(buckets, segments, self.level.cohorts)
        keep = 1.0 if link is Link.LOG else settings.keep_negatives
        self.loss = Loss(
            int(link), keep, fake_negatives, poisson=poisson, lateness=lateness and buckets > 1
        )
        self.knows_all_buckets = False
        """Until then it learns no lateness, which would tilt the guesses at the open buckets."""
        self.priors = self.model.priors(len(layout.columns), len(layout.fields))
        self.priors.drift[0] = settings.campaign_drift
        self.priors = self.priors._replace(offset_drift=float(settings.campaign_drift))
        for field in layout.having(IndexSource.HOUR, IndexSource.WEEKDAY):
            # In the first days they cannot be told from a trend, so they must earn their weight.
            self.priors.variance[layout.column_of(field.name)] /= 20
        self._field_priors = FieldPriors(layout, self.priors, cautious=link is Link.LOG)
        if poisson:  # one payer's buckets foretell each other, which a rare value would claim
            self._field_priors.cap(1 / 4)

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
            self.level.cohorts_of(batch.opened[picks]),
        )
        loss = self.loss if self.knows_all_buckets else self.loss._replace(lateness=False)
        if self.trainers > 1:
            model = self.model.weights, self.priors, loss
            scores = trainers.test_then_train(
                *model, batch.rows, batch.keys, steps, self.trainers, batch.events_before
            )
        else:
            scores = self.model.test_then_train(
                batch.rows, steps, self.priors, loss, keys=batch.keys
            )
        learned = np.flatnonzero(learning[picks])
        before = scores[learned, steps.buckets[learned]]
        return HeadScores(
            scores.compress(asked[picks], axis=0),
            picks[learned],
            before,
            steps.labels[learned].clip(0, 1),
        )

    def adapt_priors(self, slot_of: Array) -> None:
        with self.content.centred(self.model.weights) if self.content else nullcontext():
            self._field_priors.adapt(self.model.weights, slot_of)

    def learn_content(self, column: int) -> ContentPriors:
        """Give the creatives in this column prior means."""
        self.content = ContentPriors(self.priors, column, self.model.factors)
        return self.content

    def follow_time(self, clock: int, slot_of: Array) -> None:
        self.model.weights.shared[0, WEIGHT] += self.level.fit(clock)
        self.drift.advance(clock, self.model.weights, self.priors, slot_of)

    def start_last_field(self, rows: Array, weights: Array, variance: float) -> None:
        """Give these rows their weights [n, 2], which were learned under this prior."""
        table, notes, priors = (
            self.model.weights.table,
            self.model.weights.notes,
            self.priors.variance[-1],
        )
        priors[0], table[rows, :FACTORS] = variance, weights
        table[rows, FACTORS + self.model.factors :] = priors[1]
        notes[rows, LATENESS_VARIANCE], notes[rows, SWEPT] = priors[2], weights[:, 0]

    def unsettle(self, row: int | None, change: float) -> None:
        """Move one weight, or the bias, half of the way, and let the next labels decide."""
        table, shared = self.model.weights.table, self.model.weights.shared
        pair = shared[0] if row is None else table[row]
        if pair[VARIANCE] > 0:
            pair[WEIGHT] += change / 2
            pair[VARIANCE] += change**2 / 4

    def clear(self, rows: Array) -> None:
        """Take these rows' effect away, and keep their variances."""
        table = self.model.weights.table
        table[rows, WEIGHT] = table[rows, FACTORS : FACTORS + self.model.factors] = 0
        self.model.weights.notes[rows, LATENESS] = 0

    def reserve(self, rows: int) -> None:
        self.model.reserve(rows)

    def forget(self, rows: Array, segments: Array) -> None:
        self.model.weights.table[rows] = self.model.weights.notes[rows] = 0
        if self._by_campaign:
            self.model.weights.offsets[segments] = 0

    def parts(self) -> dict[str, tuple[Array, int]]:
        """By a name that lasts: views [R, 2n] of n means and their variances, and which of a
        column's priors they have."""
        table, notes, count = self.model.weights.table, self.model.weights.notes, self.model.factors
        parts = {f"{self.tag}.weight": (table[:, :FACTORS], 0)}
        if count:
            parts[f"{self.tag}.{count} factors"] = table[:, FACTORS:], 1
        if self.loss.lateness:
            parts[f"{self.tag}.lateness"] = notes[:, LATENESS : LATENESS_VARIANCE + 1], 2
        return parts

    def scorer(self, rows: Array) -> TeacherHead:
        table = self.model.weights.table
        factors = table[rows, FACTORS : FACTORS + self.model.factors]
        return TeacherHead(self.link, self.model.bias, table[rows, WEIGHT], factors)

    def state(self) -> dict[str, Any]:
        times = {"level": self.level.state(), "drift": self.drift.state()}
        own: dict[str, Any] = {"tag": self.tag, "knows_all_buckets": self.knows_all_buckets}
        own |= {"content": self.content.state()} if self.content else {}
        return own | self.model.state() | self._field_priors.state() | times

    def restore(self, state: Mapping[str, Any], earlier: Layout) -> None:
        self.tag, self.knows_all_buckets = state["tag"] or self.tag, state["knows_all_buckets"]
        self.model.restore(state)
        self._field_priors.restore(state, earlier)
        self.drift.restore(state["drift"], earlier)
        self.level.restore(state["level"])
        if self.content and "content" in state:
            self.content.restore(state["content"])
        if not self.loss.lateness:
            self.model.weights.notes[:, LATENESS] = 0
