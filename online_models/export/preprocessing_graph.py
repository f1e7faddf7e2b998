"""From strings, numbers and the time to slots, as online_models.layout defines them.

A step handles all columns of its kind at once, since a node costs more than its arithmetic.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from onnx import TensorProto

from bidloop_contract.config.history import PREFIX as HISTORY
from bidloop_contract.events.feature_text import missing_numbers
from online_models.export.graph import Graph
from online_models.export.raw_rows import Signature
from online_models.export.spelling_graph import add_spelling
from online_models.layout import (
    CROSS_MODULUS,
    CROSS_MULTIPLIER,
    NO_SLOT,
    Field,
    IndexSource,
    Layout,
)

SLOTS = "slots"
_HOURS_A_WEEK = 168
_FIRST_WEEKDAY = 3  # 1 January 1970 was a Thursday


class _Indices:
    """Slots less their fields' offsets, which arrive in blocks of columns."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._places: dict[int, tuple[str, int]] = {}
        self._widths: dict[str, int] = {}

    def append(self, block: str, columns: Sequence[int]) -> None:
        """A column that is appended again replaces the earlier one."""
        self._places |= {column: (block, place) for place, column in enumerate(columns)}
        self._widths[block] = len(columns)

    def take(self, columns: Sequence[int]) -> str:
        """Whole runs are sliced, which is several times faster than gathering each column."""
        places = enumerate(self._places[column] for column in columns)
        parts = []
        for (block, _), run in groupby(places, lambda item: (item[1][0], item[1][1] - item[0])):
            own = [place for _, (_, place) in run]
            if len(own) < self._widths[block]:
                block = self._graph.add("Slice", block, own[:1], [own[-1] + 1], [1])
            parts.append(block)
        return self._graph.add("Concat", *parts, axis=1) if parts[1:] else parts[0]


def add_preprocessing_graph(
    graph: Graph,
    layout: Layout,
    vocabulary: Mapping[str, Mapping[str, int]],
    missing: tuple[str, ...] = (),
) -> None:
    """`missing` are the config's words for no value."""
    signature, fields = Signature.of(layout, vocabulary), layout.columns
    indices = _Indices(graph)

    def columns(*sources: IndexSource) -> list[int]:
        return [column for column, field in enumerate(fields) if field.source in sources]

    if texts := signature.text_columns:
        given = graph.declare("categorical", TensorProto.STRING, len(texts))
        spelled = add_spelling(graph, given, missing, campaign=0 if 0 in texts else -1)
        if columns(IndexSource.HASHED):
            indices.append(_hashed(graph, spelled, [fields[c] for c in texts]), texts)
        for place, column in enumerate(texts):
            if (field := fields[column]).source is IndexSource.EXACT:
                own = graph.add("Slice", spelled, [place], [place + 1], [1])
                indices.append(_exact(graph, own, field, vocabulary[field.name]), [column])
    if numbers := columns(IndexSource.NUMBER):
        indices.append(_bucketed(graph, [fields[c] for c in numbers], missing), numbers)
    if calendar := columns(IndexSource.HOUR, IndexSource.WEEKDAY):
        indices.append(_calendar(graph, [fields[c] for c in calendar]), calendar)
    if 0 not in texts:
        indices.append(graph.add("Clip", indices.take([1]), NO_SLOT, NO_SLOT), [0])
    for _, group in groupby(
        columns(IndexSource.CROSS), key=lambda column: len(fields[column].parts)
    ):
        crosses = list(group)
        indices.append(_crossed(graph, layout, indices, [fields[c] for c in crosses]), crosses)
    graph.add("Add", indices.take(range(len(fields))), [f.offset for f in fields], out=SLOTS)


def lookup_name(field: Field) -> str:
    """The node that holds an exact field's vocabulary."""
    return f"vocabulary{field.offset}"


def _hashed(graph: Graph, texts: str, fields: Sequence[Field]) -> str:
    hashes = graph.add("MurmurHash3", texts, seed=0, positive=1)
    hashes = graph.add("Cast", hashes, to=TensorProto.INT64)
    sizes = np.array([field.size for field in fields])
    if (sizes & (sizes - 1)).any():
        indices = graph.add("Mod", hashes, sizes)
    else:
        indices = graph.add("BitwiseAnd", hashes, sizes - 1)
    missing = [field.missing_slot - field.offset for field in fields]
    return graph.add("Where", graph.add("Equal", hashes, 0), missing, indices)  # "" hashes to 0


def _exact(graph: Graph, texts: str, field: Field, known: Mapping[str, int]) -> str:
    slots = {**known, "": field.missing_slot}
    return graph.add(
        "LabelEncoder",
        texts,
        keys_strings=[text.encode() for text in slots],
        values_int64s=np.array(list(slots.values())) - field.offset,
        default_int64=field.rare_slot - field.offset,
        out=lookup_name(field),
    )


def _bucketed(graph: Graph, fields: Sequence[Field], missing: tuple[str, ...]) -> str:
    numbers = graph.declare("numeric", TensorProto.FLOAT, len(fields))
    edges = np.full((len(fields), max(len(field.edges) for field in fields)), np.nan)
    for row, field in zip(edges, fields, strict=True):
        row[: len(field.edges)] = field.edges  # no number is at or above the NaN that pads them
    passed = graph.add("GreaterOrEqual", graph.add("Unsqueeze", numbers, [2]), edges)
    passed = graph.add("Cast", passed, to=TensorProto.FLOAT)
    counts = graph.add(
        "Cast", graph.add("ReduceSum", passed, [2], keepdims=0), to=TensorProto.INT64
    )
    absent = graph.add("IsNaN", numbers)
    for none in missing_numbers(missing):
        own = [np.nan if field.name.startswith(HISTORY) else none for field in fields]
        absent = graph.add("Or", absent, graph.add("Equal", numbers, own))
    return graph.add("Where", absent, [f.size for f in fields], counts)


def _calendar(graph: Graph, fields: Sequence[Field]) -> str:
    second = graph.add("Mod", graph.declare("time", TensorProto.INT64), _HOURS_A_WEEK * 3600)
    hours = np.arange(_HOURS_A_WEEK)
    by_source = {
        IndexSource.HOUR: hours % 24,
        IndexSource.WEEKDAY: (hours // 24 + _FIRST_WEEKDAY) % 7,
    }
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
