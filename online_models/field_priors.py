"""Each field's prior, tuned on the loss of predictions made before learning.

One prior cannot suit a field that decides everything and one that is noise. The kernel adds up
the loss's slope and curvature in the log of each field's prior variance: for weights, factors and
lateness. Here they give a Newton step, and the field's weights become what they would be under the
new prior. A number's buckets also have a prior mean, which rises or falls along them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from online_models.kalman import FACTORS, LATENESS, SWEPT, VARIANCE, WEIGHT, Priors, Weights
from online_models.layout import Field, IndexSource, Layout
from streams.kernels import kernel, step

_FIRST_PRECISION, _MOST_PRECISION = 0.25, 30.0
"""Of the log of a prior. The limit lets it go on moving."""
_LEAST_STEP, _MOST_STEP = 0.15, 0.7
_LOWEST, _HIGHEST = 0.02, np.array([20.0, 6.0, 50.0])
"""How far the three priors may move from their start."""
_STRONG_FIELD = 2.0
"""A variance that a field may reach however many others there are."""
_SLOPE_VARIANCE = 0.003
"""Of a number's change in the score from one bucket to the next."""


class FieldPriors:
    def __init__(self, layout: Layout, priors: Priors, cautious: bool) -> None:
        """`cautious` is for amounts, where one large one can look like much evidence."""
        self._priors, self._layout = priors, layout
        self._first = layout.starts
        start = priors.variance[self._first].astype(np.float64)
        self._lowest, self._highest = start * _LOWEST, start * _HIGHEST
        # Drift keeps a variance near √drift. Under a prior that low, a weight would look unlearned.
        settled = np.minimum(3 * np.sqrt(priors.drift[self._first]), start[:, 0])
        self._lowest[:, 0] = np.maximum(self._lowest[:, 0], settled)
        self._highest[:, 0] = np.maximum(self._highest[:, 0], _STRONG_FIELD)
        self._precision = np.full_like(start, 1 if cautious else _FIRST_PRECISION)
        self._numbers = layout.having(IndexSource.NUMBER)
        self._means = {field.name: np.zeros(field.size) for field in self._numbers}

    def cap(self, share: float) -> None:
        """Keep every prior but the campaign's at or below this share of its start."""
        self._priors.variance[1:] *= share
        self._highest[1:] = self._priors.variance[self._first[1:]]
        self._lowest = np.minimum(self._lowest, self._highest)

    def adapt(self, weights: Weights, slot_of: Array) -> None:
        table = weights.table
        buckets = _learned(self._numbers, table, slot_of)
        for field, rows, places in buckets:
            table[rows, WEIGHT] -= self._means[field.name][places]
        self._adapt_variances(weights, slot_of)
        for field, rows, places in buckets:
            table[rows, WEIGHT] += self._means[field.name][places]
            self._adapt_means(table, field, rows, places)

    def state(self) -> dict[str, Any]:
        variance, evidence = self._priors.variance, self._priors.evidence
        tuning = {"precision": self._precision, "means": self._means}
        return {"priors": variance, "evidence": evidence, **tuning}

    def restore(self, state: Mapping[str, Any], earlier: Layout) -> None:
        for old, field in self._layout.kept_from(earlier):
            was, now = earlier.columns_of(old), self._layout.columns_of(field)
            width = min(old.width, field.width)
            self._priors.variance[now] = state["priors"][was.start]
            self._priors.evidence[now][:width] = state["evidence"][was][:width]
            precision = state["precision"][earlier.fields.index(old)]
            self._precision[self._layout.fields.index(field)] = precision
            if field.name in state["means"]:
                self._means[field.name][:] = state["means"][field.name]

    def _adapt_variances(self, weights: Weights, slot_of: Array) -> None:
        variance, evidence = self._priors.variance, self._priors.evidence
        now = variance[self._first].astype(np.float64)
        slope, curvature = np.add.reduceat(evidence, self._first).transpose(2, 0, 1)
        slope, curvature = slope / now, curvature / now**2
        move = np.clip(-slope / (self._precision + curvature), -_MOST_STEP, _MOST_STEP)
        moved = np.abs(move) > _LEAST_STEP
        new = np.clip(now * np.exp(move), self._lowest, self._highest)
        changes = np.stack([now, now])
        for f, part in np.argwhere(moved | (curvature > _MOST_PRECISION)).tolist():
            columns = self._layout.columns_of(self._layout.fields[f])
            precision = self._precision[f, part] + curvature[f, part]
            self._precision[f, part], evidence[columns, part] = min(precision, _MOST_PRECISION), 0
            if moved[f, part] and np.float32(new[f, part]) != now[f, part]:
                variance[columns, part] = changes[1, f, part] = new[f, part]
        if (changes[1] != now).any():
            _replace_priors(weights.table, weights.notes, slot_of, self._layout.offsets, *changes)

    def _adapt_means(self, table: Array, field: Field, rows: Array, places: Array) -> None:
        """A straight line through what the labels alone say of each bucket."""
        prior = float(self._priors.variance[self._layout.column_of(field.name), 0])
        unsure, means = np.minimum(table[rows, VARIANCE] / prior, 1), self._means[field.name]
        precisions = (1 - unsure) / prior + 1e-9
        pulls = (table[rows, WEIGHT] - means[places] * unsure) / prior
        ranks = np.arange(len(rows)) - np.average(np.arange(len(rows)), weights=precisions)
        slope = (ranks * pulls).sum() / ((ranks**2 * precisions).sum() + 1 / _SLOPE_VARIANCE)
        table[rows, WEIGHT] += (slope * ranks - means[places]) * unsure
        means[places] = slope * ranks


def _learned(fields: list[Field], table: Array, slot_of: Array) -> list[tuple[Field, Array, Array]]:
    """For each number, the buckets' rows that have weights, and their rising indexes."""
    if not fields:
        return []
    rows = np.flatnonzero((fields[0].offset <= slot_of) & (slot_of <= fields[-1].rare_slot))
    rows = rows[np.argsort(slot_of[rows])]
    rows = rows[table[rows, VARIANCE] > 0]
    by_field = ((field, rows[field.holds(slot_of[rows])]) for field in fields)
    return [(field, own, slot_of[own] - field.offset) for field, own in by_field if len(own)]


@kernel
def _replace_priors(
    table: Array, notes: Array, slot_of: Array, offsets: Array, old: Array, new: Array
) -> None:
    """`old` and `new` have each field's three priors."""
    for row in range(len(slot_of)):
        if table[row, VARIANCE] > 0:
            f, before = np.searchsorted(offsets, slot_of[row], "right") - 1, table[row, WEIGHT]
            _replace_prior(table[row, :FACTORS], old[f, 0], new[f, 0])
            _replace_prior(table[row, FACTORS:], old[f, 1], new[f, 1])
            _replace_prior(notes[row, LATENESS : LATENESS + 2], old[f, 2], new[f, 2])
            notes[row, SWEPT] += table[row, WEIGHT] - before  # that was no sign of drift


@step
def _replace_prior(part: Array, old: float, new: float) -> None:
    """`part` has means and then their variances.

    Precision is the prior's plus the data's, and mean × precision is the data's alone.
    """
    if old == new:
        return
    count, added = len(part) // 2, 1 / new - 1 / old
    for mean in range(count):
        before = min(np.float64(part[mean + count]), old)
        shrink = 1 / (1 + before * added)
        part[mean] *= shrink
        part[mean + count] = before * shrink
