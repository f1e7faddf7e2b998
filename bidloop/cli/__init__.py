"""The command line: finds the commands, groups them by purpose and sets the exit status."""

import codecs
import gc
import importlib
import io
import os
import pkgutil
import sys

import click

from bidloop.cli import commands
from bidloop_contract.errors import InputError

_LOOKALIKES = str.maketrans(
    {"–": "-", "−": "-", "×": "x", "±": "+/-", "µ": "u", "…": "...", "’": "'"}
)
_PURPOSES = {
    "Try it": ("demo", "simulate"),
    "Learn from your logs": ("init", "check", "backtest", "compare", "features", "findings"),
    "Run on Kafka": ("run", "replay", "collect", "status", "report", "apply", "rewind", "acls"),
    "Know your users": ("audiences", "labels", "identity", "forget"),
    "Measure the effect": ("experiment",),
    "Use the models": ("models", "serve", "explain", "rank", "export"),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"bidloop.cli.commands.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for purpose, names in _PURPOSES.items():
            found = [(name, self.get_command(ctx, name)) for name in names]
            with formatter.section(purpose):
                formatter.write_dl([(name, c.get_short_help_str(70)) for name, c in found if c])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="bidloop", prog_name="bidloop")
def cli() -> None:
    """Learn click, conversion and value models from ad logs, and publish them to bidders."""


def _lookalike(error: UnicodeError) -> tuple[str, int]:
    """What a terminal shows for characters that its encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_LOOKALIKES)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def main() -> None:
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and we use none
    codecs.register_error("lookalike", _lookalike)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="lookalike")
    try:
        cli(prog_name="bidloop")
    except InputError as error:
        click.echo(str(error), err=True)
        sys.exit(2)
    except OSError as error:  # a full disk or a refused connection needs no traceback either
        click.echo(f"bidloop stopped: {error}", err=True)
        sys.exit(1)
    finally:
        gc.freeze()  # or Python would walk every imported object once more on its way out
