"""bidloop serve"""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from bidloop.http.scoring.settings import TOKEN_VARIABLE, ServerSettings
from bidloop_contract.errors import InputError

if TYPE_CHECKING:
    from bidloop.bidder import Model, Profiles
    from bidloop_contract.config.kafka import KafkaSettings


_Command = TypeVar("_Command", bound=Callable[..., Any])


def _setting(name: str, kind: Any, meaning: str) -> Callable[[_Command], _Command]:
    default = getattr(ServerSettings, name.replace("-", "_"))
    return click.option(f"--{name}", type=kind, default=default, show_default=True, help=meaning)


@click.command()
@click.argument("source", type=click.Path(path_type=Path))
@_setting("host", str, f"The address to listen on. Off loopback, set {TOKEN_VARIABLE}.")
@_setting("port", click.IntRange(0, 65535), "The port, or 0 for any free one.")
@_setting("workers", click.IntRange(1, 256), "Processes. Each uses one core.")
@_setting("deadline-ms", click.FloatRange(0, min_open=True), "How long a request may queue.")
@_setting("queue-rows", click.IntRange(1), "With this many rows queued, requests get 429.")
@_setting("max-rows", click.IntRange(1), "The most rows in a request.")
@_setting("max-bytes", click.IntRange(1), "The largest body.")
@_setting("max-connections", click.IntRange(1), "The most connections to a worker.")
@click.option("--coalesce/--no-coalesce", default=True, help="Score waiting requests together.")
@click.option("--cache", type=click.Path(path_type=Path), help="Keeps the last good version.")
@click.option("--shard", default="0/1", show_default=True, help="Its share of the users' profiles.")
def command(source: Path, cache: Path | None, shard: str, **options: Any) -> None:
    """Score over HTTP: plain JSON or the Open Inference Protocol.

    SOURCE is a config, to follow its model topic, or the folder of a version or a backtest.
    """
    settings = ServerSettings(token=os.environ.get(TOKEN_VARIABLE, "").strip() or None, **options)

    from bidloop.bidder import Model
    from bidloop.http.listening import listen
    from bidloop.http.scoring.workers import serve
    from bidloop_contract.models.manifest import find_version
    from bidloop_contract.profiles.pseudonyms import Pseudonyms

    share = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", shard)
    if not share or int(share[1]) >= int(share[2]):
        raise InputError('--shard is written like "0/4", for the first of four.')
    open_profiles = None
    if source.is_dir():
        open_model = partial(Model.load, find_version(source))
        open_model()  # a bad version is the user's to hear of, before any worker starts
    else:
        from bidloop.config import load_config

        kafka = (config := load_config(source)).kafka
        kafka.client_options()  # likewise a missing password or certificate
        open_model = partial(_follow, kafka, cache)
        if config.history:
            Pseudonyms.from_environment()
            open_profiles = partial(_follow_profiles, kafka, int(share[1]), int(share[2]))
    if int(share[2]) > 1 and not open_profiles:
        raise InputError("--shard needs a config with a [history] table.")
    with listen(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        click.echo(f"Listening on http://{host}:{listener.getsockname()[1]}", err=True)
        serve(open_model, settings, listener, open_profiles)


def _follow(kafka: "KafkaSettings", cache: Path | None) -> "Model":
    from bidloop.bidder import Model

    client = kafka.client_options()
    return Model.follow(kafka.brokers, kafka.prefix, cache=cache or True, wait_s=0, client=client)


def _follow_profiles(kafka: "KafkaSettings", shard: int, shards: int) -> "Profiles":
    from bidloop.bidder import Profiles

    where, client = (kafka.brokers, kafka.prefix), kafka.client_options()
    return Profiles.follow(*where, shard=shard, shards=shards, wait_s=0, client=client)
