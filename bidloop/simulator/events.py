"""Auctions played out into the rows of the three logs and of the truth.

Times in these frames are epoch milliseconds.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.random import Generator

from bidloop.simulator.contexts import NUMBER, TAG_GROUPS, TAGS, TAGS_PER_GROUP
from bidloop.simulator.delays import HOUR, MINUTE, Array
from bidloop.simulator.effects import sigmoid
from bidloop.simulator.market import Auctions, Market
from bidloop.simulator.world import START


@dataclass(frozen=True)
class SimulatedEvents:
    impressions: pl.DataFrame
    clicks: pl.DataFrame
    conversions: pl.DataFrame
    """With `advertiser`, which decides whom an outage hits and is not logged."""
    truth: pl.DataFrame


def to_millis(seconds: Array) -> Array:
    return START // 1000 + (seconds * 1000).astype(np.int64)


class Player:
    def __init__(self, market: Market, seed: int) -> None:
        self._market = market
        names = market.campaigns.names() | {field.name: field.names() for field in market.fields}
        self._names = {name: pl.Series(name, values) for name, values in names.items()}
        self._tags = pl.Series([*(f"tag-{n}" for n in range(TAG_GROUPS * TAGS_PER_GROUP)), None])
        rng = np.random.default_rng([seed, 1])
        self._first_id = rng.integers(1 << 62, dtype=np.uint64)
        self._blind_spots = rng.standard_normal((2, len(names["campaign"])))

    def play(self, auctions: Auctions, first: int, rng: Generator) -> SimulatedEvents:
        """`first` is the position of the first of these auctions in the whole log."""
        click_rng, order_rng, price_rng, incumbent_rng = rng.spawn(4)
        count = len(auctions.time)
        ids = self._ids(first, count)
        impressions = pl.DataFrame({"id": ids, "time": to_millis(auctions.time)}).with_columns(
            *self._features(auctions),
            *self._incumbent(auctions, incumbent_rng),
            price=(0.01 * auctions.p_click**0.5 * price_rng.lognormal(0, 0.5, count)).round(6),
        )

        luck = click_rng.random(count)
        clicked = luck < auctions.p_click
        rows = np.flatnonzero(clicked)
        stray = np.flatnonzero(
            ~clicked & (luck < auctions.p_click * (1 + self._market.world.stray_clicks))
        )
        wait = np.minimum(click_rng.lognormal(np.log(12), 1.0, len(rows)), 5 * MINUTE)
        click_time = auctions.time[rows] + wait
        stray_time = auctions.time[stray] + click_rng.uniform(15 * MINUTE, HOUR, len(stray))
        clicks = pl.DataFrame(
            {
                "id": ids[np.append(rows, stray)],
                "time": to_millis(np.append(click_time, stray_time)),
            }
        )

        market, buyers = self._market, auctions.buyers.take(rows)
        if market.apps:
            _, click, delay = market.orders.draw_firsts(buyers, order_rng)
            installs = pl.DataFrame({"auction": rows[click], "delay": wait[click] + delay})
            orders = market.apps.draw(auctions, clicked, installs, order_rng)
            auction = orders["auction"].to_numpy()
            times = auctions.time[auction] + orders["delay"].to_numpy()
            bought = rows[click[delay <= market.orders.window]]
            outcomes = market.apps.expect(auctions)
        else:
            orders = market.orders.draw(buyers, order_rng)
            click, delay = orders["click"].to_numpy(), orders["delay"].to_numpy()
            auction, times = rows[click], click_time[click] + delay
            counted = (orders["event"] == "purchase").to_numpy() & (delay <= market.orders.window)
            bought, paid = auction[counted], orders["value"].to_numpy()[counted]
            outcomes = {"revenue": np.bincount(bought, paid, count).astype(np.float64)}
        conversions = pl.DataFrame(
            {
                "id": ids[auction],
                "time": to_millis(times),
                "event_id": f"order-{first}-" + pl.Series(np.arange(len(times))).cast(pl.String),
                "event": orders["event"],
                "value": orders["value"],
                "advertiser": impressions["advertiser"][auction],
            }
        )
        launch = self._market.campaigns.launch[auctions.codes["campaign"]]
        truth = (
            impressions.select("id", "time", "campaign", "advertiser")
            .with_columns(
                launched=to_millis(launch),
                p_click=auctions.p_click,
                p_conversion=auctions.p_conversion,
                value=auctions.value,
                clicked=clicked,
                converted=np.bincount(bought, minlength=count) > 0,
            )
            .with_columns(pl.Series(name, own, nan_to_null=True) for name, own in outcomes.items())
        )
        if self._market.people and auctions.users is not None:
            users = "user-" + pl.Series("user", auctions.users).cast(pl.String)
            impressions = impressions.with_columns(user=users)
            truth = truth.with_columns(user=users, fan=self._market.people.is_fan[auctions.users])
        if not (market.world.named_events or market.apps):
            conversions = conversions.drop("event")
        return SimulatedEvents(impressions, clicks, conversions, truth)

    def _ids(self, first: int, count: int) -> pl.Series:
        # Each step can be undone, so no two auctions share an id, and ids say nothing of time.
        mixed = (np.arange(first, first + count, dtype=np.uint64) + self._first_id) * np.uint64(
            0x9E3779B97F4A7C15
        )
        return "a" + pl.Series(mixed ^ (mixed >> np.uint64(29))).cast(pl.String)

    def _features(self, auctions: Auctions) -> list[pl.Series | pl.Expr]:
        columns: list[pl.Series | pl.Expr] = [
            self._names[name].gather(codes) for name, codes in auctions.codes.items()
        ]
        if auctions.number is not None and auctions.tags is not None:
            tags = [pl.lit(self._tags.gather(codes)) for codes in auctions.tags]
            columns.append(pl.Series(NUMBER, auctions.number, nan_to_null=True))
            columns.append(pl.concat_str(tags, separator=",", ignore_nulls=True).alias(TAGS))
        return columns

    def _incumbent(self, auctions: Auctions, rng: Generator) -> list[pl.Series]:
        """Half of the error's variance is the same for all of a campaign's auctions."""
        noise = self._market.world.incumbent_noise
        if noise is None:
            return []
        columns = []
        truths = {"p_click": auctions.p_click, "p_conversion": auctions.p_conversion}
        for (name, truth), blind_spot in zip(truths.items(), self._blind_spots, strict=True):
            error = blind_spot[auctions.codes["campaign"]] + rng.standard_normal(len(truth))
            guess = sigmoid(np.log(truth / (1 - truth)) + noise * error / 2**0.5)
            columns.append(pl.Series(f"incumbent_{name}", guess, pl.Float32))
        return columns
