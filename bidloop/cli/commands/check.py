"""`bidloop check`."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bidloop_contract.errors import InputError

if TYPE_CHECKING:
    from bidloop.checks.problems import Findings


@click.command("check")
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON. Times are in microseconds.")
@click.option("--strict", is_flag=True, help="Exit with status 2 if anything looks wrong.")
def command(config_path: Path, as_json: bool, strict: bool) -> None:
    """Read the logs without training, and point out likely mistakes."""
    from agents.joiner.goals import unmet_goals
    from bidloop.checks.problems import examine
    from bidloop.checks.survey import survey
    from bidloop.cli.console import progress_bar
    from bidloop.config import load_config
    from streams.creatives.catalogue import Catalogue
    from streams.files import open_logs

    config = load_config(config_path)
    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
        logs = open_logs(config, Path(scratch))
        with progress_bar("Reading") as progress:
            found = survey(logs, config.goal_heads(), progress)
    findings = examine(found, config, logs.timed)
    unmet, is_fatal = unmet_goals(found.event_names, config.goal_heads())
    findings.mistakes += [*unmet, *logs.warnings]
    if config.creatives:
        catalogue = Catalogue(config.creatives, config.missing_words())
        with progress_bar("Encoding") as progress:
            catalogue.read(progress)
        findings.mistakes += catalogue.problems()
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(findings), indent=2))
    else:
        _show(findings)
    if is_fatal:
        raise InputError(f"{config_path}: {' '.join(unmet)}")
    if strict and findings.mistakes:
        raise InputError(f"{config_path}: the logs show likely mistakes.")


def _show(findings: "Findings") -> None:
    from bidloop.checks.problems import QUANTILES, spoken
    from bidloop.cli.console import print_table
    from bidloop_contract.durations import format_duration, to_datetime

    def when(micros: int | None) -> str:
        return "" if micros is None else f"{to_datetime(micros):%Y-%m-%d %H:%M}"

    print_table(
        ("Events", "Read", "Rejected", "Repeats", "From (UTC)", "To"),
        [
            (
                f"{e.kind}s",
                f"{e.read:,}",
                f"{e.rejected:,}",
                f"{e.repeats:.1%}",
                *map(when, (e.first, e.last)),
            )
            for e in findings.events
        ],
    )
    if findings.joins:
        click.echo()
        print_table(
            (
                "Join",
                "Matched",
                "Rate",
                "Window",
                "Within it",
                *(f"Delay {q:.0%}" for q in QUANTILES),
            ),
            [
                (
                    join.name,
                    f"{join.matched:.1%}",
                    f"{join.rate:.2%}",
                    *(
                        ()
                        if join.within is None
                        else (format_duration(join.window), f"{join.within:.1%}")
                    ),
                    *map(spoken, join.delays),
                )
                for join in findings.joins
            ],
        )
    if findings.sampled:
        click.echo("\nRepeats and joins are measured on a sample of the ids.")
    click.echo("\nTo look at:" if findings.mistakes else "\nNothing looks wrong.")
    for mistake in findings.mistakes:
        click.echo("- " + "".join(c if c.isprintable() else "?" for c in mistake))
    for advice in findings.advice:
        click.echo(f"\n{advice}")
