"""What the joiner's rows say to the models."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from agents.learner.snapshots import Labelled
from agents.plan import Plan
from bidloop_contract.arrays import Array, Bools, Float32s, Int8s, Int64s
from bidloop_contract.config.goals import VIEW_SAMPLE, GoalHead, Goals
from bidloop_contract.models.outputs import P_CLICK, P_STEP, kind_of
from online_models.delay import Feedback, labels_where
from online_models.heads import HeadScores
from online_models.kalman import LATE_POSITIVE
from online_models.metrics import log_losses
from streams.examples import ExampleBatch, Examples, RowType, head_tag, is_sampled
from streams.hashing import mix


@dataclass(frozen=True)
class Labels:
    """What a stretch of rows holds for every trainer alike. Arrays have an item for each row."""

    clicks: Int64s
    """The positions of the click labels."""
    buckets: Mapping[str, Int64s]
    """Those of each goal head's buckets, if it has any."""
    parents: Mapping[str, Int64s]
    """Those of the rows that open a goal head's window."""
    asked: Bools
    """It is scored: as new traffic, or as a parent."""
    judged: Bools
    """It is a label that may be learned, of one who could still click or convert."""
    came: Bools
    feed: Int8s
    """0 for a click label, and otherwise one more than its head's number."""
    stands_for: Float32s
    """For so many like it. That is 1, but for views."""

    @classmethod
    def of(cls, rows: Examples, plan: Plan, allowed: Array) -> Self:
        shown, closes = rows.row_type == RowType.CLICK_LABEL, rows.row_type == RowType.BUCKET
        feed, stands_for = (heads_of(rows, plan.goals) + 1) * closes, np.ones(len(rows), np.float32)
        asked, buckets, parents = is_scored(rows), {}, {}
        for number, head in enumerate(plan.converting, 1):
            parents[head.name] = np.flatnonzero(_opens(rows, head, plan))
            asked[parents[head.name]] = True
            if len(own := np.flatnonzero(feed == number)):
                buckets[head.name] = own
            if head.of_views:
                stands_for[own] = VIEW_SAMPLE * is_sampled(rows.key[own])
        judged = allowed & (shown | (closes & (rows.converted_in >= rows.bucket)))
        came = np.where(shown, rows.clicked, rows.converted_in == rows.bucket)
        return cls(np.flatnonzero(shown), buckets, parents, asked, judged, came, feed, stands_for)

    def log_losses(self, positions: Array, chances: Array) -> Array:
        came = self.came[positions]
        losses: Array = log_losses(came, chances) * np.where(came, 1, self.stands_for[positions])
        return losses


def feedback_of(
    rows: Examples, plan: Plan, allowed: Array, asked: Array, converters: Array | None
) -> Feedback:
    """Rows that are not `allowed` teach nothing. `converters` is for the oracle alone."""
    row_type, late = rows.row_type, is_late_click(rows, plan)
    opens = (row_type == RowType.CLICK) | (row_type == RowType.LONE_CLICK)
    will_convert = None
    if converters is not None:
        will_convert = np.zeros(len(rows), np.bool_)
        clicks = _click_names(rows.key[opens], rows.due[opens])
        will_convert[opens] = converters.searchsorted(clicks, "right") > converters.searchsorted(
            clicks
        )
    return Feedback(
        asked=asked,
        clicked=labels_where(
            ((row_type == RowType.CLICK_LABEL) | late) & allowed,
            np.where(late, np.float32(LATE_POSITIVE), rows.clicked),
        ),
        opens=opens & rows.observable & allowed,
        converts=(row_type == RowType.CONVERSION) & allowed,
        closes=(row_type == RowType.BUCKET) & allowed,
        bucket=rows.bucket,
        converted_in=rows.converted_in,
        paid_in=rows.paid_in,
        first_value=rows.first_value,
        revenue=rows.revenue,
        earned=rows.earned,
        head=heads_of(rows, plan.goals),
        viewed=rows.viewed,
        view_revenue=(row_type == RowType.VIEW_REVENUE) & allowed,
        at_risk=(row_type == RowType.BUCKET) & (rows.converted_in >= rows.bucket),
        will_convert=will_convert,
    )


