"""Simulated accidents, lasting changes, whales and new services, with default settings."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from bidloop.cli.console import print_table
from tests.support.examples import example_config
from tests.support.stages import backtest
from tests.support.traffic import SLOW, Result, Traffic

START = 60.3
RATES = "p_click", "p_conversion"
ONE_CAMPAIGN = pl.col("campaign") == "campaign-2"

ACCIDENTS: dict[str, tuple[float, Callable[[Traffic], Traffic]]] = {
    "Clicks 10 minutes late for 6 h": (6, lambda t: t.delayed("clicks", START, 6, 1 / 6)),
    "Clicks 90 minutes late for 12 h": (14, lambda t: t.delayed("clicks", START, 12, 1.5)),
    "Clicks stop for 3 h, then all come": (3, lambda t: t.stalled("clicks", START, 3)),
    "Clicks stop for 9 h, then all come": (9, lambda t: t.stalled("clicks", START, 9)),
    "Half of the clicks lost for 5 h": (5, lambda t: t.lost("clicks", START, 5, 0.5)),
    "Impressions stop for 3 h, then all come": (3, lambda t: t.stalled("impressions", START, 3)),
    "All sent again after 15 minutes, for 6 h": (7, lambda t: t.resent(START, 6, 0.25)),
    "All sent again after 8 h, for 4 h": (12, lambda t: t.resent(START, 4, 8)),
    "The click clock 2 h ahead for a day": (24, lambda t: t.skewed("clicks", START, 24, 2)),
    "The click clock 5 h behind for a day": (24, lambda t: t.skewed("clicks", START, 24, -5)),
    "Postbacks stop for 6 h, then all come": (6, lambda t: t.stalled("conversions", START, 6)),
    "90% of postbacks lost for a day": (24, lambda t: t.lost("conversions", START, 24, 0.9)),
    "75% of postbacks lost for 36 h": (36, lambda t: t.lost("conversions", START, 36, 0.75)),
    "Half of the postbacks lost for 8 h": (8, lambda t: t.lost("conversions", START, 8, 0.5)),
    "One campaign's postbacks lost for a day": (
        24,
        lambda t: t.lost("conversions", START, 24, 1, ONE_CAMPAIGN),
    ),
    "20,000 bot clicks in an hour": (1, lambda t: t.flooded(START, 1, 20_000)),
    "1,500 bot clicks in 8 h": (8, lambda t: t.flooded(START, 8, 1500)),
    "5,000 bot clicks on a new site": (2, lambda t: t.flooded(START, 2, 5000, "new")),
}
CALM_MARKETS: dict[str, Callable[[int], Traffic]] = {
    "Steady": lambda seed: Traffic.of(720, seed, hourly=4000),
    "Busy by day": lambda seed: Traffic.of(720, seed, hourly=2000, click_rate=0.2, swing=0.8),
    "Slow": lambda seed: Traffic.of(720, seed, **SLOW, swing=0.5),
    "Nightly uploads": lambda seed: Traffic.of(720, seed, **SLOW).batched(24),
    "Uploads every 4 h": lambda seed: Traffic.of(720, seed, hourly=4000).batched(4),
}
NEW_MARKETS = {
    "Mean delay 36 h": 36.0,
    "Mean delay 3 days": 72.0,
    "Half in minutes, half in days": lambda rng, n: rng.exponential(rng.choice([0.2, 48], n)),
    "Log-normal around 5 h": lambda rng, n: rng.lognormal(np.log(5), 2, n),
    "Mean delay 2 h": 2.0,
    "Mean delay 10 minutes": 1 / 6,
}
Rows = Iterator[list[str]]


def extent(ratios: list[np.ndarray]) -> str:
    return f"{np.concatenate(ratios).min():.2f} to {np.concatenate(ratios).max():.2f}"


def accidents(seeds: range) -> Rows:
    yield ["Served over an undisturbed run, in every 3 h", *RATES, "alarms"]
    markets = [Traffic.of(START + 61, seed, swing=0.5 * (seed % 2)) for seed in seeds]
    calm = [market.backtest() for market in markets]
    for name, (length, befall) in ACCIDENTS.items():
        runs = [befall(market).backtest() for market in markets]
        stretch = START, START + -(-length // 3) * 3 + 24, 3
        ratios = [
            [
                run.means(column, *stretch) / other.means(column, *stretch)
                for run, other in zip(runs, calm, strict=True)
            ]
            for column in (f"served_{head}" for head in RATES)
        ]
        yield [name, *map(extent, ratios), alarms_of(runs)]


def changes(seeds: range) -> Rows:
    yield ["Served over true, in the 3 h after", "conversions an hour", *RATES]
    for name, share, hours in (("12 h of a fall of 30%", 0.3, 12), ("A day of a halving", 0.5, 24)):
        for hourly, rate in ((24, 0.03), (120, 0.15)):
            end, cells = START + hours, []
            markets = [Traffic.of(end + 3, seed, click_rate=rate) for seed in seeds]
            for head in RATES:
                runs = [market.fallen(head, START, share).backtest() for market in markets]
                cells.append(extent([run.over_truth(head, end, end + 3, 3) for run in runs]))
            yield [name, str(hourly), *cells]


def calm(seeds: range) -> Rows:
    yield ["A month without accidents", "alarms"]
    for name, market in CALM_MARKETS.items():
        yield [name, alarms_of([market(s).backtest('[publish]\nevery = "never"') for s in seeds])]


def whales(seeds: range) -> Rows:
    yield ["Served value over a week", "over true", "over the log's mean order"]
    for name, spread in (("Ordinary orders", 0.7), ("1% bring half of the revenue", 2.326)):
        rich = {"hourly": 6000, "click_rate": 0.2, "conversion_rate": 0.25, "spread": spread}
        markets = [Traffic.of(192, seed, **rich) for seed in seeds]
        ratios = [market.backtest().over_truth("value", 24, 192, 168) for market in markets]
        paid = [market.conversions["value"].mean() / 30 for market in markets]
        yield [name, extent(ratios), extent([r / p for r, p in zip(ratios, paid, strict=True)])]


def new_service(seeds: range) -> Rows:
    yield ["Served conversions over those within 7 days, in every 12 h", "day 1", "days 2 to 8"]
    for name, delay in NEW_MARKETS.items():
        markets = [Traffic.of(192, seed, **SLOW | {"delay": delay}) for seed in seeds]
        ratios = [m.backtest().over_truth("p_conversion", 0, 192, 12) / in_time(m) for m in markets]
        yield [name, extent([r[:2] for r in ratios]), extent([r[2:] for r in ratios])]


def airbnb(data: Path) -> Rows:
    yield ["Airbnb's bookings", "log loss", "predicted over observed", "alarms"]
    for name, detect in (("With the guard", "true"), ("Without", "false")):
        with tempfile.TemporaryDirectory() as folder:
            config = example_config("airbnb", data, Path(folder), f"[outage]\ndetect = {detect}")
            summary = backtest(config, Path(folder, "out"))
        found = summary["metrics"]["conversion"]
        yield [
            name,
            f"{found['log_loss']:.5f}",
            f"{found['ratio']:.3f}",
            str(len(summary["outages"])),
        ]


def in_time(market: Traffic) -> float:
    """The share of conversions that come within seven days."""
    orders = market.conversions.join(market.clicks, on="id")
    return (orders["time"] - orders["time_right"] <= 168).mean()


def alarms_of(runs: list[Result]) -> str:
    return ", ".join(str(len(run.alarms)) for run in runs)


def main() -> None:
    parts = {part.__name__: part for part in (accidents, changes, calm, whales, new_service)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar=", ".join(parts))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", type=Path, help="a folder that holds airbnb/")
    arguments = parser.parse_args()
    if arguments.data:
        header, *rows = airbnb(arguments.data.resolve())
        print_table(header, rows)
    for name in arguments.parts:
        header, *rows = parts[name](range(arguments.seeds))
        print_table(header, rows)


if __name__ == "__main__":
    main()
