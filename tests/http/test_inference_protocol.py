"""The Open Inference Protocol, as NVIDIA's tritonclient speaks it."""

import json

import numpy as np
import pytest
import tritonclient.http as triton

ROWS = [
    {"campaign": "東京", "site": "😀", "tags": ["a", "ж"], "floor": 0.5, "time": 7200},
    {"time": 0},
]
INFER = "/v2/models/bidloop/infer"
TEXTS = {"name": "categorical", "datatype": "BYTES", "shape": [1, 5], "data": [list("abcde")]}
NUMBERS = {"name": "numeric", "datatype": "FP32", "shape": [1, 1], "data": [None]}
TIME = {"name": "time", "datatype": "INT64", "shape": [1], "data": [0]}


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def inputs_of(model, binary):
    tensors = model.scorer.encoder.encode(ROWS)
    inputs = []
    for name, datatype in (("time", "INT64"), ("categorical", "BYTES"), ("numeric", "FP32")):
        inputs.append(triton.InferInput(name, list(tensors[name].shape), datatype))
        inputs[-1].set_data_from_numpy(tensors[name], binary_data=binary)
    return inputs


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("bidloop") and client.is_model_ready("bidloop", "3")
    assert not client.is_model_ready("bidloop", "2") and not client.is_model_ready("other")
    assert client.get_server_metadata()["name"] == "bidloop"
    metadata = client.get_model_metadata("bidloop")
    assert [given["shape"] for given in metadata["inputs"]] == [[-1, 5], [-1, 1], [-1]]
    assert metadata["inputs"][1]["parameters"] == {"fields": ["floor"]}


def test_binary_tensors_which_are_the_clients_default(client, model):
    result = client.infer("bidloop", inputs_of(model, True), request_id="r1")
    np.testing.assert_array_equal(result.as_numpy("p_click"), model.score(ROWS).p_click)
    assert result.as_numpy("value").tolist() == [3, 3]
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("r1", "3")


def test_json_tensors_and_a_choice_of_outputs(client, model):
    wanted = [triton.InferRequestedOutput("p_click", binary_data=False)]
    result = client.infer("bidloop", inputs_of(model, False), "3", wanted)
    np.testing.assert_array_equal(result.as_numpy("p_click"), model.score(ROWS).p_click)
    assert result.as_numpy("value") is None


def test_another_version_and_a_passed_timeout_are_errors(client, model):
    with pytest.raises(triton.InferenceServerException, match="in service is 3"):
        client.infer("bidloop", inputs_of(model, True), "2")
    with pytest.raises(triton.InferenceServerException, match="deadline"):
        client.infer("bidloop", inputs_of(model, True), timeout=1)


def test_data_may_be_nested_null_is_missing_and_time_is_optional(server, model):
    row = {"campaign": "a", "site": "b", "tags": list("cde"), "time": 0}
    _, answer = server.ask(INFER, {"inputs": [TEXTS, NUMBERS, TIME]})
    assert answer["outputs"][0]["data"] == model.score([row]).p_click.tolist()
    assert server.ask(INFER, {"inputs": [TEXTS, NUMBERS]})[0] == 200


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ([], "inputs must be"),
        ([TEXTS, TEXTS, NUMBERS], "inputs must be"),
        ([TEXTS | {"shape": [5, 1]}, NUMBERS], "shape [5, 5]"),
        ([TEXTS | {"shape": [-1, 5]}, NUMBERS], "not an inference request"),
        ([TEXTS | {"shape": [10**12, 5]}, NUMBERS], '"categorical" is wrong'),
        ([TEXTS | {"data": [1, 2, 3, 4, 5]}, NUMBERS], "Expected `str`"),
        ([TEXTS | {"data": [["a"], list("bcde")]}, NUMBERS], "Expected `str`"),
        ([TEXTS | {"data": ["\ud800"] * 5}, NUMBERS], "surrogates"),
        ([TEXTS, NUMBERS | {"datatype": "FP64"}], "must be FP32"),
        ([TEXTS, NUMBERS | {"parameters": {"binary_data_size": 4}}], "shorter"),
        ([TEXTS, NUMBERS, TIME | {"data": [1_700_000_000_000]}], "not milliseconds"),
        ([TEXTS, NUMBERS, TIME | {"data": [2**70]}], '"time" is wrong'),
    ],
)
def test_wrong_inputs_are_named(server, inputs, problem):
    status, answer = server.ask(INFER, {"inputs": inputs})
    assert (status, problem in answer["error"]) == (400, True), answer


@pytest.mark.parametrize(
    ("tail", "size", "problem"),
    [
        (b"\xff\xff\xff\xff" * 5, 20, "a string is longer"),
        (b"\1\0\0\0\xff" * 5, 25, "utf-8"),
        (bytes(21), 20, "goes on after"),
    ],
)
def test_wrong_binary_data_is_named(server, tail, size, problem):
    texts = TEXTS | {"data": None, "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [texts, NUMBERS]}).encode()
    status, answer = server.ask(INFER, head + tail, {"Inference-Header-Content-Length": len(head)})
    assert (status, problem in answer["error"]) == (400, True), answer
