"""The whole loop on a simulated market."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from bidloop.backtests import run_backtest
from bidloop.backtests.folder import prepare
from bidloop.cli.console import print_table, progress_bar
from bidloop.config import load_config
from bidloop.report import print_closing, write_report
from bidloop.simulator import START, TRUTH_FILE, WORLDS, simulate
from bidloop.simulator.auctions import POLICIES, Market, MarketSettings, run_policy
from bidloop.simulator.truth import against_truth
from streams.files import open_logs

# Busier than most markets, so that a minute's work holds enough conversions to judge by.
_WORLD = replace(WORLDS["app-funnel"], click_rate=0.1, payers=0.2, campaigns=12, advertisers=8)
_IMPRESSIONS, _DAYS, _EVERY = 300_000, 40, "2d"
_MARKET = MarketSettings(
    days=3, visits_a_day=500, lot=400, slots=2, conversion_days=1, target_cpa=8
)


def run_demo(out: Path) -> None:
    """Simulate into `out`/logs, backtest into `out`, and set the predictions against the truth."""
    prepare(out)
    click.echo("This takes about a minute. A first start also compiles the models.", err=True)
    with progress_bar("Simulating ") as progress:
        path = simulate(
            _WORLD, out / "logs", impressions=_IMPRESSIONS, days=_DAYS, progress=progress
        )
    with path.open("a", encoding="utf-8") as file:
        file.write(f'\n[publish]\nevery = "{_EVERY}"\n\n[findings]\n')
    config = load_config(path)
    with tempfile.TemporaryDirectory() as scratch, progress_bar("Backtesting") as progress:
        summary = run_backtest(
            config, open_logs(config, Path(scratch)), out, progress, report=False
        )

    first_window_closed = START + config.goal_heads().reach
    summary["truth"] = against_truth(
        path.parent / TRUTH_FILE, out / "predictions.parquet", since=first_window_closed
    )
    with progress_bar("Bidding    ") as progress:
        summary["market"] = market = _trade(progress)
    (out / "summary.json").write_text(json.dumps(summary, indent=2), "utf-8")
    write_report(out, summary)
    click.echo(f"A simulated market over {_DAYS} days. All of these figures are simulated.\n")
    print_closing(summary, out)
    click.echo("\nBidding in simulated auctions, each policy learning from its own wins:\n")
    print_table(market["table"]["header"], market["table"]["rows"])
    click.echo(f"\nThe backtest's logs and config, to copy for your own: {path.parent}")


def _trade(progress: Callable[[float], None]) -> dict[str, Any]:
    """The first day, on which every policy but the oracle knows nothing, is not judged."""
    market, figures = Market(_MARKET, seed=0), {}
    for name, policy in POLICIES.items():
        figures[name] = run_policy(market, replace(policy, every="8h")).figures(first_day=1)
        progress(len(figures) / len(POLICIES))
    rows = [
        [name, f"{spent:.0%}", f"{cpa:.2f}", f"{roas:.1f}"]
        for name, (spent, cpa, roas) in figures.items()
    ]
    return {
        "days": _MARKET.days,
        "judged_days": _MARKET.days - 1,
        "policies": {
            name: dict(zip(("spent", "cpa", "roas"), own, strict=True))
            for name, own in figures.items()
        },
        "table": {"header": ["Bidding by", "Budget spent", "CPA", "ROAS"], "rows": rows, "left": 1},
    }
