"""A backtest's outcomes and summary, made up without running one."""

import numpy as np
import polars as pl

from agents.joiner.counts import Counts
from bidloop.report import measure
from bidloop.report.outcomes import Selection
from bidloop_contract.durations import DAY, HOUR
from bidloop_contract.events.kinds import Kind
from state.outcome_files import OutcomeFiles

START = 20_000 * DAY
EDGES = {"1h": HOUR, "1d": DAY, "3d": 3 * DAY}
GOAL = "goal.conversion"
SHARE_BY_EDGE = (0.5, 0.8, 1.0)


def auctions(count=40_000, days=12, campaigns=("a", "b", "c", None), seed=0):
    """Auctions whose predictions are the truth. `delay_bucket` is null without a conversion."""
    rng = np.random.default_rng(seed)
    p_click, p_conversion = rng.beta(2, 5, count), rng.beta(2, 5, count)
    value = rng.lognormal(3, 0.5, count)
    bucket = np.searchsorted(SHARE_BY_EDGE, rng.random(count))
    rows = pl.DataFrame(
        {
            "key": np.arange(count, dtype=np.uint64),
            "scored_at": START + np.sort(rng.integers(0, days * DAY, count)),
            "campaign": pl.Series(campaigns, dtype=pl.String).gather(
                rng.integers(0, len(campaigns), count)
            ),
            "clicked": rng.random(count) < p_click,
            "delay_bucket": pl.Series(bucket, dtype=pl.Int8),
            "converted": rng.random(count) < p_conversion,
            "paid": value * rng.gamma(4, 1 / 4, count),
            "p_click": p_click,
            "p_conversion": p_conversion,
            "value": value,
        }
    )
    others = ["served_p_click", "served_p_conversion", "served_value"]
    others += ["incumbent_p_click", "incumbent_p_conversion", "price"]
    return rows.with_columns(
        delay_bucket=pl.when("converted").then("delay_bucket"),
        **{name: pl.lit(None, pl.Float32) for name in others},
    )


def write_outcomes(out, rows, *, kinds=tuple(Kind), timed=True, **summary):
    """Write the labels that close by the last auction. Returns a summary without metrics."""
    edges = EDGES if timed else {"0s": 0}
    end = rows["scored_at"].max()
    rows = rows.with_columns(pl.selectors.float().cast(pl.Float32))
    if Kind.IMPRESSION not in kinds:
        rows = rows.filter("clicked").with_columns(p_click=pl.lit(None, pl.Float32))
    if not timed:
        rows = rows.with_columns(pl.col("delay_bucket") * 0)
    rows = rows.with_columns(time="scored_at")
    first_click = rows.filter("clicked")["scored_at"].min() or 0
    closed = [
        rows.filter("clicked", pl.col("scored_at") + edge <= end).with_columns(
            closed_at=pl.col("scored_at") + edge,
            edge=pl.lit(edge).cast(pl.Duration("us")),
            converted=(pl.col("delay_bucket") <= k).fill_null(False),
            converted_now=(pl.col("delay_bucket") == k).fill_null(False),
            settled=(pl.col("scored_at") > first_click + edge) | (not timed),
            p_by_now=pl.col("p_conversion") * (SHARE_BY_EDGE[k] if timed else 1),
            first_value=pl.when(pl.col("delay_bucket") <= k).then("paid"),
            revenue=pl.when(pl.col("converted") & (k == len(edges) - 1)).then("paid"),
        )
        for k, edge in enumerate(edges.values())
    ]
    shown = rows.drop("converted").with_columns(closed_at="scored_at")
    tables = {
        Kind.IMPRESSION: ("impressions", shown),
        Kind.CONVERSION: (GOAL, pl.concat(closed).sort("closed_at").drop("clicked")),
    }
    files = OutcomeFiles(str(out / "outcomes"))
    for name, frame in (tables[kind] for kind in kinds if kind in tables):
        times = pl.col("time", "scored_at", "closed_at").cast(pl.Datetime("us", "UTC"))
        files.add(name, frame.drop("delay_bucket", "paid").with_columns(times))
    files.write()
    counts = Counts()
    for kind in kinds:
        counts.add(kind, "used", len(rows))
    return {
        "events": counts.to_json(),
        "weights_sha256": "0" * 64,
        "timed": timed,
        "start": rows["scored_at"].min(),
        "end": end,
        "outcomes": GOAL,
        "edges": list(edges),
        "goals": [],
        "challengers": {},
        "model": {"kind": "fm", "delay": "buckets"},
        "fields": [],
        "versions": [],
        "outages": [],
        "warnings": [],
    } | summary


def read_table(folder, table):
    """`folder` is that of a backtest, or holds the outcomes of a service."""
    files = sorted((folder / "outcomes" / table).glob("*/*.parquet"))
    return pl.concat(map(pl.read_parquet, files), how="diagonal")


def metrics_of(out, summary):
    return measure(Selection(out / "outcomes"), summary)
