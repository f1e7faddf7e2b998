"""Avro records as JSON, so that one mapping reads both."""

from collections.abc import Sequence
from typing import IO, Any

import fastavro
import msgspec
import numpy as np
from fastavro.read import LOGICAL_READERS

from bidloop_contract.events.feature_text import text_of
from streams.decoding.cells import fixed_text

# JSON would have bytes in base64, and a float32 with the digits of a float64.
_AS_TEXT = {"logicalType": "bidloop"}
LOGICAL_READERS["bytes-bidloop"] = lambda value, *_: text_of(value)
LOGICAL_READERS["fixed-bidloop"] = lambda value, *_: fixed_text(value)
LOGICAL_READERS["float-bidloop"] = lambda value, *_: _shortest(value)

_JSON = msgspec.json.Encoder()


class AvroReader:
    """By the writer's own schema. A field that it lacks is missing, as in JSON."""

    def __init__(self, schema: Any, references: Sequence[Any] = ()) -> None:
        """`references` define the types that the schema only names, each after those it uses."""
        named: dict[str, Any] = {}
        for reference in references:
            fastavro.parse_schema(_marked(reference), named)
        self._schema = fastavro.parse_schema(_marked(schema), named)

    def read(self, data: IO[bytes]) -> bytes:
        """The next record. Damage can raise any exception."""
        return _JSON.encode(fastavro.schemaless_reader(data, self._schema, None))


def _marked(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_marked(member) for member in schema]
    if not isinstance(schema, dict):
        return {"type": schema} | _AS_TEXT if schema in ("bytes", "float") else schema
    if schema.get("type") in ("bytes", "float", "fixed"):
        return schema if schema.get("logicalType") == "decimal" else schema | _AS_TEXT
    inner = {key: _marked(schema[key]) for key in ("items", "values") if key in schema}
    if "fields" in schema:  # a default is for readers with a schema of their own
        inner["fields"] = [
            {"name": f["name"], "type": _marked(f["type"])} for f in schema["fields"]
        ]
    return schema | inner


def _shortest(value: float) -> float | str:
    """One that is too large to be an exact id keeps the text that says so."""
    text = text_of(np.float32(value))
    return text if "e+" in text else float(text)
