"""From a bid request to its response."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from bidloop.bidder.decisions import Decision, Request, Route, Terms
from bidloop.bidder.openrtb.slots import Json, Slot
from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.errors import InputError
from bidloop_contract.events.json_values import follow
from bidloop_contract.openrtb.requests import Opportunity, decode_request, items, number, offers_of

MAX_IMPRESSIONS = 32
"""Of one request. Any more get no bid."""


def answer(
    decide: Callable[[Request], Decision | None],
    body: bytes | Mapping[str, Any],
    markup: Callable[[Decision], Json],
    *,
    exchange: str | None = None,
    fee: float = 0.0,
    currency: str = "USD",
    rates: Mapping[str, float] | None = None,
    seat: str | None = None,
    consent: bool | Callable[[Json], bool | None] | None = None,
    features: Mapping[str, str] | None = None,
) -> Json | None:
    """The bid response, or None for no bid. A malformed request raises `InputError`.

    `markup` gives the rest of a bid object, such as `adm`, `adomain`, `burl` and `lurl`. It may be
    called for ads that are then passed over. `rates` say what one unit of another currency is worth
    in yours, for floors. `seat` is your id at the exchange. `consent` is your ruling on the user,
    or a function from the request to that. `features` is as for `read_request`.
    """
    request = decode_request(body)
    ruling = consent(request) if callable(consent) else consent
    offers = offers_of(request, ruling, features or {})[:MAX_IMPRESSIONS]
    buyer = _Buyer(exchange, fee, {**(rates or {}), currency.upper(): 1.0}, seat)
    sales = [
        _Sale(request, imp, offer, buyer.routes(request, imp), markup)
        for offer, imp in zip(offers, request["imp"], strict=False)
    ]
    currencies = [code.upper() for code in items(request, "cur")]
    if (currencies and currency.upper() not in currencies) or not buyer.has_seat(request):
        return None
    if not (bids := [bid for sale in sales if (bid := sale.bid(decide))]):
        return None
    seatbid: Json = {"bid": bids, "seat": seat} if seat else {"bid": bids}
    return {"id": request["id"], "cur": currency, "seatbid": [seatbid]}


class _Way(NamedTuple):
    """To buy an `imp`."""

    terms: Json
    """The `imp` itself, or a deal."""
    floor: float
    """As a CPM in the buyer's currency."""
    rate: float | None


@dataclass(frozen=True)
class _Buyer:
    exchange: str | None
    fee: float
    rates: Mapping[str, float]
    seat: str | None

    def has_seat(self, terms: Json) -> bool:
        invited = items(terms, "wseat")
        return (not invited or self.seat in invited) and self.seat not in items(terms, "bseat")

    def routes(self, request: Json, imp: Json) -> dict[Route, _Way]:
        """The open auction and the deals that it can take."""
        listed = follow(imp, "pmp.deals")
        ways = [(deal, items(deal, "id")) for deal in (listed if isinstance(listed, list) else [])]
        ways = [(deal, ids) for deal, ids in ways if ids and self.has_seat(deal)]
        if follow(imp, "pmp.private_auction") not in (1, "1"):
            ways.append((imp, []))
        routes = {}
        for terms, ids in ways:
            floor = terms.get("bidfloor") or 0
            if type(floor) not in (int, float) or not 0 <= floor < 1e12:
                raise InputError('Not an OpenRTB bid request: "bidfloor" is no number from 0 up.')
            rate = self.rates.get(str(terms.get("bidfloorcur") or "USD").upper())
            if floor and not rate:
                continue
            floor *= rate or 1
            kind = (number(terms, "at") if ids else None) or number(request, "at") or 2
            route = Route(
                self.exchange,
                self.fee,
                floor / 1000,
                first_price=kind != 2,
                deal=ids[0] if ids else None,
                fixed=bool(ids and floor) and kind == 3,
                advertisers=tuple(domain.lower() for domain in items(terms, "wadomain")),
            )
            routes[route] = _Way(terms, floor, rate)
        return routes


class _Sale:
    """One `imp`."""

    def __init__(
        self,
        request: Json,
        imp: Json,
        offer: Opportunity,
        ways: Mapping[Route, _Way],
        markup: Callable[[Decision], Json],
    ) -> None:
        self._offer, self._ways, self._markup = offer, ways, markup
        self._slot = Slot(request, imp)
        self._accepted: tuple[Decision, Json] | None = None

    def bid(self, decide: Callable[[Request], Decision | None]) -> Json | None:
        offer, slot = self._offer, self._slot
        if not self._ways:
            return None
        request = Request(
            offer.id,
            offer.features,
            offer.user,
            list(self._ways),
            blocked=slot.blocked_advertisers,
            consent=offer.consent,
            quantity=offer.quantity,
            wait_s=offer.wait_s,
            test=offer.test,
            terms=Terms(slot.blocked_categories, slot.allowed_categories, slot.fits, self._accepts),
        )
        if (decision := decide(request)) is None:
            return None
        if not (self._accepted and self._accepted[0] is decision):  # a `decide` of one's own
            self._accepts(decision, Campaign(name=decision.campaign))
        return self._accepted and self._accepted[1]

    def _accepts(self, decision: Decision, campaign: Campaign) -> bool:
        way = self._ways.get(decision.route) or _Way({}, 0, 1)
        # Rounded down, so that no win costs more than was set aside.
        price = max(math.floor(decision.bid * 1e9) / 1e6, way.floor)
        bid = {"id": decision.id, "impid": self._offer.imp_id, "price": price}
        named = {"cid": decision.campaign, "crid": decision.creative, "dealid": decision.route.deal}
        bid |= {key: name for key, name in named.items() if name}
        bid |= {"exp": int(self._offer.wait_s)} if self._offer.wait_s else {}
        bid |= self._slot.facts(campaign, decision.creative) | self._markup(decision)
        least = self._slot.duration_floor(bid, way.terms)
        pays = price > 0 and (not least or price >= least * (way.rate or math.inf))
        self._accepted = (decision, bid) if pays and self._slot.takes(bid) else None
        return self._accepted is not None
