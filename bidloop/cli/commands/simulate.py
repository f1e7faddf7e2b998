"""`bidloop simulate`."""

from pathlib import Path
from typing import Literal

import click


@click.command()
@click.option("--out", required=True, type=click.Path(path_type=Path), help="Folder to write to.")
@click.option("--world", default="retail", show_default=True, help="A named market.")
@click.option("--impressions", default=1_000_000, show_default=True, help="How many auctions.")
@click.option("--days", default=14.0, show_default=True, help="How long the log runs.")
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same logs.")
@click.option("--fields", type=int, help="Exactly this many features, all of them categorical.")
@click.option("--format", type=click.Choice(["csv", "parquet"]), default="csv", show_default=True)
def command(
    out: Path,
    world: str,
    impressions: int,
    days: float,
    seed: int,
    fields: int | None,
    format: Literal["csv", "parquet"],
) -> None:
    """Write simulated logs, their config and the truth behind them.

    Prints the config's path. The worlds are retail, apps, travel, fashion, games, finance,
    groceries, app-funnel, additive, two-way, three-way, people and messy.
    """
    from bidloop.cli.console import progress_bar
    from bidloop.simulator import simulate

    with progress_bar("Simulating") as progress:
        config = simulate(
            world,
            out,
            impressions=impressions,
            days=days,
            seed=seed,
            fields=fields,
            format=format,
            progress=progress,
        )
    click.echo(config)
