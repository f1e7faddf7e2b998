"""The click that docs/concepts.md follows gives its examples at the times shown there."""

from datetime import datetime
from pathlib import Path

import polars as pl

from agents.joiner.stage import scratch_joiner
from agents.plan import Plan
from bidloop_contract.durations import DAY
from bidloop_contract.events.kinds import FeatureNames, Kind
from streams.examples import RowType
from streams.frames import LogSlice

PAGE = Path(__file__).resolve().parents[2] / "docs" / "concepts.md"


def at(time, day=4):
    return int(datetime.fromisoformat(f"2027-01-{day:02}T{time}Z").timestamp() * 1e6)


def event(time, **more):
    return pl.DataFrame({"id": ["a1"], "time": at(time), "received": at(time), **more})


def test_the_times_of_the_concepts_page():
    frames = {
        Kind.IMPRESSION: event("09:00:00"),
        Kind.CLICK: event("09:00:40"),
        Kind.CONVERSION: event("13:20:00", value=60.0),
    }
    with scratch_joiner(Plan.of(tuple(Kind), FeatureNames()).joining) as joiner:
        rows = joiner.take(LogSlice(frames, at("09:00:00") + 8 * DAY)).examples
    label, buckets = (rows[rows.row_type == kind] for kind in (RowType.CLICK_LABEL, RowType.BUCKET))
    assert (label.due.tolist(), label.clicked.tolist()) == ([at("09:10:00")], [True])
    times = ["09:15:40", "10:00:40", "15:00:40"]
    assert buckets.due[:3].tolist() == list(map(at, times))
    assert (buckets.converted_in == buckets.bucket)[:3].tolist() == [False, False, True]
    assert (buckets.due[-1], buckets.revenue[-1]) == (at("10:00:40", day=11), 60)
    assert all(f"| {time} |" in PAGE.read_text() for time in times)
