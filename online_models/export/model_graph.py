"""From slots to predictions. The constants that have names are read back by `stored`."""

import numpy as np
from onnx import TensorProto

from bidloop_contract.arrays import Array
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
    return _predictions(graph, student, _calibrated(graph, student, scores))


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


def _predictions(graph: Graph, student: Student, scores: str) -> list[str]:
    """ONNX Runtime's Sigmoid, and 1 − exp(−h) in float32, lose their digits on rare events."""
    rates = graph.add("Exp", scores)
    for position, (name, link) in enumerate(student.links.items()):
        rate = graph.add("Gather", rates, position, axis=1, out=name if link is Link.LOG else None)
        if link is Link.LOGISTIC:
            graph.add("Reciprocal", graph.add("Add", graph.add("Reciprocal", rate), 1.0), out=name)
        elif link is Link.HAZARD:  # 1 − exp(−h) = 2t / (1 + t), where t = tanh(h / 2)
            tanh = graph.add("Min", graph.add("Tanh", graph.add("Mul", rate, 0.5)), 1.0)
            graph.add("Div", graph.add("Add", tanh, tanh), graph.add("Add", tanh, 1.0), out=name)
    product, *others = student.links
    for name in others[:-1]:
        product = graph.add("Mul", product, name)
    graph.add("Mul" if others else "Identity", product, *others[-1:], out="expected_value")
    return [graph.declare(name, TensorProto.FLOAT) for name in (*student.links, "expected_value")]
