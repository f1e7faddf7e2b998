"""The joiner's output rows: about events as they arrive, and about windows as they close."""

from collections.abc import Sequence

import numpy as np

from agents.joiner.encoding import Events
from agents.joiner.plan import JoinPlan
from agents.joiner.windows import JoinWindows
from bidloop_contract.arrays import Array
from bidloop_contract.models.outputs import P_CLICK
from state.window import Window
from streams.examples import NEVER, Examples, RowType
from streams.named_columns import taken

_CARRIED = (
    *("key", "time", "features", "observable", "id", "texts", "price", "version"),
    *("canary", "incumbent_p_click", "incumbent_p_conversion", "currency"),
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
    since = max(after - window, windows.since.get(P_CLICK, NEVER))
    closed = impressions.index.opened_between(since, until - window)
    records, clicked = impressions.read(closed), impressions.index.notes[closed]
    due = records["opened"] + window
    return about(plan, records, RowType.CLICK_LABEL, due, clicked=clicked)


def closing(
    parents: Window, closes: Sequence[int], after: int, until: int, since: int
) -> tuple[Array, Array, Array]:
    """The buckets that close in this time and can be observed: position, bucket and record."""
    spans = [parents.index.opened_between(max(after - c, since), until - c) for c in closes]
    closed, bucket = np.concatenate(spans), np.repeat(range(len(spans)), list(map(len, spans)))
    records = parents.read(closed)
    seen = np.flatnonzero(records["observable"])
    return closed[seen], bucket[seen], taken(records, seen)


def as_float32(amounts: Array) -> Array:
    limit = np.finfo(np.float32).max
    return np.clip(amounts, -limit, limit).astype(np.float32)
