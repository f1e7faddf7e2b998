"""What each value's weights are worth: how often it will come, times how far it moves a score."""

from collections.abc import Sequence

import numpy as np

from bidloop_contract.arrays import Array
from online_models.heads import KalmanHead
from online_models.kalman import FACTORS, VARIANCE, WEIGHT
from online_models.layout import IndexSource
from online_models.slot_table import SlotTable

_LOSS_PER_SQUARE = 0.125
"""A score that is off by d adds at most about this share of d² to the log loss."""
_OFTEN = 32
_LEAST_TIME = 4096
"""In events."""
_KEPT_FOR_THE_NET = 0.001
"""More than any budget for pruning."""


def least_needed(table: SlotTable, heads: Sequence[KalmanHead], most: int) -> tuple[Array, Array]:
    """If more than `most` rows can be evicted: all but the best `most / 2`, and their worth.

    What is still unknown of a weight counts too, so a frequent value stays even with no effect.
    """
    rows = table.value_rows(table.layout.having(IndexSource.HASHED, IndexSource.CROSS))
    if len(rows) <= most:
        return rows[:0], rows[:0]
    squares = np.zeros(len(rows), np.float32)
    for head in heads:
        unsure = head.model.weights.table[rows, VARIANCE]
        squares += np.where(unsure > 0, unsure, priors_of(table, head, rows)[:, 0])
        squares += _squared_effects(table, head, rows)
    worth = _coming_sightings(table, rows)[0] * squares
    chosen = np.sort(np.argsort(worth, kind="stable")[: len(rows) - most // 2])
    return rows[chosen], worth[chosen]


def worth_in_a_version(
    table: SlotTable, heads: Sequence[KalmanHead] | None, rows: Array, embedded: int
) -> tuple[Array, Array]:
    """A teacher's `uses` and `worth` for these rows. Without `heads` all have the same effect."""
    fields = table.layout.fields
    sources = IndexSource.HASHED, IndexSource.EXACT, IndexSource.CROSS
    values = table.value_rows([field for field in fields[1:] if field.source in sources])
    uses, worth = table.sightings.copy(), np.full(len(table.sightings), np.inf, np.float32)
    uses[values], new = _coming_sightings(table, values)
    uses[table.rows_at(np.array([field.rare_slot for field in fields]))] += new
    uses /= max(table.events, 1)
    squares = sum(_squared_effects(table, head, values) for head in heads) if heads else 1e9
    worth[values] = _LOSS_PER_SQUARE * uses[values] * squares
    frequent = values[table.sightings[values] >= _OFTEN]
    frequent = frequent[np.argsort(-table.sightings[frequent], kind="stable")[:embedded]]
    worth[frequent] = np.maximum(worth[frequent], _KEPT_FOR_THE_NET)
    return uses[rows], worth[rows]


def priors_of(table: SlotTable, head: KalmanHead, rows: Array) -> Array:
    """[n, 3]: the variance with which each row's weight, factors and lateness would start."""
    columns = [table.layout.column_of(field.name) for field in table.layout.fields]
    return np.asarray(head.priors.variance[columns].take(table.fields_of(rows), axis=0))


def _coming_sightings(table: SlotTable, rows: Array) -> tuple[Array, Array]:
    """In as much traffic again: those of each row, and by field those of values that are new.

    It is Good and Turing's estimate. If hardly any of a field's values came twice, then those that
    came once will hardly come again. A value that is new and frequent counts by its own time.
    """
    seen, fields = table.sightings[rows], table.fields_of(rows)
    places = fields * 4 + np.ceil(seen).clip(1, 4).astype(np.intp) - 1
    counts = np.bincount(places, minlength=4 * len(table.layout.fields)).reshape(-1, 4)
    shares = np.ones(counts.shape, np.float32)
    shares[:, :2] = np.minimum((counts[:, 1:3] + 1) / (counts[:, :2] + 1) * [2, 3 / 2], 1)
    lately = (seen - 2) * table.events / np.maximum(table.events - table.since[rows], _LEAST_TIME)
    return np.maximum(seen * shares.take(places), lately), counts[:, 0]


def _squared_effects(table: SlotTable, head: KalmanHead, rows: Array) -> Array:
    """Factors start at random, so they count only as far as they have been learned."""
    weights, count = head.model.weights.table, head.model.factors
    squares = np.zeros(len(rows), np.float32)
    learned = np.flatnonzero(weights[rows, VARIANCE])
    own = weights.take(rows[learned], axis=0)
    squares[learned] = np.square(own[:, WEIGHT])
    if count:
        means, unsure = np.square(own[:, FACTORS : FACTORS + count]), own[:, FACTORS + count :]
        met = (means.mean(axis=1) * table.sightings[rows[learned]]).sum() / max(table.events, 1)
        known = (1 - unsure / priors_of(table, head, rows[learned])[:, 1:2]).clip(0)
        squares[learned] += met * (means * known).sum(axis=1)
    return squares
