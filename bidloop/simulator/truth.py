"""A backtest's predictions against what the simulator knows."""

from functools import reduce
from pathlib import Path
from typing import Any

import polars as pl

from bidloop_contract.durations import DAY

_YOUNG = 3 * DAY


def against_truth(truth: Path, predictions: Path, since: int) -> list[dict[str, Any]]:
    """Predicted and true totals of the auctions from a time on, each with a `name`.

    Conversions and revenue are those to expect of the clicks that happened.
    """
    time = pl.col("time").dt.epoch("us")
    rows = (
        pl.scan_parquet(truth)
        .filter(time >= since)
        .join(pl.scan_parquet(predictions).drop("time"), on="id", suffix="_online")
    )
    clicked, young = pl.col("clicked"), time - pl.col("launched").dt.epoch("us") < _YOUNG
    checks = {
        "clicks": (pl.lit(True), ["p_click"]),
        "conversions": (clicked, ["p_conversion"]),
        "conversions, new campaigns": (clicked & young, ["p_conversion"]),
        "revenue": (clicked, ["p_conversion", "value"]),
    }
    totals: list[dict[str, Any]] = []
    for name, (chosen, heads) in checks.items():
        spellings = {"true": "{}", "online": "{}_online", "served": "served_{}"}
        products = {
            source: reduce(
                pl.Expr.mul, [pl.col(spelling.format(head)).cast(pl.Float64) for head in heads]
            )
            for source, spelling in spellings.items()
        }
        shared = rows.filter(chosen).select(**products).drop_nulls()
        totals.append({"name": name} | shared.sum().collect().row(0, named=True))
    return [total for total in totals if total["true"] > 0]
