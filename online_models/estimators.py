"""LR, FM and a Gamma regression as River estimators, over flat arrays and one numba kernel."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import numpy.typing as npt
from river import base
from river.utils.dataframe import into_frame, to_native_frame, to_native_series

from bidloop_contract.arrays import Array
from online_models import kalman
from online_models.kalman import (
    FACTORS,
    SHOWN,
    VARIANCE,
    WEIGHT,
    Loss,
    Priors,
    Steps,
    Weights,
    steps_of,
)
from online_models.one_hot import (
    LARGEST_FEATURE,
    SCALE_FIRST,
    Encoded,
    Features,
    encode_many,
    encode_one,
)
from online_models.segments import sparse_zeros
from online_models.teacher import Link


class KalmanModel:
    """What the estimators share. Each of River's methods is a case of `test_then_train`, which
    the learner calls with its scores and labels interleaved."""

    link = Link.LOGISTIC
    start_score = -3.0
    """About 5%, midway between the rates that ads see."""
    total_variance = 1.0
    """The prior variance of a score, shared among its fields."""
    factor_variance = 0.007
    lateness_variance = 0.001
    factors = 0
    seed = 0

    def __init__(self, size: int = 2**16, drift: float = 1e-7) -> None:
        self.size, self.drift = size, drift
        self.lay_out()

    def lay_out(self, buckets: int = 1, segments: int = 1, cohorts: Array | None = None) -> None:
        """Start afresh, with offsets for so many delay buckets and campaigns."""
        shared = np.zeros((buckets, 3))
        shared[0], shared[1:, SHOWN] = (self.start_score, 4.0, 0.0), -np.inf
        table = np.zeros((0, FACTORS + 2 * self.factors), np.float32)
        offsets, notes = sparse_zeros((segments, buckets, 2)), np.zeros((0, 4), np.float32)
        cohorts = np.zeros((1, 3)) if cohorts is None else cohorts
        self.weights = Weights(table, shared, offsets, notes, cohorts)

    def reserve(self, rows: int) -> None:
        """The table of weights grows as it is needed."""
        weights = self.weights
        if rows > (before := len(weights.table)):  # new zeros take no memory until they are used
            table, notes = (
                np.zeros((rows, own.shape[1]), np.float32) for own in (weights.table, weights.notes)
            )
            table[:before], notes[:before] = weights.table, weights.notes
            self.weights = weights._replace(table=table, notes=notes)

    def priors(self, columns: int, fields: int) -> Priors:
        """Priors that suit base rates from 0.1% to 25%, for rows of so many fields."""
        own = min(0.5, self.total_variance / max(fields, 1))
        variances = own, self.factor_variance, self.lateness_variance
        return Priors(
            variance=np.full((columns, 3), variances, np.float32),
            evidence=np.zeros((columns, 3, 2)),
            drift=np.full(columns, self.drift, np.float32),
            factor_drift=float(self.drift),
            bucket_variance=2.0,
            offset_variance=0.07,
            shared_drift=10.0 * self.drift,
            offset_drift=float(self.drift),
            seed=self.seed,
        )

    def test_then_train(
        self,
        rows: Array,
        steps: Steps,
        priors: Priors,
        loss: Loss,
        *,
        values: Array | None = None,
        keys: Array | None = None,
    ) -> Array:
        """Score and learn a batch in order. See `online_models.kalman.run`."""
        scores = np.empty((len(steps.picks), len(self.weights.shared)), np.float32)
        lanes = (0,) * self.factors
        kalman.run(self.weights, priors, loss, lanes, rows, values, keys, steps, scores)
        return scores

    def state(self) -> dict[str, Array]:
        table, shared, offsets, notes, _ = self.weights
        rows = np.flatnonzero(table[:, VARIANCE])
        segments = np.flatnonzero(offsets[:, :, VARIANCE].any(axis=1))
        return {
            "rows": rows,
            "table": table[rows],
            "notes": notes[rows],
            "shared": shared,
            "segments": segments,
            "offsets": offsets[segments],
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        """Take up a `state`, after `lay_out`."""
        table, shared, offsets, notes, _ = self.weights
        table[state["rows"]], shared[:] = state["table"], state["shared"]
        offsets[state["segments"]], notes[state["rows"]] = state["offsets"], state["notes"]

    @property
    def bias(self) -> float:
        return float(self.weights.shared[0, WEIGHT])

    def _predict(self, x: Encoded) -> Array:
        return self._run(x, np.full(len(x.rows), np.nan), None)

    def _learn(self, x: Encoded, labels: Array, w: npt.ArrayLike) -> None:
        """All of the events, or none."""
        if labels.shape != (len(x.rows),):
            raise ValueError(f"there are {len(x.rows)} rows and {labels.size} labels")
        importance = np.broadcast_to(np.asarray(w, np.float64), labels.shape)
        if not ((importance >= 0) & (importance <= LARGEST_FEATURE)).all():
            raise ValueError(f"w is a weight from 0 to {LARGEST_FEATURE:g}")
        self.reserve(self.size + 1)
        table, shared = self.weights.table, self.weights.shared
        touched = x.rows if x.rows.size < len(table) else np.arange(len(table))
        before = table[touched], shared.copy()
        self._run(x, labels, importance)
        if not np.isfinite(table[touched]).all():
            table[touched], shared[:] = before
            raise ValueError(f"these features are too large to learn from. {SCALE_FIRST}")

    def _run(self, x: Encoded, labels: Array, importance: Array | None) -> Array:
        self.reserve(self.size + 1)
        priors = self.priors(x.rows.shape[1], 1)._replace(total_variance=self.total_variance)
        steps = steps_of(np.arange(len(labels)), labels, importance)
        loss = Loss(int(self.link), 1.0, False)
        scores = self.test_then_train(x.rows, steps, priors, loss, values=x.values)
        return self.link.predict(scores[:, 0].astype(np.float64))


class KalmanLR(KalmanModel, base.MiniBatchClassifier):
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

    A pandas or polars frame is learned row by row, in one call:

    >>> import pandas as pd
    >>> model.learn_many(pd.DataFrame({"site": ["shop"] * 50}), pd.Series([True] * 50))
    >>> model.predict_proba_many(pd.DataFrame({"site": ["shop"]}))[True].round(1).tolist()
    [0.9]
    """

    def learn_one(self, x: Features, y: base.typing.ClfTarget, w: float = 1.0) -> None:
        self._learn(encode_one(x, self.size), np.array([_label(y)]), w)

    def learn_many(self, X: Any, y: Any, w: npt.ArrayLike = 1.0) -> None:
        labels = nw.from_native(y, series_only=True).to_list()
        read = {label: _label(label) for label in set(labels)}
        self._learn(encode_many(into_frame(X), self.size), np.array([*map(read.get, labels)]), w)

    def predict_proba_one(self, x: Features, **kwargs: Any) -> dict[base.typing.ClfTarget, float]:
        p = float(self._predict(encode_one(x, self.size))[0])
        return {False: 1 - p, True: p}

    def predict_proba_many(self, X: Any) -> Any:
        p = self._predict(encode_many(frame := into_frame(X), self.size))
        return to_native_frame({False: 1 - p, True: p}, like=frame)

    def predict_many(self, X: Any) -> Any:
        p = self._predict(encode_many(frame := into_frame(X), self.size))
        return to_native_series(p > 0.5, name=None, like=frame)


