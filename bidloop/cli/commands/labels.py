"""`bidloop labels`."""

from dataclasses import replace
from pathlib import Path

import click

from bidloop_contract.errors import InputError


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--remove", is_flag=True, help="Take these labels away instead.")
def command(config_path: Path, remove: bool) -> None:
    """Send the labels in the config's label files to the profilers."""
    import numpy as np

    from bidloop.audiences.labelling import send_labels, service_time
    from bidloop.audiences.labels import read_labels
    from bidloop.audiences.population import history_of
    from bidloop.cli.console import warn
    from bidloop.config import load_config
    from bidloop_contract.kafka.cluster import explained
    from bidloop_contract.profiles.acts import Act
    from bidloop_contract.profiles.pseudonyms import Pseudonyms

    config = load_config(config_path)
    if not history_of(config).label_files:
        raise InputError('The config names no files. Set label_files = ["FILE"] under [history].')
    labels = read_labels(config, Pseudonyms.from_environment(), 0, warn)
    with explained(config.kafka):
        due = np.full(len(labels), service_time(config))
        act = np.full_like(labels.act, Act.UNLABEL if remove else Act.LABEL)
        send_labels(config, replace(labels, due=due, act=act))
    click.echo(f"Sent {len(labels):,} labels of {len(np.unique(labels.user)):,} users.")
