"""One budget for one period, as the ledger holds it for all bidders."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from bidloop.bidder.budgeting.exposure import Exposure
from bidloop.bidder.budgeting.flat import flatten, unflatten
from bidloop.bidder.budgeting.notices import Feed
from bidloop.bidder.ledgers.base import Account

FORMAT = 2
_CLOCKS_APART_S = 60


class Win(NamedTuple):
    route: str
    into_s: float
    """When the bid was made, in seconds into the period."""
    cost: float
    value: float | None
    """At the goal, if the win is to count towards that."""
    of_outage: bool


@dataclass
class Leased:
    """What one bidder may bid with."""

    free: float = 0.0
    held: float = 0.0
    """By bids that are open."""
    renewed: float = 0.0
    until: float = 0.0

    def is_abandoned(self, feeds: Mapping[str, Feed], now: float) -> bool:
        """Its bidder is gone, and whatever that won has been told by now."""
        wait_s = max((feed.usual_s for feed in feeds.values()), default=0) + _CLOCKS_APART_S
        if now < self.until + wait_s:
            return False
        if any(feed.heard_at > self.renewed for feed in feeds.values()):
            return True
        return not self.held and not any(feed.silent for feed in feeds.values())


@dataclass
class BudgetAccount:
    spent: float = 0.0
    wins: float = 0.0
    cost: float = 0.0
    """Of the wins whose value was told."""
    value: float = 0.0
    multiplier: float = 0.0
    """0 until a bidder has set it."""
    at: float = 0.0
    paced: float = 0.0
    """The spending that the multiplier had answered to by `at`."""
    corrections: float = 0.0
    routes: defaultdict[str, Exposure] = field(default_factory=lambda: defaultdict(Exposure))
    leases: dict[str, Leased] = field(default_factory=dict)

    @classmethod
    def of(cls, stored: Account) -> Self:
        if stored.get("format", FORMAT) > FORMAT:
            raise ValueError(f"the ledger has format {stored['format']}, and this is {FORMAT}")
        own = cls()
        vars(own).update({name: stored[name] for name in cls.__annotations__ if name in stored})
        own.routes.update(unflatten(stored, Exposure))
        own.leases = unflatten(stored, Leased)
        if (nameless := stored.get("leased", 0) - own.spent) > 0:  # format 1 had only their sum
            own.leases["earlier"] = Leased(held=nameless, renewed=own.at, until=own.at)
        own.paced = stored.get("paced", own.spent)
        return own

    def stored(self) -> Account:
        numbers = {name: n for name, n in vars(self).items() if not isinstance(n, dict)}
        return {"format": FORMAT} | numbers | flatten(self.routes) | flatten(self.leases)

    def charge(self, win: Win) -> None:
        self.wins += 1
        self.spent += self.routes[win.route].charge(win.cost, win.into_s, of_outage=win.of_outage)
        if win.value is not None:
            self.cost, self.value = self.cost + win.cost, self.value + win.value

    def correct(self, billed: float, route: str | None, start: float, until: float) -> None:
        if not 0 <= billed < math.inf:
            raise ValueError(f"what was billed must be a finite number from 0 up, not {billed!r}")
        if not billed and not self.routes:
            return
        if route is None and len(self.routes) < 2:
            route = next(iter(self.routes), "")
        if route is None:
            raise ValueError(f"name the route that the report is of: one of {sorted(self.routes)}")
        exposure = self.routes[route]
        if until - start >= exposure.reported:  # or a newer report has come first
            self.spent += exposure.correct(billed, until - start, until)
            self.corrections += 1

    def unheard(self, feeds: Mapping[str, Feed], hold_s: float, now: float) -> tuple[float, float]:
        """What to set aside: the cost that is still to be told, and more to be safe."""
        untold = margin = 0.0
        for name, route in self.routes.items():
            doubted = route.doubt_cost
            route.follow(feed := feeds.get(name) or Feed(), hold_s)
            # Lower bids are no answer to an outage: they would soon look like the next one.
            self.paced += route.doubt_cost - doubted
            own = route.unheard(feed, hold_s, self.spent / max(self.wins, 1), now)
            untold, margin = untold + own[0], margin + own[1]
        return untold, margin
