"""What each value's weights are worth: how often it will come, times how far it moves a score."""

from collections.abc import Sequence

import numpy as np

from bidloop_contract.arrays import Array
from online_models.heads import KalmanHead
from online_models.kalman import FACTORS, VARIANCE, WEIGHT
from online_models.layout import IndexSource
from online_models.slot_table import SlotTable
from streams.kernels import kernel

_LOSS_PER_SQUARE = 0.125
"""A score that is off by d adds at most about this share of d² to the log loss."""
_UNKNOWN_SQUARE = 1e9
"""For a stock model, of whose values none may pass for noise."""
_OFTEN = 32
_LEAST_TIME = 4096
"""In events."""
_UNSETTLED = 1000
"""In sightings. Beyond some such number, drift holds a weight's precision down."""
_KEPT_FOR_THE_NET = 0.001
"""More than any budget for pruning."""


def least_needed(table: SlotTable, heads: Sequence[KalmanHead], most: int) -> tuple[Array, Array]:
    """If more than `most` rows can be evicted: all but the best `most / 2`, and their worth.

    What is still unknown of a weight counts too, so a frequent value stays even with no effect.
    """
    rows = table.value_rows(table.layout.having(IndexSource.HASHED, IndexSource.CROSS))
    if len(rows) <= most:
        return rows[:0], rows[:0]
    fields = table.fields_of(rows)
    squares = _squared_effects(table, heads, rows, fields, doubt=1.0)
    worth = _coming_sightings(table, rows, fields)[0] * squares
    chosen = np.flatnonzero(_ranked_below(worth, len(rows) - most // 2))
    return rows[chosen], worth[chosen]


def worth_in_a_version(
    table: SlotTable, heads: Sequence[KalmanHead] | None, rows: Array, embedded: int
) -> tuple[Array, Array]:
    """A teacher's `uses` and `worth` for these rows. Without `heads` all have the same effect."""
    fields = table.layout.fields
    sources = IndexSource.HASHED, IndexSource.EXACT, IndexSource.CROSS
    values = table.value_rows([field for field in fields[1:] if field.source in sources])
    uses, worth = table.sightings.copy(), np.full(len(table.sightings), np.inf, np.float32)
    owners = table.fields_of(values)
    uses[values], new = _coming_sightings(table, values, owners)
    uses[table.rows_at(np.array([field.rare_slot for field in fields]))] += new
    uses /= max(table.events, 1)
    squares = (
        _squared_effects(table, heads, values, owners, doubt=0.0, by_rate=True)
        if heads
        else _UNKNOWN_SQUARE
    )
    worth[values] = _LOSS_PER_SQUARE * uses[values] * squares
    frequent = values[table.sightings[values] >= _OFTEN]
    frequent = frequent[np.argsort(-table.sightings[frequent], kind="stable")[:embedded]]
    worth[frequent] = np.maximum(worth[frequent], _KEPT_FOR_THE_NET)
    return uses[rows], worth[rows]


def priors_by_field(table: SlotTable, head: KalmanHead) -> Array:
    """[F, 3]: the variance with which a weight, factors and a lateness would start."""
    return head.priors.variance.take(table.layout.starts, axis=0)


def _ranked_below(worth: Array, count: int) -> Array:
    """The least `count`, and of equal ones the first."""
    limit = np.partition(worth, count - 1)[count - 1]
    below: Array = worth < limit
    below[np.flatnonzero(worth == limit)[: count - np.count_nonzero(below)]] = True
    return below


def _coming_sightings(table: SlotTable, rows: Array, fields: Array) -> tuple[Array, Array]:
    """In as much traffic again: those of each row, and by field those of values that are new.

    It is Good and Turing's estimate. If hardly any of a field's values came twice, then those that
    came once will hardly come again. A value that is new and frequent counts by its own time.
    """
    seen = table.sightings[rows]
    places = fields * 4 + np.ceil(seen).clip(1, 4).astype(np.intp) - 1
    counts = np.bincount(places, minlength=4 * len(table.layout.fields)).reshape(-1, 4)
    shares = np.ones(counts.shape, np.float32)
    shares[:, :2] = np.minimum((counts[:, 1:3] + 1) / (counts[:, :2] + 1) * [2, 3 / 2], 1)
    lately = (seen - 2) * table.events / np.maximum(table.events - table.since[rows], _LEAST_TIME)
    return np.maximum(seen * shares.take(places), lately), counts[:, 0]


def _squared_effects(
    table: SlotTable,
    heads: Sequence[KalmanHead],
    rows: Array,
    fields: Array,
    doubt: float,
    by_rate: bool = False,
) -> Array:
    """Over all heads. `doubt` is how much a weight's variance counts beside its square."""
    squares, shares = np.zeros(len(rows), np.float32), table.sightings / max(table.events, 1)
    for head in heads:
        weights, priors = head.model.weights.table, priors_by_field(table, head)
        own = np.zeros_like(squares) if by_rate else squares
        _add_squares(weights, rows, fields, priors, shares, doubt, own)
        if by_rate:
            gained = 1 / weights[rows, VARIANCE].clip(1e-9) - 1 / priors[fields, 0]
            gained = gained.clip(0) * (weights[rows, VARIANCE] > 0)
            squares += own * _relative_rates(gained, table.sightings[rows])
    return squares


def _relative_rates(precisions: Array, sightings: Array) -> Array:
    """At least 1. Where few events are positive, a rare value that has many holds much of the loss.

    A weight gains precision with each positive, and hardly with a negative.
    """
    young = sightings < _UNSETTLED
    usual = (precisions[young].sum() + 1) / (sightings[young].sum() + 1)
    rates: Array = np.maximum(precisions / np.maximum(sightings, 1) / usual, 1)
    return rates


@kernel
def _add_squares(
    weights: Array,
    rows: Array,
    fields: Array,
    priors: Array,
    shares: Array,
    doubt: float,
    squares: Array,
) -> None:
    """A factor counts by the size of those that it meets, and as far as it has been learned."""
    count, met = weights.shape[1] // 2 - 1, 0.0
    for row in rows:
        for k in range(FACTORS, FACTORS + count):
            met += shares[row] * weights[row, k] ** 2 / count
    for at, row in enumerate(rows):
        own, prior = weights[row], priors[fields[at]]
        if own[VARIANCE] == 0:
            squares[at] += doubt * prior[0]
            continue
        squares[at] += own[WEIGHT] ** 2 + doubt * own[VARIANCE]
        for k in range(FACTORS, FACTORS + count):
            squares[at] += met * own[k] ** 2 * max(1 - own[k + count] / prior[1], 0)
