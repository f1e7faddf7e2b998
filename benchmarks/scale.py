"""A backtest's time and memory as the log grows, at 100 million simulated impressions a day.

python -m benchmarks.scale [--millions 1 10 100] [--every 2h]

A million impressions take 300 MB of CSV. With `--every`, the longest log is also run with
publishing.
"""

import argparse
import json

import polars as pl

from benchmarks.backtests import backtest, logs_bench, logs_in, start_up
from bidloop.cli.console import print_table

PER_DAY = 100_000_000


def line(folder, count, every):
    start_up(folder, every)
    config = logs_in(folder, count, count / PER_DAY, every)
    took, out = backtest(config), config.with_name("out")
    summary = json.loads((out / "summary.json").read_text())
    served = pl.read_parquet(out / "predictions.parquet", columns=["served_version"]).to_series()
    return [
        f"{sum(counts['read'] for counts in summary['events'].values()):,}",
        f"{len(summary['versions'])}, for {served.is_not_null().mean():.0%}",
        f"{took.cpu:.0f}",
        f"{took.clock:.0f}",
        f"{took.peak_mib:,}",
        f"{sum(field['in_use'] for field in summary['fields']):,}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--every", default="never")
    with logs_bench(parser) as (options, folder):
        runs = [(millions, "never") for millions in options.millions]
        runs += [(max(options.millions), options.every)] * (options.every != "never")
        lines = [line(folder, millions * 10**6, every) for millions, every in runs]
    print_table(["events", "versions", "CPU s", "clock s", "peak MiB", "slots in use"], lines)


if __name__ == "__main__":
    main()
