"""A backtest's outcomes and summary, made up without running one."""

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from agents.joiner.counts import Counts
from bidloop_contract.durations import DAY, HOUR
from bidloop_contract.events.kinds import Kind

START = 20_000 * DAY
EDGES = {"1h": HOUR, "1d": DAY, "3d": 3 * DAY}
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
    others += ["incumbent_p_click", "incumbent_p_conversion"]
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
    closed = [
        rows.filter("clicked", pl.col("scored_at") + edge <= end).with_columns(
            closes=pl.col("scored_at") + edge,
            bucket=pl.lit(k, pl.Int8),
            converted_in=pl.when(pl.col("delay_bucket") <= k).then("delay_bucket"),
            p_by_now=pl.col("p_conversion") * (SHARE_BY_EDGE[k] if timed else 1),
            first_value=pl.when(pl.col("delay_bucket") <= k).then("paid"),
            revenue=pl.when(pl.col("converted") & (k == len(edges) - 1)).then("paid"),
        )
        for k, edge in enumerate(edges.values())
    ]
    files = {
        "impressions": rows if Kind.IMPRESSION in kinds else rows.clear(),
        "buckets": pl.concat(closed).sort("closes").drop("closes", "clicked"),
    }
    if Kind.CONVERSION not in kinds:
        del files["buckets"]
    (out / "outcomes").mkdir(parents=True, exist_ok=True)
    for name, frame in files.items():
        table = frame.drop("delay_bucket", "converted", "paid").to_arrow()
        campaign = table["campaign"].dictionary_encode()
        table = table.set_column(table.column_names.index("campaign"), "campaign", campaign)
        path = out / "outcomes" / f"{name}.parquet"
        pq.write_table(table, path, row_group_size=100_000, use_dictionary=["campaign"])
    counts = Counts()
    for kind in kinds:
        counts.add(kind, "used", len(rows))
    return {
        "events": counts.to_json(),
        "weights_sha256": "0" * 64,
        "timed": timed,
        "start": rows["scored_at"].min(),
        "end": end,
        "edges": list(edges),
        "model": {"kind": "fm", "delay": "buckets"},
        "fields": [],
        "versions": [],
        "outages": [],
        "warnings": [],
    } | summary
