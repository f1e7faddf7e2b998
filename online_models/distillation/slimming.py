"""Pruning and half precision. Each may cost half of a budget, which is a share of log loss."""

from dataclasses import replace

import numpy as np

from bidloop_contract.arrays import Array
from online_models.distillation.losses import divergence
from online_models.distillation.student import Student
from online_models.teacher import Teacher

_MEASURED_ROWS = 2048
_FEWEST_ROWS = 512
_MEAN_SHIFT = 0.002
"""Log loss hardly notices a bias that every bid would carry, so the mean has its own limit."""


def pruned(teacher: Teacher, budget: float, max_size: int) -> Teacher:
    """Without the rows that are only noise, and without those that cannot fit a version."""
    assert teacher.worth is not None
    noise = np.sort(teacher.worth).cumsum(dtype=np.float64).searchsorted(budget / 2)
    return teacher.without_least(
        max(int(noise), len(teacher.slots) - max_size // row_bytes(teacher))
    )


def row_bytes(teacher: Teacher) -> int:
    """The least that a row takes in a model file: its weights, its factors and two numbers."""
    return sum(4 + 2 * head.factors.shape[1] for head in teacher.heads.values()) + 4


def halved(student: Student, traffic: Array, budget: float) -> tuple[Student, float]:
    """In half precision, if that costs its worst head at most `budget`. Returns the cost too."""
    if not budget or (len(traffic) < _FEWEST_ROWS and np.isfinite(budget)):
        return student, 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        factors, embeddings = (a.astype(np.float16) for a in (student.factors, student.embeddings))
    half, costs = replace(student, factors=factors, embeddings=embeddings), [0.0]
    if not half.is_finite():
        return student, 0.0
    scores = (model.scores(traffic[-_MEASURED_ROWS:]).T for model in (student, half))
    for link, before, after in zip(student.links.values(), *scores, strict=True):
        shift = link.predict(after).mean() / link.predict(before).mean() - 1
        costs.append(divergence(link, before, after) if abs(shift) <= _MEAN_SHIFT else 1.0)
    return (half, max(costs)) if max(costs) <= budget else (student, 0.0)
