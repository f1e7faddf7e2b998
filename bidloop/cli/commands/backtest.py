"""`bidloop backtest`."""

import tempfile
from pathlib import Path

import click


@click.command("backtest")
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The folder to write.")
def command(config_path: Path, out: Path) -> None:
    """Run the whole loop over log files, with no Kafka."""
    from bidloop.config import load_config

    config = load_config(config_path)  # before the slow imports, so that a typo is told at once

    from bidloop.backtests import run_backtest
    from bidloop.cli.console import progress_bar, warn
    from bidloop.report import print_closing
    from streams.files import open_logs

    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
        logs = open_logs(config, Path(scratch))
        with progress_bar("Backtest") as progress:
            summary = run_backtest(config, logs, out, progress)
    for warning in summary["warnings"]:
        warn(warning)
    print_closing(summary, out)
