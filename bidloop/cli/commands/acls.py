"""`bidloop acls`."""

import shlex
from pathlib import Path

import click

from streams.kafka.rights import ROLES


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--role", type=click.Choice(ROLES), required=True, help="Whose rights to print.")
@click.option("--principal", help="Such as User:ads-bidder.  [default: User:<prefix>-<role>]")
def command(config_path: Path, role: str, principal: str | None) -> None:
    """Print the Kafka ACLs that a role needs.

    Each line holds arguments for Kafka's kafka-acls.sh. It changes nothing itself.
    """
    from bidloop.config import load_config
    from streams.kafka.rights import rights_of

    config = load_config(config_path)
    principal = principal or f"User:{config.kafka.prefix}-{role}"
    for right in rights_of(role, config.kafka, config.kinds()):
        words = ["--add", "--allow-principal", principal, "--operation", right.operation]
        words += [f"--{right.resource}", right.name]
        click.echo(shlex.join(words + ["--resource-pattern-type", "prefixed"] * right.prefixed))
