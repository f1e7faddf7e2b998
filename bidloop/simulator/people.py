"""Users who are seen again and again: lasting tastes, passing interests, and fatigue."""

import numpy as np
import polars as pl
from numpy.random import Generator

from bidloop.simulator.delays import DAY, Array
from bidloop.simulator.effects import CLICK, CONVERSION, draw_effects
from bidloop.simulator.world import World

_KINDS_OF_TASTE = 3
"""Verticals share these, so that who likes one tends to like its neighbours."""
_WHIM_LASTS = 1.5 * DAY
_FATIGUE_HALF_LIFE = 2 * DAY
_FAN_LIKING = 1.2
_IN_CONVERSIONS = 0.5


class People:
    def __init__(self, world: World, seed: int) -> None:
        rng = np.random.default_rng([seed, 3])
        self._world = world
        visits = rng.lognormal(0, 1, world.users)
        self._edges = np.cumsum(visits / visits.sum())[:-1]
        self._own = world.taste * draw_effects(rng, world.users, 0.7, 0.7, 0.5, 0)
        self._tastes = rng.standard_normal((world.users, _KINDS_OF_TASTE), np.float32)
        appeals = rng.standard_normal((world.verticals, _KINDS_OF_TASTE))
        self._appeals = world.taste * appeals / np.linalg.norm(appeals, axis=1, keepdims=True)
        self._phases = rng.random(world.users)
        self._whims = rng.integers(world.verticals, size=1_000_003)
        self.is_fan = rng.random(world.users) < world.fans
        self._seen = pl.DataFrame(schema={"pair": pl.Int64, "earlier": pl.Float64})

    def draw(self, time: Array, verticals: Array, rng: Generator) -> tuple[Array, Array]:
        """Who sees each ad, and what that adds to its scores."""
        users = np.searchsorted(self._edges, rng.random(len(time)))
        spell = (time / _WHIM_LASTS + self._phases[users]).astype(np.int64)
        whims = self._whims[(users * 401 + spell) % len(self._whims)]
        liking = (self._tastes[users] * self._appeals[verticals]).sum(axis=1)
        liking += self._world.whim * (whims == verticals)
        liking += _FAN_LIKING * (self.is_fan[users] & (verticals < 2))
        return users, self._own[users] + _as_effects(liking)

    def tire(self, time: Array, users: Array, campaigns: Array) -> Array:
        """What earlier views of the same campaign take away. Call it in order of time."""
        weight = np.exp2(time / _FATIGUE_HALF_LIFE)
        views = pl.DataFrame({"pair": users << 32 | campaigns, "weight": weight})
        views = views.join(self._seen, on="pair", how="left", maintain_order="left").fill_null(0)
        views = views.with_columns(
            total=pl.col("weight").cum_sum().over("pair") + pl.col("earlier")
        )
        latest = pl.concat([self._seen, views.select("pair", earlier="total")])
        self._seen = latest.unique("pair", keep="last").filter(pl.col("earlier") > weight[-1] / 1e3)
        return _as_effects(-self._world.fatigue * np.log2(views["total"].to_numpy() / weight))


def _as_effects(log_odds: Array) -> Array:
    effects = np.zeros((len(log_odds), 4), np.float32)
    effects[:, CLICK], effects[:, CONVERSION] = log_odds, _IN_CONVERSIONS * log_odds
    return effects
