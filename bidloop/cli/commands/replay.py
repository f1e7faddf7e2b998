"""`bidloop replay`."""

import gc
import tempfile
from pathlib import Path

import click

from bidloop.cli.time_option import Moment


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--after", type=Moment(), help="Send only what arrived after this time (UTC).")
@click.option("--until", type=Moment(), help="Send only what had arrived by this time (UTC).")
@click.option("--rate", type=click.IntRange(1), help="At most this many events a second.")
@click.option("--packed", is_flag=True, help="Many events to a record, which is far quicker.")
def command(
    config_path: Path, after: int | None, until: int | None, rate: int | None, packed: bool
) -> None:
    """Send the config's log files to Kafka in order of arrival.

    It goes on where the last replay to these topics ended, so nothing is sent twice.
    """
    from bidloop.cli.console import print_table, progress_bar, warn
    from bidloop.config import load_config
    from bidloop.replay import replay_logs
    from bidloop_contract.durations import format_time
    from bidloop_contract.errors import InputError
    from bidloop_contract.kafka.cluster import explained
    from streams.files import open_logs

    config = load_config(config_path)
    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch, explained(config.kafka):
        logs = open_logs(config, Path(scratch))
        if not logs.timed:
            raise InputError(
                f"{config_path}: these logs have no time column, and the live loop goes by arrival "
                "time. Name the column with `time`, or use `bidloop backtest`."
            )
        gc.set_threshold(500_000)  # each record has objects of its own until it is acknowledged
        with progress_bar("Sending") as progress:
            result = replay_logs(
                config, logs, after=after, until=until, rate=rate, packed=packed, progress=progress
            )
    if result.passed_over and result.after is not None and result.after != after:
        warn(
            f"{result.passed_over:,} events were not sent, since these topics have already had a "
            f"replay up to {format_time(result.after)}. To start over, use another prefix."
        )
    rows = [[config.kafka.keyed_topic(kind), f"{count:,}"] for kind, count in result.sent.items()]
    bad_rows = [["bad rows, sent as notes", f"{result.bad_rows:,}"]] if result.bad_rows else []
    print_table(["Topic", "Sent"], rows + bad_rows)
