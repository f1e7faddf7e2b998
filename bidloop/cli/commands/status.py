"""`bidloop status`."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print everything, for a program.")
def command(config_path: Path, as_json: bool) -> None:
    """Show the live loop's counts, clock, lag and version.

    It asks Kafka alone, so it works from any machine, and when every worker is down.
    """
    from bidloop.config import load_config
    from bidloop.status import read_status
    from bidloop_contract.kafka.cluster import Cluster, explained

    config = load_config(config_path)
    with explained(config.kafka), Cluster(config.kafka) as cluster:
        status = read_status(config, cluster)
    if as_json:
        click.echo(json.dumps(status, indent=2))
    else:
        _print_summary(status)
        _print_tables(status, [str(kind) for kind in config.kinds()])


def _print_summary(status: dict[str, Any]) -> None:
    pace = "caught up" if status["caught_up"] else f"working, {status['lag']:,} records behind"
    if status["problems"]:
        click.secho("Needs attention", fg="red", bold=True)
    else:
        click.secho(f"All is well: {pace}", fg="green", bold=True)
    for problem in status["problems"]:
        click.echo("  - " + "".join(c if c.isprintable() else " " for c in problem))
    version = f"{status['version']}, trained until {_when(status['trained_until'])}"
    ratios = [f"{head} {ratio:.2f}" for head, ratio in status["calibration"].items()]
    click.echo(f"\nClock        {_when(status['clock']) if status['clock'] else 'not started'}")
    click.echo(f"Version      {version if status['version'] else 'none yet'}")
    if canary := status["canary"]:
        click.echo(
            f"Canary       {canary['version']}, on {canary['share']:.1%}: {canary['reason']}"
        )
    if ratios:
        click.echo(f"Calibration  {', '.join(ratios)} (predicted over observed)")
    if verdicts := [f"{name} {own['verdict']}" for name, own in status["challengers"].items()]:
        click.echo(f"Challengers  {', '.join(verdicts)}")
    if status["config"]:
        click.echo(f"Config       {status['config']}")
    if status["generation"]:
        click.echo(f"Rewinds      {status['generation']}")


def _print_tables(status: dict[str, Any], kinds: list[str]) -> None:
    from bidloop.cli.console import print_table
    from bidloop.status import roughly

    rows = []
    for kind in kinds:
        counts = status["events"][kind]
        dropped = ", ".join(f"{n:,} {reason}" for reason, n in counts["dropped"].items() if n)
        figures = (f"{counts[key]:,}" for key in ("read", "used", "waiting", "late"))
        rows.append([f"{kind}s", *figures, dropped or "0"])
    click.echo()
    print_table(["Events", "Read", "Used", "Waiting", "Late", "Dropped"], rows)
    rows = [
        [
            part["name"],
            part["worker"] or "none",
            f"{part['lag']:,}",
            "never" if part["worker"] is None else f"{roughly(part['reported_s_ago'] * 1e6)} ago",
            _ago(part["checkpointed_at"]) if part["checkpointed_at"] else "none",
        ]
        for part in status["parts"]
    ]
    click.echo()
    print_table(["Part", "Worker", "Lag", "Heard", "Checkpoint"], rows, left=2)


def _when(time: str | None) -> str:
    return f"{time[:10]} {time[11:19]} UTC ({_ago(time)})" if time else ""


def _ago(time: str) -> str:
    from bidloop.status import roughly

    age = (datetime.now(UTC) - datetime.fromisoformat(time)) / timedelta(microseconds=1)
    return f"{roughly(age)} ago"
