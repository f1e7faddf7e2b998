"""A small batch regression with a ridge, for questions about a whole population."""

from typing import Literal

import numpy as np

from bidloop_contract.arrays import Array

_RIDGE = 10.0
"""Each standardised coefficient is believed to be within about ±0.3."""
_STEPS = 50
_LONGEST_STEP = 1.0


class Regression:
    """Fitted by Newton's method.

    >>> x = np.arange(1000.0)[:, None] % 2
    >>> Regression(x, 1 + 2 * x[:, 0], "poisson").predict(x[:2]).round(1).tolist()
    [1.0, 3.0]
    """

    def __init__(self, inputs: Array, targets: Array, kind: Literal["logistic", "poisson"]) -> None:
        self._kind = kind
        self._centre, self._scale = inputs.mean(axis=0), np.maximum(inputs.std(axis=0), 1e-6)
        design = self._design(inputs)
        ridge = np.diag([1e-6] + [_RIDGE] * inputs.shape[1])
        self._weights = np.zeros(design.shape[1])
        self._weights[0] = np.log(targets.mean())
        for _ in range(_STEPS):
            means = self._mean(design @ self._weights)
            curvature = means * (1 - means) if kind == "logistic" else means
            slope = design.T @ (targets - means) - ridge @ self._weights
            step = np.linalg.solve((design.T * curvature) @ design + ridge, slope)
            self._weights += step / max(np.abs(step).max() / _LONGEST_STEP, 1)
            if np.abs(step).max() < 1e-6:
                break

    def predict(self, inputs: Array) -> Array:
        return self._mean(self._design(inputs) @ self._weights)

    def _design(self, inputs: Array) -> Array:
        standardised = np.clip((inputs - self._centre) / self._scale, -10, 10)
        return np.column_stack([np.ones(len(inputs)), standardised])

    def _mean(self, scores: Array) -> Array:
        odds = np.exp(np.minimum(scores, 30))
        return np.asarray(odds / (1 + odds) if self._kind == "logistic" else odds)
