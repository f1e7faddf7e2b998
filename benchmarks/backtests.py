"""What the benchmarks of whole backtests share: simulated 24-field logs, and timed processes."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import polars as pl

from bidloop.simulator import simulate
from tests.support.stages import variant

NOT_FEATURES = ("id", "time", "received", "price", "clicked")


class Timing(NamedTuple):
    cpu: float
    clock: float
    peak_mib: int
    output: str


def timed(*command: object) -> Timing:
    """A Python module as a process, start-up included."""
    start, words = time.perf_counter(), [sys.executable, "-m", *map(str, command)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output = process.stdout.read().decode()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    cpu = used.ru_utime + used.ru_stime
    return Timing(cpu, time.perf_counter() - start, used.ru_maxrss >> 10, output)


@contextmanager
def logs_bench(parser):
    """Yields the parsed options and a folder for logs."""
    parser.add_argument("--logs", type=Path, help="keep the simulated logs here, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        yield options, options.logs or Path(scratch)


def logs_in(
    folder: Path, impressions: int, days: float, every: str = "never", form: str = "csv"
) -> Path:
    """The config of such logs, which are simulated unless they are there."""
    config = folder / f"{impressions}-{days:g}-{form}" / "bidloop.toml"
    if not config.exists():
        simulate(
            "retail",
            config.parent,
            impressions=impressions,
            days=days,
            seed=1,
            fields=24,
            format=form,
        )
    return variant(config, f'[publish]\nevery = "{every}"', every)


def backtest_command(config: Path) -> tuple[object, ...]:
    return "bidloop", "backtest", config, "--out", config.with_name("out")


def backtest(config: Path) -> Timing:
    return timed(*backtest_command(config))


def start_up(folder: Path, every: str = "never") -> Timing:
    """A backtest of next to nothing. One before it compiles the kernels, if they are not cached."""
    config = logs_in(folder, 2000, 0.05, every)
    return min(backtest(config) for _ in range(2))


def joined_rows(config: Path) -> pl.LazyFrame:
    """What the peers get for free: each impression once, with its label."""
    shown = pl.scan_csv(config.with_name("impressions.csv"), infer_schema=False)
    labels = pl.scan_parquet(config.with_name("truth.parquet")).select("id", "clicked")
    return shown.filter(pl.col("id").is_first_distinct()).join(
        labels, on="id", maintain_order="left"
    )


def vw_text(config: Path) -> Path:
    path = config.with_name("rows.vw")
    if not path.exists():
        label = pl.when("clicked").then(pl.lit("1 |")).otherwise(pl.lit("-1 |"))
        lines = joined_rows(config).select(label, pl.exclude(NOT_FEATURES))
        lines.sink_csv(path, separator=" ", include_header=False, quote_style="never")
    return path


def river_rate(model, config: Path, count: int) -> float:
    """Rows scored and then learned per CPU-second, from dicts in memory."""
    rows = pl.read_csv(config.with_name("impressions.csv"), infer_schema=False, n_rows=count)
    labels = pl.read_parquet(config.with_name("truth.parquet"), columns=["id", "clicked"])
    rows = rows.join(labels, on="id", maintain_order="left")
    examples = [dict.fromkeys(row, 1) for row in rows.select(pl.exclude(NOT_FEATURES)).iter_rows()]
    start = time.process_time()
    for x, y in zip(examples, rows["clicked"], strict=True):
        model.predict_proba_one(x)
        model.learn_one(x, y)
    return len(examples) / (time.process_time() - start)
