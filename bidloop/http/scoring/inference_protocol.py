"""The Open Inference Protocol (KServe v2) over HTTP, with its binary tensor extension."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from aiohttp import web

from bidloop.bidder.scoring.rows import LATEST_TIME, Array, Tensors
from bidloop.http.answers import Refusal
from bidloop.http.scoring.messages import Outputs, read_object
from bidloop_contract.models.manifest import Manifest

MODEL_NAME = "bidloop"

_JSON_LENGTH = "Inference-Header-Content-Length"
_DATATYPES = {"categorical": "BYTES", "numeric": "FP32", "time": "INT64"}
_DTYPES = {"BYTES": "O", "FP32": "<f4", "INT64": "<i8"}
_CELLS: dict[str, Any] = {"BYTES": list[str], "FP32": list[float | None], "INT64": list[int]}

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class _Parameters(msgspec.Struct, frozen=True):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    timeout: _Count | None = None
    """In microseconds, as Triton's clients send it."""


class _Input(msgspec.Struct):
    name: str
    shape: list[_Count]
    datatype: str
    data: list[Any] | None = None
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _Body(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


@dataclass(slots=True)
class Inference:
    """A request that fits the version, and how it wants its answer."""

    tensors: Tensors
    rows: int
    timeout_ms: float | None
    id: str | None
    as_binary: dict[str, bool]
    """For each output that is wanted."""

    def render(self, version: int, scores: Outputs) -> web.Response:
        outputs, tail = [], []
        for name, as_binary in self.as_binary.items():
            output: dict[str, Any] = {"name": name, "datatype": "FP32", "shape": [self.rows]}
            if as_binary:
                tail.append(np.array(scores[name], "<f4").tobytes())
                output["parameters"] = {"binary_data_size": len(tail[-1])}
            else:
                output["data"] = scores[name]
            outputs.append(output)
        answer = {"model_name": MODEL_NAME, "model_version": str(version)}
        named = {} if self.id is None else {"id": self.id}
        head = msgspec.json.encode({**answer, **named, "outputs": outputs})
        if not tail:
            return web.Response(body=head, content_type="application/json")
        headers = {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(len(head))}
        return web.Response(body=b"".join([head, *tail]), headers=headers)


def describe(manifest: Manifest) -> dict[str, Any]:
    """The model's metadata. The names of an input's columns are among its parameters."""
    inputs = [
        {"name": name, "datatype": _DATATYPES[name], "shape": _shape(manifest, name, -1)}
        | ({} if name == "time" else {"parameters": {"fields": getattr(manifest, name)}})
        for name in manifest.inputs
    ]
    return {
        "name": MODEL_NAME,
        "versions": [str(manifest.version)],
        "platform": "onnx_onnxv1",
        "inputs": inputs,
        "outputs": [{"name": name, "datatype": "FP32", "shape": [-1]} for name in manifest.outputs],
    }


def read_inference(data: bytes, headers: Mapping[str, str], manifest: Manifest) -> Inference:
    length = headers.get(_JSON_LENGTH, str(len(data))).strip()
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(data)):
        raise Refusal(400, f"{_JSON_LENGTH} does not fit the body")
    try:
        body = msgspec.convert(read_object(data[: int(length)]), _Body)
        (body.id or "").encode()
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refusal(400, f"this is not an inference request: {error}") from None
    tensors, rows = _read_inputs(body.inputs, data[int(length) :], manifest)
    parameters = body.parameters or _Parameters()
    as_binary = {}
    for output in body.outputs or map(_Output, manifest.outputs):
        if output.name not in manifest.outputs:
            raise Refusal(400, f'there is no output "{output.name}", only {manifest.outputs}')
        own = output.parameters.binary_data if output.parameters else None
        as_binary[output.name] = parameters.binary_data_output if own is None else own
    timeout_ms = parameters.timeout / 1000 if parameters.timeout else None
    return Inference(tensors, rows, timeout_ms, body.id, as_binary)


def _shape(manifest: Manifest, name: str, rows: int) -> list[int]:
    return [rows] if name == "time" else [rows, len(getattr(manifest, name))]


def _read_inputs(inputs: list[_Input], binary: bytes, manifest: Manifest) -> tuple[Tensors, int]:
    names = sorted(given.name for given in inputs)
    if not names or names not in (sorted(manifest.inputs), sorted({*manifest.inputs} - {"time"})):
        raise Refusal(400, f"the inputs must be {manifest.inputs}. Only time may be left out")
    tensors, rows = {}, next(iter(inputs[0].shape), 0)
    for given in inputs:
        datatype, shape = _DATATYPES[given.name], _shape(manifest, given.name, rows)
        if (given.datatype, given.shape) != (datatype, shape):
            raise Refusal(400, f'"{given.name}" must be {datatype} with the shape {shape}')
        size = given.parameters.binary_data_size if given.parameters else None
        try:
            if size is None:
                cells = _from_json(given.data or [], datatype)
            else:
                cells, binary = _from_binary(binary, size, datatype), binary[size:]
            tensors[given.name] = cells.reshape(shape)
        except (ValueError, OverflowError, msgspec.ValidationError) as error:
            raise Refusal(400, f'the data of "{given.name}" is wrong: {error}') from None
    if binary:
        raise Refusal(400, "the body goes on after its last input")
    if "time" in tensors and not ((tensors["time"] >= 0) & (tensors["time"] < LATEST_TIME)).all():
        raise Refusal(400, '"time" takes epoch seconds, not milliseconds')
    if "time" in manifest.inputs:
        tensors.setdefault("time", np.full(rows, int(time.time()), np.int64))
    return tensors, rows


def _from_json(data: list[Any], datatype: str) -> Array:
    if data and all(isinstance(row, list) and len(row) == len(data[0]) for row in data):
        data = [cell for row in data for cell in row]
    cells = msgspec.convert(data, _CELLS[datatype])
    if datatype == "BYTES":
        "".join(cells).encode()  # half a surrogate pair would fail the whole batch
    return np.array(cells, _DTYPES[datatype])


def _from_binary(binary: bytes, size: int, datatype: str) -> Array:
    if size > len(binary):
        raise ValueError("the body is shorter than binary_data_size")
    if datatype != "BYTES":
        return np.frombuffer(binary[:size], _DTYPES[datatype])
    texts, start = [], 0
    while start < size:  # each string follows its length, in 4 bytes, little-endian
        end = start + 4 + int.from_bytes(binary[start : start + 4], "little")
        if end > size:
            raise ValueError("a string is longer than binary_data_size allows")
        texts.append(binary[start + 4 : end].decode())
        start = end
    return np.array(texts, object)
