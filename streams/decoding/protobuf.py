"""Protobuf records as JSON, so that one mapping reads both."""

import base64
from collections.abc import Mapping
from importlib import import_module
from typing import IO, Any

import fastavro
import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory


class ProtobufReader:
    def __init__(self, schema: str, references: Mapping[str, str]) -> None:
        """Each schema is a file's descriptor in base64. `references` are by file name."""
        self._pool, self._references = descriptor_pool.DescriptorPool(), references
        self._added: set[str] = set()
        self._file = self._add("bidloop/record.proto", base64.b64decode(schema, validate=True))

    def read(self, data: IO[bytes]) -> bytes:
        """The record after its message indexes. Damage can raise any exception."""
        indexes = [_zigzag(data) for _ in range(_zigzag(data))] or [0]
        found, name = self._file.message_type[indexes[0]], [self._file.package]
        for index in indexes[1:]:
            name.append(found.name)
            found = found.nested_type[index]
        descriptor = self._pool.FindMessageTypeByName(".".join([*name, found.name]).lstrip("."))
        message = message_factory.GetMessageClass(descriptor).FromString(data.read())
        fields = json_format.MessageToDict(
            message,
            always_print_fields_with_no_presence=True,  # proto3 leaves out 0 and false
            preserving_proto_field_name=True,
            descriptor_pool=self._pool,
        )
        return msgspec.json.encode(fields)

    def _add(self, name: str, serialized: bytes) -> Any:
        file = descriptor_pb2.FileDescriptorProto.FromString(serialized)
        file.name = name
        self._added.add(name)
        for needed in file.dependency:
            if needed not in self._added:
                given = self._references.get(needed)
                self._add(needed, base64.b64decode(given) if given else _well_known(needed))
        self._pool.Add(file)
        return file


def _well_known(name: str) -> bytes:
    """A registry need not hold Google's and Confluent's own types."""
    package, _, rest = name.removesuffix(".proto").replace("/", ".").partition(".")
    if package == "confluent":
        package = "confluent_kafka.schema_registry.confluent"
    elif package != "google":
        raise ValueError(f"it imports {name}, which it has no reference to")
    serialized: bytes = import_module(f"{package}.{rest}_pb2").DESCRIPTOR.serialized_pb
    return serialized


def _zigzag(data: IO[bytes]) -> int:
    """The indexes are written as Avro writes its integers."""
    number: Any = fastavro.schemaless_reader(data, "long", None)
    return int(number)
