"""`bidloop init`."""

from pathlib import Path

import click

from bidloop_contract.errors import InputError


@click.command("init")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--out", type=click.Path(path_type=Path), help="Write the config to this file.")
@click.option("--force", is_flag=True, help="Replace that file if it exists.")
def command(files: tuple[str, ...], out: Path | None, force: bool) -> None:
    """Look at log files or folders, and write a config for them."""
    from bidloop.cli.console import warn
    from bidloop.config.inference import guess_config

    if out and out.exists() and not force:
        raise InputError(f"{out} exists. Choose another --out, or add --force to replace it.")
    draft = guess_config(files, beside=out.parent.absolute() if out else None)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(draft.text, "utf-8")
    else:
        click.echo(draft.text.encode(), nl=False)
    for doubt in draft.doubts:
        warn(doubt)
    if out:
        click.echo(f"Wrote {out}. Read it, then run: bidloop check {out}", err=True)
