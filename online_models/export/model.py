"""A student as a model file, and back. The file alone is enough to explain or re-export it."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import onnx
from onnx import numpy_helper

from bidloop_contract.arrays import Array
from online_models.content.published import Content
from online_models.distillation.contributions import AverageRow
from online_models.distillation.student import Student
from online_models.export.graph import Graph, Session
from online_models.export.model_graph import FOUND, add_model_graph
from online_models.export.preprocessing_graph import SLOTS, add_preprocessing_graph, lookup_name
from online_models.export.raw_rows import Signature, made_up_rows, slots_of
from online_models.goal_outputs import GoalOutputs
from online_models.layout import Field, IndexSource, Layout
from online_models.teacher import Link
from streams.columns import pack_tree, unpack_tree

GRAPH_FORMAT = 1
_NOTES = "bidloop"
_CHECKED_ROWS = 64
_TOLERANCE = 1e-3
_SCORED_AT_ONCE = 512


class GraphError(ValueError):
    """A model file is not one that this release wrote, or disagrees with its student."""


class ModelFile:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        notes = {entry.key: entry.value for entry in model.metadata_props}
        self._notes: dict[str, Any] = json.loads(notes.get(_NOTES, "{}"))
        if self._notes.get("format") != GRAPH_FORMAT:
            raise GraphError(
                f"its graph has format {self._notes.get('format')} and this release reads format "
                f"{GRAPH_FORMAT}"
            )
        words = self._notes.get("missing")
        self.missing = None if words is None else tuple(words)
        """None if the graph takes each text as it is written."""
        self.layout = Layout(tuple(map(Field.from_json, self._notes["fields"])))
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]

    @classmethod
    def of(
        cls,
        student: Student,
        average: AverageRow,
        missing: tuple[str, ...] = (),
        content: Content | None = None,
    ) -> Self:
        """`missing` are the config's words for no value."""
        graph = Graph()
        add_preprocessing_graph(graph, student.layout, student.vocabulary, missing)
        outputs = add_model_graph(graph, student)
        inputs = Signature.of(student.layout, student.vocabulary).inputs
        model = graph.model(inputs, outputs, also=list(student.links))
        notes = {
            "format": GRAPH_FORMAT,
            "fields": [vars(field) for field in student.layout.fields],
            "links": student.links,
            "missing": missing,
            "outputs": student.outputs and vars(student.outputs),
            "average": [a.astype(np.float64).round(5).tolist() for a in vars(average).values()],
        }
        if content:
            notes["content"] = b64encode(pack_tree(content.to_tree())).decode()
        model.metadata_props.add(key=_NOTES, value=json.dumps(notes, separators=(",", ":")))
        return cls(model)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            model = onnx.load_model_from_string(data)
        except Exception as error:  # protobuf's own classes
            raise GraphError(f"it is not an ONNX model: {error}") from None
        return cls(model)

    def to_bytes(self) -> bytes:
        return bytes(self._model.SerializeToString())

    @property
    def size(self) -> int:
        return int(self._model.ByteSize())

    def graph(self) -> Graph:
        return Graph.of(self._model)

    def slots(self, rows: Mapping[str, Array]) -> Array:
        """Run the preprocessing graph alone."""
        preprocessing = self.graph().model(self.inputs, [SLOTS])
        return Session(preprocessing.SerializeToString()).run(rows)[SLOTS]

    def score(self, slots: Array, names: Sequence[str]) -> Array:
        """The model graph alone: a float32 column for each output or head, NaN if it is absent."""
        predictions = np.full((len(slots), len(names)), np.nan, np.float32)
        for start in range(0, len(slots), _SCORED_AT_ONCE):
            part = slice(start, start + _SCORED_AT_ONCE)
            found = self._scorer.run({SLOTS: slots[part].astype(np.int64)})
            for name in found.keys() & names:
                predictions[part, names.index(name)] = found[name]
        return predictions

    def check(self, student: Student, traffic: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        """Compare ONNX Runtime with numpy. Returns the made-up rows and their outputs.

        Made-up strings seldom meet a slot in use, so real `traffic` is scored too.
        """
        rows = made_up_rows(student.layout, student.vocabulary, _CHECKED_ROWS)
        slots = slots_of(student.layout, student.vocabulary, rows, self.missing or ())
        outputs = Session(self.to_bytes()).run(rows)
        if not np.array_equal(self.slots(rows), slots):
            raise GraphError("the graph gives made-up rows other slots than the learner would")
        traffic = traffic[-_CHECKED_ROWS:]
        tail = dict(zip(self.outputs, self.score(traffic, self.outputs).T, strict=True))
        for found, wanted in ((outputs, student.predict(slots)), (tail, student.predict(traffic))):
            for name in sorted(found.keys() & wanted.keys()):
                if not np.isfinite(found[name]).all():
                    raise GraphError(f"{name} is not finite")
                if not np.allclose(found[name], wanted[name], rtol=_TOLERANCE, atol=1e-30):
                    raise GraphError(f"{name} differs between ONNX Runtime and the net")
        return rows, outputs

    @cached_property
    def average(self) -> AverageRow:
        return AverageRow(*map(np.array, self._notes["average"]))

    @cached_property
    def content(self) -> Content | None:
        stored = self._notes.get("content")
        return Content.from_tree(unpack_tree(b64decode(stored))) if stored else None

    @cached_property
    def student(self) -> Student:
        """The student that was written, to within float32's rounding."""
        stored = {t.name: numpy_helper.to_array(t) for t in self._model.graph.initializer}
        layout = self.layout
        heads, slots = len(stored["bias"]), np.array(self._lookup(FOUND)["keys_int64s"], np.int32)
        factors = stored.get("factors", np.zeros((len(slots), 0), np.float32))
        owners = stored.get("factor_heads", np.zeros((heads, heads), np.float32))[heads:]
        depth = sum(f"w{depth}" in stored for depth in range(len(stored)))
        return Student(
            layout=layout,
            vocabulary={f.name: self._vocabulary(f) for f in layout.having(IndexSource.EXACT)},
            links={name: Link(link) for name, link in self._notes["links"].items()},
            slots=slots,
            bias=stored["bias"],
            weights=stored["weights"] + np.square(factors, dtype=np.float32) @ owners / 2,
            factors=factors,
            factor_heads=owners,
            embeddings=stored["embeddings"],
            layers=[(stored[f"w{d}"], stored[f"b{d}"]) for d in range(depth)],
            shifts=stored["rises"].sum(axis=1).reshape(heads, -1).cumsum(axis=1),
            outputs=(outputs := self._notes.get("outputs")) and GoalOutputs(**outputs),
        )

    @cached_property
    def _scorer(self) -> Session:
        names = dict.fromkeys([*self.outputs, *self._notes["links"]])
        return Session(self.graph().model([SLOTS], [*names]).SerializeToString())

    def _vocabulary(self, field: Field) -> dict[str, int]:
        lookup = self._lookup(lookup_name(field))
        pairs = zip(lookup.get("keys_strings", []), lookup.get("values_int64s", []), strict=True)
        return {key.decode(): field.offset + index for key, index in pairs if key}

    def _lookup(self, output: str) -> dict[str, Any]:
        nodes = (node for node in self._model.graph.node if node.output[0] == output)
        return {a.name: onnx.helper.get_attribute_value(a) for n in nodes for a in n.attribute}
