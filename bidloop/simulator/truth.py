"""A backtest's predictions against what the simulator knows."""

from functools import reduce
from pathlib import Path
from typing import Any

import polars as pl

from bidloop_contract.models.outputs import P_CLICK, P_CONVERSION, P_VIEW_CONVERSION, VALUE, of_goal


def against_truth(truth: Path, predictions: Path, since: int) -> list[dict[str, Any]]:
    """Predicted and true totals of the auctions from a time on, each with a `name`.

    Conversions and revenue are those to expect of the clicks that happened, and view-throughs of
    the other impressions.
    """
    time, known = pl.col("time").dt.epoch("us"), pl.read_parquet_schema(truth)
    rows = (
        pl.scan_parquet(truth)
        .filter(time >= since)
        .join(pl.scan_parquet(predictions).drop("time"), on="id", suffix="_online")
    )
    clicked = pl.col("clicked")
    checks = {"clicks": (pl.lit(True), [P_CLICK])}
    goals = [name.partition(".")[2] for name in known if name.startswith(f"{P_CONVERSION}.")]
    for goal in goals or [""]:
        conversion, view, value = (
            of_goal(k, goal) for k in (P_CONVERSION, P_VIEW_CONVERSION, VALUE)
        )
        checks[goal or "conversions"] = clicked, [conversion]
        if view in known:
            checks[f"{goal} by view"] = ~clicked, [view]
        if value in known:
            checks[f"{goal}, in money" if goal else "revenue"] = clicked, [conversion, value]
    totals = {name: total_of(rows.filter(own), outputs) for name, (own, outputs) in checks.items()}
    return [{"name": name, **total} for name, total in totals.items() if total["true"] > 0]


def total_of(rows: pl.LazyFrame, outputs: list[str]) -> dict[str, Any]:
    """The sum of their product: true, online and served, over the rows that have all three."""
    spellings = {"true": "{}", "online": "{}_online", "served": "served_{}"}
    products = {
        source: reduce(pl.Expr.mul, [pl.col(spelling.format(o)).cast(pl.Float64) for o in outputs])
        for source, spelling in spellings.items()
    }
    return rows.select(**products).drop_nulls().sum().collect().row(0, named=True)
