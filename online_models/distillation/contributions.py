"""How much each field moves a score away from that of the average row."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bidloop_contract.arrays import Array
from online_models.distillation.network import forward, pool
from online_models.distillation.student import Student

_STEPS = 64


@dataclass(frozen=True)
class AverageRow:
    """Each field's weights, factors and embedding, averaged over traffic."""

    table: Array
    """[fields, H + K]"""
    embedded: Array
    """[fields, D]"""

    @classmethod
    def of(cls, student: Student, slots: Array) -> Self:
        rows = student.rows_of(slots)
        table = pool(student.layout, student.table, rows)
        return cls(table.mean(axis=0), student.embedded(rows).mean(axis=0))


def contributions(student: Student, average: AverageRow, slots: Array) -> tuple[Array, Array]:
    """The average row's scores [H], and what each field adds to them [n, fields, H].

    They add up to `student.scores(slots)`. A pair's term in the FM is split evenly between its
    two fields. Through the net and the calibration, each bend is replaced by the straight line
    from the average row to this one (DeepLIFT's rescale rule).
    """
    heads, rows = len(student.links), student.rows_of(slots)
    table = pool(student.layout, student.table, rows).astype(np.float64)
    linear, factors = np.split(table - average.table, [heads], axis=2)
    usual_linear, usual_factors = np.split(average.table.sum(axis=0, dtype=np.float64), [heads])
    midway = usual_factors + factors.sum(axis=1, keepdims=True) / 2
    parts = linear + (factors * midway) @ student.factor_heads
    base = student.bias + usual_linear + np.square(usual_factors) @ student.factor_heads / 2

    embedded = student.embedded(rows).astype(np.float64)
    flow = forward(student.layers, embedded)
    usual = forward(student.layers, average.embedded[None].astype(np.float64))
    slopes = np.broadcast_to(np.eye(heads), (len(rows), heads, heads))
    for depth in range(len(student.layers) - 1, 0, -1):
        moved = (flow[depth - 1] - usual[depth - 1]) @ student.layers[depth - 1][0]
        through = _secant(flow[depth] - usual[depth], moved)
        slopes = slopes @ student.layers[depth][0].T * through[:, None]
    slopes = (slopes @ student.layers[0][0].T).reshape(len(rows), heads, *embedded.shape[1:])
    parts += np.einsum("nhfd,nfd->nfh", slopes, embedded - average.embedded)
    base = base + usual[-1]

    moved = parts.sum(axis=1)
    calibrated_base = student.calibrate(base)
    through = _secant(student.calibrate(base + moved) - calibrated_base, moved)
    return calibrated_base[0], parts * through[:, None]


def output_contributions(
    student: Student, average: AverageRow, slots: Array
) -> dict[str, tuple[float, Array]]:
    """For each output of one row, the average row's, and what each field adds [fields].

    The scores go from the average row's to this one's in small steps, a head at a time. What a
    head's steps add to an output is shared among the fields as they moved that head.
    """
    bases, (parts,) = contributions(student, average, slots)
    moved, heads = parts.sum(axis=0), len(bases)
    steps = np.tile(np.diag(moved / _STEPS), (_STEPS, 1))
    path = bases + np.pad(steps.cumsum(axis=0), [(1, 0), (0, 0)])
    outputs = student.outputs_of(path, np.full(len(path), slots[0, 0]))
    found = {}
    for name, along in outputs.items():
        rises = np.diff(along).reshape(_STEPS, heads).sum(axis=0)
        found[name] = float(along[0]), parts @ (_secant(rises, moved) * (np.abs(moved) > 1e-9))
    return found


def _secant(rise: Array, run: Array) -> Array:
    """rise / run, or 1 where there is no run."""
    moves = np.abs(run) > 1e-9
    return np.where(moves, rise / np.where(moves, run, 1), 1.0)
