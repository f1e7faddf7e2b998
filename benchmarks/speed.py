"""The whole backtest beside Vowpal Wabbit and River, on the same simulated 24-field rows."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
from river import facto, linear_model

from bidloop.console import print_table
from bidloop.simulator import simulate
from tests.support.stages import variant

NOT_FEATURES = ("id", "time", "received", "price", "clicked")


def timed(*command: object) -> tuple[float, float, str]:
    """A Python process's CPU and clock seconds, start-up included, and what it printed."""
    before, start = os.times(), time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *map(str, command)], check=True, capture_output=True, text=True
    )
    after = os.times()
    cpu = (
        after.children_user + after.children_system - before.children_user - before.children_system
    )
    return cpu, time.perf_counter() - start, done.stdout + done.stderr


def logs_in(folder: Path, impressions: int, days: float) -> Path:
    config = simulate("retail", folder, impressions=impressions, days=days, seed=1, fields=24)
    return variant(config, '[publish]\nevery = "never"')


def joined_rows(folder: Path) -> pl.LazyFrame:
    """What the peers get for free: each impression once, with its label."""
    shown = pl.scan_csv(folder / "impressions.csv", infer_schema=False)
    labels = pl.scan_parquet(folder / "truth.parquet").select("id", "clicked")
    return shown.filter(pl.col("id").is_first_distinct()).join(
        labels, on="id", maintain_order="left"
    )


def write_vw(rows: pl.LazyFrame, path: Path) -> None:
    label = pl.when("clicked").then(pl.lit("1 |")).otherwise(pl.lit("-1 |"))
    lines = rows.select(label, pl.exclude(NOT_FEATURES))
    lines.sink_csv(path, separator=" ", include_header=False, quote_style="never")


def river_rate(model, rows: pl.DataFrame) -> float:
    examples = [dict.fromkeys(row, 1) for row in rows.select(pl.exclude(NOT_FEATURES)).iter_rows()]
    start = time.process_time()
    for x, y in zip(examples, rows["clicked"], strict=True):
        model.predict_proba_one(x)
        model.learn_one(x, y)
    return len(examples) / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=3_000_000)
    parser.add_argument("--rounds", type=int, default=3, help="the quickest of these counts")
    options = parser.parse_args()
    count = options.impressions
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tiny = ("bidloop", "backtest", logs_in(folder / "tiny", 2000, 0.05), "--out", folder / "a")
        timed(*tiny)  # compiles the kernels, if they are not cached
        start_up = min(timed(*tiny)[1] for _ in range(options.rounds))
        config = logs_in(folder, count, days=2)
        write_vw(joined_rows(folder), folder / "rows.vw")
        ours, theirs = [], []
        for _ in range(options.rounds):
            ours.append(timed("bidloop", "backtest", config, "--out", folder / "out"))
            theirs.append(
                timed("vowpalwabbit", "-d", folder / "rows.vw", "--loss_function=logistic")
            )
        loss = json.loads((folder / "out" / "summary.json").read_text())["metrics"]["click"][
            "log_loss"
        ]
        sample = joined_rows(folder).head(50_000).collect()

    (our_cpu, *_), (vw_cpu, _, vw_output) = min(ours), min(theirs)
    vw_loss = float(re.findall(r"average loss = ([\d.]+)", vw_output)[0])
    rates = {
        "bidloop backtest, FM, publishing off": (count / our_cpu, f"{loss:.4f}"),
        "Vowpal Wabbit LR, pre-joined text": (count / vw_cpu, f"{vw_loss:.4f}"),
        "River LR, dicts in memory": (river_rate(linear_model.LogisticRegression(), sample), ""),
        "River FM, dicts in memory": (river_rate(facto.FMClassifier(8, seed=0), sample[:3000]), ""),
    }
    print_table(
        ["", "impressions per CPU-second", "bidloop over it", "click log loss"],
        [
            [name, f"{r:,.0f}", f"{count / our_cpu / r:.2f}", loss]
            for name, (r, loss) in rates.items()
        ],
    )
    print(
        f"{count:,} simulated impressions. A backtest of 2,000 takes {start_up:.1f} s by the clock."
    )


if __name__ == "__main__":
    main()