def heads_of(rows: Examples, goals: Goals) -> Array:
    """The number of each row's goal head, or 0 for a row that is about none."""
    numbers = np.zeros(len(rows), np.int8)
    for number, head in enumerate(goals.heads[1:], 1):
        numbers[rows.head == head_tag(head)] = number
    return numbers


def by_bucket(spans: Sequence[Sequence[int]]) -> Array:
    """[heads, K]: a head with fewer buckets repeats its last."""
    most = max(map(len, spans))
    return np.array([np.pad(own, (0, most - len(own)), "edge") for own in spans])


def sample_of(head: str, rows: Examples, slots: Array, scores: HeadScores, plan: Plan) -> Labelled:
    """What a head has just learned."""
    learned, bucket, kind = scores.learned, rows.bucket[scores.learned], kind_of(head)
    label, weight = scores.labels, scores.weights
    if label is None or weight is None:
        came = rows.clicked[learned] if kind == P_CLICK else rows.converted_in[learned] == bucket
        views = {own.name: own.negative_weight for own in plan.goals.views.values()}
        stands_for = views.get(head, 1 / plan.model.keep_negatives)
        label, weight = (
            came.astype(np.float32),
            np.where(came, np.float32(1), np.float32(stands_for)),
        )
    sample = Labelled(rows.due[learned], slots, scores.before, label, weight, bucket)
    # A version's head for a later step speaks of those who came by a click.
    return sample[~rows.viewed[learned]] if kind == P_STEP else sample


def is_scored(rows: Examples) -> Array:
    scored: Array = rows.row_type <= RowType.LONE_CLICK
    return scored


def is_late_click(rows: Examples, plan: Plan) -> Array:
    """Its impression has been learned as a negative, so it comes again as a positive."""
    late: Array = (rows.row_type == RowType.CLICK) & (
        rows.due - rows.opened > plan.join.click_window
    )
    return late


def _opens(rows: Examples, head: GoalHead, plan: Plan) -> Array:
    """Which rows open a window of this head. Of views, only those that stand for all."""
    if head.of_views:
        found = (rows.row_type == RowType.IMPRESSION) & is_sampled(rows.key)
    elif head.after:
        tags = [head_tag(own) for own in plan.goals.heads if own.goal == head.after]
        found = (rows.row_type == RowType.CONVERSION) & np.isin(rows.head, tags)
    else:
        found = (rows.row_type == RowType.CLICK) | (rows.row_type == RowType.LONE_CLICK)
    return np.asarray(found)


def converters_of(batches: Iterable[ExampleBatch]) -> Array:
    """What the oracle knows: the clicks that convert in a whole log."""
    names = [np.empty(0, np.uint64)]
    for batch in batches:
        orders = batch.examples[batch.examples.row_type == RowType.CONVERSION]
        names.append(_click_names(orders.key, orders.opened))
    return np.sort(np.concatenate(names))


def _click_names(keys: Array, opened: Array) -> Array:
    """One number per click, even where an id comes again."""
    return mix(keys, opened)


def draws_of(rows: Examples, plan: Plan) -> Array:
    """From 0 to 1, and the same for an example however it was batched."""
    draws = np.zeros(len(rows))
    if plan.model.keep_negatives < 1:
        salt = rows.row_type + (rows.bucket.astype(np.int64) << 8) + (plan.model.seed << 16)
        draws = mix(rows.key, salt) / 2.0**64
    for head in plan.goals.views.values():
        own = np.flatnonzero(rows.head == head_tag(head))
        draws[own] = (mix(rows.key[own]) % len(head.edges)).astype(np.int8) != rows.bucket[own]
    return draws


def outside(rows: Examples, ranges: Sequence[tuple[int, int]], plan: Plan) -> Array:
    """Which rows neither opened within one of the ranges nor watched for a label during it."""
    clear = np.ones(len(rows), np.bool_)
    for start, end in ranges:
        starts = by_bucket([head.starts for head in plan.goals.heads])
        began = rows.opened + starts[heads_of(rows, plan.goals), rows.bucket]
        clear &= ((began > end) | (rows.due < start)) & (
            (rows.opened > end) | (rows.opened < start)
        )
    return clear
