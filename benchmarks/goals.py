"""Several goals in one service, on the simulated app market and on GA4's public sample.

`--part truth` sets each served output against the truth, from the end of its first window.
`--part sparse` compares the last step's log loss with that of a service which has only that goal.
`--part market` bids in the closed loop, and `--part views` does so with and without view-through.
`--part cost` times three goals beside one.
"""

import argparse
import re
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.market import interval
from bidloop.backtests import run_backtest
from bidloop.config import load_config
from bidloop.simulator import START, TRUTH_FILE, simulate
from bidloop.simulator.auctions import POLICIES, Market, MarketSettings, run_policy
from bidloop.simulator.truth import total_of
from bidloop_contract.durations import DAY
from streams.files import open_logs

PUBLISH = '\n[publish]\nevery = "1d"\n'
ALONE = '[goals.purchase]\nwindow = "{}"\n'
GA4 = """
[clicks]
files = ["{folder}/*.parquet"]
preset = "ga4"
[conversions]
files = ["{folder}/*.parquet"]
preset = "ga4"
"""
GA4_FUNNEL = """
[goals.checkout]
events = ["begin_checkout"]
window = "1d"
[goals.purchase]
after = "checkout"
window = "1d"
"""
MARKET = MarketSettings(
    days=8, visits_a_day=900, lot=400, users=1400, conversion_days=2, turnover=False,
    payers=0.15, view_through=1 / 3,
)  # fmt: skip


def backtest(path, text):
    """The predictions under this config."""
    path.write_text(text)
    config, out = load_config(path), path.with_suffix("")
    with tempfile.TemporaryDirectory() as scratch:
        run_backtest(config, open_logs(config, Path(scratch)), out, report=False)
    return pl.scan_parquet(out / "predictions.parquet").drop("time")


def app_market(folder, seed, impressions, days):
    """The config, without and with its goals."""
    path = simulate(
        "app-funnel", folder, impressions=impressions, days=days, seed=seed, format="parquet"
    )
    text = path.read_text()
    return text[: text.index("[goals.")], text


def after_days(folder, days, predictions):
    truth = pl.scan_parquet(folder / TRUTH_FILE)
    late = truth.filter(pl.col("time").dt.epoch("us") >= START + days * DAY)
    return late.join(predictions, on="id", suffix="_online")


def truth(folder, options):
    clicked, found = pl.col("clicked"), {}
    for seed in options.seeds:
        _, text = app_market(folder, seed, options.impressions, options.days)
        predictions = backtest(folder / "all.toml", text + PUBLISH)
        campaigns = load_config(folder / "all.toml").campaigns
        short = pl.col("campaign").is_in([c.name for c in campaigns if c.window])
        checks = {
            "install": (1, clicked, ["p_conversion.install"]),
            "install by view": (1, ~clicked, ["p_view_conversion.install"]),
            "purchase in 3d": (4, clicked & short, ["p_conversion"]),
            "revenue goal reached": (8, clicked, ["p_conversion.revenue"]),
            "day-7 revenue": (8, clicked, ["p_conversion.revenue", "value.revenue"]),
            "day-7 revenue by view": (8, ~clicked, ["p_view_conversion.revenue", "value.revenue"]),
            "purchase in 30d": (31, clicked, ["p_conversion.purchase"]),
            "purchase by view": (31, ~clicked, ["p_view_conversion.purchase"]),
            "day-30 purchase revenue": (31, clicked, ["p_conversion.purchase", "value.purchase"]),
        }
        for name, (days, chosen, outputs) in checks.items():
            total = total_of(after_days(folder, days, predictions).filter(chosen), outputs)
            found.setdefault(name, []).append(total["served"] / total["true"])
    for name, ratios in found.items():
        print(f"| {name} | {' | '.join(f'{ratio:.3f}' for ratio in ratios)} |")


def log_losses(label, predicted):
    predicted = predicted.cast(pl.Float64).clip(1e-9, 1 - 1e-9)
    return -(label * predicted.log() + (1 - label) * (1 - predicted).log())


def sparse(folder, options):
    """By the true chance, so that the luck of who purchased blurs nothing."""
    rows = []
    for seed in options.seeds:
        logs, text = app_market(folder, seed, options.impressions, options.days)
        true, losses = pl.col("p_conversion.purchase"), []
        for config in (text, logs + ALONE.format("30d")):
            predictions = backtest(folder / "run.toml", config + PUBLISH)
            clicks = after_days(folder, 31, predictions).filter("clicked")
            names = {"own": "served_p_conversion.purchase", "least": "p_conversion.purchase"}
            means = {key: log_losses(true, pl.col(name)).mean() for key, name in names.items()}
            own, least = clicks.select(**means).collect().row(0)
            losses.append(own)
        rows.append([*losses, least])
        print(f"Seed {seed}: funnel {losses[0]:.5f}, alone {losses[1]:.5f}, truth {least:.5f}")
    funnel, alone, least = np.array(rows).T
    print(f"Log loss {interval(funnel / alone - 1, '+.2%')}", end=", ")
    print(f"its excess over the truth {interval((funnel - least) / (alone - least) - 1, '+.0%')}")


