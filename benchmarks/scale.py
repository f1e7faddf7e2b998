"""How a backtest's time and memory grow when one side of the job does.

python -m benchmarks.scale [SIDE ...] [--data DATA]

The logs are random. With `--data`, Airbnb's real sign-ups also run over their own months and
squeezed into a week, without versions and with one every 7 days.
"""

import argparse
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.backtests import backtest, start_up
from bidloop.cli.console import print_table
from bidloop.simulator import START
from bidloop_contract.durations import DAY, HOUR, SECOND
from tests.support.examples import example_config


@dataclass(frozen=True)
class Job:
    rows: int = 300_000
    fields: int = 24
    values: int = 2000
    """Of each field."""
    campaigns: int = 100
    goals: int = 1
    days: float = 2


BASE = Job()
SIDES = {
    "rows": replace(BASE, rows=10 * BASE.rows),
    "fields": replace(BASE, fields=10 * BASE.fields),
    "values": replace(BASE, values=10 * BASE.values),
    "campaigns": replace(BASE, campaigns=10 * BASE.campaigns),
    "goals": replace(BASE, goals=10),
    "days": replace(BASE, days=10 * BASE.days),
    "instant": replace(BASE, rows=10 * BASE.rows, days=0),
}


def write(job: Job, folder: Path) -> Path:
    folder.mkdir()
    rng, fields = np.random.default_rng(0), [f"field{n}" for n in range(job.fields)]
    values = {name: (rng.random(job.rows) ** 3 * job.values).astype(np.int32) for name in fields}
    times = START + np.sort(rng.random(job.rows) * job.days * DAY).astype(np.int64)
    campaigns = rng.integers(job.campaigns, size=job.rows)
    shown = pl.DataFrame({"time": times, "campaign": campaigns, **values}).with_row_index("id")
    chances = 0.02 + 0.02 * (values["field0"] % 3)
    clicks = shown.filter(rng.random(job.rows) < chances).select("id", pl.col("time") + SECOND)
    orders = clicks.filter(rng.random(len(clicks)) < 0.1)
    orders = orders.with_columns(
        pl.col("time") + rng.exponential(3 * HOUR, len(orders)).astype(np.int64),
        event=pl.format("goal{}", pl.Series(rng.integers(job.goals, size=len(orders)))),
        value=rng.lognormal(3, 0.7, len(orders)),
    )
    text = '[publish]\nevery = "6h"\n'
    text += "".join(f'[goals.goal{n}]\nwindow = "7d"\n' for n in range(job.goals))
    for name, rows in (("conversions", orders), ("clicks", clicks), ("impressions", shown)):
        rows.sort("time").write_csv(folder / f"{name}.csv")
        text += f'[{name}]\nfiles = ["{name}.csv"]\n'
    (config := folder / "bidloop.toml").write_text(f"{text}features = {fields}\n")
    return config


def airbnb(data: Path, folder: Path, every: str) -> dict[str, Path]:
    """Configs of the log as it is, and with all its times squeezed."""
    whole, week = (example_config("airbnb", data, folder / name) for name in ("whole", "week"))
    rows = pl.read_csv(data / "airbnb" / "signups.csv", try_parse_dates=True)
    time = pl.col("time")
    booked = pl.col("booked_on").cast(pl.Datetime) + pl.duration(days=1)
    share = pl.duration(days=7) / (time.max() - time.min())
    (own := week.with_name("airbnb")).unlink()
    own.mkdir()
    squeezed = (time.min() + (column - time.min()) * share for column in (time, booked))
    rows.with_columns(**dict(zip(("time", "booked_on"), squeezed, strict=True))).write_csv(
        own / "signups.csv"
    )
    for config in (whole, week):
        config.write_text(re.sub("every = .*", f'every = "{every}"', config.read_text()))
    return {f"Airbnb in a week, every {every}": week, f"over 18 months, every {every}": whole}


def lines(configs: dict[str, Path]) -> list[list[str]]:
    """Each against the first."""
    took = {name: backtest(config) for name, config in configs.items()}
    first = next(iter(took.values()))
    return [
        [
            *(name, f"{own.cpu:.1f}", f"{own.cpu / first.cpu:.1f}"),
            *(f"{own.peak_mib:,}", f"{own.peak_mib / first.peak_mib:.1f}"),
        ]
        for name, own in took.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="*", default=[*SIDES], help=", ".join(SIDES))
    parser.add_argument("--data", type=Path, help="a folder with a folder for each public log")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        start_up(folder := Path(scratch), "2h")
        jobs = {"base": BASE} | {side: SIDES[side] for side in options.sides}
        # In a process of its own, since a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:
            configs = [*writer.map(write, jobs.values(), map(folder.joinpath, jobs))]
        found = lines(dict(zip(jobs, configs, strict=True)))
        for every in ("never", "7d") if options.data else ():
            found += lines(airbnb(options.data, folder / every, every))
    print_table(["", "CPU s", "times the first", "peak MiB", "times the first"], found)


if __name__ == "__main__":
    main()
