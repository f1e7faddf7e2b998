"""`bidloop demo`."""

from pathlib import Path

import click


@click.command()
@click.option(
    "--out",
    default="bidloop-demo",
    show_default=True,
    type=click.Path(path_type=Path),
    help="Folder for the logs, the models and the report.",
)
def command(out: Path) -> None:
    """Simulate a market, run the whole loop on it and write the report."""
    from bidloop.demo import run_demo

    run_demo(out)
