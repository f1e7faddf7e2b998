"""An ad's effect on each user, as bidders hold it. `online_models.uplift` learns it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.events.feature_text import spelled, text_of

Columns = Mapping[str, Sequence[Any]]

MAX_FIELDS = 32
MAX_WEIGHTS = 384
"""Shared evenly by the fields. A value that comes when its field is full has no weight."""
MAX_INCREMENTALITY = 2.0
"""An ad can cause more than it is credited with, but an estimate must not run away with a bid."""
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
    return spelled(text_of(value))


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
            found = levels_of(columns[name], name in self.numeric)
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


def levels_of(values: Sequence[Any], numeric: bool) -> list[str]:
    named = {value: level(value, numeric) for value in set(values)}
    return [named.get(value, "") for value in values]  # NaN equals no key


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError("a weight is not finite")
    return float(value)
