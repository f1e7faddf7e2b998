"""Of several routes to one impression, the one that is expected to gain most after its fee."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from bidloop.bidder.decisions import Route
from bidloop.bidder.selection.creatives import uniform
from bidloop_contract.models.shading import Context, Quote

_TRIAL_SHARE = 0.02  # or a route that has become better would never be found out


class Shading(Protocol):
    """A `Shader`, a `SharedShader`, or your own."""

    def quote(
        self, context: Context, value: float, floor: float = 0.0, *, auction: str | None = None
    ) -> Quote: ...

    def learn(
        self, context: Context, bid: float, won: bool, minimum_to_win: float | None = None
    ) -> None: ...


class Offer(NamedTuple):
    route: Route
    bid: float
    surplus: float
    context: dict[str, Any]


def best_route(
    shader: Shading,
    context: Mapping[str, Any],
    value: float,
    routes: Sequence[Route],
    auction: str,
    most: float = math.inf,
) -> Offer | None:
    """None if no floor can be met. With its fee, the bid costs at most `value` and `most`.

    Fees that are known are paid on top. What a route keeps in secret shows in its chance to win.
    """
    offers = []
    for route in routes:
        net, limit = value / (1 + route.fee), min(value, most) / (1 + route.fee)
        if limit > 0 and limit >= route.floor:
            own = {**context, "route": route.name} | ({"deal": route.deal} if route.deal else {})
            bid, surplus = shader.quote(own, net, route.floor, auction=auction)
            bid = min(bid, limit) if route.first_price else limit
            if route.fixed:
                bid, surplus = route.floor, net - route.floor
            offers.append(Offer(route, bid, surplus * (1 + route.fee), own))
    if len(offers) > 1 and (turn := uniform(auction, b"route") / _TRIAL_SHARE) < 1:
        return offers[int(turn * len(offers))]
    return max(offers, key=lambda offer: offer.surplus, default=None)
