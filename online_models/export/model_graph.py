"""From slots to predictions. The constants that have names are read back by `stored`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from bidloop_contract.arrays import Array
from bidloop_contract.models.outputs import EXPECTED_VALUE, expected_value
from online_models.distillation.calibration import KNOTS
from online_models.distillation.losses import SCORE_LIMIT
from online_models.distillation.network import field_of_column
from online_models.distillation.student import Student
from online_models.export.graph import Graph
from online_models.export.preprocessing_graph import SLOTS
from online_models.teacher import Link

FOUND = "found"
"""The row of each slot, or 0 for one that is not in use."""


def add_model_graph(graph: Graph, student: Student) -> list[str]:
    """Returns the names of the outputs."""
    graph.declare(SLOTS, TensorProto.INT64, len(student.layout.columns))
    graph.add(
        "LabelEncoder",
        SLOTS,
        keys_int64s=student.slots,
        values_int64s=np.arange(len(student.slots)),
        default_int64=0,
        out=FOUND,
    )
    # The rare rows come first, in the order of the fields, so this changes only what was not found.
    rows = graph.add("Max", FOUND, field_of_column(student.layout))
    scores = _residuals(graph, student, rows, _online_scores(graph, student, rows))
    return _predictions(graph, student, rows, _calibrated(graph, student, scores))


def _single_precision(graph: Graph, table: Array, name: str) -> str:
    """ONNX Runtime casts a constant once, when it loads the model."""
    stored = graph.constant(table, name)
    return graph.add("Cast", stored, to=TensorProto.FLOAT) if table.dtype == np.float16 else stored


def _online_scores(graph: Graph, student: Student, rows: str) -> str:
    heads, width = len(student.links), student.factors.shape[1]
    table = graph.constant(student.table[:, :heads], "weights")
    if width:
        factors = _single_precision(graph, student.factors, "factors")
        table = graph.add("Concat", table, factors, axis=1)
    sums = graph.add("ReduceSum", graph.add("Gather", table, rows), [1], keepdims=0)
    bias = graph.constant(student.bias, "bias")
    linear = graph.add("Gemm", sums, np.eye(heads + width, heads), bias)
    if not width:
        return linear
    owners = graph.constant(np.pad(student.factor_heads, [(heads, 0), (0, 0)]), "factor_heads")
    return graph.add("Gemm", graph.add("Mul", sums, sums), owners, linear, alpha=0.5)


def _residuals(graph: Graph, student: Student, rows: str, scores: str) -> str:
    embeddings = _single_precision(graph, student.embeddings, "embeddings")
    units = graph.add("Gather", embeddings, graph.add("Min", rows, len(student.embeddings) - 1))
    units = graph.add("Flatten", units)
    for depth, (matrix, bias) in enumerate(student.layers):
        weights = graph.constant(matrix, f"w{depth}")
        if depth:
            units = graph.add("Relu", units)
        else:  # the columns of a multi-valued field share its weights, which sums them
            inputs = np.arange(len(matrix)).reshape(len(student.layout.fields), -1)
            weights = graph.add("Gather", weights, inputs[field_of_column(student.layout)].ravel())
        units = graph.add("Gemm", units, weights, graph.constant(bias, f"b{depth}"))
    return graph.add("Add", scores, units)


def _calibrated(graph: Graph, student: Student, scores: str) -> str:
    """Each stretch between two knots is a ramp from 0 to 1, which adds its rise in the shift."""
    heads = np.eye(len(student.links))
    spread = np.repeat(heads, len(KNOTS), axis=1)
    # The first ramp of a head lies below every score, and carries the first knot's shift.
    starts = np.tile([-1e6, *KNOTS[:-1]], len(heads))
    ramps = graph.add("Clip", graph.add("Gemm", scores, spread, -starts), 0.0, 1.0)
    rises = spread.T * np.diff(student.shifts, prepend=0).reshape(-1, 1)
    scores = graph.add("Gemm", ramps, graph.constant(rises, "rises"), scores)
    return graph.add("Clip", scores, -SCORE_LIMIT, SCORE_LIMIT)


@dataclass(frozen=True)
class _Column:
    """A value of the graph with a number for each row. Arithmetic on it adds nodes."""

    graph: Graph
    name: str

    def apply(self, operator: str, *others: Any) -> "_Column":
        names = (other.name if isinstance(other, _Column) else other for other in others)
        return _Column(self.graph, self.graph.add(operator, self.name, *names))

    def __add__(self, other: Any) -> "_Column":
        return self.apply("Add", other)

    def __mul__(self, other: Any) -> "_Column":
        return self.apply("Mul", other)


def _predictions(graph: Graph, student: Student, rows: str, scores: str) -> list[str]:
    """ONNX Runtime's Sigmoid, and 1 − exp(−h) in float32, lose their digits on rare events."""
    together, rates, heads = graph.add("Exp", scores), {}, {}
    for position, (name, link) in enumerate(student.links.items()):
        heads[name] = rates[name] = _Column(graph, graph.add("Gather", together, position, axis=1))
        if link is Link.LOGISTIC:
            heads[name] = (rates[name].apply("Reciprocal") + 1.0).apply("Reciprocal")
        elif link is Link.HAZARD:
            heads[name] = _chance(rates[name])
    outputs = heads | {EXPECTED_VALUE: expected_value(heads)}
    if student.outputs:
        outputs = student.outputs.compose(heads, rates, _by_campaign(graph, student, rows), _chance)
    for name, column in (heads | outputs).items():  # the gate reads the heads
        graph.declare(graph.add("Identity", column.name, out=name), TensorProto.FLOAT)
    return list(outputs)


def _chance(hazard: _Column) -> _Column:
    """1 − exp(−h) = 2t / (1 + t), where t = tanh(h / 2)."""
    tanh = (hazard * 0.5).apply("Tanh").apply("Min", 1.0)
    return (tanh + tanh).apply("Div", tanh + 1.0)


def _by_campaign(graph: Graph, student: Student, rows: str) -> Callable[[Array], _Column]:
    """The tables of the goals' outputs, by way of the row that a campaign has in the weights."""
    assert student.outputs
    places = student.outputs.rows_of(student.slots)
    places = np.append(places[: np.flatnonzero(places).max(initial=0) + 1], 0)
    row = graph.add("Min", graph.add("Gather", rows, 0, axis=1), len(places) - 1)
    place = graph.add("Gather", places, row)
    return lambda table: _Column(graph, graph.add("Gather", table, place))
