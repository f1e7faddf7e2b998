"""A bidder that answers OpenRTB requests for a config's campaigns, and feeds its wins to the loop.

python examples/bidder.py bidloop.toml --port 8090

SIGHUP makes it read the campaigns again. Bidders on several machines need --ledger, and the same
BIDLOOP_NOTICE_SECRET.
"""

import argparse
import asyncio
import html
import logging
import os
import secrets
import signal
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from bidloop import InputError, Producer
from bidloop.bidder import (
    Bidder,
    Decision,
    FirstGuess,
    Model,
    SharedShader,
    SqliteLedger,
    ValkeyLedger,
)
from bidloop.bidder.openrtb import Notice, NoticeUrls, answer
from bidloop.config import load_config

LOG = logging.getLogger("bidder")
MAX_WAITING_NOTICES = 100_000


def application(bidder: Bidder, producer: Producer, urls: NoticeUrls) -> web.Application:
    waiting: set[asyncio.Task] = set()

    def markup(decision: Decision) -> dict:
        ad = html.escape(decision.creative or decision.campaign)
        return {"adm": f"<p>{ad}</p>", **urls.of(decision)}

    async def bid(request: web.Request) -> web.Response:
        try:
            response = answer(bidder.decide, await request.read(), markup)
        except InputError as error:
            return web.Response(status=400, text=str(error))
        return web.json_response(response) if response else web.Response(status=204)

    def take(notice: Notice) -> None:
        if not notice.won:
            bidder.lost(notice.auction, notice.minimum_to_win)
        elif decision := bidder.won(notice.auction, notice.price, notice.minimum_to_win):
            producer.impression(
                decision.id,
                decision.features,
                campaign=decision.campaign,
                user=decision.user,
                consent=decision.consent,
                price=decision.cost(notice.price),
            )
            LOG.info(
                "version %d won for %s with %s (propensity %.3f) at a CPM of %.2f",
                *(decision.version, decision.campaign, decision.creative, decision.propensity),
                1000 * decision.cost(notice.price),
            )

    async def take_later(notice: Notice) -> None:
        """Few exchanges send a notice again, so it waits here for the ledger."""
        while True:
            await asyncio.sleep(2)
            with suppress(OSError):
                return take(notice)

    async def told(request: web.Request) -> web.Response:
        try:
            notice = urls.read(request.query)
        except PermissionError as error:
            return web.Response(status=403, text=str(error))
        try:
            if notice:
                take(notice)
        except OSError:
            if len(waiting) >= MAX_WAITING_NOTICES:
                return web.Response(status=503)
            waiting.add(task := asyncio.create_task(take_later(notice)))
            task.add_done_callback(waiting.discard)
        return web.Response(status=204)

    async def health(_: web.Request) -> web.Response:
        spent = {
            campaign.name: pacer.spent
            for campaign, pacer in zip(bidder.campaigns, bidder.budgets.pacers, strict=True)
            if pacer
        }
        figures = {"requests": bidder.outcomes, "spent": spent, "problem": bidder.problem}
        return web.json_response(figures | {"shading": bidder.shader.auctions})

    app = web.Application()
    app.router.add_post("/bid", bid)
    app.add_routes([web.get("/notice", told), web.post("/notice", told)])
    app.router.add_get("/health", health)
    return app


def notice_secret(folder: Path) -> str:
    """Bidders that share a folder share the secret in it, and keep it over a restart."""
    if secret := os.environ.get("BIDLOOP_NOTICE_SECRET"):
        return secret
    with tempfile.NamedTemporaryFile("w", dir=folder) as new, suppress(FileExistsError):
        print(secrets.token_hex(32), file=new, flush=True)
        os.link(new.name, folder / "secret")  # unless another bidder was first
    return (folder / "secret").read_text()


def reload(bidder: Bidder, config: Path) -> None:
    try:
        bidder.update(load_config(config).campaigns)
    except (InputError, ValueError) as error:
        LOG.error("The campaigns stay as they were: %s", error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8090)
    parser.add_argument("--address", help="where exchanges reach any bidder of the fleet")
    parser.add_argument("--ledger", help="a Valkey URL. By default, a file in the folder")
    parser.add_argument("--folder", type=Path, default=Path("bidder-data"), help="for its files")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    LOG.setLevel(logging.INFO)
    logging.getLogger("kafka").setLevel(logging.CRITICAL)

    config = load_config(options.config)
    brokers, prefix, client = (
        config.kafka.brokers,
        config.kafka.prefix,
        config.kafka.client_options(),
    )
    options.folder.mkdir(exist_ok=True)
    ledger = SqliteLedger(options.folder / "budgets.db")
    if options.ledger:
        ledger = ValkeyLedger(options.ledger, prefix)
    with (
        Producer(config) as producer,
        Model.follow(brokers, prefix, cache=options.folder, wait_s=0, client=client) as model,
        SharedShader(brokers, prefix, client=client) as shader,
        Bidder(
            FirstGuess(model, p_click=0.2, p_conversion=0.2, value=0.8),
            config.campaigns,
            ledger,
            shader=shader,
        ) as bidder,
    ):
        address = options.address or f"http://{options.host}:{options.port}"
        urls = NoticeUrls(f"{address}/notice", notice_secret(options.folder))
        changes = {"target": reload, "args": (bidder, options.config)}
        signal.signal(signal.SIGHUP, lambda *_: threading.Thread(**changes).start())
        app = application(bidder, producer, urls)
        web.run_app(app, host=options.host, port=options.port, access_log=None)


if __name__ == "__main__":
    main()
