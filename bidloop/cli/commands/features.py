"""`bidloop features`."""

import json
import tempfile
from pathlib import Path
from typing import Any

import click


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option(
    "--events",
    type=click.IntRange(1),
    default=2_000_000,
    show_default=True,
    help="Stop after about so many impressions.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(config_path: Path, events: int, as_json: bool) -> None:
    """Measure what each field gains, and list those to drop."""
    from bidloop.config import load_config

    config = load_config(config_path)

    from bidloop.backtests.comparison.field_gains import measure_gains
    from bidloop.cli.console import progress_bar, warn
    from streams.files import open_logs

    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
        logs = open_logs(config, Path(scratch))
        with progress_bar("Learning without each field") as progress:
            gains = measure_gains(config, logs, events, progress)
    for warning in logs.warnings:
        warn(warning)
    if as_json:
        click.echo(json.dumps(gains, indent=2))
    else:
        _show(gains)


def _show(gains: dict[str, Any]) -> None:
    from bidloop.cli.console import print_table

    def cells(own: dict[str, float]) -> list[str]:
        return [f"{own['gain']:+.2%}", f"{own['low']:+.2%} to {own['high']:+.2%}"]

    verdicts = {"twin": "keep: it overlaps another", "drop": "drop"}
    header = [
        title for head in gains["heads"] for title in (f"{head.title()} gain", "95% interval")
    ]
    rows = [
        [name, verdicts.get(own["verdict"], "keep") + ("" if own["sure"] else ", unsure")]
        + [cell for head in gains["heads"] for cell in cells(own[head])]
        for name, own in gains["fields"].items()
    ]
    print_table(["Field", "Verdict", *header], rows, left=2)
    click.echo(
        f"\nA gain is the log loss that is added without the field, over {gains['scored']:,} rows."
    )
    if not all(own["sure"] for own in gains["fields"].values()):
        click.echo("Where it says unsure, longer logs may yet show a gain.")
    if gains["drop"]:
        print_table(["Drop"], [[name] for name in gains["drop"]])
    else:
        click.echo("Drop none.")
