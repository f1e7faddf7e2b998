"""Who is buying: verticals, their advertisers, their campaigns and their creatives."""

import numpy as np
from numpy.random import Generator

from bidloop.simulator.delays import DAY, HOUR, Array
from bidloop.simulator.effects import draw_effects, draw_traits, draw_wander
from bidloop.simulator.world import World

LEVELS = ("campaign", "creative", "advertiser", "vertical")
_MOST_CREATIVES = 4


class Campaigns:
    """Each of `world.campaigns` budgets pays for one campaign after another."""

    def __init__(self, world: World, seconds: float, rng: Generator) -> None:
        budgets = rng.lognormal(0, 0.8, world.campaigns)
        self._budget_edges = np.cumsum(budgets / budgets.sum())[:-1]
        budget, self.launch, end = _schedule(world, seconds, rng)
        count = len(budget)
        first = np.maximum(self.launch, 0)
        self._stride = 2 * seconds
        self._starts = budget * self._stride + first
        self._by_launch = np.argsort(np.argsort(self.launch, kind="stable"))

        self._advertiser = (world.advertisers * rng.random(count) ** 1.5).astype(np.int64)
        self._vertical = rng.permutation(world.advertisers) % world.verticals
        self._creatives = rng.integers(1, _MOST_CREATIVES + 1, count)
        self.repeat_orders = world.repeat_orders * rng.gamma(3, 1 / 3, count)
        self.favourite = rng.integers(0, 1 << 30, count)
        """Decides the country and the sites that a campaign aims at."""

        haste = world.delay_spread
        self._effects = (
            draw_effects(rng, world.verticals, 0.25, 0.35, 0.35, 0.5 * haste)[self._vertical]
            + draw_effects(rng, world.advertisers, 0.3, 0.4, 0.3, 0.5 * haste)
        )[self._advertiser] + draw_effects(rng, count, 0.3, 0.35, 0.2, 0.55 * haste)
        self._creative_effects = draw_effects(rng, count * _MOST_CREATIVES, 0.2, 0.1, 0.03, 0)

        shares = budgets[budget] * (np.minimum(end, seconds) - first)
        of_advertiser = np.bincount(self._advertiser, shares, world.advertisers)
        vertical = draw_traits(rng, np.bincount(self._vertical, of_advertiser, world.verticals))
        advertiser = draw_traits(rng, of_advertiser, vertical[self._vertical])
        campaign = draw_traits(rng, shares, advertiser[self._advertiser])
        self.traits = {"vertical": vertical, "advertiser": advertiser, "campaign": campaign}

        hours = (np.minimum(end, seconds) // HOUR - first // HOUR + 1).astype(np.int64)
        self._hour_zero = np.cumsum(hours) - hours - (first // HOUR).astype(np.int64)
        self._history = _histories(world, hours, rng)

    def names(self) -> dict[str, list[str]]:
        """Each level's values, by code. Campaigns are numbered in order of launch."""
        return {
            "campaign": [f"campaign-{n}" for n in self._by_launch],
            "creative": [
                f"creative-{n}-{k}" for n in self._by_launch for k in range(_MOST_CREATIVES)
            ],
            "advertiser": [f"advertiser-{n}" for n in range(len(self._vertical))],
            "vertical": [f"vertical-{n}" for n in range(len(self.traits["vertical"]))],
        }

    def draw(self, time: Array, rng: Generator) -> tuple[dict[str, Array], Array]:
        """The buyer of an auction at each time: its codes by level, and its effects then."""
        budget = np.searchsorted(self._budget_edges, rng.random(len(time)))
        campaign = np.searchsorted(self._starts, budget * self._stride + time, "right") - 1
        chosen = (rng.random(len(time)) * self._creatives[campaign]).astype(np.int64)
        creative = campaign * _MOST_CREATIVES + chosen
        advertiser = self._advertiser[campaign]
        effects = self._effects.take(campaign, 0) + self._creative_effects.take(creative, 0)
        effects += self._history.take(self._hour_zero[campaign] + (time / HOUR).astype(int), 0)
        codes = campaign, creative, advertiser, self._vertical[advertiser]
        return dict(zip(LEVELS, codes, strict=True)), effects


def _schedule(world: World, seconds: float, rng: Generator) -> tuple[Array, Array, Array]:
    """Every campaign's budget, launch and end. The first ones are part of the way through."""
    rows = []
    for budget in range(world.campaigns):
        # The run that covers a given instant is longer than most, hence the larger shape.
        life = rng.gamma(4, world.campaign_days * DAY / 3)
        launch = -round(life * rng.random())
        while launch < seconds:
            end = max(launch + round(life), max(launch, 0) + 1)
            rows.append((budget, launch, end))
            launch, life = end, rng.gamma(3, world.campaign_days * DAY / 3)
    budgets, launches, ends = np.array(rows).T
    return budgets, launches, ends


def _histories(world: World, hours: Array, rng: Generator) -> Array:
    """The hourly drift and shocks of one campaign after another."""
    history = world.drift * draw_wander(rng, int(hours.sum()))
    ends = np.cumsum(hours)
    for hour in np.flatnonzero(rng.random(len(history)) < world.shocks / 24):
        end = ends[np.searchsorted(ends, hour, "right")]
        history[hour:end] += draw_effects(rng, 1, 0.3, 0.5, 0.1, 0)
    return history
