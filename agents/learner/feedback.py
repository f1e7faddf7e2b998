"""What the joiner's rows say to the models."""

from collections.abc import Iterable, Sequence

import numpy as np

from agents.learner.snapshots import Labelled
from agents.plan import Plan
from bidloop_contract.arrays import Array
from online_models.delay import Feedback, labels_where
from online_models.heads import HeadScores
from online_models.value.tail import BODY
from streams.examples import ExampleBatch, Examples, RowType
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
        will_convert=will_convert,
    )


def sample_of(
    head: str, rows: Examples, slots: Array, scores: HeadScores, plan: Plan
) -> tuple[str, Labelled]:
    """What a head has just learned, and the name of that sample in a snapshot."""
    learned, bucket = scores.learned, rows.bucket[scores.learned]
    if head == "value":
        name = "values"
        label = np.minimum(rows.first_value[learned], BODY * np.exp(scores.before))
    elif head == "p_click":
        name, label = "clicks", rows.clicked[learned].astype(np.float32)
    else:
        name, label = "buckets", (rows.converted_in[learned] == bucket).astype(np.float32)
    sampled = (label == 0) & (head != "value")
    weight = np.where(sampled, np.float32(1 / plan.model.keep_negatives), np.float32(1))
    return name, Labelled(rows.due[learned], slots, scores.before, label, weight, bucket)


def is_scored(rows: Examples) -> Array:
    scored: Array = rows.row_type <= RowType.LONE_CLICK
    return scored


def is_late_click(rows: Examples, plan: Plan) -> Array:
    """Its impression has been learned as a negative, so it comes again as a positive."""
    late: Array = (rows.row_type == RowType.CLICK) & (
        rows.due - rows.opened > plan.join.click_window
    )
    return late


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
    starts = np.array(plan.join.starts)
    for start, end in ranges:
        began = rows.opened + starts[rows.bucket]
        clear &= ((began > end) | (rows.due < start)) & (
            (rows.opened > end) | (rows.opened < start)
        )
    return clear
