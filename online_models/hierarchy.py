"""Cold start: what siblings have in common moves up to their parent, where a newcomer finds it.

An online model gives a parent and its first child equal credit, and later drift goes to whichever
weight moves most easily. So what the children share is moved into the parent again and again.
That leaves the score of every child that has been learned as it is.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from online_models.compiled import compiled
from online_models.heads import KalmanHead
from online_models.kalman import VARIANCE, WEIGHT
from online_models.layout import CAMPAIGN, Array, Layout

_UNSEEN = np.iinfo(np.int32).max


class Hierarchy:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._links = [link for chain in layout.hierarchy for link in pairwise(chain)]
        columns = [list(map(layout.column_of, link)) for link in self._links]
        self._columns = np.array(columns, np.int64).reshape(-1, 2)
        children = {child for child, _ in self._links}
        self._roots = sorted({CAMPAIGN, *(parent for _, parent in self._links)} - children)
        self._lowest = np.empty(0, np.int32)
        self._highest = np.empty(0, np.int32)
        """The least and greatest parent row seen with each row. If equal, that is its parent."""

    def observe(self, rows: Array, sighted: Array, capacity: int) -> None:
        added = capacity - len(self._lowest)
        if added:
            self._lowest = np.append(self._lowest, np.full(added, _UNSEEN, np.int32))
            self._highest = np.append(self._highest, np.zeros(added, np.int32))
        _note_parents(rows, sighted, self._columns, self._lowest, self._highest)

    def recentre(self, head: KalmanHead, rows_of: Mapping[str, Array]) -> None:
        """`rows_of` gives each exact field's rows, sorted."""
        table, shared, _ = head.model.weights
        for child, parent in self._links:
            rows = rows_of[child]
            parents = np.where(self._lowest[rows] == self._highest[rows], self._highest[rows], 0)
            _lift(table, rows, parents, self._prior(head, child), self._prior(head, parent))
        for root in self._roots:
            rows = rows_of[root]
            shared[0, WEIGHT] += _lift(table, rows, 0 * rows, self._prior(head, root), np.inf)

    def forget(self, rows: Array) -> None:
        self._lowest[rows], self._highest[rows] = _UNSEEN, 0

    def state(self) -> dict[str, Any]:
        return {"lowest": self._lowest, "highest": self._highest}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._lowest, self._highest = state["lowest"], state["highest"]

    def _prior(self, head: KalmanHead, field: str) -> float:
        return float(head.priors.variance[self._layout.column_of(field), 0])


@compiled(cache=True)
def _note_parents(rows: Array, sighted: Array, links: Array, lowest: Array, highest: Array) -> None:
    for i in range(len(rows)):
        for link in range(len(links) * sighted[i]):
            child, parent = rows[i, links[link, 0]], rows[i, links[link, 1]]
            if parent < lowest[child]:
                lowest[child] = parent
            if parent > highest[child]:
                highest[child] = parent


@compiled(cache=True, allocates=True)
def _lift(table: Array, rows: Array, parents: Array, prior: float, parent_prior: float) -> float:
    """Move weight between each family and its parent until the priors are in balance:
    Σ child / prior = parent / parent_prior. Each child loses exactly what its parent gains. With
    no `parent_prior` the parent is the bias, and what it gains is returned.
    """
    to_bias, pull = np.isinf(parent_prior), prior / parent_prior
    families = 1
    for parent in parents:
        families = max(families, parent + 1)
    moves, counts, learned = np.zeros(families), np.zeros(families), np.zeros(len(rows))
    for i, row in enumerate(rows):
        if table[row, VARIANCE] > 0 and (to_bias or table[parents[i], VARIANCE] > 0):
            learned[i] = 1
            moves[parents[i]] += table[row, WEIGHT]
            counts[parents[i]] += 1
    for parent in parents:
        if counts[parent] > 0:
            moves[parent] = (moves[parent] - pull * table[parent, WEIGHT]) / (counts[parent] + pull)
            counts[parent] = 0
            table[parent, WEIGHT] += 0.0 if to_bias else moves[parent]
    for i, row in enumerate(rows):
        table[row, WEIGHT] -= learned[i] * moves[parents[i]]
    return float(moves[0])
