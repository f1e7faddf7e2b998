"""Answers an OpenRTB 2.5 or 2.6 bid request, whose prices are per thousand."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from bidloop.bidder.decisions import Decision, Request, Route
from streams.decoding.json_values import decode_object, follow
from streams.errors import InputError
from streams.openrtb import read_request

__all__ = ["answer", "notice_price"]

MAX_IMPRESSIONS = 32
"""Of one request. Any more get no bid."""

Json = dict[str, Any]


def answer(
    decide: Callable[[Request], Decision | None],
    body: bytes | Mapping[str, Any],
    markup: Callable[[Decision], Json],
    *,
    exchange: str | None = None,
    fee: float = 0.0,
    currency: str = "USD",
) -> Json | None:
    """The bid response, or None for no bid. A malformed request raises `InputError`.

    `markup` gives the rest of a bid object, such as `adm`, `adomain`, `burl` and `lurl`. There is
    no bid in a private auction, or where the seller's currency is another.
    """
    try:
        request = decode_object(body) if isinstance(body, bytes) else dict(body)
    except ValueError as error:
        raise InputError(f"Not an OpenRTB bid request: {error}.") from None
    offers = read_request(request)[:MAX_IMPRESSIONS]
    if currency not in (_texts(request, "cur") or [currency]):
        return None
    blocked, asked = _texts(request, "badv"), []
    for offer, imp in zip(offers, request["imp"], strict=False):
        floor = imp.get("bidfloor") or 0
        if type(floor) not in (int, float) or not 0 <= floor < 1e12:
            raise InputError('Not an OpenRTB bid request: "bidfloor" is no number from 0 up.')
        foreign = floor and (imp.get("bidfloorcur") or "USD") != currency
        if not (foreign or follow(imp, "pmp.private_auction") in (1, "1")):
            route = Route(exchange, fee, floor / 1000, offer.features["auction_type"] != "2")
            own = Request(offer.id, offer.features, offer.user, [route], blocked=blocked)
            asked.append((offer.imp_id, floor, own))
    bids = [
        _bid(imp_id, floor, decision) | markup(decision)
        for imp_id, floor, own in asked
        if (decision := decide(own))
    ]
    return {"id": request["id"], "cur": currency, "seatbid": [{"bid": bids}]} if bids else None


def notice_price(text: str | None) -> float | None:
    """Per impression, from ${AUCTION_PRICE} or ${AUCTION_MIN_TO_WIN}. None if it was not filled in.

    >>> notice_price("2.5"), notice_price("${AUCTION_PRICE}"), notice_price("AUDIT")
    (0.0025, None, None)
    """
    try:
        price = float(text or "")
    except ValueError:
        return None
    return price / 1000 if 0 <= price < math.inf else None


def _bid(imp_id: str, floor: float, decision: Decision) -> Json:
    """Rounded down, so that no win costs more than was set aside."""
    price = max(math.floor(decision.bid * 1e9) / 1e6, floor)
    bid = {"id": decision.id, "impid": imp_id, "price": price, "cid": decision.campaign}
    return bid | ({"crid": decision.creative} if decision.creative else {})


def _texts(request: Json, key: str) -> list[str]:
    given = request.get(key)
    return [text for text in (given if isinstance(given, list) else [given]) if type(text) is str]
