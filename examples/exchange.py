"""A made-up exchange and its users: it sends a bidder OpenRTB requests, and Kafka what users do.

python examples/exchange.py bidloop.toml --bidder http://127.0.0.1:8090/bid
"""

import argparse
import asyncio
import itertools
import random
import uuid
import zlib
from pathlib import Path

import aiohttp

from bidloop import Producer
from bidloop.simulator.auctions import Market, MarketSettings, Visit, visits_by_hour

# Users here are eager and quick, so that minutes are enough to learn from.
SETTINGS = MarketSettings(click_rate=0.2, conversion_rate=0.2, users=100_000, turnover=False)
MONEY = 0.1
MEAN_DELAY_S = 15
DEVICE_TYPES = {"desktop": 2, "phone": 4, "tablet": 5}


def bid_request(visit: Visit) -> dict:
    features, floor = visit.request.features, 1000 * MONEY * visit.request.routes[0].floor
    return {
        "id": uuid.uuid4().hex,
        "at": 1,
        "imp": [{"id": "1", "tagid": features["placement"], "banner": {}, "bidfloor": floor}],
        "site": {"publisher": {"id": features["publisher"]}},
        "device": {"devicetype": DEVICE_TYPES[features["device"]]},
        "user": {"id": visit.request.user},
    }


async def sell(session: aiohttp.ClientSession, bidder: str, visit: Visit) -> dict | None:
    """One first-price auction against the market's rivals. Returns the bid if it has won."""
    async with session.post(bidder, json=bid_request(visit)) as response:
        if response.status != 200:
            return None
        bid = (await response.json())["seatbid"][0]["bid"][0]
    to_beat = 1000 * MONEY * visit.to_beat["exchange"]
    won = bid["price"] >= to_beat
    notice = bid["burl" if won else "lurl"].replace("${AUCTION_MIN_TO_WIN}", f"{to_beat:.6f}")
    async with session.get(notice.replace("${AUCTION_PRICE}", str(bid["price"]) if won else "")):
        return bid if won else None


async def run(producer: Producer, bidder: str, rate: float) -> None:
    market, loop = Market(SETTINGS, seed=0), asyncio.get_running_loop()
    rates = market.rates(hour=0)

    def order(auction: str, value: float) -> None:
        producer.conversion(auction, event_id=auction, value=value)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(2)) as session:
        for visit in itertools.cycle(itertools.chain.from_iterable(visits_by_hour(market))):
            await asyncio.sleep(1 / rate)
            try:
                bid = await sell(session, bidder, visit)
            except (aiohttp.ClientError, TimeoutError):
                continue  # an exchange goes on without a bidder that is away
            if bid:
                ad = zlib.crc32(bid.get("crid", bid["cid"]).encode()) % len(market.ads)
                p_click, p_conversion, value = rates[:, visit.context, ad].tolist()
                if random.random() < p_click:
                    producer.click(bid["id"])
                    if random.random() < p_conversion:
                        delay = random.expovariate(1 / MEAN_DELAY_S)
                        loop.call_later(delay, order, bid["id"], MONEY * value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--bidder", default="http://127.0.0.1:8090/bid")
    parser.add_argument("--rate", type=float, default=100, help="requests a second, at most")
    options = parser.parse_args()
    with Producer(options.config) as producer:
        asyncio.run(run(producer, options.bidder, options.rate))


if __name__ == "__main__":
    main()
