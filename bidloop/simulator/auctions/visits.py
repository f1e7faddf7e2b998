"""Who comes when, and what the rivals bid. None of it depends on our own bids."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bidloop.bidder import Request, Route
from bidloop.simulator.auctions.market import CONTEXT, Market
from bidloop.simulator.world import START
from bidloop_contract.durations import SECOND

ROUTES = ("exchange", "reseller")
_FEES = (0.15, 0.05)
_ROUND_PRICE = 0.0005  # a CPM of 0.50


class Visit(NamedTuple):
    """One user on one page. An auction sells all of its `lot` page views at one price."""

    number: int
    request: Request
    context: int
    to_beat: dict[str | None, float]
    """By route, the least bid that wins."""


def visits_by_hour(market: Market) -> Iterator[list[Visit]]:
    """Traffic swings threefold over the day, and a few users come far more often than most."""
    settings, random = market.settings, np.random.default_rng([market.seed, 1])
    shape, publishers = tuple(map(len, CONTEXT.values())), len(CONTEXT["publisher"])
    activity, reach = random.lognormal(0, 1, settings.users), 1 / np.arange(2, publishers + 2)
    devices = random.choice(3, settings.users, p=[0.55, 0.15, 0.3])
    segments = random.choice(4, settings.users, p=[0.35, 0.3, 0.15, 0.2])
    floors = settings.typical_price * random.choice([0, 0.2, 0.4], publishers)
    # The reseller states a lower fee, and keeps back a share that differs by publisher.
    reaching = np.column_stack([np.ones(publishers), random.uniform(0.65, 1, publishers)])
    routes = [
        [Route(name, fee, floor) for name, fee in zip(ROUTES, _FEES, strict=True)]
        for floor in floors.tolist()
    ]
    clicks, orders = market.appeal()
    tastes = np.array([0.8 * clicks, 0.8 * orders, 0 * orders])
    tastes += random.normal(0, 0.2, (3, publishers))[:, market.codes["publisher"]]
    number = 0
    for hour in range(24 * settings.days):
        count = random.poisson(settings.visits_a_day / 48 * (2 + np.cos(np.pi * (hour - 20) / 12)))
        times = START / SECOND + 3600 * (hour + np.sort(random.random(count)))
        users = random.choice(settings.users, count, p=activity / activity.sum())
        sites = random.choice(publishers, count, p=reach / reach.sum())
        places = sites, random.integers(2, size=count), devices[users], segments[users]
        contexts = np.ravel_multi_index(places, shape)
        # One rival buys clicks, one orders, and one reach at round prices.
        bids = 0.7 * settings.typical_price * random.lognormal(tastes[:, contexts], 0.5)
        bids[2] = np.ceil(bids[2] / _ROUND_PRICE) * _ROUND_PRICE
        to_beat = bids.max(axis=0)[:, None] / reaching[sites]
        columns = times, users, sites, contexts, to_beat, random.choice([1, -1], count)
        visits = []
        for at, user, site, context, prices, order in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            features = market.contexts[context]
            request = Request(f"v{number}", features, f"user-{user}", routes[site][::order], at)
            visits.append(Visit(number, request, context, dict(zip(ROUTES, prices, strict=True))))
            number += 1
        yield visits
