"""A bidder that answers OpenRTB requests for a config's campaigns, and feeds its wins to the loop.

python examples/bidder.py bidloop.toml --port 8090
"""

import argparse
import hashlib
import hmac
import html
import logging
import secrets
from pathlib import Path
from urllib.parse import urlencode

from aiohttp import web

from bidloop import Producer
from bidloop.bidder import Bidder, Decision, FirstGuess, Model, SharedShader, SqliteLedger
from bidloop.bidder.openrtb import answer, notice_price
from bidloop.config import load_config
from streams.errors import InputError

SECRET = secrets.token_bytes(16)
LOG = logging.getLogger("bidder")


def signature(auction: str) -> str:
    """Notices move money, so only one that we handed out is believed."""
    return hmac.new(SECRET, auction.encode(errors="replace"), hashlib.sha256).hexdigest()[:32]


def application(bidder: Bidder, producer: Producer, address: str) -> web.Application:
    def markup(decision: Decision) -> dict:
        query = urlencode({"id": decision.id, "signature": signature(decision.id)})
        query += "&price=${AUCTION_PRICE}&minimum=${AUCTION_MIN_TO_WIN}"
        return {
            "adm": f"<p>{html.escape(decision.creative or decision.campaign)}</p>",
            "burl": f"{address}/won?{query}",
            "lurl": f"{address}/lost?{query}",
        }

    def auction_of(notice: web.Request) -> str:
        auction, given = notice.query.get("id", ""), notice.query.get("signature", "")
        if not hmac.compare_digest(given.encode(errors="replace"), signature(auction).encode()):
            raise web.HTTPForbidden
        return auction

    async def bid(request: web.Request) -> web.Response:
        try:
            response = answer(bidder.decide, await request.read(), markup)
        except InputError as error:
            return web.Response(status=400, text=str(error))
        return web.json_response(response) if response else web.Response(status=204)

    async def won(notice: web.Request) -> web.Response:
        price, minimum = (notice_price(notice.query.get(key)) for key in ("price", "minimum"))
        if decision := bidder.won(auction_of(notice), price, minimum):
            producer.impression(
                decision.id,
                decision.features,
                campaign=decision.campaign,
                user=decision.user,
                price=decision.cost(price),
            )
            LOG.info(
                "version %d won for %s with %s (propensity %.3f) at a CPM of %.2f",
                *(decision.version, decision.campaign, decision.creative, decision.propensity),
                1000 * decision.cost(price),
            )
        return web.Response(status=204)

    async def lost(notice: web.Request) -> web.Response:
        bidder.lost(auction_of(notice), notice_price(notice.query.get("minimum")))
        return web.Response(status=204)

    async def health(_: web.Request) -> web.Response:
        spent = {
            campaign.name: pacer.spent
            for campaign, pacer in zip(bidder.campaigns, bidder.budgets.pacers, strict=True)
            if pacer
        }
        figures = {"requests": bidder.outcomes, "spent": spent, "shading": bidder.shader.auctions}
        return web.json_response(figures)

    app = web.Application()
    app.router.add_post("/bid", bid)
    app.add_routes([web.get("/won", won), web.get("/lost", lost), web.get("/health", health)])
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8090)
    parser.add_argument("--address", help="where exchanges send this very bidder's notices")
    parser.add_argument("--folder", type=Path, default=Path("bidder-data"), help="for its ledger")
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
        app = application(bidder, producer, address)
        web.run_app(app, host=options.host, port=options.port, access_log=None)


if __name__ == "__main__":
    main()
