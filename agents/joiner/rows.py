"""The joiner's output rows: about events as they arrive, and about windows as they close."""

import numpy as np

from agents.joiner.encoding import Events
from agents.joiner.windows import JoinWindows, as_float32
from agents.plan import Plan
from bidloop_contract.arrays import Array
from streams.examples import NOT_CONVERTED, Examples, Fact


def scored(fact: Fact, events: Events) -> Examples:
    carried = "key", "time", "codes", "id", "names", "logged", "currency", "publisher"
    known = {name: vars(events)[name] for name in carried}
    labels = {"outcome": events.observable, "amounts": events.incumbent}
    return Examples.of(fact, events.arrival, opened=events.arrival, **labels, **known)


def about(plan: Plan, records: Array, fact: Fact, due: Array, **labels: Array) -> Examples:
    """Rows about a window's records."""
    known = {name: records[name] for name in ("key", "opened", "time", "codes")}
    names = np.zeros((len(due), len(plan.layout.exact)), "S1")
    return Examples.of(fact, due, names=names, **known | labels)


def closed_impressions(plan: Plan, windows: JoinWindows, after: int, until: int) -> Examples:
    impressions, window = windows.impressions, plan.join.click_window
    closed = impressions.index.opened_between(after - window, until - window)
    records, clicked = impressions.read(closed), impressions.index.notes[closed]
    due = records["opened"] + window
    return about(plan, records, Fact.CLICK_LABEL, due, outcome=clicked)


def closed_buckets(plan: Plan, windows: JoinWindows, after: int, until: int) -> Examples:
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
    amounts = np.stack([first_value, np.where(complete, notes["revenue"], np.nan)], axis=1)
    labels = {
        "bucket": bucket,
        "outcome": np.where(converted, notes["bucket"], NOT_CONVERTED),
        "paid_in": np.where(paid, notes["paid_in"], NOT_CONVERTED),
        "amounts": as_float32(amounts),
        "currency": notes["currency"] * paid,
    }
    return about(plan, records, Fact.BUCKET, records["opened"] + closes[bucket], **labels)
