"""What a click leads to: first orders, repeats and refunds, drawn and in expectation."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.random import Generator

from bidloop.simulator.delays import DAY, HOUR, Array, DelayDistribution
from bidloop.simulator.world import World
from bidloop_contract.durations import SECOND, parse_duration

_GAP = 2 * DAY
"""The mean time from a first order to a repeat, and from any order to its refund."""
_SIZE_SPREAD = 0.7
_HUGE = 1000
_HASTES = np.linspace(-10, 10, 81)


@dataclass(frozen=True)
class Buyers:
    """How the person behind each auction would shop after clicking."""

    p_ever: Array
    haste: Array
    after_jump: Array
    basket: Array
    """The mean size of an immediate order."""
    repeats: Array

    def take(self, rows: Array) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})


class Orders:
    def __init__(self, world: World) -> None:
        self._world = world
        self.window = parse_duration(world.conversion_window) / SECOND
        self._delays = (
            DelayDistribution(world.delay),
            DelayDistribution(world.delay, world.delay_jump),
        )
        self._worth = [self._tabulate_worth(delays) for delays in self._delays]

    def expect(self, buyers: Buyers) -> tuple[Array, Array]:
        """The chance of an order within the window, and the net revenue there if one comes."""
        chance, worth = np.empty((2, len(buyers.haste)))
        for jumped, (first, repeat) in enumerate(self._worth):
            rows = buyers.after_jump == jumped
            haste = buyers.haste[rows]
            chance[rows] = self._delays[jumped].share_by(self.window, haste)
            worth[rows] = np.interp(haste, _HASTES, first)
            worth[rows] += buyers.repeats[rows] * np.interp(haste, _HASTES, repeat)
        return buyers.p_ever * chance, buyers.basket * worth

    def draw_firsts(self, buyers: Buyers, rng: Generator) -> tuple[Array, Array, Array]:
        """Each click's luck, the positions of those that ever convert, and their delays."""
        luck = rng.random(len(buyers.p_ever))
        first = np.flatnonzero(luck < buyers.p_ever)
        return luck, first, self._draw_delays(buyers.take(first), rng)

    def draw(self, buyers: Buyers, rng: Generator) -> pl.DataFrame:
        """What these clicks lead to: `click` (its position), `delay`, `event` and `value`."""
        luck, first, first_delay = self.draw_firsts(buyers, rng)
        again = np.repeat(np.arange(len(first)), rng.poisson(buyers.repeats[first]))
        click = np.concatenate([first, first[again]])
        delay = np.concatenate(
            [first_delay, first_delay[again] + rng.exponential(_GAP, len(again))]
        )

        value = buyers.basket[click] * self._premium(np.append(first_delay, first_delay[again]))
        value *= rng.lognormal(-(_SIZE_SPREAD**2) / 2, _SIZE_SPREAD, len(click))
        value[rng.random(len(click)) < self._world.huge_orders] *= _HUGE
        value = np.maximum(value.round(2), 0.01)
        back = rng.random(len(click)) < self._world.refunds
        refund_delay = delay[back] + rng.exponential(_GAP, int(back.sum()))
        events = [
            order_events("purchase", click, delay, value),
            order_events("purchase", click[back], refund_delay, -value[back]),
        ]
        if self._world.named_events:
            idle = np.flatnonzero((luck >= buyers.p_ever) & (luck < 2 * buyers.p_ever))
            before = np.append(first_delay, self._draw_delays(buyers.take(idle), rng))
            delay = np.minimum(before, HOUR) * rng.random(len(before))
            events.append(order_events("install", np.append(first, idle), delay, delay * np.nan))
        return pl.concat(events)

    def _draw_delays(self, buyers: Buyers, rng: Generator) -> Array:
        share = rng.random(len(buyers.haste))
        before, after = (delays.quantile(share, buyers.haste) for delays in self._delays)
        return np.where(buyers.after_jump, after, before)

    def _premium(self, delay: Array) -> Array:
        return 1 + self._world.late_premium * delay / (delay + 12 * HOUR)

    def _tabulate_worth(self, delays: DelayDistribution) -> tuple[Array, Array]:
        """By haste, in baskets: what a first order nets within the window, and what a repeat does.

        With time t left after the first order, a repeat or a refund is inside the window if one
        exponential gap is under t, and a repeat's refund if the sum of two is.
        """
        haste = _HASTES[:, None]
        shares = (np.arange(1000) + 0.5) / 1000 * delays.share_by(self.window, haste)
        delay = delays.quantile(shares, haste)
        left = np.maximum(self.window - delay, 0) / _GAP
        one_gap = 1 - np.exp(-left)
        two_gaps = one_gap - left * np.exp(-left)
        size = self._premium(delay) * (1 + self._world.huge_orders * (_HUGE - 1))
        refunds = self._world.refunds
        return (size * (1 - refunds * one_gap)).mean(1), (
            size * (one_gap - refunds * two_gaps)
        ).mean(1)


def order_events(event: str, click: Array, delay: Array, value: Array) -> pl.DataFrame:
    return pl.DataFrame({"click": click, "delay": delay, "value": value}).with_columns(
        pl.col("value").fill_nan(None), event=pl.lit(event)
    )
