"""`bidloop findings`."""

import json
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import click


@click.command("findings")
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print everything, for a program.")
@click.option("--live", is_flag=True, help="Read the service's outcomes, as without files.")
def command(config_path: Path, as_json: bool, live: bool) -> None:
    """Say what is wrong with each campaign, and what to change.

    It reads the config's logs, and takes targets and budgets from its [[campaigns]].
    """
    from bidloop.config import load_config

    config = load_config(config_path)

    from bidloop.backtests.user_logs import UserLogs
    from bidloop.cli.console import progress_bar, warn
    from bidloop.findings.from_logs import watch_logs
    from bidloop.findings.watcher import Watcher
    from streams.files import open_logs

    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
        if live or not config.has_files():
            from bidloop.report.live import LiveService
            from bidloop.report.summary import watched

            service = LiveService.read(config, Path(scratch))
            watcher = watched(config, service.plan, service.selection(), service.clock)
            warnings = [*service.warnings, *service.notes()]
        else:
            logs = open_logs(config, Path(scratch))
            plan, warnings = config.plan(timed=logs.timed), logs.warnings
            watcher = Watcher(plan, config.campaigns, config.findings)
            with progress_bar("Joining") as progress:
                watch_logs(watcher, plan, UserLogs(config, logs), progress)
    for warning in warnings:
        warn(warning)
    summary = watcher.summary()
    click.echo(json.dumps(summary, indent=2, allow_nan=False) if as_json else _as_text(summary))


def _as_text(summary: dict[str, Any]) -> str:
    from bidloop.report.figures import counted

    lines, campaign = [], None
    for finding in summary["findings"]:
        if finding["campaign"] != campaign:
            lines.append(campaign := finding["campaign"])
        lines += textwrap.wrap(
            finding["claim"], 100, initial_indent="  - ", subsequent_indent=" " * 4
        )
        for text in (finding["evidence"], f"Change: {finding['change']}"):
            lines += ["    " + line for line in textwrap.wrap(text, 96)]
        lines.append("")
    found, judged = len(summary["findings"]), counted(summary["campaigns"], "campaign")
    lines += [f"{counted(found, 'finding') if found else 'No findings'} in {judged}."]
    lines += summary["notes"]
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
