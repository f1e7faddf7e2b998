"""An ad's effect on each user, learned from randomised cells. It needs only numpy.

    outcome = base(x) + (treated − share treated) × effect(x)

Both terms are sums of a weight per feature value. The learner keeps sufficient statistics, so it
takes users one at a time or in batches and is exact either way. Each field has a prior variance
of its own, fitted to the evidence: a field that says nothing of the effect is shrunk away.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Columns = Mapping[str, Sequence[Any]]

MAX_FIELDS = 32
MAX_WEIGHTS = 384
"""Shared evenly by the fields. A value that comes when its field is full has no weight."""
MAX_INCREMENTALITY = 2.0
"""An ad can cause more than it is credited with, but an estimate must not run away with a bid."""
_ROUNDS = 12
_BLOCK = 8192
_CREDIT_PRIOR = 0.1


def level(value: Any, numeric: bool) -> str:
    """The value as its weight is named. Numbers fall between powers of two.

    >>> [level(x, True) for x in (None, 0, 5, 7.9, -0.3)], level(7.0, False), level(True, False)
    (['', '0', '4', '4', '-0.25'], '7', 'true')
    """
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or value != value or value == "":
        return ""
    if numeric:
        try:
            fraction, exponent = math.frexp(_finite(float(value)))
        except (TypeError, ValueError, OverflowError):
            return ""  # a bid is not lost to one odd value
        return f"{math.copysign(math.ldexp(0.5, exponent), fraction):g}" if fraction else "0"
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@dataclass(frozen=True)
class Uplift:
    """What was learned, as bidders hold it."""

    effect_base: float
    credit_base: float
    mean_effect: float
    mean_credit: float
    weights: dict[str, dict[str, tuple[float, float]]]
    """By field and level, what it adds to the effect and to the credited revenue."""
    numeric: tuple[str, ...]
    users: int

    def predict(self, row: Mapping[str, Any]) -> tuple[float, float]:
        """The revenue that ads cause for such a user, and that which they are credited with."""
        effect, credit = self.effect_base, self.credit_base
        for name, levels in self.weights.items():
            more = levels.get(level(row.get(name), name in self.numeric), (0.0, 0.0))
            effect, credit = effect + more[0], credit + more[1]
        return effect, credit

    def effects(self, columns: Columns) -> Array:
        effects = np.full(len(next(iter(columns.values()))), self.effect_base)
        for name, levels in self.weights.items():
            found = _levels(columns[name], name in self.numeric)
            effects += [levels.get(each, (0.0,))[0] for each in found]
        return effects

    def incrementality(self, row: Mapping[str, Any]) -> float:
        """Caused over credited revenue: what to multiply a model's expected value by.

        Where little is credited, it tends to the ratio over all users.
        """
        effect, credit = self.predict(row)
        credit = max(credit, 0.0) + _CREDIT_PRIOR * self.mean_credit
        if credit <= 0:
            return 1.0
        ratio = (effect + _CREDIT_PRIOR * self.mean_effect) / credit
        return min(max(ratio, 0.0), MAX_INCREMENTALITY)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, keys: Mapping[str, Any]) -> Self:
        """Raises ValueError for anything but the whole of a model, with finite weights."""
        try:
            scalars = ("effect_base", "credit_base", "mean_effect", "mean_credit")
            a, b, c, d = (_finite(keys[name]) for name in scalars)
            weights = {
                name: {text: (_finite(e), _finite(w)) for text, (e, w) in levels.items()}
                for name, levels in keys["weights"].items()
            }
            if sum(map(len, weights.values())) > MAX_WEIGHTS:
                raise ValueError(f"it has more than {MAX_WEIGHTS} weights")
            return cls(a, b, c, d, weights, tuple(keys["numeric"]), int(keys["users"]))
        except (KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"it is no uplift model ({error!r})") from None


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
        levels, places = _levels(values, name in self._numeric), self._places[name]
        for text, _ in Counter(levels).most_common():
            if len(places) == MAX_WEIGHTS // len(self._places):
                break
            if text not in places:
                places[text] = len(self._fields)
                self._fields.append(field)
        return np.array([places.get(text, 0) for text in levels], np.int64)


def _levels(values: Sequence[Any], numeric: bool) -> list[str]:
    named = {value: level(value, numeric) for value in set(values)}
    return [named.get(value, "") for value in values]  # NaN equals no key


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


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError("a weight is not finite")
    return float(value)
