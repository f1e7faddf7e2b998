"""An app's funnel: an install after a click or a view, then purchases and ad revenue."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.random import Generator

from bidloop.simulator.delays import DAY, Array, DelayDistribution
from bidloop.simulator.effects import draw_effects, sigmoid
from bidloop.simulator.orders import Buyers, Orders, order_events
from bidloop.simulator.world import World

if TYPE_CHECKING:
    from bidloop.simulator.market import Auctions

GOALS = """
[goals.install]
window = "{window}"
view_window = "1d"

[goals.purchase]
after = "install"
window = "30d"

[goals.revenue]
events = ["purchase", "ad_revenue"]
after = "install"
window = "7d"
"""
CHOICES = (("install", None), ("purchase", None), ("purchase", "3d"), ("revenue", None))
"""Campaigns take these goals and windows in turn."""

_VIEW, _PAYS, _BASKET, _PLAYS = range(4)
_STRENGTHS = {"campaign": 0.3, "advertiser": 0.35, "vertical": 0.3, "country": 0.35, "device": 0.25}
_STRENGTHS |= {"site": 0.25, "placement": 0.15, "os": 0.15, "creative": 0.1}
_VIEW_LIKENESS = 0.7
"""How much of what makes a click install also makes a view."""
_AFTER_VIEW = 0.7
"""Those who came by a view pay and watch ads so much less often."""
_AD_LIFE, _ADS, _AD_VALUE, _AD_SPREAD = 4 * DAY, 0.8, 0.02, 0.8
_PILOT_ROUNDS = 8


class Apps:
    """Its own effects decide who pays and plays, whatever made them install."""

    def __init__(self, world: World, sizes: dict[str, int], rng: Generator) -> None:
        self._world, self._views = world, DelayDistribution("overnight", stretch=0.3)
        self._effects = {
            name: strength * draw_effects(rng, sizes[name], 0.6, 1.0, 0.7, 1.0)
            for name, strength in _STRENGTHS.items()
            if name in sizes
        }
        later = replace(world, delay="retail", named_events=False)
        self._orders = {
            days: Orders(replace(later, conversion_window=f"{days}d")) for days in (3, 7, 30)
        }
        self._base = np.zeros(4)

    def meet_base_rates(self, pilot: "Auctions") -> None:
        world, installs = self._world, pilot.p_click * pilot.p_conversion
        for _ in range(_PILOT_ROUNDS):
            truth = self.expect(pilot)
            viewed = (1 - pilot.p_click) * truth["p_view_conversion.install"]
            bought = pilot.p_click * truth["p_conversion.purchase"]
            odds = world.view_through / (1 - world.view_through)
            self._base[_VIEW] += np.log(max(odds, 1e-9) * installs.sum() / viewed.sum())
            self._base[_PAYS] += np.log(world.payers * installs.sum() / bought.sum())

    def expect(self, auctions: "Auctions") -> dict[str, Array]:
        """The truth for each output of the goals, and for the plain ones by the campaign's goal."""
        p_view, buyers, ads = self._people(auctions)
        p_view = p_view * self._views.share_by(DAY, buyers.haste)
        truth = {"p_conversion.install": auctions.p_conversion, "p_view_conversion.install": p_view}
        earned = {}
        for kind, before, share in (
            ("p_conversion", auctions.p_conversion, 1.0),
            ("p_view_conversion", p_view, _AFTER_VIEW),
        ):
            own = replace(buyers, p_ever=buyers.p_ever * share)
            watched = ads * share * -np.expm1(-7 * DAY / _AD_LIFE)
            by_days = {days: orders.expect(own) for days, orders in self._orders.items()}
            p, value = by_days[7]
            by_days[7] = 1 - (1 - p) * np.exp(-watched), p * value + watched * self._ad(own)
            by_days[7] = by_days[7][0], by_days[7][1] / by_days[7][0]
            for name, days in (("purchase", 30), ("purchase3d", 3), ("revenue", 7)):
                truth[f"{kind}.{name}"] = before * by_days[days][0]
                earned[kind, name] = truth[f"{kind}.{name}"] * by_days[days][1]
        # A goal's value is that of all who reach it, by a click or by a view.
        shares = {"p_conversion": auctions.p_click, "p_view_conversion": 1 - auctions.p_click}
        for name in ("purchase", "purchase3d", "revenue"):
            reached = np.sum([own * truth[f"{kind}.{name}"] for kind, own in shares.items()], 0)
            brought = np.sum([own * earned[kind, name] for kind, own in shares.items()], 0)
            truth[f"value.{name}"] = brought / reached
        choice = auctions.codes["campaign"] % len(CHOICES)
        for kind in ("p_conversion", "p_view_conversion", "value"):
            names = (f"{kind}.{goal}{window or ''}" for goal, window in CHOICES)
            truth[kind] = np.choose(choice, [truth.get(name, np.nan) for name in names])
        return {name: own for name, own in truth.items() if not name.endswith("3d")}

    def draw(
        self, auctions: "Auctions", clicked: Array, installs: pl.DataFrame, rng: Generator
    ) -> pl.DataFrame:
        """All conversions, given the `installs` after clicks.

        These frames have the position of the `auction`, the `delay` from it, `event` and `value`.
        """
        p_view, buyers, ads = self._people(auctions)
        viewed = np.flatnonzero(~clicked & (rng.random(len(p_view)) < p_view))
        waits = self._views.quantile(rng.random(len(viewed)), buyers.haste[viewed])
        users = np.append(installs["auction"], viewed)
        since = np.append(installs["delay"], waits)
        share = np.where(clicked[users], 1.0, _AFTER_VIEW)
        buyers = replace(own := buyers.take(users), p_ever=own.p_ever * share)
        orders = self._orders[30].draw(buyers, rng)
        watchers = np.repeat(np.arange(len(users)), rng.poisson(ads[users] * share))
        sizes = rng.lognormal(-(_AD_SPREAD**2) / 2, _AD_SPREAD, len(watchers))
        paid = (self._ad(buyers)[watchers] * sizes).round(6)
        events = pl.concat(
            [
                order_events("install", np.arange(len(users)), since * 0, since * np.nan),
                orders,
                order_events("ad_revenue", watchers, rng.exponential(_AD_LIFE, len(paid)), paid),
            ]
        )
        user = events["click"].to_numpy()
        return events.drop("click").with_columns(
            auction=users[user], delay=pl.col("delay") + since[user]
        )

    def _ad(self, buyers: Buyers) -> Array:
        """What one postback of ad revenue brings."""
        return _AD_VALUE * buyers.basket

    def _people(self, auctions: "Auctions") -> tuple[Array, Buyers, Array]:
        """The chance of ever installing after a view, how they would buy, and their ads."""
        own = self._base + sum(e.take(auctions.codes[name], 0) for name, e in self._effects.items())
        clicker = auctions.buyers
        likeness = _VIEW_LIKENESS * np.log(clicker.p_ever / (1 - clicker.p_ever))
        buyers = replace(
            clicker,
            p_ever=sigmoid(own[:, _PAYS]),
            basket=clicker.basket * np.exp(own[:, _BASKET]),
            repeats=clicker.repeats * np.exp(own[:, _PLAYS]),
        )
        return sigmoid(own[:, _VIEW] + likeness), buyers, _ADS * np.exp(own[:, _PLAYS])
