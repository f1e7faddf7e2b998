"""Where an ad is shown and to whom: categorical fields, one number and some tags."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from bidloop.simulator.delays import Array
from bidloop.simulator.effects import draw_effects, draw_traits

# Name, number of values, and the strength of its own effect.
_NAMED = (
    ("device", 4, 0.3),
    ("placement", 8, 0.35),
    ("country", 30, 0.25),
    ("site", 5000, 0.4),
    ("os", 6, 0.12),
    ("exchange", 5, 0.12),
    ("browser", 12, 0.08),
    ("city", 2000, 0.08),
)
_FURTHER_SIZES = (3, 20, 100, 10, 1000, 50, 100_000, 7, 300, 20_000, 15, 40)
_TARGETED = {"country": 0.4, "site": 0.2}
"""The share of a campaign's traffic that goes to its own favourites in these fields."""

FEWEST_FIELDS = 4
USUAL_FIELDS = len(_NAMED)
NUMBER = "days_since_visit"
TAGS = "interests"
TAG_GROUPS, TAGS_PER_GROUP = 4, 15


@dataclass(frozen=True)
class ContextField:
    """A categorical field whose k-th value has a share of traffic of about 1 / k."""

    name: str
    effects: Array
    traits: Array

    def names(self) -> list[str]:
        return [f"{self.name}-{code}" for code in range(len(self.effects))]

    def draw(self, favourite: Array, rng: Generator) -> Array:
        size = len(self.effects)
        codes = _zipf(rng, size, len(favourite))
        if share := _TARGETED.get(self.name):
            aimed = rng.random(len(codes), np.float32) < share
            codes[aimed] = (codes[aimed] // 8 + favourite[aimed] % min(size, 200)) % size
        return codes


def draw_fields(count: int, delay_spread: float, rng: Generator) -> list[ContextField]:
    further = [
        (f"field{n}", _FURTHER_SIZES[n % len(_FURTHER_SIZES)], 0.1 * (n % 3 > 0))
        for n in range(count - len(_NAMED))
    ]
    return [
        ContextField(
            name,
            strength * draw_effects(rng, size, 1.0, 0.8, 0.3, 0.7 * delay_spread),
            draw_traits(rng, np.log1p(1 / np.arange(1, size + 1))),
        )
        for name, size, strength in [*_NAMED, *further][:count]
    ]


class Visitors:
    """The number and the tags."""

    def __init__(self, rng: Generator) -> None:
        self._recency = np.array([0.5, 0.8, 0.1, 0.2], np.float32)
        self._tags = draw_effects(rng, TAG_GROUPS * TAGS_PER_GROUP + 1, 0.15, 0.15, 0.05, 0)
        self._tags[-1] = 0

    def draw(self, count: int, rng: Generator) -> tuple[Array, Array, Array]:
        """Days since the last visit (NaN for a stranger), tags (−1 for none) and their effects."""
        days = rng.lognormal(1.5, 1.3, count).round(2).astype(np.float32)
        days[rng.random(count) < 0.3] = np.nan
        effects = np.nan_to_num(1 / (1 + days / 3))[:, None] * self._recency
        tags = np.full((TAG_GROUPS, count), -1)
        for group, codes in enumerate(tags):
            has = rng.random(count, np.float32) < 0.5
            codes[has] = group * TAGS_PER_GROUP + _zipf(rng, TAGS_PER_GROUP, int(has.sum()))
            effects += self._tags.take(codes, 0)
        return days, tags, effects


def _zipf(rng: Generator, size: int, count: int) -> Array:
    ranks = np.exp(rng.random(count, np.float32) * np.float32(np.log(size + 1)))
    return np.asarray(np.minimum(ranks.astype(np.int32), size) - 1)
