"""Cold start: what siblings have in common moves up to their parent, where a newcomer finds it.

An online model gives a parent and its first child equal credit, and later drift goes to whichever
weight moves most easily. So the children's mean weight is moved into the parent again and again.
That leaves the scores of well-known children as they are.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from online_models.heads import KalmanHead
from online_models.kalman import VARIANCE, WEIGHT
from online_models.layout import CAMPAIGN, Array, Layout

_UNSEEN = np.iinfo(np.int32).max


class Hierarchy:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._links = [link for chain in layout.hierarchy for link in pairwise(chain)]
        children = {child for child, _ in self._links}
        self._roots = sorted({CAMPAIGN, *(parent for _, parent in self._links)} - children)
        self._lowest = np.empty(0, np.int32)
        self._highest = np.empty(0, np.int32)
        """The least and greatest parent row seen with each row. If equal, that is its parent."""

    def observe(self, rows: Array, capacity: int) -> None:
        added = capacity - len(self._lowest)
        if added:
            self._lowest = np.append(self._lowest, np.full(added, _UNSEEN, np.int32))
            self._highest = np.append(self._highest, np.zeros(added, np.int32))
        for link in self._links:
            children, parents = (rows[:, self._layout.column_of(name)].copy() for name in link)
            np.minimum.at(self._lowest, children, parents)
            np.maximum.at(self._highest, children, parents)

    def recentre(self, head: KalmanHead, rows_of: Mapping[str, Array]) -> None:
        """`rows_of` gives each exact field's rows, sorted."""
        table, shared, _ = head.model.weights
        for child, _ in self._links:
            rows = rows_of[child]
            rows = rows[(self._lowest[rows] == self._highest[rows]) & (self._highest[rows] > 0)]
            parents, family = np.unique(self._highest[rows], return_inverse=True)
            known = self._known(head, child, rows)
            # The parent's own weight counts as one more sibling, pulling towards zero.
            total = np.bincount(family, known * table[rows, WEIGHT], len(parents))
            mean = (total - table[parents, WEIGHT]) / (np.bincount(family, known, len(parents)) + 1)
            mean *= table[parents, VARIANCE] > 0
            table[rows, WEIGHT] -= known * mean[family]
            table[parents, WEIGHT] += mean
        for root in self._roots:
            rows = rows_of[root]
            known = self._known(head, root, rows)
            if known.sum() > 1:
                mean = (known * table[rows, WEIGHT]).sum() / known.sum()
                table[rows, WEIGHT] -= known * mean
                shared[0, WEIGHT] += mean

    def forget(self, rows: Array) -> None:
        self._lowest[rows], self._highest[rows] = _UNSEEN, 0

    def state(self) -> dict[str, Any]:
        return {"lowest": self._lowest, "highest": self._highest}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._lowest, self._highest = state["lowest"], state["highest"]

    def _known(self, head: KalmanHead, field: str, rows: Array) -> Array:
        """From 0 to 1: how far evidence has replaced each weight's prior."""
        variance = head.model.weights.table[rows, VARIANCE].astype(np.float64)
        prior = head.priors.variance[self._layout.column_of(field)]
        return np.where(variance > 0, np.clip(1 - variance / prior, 0, 1), 0)
