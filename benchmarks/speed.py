"""The whole backtest beside Vowpal Wabbit and River, on the same simulated 24-field rows."""

import argparse
import json
import re

from river import facto, linear_model

from benchmarks.backtests import (
    backtest_command,
    logs_bench,
    logs_in,
    river_rate,
    start_up,
    timed,
    vw_text,
)
from bidloop.cli.console import print_table

VW, GLUE = "Vowpal Wabbit LR, pre-joined text", "polars and Vowpal Wabbit, three heads"


def click_loss(config):
    summary = json.loads((config.with_name("out") / "summary.json").read_text())
    return summary["metrics"]["click"]["log_loss"]


def measure(folder, count, rounds):
    tiny = start_up(folder, "2h")
    ours = {
        "bidloop, publishing off": (config := logs_in(folder, count, days=2)),
        "The same from Parquet": logs_in(folder, count, days=2, form="parquet"),
        "bidloop, all defaults": logs_in(folder, count, days=2, every="2h"),
    }
    commands = {name: backtest_command(own) for name, own in ours.items()}
    commands[VW] = "vowpalwabbit", "-d", vw_text(config), "--loss_function=logistic"
    commands[GLUE] = "benchmarks.peers.glue", config.parent, config.with_name("glue")
    runs = [[timed(*command) for command in commands.values()] for _ in range(rounds)]
    took = dict(zip(commands, map(min, zip(*runs, strict=True)), strict=True))
    losses = {name: click_loss(own) for name, own in ours.items()}
    losses[VW] = float(re.findall(r"average loss = ([\d.]+)", took[VW].output)[0])
    rates = {name: count / own.cpu for name, own in took.items()}
    rates["River LR"] = river_rate(linear_model.LogisticRegression(), config, 50_000)
    rates["River FM"] = river_rate(facto.FMClassifier(8, seed=0), config, 1500)
    header = ["", "impressions per CPU-second", "over VW", "over polars and VW", "click log loss"]
    print_table(
        [*header, "clock s", "peak MiB"],
        [
            [
                *(name, f"{rate:,.0f}", f"{rate / rates[VW]:.2f}", f"{rate / rates[GLUE]:.2f}"),
                f"{losses[name]:.4f}" if name in losses else "",
                *(
                    (f"{own.clock:.1f}", f"{own.peak_mib:,}")
                    if (own := took.get(name))
                    else [""] * 2
                ),
            ]
            for name, rate in rates.items()
        ],
    )
    print(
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
