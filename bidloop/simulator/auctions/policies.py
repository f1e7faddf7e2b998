"""Ways to bid in a market. All of them go through the same `Bidder`, pacers and shader."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from agents.settings.publishing import PublishSettings
from bidloop.bidder import Bidder, Decision, MemoryLedger, Request, Shader
from bidloop.simulator.auctions.daily_lr import DailyLr
from bidloop.simulator.auctions.forecasts import ClickRate, Forecast, Loop, Oracle
from bidloop.simulator.auctions.market import Market
from bidloop.simulator.auctions.trading import Trading
from bidloop_contract.models.shading import Context, Quote
from bidloop_contract.store import Store
from online_models.settings import ModelSettings
from streams.frames import LogSlice

_LESSONS, _SYNC_S = 600, 900


@dataclass(frozen=True)
class Policy:
    """A way of bidding, for `run_policy`.

    Parameters
    ----------
    forecast
        What predicts the rates.
    kind, delay, crosses, every
        Of bidloop's own loop: its model, how it learns late conversions, whether the campaign is
        crossed with each field, and the time between versions.
    shading, pacing, exploring, learning, routing, capping
        Each switches one part of the `Bidder` on or off.
    max_bid_ratio
        As for a `Campaign`.
    views
        In an app market, whether bidloop counts view-through.

    Examples
    --------
    >>> Policy(forecast="oracle", shading=False).pacing
    True
    """

    forecast: Literal["bidloop", "click rate", "daily LR", "corrected LR", "oracle"] = "bidloop"
    kind: Literal["fm", "lr"] = "fm"
    delay: Literal["buckets", "naive"] = "buckets"
    crosses: bool = False
    every: str = "4h"
    shading: bool = True
    pacing: bool = True
    exploring: bool = True
    learning: bool = True
    routing: bool = True
    capping: bool = True
    max_bid_ratio: float = 1.0
    views: bool = True


POLICIES = {
    "click rate": Policy("click rate", crosses=True),
    "daily LR": Policy("daily LR"),
    "bidloop": Policy(crosses=True),
    "oracle": Policy("oracle", exploring=False),
}


def run_policy(
    market: Market, policy: Policy, watch: Callable[[LogSlice], None] | None = None
) -> Trading:
    """Trade to the market's end, learning from the wins alone. `watch` sees each hour's logs."""
    with tempfile.TemporaryDirectory(prefix="bidloop-") as folder, Store(folder) as store:
        forecast = _forecast(market, policy, store)
        trading = Trading(market, _PolicyBidder(market, policy, forecast))
        for hour, logs in enumerate(trading):
            forecast.hear(hour, logs)
            if watch:
                watch(logs)
    return trading


def _forecast(market: Market, policy: Policy, store: Store) -> Forecast:
    if market.app is not None and policy.forecast not in ("bidloop", "oracle"):
        raise ValueError(f'the policy "{policy.forecast}" knows only one goal')
    if policy.forecast == "oracle":
        return Oracle(market)
    if policy.forecast in ("daily LR", "corrected LR"):
        return DailyLr(market, policy.crosses, corrected=policy.forecast == "corrected LR")
    return (Loop if policy.forecast == "bidloop" else ClickRate)(
        market,
        store,
        policy.crosses,
        policy.views,
        model=ModelSettings(kind=policy.kind, delay=policy.delay),
        publish=PublishSettings.model_validate({"every": policy.every}),
    )


class _PolicyBidder:
    """A `Bidder` with the parts switched off that the policy lacks."""

    def __init__(self, market: Market, policy: Policy, forecast: Forecast) -> None:
        # A forecast has only the plain outputs, which follow each campaign's goal.
        changes = {"max_bid_ratio": policy.max_bid_ratio, "goal": None}
        changes |= {} if policy.capping else {"frequency_cap": 10**6}
        changes |= {} if policy.learning else {"learning_budget": 0}
        self._policy = policy
        self._bidder = Bidder(
            forecast,
            [campaign.model_copy(update=changes) for campaign in market.campaigns],
            MemoryLedger(),
            shader=_Shading(policy.shading),
            explore=policy.exploring / market.settings.lot,  # a win is that many impressions
            shortlist=len(market.ads),
            budget_share=1 / market.settings.lot,
            lease_share=0.1,
            sync_s=_SYNC_S,
        )
        self.won, self.lost = self._bidder.won, self._bidder.lost
        self._synced_at = 0.0

    def decide(self, request: Request) -> Decision | None:
        if not self._policy.routing:
            request = replace(request, routes=request.routes[:1])
        if not self._policy.pacing and request.time and request.time >= self._synced_at + _SYNC_S:
            self._synced_at, budgets = request.time, self._bidder.budgets
            self._bidder.sync(request.time)
            budgets.multipliers[:] = budgets.priorities[:] = budgets.priorities > 0
        return self._bidder.decide(request)


class _Shading:
    """Learns in batches, as a bidder that follows a published shader does.

    Without `shades` it bids all of the paced value, so the pacer shades every bid by one factor.
    """

    def __init__(self, shades: bool) -> None:
        self._shader, self._shades, self._learned = Shader(), shades, 0
        self._lessons: list[tuple[Context, float, bool]] = []

    def quote(
        self, context: Context, value: float, floor: float = 0.0, *, auction: str | None = None
    ) -> Quote:
        quote = self._shader.quote(context, value, floor, auction=auction)
        return quote if self._shades else Quote(value, quote.surplus)

    def learn(
        self, context: Context, bid: float, won: bool, minimum_to_win: float | None = None
    ) -> None:
        self._lessons.append((context, bid, won))
        if len(self._lessons) > min(self._learned / 4, _LESSONS):
            for lesson in self._lessons:
                self._shader.learn(*lesson)
            self._learned, self._lessons = self._learned + len(self._lessons), []
