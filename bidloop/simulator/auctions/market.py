"""Who advertises, where ads can be shown, and what each ad would truly bring there."""

from dataclasses import dataclass
from datetime import timedelta
from itertools import product
from typing import Literal

import numpy as np

from bidloop.simulator.world import START, DelayShape
from bidloop_contract.arrays import Array
from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.config.goals import Goal
from bidloop_contract.durations import to_datetime
from bidloop_contract.models.outputs import P_CLICK, P_CONVERSION, P_VIEW_CONVERSION, VALUE

SEGMENTS = ("new", "browser", "lapsed", "loyal")
CONTEXT = {
    "publisher": tuple(f"publisher-{number}" for number in range(20)),
    "placement": ("banner", "native"),
    "device": ("phone", "tablet", "desktop"),
    "segment": SEGMENTS,
}
FEATURES = ("creative", "advertiser", *CONTEXT)
OUTPUTS = (P_CLICK, P_CONVERSION, VALUE, P_VIEW_CONVERSION)
CREATIVES = 3
ORDER_VALUE = 8.0

_BAIT = np.log([2.5, 0.2])  # on the odds of a click, and of an order after it
_SEGMENT_ORDERS = np.array([-0.5, -0.1, 0.0, 0.6])
_NARROW = {"device": ("tablet",), "segment": ("lapsed",), "placement": ("native",)}
_TRAITS = 3
_CAMPAIGN_DAYS, _MEMORY_HOURS, _SHOCKS_A_DAY = 14, 96, 0.02


@dataclass(frozen=True)
class Fault:
    """Something that goes wrong for the campaigns of one budget, from `day` on.

    Examples
    --------
    >>> MarketSettings(faults=(Fault("off_goal", slot=0, day=3),)).faults[0].day
    3
    """

    kind: Literal["off_goal", "under_delivering", "worn_out_creative", "wasteful_publisher"]
    slot: int
    day: int = 0
    subject: str = ""
    """The creative that wears out, or the publisher that is wasteful."""


@dataclass(frozen=True)
class MarketSettings:
    """The size and the nature of an auction market.

    Parameters
    ----------
    days, visits_a_day, users
        How long it runs, how much traffic it has, and from how many people.
    lot
        The page views of one visit, which one auction sells together.
    slots
        How many campaigns run at a time. Each slot has one budget.
    budget, target_cpa
        All budgets, as a share of all page views at a typical price, and the goal.
    click_rate, conversion_rate
        The averages.
    conversion_days
        The conversion window.
    delay
        The shape of the delays within it, as in a `World`.
    two_way, drift, tide
        The strength of effects between two fields, of the change in a campaign's rates, and of
        that in the whole market's and each publisher's.
    turnover
        Whether campaigns end and new ones take their slots.
    anyway
        For each segment of users, the share of its conversions that would have come without ads.
    faults
        What goes wrong, for findings to find.
    payers, view_through
        With `payers`, a conversion is an app's install and this share of them go on to purchase.
        The slots buy installs, purchases and revenue in turn. About `view_through` of the installs
        follow a view with no click.

    Examples
    --------
    >>> MarketSettings(days=2, slots=3).lot
    240
    """

    days: int = 8
    visits_a_day: int = 2000
    lot: int = 240
    users: int = 3000
    slots: int = 6
    budget: float = 0.3
    target_cpa: float = 2.0
    click_rate: float = 0.05
    conversion_rate: float = 0.10
    conversion_days: int = 3
    two_way: float = 0.4
    drift: float = 0.15
    turnover: bool = True
    anyway: tuple[float, float, float, float] = (0, 0, 0, 0)
    faults: tuple[Fault, ...] = ()
    payers: float = 0
    view_through: float = 0
    delay: DelayShape = "retail"
    tide: float = 0

    def __post_init__(self) -> None:
        counts = self.days, self.visits_a_day, self.lot, self.users, self.slots
        if min(*counts, self.conversion_days) < 1 or not min(self.budget, self.target_cpa) > 0:
            raise ValueError("a market's counts, budget and target must be above 0")
        if not all(0 <= share <= 1 for share in self.anyway):
            raise ValueError("anyway holds a share from 0 to 1 for each segment")
        if not (0 <= self.payers < 1 and 0 <= self.view_through < 1):
            raise ValueError("payers and view_through are shares, from 0 to under 1")

    @property
    def typical_price(self) -> float:
        return 0.175 * self.click_rate * self.conversion_rate * ORDER_VALUE


