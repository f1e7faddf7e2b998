"""`bidloop audiences`."""

import re
from pathlib import Path

import click

from bidloop_contract.errors import InputError


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.argument("name")
@click.option("--rule", help='Those who meet a rule, such as "clicks_7d[shoes] > 1".')
@click.option("--valuable", is_flag=True, help="Those who are predicted to spend most.")
@click.option("--like", type=click.Path(path_type=Path), help='Lookalikes of a column "user".')
@click.option("--size", default="5%", show_default=True, help="Of the last two: users, or a share.")
@click.option("--live", is_flag=True, help="Take the service's profiles, and not the log files.")
@click.option("--publish", is_flag=True, help="Let campaigns target it. This implies --live.")
def command(
    config_path: Path,
    name: str,
    rule: str | None,
    valuable: bool,
    like: Path | None,
    size: str,
    live: bool,
    publish: bool,
) -> None:
    """Choose users by a rule, by predicted value or by likeness.

    It writes their pseudonyms to NAME.csv in the folder of audiences.
    """
    from bidloop.audiences import audiences, labelling, population
    from bidloop.audiences.audience_files import read_seeds, write_audience
    from bidloop.cli.console import warn
    from bidloop.config import load_config
    from bidloop_contract.kafka.cluster import explained
    from bidloop_contract.profiles.pseudonyms import Pseudonyms
    from bidloop_contract.profiles.rules import LABEL_NAME, Rule

    config = load_config(config_path)
    settings, count = population.history_of(config), _size(size)
    if (rule is not None) + valuable + (like is not None) != 1:
        raise InputError("Give one of --rule, --valuable and --like.")
    if not re.fullmatch(LABEL_NAME, name) or name in (*settings.labels, *settings.measures):
        raise InputError(
            f"{name!r} cannot name an audience. Use up to 64 letters, digits, _ and -, starting "
            "with a letter, and no name of a measure or of a label under [history]."
        )
    try:
        chosen_by = None if rule is None else Rule(rule, settings.measures)
    except ValueError as error:
        raise InputError(f"--rule: {error}.") from None
    seeds = None if like is None else read_seeds(like, Pseudonyms.from_environment(), warn)
    source = population.population_of_service if live or publish else population.population_of_logs
    with explained(config.kafka), source(config) as everyone:
        if chosen_by:
            audience = audiences.by_rule(everyone, chosen_by)
        elif seeds is None:
            audience = audiences.by_value(everyone, count)
        else:
            audience, found = audiences.lookalikes(everyone, seeds, count)
            click.echo(f"{found:,} of {len(seeds):,} seeds have a profile.", err=True)
        write_audience(path := settings.audiences / f"{name}.csv", audience)
        if publish:
            changes, full = labelling.changes_to(everyone, name, audience.users)
            labelling.send_labels(config, changes)
            if full:
                warn(f"{full:,} users have no room for another label, and are not targeted.")
    published = f' Campaigns can target it as "{name}".' if publish else ""
    click.echo(f"{len(audience):,} users are in {path}.{published}")


def _size(text: str) -> int | float:
    """A number of users, or a share of them."""
    if re.fullmatch(r"[1-9][0-9]{0,9}", text):
        return int(text)
    if re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?%", text) and 0 < float(text[:-1]) <= 100:
        return float(text[:-1]) / 100
    raise InputError('--size takes a number of users, such as 5000, or a share, such as "5%".')
