"""The joiner's output rows: about events as they arrive, and about windows as they close."""

import numpy as np

from agents.joiner.encoding import Events
from agents.joiner.plan import JoinPlan
from agents.joiner.windows import JoinWindows, as_float32
from bidloop_contract.arrays import Array
from streams.examples import NOT_CONVERTED, Examples, RowType

_CARRIED = (
    *("key", "time", "features", "observable", "id", "texts", "price", "canary"),
    *("incumbent_p_click", "incumbent_p_conversion", "currency"),
)


def scored(row_type: RowType, events: Events) -> Examples:
    known = {name: vars(events)[name] for name in _CARRIED}
    return Examples.of(row_type, events.arrival, opened=events.arrival, **known)


def about(
    plan: JoinPlan, records: Array, row_type: RowType, due: Array, **labels: Array
) -> Examples:
    """Rows about a window's records."""
    known = {name: records[name] for name in ("key", "opened", "time", "features")}
    return Examples.of(
        row_type, due, texts=np.zeros(len(due), plan.no_examples.texts.dtype), **known | labels
    )


def closed_impressions(plan: JoinPlan, windows: JoinWindows, after: int, until: int) -> Examples:
    impressions, window = windows.impressions, plan.join.click_window
    closed = impressions.index.opened_between(after - window, until - window)
    records, clicked = impressions.read(closed), impressions.index.notes[closed]
    due = records["opened"] + window
    return about(plan, records, RowType.CLICK_LABEL, due, clicked=clicked)


def closed_buckets(plan: JoinPlan, windows: JoinWindows, after: int, until: int) -> Examples:
    clicks = windows.clicks
    closes = np.array(plan.join.closes)
    spans = [clicks.index.opened_between(after - c, until - c) for c in closes.tolist()]
    closed, bucket = np.concatenate(spans), np.repeat(range(len(spans)), list(map(len, spans)))
    records = clicks.read(closed)
    seen = np.flatnonzero(records["observable"])
    records, notes, bucket = records.take(seen), clicks.index.notes[closed[seen]], bucket[seen]
    # The notes may already know of orders that arrived after the bucket closed.
    converted = notes["converted"] & (notes["bucket"] <= bucket)
    paid = converted & (notes["paid_in"] <= bucket)
    first_value = np.select([paid, converted & notes["valued"]], [notes["first_value"], 0], np.nan)
    complete = (bucket == len(closes) - 1) & ~np.isnan(first_value)
    labels = {
        "bucket": bucket,
        "converted_in": np.where(converted, notes["bucket"], NOT_CONVERTED),
        "paid_in": np.where(paid, notes["paid_in"], NOT_CONVERTED),
        "first_value": first_value,
        "revenue": as_float32(np.where(complete, notes["revenue"], np.nan)),
        "currency": notes["currency"] * paid,
    }
    return about(plan, records, RowType.BUCKET, records["opened"] + closes[bucket], **labels)
