"""`bidloop backtest`."""

import tempfile
from contextlib import nullcontext
from pathlib import Path

import click


@click.command("backtest")
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--workers", type=click.IntRange(1, 256), help="Share the work among N processes.")
@click.option("--scheduler", metavar="ADDRESS", help="Share it among a Dask cluster's workers.")
def command(config_path: Path, out: Path, workers: int | None, scheduler: str | None) -> None:
    """Run the whole loop over log files, with no Kafka."""
    if workers and scheduler:
        raise click.UsageError(
            "--workers starts a cluster and --scheduler uses one. Give just one."
        )
    from bidloop.config import load_config

    config = load_config(config_path)  # before the slow imports, so that a typo is told at once

    from agents.cluster import DaskCluster
    from bidloop.backtests import run_backtest
    from bidloop.cli.console import progress_bar, warn
    from bidloop.report import print_closing
    from streams.files import open_logs

    with (
        tempfile.TemporaryDirectory(prefix="bidloop-") as scratch,
        DaskCluster(scheduler, workers or 0) if workers or scheduler else nullcontext() as cluster,
    ):
        logs = open_logs(config, Path(scratch), for_each=cluster.map if cluster else map)
        with progress_bar("Backtest") as progress:
            summary = run_backtest(config, logs, out, progress, cluster=cluster)
    for warning in summary["warnings"]:
        warn(warning)
    print_closing(summary, out)
