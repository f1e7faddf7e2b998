"""Builds ONNX graphs node by node, and runs them."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bidloop_contract.arrays import Array

IR_VERSION = 9
OPSETS = {"": 20, "ai.onnx.ml": 3, "com.microsoft": 1}
_DOMAINS = {
    "LabelEncoder": "ai.onnx.ml",
    "MurmurHash3": "com.microsoft",
    "Tokenizer": "com.microsoft",
}


class Graph:
    def __init__(self, prefix: str = "") -> None:
        """A branch needs a `prefix`, which keeps its names apart from those around it."""
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.types: dict[str, onnx.ValueInfoProto] = {}

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Graph":
        graph, stored = cls(), model.graph
        graph.nodes, graph.constants = list(stored.node), list(stored.initializer)
        graph.types = {v.name: v for v in (*stored.input, *stored.value_info, *stored.output)}
        return graph

    def declare(self, name: str, kind: int, *widths: int) -> str:
        """Give a type to a value of n rows, so that a model can start or end there."""
        self.types[name] = helper.make_tensor_value_info(name, kind, ["n", *widths])
        return name

    def constant(self, values: Any, name: str | None = None) -> str:
        """Python's integers become int64 and its floats float32."""
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        array = array.astype(object) if array.dtype.kind == "U" else array
        name = name or f"{self._prefix}constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def add(self, operator: str, *inputs: Any, out: str | None = None, **attributes: Any) -> str:
        """Add a node and return its output's name. An input that is no name becomes a constant."""
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        out = out or f"{self._prefix}{operator.lower()}{len(self.nodes)}_{len(self.constants)}"
        node = helper.make_node(operator, names, [out], domain=_DOMAINS.get(operator))
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):  # make_attribute would look at every element
                node.attribute.add(name=key, type=onnx.AttributeProto.INTS, ints=value.tolist())
            else:
                node.attribute.append(helper.make_attribute(key, value))
        self.nodes.append(node)
        return out

    def branch(self, output: str, kind: int) -> onnx.GraphProto:
        """For an If. It may read only values that the condition is made from."""
        outputs = [helper.make_tensor_value_info(output, kind, None)]
        return helper.make_graph(self.nodes, self._prefix, [], outputs, self.constants)

    def model(
        self, inputs: Sequence[str], outputs: Sequence[str], also: Sequence[str] = ()
    ) -> onnx.ModelProto:
        """The part of the graph that leads from these inputs to these outputs, and `also` to
        values that a later model may end at."""
        makers = {node.output[0]: node for node in self.nodes}
        nodes: dict[str, onnx.NodeProto] = {}

        def include(name: str) -> None:
            if name in makers and name not in nodes and name not in inputs:
                for source in makers[name].input:
                    include(source)
                nodes[name] = makers[name]

        for name in (*outputs, *also):
            include(name)
        used = {name for node in nodes.values() for name in node.input}
        branches = [a.g.node for node in nodes.values() for a in node.attribute]
        domains = {"", *(node.domain for node in chain(nodes.values(), *branches))}
        model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="bidloop")
        model.opset_import.extend(helper.make_opsetid(d, OPSETS[d]) for d in sorted(domains))
        model.graph.name = "bidloop"
        model.graph.node.extend(nodes.values())
        model.graph.initializer.extend(c for c in self.constants if c.name in used)
        model.graph.input.extend(self.types[name] for name in inputs)
        model.graph.output.extend(self.types[name] for name in outputs)
        inner = (name for name in nodes if name in self.types and name not in outputs)
        model.graph.value_info.extend(self.types[name] for name in inner)
        return model


class Session:
    """A model in ONNX Runtime, on the caller's thread alone."""

    def __init__(self, model: bytes) -> None:
        # ONNX Runtime reports usage to its makers unless this is set before it loads.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))
