"""A candidate or published model as plain arrays. Its ONNX graph computes just this."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bidloop_contract.arrays import Array, Float32s, Int32s
from bidloop_contract.models.outputs import EXPECTED_VALUE, expected_value
from online_models.distillation.calibration import calibrated
from online_models.distillation.losses import SCORE_LIMIT
from online_models.distillation.network import Layers, field_of_column, forward, pool
from online_models.goal_outputs import GoalOutputs
from online_models.layout import Layout
from online_models.slot_index import SlotIndex
from online_models.teacher import Link


@dataclass(frozen=True)
class Student:
    layout: Layout
    vocabulary: Mapping[str, Mapping[str, int]]
    links: Mapping[str, Link]
    """The H heads that it has, in the teacher's order."""
    slots: Int32s
    """[R] The slot of each row: each field's rare slot, those with embeddings, then the rest."""
    bias: Float32s
    """[H]"""
    weights: Float32s
    """[R, H]"""
    factors: Array
    """[R, K] All heads' factors side by side, in float32 or float16."""
    factor_heads: Float32s
    """[K, H] 1 where a factor belongs to a head."""
    embeddings: Array
    """[E, D] The net's input for the first rows. The last is zero and stands for all later rows."""
    layers: Layers
    shifts: Float32s
    """[H, knots] The calibration."""
    outputs: GoalOutputs | None = None
    """None where the heads are the outputs."""

    @cached_property
    def _index(self) -> SlotIndex:
        return SlotIndex(self.slots)

    def rows_of(self, slots: Array) -> Array:
        return self._index.find(slots, absent=field_of_column(self.layout))

    def embedded(self, rows: Array) -> Array:
        """[n, fields, D]"""
        last = len(self.embeddings) - 1
        return pool(self.layout, self.embeddings.astype(np.float32), np.minimum(rows, last))

    @cached_property
    def table(self) -> Array:
        """[R, H + K] Weights less ½ Σ f², then factors. The FM needs only sums of these rows."""
        factors = self.factors.astype(np.float32)
        return np.hstack([self.weights - np.square(factors) @ self.factor_heads / 2, factors])

    def online_scores(self, rows: Array) -> Array:
        """[n, H] bias + Σ w + ½ Σ_k ((Σ f)² − Σ f²)"""
        return self.scores_of_sums(self.table.take(rows.T, axis=0).sum(axis=0))

    def scores_of_sums(self, sums: Array) -> Array:
        linear, factors = np.hsplit(sums, [len(self.links)])
        return np.asarray(self.bias + linear + np.square(factors) @ self.factor_heads / 2)

    def residuals(self, rows: Array) -> Array:
        return forward(self.layers, self.embedded(rows))[-1]

    def calibrate(self, scores: Array) -> Array:
        columns = [calibrated(s, shifts) for s, shifts in zip(scores.T, self.shifts, strict=True)]
        limited: Array = np.clip(np.stack(columns, axis=1), -SCORE_LIMIT, SCORE_LIMIT)
        return limited

    def scores(self, slots: Array) -> Array:
        """[n, H] The calibrated scores."""
        rows = self.rows_of(slots)
        return self.calibrate(self.online_scores(rows) + self.residuals(rows))

    def predict(self, slots: Array) -> dict[str, Array]:
        """The graph's outputs."""
        return self.outputs_of(self.scores(slots), slots[:, 0])

    def outputs_of(self, scores: Array, campaigns: Array) -> dict[str, Array]:
        """From calibrated scores [n, H], and the slot of each row's campaign."""
        columns = dict(zip(self.links, scores.T, strict=True))
        heads = {name: link.predict(columns[name]) for name, link in self.links.items()}
        if self.outputs:
            return self.outputs.predict(heads, columns, campaigns)
        return heads | {EXPECTED_VALUE: expected_value(heads)}

    def is_finite(self) -> bool:
        arrays = [self.bias, self.weights, self.factors, self.embeddings, self.shifts]
        arrays += [array for layer in self.layers for array in layer]
        return all(np.isfinite(array).all() for array in arrays)
