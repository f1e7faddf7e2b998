"""`bidloop collect`."""

import logging
import os
from pathlib import Path

import click


@click.command("collect")
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8081, show_default=True, type=click.IntRange(1, 65535))
@click.option(
    "--timeout",
    default=5.0,
    show_default=True,
    type=click.FloatRange(0.1, 120),
    help="Seconds to wait for Kafka before answering 503.",
)
@click.option(
    "--token-for",
    type=click.Choice(["impressions", "clicks", "conversions", "appsflyer", "adjust", "metrics"]),
    help="Print the token that opens only this route, and stop.",
)
def command(config_path: Path, host: str, port: int, timeout: float, token_for: str | None) -> None:
    """Take notices, clicks and postbacks over HTTP, and into Kafka.

    Senders show the token in BIDLOOP_COLLECT_TOKEN as "Authorization: Bearer ...". One that can
    only be given a URL shows its route's own token as ?token=.
    """
    import asyncio

    from bidloop.config import load_config
    from bidloop.http.collecting import TOKEN_VARIABLE, collect, collector, route_token
    from bidloop.http.listening import listen

    secret = os.environ.get(TOKEN_VARIABLE, "")
    if token_for:
        click.echo(route_token(secret, f"/{token_for}"))
        return
    app = collector(load_config(config_path), secret, timeout)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # These would repeat each failure to connect, or quote a request with its token.
    for name in ("aiokafka", "kafka", "aiohttp.server"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with listen(host, port) as listener:
        click.echo(f"Collecting on http://{host}:{port}", err=True)
        asyncio.run(collect(app, listener, timeout + 1))
