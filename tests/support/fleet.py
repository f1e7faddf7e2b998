"""A simulated day of first-price auctions for a fleet of bidders, whose notices go astray."""

import heapq
import logging
import multiprocessing
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bidloop.bidder import (
    Bidder,
    Campaign,
    FirstGuess,
    MemoryLedger,
    Model,
    Request,
    Route,
    ValkeyLedger,
)

START, HOUR, DAY, BUDGET = 1_767_225_600, 3600, 86_400, 20


def prompt(now, rng):
    return [now + 1]


def late(mean_s):
    """At most 5 hours, since a ledger keeps a bid for 6."""
    return lambda now, rng: [now + min(rng.exponential(mean_s), 5 * HOUR)]


def late_from(hour):
    return lambda now, rng: [now + (HOUR if now >= hour * HOUR else 1)]


def lost_between(start, end, retried_from=None):
    """Those from the hour `retried_from` on all come at the end."""

    def times(now, rng):
        if not start * HOUR <= now < end * HOUR:
            return [now + 1]
        return [end * HOUR] if retried_from is not None and now >= retried_from * HOUR else []

    return times


@dataclass(frozen=True)
class Scenario:
    notices: Callable = prompt
    """From a win's second of the day to those at which it is told. Any bidder may be."""
    losses: bool = False
    """Loss notices come, promptly."""
    healthy_route: bool = False
    """Half of the requests are from an exchange whose notices are prompt."""
    kills: tuple = ()
    """The hours at which a bidder is killed and replaced."""
    ledger_away: tuple = ()
    """From and to which hour Valkey is killed."""
    requests: int = 5760
    price: float = 0.015
    """The typical price to beat. An impression is worth 0.05."""
    dearer: float = 1.0
    """The factor on prices from noon on."""
    hours: tuple = (0, 24)
    """When there is traffic."""


DEAR = {"requests": 15_000, "price": 0.03}
"""One bid in 12 wins, and far more if bids rise a little."""
HEALTHY = {
    "Prompt notices": Scenario(),
    "With loss notices": Scenario(losses=True),
    "Each comes twice": Scenario(lambda now, rng: [now + 1, now + rng.exponential(900)]),
    "10 minutes late on average": Scenario(late(600)),
    "Prices double at noon": Scenario(dearer=2),
    "Six bidders killed": Scenario(kills=(1, 5, 9, 14, 20, 23)),
    "The ledger killed for an hour": Scenario(ledger_away=(10, 11)),
}
BROKEN = {
    "Each an hour late": Scenario(late_from(0)),
    "Each 3 hours late": Scenario(lambda now, rng: [now + 3 * HOUR]),
    "An hour late on average": Scenario(late(HOUR)),
    "An hour late from noon": Scenario(late_from(12)),
    "An hour late from 21:00": Scenario(late_from(21)),
    "An hour late, with traffic from 18:00": Scenario(late_from(0), hours=(18, 24)),
    "A fifth 2 hours late": Scenario(lambda now, rng: [now + 1 + 2 * HOUR * (rng.random() < 0.2)]),
    "Sent every half hour": Scenario(lambda now, rng: [now - now % 1800 + 1800]),
    "They never start": Scenario(lost_between(0, 99)),
    "They start at 10:00": Scenario(lost_between(0, 10)),
    "They stop at noon": Scenario(lost_between(12, 99)),
    "They stop at 23:00": Scenario(lost_between(23, 99)),
    "They stop at noon, and losses go on": Scenario(lost_between(12, 99), losses=True),
    "They stop at noon, with kills": Scenario(lost_between(12, 99), kills=(11, 13, 15, 17, 19)),
    "One of two exchanges stops at 6:00": Scenario(lost_between(6, 99), healthy_route=True),
    "Lost for 4 hours": Scenario(lost_between(8, 12)),
    "Lost for 4 hours, the last one retried": Scenario(lost_between(8, 12, 11)),
    "Held for 3 hours, then all sent": Scenario(lost_between(20, 23, 20)),
}


def new_bidder(ledger):
    campaigns = [Campaign(name="a", target_cpa=20, daily_budget=BUDGET)]
    return Bidder(FirstGuess(Model(), 0.05, 0.05, 10), campaigns, ledger)


def _serve(pipe, url, prefix):
    logging.disable()
    bidder = new_bidder(ValkeyLedger(url, prefix))
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(bidder, method)(*arguments))
        except OSError as error:
            pipe.send(error)


class BidderProcess:
    def __init__(self, url, prefix):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, url, prefix), daemon=True)
        self.process.start()
        for method in ("decide", "won", "lost"):
            setattr(self, method, partial(self._ask, method))

    def _ask(self, method, *arguments):
        self._pipe.send((method, arguments))
        if isinstance(answer := self._pipe.recv(), OSError):
            raise answer
        return answer


@dataclass
class Day:
    billed: float = 0.0
    """As a share of the budget."""
    wins: int = 0
    told: set = field(default_factory=set)
    logged: Counter = field(default_factory=Counter)
    bids_by_hour: Counter = field(default_factory=Counter)
    bidders: list = field(default_factory=list)


def run_day(scenario, seed=0, valkey=None):
    """With `valkey`, the three bidders are processes. Otherwise they share a ledger in memory."""
    rng, day, notices = np.random.default_rng(seed), Day(), []
    start = partial(new_bidder, MemoryLedger())
    if valkey:
        start = partial(BidderProcess, valkey.url, uuid.uuid4().hex)
    day.bidders = fleet = [start() for _ in range(3)]

    def kill(at):
        if valkey:
            fleet[at].process.kill()

    def replace(at):
        kill(at)
        fleet[at] = start()

    def deliver(until):
        while notices and notices[0][0] <= until:
            due, auction, won = heapq.heappop(notices)
            try:
                if not won:
                    fleet[rng.integers(3)].lost(auction)
                elif fleet[rng.integers(3)].won(auction):
                    day.logged[auction] += 1
            except OSError:
                heapq.heappush(notices, (min(due, until) + 30, auction, won))

    accidents = [(hour, partial(replace, n % 3)) for n, hour in enumerate(scenario.kills)]
    if valkey:
        accidents += zip(scenario.ledger_away, (valkey.kill, valkey.start), strict=False)
    times = np.sort(rng.uniform(*scenario.hours, scenario.requests)) * HOUR
    try:
        for number, now in enumerate(times.tolist()):
            while accidents and accidents[0][0] * HOUR <= now:
                accidents.pop(0)[1]()
            deliver(now)
            is_healthy = scenario.healthy_route and number % 2
            routes = [Route("y" if is_healthy else "x")]
            request = Request(f"a{seed}-{number}", {"publisher": "p"}, None, routes, START + now)
            if decision := fleet[rng.integers(3)].decide(request):
                day.bids_by_hour[int(now // HOUR)] += 1
                price = scenario.price * (scenario.dearer if now > 12 * HOUR else 1)
                if decision.bid > rng.lognormal(np.log(price), 0.5):
                    day.billed, day.wins = day.billed + decision.bid / BUDGET, day.wins + 1
                    for due in (prompt if is_healthy else scenario.notices)(now, rng):
                        if due < 2 * DAY:
                            day.told.add(decision.id)
                            heapq.heappush(notices, (due, decision.id, True))
                elif scenario.losses:
                    heapq.heappush(notices, (now, decision.id, False))
        deliver(2 * DAY)
    finally:
        for at in range(3):
            kill(at)
    return day
