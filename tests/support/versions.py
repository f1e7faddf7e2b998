"""Small model versions that follow docs/model-contract.md, and model topics to put them on."""

import hashlib
import uuid

import numpy as np
from kafka import KafkaAdminClient, KafkaProducer
from onnx import TensorProto, helper, numpy_helper

from bidloop.bidder.scoring.scorer import onnxruntime  # with its telemetry off
from bidloop_contract.models.manifest import ExampleRow, Manifest, Version

CATEGORICAL = ("campaign", "site", "tags", "tags", "tags")
NUMERIC = ("floor",)
OUTPUTS = ("p_click", "value")
EDGES = (0.1, 1.0, 10.0)


def make_version(number=1, categorical=CATEGORICAL, numeric=NUMERIC, timed=True, slots=1000):
    """A hashed logistic regression. Its `value` is its number, which shows who gave an answer."""
    onnx = _graph(number, len(categorical), len(numeric), timed, slots).SerializeToString()
    feeds = {}
    if categorical:
        feeds["categorical"] = np.array([[text] * len(categorical) for text in ("", "é")], object)
    if numeric:
        feeds["numeric"] = np.array([[x] * len(numeric) for x in (np.nan, 2.5)], np.float32)
    if timed:
        feeds["time"] = np.array([0, 1_700_000_000])
    outputs = run_bare(onnx, feeds)
    examples = [
        ExampleRow(
            categorical=[text] * len(categorical),
            numeric=[x] * len(numeric),
            time=int(feeds["time"][row]) if timed else None,
            outputs={name: float(values[row]) for name, values in outputs.items()},
        )
        for row, (text, x) in enumerate([("", None), ("é", 2.5)])
    ]
    manifest = Manifest(
        version=number,
        trained_until="2026-01-01T00:00:00Z",
        sha256=_sha256(onnx),
        categorical=list(categorical),
        numeric=list(numeric),
        inputs=list(feeds),
        outputs=list(OUTPUTS),
        gate={},
        examples=examples,
    )
    return Version(manifest, onnx)


def trained_version():
    """A version from the publisher itself."""
    from agents.publisher.stage import Publisher
    from tests.support.snapshots import Toy

    toy = Toy()
    return Publisher(toy.plan).consider(toy.snapshot()).version


def altered(version, /, **changes):
    return Version(version.manifest.model_copy(update=changes), version.onnx)


def broken_versions(number):
    """Versions that a bidder must refuse, by what the refusal says."""
    good, other, junk = make_version(number), make_version(number + 1000), b"not a graph"
    return {
        "sha256": Version(good.manifest, other.onnx),
        "format 2": altered(good, format=2),
        "another p_click": altered(good, examples=other.manifest.examples),
        "lacks example rows": altered(good, examples=[]),
        "do not have the fields": altered(good, numeric=["floor", "age"]),
        "cannot give": altered(good, inputs=[*good.manifest.inputs, "image"]),
        "cannot run it": Version(altered(good, sha256=_sha256(junk)).manifest, junk),
    }


def run_bare(onnx, feeds):
    """What stock ONNX Runtime answers."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))


class ModelTopic:
    """A new model topic, with a way to write records that no publisher would."""

    def __init__(self, broker, **settings):
        self.broker, self.client = broker, {"bootstrap_servers": [broker]}
        self.prefix = f"test-{uuid.uuid4().hex[:8]}"
        self.name = f"{self.prefix}.models"
        self.create(**settings)

    def create(self, **settings):
        configs = {"cleanup.policy": "compact", **settings}
        admin = KafkaAdminClient(**self.client)
        shape = {"num_partitions": 1, "replication_factor": 1, "configs": configs}
        admin.create_topics({self.name: shape}, wait_for_metadata=True)
        admin.close()

    def delete(self):
        admin = KafkaAdminClient(**self.client)
        admin.delete_topics([self.name])
        admin.close()

    def all_names(self):
        """Of every topic on the broker."""
        admin = KafkaAdminClient(**self.client)
        names = admin.list_topics()
        admin.close()
        return names

    def write_config(self, folder):
        path = folder / "bidloop.toml"
        path.write_text(
            '[clicks]\nfeatures = ["site"]\n[conversions]\n'
            f'[kafka]\nbrokers = ["{self.broker}"]\nprefix = "{self.prefix}"\n'
        )
        return path

    def send(self, records):
        producer = KafkaProducer(**self.client)
        for key, value in records.items():
            producer.send(self.name, value, key.encode(), partition=0).get()
        producer.close()

    def force(self, version):
        """Put a version in service unchecked."""
        number = version.manifest.version
        manifest = version.manifest.model_copy(update={"chunks": 1})
        self.send(
            {
                f"chunk/{number}/0": version.onnx,
                f"manifest/{number}": manifest.model_dump_json().encode(),
                "current": b'{"version": %d}' % number,
            }
        )


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def _graph(number, texts, numbers, timed, slots):
    random = np.random.default_rng(number)
    nodes, constants, inputs, terms = [], [], [], []

    def op(kind, *arguments, name=None, **attributes):
        names = []
        for argument in arguments:
            if not isinstance(argument, str):
                constants.append(numpy_helper.from_array(argument, f"c{len(constants)}"))
            names.append(argument if isinstance(argument, str) else constants[-1].name)
        nodes.append(helper.make_node(kind, names, [name or f"n{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weigh(indexes, size):
        return op("Gather", random.normal(0, 0.3, size).astype(np.float32), indexes)

    def total(values):
        return op("ReduceSum", values, np.array([1]), keepdims=0)

    if texts:
        inputs.append(
            helper.make_tensor_value_info("categorical", TensorProto.STRING, ["n", texts])
        )
        hashes = op("MurmurHash3", "categorical", domain="com.microsoft", positive=1, seed=0)
        slot = op("Mod", op("Cast", hashes, to=TensorProto.INT64), np.array(slots))
        terms.append(total(weigh(op("Add", slot, np.arange(texts) * slots), texts * slots)))
    if numbers:
        inputs.append(helper.make_tensor_value_info("numeric", TensorProto.FLOAT, ["n", numbers]))
        passed = [op("GreaterOrEqual", "numeric", np.array(e, np.float32)) for e in EDGES]
        bucket = op("Cast", op("Not", op("IsNaN", "numeric")), to=TensorProto.INT64)
        for edge in passed:
            bucket = op("Add", bucket, op("Cast", edge, to=TensorProto.INT64))
        terms.append(total(weigh(bucket, len(EDGES) + 2)))
    if timed:
        inputs.append(helper.make_tensor_value_info("time", TensorProto.INT64, ["n"]))
        terms.append(weigh(op("Mod", op("Div", "time", np.array(3600)), np.array(24)), 24))
    score = op("Sum", *terms)
    odds_against = op("Exp", op("Neg", score))
    op("Reciprocal", op("Add", odds_against, np.array(1, np.float32)), name="p_click")
    op("Expand", np.array(number, np.float32), op("Shape", score), name="value")
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in OUTPUTS]
    return helper.make_model(
        helper.make_graph(nodes, "test", inputs, outputs, constants),
        ir_version=9,
        opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)],
    )
