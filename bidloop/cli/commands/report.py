"""`bidloop report`."""

import json
import os
import tempfile
from pathlib import Path

import click

from bidloop.cli.time_option import Moment
from bidloop_contract.errors import InputError


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option(
    "--out", type=click.Path(path_type=Path), help="Folder for report.html and summary.json."
)
@click.option("--since", type=Moment(), help="Only the auctions from this time on (UTC).")
@click.option("--serve", is_flag=True, help="Show it as a page that keeps itself fresh.")
@click.option("--host", default="127.0.0.1", show_default=True, help="For --serve.")
@click.option("--port", type=click.IntRange(0, 65535), default=8095, show_default=True)
def command(
    config_path: Path, out: Path | None, since: int | None, serve: bool, host: str, port: int
) -> None:
    """Report on the live service, as a backtest does on logs."""
    from bidloop.config import load_config
    from bidloop.report import print_closing, write_report
    from bidloop.report.live import LiveService

    if not (out or serve):
        raise InputError("Give --out a folder to write to, or --serve.")
    config = load_config(config_path)
    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
        if out:
            if (out / "state").exists():
                raise InputError(f"{out} holds a backtest. Give --out another folder.")
            summary = LiveService.read(config, Path(scratch)).summary(since)
            out.mkdir(parents=True, exist_ok=True)
            (out / "summary.json").write_text(
                json.dumps(summary, indent=2, allow_nan=False), "utf-8"
            )
            write_report(out, summary)
            print_closing(summary, out)
        if serve:
            import asyncio

            from bidloop.http import live_page
            from bidloop.http.listening import listen
            from bidloop.http.tokens import check_token

            token = os.environ.get(live_page.TOKEN_VARIABLE) or None
            check_token(token, host, live_page.TOKEN_VARIABLE)
            listener = listen(host, port)
            name = f"[{host}]" if ":" in host else host
            click.echo(f"The report is at http://{name}:{listener.getsockname()[1]}/", err=True)
            app = live_page.application(live_page.LivePages(config, Path(scratch)), token)
            asyncio.run(live_page.serve_pages(app, listener))
