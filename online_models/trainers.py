"""Several trainers at once, each on a thread with its own copy of the rows that it needs.

They learn shares of a round of steps, and then their changes are merged in precisions. A plain sum
diverges, since all of them correct the same error. So it is divided by the root of their number.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from bidloop_contract.arrays import Array, Float32s, Float64s, Int32s
from online_models import kalman
from online_models.kalman import CAME, FACTORS, OWED, Loss, Priors, Steps, Weights
from streams.kernels import kernel

_FIRST_SHARE, _LARGEST_SHARE = 16, 4096
_STABLE = 65_536
"""A share times the square of the number of trainers may be no more than this."""
_GROWTH = 32
"""A round has at most one in so many of the events before it."""


class _Share(NamedTuple):
    rows: Int32s
    weights: Weights
    evidence: Float64s
    scores: Float32s


def test_then_train(
    weights: Weights,
    priors: Priors,
    loss: Loss,
    rows: Array,
    keys: Array,
    steps: Steps,
    trainers: int,
    events_before: int,
) -> Array:
    """As `kalman.run` does, for a head that has one bucket."""
    scores, start = np.empty((len(steps.picks), 1), np.float32), 0
    most = min(_LARGEST_SHARE, _STABLE // trainers**2)
    while start < len(scores):
        size = trainers * min(
            max((events_before + start) // _GROWTH // trainers, _FIRST_SHARE), most
        )
        places = [slice(start + first, start + size, trainers) for first in range(trainers)]
        own = _some(steps, slice(start, start + size))
        kalman.start_rows(weights, priors, rows, keys, own)
        shares = [_some(steps, at) for at in places]
        learned = [*_threads(trainers).map(partial(_learn, weights, priors, loss, rows), shares)]
        for at, share in zip(places, learned, strict=True):
            scores[at] = share.scores
        _merge(weights, priors, learned)
        start += size
    return scores


def _some(steps: Steps, chosen: slice) -> Steps:
    return Steps._make(column[chosen].copy() for column in steps)


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "trainer")


def _learn(weights: Weights, priors: Priors, loss: Loss, rows: Array, steps: Steps) -> _Share:
    own = rows.take(steps.picks, axis=0)
    used = np.zeros(own.size + 1, np.int32)
    used = used[: _renumber(own.reshape(-1), np.zeros(len(weights.table), np.int32), used)]
    table, notes = (array.take(used, axis=0) for array in (weights.table, weights.notes))
    copy = Weights(table, weights.shared.copy(), weights.offsets, notes, weights.cohorts.copy())
    priors = priors._replace(evidence=np.zeros_like(priors.evidence))
    steps, scores = steps._replace(picks=np.arange(len(own))), np.empty((len(own), 1), np.float32)
    lanes, no_keys = (0,) * (table.shape[1] // 2 - 1), np.empty(0, np.uint64)
    kalman.run(copy, priors, loss, lanes, own, None, no_keys, steps, scores)
    return _Share(used, copy, priors.evidence, scores)


def _merge(weights: Weights, priors: Priors, shares: list[_Share]) -> None:
    rows = np.concatenate([share.rows for share in shares])
    tables = np.concatenate([share.weights.table for share in shares])
    _merge_rows(weights.table, rows, tables, np.argsort(rows, kind="stable"))
    biases = np.concatenate([share.weights.shared for share in shares])
    turns = np.arange(len(shares))
    _merge_rows(weights.shared[:, :FACTORS], turns * 0, biases[:, :FACTORS], turns)
    weights.shared[0, OWED] = biases[:, OWED].mean()
    tallies = weights.cohorts[:, CAME:]
    tallies += sum(share.weights.cohorts[:, CAME:] - tallies for share in shares)
    priors.evidence[:] += sum(share.evidence for share in shares)


@kernel
def _renumber(cells: Array, places: Array, used: Array) -> int:
    """Number the rows in `cells` from 1, as they come. `used` gets their old numbers."""
    count = 1
    for at, row in enumerate(cells):
        if row and not places[row]:
            places[row], used[count] = count, row
            count += 1
        cells[at] = places[row]
    return count


@kernel
def _merge_rows(table: Array, rows: Array, copies: Array, order: Array) -> None:
    """`copies` are of these `rows`, which `order` sorts."""
    factors, first = table.shape[1] // 2 - 1, 0
    while first < len(order):
        row, end, changed = rows[order[first]], first, 0
        while end < len(order) and rows[order[end]] == row:
            changed += copies[order[end], 0] != table[row, 0]
            end += 1
        first, own = end, order[first:end]
        if not changed:
            continue
        for k in range(factors + 1):
            mean, unsure = (k + 1, k + 1 + factors) if k else (0, 1)
            before, gained, pull = 1 / np.float64(table[row, unsure]), 0.0, 0.0
            for at in own:
                precision = 1 / np.float64(copies[at, unsure])
                gained += precision - before
                pull += precision * (copies[at, mean] - table[row, mean])
            table[row, unsure] = 1 / (before + gained / np.sqrt(changed))
            table[row, mean] += table[row, unsure] * pull / np.sqrt(changed)
