"""Runs a bidder through a market's auctions, an hour at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from bidloop.bidder import Decision, Request
from bidloop.simulator.auctions.events import AuctionEvents, Win
from bidloop.simulator.auctions.market import OUTPUTS, Market
from bidloop.simulator.auctions.visits import Visit, visits_by_hour
from bidloop_contract.arrays import Array
from bidloop_contract.models.outputs import P_CLICK, expected_conversions, expected_value
from streams.frames import LogSlice

_FRESH_VISITS = 2  # after so many with one campaign in a day, each halves the user's click rate


class Trader(Protocol):
    """A `Bidder`, or anything that answers like one."""

    def decide(self, request: Request) -> Decision | None: ...

    def won(self, auction: str) -> object: ...

    def lost(self, auction: str) -> object: ...


class Trading:
    """Iterate over it for each hour's logs. The totals are true expectations, free of luck.

    A bid is for one page view and buys a visit's `lot`, so give a `Bidder` 1 / `lot` of each
    budget.

    Parameters
    ----------
    market
        Whose visits are auctioned.
    trader
        What bids on them.

    Examples
    --------
    >>> from bidloop.simulator.auctions import MarketSettings, Policy, run_policy
    >>> market = Market(MarketSettings(days=1, visits_a_day=200), seed=1)
    >>> bool(run_policy(market, Policy("oracle")).spend.sum() > 0)
    True
    """

    def __init__(self, market: Market, trader: Trader) -> None:
        shape = market.settings.days, len(market.campaigns)
        self.spend, self.conversions, self.revenue = (np.zeros(shape) for _ in range(3))
        """By day and campaign, and for its own goal."""
        self.incremental: dict[str, float] = defaultdict(float)
        """By user, the revenue that would not have come without the ads."""
        self._market, self._trader, self._events = market, trader, AuctionEvents(market)
        self._ads = {ad["creative"]: at for at, ad in enumerate(market.ads)}
        self._seen: Counter[tuple[str | None, str]] = Counter()

    def __iter__(self) -> Iterator[LogSlice]:
        lot = self._market.settings.lot
        for hour, visits in enumerate(visits_by_hour(self._market)):
            if hour % 24 == 0:
                self._seen.clear()
            rates, wins = self._market.rates(hour), []
            truth = self._market.outputs(rates)
            for visit in visits:
                if decision := self._auction(visit):
                    ad = self._ads[decision.creative or ""]
                    p_click, p_conversion, value = rates[:, visit.context, ad].tolist()
                    p_click *= self._freshness(decision)
                    win = Win(visit, decision, ad, p_click, p_conversion, value)
                    cell = hour // 24, self._market.owners[ad]
                    self.spend[cell] += lot * decision.cost()
                    own = dict(zip(OUTPUTS, truth[:, visit.context, ad].tolist(), strict=False))
                    self.conversions[cell] += lot * expected_conversions(own | {P_CLICK: p_click})
                    self.revenue[cell] += lot * expected_value(own | {P_CLICK: p_click})
                    self.incremental[decision.user or ""] += self._events.incremental(win)
                    wins.append(win)
            yield self._events.of_hour(hour, visits, wins)

    def totals(self, first_day: int = 0) -> Array:
        """[3, campaigns]: spend, conversions and revenue."""
        totals: Array = np.array([self.spend, self.conversions, self.revenue])[:, first_day:].sum(1)
        return totals

    def figures(self, first_day: int = 0) -> tuple[float, float, float]:
        """The share of the budgets spent, and CPA and ROAS over the campaigns with that goal."""
        settings, campaigns = self._market.settings, self._market.campaigns
        budget = (campaigns[0].daily_budget or 0) * settings.slots * (settings.days - first_day)
        totals, by_cpa = self.totals(first_day), np.array([c.measure == "CPA" for c in campaigns])
        (spend, conversions, _), (other, _, revenue) = (
            totals[:, own].sum(1) for own in (by_cpa, ~by_cpa)
        )
        return (spend + other) / budget, spend / conversions, revenue / other

    def _auction(self, visit: Visit) -> Decision | None:
        """First price, and nobody is told what would have won."""
        if (decision := self._trader.decide(visit.request)) is None:
            return None
        if decision.bid >= max(visit.to_beat[decision.route.name], decision.route.floor):
            self._trader.won(decision.id)
            return decision
        self._trader.lost(decision.id)
        return None

    def _freshness(self, decision: Decision) -> float:
        self._seen[decision.user, decision.campaign] += 1
        return 0.5 ** max(self._seen[decision.user, decision.campaign] - _FRESH_VISITS, 0)
