"""Each field's prior variance, tuned on the loss of predictions made before learning.

One prior cannot suit a field that decides everything and one that is noise. The kernel adds up
the loss's slope and curvature in the log of each field's prior, for weights and for factors. Here
they give a Newton step, and the field's weights become what they would be under the new prior.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from online_models.kalman import FACTORS, VARIANCE, WEIGHT, Priors
from online_models.layout import Layout
from streams.kernels import kernel

_FIRST_PRECISION, _MOST_PRECISION = 1.0, 30.0
"""Of the log of a prior. The limit lets it go on moving."""
_LEAST_STEP, _MOST_STEP = 0.15, 0.7
_LOWEST, _HIGHEST = 0.02, np.array([20.0, 6.0])
"""How far the priors of weights and of factors may move from their start."""


class FieldPriors:
    def __init__(self, layout: Layout, priors: Priors) -> None:
        self._priors, self._layout = priors, layout
        self._first = np.array([layout.column_of(field.name) for field in layout.fields])
        self._start = priors.variance[self._first].astype(np.float64)
        self._lowest = self._start * _LOWEST
        # Drift keeps a variance near √drift. Under a prior that low, a weight would look unlearned.
        settled = np.minimum(3 * np.sqrt(priors.drift[self._first]), self._start[:, 0])
        self._lowest[:, 0] = np.maximum(self._lowest[:, 0], settled)
        self._precision = np.full_like(self._start, _FIRST_PRECISION)

    def adapt(self, table: Array, slot_of: Array) -> None:
        variance, evidence = self._priors.variance, self._priors.evidence
        now = variance[self._first].astype(np.float64)
        slope, curvature = np.add.reduceat(evidence, self._first).transpose(2, 0, 1)
        slope, curvature = slope / now, curvature / now**2
        step = np.clip(-slope / (self._precision + curvature), -_MOST_STEP, _MOST_STEP)
        moved = np.abs(step) > _LEAST_STEP
        new = np.clip(now * np.exp(step), self._lowest, self._start * _HIGHEST)
        for f, part in np.argwhere(moved | (curvature > _MOST_PRECISION)).tolist():
            field = self._layout.fields[f]
            columns = self._layout.columns_of(field)
            precision = self._precision[f, part] + curvature[f, part]
            self._precision[f, part], evidence[columns, part] = min(precision, _MOST_PRECISION), 0
            if moved[f, part] and np.float32(new[f, part]) != now[f, part]:
                variance[columns, part] = new[f, part]
                slots = field.offset, field.rare_slot
                _replace_prior(table, slot_of, *slots, part, now[f, part], new[f, part])

    def state(self) -> dict[str, Any]:
        variance, evidence = self._priors.variance, self._priors.evidence
        return {"priors": variance, "evidence": evidence, "precision": self._precision}

    def restore(self, state: Mapping[str, Any], earlier: Layout) -> None:
        for old, field in self._layout.kept_from(earlier):
            was, now = earlier.columns_of(old), self._layout.columns_of(field)
            width = min(old.width, field.width)
            self._priors.variance[now] = state["priors"][was.start]
            self._priors.evidence[now][:width] = state["evidence"][was][:width]
            precision = state["precision"][earlier.fields.index(old)]
            self._precision[self._layout.fields.index(field)] = precision


@kernel
def _replace_prior(
    table: Array, slot_of: Array, first: int, last: int, of_factors: int, old: float, new: float
) -> None:
    """Precision is the prior's plus the data's, and mean × precision is the data's alone."""
    count = (table.shape[1] - FACTORS) // 2 if of_factors else 1
    start, added = FACTORS if of_factors else WEIGHT, 1 / new - 1 / old
    for row in range(len(slot_of)):
        if np.uint32(slot_of[row] - first) <= last - first and table[row, VARIANCE] > 0:
            for mean in range(start, start + count):
                before = min(np.float64(table[row, mean + count]), old)
                shrink = 1 / (1 + before * added)
                table[row, mean] *= shrink
                table[row, mean + count] = before * shrink
