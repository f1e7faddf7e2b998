"""How fast each field's weights go out of date, learned from the way in which they move.

A weight that keeps up with the truth moves at random. One that lags goes on in the direction of its
last moves, and one that is too nervous takes them back. Each field's moves are tested for both, and
decide the variance that its weights gain with time.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.durations import DAY, HOUR
from online_models.kalman import RECENT, SWEPT, VARIANCE, WEIGHT, Priors, Weights
from online_models.layout import IndexSource, Layout
from streams.kernels import kernel

_PERIOD = 6 * HOUR
_KEPT, _EVIDENCE_KEPT = 0.85, 0.98
"""What a period leaves of a weight's recent moves, and of the test's sum."""
_TO_RAISE, _TO_LOWER = 2.3, -1.0
"""In standard errors."""
_FIRST_DRIFT, _MOST_DRIFT, _STEP = 2e-3, 0.2, 3.0
_DRIFT, _SUM, _SQUARES = range(3)


class FieldDrift:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._period = layout, 0
        self._fields = np.zeros((len(layout.fields), 3))
        texts = IndexSource.HASHED, IndexSource.EXACT, IndexSource.CROSS
        self._moves = np.array([field.source in texts for field in layout.fields])

    @property
    def by_field(self) -> Array:
        """The variance that a weight gains in a day."""
        return self._fields[:, _DRIFT]

    def advance(self, clock: int, weights: Weights, priors: Priors, slot_of: Array) -> None:
        if not (periods := clock // _PERIOD - self._period):
            return
        self._period += periods
        drift, total, squares = self._fields.T
        gains, most = drift * (periods * _PERIOD / DAY), priors.variance[self._layout.starts, 0]
        _sweep(
            weights.table, weights.notes, slot_of, self._layout.offsets, gains, most, self._fields
        )
        errors = total / np.sqrt(squares + 1e-9) * self._moves
        lags, jitters = errors > _TO_RAISE, errors < _TO_LOWER
        drift[lags] = (drift[lags] * _STEP).clip(_FIRST_DRIFT, _MOST_DRIFT)
        drift[jitters] /= _STEP
        kept = _EVIDENCE_KEPT * ~(lags | jitters)
        total *= kept
        squares *= kept**2

    def state(self) -> dict[str, Any]:
        return {"period": self._period, "fields": self._fields}

    def restore(self, state: Mapping[str, Any], earlier: Layout) -> None:
        self._period = state["period"]
        for old, field in self._layout.kept_from(earlier):
            was = state["fields"][earlier.fields.index(old)]
            self._fields[self._layout.fields.index(field)] = was


@kernel
def _sweep(
    table: Array,
    notes: Array,
    slot_of: Array,
    offsets: Array,
    gains: Array,
    most: Array,
    fields: Array,
) -> None:
    """A move over its variance is the sum of the period's residuals."""
    for row in range(len(slot_of)):
        variance = table[row, VARIANCE]
        if variance > 0:
            field = np.searchsorted(offsets, slot_of[row], "right") - 1
            move = table[row, WEIGHT] - notes[row, SWEPT]
            agreement = move / variance * notes[row, RECENT]
            fields[field, _SUM] += agreement
            fields[field, _SQUARES] += agreement**2
            notes[row, SWEPT] = table[row, WEIGHT]
            notes[row, RECENT] = _KEPT * notes[row, RECENT] + move
            table[row, VARIANCE] = max(min(variance + gains[field], most[field]), variance)
