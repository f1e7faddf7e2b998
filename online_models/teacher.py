"""The online models frozen at one moment, as plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np

from bidloop_contract.arrays import Array, Float32s, Int32s
from online_models.content.published import Content
from online_models.goal_outputs import GoalOutputs
from online_models.layout import Layout
from online_models.slot_index import SlotIndex

HEADS = ("p_click", "p_conversion", "value")
"""Those of a config without [goals]."""


class Link(IntEnum):
    """How a score becomes a prediction."""

    LOGISTIC = 0
    """1 / (1 + exp(−score))"""
    HAZARD = 1
    """1 − exp(−exp(score))"""
    LOG = 2
    """exp(score)"""

    def predict(self, scores: Array) -> Array:
        rate = np.exp(np.minimum(scores, 60))
        if self is Link.LOGISTIC:
            rate = rate / (1 + rate)
        return -np.expm1(-rate) if self is Link.HAZARD else rate


@dataclass(frozen=True)
class TeacherHead:
    """One head. Whatever depends on the campaign alone, such as its delays, is in `weights`."""

    link: Link
    bias: float
    weights: Float32s
    """[R] float32."""
    factors: Float32s
    """[R, k] float32. k is 0 for a linear model."""
    copied: bool = True
    """False for a stock River model, whose weights cannot be copied: these are then zero."""
    hazard_shares: Float32s | None = None
    """[c, K]: each delay bucket's share of the hazard, for each of the first c rows. These are
    NO_SLOT and the campaign's slots. None unless the head learns from buckets."""

    def shifted(self, shifts: Array) -> "TeacherHead":
        """With a shift for each campaign. The first, for none, goes into the bias."""
        weights = self.weights.copy()
        weights[: len(shifts)] += shifts - shifts[0]
        return replace(self, bias=self.bias + float(shifts[0]), weights=weights)

    def score(self, rows: Array) -> Array:
        """bias + Σ w + ½ Σ_k ((Σ f)² − Σ f²), over the columns of `rows`."""
        columns = np.ascontiguousarray(rows.T)  # numpy sums fastest over the first axis
        factors = self.factors.take(columns, axis=0)
        pairs = np.square(factors.sum(axis=0)) - np.square(factors).sum(axis=0)
        scores: Array = self.bias + self.weights.take(columns).sum(axis=0) + pairs.sum(axis=1) / 2
        return scores


@dataclass(frozen=True)
class Teacher:
    layout: Layout
    slots: Int32s
    """[R] int32, rising: the slots in use. The first is NO_SLOT, whose weights are zero, and
    each field's rare and missing slots are among them."""
    vocabulary: Mapping[str, Mapping[str, int]]
    """For each exact field, the slot of each value."""
    heads: Mapping[str, TeacherHead]
    """Those that the logs can train."""
    order: tuple[str, ...] = HEADS
    """All heads, as the columns of scores have them."""
    outputs: GoalOutputs | None = None
    """None where the heads are the outputs."""
    uses: Float32s | None = None
    """[R]: the share of coming events that are expected to have each row."""
    worth: Float32s | None = None
    """[R]: the share of the log loss that it would cost to prune each. Infinite if it must stay."""
    content: Content | None = None
    pruned: int = 0
    pruning_cost: float = 0.0

    def without_least(self, count: int, kept: Array | None = None) -> Self:
        """Prune up to so many rows, but not those of the `kept` slots.

        Their values will take their field's rare row, so that gets their mean weight.
        """
        if self.uses is None or self.worth is None:
            return self
        worth = np.where(np.isin(self.slots, [] if kept is None else kept), np.inf, self.worth)
        gone = np.argsort(worth, kind="stable")[: min(count, np.isfinite(worth).sum())]
        rare = np.searchsorted(self.slots, [field.rare_slot for field in self.layout.fields])
        heirs, stays = rare[rare.searchsorted(gone)], np.delete(np.arange(len(worth)), gone)
        uses, heads = self.uses + np.bincount(heirs, self.uses[gone], len(worth)), {}
        for name, head in self.heads.items():
            gaps = (head.weights[gone] - head.weights[heirs]) * self.uses[gone]
            weights = head.weights + np.bincount(heirs, gaps, len(worth)) / np.maximum(uses, 1e-30)
            weights = weights[stays].astype(np.float32)
            heads[name] = replace(head, weights=weights, factors=head.factors[stays])
        return replace(
            self,
            slots=self.slots[stays],
            heads=heads,
            uses=uses[stays].astype(np.float32),
            worth=self.worth[stays],
            pruned=self.pruned + len(gone),
            pruning_cost=self.pruning_cost + float(worth[gone].sum()),
        )

    def rows_of(self, slots: Array) -> Array:
        """The row of each slot, or of its field's rare slot where it is not in use."""
        rare = np.searchsorted(self.slots, [field.rare_slot for field in self.layout.columns])
        return SlotIndex(self.slots).find(slots, absent=rare)
