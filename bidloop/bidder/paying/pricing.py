"""For the campaign that was chosen: the creative, the route and the price."""

import operator
from collections.abc import Sequence

from bidloop.bidder.choosing.catalogue import Candidate
from bidloop.bidder.choosing.creatives import Evidence, draw, propensities
from bidloop.bidder.decisions import Decision, Profile, Request
from bidloop.bidder.paying.supply_paths import Shading, best_route
from bidloop.bidder.scoring.rows import Row
from bidloop.campaigns import Campaign


class Pricing:
    """`ads` are each campaign's. Without `evidence`, the best estimate is always shown."""

    def __init__(
        self,
        campaigns: Sequence[Campaign],
        ads: Sequence[Sequence[Row]],
        shader: Shading,
        context: Sequence[str],
        evidence: Evidence | None,
    ) -> None:
        self._campaigns, self._ads, self._shader = campaigns, ads, shader
        self._context, self._evidence = tuple(context), evidence

    def bid(
        self, request: Request, now: float, found: Candidate, pace: float, profile: Profile | None
    ) -> Decision | None:
        """`pace` is the campaign's multiplier. None if the bid would meet no floor."""
        campaign, features = self._campaigns[found.position], request.features
        worth, propensity = found.worth.tolist(), 1.0
        value = max(worth)
        choice = worth.index(value)
        if value <= 0 or pace * value < min([route.floor for route in request.routes]):
            return None
        if self._evidence and len(worth) > 1:
            chances = propensities(worth, self._evidence.of(campaign.name, campaign.creatives))
            choice = draw(chances, request.id)
            propensity, value = chances[choice], sum(map(operator.mul, chances, worth))
        context = {name: features[name] for name in self._context if name in features}
        most = value * campaign.max_bid_ratio
        offer = best_route(self._shader, context, pace * value, request.routes, request.id, most)
        if offer is None:
            return None
        ad, row = self._ads[found.position][choice], found.first_row + choice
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
        )
