"""What history and the sequence add, on a simulated market and on TalkingData.

python -m benchmarks.history [--seeds N] [--data FOLDER]

Each variant is a whole backtest. The figures are log losses on the same closed labels.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from bidloop.cli.console import print_table
from bidloop.simulator import START, simulate
from bidloop_contract.durations import DAY
from tests.support.examples import example_config
from tests.support.stages import backtest

VARIANTS = {"none": "", "counts": "[history]\nsequence = false", "sequence": "[history]"}


def losses(labels: pl.Series, predicted: pl.Series) -> np.ndarray:
    chance = predicted.to_numpy().astype(np.float64)
    return -np.log(np.where(labels.to_numpy(), chance, 1 - chance))


def variants_of(config: Path, more: str = "") -> dict[str, Path]:
    text, outs = config.read_text().replace("[history]", ""), {}
    for name, table in VARIANTS.items():
        (path := config.with_name(f"{name}.toml")).write_text(f"{text}\n{table}\n{more}")
        backtest(path, outs.setdefault(name, config.with_name(name)))
    return outs


def simulated(folder: Path, seed: int) -> list[list[str]]:
    config = simulate("people", folder, impressions=300_000, days=8, seed=seed, format="parquet")
    found = {}
    for name, out in variants_of(config, '[publish]\nevery = "12h"').items():
        rows = pl.read_parquet(out / "outcomes" / "impressions")
        rows = rows.filter(pl.col("scored_at").dt.epoch("us") > START + 3 * DAY)
        found[name] = [losses(rows["clicked"], rows[p]) for p in ("p_click", "served_p_click")]
    return compared(f"simulated, seed {seed}", found)


def talkingdata(folder: Path, data: Path) -> list[list[str]]:
    config = example_config("talkingdata", data, folder)
    config.write_text(config.read_text().replace("[clicks]", '[clicks]\nuser = "ip"'))
    more = '[publish]\nevery = "never"'
    found = {}
    for name, out in variants_of(config, more).items():
        rows = pl.read_parquet(next((out / "outcomes").glob("goal.*")))
        rows = rows.filter(pl.col("edge") == pl.col("edge").unique().sort().get(2))
        found[name] = [losses(rows["converted"], rows["p_by_now"].clip(1e-9))]
    return compared("TalkingData, installs in 6h", found)


def compared(logs: str, found: dict[str, list[np.ndarray]]) -> list[list[str]]:
    def change(after: np.ndarray, before: np.ndarray) -> str:
        shares = (after - before) / before.mean()
        return f"{shares.mean():+.2%} ± {1.96 * shares.std() / np.sqrt(len(shares)):.2%}"

    return [
        [logs, model, f"{none.mean():.5f}", change(counts, none), change(sequence, counts)]
        for model, none, counts, sequence in zip(
            ("online", "served"), *found.values(), strict=False
        )
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--data", type=Path, help="the folder that holds talkingdata/")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(options.seeds):
            rows += simulated(Path(scratch, str(seed)), seed)
        if options.data:
            rows += talkingdata(Path(scratch, "talkingdata"), options.data.absolute())
    header = ["Logs", "Model", "No history", "With counts", "And the sequence, against counts"]
    print_table(header, rows, left=2)


if __name__ == "__main__":
    main()
