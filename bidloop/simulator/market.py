"""Auctions, with the true chance and worth of what may follow each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from bidloop.simulator.apps import Apps
from bidloop.simulator.campaigns import LEVELS, Campaigns
from bidloop.simulator.contexts import USUAL_FIELDS, Visitors, draw_fields
from bidloop.simulator.delays import DAY, HOUR, Array
from bidloop.simulator.effects import (
    CLICK,
    CONVERSION,
    HASTE,
    TRAITS,
    VALUE,
    draw_effects,
    draw_wander,
    sigmoid,
)
from bidloop.simulator.orders import Buyers, Orders
from bidloop.simulator.people import People
from bidloop.simulator.world import World
from bidloop_contract.errors import InputError

_PAIRS = (
    ("campaign", "device"),
    ("campaign", "placement"),
    ("vertical", "site"),
    ("advertiser", "country"),
    ("device", "placement"),
)
_TRIPLES = (
    ("vertical", "device", "placement"),
    ("device", "placement", "country"),
    ("advertiser", "device", "country"),
)
_QUIRK_SHARE = 0.25
"""The share of the two-way variance that belongs to a pair alone, and no trait explains."""
_QUIRKS = 65_521
_CONVERSION_INTERACTIONS = 0.7
_PILOT = 50_000


@dataclass(frozen=True)
class Auctions:
    time: Array
    """Seconds since the log began."""
    codes: dict[str, Array]
    number: Array | None
    tags: Array | None
    users: Array | None
    buyers: Buyers
    p_click: Array
    p_conversion: Array
    """Given a click, and within the window."""
    value: Array
    """The expected net revenue within the window, given a conversion in it."""


class Market:
    """A world's random effects, fixed by the seed. `fields` is as in `simulate`."""

    def __init__(self, world: World, days: float, fields: int | None, seed: int) -> None:
        rngs = np.random.default_rng([seed, 0]).spawn(5)
        self.world, self.seconds = world, days * DAY
        self.campaigns = Campaigns(world, self.seconds, rngs[0])
        count = USUAL_FIELDS if fields is None else fields - len(LEVELS)
        self.fields = draw_fields(count, world.delay_spread, rngs[1])
        self.visitors = Visitors(rngs[2]) if fields is None else None
        self.people = People(world, seed) if world.users else None
        self.orders = Orders(world)
        self._traits = self.campaigns.traits | {field.name: field.traits for field in self.fields}

        rng = rngs[3]
        self._quirks = draw_effects(rng, _QUIRKS, 1, 1, 0, 0)[:, :2].copy()
        self._site_moods = draw_effects(rng, len(self._traits["site"]), 1, 1, 0, 0)
        hours = np.arange(int(self.seconds / HOUR) + 1)
        self._site_tide = world.drift / 2 * draw_wander(rng, len(hours))
        self._hourly = world.drift / 2 * draw_wander(rng, len(hours))
        self._hourly[:, CLICK] += 0.1 * np.cos((hours - 21) * np.pi / 12)
        self._hourly[:, CONVERSION] += 0.12 * np.cos((hours - 18) * np.pi / 12)
        self._hourly[:, CONVERSION] += 0.1 * (hours // 24 % 7 >= 5)

        self._clock = np.linspace(0, self.seconds, 4 * len(hours) + 1)
        busy = 1 + 0.45 * np.cos((self._clock / HOUR - 17) * np.pi / 12)
        self._traffic = (np.cumsum(busy) - busy[0]) / (busy.sum() - busy[0])
        self._base = np.zeros(4, np.float32)
        self._meet_base_rates(rngs[4])
        self.apps = None
        if world.payers:
            rng, names = np.random.default_rng([seed, 3]), self.campaigns.names()
            sizes = {name: len(own) for name, own in names.items()}
            self.apps = Apps(world, sizes | {f.name: len(f.effects) for f in self.fields}, rng)
            self.apps.meet_base_rates(
                self._auctions(np.sort(self.time_at(rng.random(_PILOT))), rng)
            )

    def time_at(self, share: Array) -> Array:
        """When this share of the log's traffic has passed. Evenings are busiest."""
        return np.asarray(np.interp(share, self._traffic, self._clock))

    def draw(self, time: Array, rng: Generator) -> Auctions:
        return self._auctions(time, rng, self.people)

    def _auctions(self, time: Array, rng: Generator, people: People | None = None) -> Auctions:
        codes, number, tags, scores = self._draw_scores(time, rng)
        users = None
        if people:
            users, effects = people.draw(time, codes["vertical"], rng)
            scores += effects + people.tire(time, users, codes["campaign"])
        buyers = self._buyers(time, codes, scores + self._base)
        p_click, expected = (
            sigmoid(scores[:, CLICK] + self._base[CLICK]),
            self.orders.expect(buyers),
        )
        return Auctions(time, codes, number, tags, users, buyers, p_click, *expected)

    def _draw_scores(
        self, time: Array, rng: Generator
    ) -> tuple[dict[str, Array], Array | None, Array | None, Array]:
        codes, scores = self.campaigns.draw(time, rng)
        favourite = self.campaigns.favourite[codes["campaign"]]
        for field in self.fields:
            codes[field.name] = field.draw(favourite, rng)
            scores += field.effects.take(codes[field.name], 0)
        number = tags = None
        if self.visitors:
            number, tags, effects = self.visitors.draw(len(time), rng)
            scores += effects
        hour = (time / HOUR).astype(np.int64)
        scores += self._hourly.take(hour, 0)
        scores += self._site_tide.take(hour, 0) * self._site_moods.take(codes["site"], 0)
        interactions = self._interactions(codes)
        scores[:, CLICK] += interactions[:, CLICK]
        scores[:, CONVERSION] += _CONVERSION_INTERACTIONS * interactions[:, CONVERSION]
        return codes, number, tags, scores

    def _interactions(self, codes: dict[str, Array]) -> Array:
        names = {name for group in (*_PAIRS, *_TRIPLES) for name in group}
        traits = {name: self._traits[name].take(codes[name], 0) for name in names}
        pairs = sum(np.einsum("nht,nht->nh", traits[a], traits[b]) for a, b in _PAIRS)
        quirks = sum(
            self._quirks.take((codes[a] * np.int64(7919) + codes[b] + 9973 * n) % _QUIRKS, 0)
            for n, (a, b) in enumerate(_PAIRS)
        )
        triples = sum(
            np.einsum("nht,nht->nh", traits[a] * traits[b], traits[c]) for a, b, c in _TRIPLES
        )
        two_way = ((1 - _QUIRK_SHARE) / TRAITS) ** 0.5 * pairs + _QUIRK_SHARE**0.5 * quirks
        return np.asarray(
            self.world.two_way / len(_PAIRS) ** 0.5 * two_way
            + self.world.three_way / (len(_TRIPLES) * TRAITS) ** 0.5 * triples
        )

    def _buyers(self, time: Array, codes: dict[str, Array], scores: Array) -> Buyers:
        return Buyers(
            p_ever=sigmoid(scores[:, CONVERSION]),
            haste=scores[:, HASTE].astype(np.float64),
            after_jump=time >= self.seconds / 2,
            basket=np.exp(scores[:, VALUE].astype(np.float64)),
            repeats=self.campaigns.repeat_orders[codes["campaign"]],
        )

    def _meet_base_rates(self, rng: Generator) -> None:
        """Set the intercepts so that a sample of the whole log has the world's rates."""
        world, time = self.world, self.time_at(rng.random(_PILOT))
        codes, _, _, scores = self._draw_scores(time, rng)
        if self.people:
            scores += self.people.draw(time, codes["vertical"], rng)[1]
        self._base[HASTE] = -scores[:, HASTE].mean()
        self._base[CLICK], p_click = _solve(scores[:, CLICK], np.mean, world.click_rate)
        buyers = self._buyers(time, codes, scores + self._base)
        p_conversion, value = self.orders.expect(buyers)
        in_window = p_conversion / buyers.p_ever * p_click / p_click.sum()
        if world.conversion_rate > 0.95 * in_window.sum():
            raise InputError(
                f"Only {in_window.sum():.0%} of this world's orders come within its window, so "
                f"{world.conversion_rate:.0%} of clicks cannot convert. Lower conversion_rate."
            )
        self._base[CONVERSION], p_ever = _solve(
            scores[:, CONVERSION], lambda p: (p * in_window).sum(), world.conversion_rate
        )
        mean_value = np.average(value, weights=p_ever * in_window)
        self._base[VALUE] = np.log(world.order_value / mean_value)


def _solve(scores: Array, rate: Callable[[Array], float], target: float) -> tuple[float, Array]:
    """The intercept at which the probabilities give the target rate, and those probabilities."""
    low, high = -40.0, 40.0
    for _ in range(20):
        middle = (low + high) / 2
        probabilities = sigmoid(scores + middle)
        low, high = (middle, high) if rate(probabilities) < target else (low, middle)
    return middle, probabilities
