"""`bidloop apply`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from bidloop.config import Config
    from bidloop_contract.kafka.cluster import Cluster

WAIT = click.option(
    "--wait",
    type=click.FloatRange(0),
    default=120.0,
    show_default=True,
    help="Seconds to wait for the joiners and the learner.",
)
DRY_RUN = click.option("--dry-run", is_flag=True, help="Only say what would change.")


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@DRY_RUN
@WAIT
def command(config_path: Path, dry_run: bool, wait: float) -> None:
    """Move the running service to this config.

    Features, crosses, goals, windows, the kind of model and challengers can change. The workers
    follow without a restart, and bidders notice only a new version.
    """
    apply(config_path, lambda config, _: config.applied_tables(), dry_run, wait)


def apply(
    config_path: Path,
    tables_of: Callable[["Config", "Cluster"], Mapping[str, Any]],
    dry_run: bool,
    wait: float,
) -> None:
    from bidloop.changes import propose, request
    from bidloop.config import load_config
    from bidloop_contract.durations import format_time
    from bidloop_contract.kafka.cluster import Cluster, explained
    from streams.kafka.reports import known_time

    config = load_config(config_path)
    with explained(config.kafka), Cluster(config.kafka) as cluster:
        proposal = propose(cluster, config, tables_of(config, cluster))
        if not proposal.sentences:
            click.echo("The service has this config. Its other tables apply when a worker starts.")
            return
        for sentence in proposal.sentences:
            click.echo("- " + "".join(c if c.isprintable() else "?" for c in sentence))
        click.echo("All other weights and open windows stay.")
        if dry_run:
            click.echo("This was a dry run, so nothing has changed.")
            return
        after = known_time(request(cluster, proposal.change, wait))
    start = "from the start" if after is None else f"for what arrives after {format_time(after)}"
    click.echo(f"Config {proposal.change.number} holds {start}.")