class Market:
    """Campaigns, contexts and their true rates. Ads are numbered by campaign and creative.

    Parameters
    ----------
    settings
        Its size and nature.
    seed
        The same seed gives the same market, visits and luck.

    Examples
    --------
    >>> market = Market(MarketSettings(slots=2, turnover=False), seed=1)
    >>> len(market.campaigns), len(market.ads)
    (2, 6)
    """

    def __init__(self, settings: MarketSettings, seed: int) -> None:
        self.settings, self.seed = settings, seed
        self._random = np.random.default_rng([seed, 0])
        self.campaigns: list[Campaign] = []
        self._slots: list[int] = []
        for slot in range(settings.slots):
            self._fill(slot)
        self.ads = [ad for campaign in self.campaigns for ad in campaign.ads()]
        self.contexts = [dict(zip(CONTEXT, row, strict=True)) for row in product(*CONTEXT.values())]
        self.codes = dict(zip(CONTEXT, np.indices(_shape()).reshape(len(CONTEXT), -1), strict=True))
        self.owners = np.arange(len(self.ads)) // CREATIVES
        self.haste = self._random.normal(0, 0.5, len(self.campaigns))
        rates = np.array([settings.click_rate, settings.conversion_rate])
        base = np.array([*np.log(rates / (1 - rates)), np.log(ORDER_VALUE)])
        effects = np.array([self._effects(scale) for scale in (1, 1, 0.5)])
        self._scores = base[:, None, None] + effects
        self._scores[1] += _SEGMENT_ORDERS[self.codes["segment"], None]
        self._scores[:2] += _BAIT[:, None, None] * self._bait()
        self._wander = self._wandering(len(self.campaigns), settings.drift)
        self.app = self._app() if settings.payers else None
        """[2, contexts, ads]: the chance that a view installs, and that an install purchases."""
        tides = self._wandering(1 + len(CONTEXT["publisher"]), settings.tide)
        self._tides = tides[:, :, :1] + tides[:, :, 1:]

    def rates(self, hour: int, *, healthy: bool = False) -> Array:
        """[3, contexts, ads]: the true p_click, p_conversion and value in this hour."""
        scores = self._scores.copy()
        scores[:2] += self._wander[hour][:, None, self.owners]
        scores[:2] += self._tides[hour][:, self.codes["publisher"], None]
        odds = np.exp(scores)
        for fault in () if healthy else self.settings.faults:
            if (days := hour / 24 - fault.day) >= 0:
                self._spoil(odds, fault, days)
        odds[:2] /= 1 + odds[:2]
        rates: Array = odds
        return rates

    def goals(self, *, views: bool = True) -> dict[str, Goal]:
        """The [goals] of an app market."""
        install = {"window": "1d", "view_window": "1d" if views else None}
        purchase = {"after": "install", "window": f"{self.settings.conversion_days}d"}
        tables = {"install": install, "purchase": purchase} if self.settings.payers else {}
        return {name: Goal.model_validate(table) for name, table in tables.items()}

    def outputs(self, rates: Array) -> Array:
        """What a version should predict at these rates: each ad's plain outputs, in `OUTPUTS`."""
        if self.app is None:
            return rates
        (p_click, p_install, value), (p_view, p_purchase) = rates, self.app
        purchases = np.array([c.goal == "purchase" for c in self.campaigns])[self.owners]
        step = np.where(purchases, p_purchase, 1)
        worth = value / self.settings.payers * np.where(purchases, 1, p_purchase)
        return np.array([p_click, p_install * step, worth, p_view * step])

    def appeal(self) -> Array:
        """[2, contexts]: to the typical ad, the log of the relative click rate and order rate."""
        means = self._scores[:2].mean(axis=2).cumsum(axis=0)
        centred: Array = means - means.mean(axis=1, keepdims=True)
        return centred

    def _fill(self, slot: int) -> None:
        """One budget pays for one campaign after another."""
        settings, day = self.settings, 0
        budget = settings.budget * settings.visits_a_day * settings.lot * settings.typical_price
        starved = any((f.kind, f.slot) == ("under_delivering", slot) for f in settings.faults)
        while day < settings.days:
            life = 2 + int(self._random.exponential(_CAMPAIGN_DAYS - 2))
            life, name = life if settings.turnover else settings.days, f"campaign-{slot}-{day}"
            first, last = (to_datetime(START).date() + timedelta(d) for d in (day, day + life - 1))
            by_roas, target, goal = slot % 2, settings.target_cpa, None
            if settings.payers:
                by_roas, goal = slot % 3 == 2, "purchase" if slot % 3 else "install"
                target /= settings.payers if slot % 3 else 1
            campaign = Campaign(
                name=name,
                advertiser=f"advertiser-{slot}",
                goal=goal,
                target_cpa=None if by_roas else target,
                target_roas=ORDER_VALUE / settings.target_cpa if by_roas else None,
                daily_budget=budget / settings.slots,
                first_day=first,
                last_day=last,
                creatives=tuple(f"{name}-{letter}" for letter in "abc"),
                targeting=_NARROW if starved else {},
                frequency_cap=2,
            )
            self.campaigns.append(campaign)
            self._slots.append(slot)
            day += life

    def _app(self) -> Array:
        """Both have effects of their own, so what is clicked is not what is seen or paid for."""
        settings = self.settings
        by_click = settings.click_rate * settings.conversion_rate
        views = by_click * settings.view_through / (1 - settings.view_through)
        odds = np.exp([self._effects(scale) for scale in (1, 0.7)])
        odds *= np.array([views, settings.payers])[:, None, None] / odds.mean((1, 2), keepdims=True)
        chances: Array = odds / (1 + odds)
        return chances

    def _effects(self, scale: float) -> Array:
        """[contexts, ads]: each field's own effect, and those of pairs of fields."""
        normal, slots = self._random.normal, np.array(self._slots)[self.owners]
        of_ads = normal(0, 0.2, self.settings.slots)[slots] + normal(0, 0.25, len(self.ads))
        of_ads += normal(0, 0.2, len(self.campaigns))[self.owners]
        spreads = zip(CONTEXT, _shape(), (0.35, 0.2, 0.2, 0.1), strict=True)
        of_contexts = sum(normal(0, sd, size)[self.codes[name]] for name, size, sd in spreads)
        pairs = self._pair("segment", self.owners) + self._pair("publisher", slots)
        pairs += self._pair("placement", np.arange(len(self.ads)))
        strength = self.settings.two_way / np.sqrt(3)
        effects: Array = scale * (np.add.outer(of_contexts, of_ads) + strength * pairs)
        return effects

    def _pair(self, field: str, groups: Array) -> Array:
        """Three quarters of its variance come from hidden traits, the rest from each pair alone."""
        normal, sizes = self._random.standard_normal, (len(CONTEXT[field]), groups.max() + 1)
        shared = normal((sizes[0], _TRAITS)) @ normal((_TRAITS, sizes[1])) / np.sqrt(_TRAITS)
        table: Array = np.sqrt(0.75) * shared + 0.5 * normal(sizes)
        spread: Array = table[np.ix_(self.codes[field], groups)]
        return spread

    def _bait(self) -> Array:
        """Half of the campaigns have a click-bait creative, and two publishers trick clicks."""
        baited = self._random.random(len(self.campaigns)) < 0.5
        ads = baited[self.owners] & (np.arange(len(self.ads)) % CREATIVES == CREATIVES - 1)
        bait: Array = np.isin(self.codes["publisher"], [4, 11])[:, None] | ads
        return bait

    def _wandering(self, count: int, strength: float) -> Array:
        """[hours, 2, count]: a drift that forgets its past, and jumps that last."""
        shape = 24 * self.settings.days, 2, count
        kept, steps = np.exp(-1 / _MEMORY_HOURS), self._random.normal(0, strength, shape)
        for hour in range(1, len(steps)):
            steps[hour] = kept * steps[hour - 1] + np.sqrt(1 - kept**2) * steps[hour]
        jumps = self._random.normal(0, 3 * strength, shape)
        jumps *= self._random.random(shape) < _SHOCKS_A_DAY / 24
        wander: Array = steps + jumps.cumsum(axis=0)
        return wander

    def _spoil(self, odds: Array, fault: Fault, days: float) -> None:
        ads = np.flatnonzero(np.array(self._slots)[self.owners] == fault.slot)
        if fault.kind == "off_goal":  # a broken landing page
            odds[1][:, ads] *= 0.2
        elif fault.kind == "worn_out_creative":
            odds[0][:, [ad["creative"] == fault.subject for ad in self.ads]] *= max(0.85**days, 0.2)
        elif fault.kind == "wasteful_publisher":  # it sends clicks that never buy
            there = [context["publisher"] == fault.subject for context in self.contexts]
            odds[1][np.ix_(np.flatnonzero(there), ads)] *= 0.05


def _shape() -> tuple[int, ...]:
    return tuple(len(values) for values in CONTEXT.values())
