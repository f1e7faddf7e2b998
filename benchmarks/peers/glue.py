"""What a team would assemble for a backtest: polars joins the logs, and Vowpal Wabbit learns.

python -m benchmarks.peers.glue LOGS OUT

Each of three heads writes its predictions. It is spared much that bidloop does: the logs are taken
as clean and held in memory, labels are learned at once and not when they are known, and there is
no report.
"""

import sys
from pathlib import Path

import polars as pl
import vowpalwabbit

CLICK_WINDOW_MS, CONVERSION_WINDOW_MS = 10 * 60_000, 7 * 86_400_000


def joined(logs: Path) -> pl.DataFrame:
    times = dict.fromkeys(("time", "received"), pl.Int64)
    shown, clicks, orders = (
        pl.scan_csv(logs / f"{name}.csv", infer_schema=False, schema_overrides=times)
        for name in ("impressions", "clicks", "conversions")
    )
    clicks = clicks.group_by("id").agg(clicked_at=pl.min("time"))
    orders = orders.unique("event_id").group_by("id")
    orders = orders.agg(pl.col("value").cast(pl.Float64).sum(), bought_at=pl.min("time"))
    rows = shown.filter(pl.col("id").is_first_distinct())
    for events in (clicks, orders):
        rows = rows.join(events, on="id", how="left", maintain_order="left")
    clicked = pl.col("clicked_at") - pl.col("time") <= CLICK_WINDOW_MS
    bought = pl.col("bought_at") - pl.col("clicked_at") <= CONVERSION_WINDOW_MS
    rows = rows.with_columns(clicked=clicked.fill_null(False), bought=bought.fill_null(False))
    return rows.drop("id", "time", "received", "price", "clicked_at", "bought_at").collect()


def main():
    rows, out = joined(Path(sys.argv[1])), Path(sys.argv[2])
    out.mkdir(exist_ok=True)
    clicked, bought, value = pl.col("clicked"), pl.col("bought"), pl.col("value")
    heads = {
        "click": (True, 2 * clicked.cast(pl.Int8) - 1, "logistic"),
        "conversion": (clicked, 2 * bought.cast(pl.Int8) - 1, "logistic"),
        "value": (clicked & bought & (value > 0), value.log(), "squared"),
    }
    for name, (learned, label, loss) in heads.items():
        # A bid needs all three predictions, so each head scores every impression.
        label = pl.when(learned).then(pl.format("{} |", label)).otherwise(pl.lit("|"))
        lines = rows.lazy().select(label.alias("label"), pl.exclude("clicked", "bought", "value"))
        lines.sink_csv(
            text := out / "rows.vw", separator=" ", include_header=False, quote_style="never"
        )
        words = ["-d", str(text), "-p", str(out / name), "--loss_function", loss, "--quiet"]
        vowpalwabbit.Workspace(arg_list=words).finish()


if __name__ == "__main__":
    main()
