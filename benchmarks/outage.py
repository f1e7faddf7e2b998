"""A six-hour postback outage, simulated: conversion rates beside those of a run without it."""

import tempfile
from dataclasses import replace
from pathlib import Path

import polars as pl

from bidloop.console import print_table
from bidloop.simulator import START, WORLDS, Outage, simulate
from streams.durations import DAY, HOUR
from tests.support.stages import backtest

WORLD = replace(WORLDS["retail"], click_rate=0.4)
BEGINS, LENGTH, AFTERWARDS, PERIOD = START + 8 * DAY, 6 * HOUR, 48 * HOUR, 6 * HOUR
ADVERTISER = "advertiser-0"
RATES = ["p_conversion", "served_p_conversion"]


def rates(folder: Path, outage: Outage | None) -> pl.DataFrame:
    world = replace(WORLD, outage=outage)
    config = simulate(world, folder, impressions=1_000_000, days=10.3, seed=21, format="parquet")
    backtest(config, folder / "out")
    advertisers = pl.read_parquet(folder / "truth.parquet", columns=["id", "advertiser"])
    since = pl.col("time").dt.epoch("us") - BEGINS
    made = pl.read_parquet(folder / "out" / "predictions.parquet").join(advertisers, on="id")
    during = made.filter(since.is_between(0, LENGTH + AFTERWARDS, closed="left"))
    return during.with_columns(period=since // PERIOD)


def extremes(run: pl.DataFrame, calm: pl.DataFrame, advertiser: str | None) -> list[str]:
    """The lowest and highest ratio of the mean rate in any six hours."""
    chosen = pl.col("advertiser") == advertiser if advertiser else pl.lit(True)
    with_it, without = (
        rows.filter(chosen).group_by("period").agg(pl.col(RATES).mean()).sort("period")
        for rows in (run, calm)
    )
    ratios = [with_it[rate] / without[rate] for rate in RATES]
    return [f"{ratio.min():.3f} to {ratio.max():.3f}" for ratio in ratios]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        calm = rates(Path(scratch), None)
        for advertiser in (None, ADVERTISER):
            run = rates(Path(scratch), Outage("8d", "6h", advertiser))
            rows.append([advertiser or "everyone", *extremes(run, calm, advertiser)])
    print("Simulated. Through the outage and 48 hours after, over the rate without an outage")
    print_table(["outage for", "online", "served"], rows)


if __name__ == "__main__":
    main()
