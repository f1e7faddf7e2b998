"""LR, FM and a Gamma regression as River estimators, over flat arrays and one numba kernel."""

from collections.abc import Hashable, Iterator, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from river import base

from online_models import kalman
from online_models.hashing import murmur3
from online_models.kalman import FACTORS, SHOWN, VARIANCE, WEIGHT, Loss, Priors, Steps, Weights
from online_models.layout import Array
from online_models.teacher import Link

_Features = Mapping[Hashable, Any]
_LARGEST_FEATURE = 1e10
"""A step takes a number's fourth power, in float32."""
_SCALE = "Scale the numbers first, as river.preprocessing.StandardScaler does"


class KalmanModel:
    """What the estimators share. River's methods take one dict. `run` takes whole batches."""

    link = Link.LOGISTIC
    start_score = -3.0
    """About 5%, midway between the rates that ads see."""
    total_variance = 1.5
    """The prior variance of a score, shared among its fields."""
    factor_variance = 0.007
    factors = 0
    seed = 0

    def __init__(self, size: int = 2**16, drift: float = 1e-7) -> None:
        self.size, self.drift = size, drift
        self.lay_out(rows=size + 1)

    def lay_out(self, rows: int, buckets: int = 1, segments: int = 1) -> None:
        """Start afresh, with offsets for so many delay buckets and campaigns."""
        shared = np.zeros((buckets, 3))
        shared[0], shared[1:, SHOWN] = (self.start_score, 4.0, 0.0), -np.inf
        table = np.zeros((rows, FACTORS + 2 * self.factors), np.float32)
        self.weights = Weights(table, shared, np.zeros((segments, buckets, 2)))

    def reserve(self, rows: int) -> None:
        table = self.weights.table
        if rows > len(table):
            grown = np.zeros((rows, table.shape[1]), np.float32)
            grown[: len(table)] = table
            self.weights = self.weights._replace(table=grown)

    def priors(self, columns: int, fields: int) -> Priors:
        """Priors that suit base rates from 0.1% to 25%, for rows of so many fields."""
        variances = min(0.5, self.total_variance / max(fields, 1)), self.factor_variance
        return Priors(
            variance=np.full((columns, 2), variances, np.float32),
            evidence=np.zeros((columns, 2, 2)),
            drift=np.full(columns, self.drift, np.float32),
            factor_drift=float(self.drift),
            bucket_variance=2.0,
            offset_variance=0.3,
            shared_drift=float(self.drift),
            offset_drift=float(self.drift),
            seed=self.seed,
        )

    def run(
        self, rows: Array, steps: Steps, priors: Priors, loss: Loss, values: Array | None = None
    ) -> Array:
        """Score and learn a batch in order. See `online_models.kalman.run`."""
        scores = np.empty((len(steps.picks), len(self.weights.shared)), np.float32)
        kalman.run(self.weights, priors, loss, (0,) * self.factors, rows, values, steps, scores)
        return scores

    def state(self) -> dict[str, Array]:
        table, shared, offsets = self.weights
        rows = np.flatnonzero(table[:, VARIANCE])
        segments = np.flatnonzero(offsets[:, :, VARIANCE].any(axis=1))
        return {
            "rows": rows,
            "table": table[rows],
            "shared": shared,
            "segments": segments,
            "offsets": offsets[segments],
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        """Take up a `state`, after `lay_out`."""
        table, shared, offsets = self.weights
        table[state["rows"]], shared[:] = state["table"], state["shared"]
        offsets[state["segments"]] = state["offsets"]

    @property
    def bias(self) -> float:
        return float(self.weights.shared[0, WEIGHT])

    def _step(self, x: _Features, label: float = np.nan, importance: float = 1.0) -> float:
        """Predict for one dict, then learn it if it has a label. Text is one-hot, numbers count
        as they are, and None and NaN are missing."""
        if not 0 <= importance <= _LARGEST_FEATURE:
            raise ValueError(f"w is a weight from 0 to {_LARGEST_FEATURE:g}, and got {importance}")
        present = sorted(_terms(x))
        rows = (1 + murmur3([name for name, _ in present]) % self.size).astype(np.int32)
        values = np.array([[value for _, value in present]], np.float32)
        # Names that share a row must move it once, or its variance could turn negative.
        rows, shared_with = np.unique(rows, return_inverse=True)
        values = np.bincount(shared_with, values[0], len(rows)).astype(np.float32)
        steps = steps_of(np.zeros(1), np.array([label]), np.array([importance]))
        priors, loss = self.priors(len(rows), len(rows)), Loss(int(self.link), 1.0, False)
        table, shared, _ = self.weights
        before = table[rows], shared.copy()
        score = self.run(rows[None], steps, priors, loss, values[None])
        if not np.isfinite(table[rows]).all():
            table[rows], shared[:] = before
            raise ValueError(f"these features are too large to learn from. {_SCALE}")
        return float(self.link.predict(score.astype(np.float64))[0, 0])


def _terms(x: _Features) -> Iterator[tuple[str, float]]:
    """Each feature's name and size. numpy's scalars count as Python's."""
    for pair in x.items():
        name, value = (part.item() if isinstance(part, np.generic) else part for part in pair)
        if value is None or type(value).__name__ == "NAType" or value != value:
            continue
        if not isinstance(value, Real | Decimal):
            yield f"{name!r}={value}", 1.0
        elif abs(float(value)) <= _LARGEST_FEATURE:
            yield repr(name), float(value)
        else:
            raise ValueError(f"{name!r} is infinite, or beyond ±{_LARGEST_FEATURE:g}. {_SCALE}")


def steps_of(
    picks: Array,
    labels: Array,
    importance: Array | None = None,
    buckets: Array | None = None,
    segments: Array | None = None,
) -> Steps:
    """Steps in the types that the kernel is compiled for."""
    count = len(picks)
    return Steps(
        np.ascontiguousarray(picks, np.int64),
        np.ascontiguousarray(labels, np.float32),
        np.ones(count, np.float32) if importance is None else importance.astype(np.float32),
        np.zeros(count, np.int32) if buckets is None else buckets.astype(np.int32),
        np.zeros(count, np.int32) if segments is None else segments.astype(np.int32),
    )


class KalmanLR(KalmanModel, base.Classifier):
    """Logistic regression with a variance per weight, so that it needs no learning rate.

    Parameters
    ----------
    size
        How many weights the features are hashed into.
    drift
        The variance that a weight gains per unit of evidence. Higher follows change faster.

    Examples
    --------
    >>> model = KalmanLR()
    >>> for _ in range(50):
    ...     model.learn_one({"site": "news"}, True)
    ...     model.learn_one({"site": "games"}, False)
    >>> model.predict_one({"site": "news"}), model.predict_one({"site": "games"})
    (True, False)
    """

    def learn_one(self, x: _Features, y: base.typing.ClfTarget, w: float = 1.0) -> None:
        if not isinstance(y, Real | np.bool_) or y not in (1, 0, -1):
            raise ValueError(f"a label is True or 1, or else False, 0 or -1, and got {y!r}")
        self._step(x, float(y == 1), w)

    def predict_proba_one(self, x: _Features, **kwargs: Any) -> dict[base.typing.ClfTarget, float]:
        p = self._step(x)
        return {False: 1 - p, True: p}


class KalmanFM(KalmanLR):
    """A factorization machine: KalmanLR, and an effect for every pair of features.

    Parameters
    ----------
    size
        How many rows of weights the features are hashed into.
    drift
        The variance that a weight gains per unit of evidence.
    factors
        The length of each feature's vector.
    seed
        Decides where the vectors start.
    """

    def __init__(
        self, size: int = 2**16, drift: float = 1e-7, factors: int = 8, seed: int = 0
    ) -> None:
        self.factors, self.seed = factors, seed
        super().__init__(size, drift)


class GammaRegressor(KalmanModel, base.Regressor):
    """The mean of a skewed amount that is never negative, such as an order's value.

    It is linear in the logarithm, works in any unit, and takes the parameters of KalmanLR.

    Examples
    --------
    >>> model = GammaRegressor()
    >>> for value in [10, 30] * 200:
    ...     model.learn_one({"shop": "books"}, value)
    >>> round(model.predict_one({"shop": "books"}))
    20
    """

    link = Link.LOG
    start_score = np.nan
    """There is no prediction until an order has shown the scale."""

    def learn_one(self, x: _Features, y: base.typing.RegTarget, w: float = 1.0) -> None:
        if not 0 <= y <= float(np.finfo(np.float32).max):
            raise ValueError(f"a Gamma regression learns amounts from zero up, and got {y}")
        self._step(x, float(y), w)

    def predict_one(self, x: _Features) -> float:
        return float(np.nan_to_num(self._step(x)))
