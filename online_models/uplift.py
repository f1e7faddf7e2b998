"""An ad's effect on each user, learned from randomised cells.

    outcome = base(x) + (treated − share treated) × effect(x)

Both terms are sums of a weight per feature value. The learner keeps sufficient statistics, so it
takes users one at a time or in batches and is exact either way. Each field has a prior variance
of its own, fitted to the evidence: a field that says nothing of the effect is shrunk away.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from bidloop_contract.arrays import Array
from bidloop_contract.models.uplift import MAX_FIELDS, MAX_WEIGHTS, Columns, Uplift, levels_of

_ROUNDS = 12
_BLOCK = 8192


class UpliftLearner:
    """
    >>> learner = UpliftLearner(["segment"])
    >>> for user in range(400):
    ...     segment, treated = ("new", "loyal")[user % 2], user % 4 < 2
    ...     bought = segment == "loyal" or treated
    ...     learner.learn_one({"segment": segment}, treated, outcome=10.0 * bought)
    >>> [round(learner.model().incrementality({"segment": s}), 1) for s in ("new", "loyal")]
    [1.0, 0.0]
    """

    def __init__(self, categorical: Sequence[str] = (), numeric: Sequence[str] = ()) -> None:
        self._numeric = tuple(numeric)
        self._places: dict[str, dict[str, int]] = {name: {} for name in (*categorical, *numeric)}
        if len(self._places) > MAX_FIELDS:
            raise ValueError(f"uplift takes at most {MAX_FIELDS} features")
        self._fields = [0]  # of each weight; the first is the intercept
        # By arm, the sums of z·zᵀ, where z is the outcome, the credit, 1 and the levels.
        self._sums = np.zeros((2, MAX_WEIGHTS + 3, MAX_WEIGHTS + 3))

    def learn_one(
        self, row: Mapping[str, Any], treated: bool, outcome: float, credited: float | None = None
    ) -> None:
        columns = {name: [row.get(name)] for name in self._places}
        self.learn_many(columns, [treated], [outcome], None if credited is None else [credited])

    def learn_many(
        self,
        columns: Columns,
        treated: npt.ArrayLike,
        outcome: npt.ArrayLike,
        credited: npt.ArrayLike | None = None,
    ) -> None:
        """`outcome` is all that a user did; `credited`, the part that was attributed to ads."""
        arms = np.asarray(treated, np.bool_)
        targets = np.column_stack([outcome, outcome if credited is None else credited])
        if not np.isfinite(targets).all():
            raise ValueError("outcomes must be finite")
        places = [self._look_up(at, name, columns[name]) for at, name in enumerate(self._places, 1)]
        size = len(self._fields) + 2
        for start in range(0, len(arms), _BLOCK):
            rows = slice(start, start + _BLOCK)
            z = np.zeros((len(arms[rows]), size))
            z[:, :2], z[:, 2] = targets[rows], 1
            for place in places:  # a value without a weight sets the intercept again
                z[np.arange(len(z)), place[rows] + 2] = 1
            for arm in (0, 1):
                own = z[arms[rows] == arm]
                self._sums[arm, :size, :size] += own.T @ own

    def model(self) -> Uplift:
        """Raises ValueError until both arms have a user."""
        size = len(self._fields)
        sums, fields = self._sums[:, : size + 2, : size + 2], np.array(self._fields)
        (n0, n1), (x0, x1), (y0, y1) = sums[:, 2, 2], sums[:, 2:, 2:], sums[:, 0, 2:]
        if not n0 or not n1:
            raise ValueError("uplift needs both treated and untreated users")
        n, p = n0 + n1, n1 / (n0 + n1)
        mean, effect = (y0[0] + y1[0]) / n, y1[0] / n1 - y0[0] / n0
        squares, cross = sums[:, 0, 0].sum(), (1 - p) * x1 - p * x0
        # Before any evidence, users are taken to differ by about as much as the average.
        unsure = (squares / n - mean**2) * (1 / n0 + 1 / n1)
        scales = np.repeat([mean**2 + unsure, effect**2 + unsure], size)
        gram = np.block([[x0 + x1, cross], [cross, (1 - p) ** 2 * x1 + p**2 * x0]])
        moments = np.concatenate([y0 + y1, (1 - p) * y1 - p * y0])
        effects = _fit(gram, moments, squares, np.tile(fields, 2), scales)[size:]
        credit = sums[1, 1, 2] / n1
        credits = _fit(x1, sums[1, 1, 2:], sums[1, 1, 1], fields, np.full(size, credit**2))
        weights = {
            name: {text: (float(effects[at]), float(credits[at])) for text, at in places.items()}
            for name, places in self._places.items()
        }
        figures = float(effects[0]), float(credits[0]), float(effect), float(credit)
        return Uplift(*figures, weights, self._numeric, int(n))

    def _look_up(self, field: int, name: str, values: Sequence[Any]) -> Array:
        levels, places = levels_of(values, name in self._numeric), self._places[name]
        for text, _ in Counter(levels).most_common():
            if len(places) == MAX_WEIGHTS // len(self._places):
                break
            if text not in places:
                places[text] = len(self._fields)
                self._fields.append(field)
        return np.array([places.get(text, 0) for text in levels], np.int64)


def _fit(gram: Array, moments: Array, squares: float, fields: Array, scales: Array) -> Array:
    """The posterior mean. MacKay's updates fit the noise, and a prior variance to each field
    of each term, with one imagined weight of the expected size to steady it."""
    n = gram[0, 0]
    if squares <= 0:
        return np.zeros(len(gram))
    groups = np.cumsum(fields == 0) * (MAX_FIELDS + 1) + fields
    noise = least = 1e-6 * squares / n
    noise += max(squares / n - (moments[0] / n) ** 2, 0)
    expected = prior = (scales + least) / max(fields.max(), 1)
    for _ in range(_ROUNDS):
        precision = np.where(fields == 0, 1e-9 / noise, 1 / prior)
        covariance = np.linalg.inv(gram / noise + np.diag(precision))
        weights: Array = covariance @ moments / noise
        known = 1 - precision * np.diag(covariance)
        total, count = (np.bincount(groups, each)[groups] for each in (weights**2, known))
        prior = (total + expected) / (count + 1)
        residual = squares - 2 * weights @ moments + weights @ gram @ weights
        noise = max(residual / max(n - known.sum(), 1), least)
    return weights
