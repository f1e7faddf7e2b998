"""A stand-in for a schema registry's REST API, with Confluent's own serializers."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import polars as pl
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2

FIELD = descriptor_pb2.FieldDescriptorProto


class FakeRegistry(ThreadingHTTPServer):
    """While `failure` is a status, every request gets it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects, self.failure, self.authorization = [], {}, None, None
        self.client = SchemaRegistryClient({"url": self.url})

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, body):
        if found := re.fullmatch(r"/schemas/ids/(\d+)", path):
            if 0 < int(found[1]) <= len(self.schemas):
                return 200, self.schemas[int(found[1]) - 1]
            return 404, {"error_code": 40403, "message": "Schema not found"}
        found = re.fullmatch(r"/subjects/([^/]+)(?:/versions(?:/(\d+))?)?", path)
        if not found:
            return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        versions = self.subjects.setdefault(subject := unquote(found[1]), [])
        schema = versions[int(found[2]) - 1] if found[2] else body
        for known in (self.schemas, versions):
            known += [] if schema in known else [schema]
        place = {"id": self.schemas.index(schema) + 1, "version": versions.index(schema) + 1}
        return 200, schema | place | {"subject": subject}

    def writer(self, serializer, topic="events"):
        return lambda value: serializer(value, SerializationContext(topic, MessageField.VALUE))

    def avro(self, schema, topic="events"):
        schema = json.dumps(schema) if isinstance(schema, dict) else schema
        return self.writer(AvroSerializer(self.client, schema, conf=_BY_TOPIC), topic)

    def protobuf(self, message_class, topic="events"):
        return self.writer(ProtobufSerializer(message_class, self.client, _BY_TOPIC), topic)

    def json(self, topic="events"):
        schema = '{"title": "Event", "type": "object"}'
        return self.writer(JSONSerializer(schema, self.client, conf=_BY_TOPIC), topic)

    def encoded(self, form, frame, topic):
        """Each row of a frame as a record."""
        if form == "avro":
            return list(map(self.avro(avro_schema(frame), topic), frame.iter_rows(named=True)))
        if form == "json":
            return list(map(self.json(topic), map(json.loads, frame.write_ndjson().splitlines())))
        message = protobuf_class(frame)
        write = self.protobuf(message, topic)
        return [write(message(**row)) for row in frame.iter_rows(named=True)]


_BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        size, server = int(self.headers.get("Content-Length", 0)), self.server
        body = json.loads(self.rfile.read(size)) if size else None
        server.authorization = self.headers.get("Authorization")
        if server.failure:
            status, answer = server.failure, {"error_code": server.failure, "message": "Not now"}
        else:
            status, answer = server.answer(urlsplit(self.path).path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


def record_of(name="Event", **types):
    fields = [{"name": field, "type": kind} for field, kind in types.items()]
    return {"type": "record", "name": name, "fields": fields}


def avro_schema(frame):
    def type_of(dtype):
        if dtype == pl.Datetime:
            return {"type": "long", "logicalType": "timestamp-micros"}
        if dtype == pl.List:
            return {"type": "array", "items": "string"}
        return "double" if dtype.is_float() else "long" if dtype.is_integer() else "string"

    return record_of(**{name: ["null", type_of(dtype)] for name, dtype in frame.schema.items()})


def protobuf_pool(*files):
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for file in files:
        pool.AddSerializedFile(file.SerializeToString())
    return pool


def protobuf_class(frame):
    file = descriptor_pb2.FileDescriptorProto(name="event.proto", package="ads")
    file.dependency.append("google/protobuf/timestamp.proto")
    event = file.message_type.add(name="Event")
    for number, (name, dtype) in enumerate(frame.schema.items(), start=1):
        field = event.field.add(name=name, number=number, type=FIELD.TYPE_STRING)
        field.label = FIELD.LABEL_REPEATED if dtype == pl.List else FIELD.LABEL_OPTIONAL
        if dtype == pl.Datetime:
            field.type, field.type_name = FIELD.TYPE_MESSAGE, ".google.protobuf.Timestamp"
        elif dtype.is_numeric():
            field.type = FIELD.TYPE_DOUBLE if dtype.is_float() else FIELD.TYPE_INT64
    return message_factory.GetMessageClass(protobuf_pool(file).FindMessageTypeByName("ads.Event"))
