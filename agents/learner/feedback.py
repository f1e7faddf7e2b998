"""What the joiner's rows say to the models."""

from collections.abc import Iterable, Sequence

import numpy as np

from agents.learner.snapshots import Labelled
from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import VIEW_SAMPLE, Goals
from bidloop_contract.models.outputs import P_CLICK, P_STEP, P_VIEW_CONVERSION, kind_of
from online_models.delay import Feedback, labels_where
from online_models.heads import HeadScores
from streams.examples import ExampleBatch, Examples, RowType, head_tag
from streams.hashing import mix


def feedback_of(
    rows: Examples, plan: Plan, allowed: Array, asked: Array, converters: Array | None
) -> Feedback:
    """Rows that are not `allowed` teach nothing. `converters` is for the oracle alone."""
    row_type = rows.row_type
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
            ((row_type == RowType.CLICK_LABEL) | is_late_click(rows, plan)) & allowed, rows.clicked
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
        stands_for = VIEW_SAMPLE if kind == P_VIEW_CONVERSION else 1 / plan.model.keep_negatives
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


def is_asked(rows: Examples, plan: Plan) -> Array:
    """A late click and a view-through are scored again, since their impression has left the
    prediction log."""
    asked: Array = is_scored(rows) | is_late_click(rows, plan)
    for head in plan.goals.views.values():
        asked |= (rows.row_type == RowType.CONVERSION) & (rows.head == head_tag(head))
    return asked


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
    if plan.model.keep_negatives == 1:
        return np.zeros(len(rows))
    salt = (
        rows.row_type.astype(np.int64)
        + (rows.bucket.astype(np.int64) << 8)
        + (plan.model.seed << 16)
    )
    draws: Array = mix(rows.key, salt) / 2.0**64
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
