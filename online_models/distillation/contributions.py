"""How much each field moves a score away from that of the average row."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bidloop_contract.arrays import Array
from online_models.distillation.network import forward, pool
from online_models.distillation.student import Student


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
    """For each output, the average row's, and what each field adds [n, fields] in its own unit.

    A field keeps its share of the score's move. In the product, shares go by the logarithms.
    """
    bases, parts = contributions(student, average, slots)
    in_logs: dict[str, Any] = {}
    for head, (name, link) in enumerate(student.links.items()):
        own, base = parts[:, :, head], np.log(link.predict(bases[head]))
        moved = own.sum(axis=1, keepdims=True)
        rise = np.log(link.predict(bases[head] + moved)) - base
        in_logs[name] = base, own * _secant(rise, moved)
    in_logs["expected_value"] = tuple(map(sum, zip(*in_logs.values(), strict=True)))
    outputs = {}
    for name, (base, own) in in_logs.items():
        moved = own.sum(axis=1, keepdims=True)
        outputs[name] = float(np.exp(base)), own * np.exp(base) * _secant(np.expm1(moved), moved)
    return outputs


def _secant(rise: Array, run: Array) -> Array:
    """rise / run, or 1 where there is no run."""
    moves = np.abs(run) > 1e-9
    return np.where(moves, rise / np.where(moves, run, 1), 1.0)