def _label(y: object) -> float:
    if not isinstance(y, Real | np.bool_) or y not in (1, 0, -1):
        raise ValueError(f"a label is True or 1, or else False, 0 or -1, and got {y!r}")
    return float(y == 1)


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

    Examples
    --------
    No single feature tells anything here, but each pair does:

    >>> model = KalmanFM()
    >>> for ad, site in [("ski", "snow"), ("ski", "sea"), ("surf", "sea"), ("surf", "snow")] * 900:
    ...     model.learn_one({"ad": ad, "site": site}, (ad == "ski") == (site == "snow"))
    >>> [model.predict_one({"ad": "ski", "site": site}) for site in ("snow", "sea")]
    [True, False]
    """

    def __init__(
        self, size: int = 2**16, drift: float = 1e-7, factors: int = 8, seed: int = 0
    ) -> None:
        self.factors, self.seed = factors, seed
        super().__init__(size, drift)


class GammaRegressor(KalmanModel, base.MiniBatchRegressor):
    """The mean of a skewed amount that is never negative, such as an order's value.

    It is linear in the logarithm, and works in any unit.

    Parameters
    ----------
    size
        How many weights the features are hashed into.
    drift
        The variance that a weight gains per unit of evidence.

    Examples
    --------
    >>> model = GammaRegressor()
    >>> for value in [10, 30] * 200:
    ...     model.learn_one({"shop": "books"}, value)
    >>> round(model.predict_one({"shop": "books"}))
    20
    """

    link, total_variance = Link.LOG, 1.5
    start_score = np.nan
    """There is no prediction until an order has shown the scale."""

    def learn_one(self, x: Features, y: base.typing.RegTarget, w: float = 1.0) -> None:
        self._learn(encode_one(x, self.size), _amounts([y]), w)

    def learn_many(self, X: Any, y: Any, w: npt.ArrayLike = 1.0) -> None:
        self._learn(encode_many(into_frame(X), self.size), _amounts(y), w)

    def predict_one(self, x: Features) -> float:
        return float(np.nan_to_num(self._predict(encode_one(x, self.size))[0]))

    def predict_many(self, X: Any) -> Any:
        means = self._predict(encode_many(frame := into_frame(X), self.size))
        return to_native_series(np.nan_to_num(means), name=None, like=frame)


def _amounts(y: npt.ArrayLike) -> Array:
    amounts = np.asarray(y, np.float64)
    if len(bad := amounts[~((amounts >= 0) & (amounts <= np.finfo(np.float32).max))]):
        raise ValueError(f"a Gamma regression learns amounts from zero up, and got {bad[0]:g}")
    return amounts
