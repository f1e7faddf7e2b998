"""From strings, numbers and the time to slots, as online_models.layout defines them.

Each step handles all columns of its kind at once, since a node costs more than its arithmetic.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from onnx import TensorProto

from online_models.export.graph import Graph
from online_models.export.raw_rows import Signature
from online_models.layout import CROSS_MODULUS, CROSS_MULTIPLIER, NO_SLOT, Field, Layout, Source

SLOTS = "slots"
VOCABULARY = "vocabulary"
_HOURS_A_WEEK = 168
_FIRST_WEEKDAY = 3  # 1 January 1970 was a Thursday


class _Indices:
    """Blocks of columns, each holding slots less their fields' offsets, and where each went."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._blocks: list[str] = []
        self._columns: list[int] = []

    def append(self, block: str, columns: Sequence[int]) -> None:
        self._blocks.append(block)
        self._columns += columns

    def append_constant(self, index: int, column: int) -> None:
        self._blocks = [self._graph.add("Pad", self._joined(), [0, 0, 0, 1], index)]
        self._columns.append(column)

    def take(self, columns: Sequence[int]) -> str:
        """Where a column was appended twice, the later one counts."""
        if list(columns) == self._columns:
            return self._joined()
        places = {column: place for place, column in enumerate(self._columns)}
        return self._graph.add("Gather", self._joined(), [places[c] for c in columns], axis=1)

    def _joined(self) -> str:
        if len(self._blocks) > 1:
            self._blocks = [self._graph.add("Concat", *self._blocks, axis=1)]
        return self._blocks[0]


def add_front(graph: Graph, layout: Layout, vocabulary: Mapping[str, Mapping[str, int]]) -> None:
    signature, fields = Signature.of(layout, vocabulary), layout.columns
    indices = _Indices(graph)

    def columns(*sources: Source) -> list[int]:
        return [column for column, field in enumerate(fields) if field.source in sources]

    if texts := signature.text_columns:
        graph.declare("categorical", TensorProto.STRING, len(texts))
        if columns(Source.HASHED):
            indices.append(_hashed(graph, [fields[c] for c in texts]), texts)
        if exact := [c for c in texts if fields[c].source is Source.EXACT]:
            values = graph.add("Gather", "categorical", [texts.index(c) for c in exact], axis=1)
            indices.append(_exact(graph, values, [fields[c] for c in exact], vocabulary), exact)
    if numbers := columns(Source.NUMBER):
        indices.append(_bucketed(graph, [fields[c] for c in numbers]), numbers)
    if calendar := columns(Source.HOUR, Source.WEEKDAY):
        indices.append(_calendar(graph, [fields[c] for c in calendar]), calendar)
    if 0 not in texts:
        indices.append_constant(NO_SLOT, column=0)
    for _, group in groupby(columns(Source.CROSS), key=lambda column: len(fields[column].parts)):
        crosses = list(group)
        indices.append(_crossed(graph, layout, indices, [fields[c] for c in crosses]), crosses)
    graph.add("Add", indices.take(range(len(fields))), [f.offset for f in fields], out=SLOTS)


def vocabulary_key(field: Field, text: str) -> str:
    """All exact fields share one lookup, so each value is prefixed with its field's offset."""
    return f"{field.offset}:{text}"


def _hashed(graph: Graph, fields: Sequence[Field]) -> str:
    hashes = graph.add("MurmurHash3", "categorical", seed=0, positive=1)
    hashes = graph.add("Cast", hashes, to=TensorProto.INT64)
    indices = graph.add("Mod", hashes, [field.size for field in fields])
    missing = [field.missing_slot - field.offset for field in fields]
    return graph.add("Where", graph.add("Equal", hashes, 0), missing, indices)  # "" hashes to 0


def _exact(
    graph: Graph, values: str, fields: Sequence[Field], vocabulary: Mapping[str, Mapping[str, int]]
) -> str:
    known = {
        vocabulary_key(field, text).encode(): slot - field.offset
        for field in fields
        for text, slot in {**vocabulary.get(field.name, {}), "": field.missing_slot}.items()
    }
    prefixes = np.array([vocabulary_key(field, "") for field in fields], object)
    indices = graph.add(
        "LabelEncoder",
        graph.add("StringConcat", prefixes, values),
        keys_strings=list(known),
        values_int64s=np.array(list(known.values())),
        default_int64=2**31,
        out=VOCABULARY,
    )
    return graph.add("Min", indices, [field.rare_slot - field.offset for field in fields])


def _bucketed(graph: Graph, fields: Sequence[Field]) -> str:
    numbers = graph.declare("numeric", TensorProto.FLOAT, len(fields))
    edges = np.full((len(fields), max(len(field.edges) for field in fields)), np.nan)
    for row, field in zip(edges, fields, strict=True):
        row[: len(field.edges)] = field.edges  # no number is at or above the NaN that pads them
    passed = graph.add("GreaterOrEqual", graph.add("Unsqueeze", numbers, [2]), edges)
    passed = graph.add("Cast", passed, to=TensorProto.FLOAT)
    counts = graph.add(
        "Cast", graph.add("ReduceSum", passed, [2], keepdims=0), to=TensorProto.INT64
    )
    return graph.add("Where", graph.add("IsNaN", numbers), [f.size for f in fields], counts)


def _calendar(graph: Graph, fields: Sequence[Field]) -> str:
    second = graph.add("Mod", graph.declare("time", TensorProto.INT64), _HOURS_A_WEEK * 3600)
    hours = np.arange(_HOURS_A_WEEK)
    by_source = {Source.HOUR: hours % 24, Source.WEEKDAY: (hours // 24 + _FIRST_WEEKDAY) % 7}
    table = np.stack([by_source[field.source] for field in fields], axis=1)
    return graph.add("Gather", table, graph.add("Div", second, 3600))


def _crossed(graph: Graph, layout: Layout, indices: _Indices, fields: Sequence[Field]) -> str:
    """Crosses with the same number of parts."""
    mixed = None
    for names in zip(*(field.parts for field in fields), strict=True):
        columns = [layout.column_of(name) for name in names]
        part = indices.take(columns)
        if 0 in columns:  # a missing campaign has no slot, but in a cross it has an index
            part = graph.add("Where", graph.add("Less", part, 0), layout.fields[0].size, part)
        if mixed:
            part = graph.add("Add", graph.add("Mul", mixed, CROSS_MULTIPLIER), part)
            part = graph.add("Mod", part, CROSS_MODULUS)
        mixed = part
    return graph.add("Mod", mixed, [field.size for field in fields])
