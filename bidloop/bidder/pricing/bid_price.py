"""For the campaign that was chosen: the creative, the route and the price."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from bidloop.bidder.decisions import Decision, Profile, Request, Route
from bidloop.bidder.pricing.supply_paths import Shading, best_route
from bidloop.bidder.scoring.rows import Row
from bidloop.bidder.selection.catalogue import Candidate
from bidloop.bidder.selection.creatives import Evidence, draw, propensities
from bidloop_contract.config.campaigns import Campaign


class Occasion(NamedTuple):
    request: Request
    now: float
    profile: Profile | None
    note: Any


class Pricing:
    """With an `explore` of 0, the best estimate is always shown."""

    def __init__(
        self, shader: Shading, context: Sequence[str], evidence: Evidence, explore: float
    ) -> None:
        self._shader, self._context = shader, tuple(context)
        self._evidence, self._explore = evidence, explore

    def bid(
        self,
        occasion: Occasion,
        campaign: Campaign,
        ads: Sequence[Row],
        found: Candidate,
        routes: Sequence[Route],
        pace: float,
        hope: float,
    ) -> Decision | None:
        """`pace` and `hope` are factors on the value. None if the bid would meet no floor."""
        request, now, profile, note = occasion
        features, worth, propensity = request.features, found.worth.tolist(), 1.0
        value = max(worth)
        choice = worth.index(value)
        if value <= 0 or pace * hope * value < min([route.floor for route in routes]):
            return None
        if self._explore and len(worth) > 1:
            evidence = self._evidence.of(campaign.name, campaign.creatives)
            chances = propensities(worth, [own / self._explore for own in evidence])
            choice = draw(chances, request.id)
            propensity, value = chances[choice], sum(map(operator.mul, chances, worth))
        context = {name: features[name] for name in self._context if name in features}
        most = hope * value * campaign.max_bid_ratio
        offer = best_route(self._shader, context, pace * hope * value, routes, request.id, most)
        if offer is None:
            return None
        ad, row = ads[choice], found.first_row + choice
        history = {} if profile is None else profile.features(ad, features, now)
        return Decision(
            id=request.id,
            time=now,
            user=request.user,
            campaign=campaign.name,
            creative=campaign.creatives[choice] if campaign.creatives else None,
            propensity=propensity,
            route=offer.route,
            bid=offer.bid,
            value=value,
            version=found.scores.version,
            scores={name: float(values[row]) for name, values in found.scores.outputs.items()},
            features={**features, **ad, **history},
            context=offer.context,
            consent=request.consent,
            quantity=request.quantity,
            wait_s=request.wait_s,
            test=request.test,
            learning=hope > 1,
            note=note,
        )
