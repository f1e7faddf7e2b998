"""The multi-task MLP: a vector per field in, a residual score per head out."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from bidloop_contract.arrays import Array
from online_models.layout import Layout
from streams.kernels import kernel

Parameters = dict[str, Array]
"""`embeddings` [E, width], whose row 0 stays zero, then `w0`, `b0`, `w1`, `b1` and so on."""
Layers = Sequence[tuple[Array, Array]]


def new_layers(widths: Sequence[int], rng: Generator) -> Parameters:
    """He's initial weights. The last layer is zero, so that a new net changes nothing."""
    parameters = {}
    for depth, (fan_in, fan_out) in enumerate(pairwise(widths)):
        scale = np.sqrt(2 / fan_in) if depth < len(widths) - 2 else 0
        parameters[f"w{depth}"] = rng.normal(0, scale, (fan_in, fan_out)).astype(np.float32)
        parameters[f"b{depth}"] = np.zeros(fan_out, np.float32)
    return parameters


def layers_of(parameters: Parameters) -> Layers:
    return [(parameters[f"w{d}"], parameters[f"b{d}"]) for d in range(len(parameters) // 2)]


def field_of_column(layout: Layout) -> Array:
    return np.repeat(np.arange(len(layout.fields)), [field.width for field in layout.fields])


def pool(layout: Layout, table: Array, rows: Array) -> Array:
    """[n, fields, width]: each field's row of the table, summed over a multi-valued field."""
    starts = np.cumsum([0] + [field.width for field in layout.fields[:-1]])
    pooled = table.take(rows[:, starts], axis=0)
    for position, (field, start) in enumerate(zip(layout.fields, starts, strict=True)):
        if field.width > 1:
            others = rows[:, start + 1 : start + field.width].T
            pooled[:, position] += table.take(others, axis=0).sum(axis=0)
    return pooled


def forward(layers: Layers, pooled: Array, masks: Sequence[Array] = ()) -> list[Array]:
    """What enters each layer, and last the residuals. `masks` scale the hidden units."""
    flow = [pooled.reshape(len(pooled), len(layers[0][0]))]
    for depth, (weights, bias) in enumerate(layers):
        units = flow[-1] @ weights + bias
        if depth < len(layers) - 1:
            np.maximum(units, 0, out=units)
            if masks:
                units *= masks[depth]
        flow.append(units)
    return flow


def dropout_masks(layers: Layers, count: int, share: float, rng: Generator) -> list[Array]:
    if not share:
        return []
    draws = (rng.random((count, len(bias)), np.float32) for _, bias in layers[:-1])
    return [(draw >= share) / np.float32(1 - share) for draw in draws]


def backward(
    layout: Layout,
    parameters: Parameters,
    rows: Array,
    flow: Sequence[Array],
    slopes: Array,
    masks: Sequence[Array] = (),
) -> Parameters:
    """The loss's gradient in each parameter, from its `slopes` [n, heads] in the residuals."""
    gradients = {}
    for depth, (weights, _) in reversed(list(enumerate(layers_of(parameters)))):
        gradients[f"w{depth}"] = flow[depth].T @ slopes
        gradients[f"b{depth}"] = slopes.sum(axis=0)
        slopes = slopes @ weights.T
        if depth:
            slopes *= (flow[depth] > 0) * masks[depth - 1] if masks else flow[depth] > 0
    embeddings = gradients["embeddings"] = np.zeros_like(parameters["embeddings"])
    by_field = slopes.reshape(len(rows), len(layout.fields), embeddings.shape[1])
    _unpool(by_field, rows, field_of_column(layout), embeddings)
    return gradients


@kernel
def _unpool(by_field: Array, rows: Array, fields: Array, table: Array) -> None:
    for example in range(len(rows)):
        for column in range(len(fields)):
            row = rows[example, column]
            if row != 0:
                for unit in range(table.shape[1]):
                    table[row, unit] += by_field[example, fields[column], unit]
