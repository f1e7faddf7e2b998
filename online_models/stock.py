"""Any stock River classifier as a head, one event at a time."""

import hashlib
import importlib
import inspect
import math
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from river import base

from online_models.heads import Batch, Scores, sample_negatives
from online_models.layout import Array
from online_models.settings import ModelSettings
from online_models.teacher import Link, Scorer

_LEAST = 1e-9


def stock_classifier(settings: ModelSettings) -> base.Classifier:
    """The classifier that the settings name. It is seeded, since a replay must repeat it."""
    module, _, name = str(settings.river).removeprefix("river.").rpartition(".")
    try:
        kind = getattr(importlib.import_module(f"river.{module}"), name)
    except (ImportError, AttributeError):
        kind = None
    if not (isinstance(kind, type) and issubclass(kind, base.Classifier)):
        raise ValueError(
            f'river = "{settings.river}" is not one of River\'s classifiers. Name it like '
            '"linear_model.LogisticRegression" or "facto.FMClassifier"'
        )
    seed = {"seed": settings.seed} if "seed" in inspect.signature(kind).parameters else {}
    try:
        model: base.Classifier = kind(**seed | settings.river_arguments)
        model.clone().predict_proba_one({0: 1})
    except NotImplementedError:
        raise ValueError(f"{name} predicts no probabilities. Choose one that does") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"river_arguments do not suit {name}: {error}") from None
    return model


class StockHead:
    """Its features are an event's rows, one-hot, and the bucket."""

    def __init__(self, settings: ModelSettings, link: Link, buckets: int = 1) -> None:
        self.link, self._keep = link, settings.keep_negatives
        self._model = stock_classifier(settings)
        self._closed = [True] + [False] * (buckets - 1)
        self.digest = b""
        """Of every score that it has learned from. River's weights have no common form."""

    def run(
        self,
        batch: Batch,
        asked: Array,
        labels: Array,
        importance: Array | None = None,
        buckets: Array | None = None,
    ) -> Scores:
        labels = sample_negatives(labels, batch.draws, self._keep)
        learning = ~np.isnan(labels)
        scores, before = [], []
        for i in np.flatnonzero(asked | learning).tolist():
            x = {row: 1 for row in batch.rows[i].tolist() if row}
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
        return Scores(asked_scores, np.flatnonzero(learning), np.array(before, np.float32))

    def reserve(self, rows: int) -> None:
        """River's models grow by themselves."""

    def scorer(self, rows: Array) -> Scorer:
        nothing = np.zeros((len(rows), 0), np.float32)
        return Scorer(self.link, 0.0, np.zeros(len(rows), np.float32), nothing, copied=False)

    def state(self) -> dict[str, Any]:
        model = np.frombuffer(pickle.dumps(self._model), np.uint8)
        return {"model": model, "closed": self._closed, "digest": self.digest.hex()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """This unpickles. The state must come from this process's own directory."""
        self._model = pickle.loads(state["model"].tobytes())
        self._closed, self.digest = state["closed"], bytes.fromhex(state["digest"])

    def _in_bucket(self, x: dict[int, int], bucket: int) -> dict[Any, int]:
        return x | {-1 - bucket: 1} if len(self._closed) > 1 else x

    def _score(self, x: dict[int, int], bucket: int) -> float:
        chances = self._model.predict_proba_one(self._in_bucket(x, bucket))
        p = min(max(float(chances.get(True, 0.0)), _LEAST), 1 - _LEAST)
        odds = self._keep * p / (1 - p)
        return math.log(math.log1p(odds) if self.link is Link.HAZARD else odds)
