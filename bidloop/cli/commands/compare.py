"""`bidloop compare`."""

import json
from pathlib import Path

import click


@click.command()
@click.argument("config", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(config: Path, as_json: bool) -> None:
    """Compare delay methods, LR, FM and the served net on your logs.

    Runs up to eight backtests, and judges them all on the same closed labels.
    """
    from bidloop.backtests.comparison import compare, print_comparison
    from bidloop.cli.console import progress_bar, warn
    from bidloop.config import load_config

    settings = load_config(config)
    with progress_bar("Comparing") as progress:
        comparison = compare(settings, progress)
    for warning in comparison["warnings"]:
        warn(warning)
    if as_json:
        click.echo(json.dumps(comparison, indent=2))
    else:
        print_comparison(comparison)
