"""bidloop experiment"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from bidloop_contract.errors import InputError

_PATH = click.Path(path_type=Path)
_DIALECT = ("encoding", "separator", "decimal", "sheet")


@click.group()
def command() -> None:
    """Judge an experiment by incremental revenue, and learn uplift."""


@command.command()
@click.argument("file", type=_PATH)
@click.option("--cell", metavar="COLUMN", help="In a plain table, the column that names the cell.")
@click.option("--control", metavar="NAME", help="The cell to compare the others with.")
@click.option("--outcome", metavar="COLUMN", help="What each user did, such as their revenue.")
@click.option("--covariate", metavar="COLUMN", help="The like from before, to cut the variance.")
@click.option("--user", metavar="COLUMN", help="Add up the rows of each user.")
@click.option("--split", metavar="NAME=SHARE", multiple=True, help="Each cell's intended share.")
@click.option(
    "--missing",
    type=click.Choice(["stop", "skip", "zero"]),
    help="What to do at an empty outcome. By default, stop.",
)
@click.option("--feature", "features", metavar="COLUMN", multiple=True, help="Learn uplift by it.")
@click.option("--numeric", metavar="COLUMN", multiple=True, help="Likewise, for a number.")
@click.option(
    "--confidence",
    type=click.FloatRange(0.5, 0.9999),
    default=0.95,
    show_default=True,
    help="The chance that an interval holds at every look.",
)
@click.option("--html", type=_PATH, help="Also write a page, with any Qini curve.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option("--live", is_flag=True, help="Read the service's outcomes, as without files.")
@click.option("--encoding", help='Of the table, such as "cp1251".')
@click.option("--separator", help="By default, whichever usual one fits the header.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Where the numbers leave it open.")
@click.option("--sheet", help="Of a workbook.")
def report(
    file: Path, confidence: float, html: Path | None, as_json: bool, live: bool, **options: Any
) -> None:
    """Each cell's lift, with intervals that hold however often you look.

    FILE is a config with an [experiment], or a table with a row per user, which needs --cell,
    --control and --outcome.
    """
    from bidloop.cli.console import warn

    if math.isnan(confidence):
        raise InputError("--confidence must be a number, such as 0.95.")
    given = {key: value for key, value in options.items() if value not in (None, ())}
    alpha = round(1 - confidence, 12)
    if file.suffix.lower() == ".toml":
        from bidloop.config import load_config
        from bidloop.experiments.from_logs import report_logs
        from bidloop.experiments.population import read_population

        if others := sorted(given.keys() - {"control"}):
            raise InputError(f"--{others[0].rstrip('s')} is for a plain table, not for a config.")
        people = read_population(load_config(file), live=live)
        found = report_logs(people, given.get("control"), alpha)
        keys = {"control": found.control, "outcome": found.outcome, "cells": found.cells}
        keys |= {**found.more, "warnings": found.warnings}
    else:
        from bidloop.experiments.from_table import Question, report_table

        if lacking := [key for key in ("cell", "control", "outcome") if not given.get(key)]:
            raise InputError(f"A plain table needs --{' and --'.join(lacking)}.")
        dialect = {key: given.pop(key) for key in _DIALECT if key in given}
        given["split"] = dict(map(_share, given.get("split", ())))
        found = report_table(file, Question(**given, alpha=alpha), **dialect)
        keys = dict(found.cells)
    for warning in found.warnings:
        warn(warning)
    if html:
        from bidloop.experiments.display import write_page

        with _writing(html, file):
            write_page(found, html)
    if as_json:
        click.echo(json.dumps(keys, indent=2, allow_nan=False))
    else:
        from bidloop.experiments.display import print_findings

        print_findings(found)


@command.command()
@click.argument("config", type=_PATH)
@click.option("--out", type=_PATH, help="By default, uplift under [experiment].")
def uplift(config: Path, out: Path | None) -> None:
    """Learn what share of attributed revenue the ads cause, for bidders to bid on."""
    from bidloop.cli.console import warn
    from bidloop.config import load_config
    from bidloop.experiments.from_logs import learn_uplift
    from bidloop.experiments.population import read_population

    settings = load_config(config)
    if settings.experiment is None:
        raise InputError(f"{config} has no [experiment].")
    if (out := out or settings.experiment.uplift) is None:
        raise InputError('Give --out, or set uplift = "uplift.json" under [experiment].')
    people = read_population(settings)
    for warning in people.warnings:
        warn(warning)
    model = learn_uplift(people)
    with _writing(out, config):
        draft = out.with_name(f"{out.name}.{os.getpid()}.draft")  # a publisher may be reading
        draft.write_text(json.dumps(model.to_json(), indent=1), "utf-8")
        draft.replace(out)
    click.echo(
        f"Wrote {out}. Over {model.users:,} users, ads caused "
        f"{model.mean_effect / model.mean_credit:.0%} of the {people.outcome} attributed to them."
    )


@command.command()
@click.argument("config", type=_PATH)
@click.argument("users", nargs=-1, required=True)
def assign(config: Path, users: tuple[str, ...]) -> None:
    """Print each user's cell, to check a bidder in another language."""
    from bidloop.config import load_config

    if (experiment := load_config(config).experiment) is None:
        raise InputError(f"{config} has no [experiment].")
    click.echo("\n".join(experiment.cell_of(user).name for user in users))


def _share(text: str) -> tuple[str, float]:
    name, _, share = text.rpartition("=")
    try:
        if name and 1e-9 <= (part := float(share.removesuffix("%"))) <= 1e12:
            return name, part / 100 if share.endswith("%") else part
    except ValueError:
        pass
    raise InputError(f'--split "{text}": write a cell and its share, such as --split control=0.1')


@contextmanager
def _writing(path: Path, source: Path) -> Iterator[None]:
    if path.is_dir() or (path.exists() and path.samefile(source)):
        raise InputError(f"{path} is a folder or the input. Give the name of a file to write.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
