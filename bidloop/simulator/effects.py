"""Random effects. Each has four columns, for the four things that vary between auctions."""

import numpy as np
from numpy.random import Generator

from bidloop.simulator.delays import Array

CLICK, CONVERSION, VALUE, HASTE = range(4)
"""Log-odds of a click, log-odds of ever ordering, log of the order's size, and its haste."""

TRAITS = 4
_MEMORY_HOURS = 96


def draw_effects(
    rng: Generator, count: int, click: float, conversion: float, value: float, haste: float
) -> Array:
    """Normal effects with these deviations. What draws clicks tends to draw orders too."""
    effects = rng.standard_normal((count, 4), np.float32)
    effects[:, CONVERSION] = 0.3 * effects[:, CLICK] + 0.954 * effects[:, CONVERSION]
    return effects * np.array([click, conversion, value, haste], np.float32)


def draw_traits(rng: Generator, shares: Array, inherited: Array | None = None) -> Array:
    """Hidden qualities of a field's values, whose products are the interactions.

    They are centred over traffic, so that a product of three holds no simpler effect.
    """
    traits = rng.uniform(-1, 1, (len(shares), 2, TRAITS)) * np.sqrt(3)
    if inherited is not None:
        traits += inherited
    traits -= np.average(traits, axis=0, weights=shares)
    spread = np.sqrt(np.average(traits**2, axis=0, weights=shares))
    return np.asarray(traits / np.maximum(spread, 1e-6), np.float32)


def draw_wander(rng: Generator, hours: int) -> Array:
    """Hourly effects of deviation 1 that wander, and forget their past over about four days."""
    fading = np.exp(-np.arange(5 * _MEMORY_HOURS) / _MEMORY_HOURS)
    fading /= np.linalg.norm(fading)
    steps = draw_effects(rng, hours + len(fading) - 1, 1.0, 1.0, 0.3, 0.5)
    paths = [np.convolve(column, fading, "valid") for column in steps.T]
    return np.stack(paths, axis=1).astype(np.float32)


def sigmoid(log_odds: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-np.asarray(log_odds, np.float64))))
