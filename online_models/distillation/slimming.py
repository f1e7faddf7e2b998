"""Half precision and pruning, each as far as its measured cost allows."""

from dataclasses import replace

import numpy as np

from bidloop_contract.arrays import Array
from online_models.distillation.losses import divergence
from online_models.distillation.network import field_of_column
from online_models.distillation.student import Student
from online_models.layout import IndexSource

_MEASURED_ROWS = 2048
_FEWEST_ROWS = 512
_PRUNED_SHARES = (0.25, 0.5, 0.75, 0.9, 0.97)
_MEAN_SHIFT = 0.002
"""Log loss hardly notices a bias that every bid would carry, so the mean has its own limit."""


def slim(student: Student, traffic: Array, budget: float) -> tuple[Student, dict[str, float]]:
    """The smallest form whose worst head loses at most `budget` of its log loss, with figures.

    The cost is measured on the latest rows of `traffic`, and only earlier rows choose what goes.
    """
    best, spent = student, 0.0
    if budget and len(traffic) >= _FEWEST_ROWS:
        measured = min(_MEASURED_ROWS, len(traffic) // 2)
        trial = _Trial(student, traffic[-measured:])
        with np.errstate(over="ignore", invalid="ignore"):
            half = replace(
                student,
                factors=student.factors.astype(np.float16),
                embeddings=student.embeddings.astype(np.float16),
            )
            if half.is_finite() and (cost := trial.cost(half.scores(trial.slots))) <= budget:
                best, spent = half, cost
        order = _least_needed_first(best, traffic[-5 * measured : -measured])
        rows = best.rows_of(trial.slots)
        rare = field_of_column(student.layout)
        residuals = best.residuals(rows)  # rows with embeddings are never pruned
        kept = np.ones(len(student.slots), bool)
        for share in _PRUNED_SHARES:
            fewer = kept.copy()
            fewer[order[: int(share * len(order))]] = False
            online = best.online_scores(np.where(fewer[rows], rows, rare))
            if not (cost := trial.cost(best.calibrate(online + residuals))) <= budget:
                break
            kept, spent = fewer, cost
        best = replace(
            best, slots=best.slots[kept], weights=best.weights[kept], factors=best.factors[kept]
        )
    return best, {
        "slots": len(best.slots),
        "pruned": len(student.slots) - len(best.slots),
        "half_precision": best.factors.dtype == np.float16,
        "cost": spent,
    }


class _Trial:
    def __init__(self, student: Student, slots: Array) -> None:
        self.slots = slots
        self._links, self._scores = student.links.values(), student.scores(slots)

    def cost(self, scores: Array) -> float:
        costs = [0.0]
        for link, before, after in zip(self._links, self._scores.T, scores.T, strict=True):
            shift = link.predict(after).mean() / link.predict(before).mean() - 1
            costs.append(divergence(link, before, after) if abs(shift) <= _MEAN_SHIFT else np.inf)
        return max(costs)


def _least_needed_first(student: Student, traffic: Array) -> Array:
    """The rows of hashed values, by how often they occur times how far they are from rare."""
    fields = student.layout.fields
    owners = np.searchsorted([field.offset for field in fields], student.slots, side="right") - 1
    free = np.zeros(len(owners), bool)
    for field in student.layout.having(IndexSource.HASHED, IndexSource.CROSS):
        free |= field.holds(student.slots)
    free[: len(student.embeddings) - 1] = False
    rows = np.flatnonzero(free)
    counts = np.bincount(student.rows_of(traffic).reshape(-1), minlength=len(student.slots))
    distance = np.square(student.table[rows] - student.table[owners[rows]]).sum(axis=1)
    return np.asarray(rows[np.argsort((counts[rows] + 0.5) * distance, kind="stable")])
