import base64
import gzip
import json
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from google.protobuf import descriptor_pb2, message_factory

from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.config.sources import Sources
from bidloop_contract.events.kinds import Kind
from streams.decoding import registry as registries
from streams.decoding.codec import Decoder
from tests.support.kafka import free_port
from tests.support.logs import filled, micros
from tests.support.registry import FIELD, FakeRegistry, protobuf_pool, record_of

MOMENT = datetime(2024, 3, 20, 10, tzinfo=UTC)
TIME = {"type": "long", "logicalType": "timestamp-millis"}
TABLE = {"time": "ts", "features": ["site", "device.os", "slot"], "numeric": ["floor"]}


@pytest.fixture
def server():
    with FakeRegistry() as running:
        yield running


def decode(records, url=None):
    registry = url and registries.Registry(KafkaSettings(registry=url))
    assert not registry or registry.fetch(records)
    decoder = Decoder(Sources(impressions=TABLE, clicks={}), Kind.IMPRESSION, registry=registry)
    frame, rejected = decoder.decode(
        records, range(len(records)), [micros(MOMENT)] * len(records), ""
    )
    assert set(frame["time"]) <= {micros(MOMENT)}
    events = filled(frame.drop("time", "received"))
    shown = [{key.removeprefix("features."): v for key, v in event.items()} for event in events]
    return shown, [rejection.problem for rejection in rejected]


def test_schemas_evolve_and_forms_mix_on_one_topic(server):
    first = server.avro(record_of(id="string", ts=TIME, slot="int"))
    second = server.avro(record_of(site=["null", "string"], ts=TIME, id="string", slot="string"))
    records = [
        first({"id": "a", "ts": MOMENT, "slot": 3}),
        second({"id": "b", "ts": MOMENT, "site": "news", "slot": "3"}),
        server.json()({"id": "c", "ts": MOMENT.isoformat(), "site": "mail"}),
        json.dumps({"id": "d", "ts": MOMENT.isoformat()}).encode(),
    ]
    assert decode(records, server.url) == (
        [
            {"id": "a", "slot": "3"},
            {"id": "b", "site": "news", "slot": "3"},
            {"id": "c", "site": "mail"},
            {"id": "d"},
        ],
        [],
    )


def test_avros_types_and_references(server):
    device = record_of("Device", os="bytes")
    server.client.register_schema("device", Schema(json.dumps(device), "AVRO"))
    money = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    fixed = {"type": "fixed", "name": "Id", "size": 16}
    event = record_of(id=fixed, ts=TIME, device="Device", site="float", slot=money, floor=money)
    write = server.avro(Schema(json.dumps(event), "AVRO", [SchemaReference("Device", "device", 1)]))
    own = uuid.UUID(int=2**127 + 5)
    row = {"id": own.bytes, "ts": MOMENT, "device": {"os": b"ios"}, "site": 0.1}
    record = write(row | {"slot": Decimal("4.00"), "floor": Decimal("1.25")})
    assert decode([record], server.url) == (
        [{"id": str(own), "site": "0.1", "device.os": "ios", "slot": "4", "floor": 1.25}],
        [],
    )


def test_protobufs_nested_messages_imports_and_zeros(server):
    other = descriptor_pb2.FileDescriptorProto(name="device.proto", package="d", syntax="proto3")
    other.message_type.add(name="Device").field.add(name="os", number=1, type=FIELD.TYPE_STRING)
    file = descriptor_pb2.FileDescriptorProto(name="all.proto", package="ads", syntax="proto3")
    file.dependency.extend(["device.proto", "google/protobuf/timestamp.proto"])
    file.message_type.add(name="Unrelated")
    event = file.message_type.add(name="Outer").nested_type.add(name="Event")
    event.field.add(name="id", number=1, type=FIELD.TYPE_UINT64)
    event.field.add(name="slot", number=2, type=FIELD.TYPE_INT32)
    for number, name, kind in ((3, "device", ".d.Device"), (4, "ts", ".google.protobuf.Timestamp")):
        event.field.add(name=name, number=number, type=FIELD.TYPE_MESSAGE, type_name=kind)
    descriptor = protobuf_pool(other, file).FindMessageTypeByName("ads.Outer.Event")
    message = message_factory.GetMessageClass(descriptor)
    record = server.protobuf(message)(message(id=2**63 + 1, ts=MOMENT, device={"os": "ios"}))
    assert decode([record], server.url) == (
        [{"id": str(2**63 + 1), "device.os": "ios", "slot": "0"}],
        [],
    )


def test_a_bad_record_costs_only_itself(server):
    good = server.avro(record_of(id="string", ts=TIME))({"id": "a", "ts": MOMENT})
    events, problems = decode(
        [good[:-2], good + b"x", b"\0\0\0\0\x63" + good[5:], good], server.url
    )
    assert events == [{"id": "a"}]
    assert problems == [
        *["the record does not fit its schema, 1"] * 2,
        "the record names schema 99, which the registry does not have",
    ]


@pytest.mark.parametrize("failure", [500, 503, 401, 404, "closed"])
def test_a_registry_that_is_away_rejects_nothing(server, failure, monkeypatch):
    monkeypatch.setattr(registries, "_RETRY_S", 0)
    monkeypatch.setenv(registries.USERNAME_VARIABLE, "loop")
    monkeypatch.setenv(registries.PASSWORD_VARIABLE, "made-up")
    record = server.avro(record_of(id="string"))({"id": "a"})
    url = f"http://127.0.0.1:{free_port()}" if failure == "closed" else server.url
    registry, server.failure = registries.Registry(KafkaSettings(registry=url)), failure
    assert not registry.fetch([record])
    assert "Records wait" in registry.problem and "made-up" not in registry.problem
    if failure != "closed":
        server.failure = None
        assert registry.fetch([record]) and registry.problem is None
        assert server.authorization == f"Basic {base64.b64encode(b'loop:made-up').decode()}"
        server.failure = failure
        assert registry.fetch([record])


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (b"\0\0\0\0\x01\x02a", "for a schema registry (set registry under [kafka])"),
        (b"\x03\x00" + bytes(range(20)), "AWS Glue"),
        (b"\n\x02a1\x10\x05", "without a schema's id"),
        (gzip.compress(b"{}", mtime=0), "compressed"),
        (b"a1,1710928800,news", "CSV"),
        ('{"id": "a"}'.encode("utf-16"), "UTF-16"),
        (base64.b64encode(b'{"id": "a"}'), "base64"),
    ],
)
def test_a_record_that_cannot_be_decoded_is_named_for_what_it_looks_like(record, name):
    assert name in decode([record])[1][0]
