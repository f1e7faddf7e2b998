"""What a backtest prints when it is done."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from bidloop.cli.console import print_table
from bidloop.report import figures, tables
from bidloop.report.page import REPORT_FILE
from bidloop.report.verdict import judge


def print_closing(summary: Mapping[str, Any], out: Path) -> None:
    """Print the counts, the main metrics, the verdict and where the rest is."""
    shown = [
        tables.events(summary),
        tables.quality(summary),
        tables.challengers(summary.get("challengers", {})),
        tables.truth(summary.get("truth", [])),
    ]
    for table in shown:
        if table.rows:
            print_table(table.header, table.rows, table.left)
            click.echo()
    click.echo(judge(summary).headline)
    if records := summary.get("versions"):
        published = sum(record["version"] is not None for record in records)
        held = len(records) - published
        click.echo(f"{figures.counted(published, 'version')} published, {held:,} held back.")
    click.echo(f"Report: {out / REPORT_FILE}")