def sparse_on_ga4(folder, data):
    logs = GA4.format(folder=data)
    funnel = backtest(folder / "funnel.toml", logs + GA4_FUNNEL + PUBLISH)
    alone = backtest(folder / "alone.toml", logs + ALONE.format("1d") + PUBLISH)
    closed = pl.scan_parquet(folder / "alone" / "outcomes" / "goal.purchase")
    closed = closed.filter(pl.col("edge") == pl.col("edge").max())
    closed = closed.select("id", "converted", pl.col("scored_at").dt.epoch("us")).collect()
    sessions = funnel.join(alone, on="id", suffix="_alone").collect()
    sessions = sessions.join(closed, "id")
    sessions = sessions.filter(pl.col("scored_at") > pl.col("scored_at").min() + 2 * DAY)
    label = pl.col("converted").cast(pl.Float64)
    print(f"{len(sessions):,} sessions, {sessions.select(label.sum()).item():,.0f} purchases")
    for prefix in ("", "served_"):
        name = f"{prefix}p_conversion.purchase"
        own = sessions.drop_nulls([name, f"{name}_alone"])
        losses = [
            log_losses(label, pl.col(column)).alias(column) for column in (name, f"{name}_alone")
        ]
        days = own.group_by(pl.col("scored_at") // DAY).agg(loss.sum() for loss in losses)
        ours, theirs = days.drop("scored_at").to_numpy().T
        gain = interval((ours - theirs) * len(days) / theirs.sum(), "+.2%")
        ratios = own.select(pl.col(name, f"{name}_alone").sum() / label.sum()).row(0)
        print(
            f"{prefix or 'online'}: funnel {ours.sum() / len(own):.5f}, alone "
            f"{theirs.sum() / len(own):.5f}, {gain} by day; ratios {ratios[0]:.2f}, {ratios[1]:.2f}"
        )


def market(seeds):
    policy = POLICIES["bidloop"]
    for seed in seeds:  # budgets beyond the supply, so that the target holds each campaign back
        auctions = Market(replace(MARKET, target_cpa=1.5, budget=10), seed)
        spend, conversions, revenue = run_policy(auctions, policy).totals(3)
        shares = [
            f"{c.goal} {c.measure} "
            f"{spend[at] / (c.worth * (conversions if c.target_cpa else revenue)[at]):.0%} "
            f"({spend[at] / spend.sum():.0%})"
            for at, c in enumerate(auctions.campaigns)
            if spend[at]
        ]
        print(f"Seed {seed}, cost over target (share of spend): {', '.join(shares)}", flush=True)


def views(seeds):
    """One install campaign with a loose target, so that it spends its budget either way."""
    policy, costs = POLICIES["bidloop"], []
    for seed in seeds:
        auctions, row = Market(replace(MARKET, slots=1, days=6, target_cpa=8), seed), []
        for counted in (True, False):
            spend, conversions, _ = run_policy(auctions, replace(policy, views=counted)).totals(2)
            row += [spend.sum(), spend.sum() / conversions.sum()]
        costs.append(row[1] / row[3] - 1)
        print(
            "Spend and true cost per install, with views and without:", np.round(row, 3), flush=True
        )
    print(f"Counting views: {interval(costs, '+.1%')}")


def cost(folder, options):
    logs, text = app_market(folder, 1, options.impressions, options.days)
    goals = text[len(logs) : text.index("[[campaigns]]")]
    one, unviewed = goals[: goals.index("[goals.purchase]")], re.compile(r"view_window.*\n")
    configs = {"one goal": unviewed.sub("", one), "three goals": unviewed.sub("", goals)}
    configs |= {"one goal with views": one, "three goals with views": goals}
    seconds = {name: [] for name in configs}
    for _ in range(options.rounds):
        for name, config in configs.items():
            (folder / "run.toml").write_text(logs + config + options.extra)
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            command = ["backtest", folder / "run.toml", "--out", folder / "out"]
            subprocess.run(
                [sys.executable, "-m", "bidloop", *command], check=True, capture_output=True
            )
            seconds[name].append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    for name, own in seconds.items():
        print(f"| {name} | {min(own):.1f} s | {min(own) / min(seconds['one goal']):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--part", choices=["truth", "sparse", "market", "views", "cost"], default="truth"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--impressions", type=int, default=3_000_000)
    parser.add_argument("--days", type=int, default=45)
    parser.add_argument("--ga4", type=Path, help="the folder of GA4's export, for --part sparse")
    parser.add_argument("--rounds", type=int, default=3, help="for --part cost")
    parser.add_argument("--extra", default="", help="more TOML, for --part cost")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.part in ("market", "views"):
            {"market": market, "views": views}[options.part](options.seeds)
        elif options.ga4:
            sparse_on_ga4(Path(name), options.ga4.absolute())
        else:
            {"truth": truth, "sparse": sparse, "cost": cost}[options.part](Path(name), options)


if __name__ == "__main__":
    main()
