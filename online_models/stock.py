"""Any River classifier or pipeline as a head, one event at a time."""

import hashlib
import importlib.util
import inspect
import math
import pickle
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from river import base

from bidloop_contract.arrays import Array
from online_models.heads import Batch, HeadScores, sample_negatives
from online_models.layout import Field, IndexSource, Layout
from online_models.settings import ModelSettings
from online_models.slot_table import SlotTable
from online_models.teacher import Link, TeacherHead

_LEAST = 1e-9
_BUCKET = "delay.bucket"

Features = dict[Any, Any]


def stock_classifier(settings: ModelSettings) -> base.Classifier:
    """The classifier that the settings name. It is seeded, since a replay must repeat it."""
    from river import compose, preprocessing  # these take a second to import

    name, found = settings.river, _imported(str(settings.river))
    model: Any
    try:
        if isinstance(found, type) and issubclass(found, base.Estimator):
            seed = {"seed": settings.seed} if "seed" in inspect.signature(found).parameters else {}
            model = found(**seed | settings.river_arguments)
        else:  # a config's words are never passed to anything but an estimator
            model = found() if inspect.isfunction(found) else found
            if isinstance(model, base.Estimator):
                model = model.clone(settings.river_arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"river_arguments do not suit {name}: {error}") from None
    last = model[len(model) - 1] if isinstance(model, compose.Pipeline) else model
    predicts = getattr(type(last), "predict_proba_one", None)
    if predicts in (None, base.Classifier.predict_proba_one):
        raise ValueError(f"{name} is no classifier that predicts probabilities. Choose one that is")
    first = model[0] if isinstance(model, compose.Pipeline) else None
    centring = preprocessing.StandardScaler, preprocessing.MinMaxScaler, preprocessing.RobustScaler
    if settings.river_input == "one-hot" and isinstance(first, centring):
        raise ValueError(
            f"{name} starts with {first}, which turns every one-hot feature into 0. Set "
            'river_input = "raw", scale only the numbers, and pass the text to OneHotEncoder'
        )
    classifier: base.Classifier = model
    return classifier


def _imported(name: str) -> Any:
    """River's own names come first."""
    own = importlib.util.find_spec(f"river.{re.split('[.:]', name)[0]}")
    try:
        return pkgutil.resolve_name(f"river.{name}" if own else name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f'river = "{name}" cannot be imported ({error}). Name one of River\'s classifiers like '
            '"facto.FMClassifier", or your own like "team.models:pipeline", on PYTHONPATH'
        ) from None


class StockHead:
    """It gets an event's features by name, and the delay bucket as one more."""

    def __init__(
        self, settings: ModelSettings, table: SlotTable, link: Link, buckets: int = 1
    ) -> None:
        self.link, self._keep, self._table = link, settings.keep_negatives, table
        self._model, self._is_raw = stock_classifier(settings), settings.river_input == "raw"
        self._closed = [True] + [False] * (buckets - 1)
        self._one_hot: dict[int, Any] = {}
        """The feature of each row of the slot table, and below 0 that of each bucket."""
        self.digest = b""
        """Of every score that it has learned from. River's weights have no common form."""

    def run(
        self,
        batch: Batch,
        asked: Array,
        labels: Array,
        importance: Array | None = None,
        buckets: Array | None = None,
        shifts: Array | None = None,
    ) -> HeadScores:
        assert shifts is None
        labels = sample_negatives(labels, batch.draws, self._keep)
        learning = ~np.isnan(labels)
        scores, before = [], []
        for i in np.flatnonzero(asked | learning).tolist():
            x = self._features(batch, i)
            if asked[i]:
                closed = enumerate(self._closed)
                scores.append([self._score(x, k) if seen else -math.inf for k, seen in closed])
            if learning[i]:
                bucket = 0 if buckets is None else int(buckets[i])
                self._closed[bucket] = True
                before.append(self._score(x, bucket))
                self.digest = hashlib.sha256(self.digest + before[-1].hex().encode()).digest()
                self._model.learn_one(self._in_bucket(x, bucket), bool(labels[i]))
        asked_scores = np.array(scores, np.float32).reshape(-1, len(self._closed))
        return HeadScores(asked_scores, np.flatnonzero(learning), np.array(before, np.float32))

    def reserve(self, rows: int) -> None:
        """River's models grow by themselves."""

    def scorer(self, rows: Array) -> TeacherHead:
        nothing = np.zeros((len(rows), 0), np.float32)
        return TeacherHead(self.link, 0.0, np.zeros(len(rows), np.float32), nothing, copied=False)

    def state(self) -> dict[str, Any]:
        model = np.frombuffer(pickle.dumps(self._model), np.uint8)
        known = {"closed": self._closed, "one_hot": sorted(self._one_hot.items())}
        return {"model": model, "digest": self.digest.hex(), **known}

    def restore(self, state: Mapping[str, Any], earlier: Layout) -> None:
        """This unpickles. The state must come from this process's own directory."""
        self._model, self._one_hot = pickle.loads(state["model"].tobytes()), dict(state["one_hot"])
        self._closed, self.digest = state["closed"], bytes.fromhex(state["digest"])

    def _features(self, batch: Batch, event: int) -> Features:
        x: Features = {}
        for field, row in zip(self._table.layout.columns, batch.rows[event].tolist(), strict=True):
            if not row:
                continue
            if not self._is_raw or field.width > 1:
                if row not in self._one_hot:
                    self._one_hot[row] = field.name + self._relation(field, row)
                x[self._one_hot[row]] = 1
            elif self._table.slot_of[row] == field.missing_slot:
                continue
            elif field.source is IndexSource.NUMBER:
                x[field.name] = float(batch.features["number"][field.name][event])
            else:
                x[field.name] = self._relation(field, row).removeprefix("=")
        return x

    def _relation(self, field: Field, row: int) -> str:
        """What follows the field's name. A value whose text is not kept goes by its index."""
        index = int(self._table.slot_of[row]) - field.offset
        if index >= field.size:
            return "=" if index == field.size else "=(rare)"
        if field.source is IndexSource.NUMBER:
            edge = np.float32(field.edges[max(index - 1, 0)])
            return f">={edge!s}" if index else f"<{edge!s}"
        if field.source in (IndexSource.HOUR, IndexSource.WEEKDAY):
            return f"={index}"
        return "=" + self._table.names[field.name].get(row, f"#{index}")

    def _in_bucket(self, x: Features, bucket: int) -> Features:
        if len(self._closed) == 1:
            return x
        if self._is_raw:
            return x | {_BUCKET: str(bucket)}
        return x | {self._one_hot.setdefault(-1 - bucket, f"{_BUCKET}={bucket}"): 1}

    def _score(self, x: Features, bucket: int) -> float:
        chances = self._model.predict_proba_one(self._in_bucket(x, bucket))
        p = min(max(float(chances.get(True, 0.0)), _LEAST), 1 - _LEAST)
        odds = self._keep * p / (1 - p)
        return math.log(math.log1p(odds) if self.link is Link.HAZARD else odds)
