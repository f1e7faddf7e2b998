"""A version for other runtimes: integers in, and only operators of ONNX's default domain."""

from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.events.feature_text import missing_numbers, synonyms
from online_models.export.graph import Graph
from online_models.export.model import ModelFile
from online_models.export.model_graph import FOUND
from online_models.export.preprocessing_graph import SLOTS
from online_models.export.raw_rows import Signature
from online_models.layout import CROSS_MODULUS, CROSS_MULTIPLIER, IndexSource

RECIPE_FORMAT = 1


def integer_model(model: ModelFile) -> bytes:
    """The model graph, with a binary search where it had a lookup from ai.onnx.ml."""
    graph = model.graph()
    graph.nodes = [node for node in graph.nodes if node.output[0] != FOUND]
    _add_search(graph, model.student.slots)
    return bytes(graph.model([SLOTS], model.outputs).SerializeToString())


def slot_recipe(model: ModelFile) -> dict[str, Any]:
    """JSON that says how to compute each column of slots. docs/publishing.md has the rules."""
    layout, vocabulary = model.student.layout, model.student.vocabulary
    texts = Signature.of(layout, vocabulary).text_columns
    columns = []
    for column, field in enumerate(layout.columns):
        entry: dict[str, Any] = {"name": field.name, "kind": field.source.name.lower()}
        entry |= {"offset": field.offset, "size": field.size, "missing_slot": field.missing_slot}
        if field.source in (IndexSource.HASHED, IndexSource.EXACT):
            entry["input"] = texts.index(column) if column in texts else None
        if field.source is IndexSource.EXACT:
            entry["indices"] = {
                t: slot - field.offset for t, slot in vocabulary[field.name].items()
            }
        elif field.source is IndexSource.NUMBER:
            entry |= {"input": layout.numeric.index(field.name), "edges": list(field.edges)}
        elif field.source is IndexSource.CROSS:
            entry["parts"] = [layout.column_of(part) for part in field.parts]
        columns.append(entry)
    cross = {"multiplier": CROSS_MULTIPLIER, "modulus": CROSS_MODULUS}
    spelling = None
    if model.missing is not None:
        spelling = {"words": synonyms(model.missing), "numbers": missing_numbers(model.missing)}
    return {"format": RECIPE_FORMAT, "spelling": spelling, "cross": cross, "columns": columns}


def _add_search(graph: Graph, slots: Array) -> None:
    order, bits = np.argsort(slots), len(slots).bit_length()
    padding = np.full(2**bits - len(slots), 2**31 - 1)
    keys = graph.constant(np.concatenate([slots[order], padding]))
    rows = np.concatenate([order, np.zeros_like(padding)])
    place = graph.add("Mul", SLOTS, 0)
    for bit in reversed(range(bits)):
        further = graph.add("Add", place, 2**bit)
        past = graph.add("Less", SLOTS, graph.add("Gather", keys, further))
        place = graph.add("Where", past, place, further)
    there = graph.add("Equal", graph.add("Gather", keys, place), SLOTS)
    graph.add("Where", there, graph.add("Gather", rows, place), 0, out=FOUND)
