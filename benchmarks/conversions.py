"""Late conversions on simulated worlds: delay methods, calibration, and cold start."""

import argparse
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.worlds import Joined, Logs, clicked_logs, conversions_ratio, log_loss, revenue_ratio
from bidloop.cli.console import print_table
from bidloop.simulator import HELD_OUT, TUNING, WORLDS

DAYS, WINDOW_DAYS, CONVERSIONS = 28, 7.05, 20_000
METHODS = ("buckets", "es-dfm", "fnw", "naive")
PARENTS = ("advertiser", "vertical")

settled, young = pl.col("day") > WINDOW_DAYS, pl.col("age") < 3
# The last window is left out: the oracle's labels there are cut short by the log's end.
judged = settled & (pl.col("day") < DAYS - WINDOW_DAYS)


def gaps_closed(joined: Joined, buckets: pl.DataFrame) -> list[str]:
    loss = {"buckets": log_loss(buckets.filter(judged))}
    for method in ("oracle", "mature", *METHODS[1:]):
        loss[method] = log_loss(joined.predict(delay=method).filter(judged))
    gap = loss["mature"] - loss["oracle"]
    shares = [f"{(loss['mature'] - loss[method]) / gap:.1%}" for method in METHODS]
    return [f"{loss['mature']:.5f}", f"{loss['oracle']:.5f}", *shares]


def calibration(predicted: pl.DataFrame) -> list[str]:
    rows = predicted.filter(settled)
    return [
        f"{r:.3f}"
        for r in (
            conversions_ratio(rows),
            conversions_ratio(rows.filter(young)),
            revenue_ratio(rows),
        )
    ]


def first_day_error(predicted: pl.DataFrame) -> float:
    """The log loss beyond that of the true rates, on each campaign's first day."""
    rows = predicted.filter(settled, pl.col("age") < 1)
    return log_loss(rows) - log_loss(rows, "p_conversion")


def cold_start(logs: Logs, buckets: pl.DataFrame) -> list[str]:
    features = tomllib.loads(logs.config.read_text())["impressions"]["features"]
    own = {"features": [name for name in features if name not in PARENTS]}
    without = first_day_error(Joined(logs, features={"hierarchy": []}, impressions=own).predict())
    with_parents = first_day_error(buckets)
    return [f"{without:.5f}", f"{with_parents:.5f}", f"{with_parents / without - 1:+.0%}"]


def over_seeds(name: str, seeds: list[int]) -> str:
    """Only the default method and the two that bound it."""
    figures = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            joined = Joined(clicked_logs(WORLDS[name], Path(folder), CONVERSIONS, DAYS, seed))
            ours, oracle, mature = (
                joined.predict(delay=d) for d in ("buckets", "oracle", "mature")
            )
        own, least, most = (log_loss(rows.filter(judged)) for rows in (ours, oracle, mature))
        ratios = map(conversions_ratio, [ours.filter(settled, young), oracle.filter(judged, young)])
        figures.append(
            [(most - own) / (most - least), conversions_ratio(ours.filter(settled)), *ratios]
        )
    cells = (
        f"{own.mean():.3f} ({own.min():.2f} to {own.max():.2f})" for own in np.array(figures).T
    )
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", default=[*TUNING, *HELD_OUT])
    parser.add_argument("--seeds", type=int, nargs="+", help="the main figures, over these seeds")
    options, gaps, ratios, starts = parser.parse_args(), [], [], []
    if options.seeds:
        print("| Simulated | Gap closed | Conversions | Young campaigns | The oracle's young |")
        for name in options.worlds:
            print(over_seeds(name, options.seeds), flush=True)
        return
    for name in options.worlds:
        with tempfile.TemporaryDirectory() as folder:
            seed = 100 + list(WORLDS).index(name)
            logs = clicked_logs(WORLDS[name], Path(folder), CONVERSIONS, DAYS, seed)
            joined = Joined(logs)
            buckets = joined.predict()
            count = f"{buckets.filter(settled)['converted'].sum():,}"
            sampled = joined.predict(keep_negatives=0.1)
            gaps.append([name, *gaps_closed(joined, buckets)])
            ratios.append([name, count, *calibration(buckets), *calibration(sampled)])
            starts.append([name, *cold_start(logs, buckets)])
    print("Simulated. Log loss, and the share of the gap between the two that a method closes")
    print_table(["world", "mature", "oracle", *METHODS], gaps)
    print("\nPredicted over true after the first window; then with a tenth of the negatives")
    print_table(["world", "conversions", *["all", "young", "revenue"] * 2], ratios)
    print("\nExcess log loss on a campaign's first day")
    print_table(["world", "no parents", "parents as features", "change"], starts)


if __name__ == "__main__":
    main()
