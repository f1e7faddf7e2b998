import json
import re
from contextlib import closing

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx.reference import ReferenceEvaluator
from sklearn.utils import murmurhash3_32

from agents.publisher.stage import Publisher
from bidloop.bidder import Model
from bidloop.bidder.scoring.scorer import Scorer
from bidloop.cli import cli
from bidloop_contract.errors import InputError
from bidloop_contract.models.manifest import Version
from streams.kafka.model_writer import ModelWriter
from tests.support.snapshots import Toy
from tests.support.versions import ModelTopic

ROW = {
    "campaign": "夏",
    "a": "v1",
    "site": "[red]new",
    "tags": "v0,v1",
    "age": 3,
    "time": 1736150400,
}
PAIRS = [f"{name}={value}" for name, value in ROW.items()]


@pytest.fixture(scope="module")
def backtest(tmp_path_factory):
    folder, toy = tmp_path_factory.mktemp("backtest"), Toy(triple=0.7)
    publisher = Publisher(toy.plan)
    for number in (1, 2):
        publisher.consider(toy.snapshot()).version.write(folder / "models" / str(number))
    return folder


def run(*words, **options):
    return CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False, **options)


def test_the_fields_add_up_to_what_a_bidder_gets(backtest):
    found = json.loads(run("explain", backtest, *PAIRS, "--json").stdout)
    for name, [served] in Model.load(backtest).score([ROW]).outputs.items():
        total = found["average"][name] + sum(field["adds"][name] for field in found["fields"])
        assert found["prediction"][name] == served
        assert total == pytest.approx(served, rel=2e-5)
    fields = {field["field"]: (field["value"], field["known"]) for field in found["fields"]}
    assert fields["site"] == ("[red]new", False)
    assert fields["tags"] == ("v0,v1", True)
    assert fields["time.weekday"] == ("Monday", True)
    assert fields["b"] == ("", True)
    assert (
        json.loads(run("explain", backtest, "-", "--json", input=json.dumps(ROW)).stdout) == found
    )


def test_the_table_shows_values_as_text_and_a_typo_is_pointed_out(backtest):
    result = run("explain", backtest, "--version", 1, *PAIRS, "campain=x")
    assert result.stdout.split()[:2] == ["Version", "1"]
    assert "[red]new (new or rare)" in result.stdout
    assert 'no field "campain". Did you mean "campaign"?' in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["site"], '"site" is no pair'),
        (["a=1", "a=2"], "given twice"),
        (["{oops"], "not JSON"),
        (["age=old"], '"age" takes a number'),
        (["time=1736150400000"], "not milliseconds"),
        (["--version", "9"], "has no version 9"),
    ],
)
def test_a_bad_row_or_version_is_explained(backtest, words, message):
    with pytest.raises(InputError, match=message):
        run("explain", backtest, *words)


@pytest.mark.kafka
def test_the_model_topic_alone_is_enough(backtest, broker, tmp_path):
    topic = ModelTopic(broker)
    config = topic.write_config(tmp_path)
    with pytest.raises(InputError, match="holds no version yet"):
        run("explain", config)
    with closing(ModelWriter(topic.name, topic.client, keep=2)) as writer:
        writer.publish(Version.read(backtest))
    assert run("explain", config, *PAIRS).stdout == run("explain", backtest, *PAIRS).stdout


def slots_by_the_manual(recipe, categorical, numeric, time):
    """The rules of docs/publishing.md, with none of our code."""
    indices = []
    for column in recipe["columns"]:
        kind, size, place = column["kind"], column["size"], column.get("input")
        if kind in ("hashed", "exact"):
            text = "" if place is None else categorical[place].strip(" \t\r\n\xa0")
            zeros = "0+" if column["name"] == "campaign" else "[0-9]*0"
            if re.fullmatch(rf"-?[0-9]+\.{zeros}", text):
                text = text.rstrip("0").rstrip(".")
            text = recipe["spelling"]["words"].get(text, text)
            if kind == "hashed":
                code = murmurhash3_32(text, positive=True)
                index = code % size if code else size
            else:
                index = column["indices"].get(text, size + 1) if text else size
        elif kind == "number":
            number = np.float32(numeric[place])
            index = size if np.isnan(number) else sum(edge <= number for edge in column["edges"])
        elif kind == "cross":
            index, cross = 0, recipe["cross"]
            for part in column["parts"]:
                index = (index * cross["multiplier"] + indices[part]) % cross["modulus"]
            index %= size
        else:
            index = time // 3600 % 24 if kind == "hour" else (time // 86400 + 3) % 7
        indices.append(int(index))
    return [
        column["missing_slot"] if index == column["size"] else column["offset"] + index
        for column, index in zip(recipe["columns"], indices, strict=True)
    ]


def test_another_runtime_gives_the_versions_outputs_from_the_export_alone(backtest, tmp_path):
    run("export", backtest, "--out", tmp_path)
    model = onnx.load(tmp_path / "integer.onnx")
    recipe = json.loads((tmp_path / "slots.json").read_text())
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""]
    assert onnx.TensorProto.STRING not in {tensor.data_type for tensor in model.graph.initializer}

    def outputs(slots):
        arrays = ReferenceEvaluator(model).run(None, {"slots": np.array(slots)})
        return dict(zip(recipe["outputs"], arrays, strict=True))

    for example in recipe["examples"]:
        slots = slots_by_the_manual(
            recipe, *(example[k] for k in ("categorical", "numeric", "time"))
        )
        assert slots == example["slots"]
        found = {name: values[0] for name, values in outputs([slots]).items()}
        assert found == pytest.approx(example["outputs"], rel=1e-5)
    rows = {name: values[:300] for name, values in Toy().rows.items()}
    found = outputs([slots_by_the_manual(recipe, *row) for row in zip(*rows.values(), strict=True)])
    for name, served in Scorer(Version.read(backtest)).run(rows).outputs.items():
        np.testing.assert_allclose(found[name], served, rtol=1e-5)
