"""The whole loop on a simulated market."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import click

from bidloop.backtesting import run_backtest
from bidloop.backtesting.folder import prepare
from bidloop.config import load_config
from bidloop.console import progress_bar
from bidloop.report import print_closing, write_report
from bidloop.simulator import START, TRUTH_FILE, WORLDS, simulate
from bidloop.simulator.truth import against_truth
from streams.logs import open_logs

# Busier than most markets, so that a minute's work holds enough conversions to judge by.
_WORLD = replace(WORLDS["retail"], click_rate=0.12, conversion_rate=0.15)
_IMPRESSIONS, _DAYS, _EVERY = 400_000, 21, "12h"


def run_demo(out: Path) -> None:
    """Simulate into `out`/logs, backtest into `out`, and set the predictions against the truth."""
    prepare(out)
    click.echo("This takes about a minute. A first start also compiles the models.", err=True)
    with progress_bar("Simulating ") as progress:
        path = simulate(
            _WORLD, out / "logs", impressions=_IMPRESSIONS, days=_DAYS, progress=progress
        )
    with path.open("a", encoding="utf-8") as file:
        file.write(f'\n[publish]\nevery = "{_EVERY}"\n')
    config = load_config(path)
    with tempfile.TemporaryDirectory() as scratch, progress_bar("Backtesting") as progress:
        summary = run_backtest(
            config, open_logs(config, Path(scratch)), out, progress, report=False
        )

    first_window_closed = START + config.join.closes[-1]
    summary["truth"] = against_truth(
        path.parent / TRUTH_FILE, out / "predictions.parquet", since=first_window_closed
    )
    (out / "summary.json").write_text(json.dumps(summary, indent=2), "utf-8")
    write_report(out, summary)
    click.echo(f"A simulated market over {_DAYS} days. All of these figures are simulated.\n")
    print_closing(summary, out)
    click.echo(f"Its logs and config, to copy for your own: {path.parent}")
