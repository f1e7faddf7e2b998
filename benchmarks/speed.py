"""The whole backtest beside Vowpal Wabbit and River, on the same simulated 24-field rows."""

import argparse
import json
import re

from river import facto, linear_model

from benchmarks.backtests import backtest, logs_bench, logs_in, river_rate, start_up, timed, vw_text
from bidloop.cli.console import print_table


def measure(folder, count, rounds):
    tiny = start_up(folder)
    config = logs_in(folder, count, days=2)
    vw = "vowpalwabbit", "-d", vw_text(config), "--loss_function=logistic"
    runs = [(backtest(config), timed(*vw)) for _ in range(rounds)]
    ours, theirs = map(min, zip(*runs, strict=True))
    summary = json.loads((config.with_name("out") / "summary.json").read_text())
    vw_loss = float(re.findall(r"average loss = ([\d.]+)", theirs.output)[0])
    rates = {
        "bidloop backtest, FM": (
            count / ours.cpu,
            f"{summary['metrics']['click']['log_loss']:.4f}",
        ),
        "Vowpal Wabbit LR, pre-joined text": (count / theirs.cpu, f"{vw_loss:.4f}"),
        "River LR": (river_rate(linear_model.LogisticRegression(), config, 50_000), ""),
        "River FM": (river_rate(facto.FMClassifier(8, seed=0), config, 1500), ""),
    }
    print_table(
        ["", "impressions per CPU-second", "bidloop over it", "click log loss"],
        [
            [name, f"{rate:,.0f}", f"{count / ours.cpu / rate:.2f}", loss]
            for name, (rate, loss) in rates.items()
        ],
    )
    print(
        f"{count:,} simulated impressions take {ours.clock:.1f} s by the clock, which is "
        f"{ours.cpu / ours.clock:.2f} times as fast as their CPU time, and "
        f"{theirs.clock / ours.clock:.2f} times as fast as Vowpal Wabbit's {theirs.clock:.1f} s.\n"
        f"A backtest of 2,000 takes {tiny.cpu:.1f} s of CPU, and {tiny.clock:.1f} s by the clock."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=3_000_000)
    parser.add_argument("--rounds", type=int, default=2, help="the quickest of these counts")
    with logs_bench(parser) as (options, folder):
        measure(folder, options.impressions, options.rounds)


if __name__ == "__main__":
    main()
