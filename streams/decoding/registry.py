"""Records in Confluent's wire format: a zero byte, a schema's id, then Avro, Protobuf or JSON."""

import io
import json
import logging
import os
from collections.abc import Callable, Iterable
from time import monotonic
from typing import IO, Any

from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.errors import needs_extra
from bidloop_contract.events.packed import MARK as PACKED

USERNAME_VARIABLE = "BIDLOOP_REGISTRY_USERNAME"
PASSWORD_VARIABLE = "BIDLOOP_REGISTRY_PASSWORD"

_PREFIX_BYTES = 5
_TIMEOUT_S = 5
_RETRY_S = 1.0
_UNKNOWN_FOR_S = 60.0
_MOST_UNUSABLE = 1000
_NO_SUCH_SCHEMA = 40403
_UNKNOWN = "the registry does not have"

_Reader = Callable[[IO[bytes]], bytes]

_log = logging.getLogger(__name__)


def schema_id(record: bytes | None) -> int | None:
    """None for a record of another form."""
    if not record or record[0] or len(record) < _PREFIX_BYTES or record.startswith(PACKED):
        return None
    return int.from_bytes(record[1:_PREFIX_BYTES])


class _UnusableError(Exception):
    """The registry has answered, and no record with this id can be read."""


class Registry:
    """Schemas never change, so each is fetched once. For one thread."""

    def __init__(self, kafka: KafkaSettings) -> None:
        with needs_extra("registry", "[kafka] registry"):
            from confluent_kafka.schema_registry import SchemaRegistryClient
        self._url = kafka.registry
        options: dict[str, Any] = {"url": self._url, "timeout": _TIMEOUT_S, "max.retries": 0}
        if user := os.environ.get(USERNAME_VARIABLE):
            options["basic.auth.user.info"] = f"{user}:{os.environ.get(PASSWORD_VARIABLE, '')}"
        if kafka.registry_ca_file:
            options["ssl.ca.location"] = str(kafka.registry_ca_file)
        self._client = SchemaRegistryClient(options)
        self._readers: dict[int, _Reader] = {}
        self._unusable: dict[int, tuple[float, str]] = {}
        self._retry_at = 0.0
        self.problem: str | None = None
        """Why records have to wait, while they do."""

    @property
    def is_resting(self) -> bool:
        """It has just failed, and will not be asked again for a moment."""
        return monotonic() < self._retry_at

    def fetch(self, records: Iterable[bytes | None]) -> bool:
        """Get these records' schemas. If that fails, they have to be offered again later."""
        numbers = {number for number in map(schema_id, records) if number is not None}
        for number in sorted(numbers - self._readers.keys()):
            if monotonic() < self._unusable.get(number, (0.0,))[0]:
                continue
            if self.is_resting:
                return False
            try:
                self._readers[number] = self._reader_of(number)
            except _UnusableError as error:
                if len(self._unusable) >= _MOST_UNUSABLE:
                    del self._unusable[next(iter(self._unusable))]
                self._unusable[number] = monotonic() + _UNKNOWN_FOR_S, str(error)
            except Exception as error:  # the client lets its HTTP library's errors through
                self._wait(number, error)
                return False
            self.problem = None
        return True

    def to_json(self, record: bytes, number: int) -> bytes:
        """After `fetch`. A ValueError says why it cannot be read, and quotes none of it."""
        if number not in self._readers:
            _, why = self._unusable.get(number, (0.0, _UNKNOWN))
            raise ValueError(f"the record names schema {number}, which {why}")
        data = io.BytesIO(record[_PREFIX_BYTES:])
        try:
            decoded = self._readers[number](data)
        except Exception:  # neither library has one class for damage
            decoded = None
        if decoded is None or data.read(1):
            raise ValueError(f"the record does not fit its schema, {number}")
        return decoded

    def _wait(self, number: int, error: Exception) -> None:
        cause = " ".join((str(error) or type(error).__name__).split())[:200]
        problem = (
            f"the schema registry at {self._url} does not give schema {number} ({cause}). "
            "Records wait until it does, and none is lost."
        )
        if not self.problem:
            _log.warning("Reading is held up: %s", problem)
        self.problem, self._retry_at = problem, monotonic() + _RETRY_S

    def _reader_of(self, number: int) -> _Reader:
        from streams.decoding.avro import AvroReader
        from streams.decoding.protobuf import ProtobufReader

        try:
            schema = self._client.get_schema(number, fmt="serialized")
        except Exception as error:
            if getattr(error, "error_code", None) == _NO_SUCH_SCHEMA:
                raise _UnusableError(_UNKNOWN) from None
            raise
        if schema.schema_type == "JSON":
            return lambda data: data.read()
        text, references = schema.schema_str or "", self._references(schema, {})
        if schema.schema_type == "PROTOBUF" and ";" in text:
            raise ValueError("it gives Protobuf only as source text, and not as format=serialized")
        try:
            if schema.schema_type == "PROTOBUF":
                return ProtobufReader(text, references).read
            return AvroReader(json.loads(text), list(map(json.loads, references.values()))).read
        except Exception as error:
            raise _UnusableError(f"cannot be read: {str(error)[:200]}") from None

    def _references(self, schema: Any, found: dict[str, str]) -> dict[str, str]:
        """By name, each after those that it uses."""
        for reference in schema.references or ():
            if reference.name not in found:
                version = self._client.get_version(
                    reference.subject, reference.version, deleted=True, fmt="serialized"
                )
                self._references(version.schema, found)
                found[reference.name] = version.schema.schema_str or ""
        return found
