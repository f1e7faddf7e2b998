"""Each link's negative log-likelihood, and its derivatives in the score."""

import numpy as np

from bidloop_contract.arrays import Array
from online_models.teacher import Link

SCORE_LIMIT = 40.0
"""Scores are held within this of zero, so that every prediction is finite and above zero."""


def loss(link: Link, scores: Array, targets: Array) -> Array:
    """Log loss for a probability and Gamma loss for a value. Targets may be soft."""
    rate = _rate(scores)
    if link is Link.LOGISTIC:
        return np.asarray(np.log1p(rate) - targets * np.log(rate))
    if link is Link.HAZARD:
        return np.asarray((1 - targets) * rate - targets * np.log(-np.expm1(-rate)))
    return np.asarray(targets / rate + np.log(rate))


def slope(link: Link, scores: Array, targets: Array) -> Array:
    rate = _rate(scores)
    if link is Link.LOGISTIC:
        return np.asarray(rate / (1 + rate) - targets)
    if link is Link.HAZARD:
        return np.asarray((1 - targets) * rate - targets * rate / np.expm1(np.minimum(rate, 50)))
    return np.asarray(1 - targets / rate)


def curvature(link: Link, scores: Array) -> Array:
    """The expected second derivative."""
    rate = _rate(scores)
    if link is Link.LOGISTIC:
        return np.asarray(rate / (1 + rate) / (1 + rate))
    if link is Link.HAZARD:
        rate = np.minimum(rate, 50)
        return np.asarray(rate * rate / np.expm1(rate))
    return np.ones_like(rate)


def score_of(link: Link, predictions: Array) -> Array:
    """The inverse of `link.predict`."""
    p = np.clip(np.asarray(predictions, np.float64), 1e-15, None if link is Link.LOG else 1 - 1e-7)
    if link is Link.LOGISTIC:
        return np.asarray(np.log(p) - np.log1p(-p))
    return np.asarray(np.log(-np.log1p(-p) if link is Link.HAZARD else p))


def divergence(link: Link, reference: Array, other: Array) -> float:
    """The share by which the loss would rise under `other` scores if `reference` were right.

    It needs no labels, so it has none of their noise. A value's loss is taken to be 1.
    """
    reference, other = reference.astype(np.float64), other.astype(np.float64)
    truth = link.predict(np.clip(reference, -SCORE_LIMIT, SCORE_LIMIT))
    least = loss(link, reference, truth).mean()
    excess = loss(link, other, truth).mean() - least
    return float(excess if link is Link.LOG else excess / max(least, 1e-9))


def _rate(scores: Array) -> Array:
    return np.asarray(np.exp(np.clip(scores, -SCORE_LIMIT, SCORE_LIMIT)))
