"""A ridge regression from creatives' vectors to their weights, which chooses its own strength."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bidloop_contract.arrays import Array

_STRENGTHS = np.append(0, 2.0 ** np.arange(-4, 10))
"""The variance that content may explain, over the variance that it leaves."""
_LOG_PRIOR = np.append(0, -1.5 - 0.25 * np.arange(len(_STRENGTHS) - 1))
"""It is about as likely as not that content says nothing."""


@dataclass(frozen=True)
class Evidence:
    """What the labels say of n creatives, for m weights of each."""

    estimates: Array
    """[n, m]"""
    precisions: Array
    """[n]: of an estimate around what content foretells, in units of the weights' prior."""
    groups: Array
    """[n]: each one's campaign, from 0."""
    group_effects: Array
    """[n, m]: its campaign's weights. They hold part of what its creatives have in common."""
    group_variance: float
    """In those units."""

    def whitened(self, columns: Array) -> Array:
        """Rows whose errors are independent, although a campaign's creatives share one."""
        totals = np.bincount(self.groups, self.precisions)
        means = np.zeros((len(totals), columns.shape[1]))
        np.add.at(means, self.groups, columns * self.precisions[:, None])
        shares = (1 - (1 + self.group_variance * totals) ** -0.5) / totals
        rows = np.column_stack([columns, np.ones(len(columns))])
        rows -= (np.column_stack([means, totals]) * shares[:, None])[self.groups]
        rows *= np.sqrt(self.precisions)[:, None]
        rows, constant = rows[:, :-1], rows[:, -1] / np.linalg.norm(rows[:, -1])
        found: Array = rows - np.outer(constant, constant @ rows)
        return found


@dataclass(frozen=True)
class Regression:
    intercept: Array
    """[m]"""
    centres: Mapping[str, Array] = field(default_factory=dict)
    """[d], by block. A creative that lacks a block is taken to be at its centre."""
    slopes: Mapping[str, Array] = field(default_factory=dict)
    """[d, m], by block."""

    @classmethod
    def of(cls, blocks: Mapping[str, Array], parts: list[Evidence]) -> Self:
        """The parts' columns stand side by side."""
        centres, scaled, scales = {}, [], {}
        for name, block in blocks.items():
            if len(known := block[~np.isnan(block[:, 0])].astype(np.float64)):
                centres[name] = known.mean(axis=0).astype(np.float32)
                if scale := np.sqrt(known.var(axis=0).sum()):
                    scales[name] = scale
                    scaled.append(np.nan_to_num(block - centres[name]) / scale)
        if not scaled:
            return cls(np.zeros(sum(part.estimates.shape[1] for part in parts), np.float32))
        inputs = np.hstack(scaled)
        slopes, intercepts = zip(*(_ridge(inputs, part) for part in parts), strict=True)
        by_block = np.split(np.hstack(slopes), np.cumsum([own.shape[1] for own in scaled]))
        found = {
            n: (own / scales[n]).astype(np.float32)
            for n, own in zip(scales, by_block, strict=False)
        }
        return cls(np.hstack(intercepts).astype(np.float32), {n: centres[n] for n in found}, found)

    def predict(self, blocks: Mapping[str, Array], count: int) -> Array:
        means = np.tile(self.intercept, (count, 1))
        for name in sorted(blocks.keys() & self.slopes.keys()):
            means += np.nan_to_num(blocks[name] - self.centres[name]) @ self.slopes[name]
        return means


def _ridge(inputs: Array, evidence: Evidence) -> tuple[Array, Array]:
    """Each column's slopes are a mean over the strengths, by their marginal likelihoods."""
    x = evidence.whitened(inputs)
    y = evidence.whitened(evidence.estimates + evidence.group_effects)
    sizes, directions = np.linalg.eigh(x.T @ x)
    along = directions.T @ (x.T @ y)
    stretches = 1 + np.outer(_STRENGTHS, sizes.clip(0))
    gains = _STRENGTHS[:, None] / stretches
    unexplained = (np.square(y).sum(axis=0) - gains @ np.square(along)).clip(1e-30)
    logs = -(len(y) - 1) / 2 * np.log(unexplained)
    logs += (_LOG_PRIOR - np.log(stretches).sum(axis=1) / 2)[:, None]
    chances = np.exp(logs - logs.max(axis=0))
    slopes = directions @ (along * (gains.T @ (chances / chances.sum(axis=0))))
    errors = evidence.estimates - inputs @ slopes
    return slopes, evidence.precisions @ errors / (evidence.precisions.sum() + 10)
