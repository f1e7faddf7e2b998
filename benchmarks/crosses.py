"""What the search for crosses costs where there are none to find, and gains where there are.

Whole backtests of simulated 24-field logs, with the search and without. Log losses are the online
model's expected ones, under the true rates.
"""

import argparse
import json
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.backtests import backtest
from bidloop.simulator import simulate

RUNS = {"search": "", "none": "found_crosses = 0\n"}


def click_loss(folder):
    true, p = pl.col("p_click"), pl.col("p_click_right").cast(pl.Float64)
    made = pl.scan_parquet(folder / "out" / "predictions.parquet")
    rows = pl.scan_parquet(folder / "truth.parquet").join(made, "id")
    return -rows.select((true * p.log() + (1 - true) * (1 - p).log()).mean()).collect().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", default=["additive", "retail"])
    parser.add_argument("--impressions", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for world in options.worlds:
        with tempfile.TemporaryDirectory() as name:
            folder, seconds, losses, found = Path(name), {run: [] for run in RUNS}, {}, {}
            logs = simulate(world, folder, impressions=options.impressions, days=2, fields=24)
            before, _, after = logs.read_text().partition("[features]\n")
            for run, keys in [*RUNS.items()] * options.rounds:
                logs.write_text(f"{before}[features]\n{keys}{after}")
                seconds[run].append(backtest(logs).cpu)
                losses[run] = click_loss(folder)
                summary = json.loads((folder / "out" / "summary.json").read_text())
                found[run] = [cross["name"] for cross in summary["crosses"]]
        loss = losses["search"] / losses["none"] - 1
        cpu = min(seconds["search"]) / min(seconds["none"]) - 1
        print(f"| {world} | {loss:+.2%} | {cpu:+.0%} | {', '.join(found['search']) or 'None'} |")


if __name__ == "__main__":
    main()
