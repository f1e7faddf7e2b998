"""JSON Lines, and JSON documents that hold a list of records or a single one."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.config.presets import preset_of
from bidloop_contract.errors import InputError
from bidloop_contract.events.json_values import JsonPath, decode_object, explain_json, paths_of
from bidloop_contract.limits import MAX_COLUMNS, MAX_DOCUMENT_BYTES, TOO_DEEP
from streams.decoding.fields import Rows
from streams.decoding.json_rows import JsonRows
from streams.decoding.layout import ColumnMapping
from streams.files import headers
from streams.files.text import TextFile, blame_garbled

_SAMPLE = 1000
_BATCH = 16_384


class JsonFile:
    """A position is a line, or in a document the record's number."""

    def __init__(self, text: TextFile, head: str, layout: ColumnMapping) -> None:
        self.name, self._text, self._layout = text.name, text, layout
        self._reshape = preset_of(layout.source.preset).reshape
        self._is_document = _is_document(head)
        records = next(self._records(), ([], None))[0][:_SAMPLE]
        seen = list(
            dict.fromkeys(path for found in self._decoded(records) for path in _paths(found))
        )
        self.header = [".".join(path) for path in seen[:MAX_COLUMNS]]
        features = set(layout.features.values())
        self._paths = {column: paths_of(column, column in features) for column in layout.wanted()}
        self._present = {column for column, paths in self._paths.items() if set(paths) & set(seen)}
        plainly = [headers.plain(name) for name in self.header]
        for column, paths in self._paths.items():
            similar = {headers.plain(".".join(path)) for path in paths}
            found = [seen[at] for at, name in enumerate(plainly) if name in similar]
            if found and column not in self._present:
                paths += found
                self._present.add(column)

    def has(self, column: str) -> bool:
        """Records leave out what is empty, so a key that the config names may first come late."""
        if column in self._layout.required - self._present and any(
            column in rows.columns for rows in self.batches([column])
        ):
            self._present.add(column)
        return column in self._present

    def batches(self, columns: Sequence[str], rough: bool = False) -> Iterator[Rows]:
        reader = JsonRows({c: self._paths[c] for c in columns}, self._layout, self._reshape)
        for records, positions in self._records():
            yield blame_garbled(reader.read(records, positions), b"".join(records))

    def _decoded(self, records: list[bytes]) -> Iterator[dict[str, Any]]:
        problems = []
        for record in records:
            try:
                yield (self._reshape or dict)(decode_object(record))
            except ValueError as error:
                problems.append(error)
        if records and len(problems) == len(records):
            raise InputError(f"{self.name}: no record can be read. In the first, {problems[0]}.")

    def _records(self) -> Iterator[tuple[list[bytes], Array]]:
        if self._is_document:
            records = self._document()
            for start in range(0, len(records), _BATCH):
                batch = [bytes(record) for record in records[start : start + _BATCH]]
                yield batch, np.arange(len(batch)) + start + 1
            return
        for block in self._text.blocks(_BATCH):
            lines = block.lines()
            filled = [at for at, line in enumerate(lines) if line and not line.isspace()]
            if filled:
                yield [lines[at] for at in filled], np.array(filled) + block.first_line

    def _document(self) -> Sequence[msgspec.Raw | bytes]:
        data = bytearray()
        for chunk in self._text.chunks():
            data += chunk.encode()
            if len(data) > MAX_DOCUMENT_BYTES:
                raise InputError(
                    f"{self.name}: a JSON document may have {MAX_DOCUMENT_BYTES >> 20} MiB. "
                    "Write JSON Lines, one event to a line."
                )
        document = bytes(data)
        try:
            whole = msgspec.json.decode(document, type=msgspec.Raw)
            if bytes(memoryview(whole)[:1]) != b"[":
                return [document]
            return msgspec.json.decode(whole, type=list[msgspec.Raw])
        except RecursionError:
            raise InputError(f"{self.name}: {TOO_DEEP}.") from None
        except (ValueError, msgspec.DecodeError) as error:
            problem = f"it {explain_json(error)}"
            byte = problem.rpartition("(byte ")[2].rstrip(")")
            line = document.count(b"\n", 0, int(byte)) + 1 if byte.isdecimal() else None
            raise InputError(f"{self.name}{f', line {line}' if line else ''}: {problem}.") from None


def _is_document(head: str) -> bool:
    """In JSON Lines, lines start and end with the braces of their record."""
    head = head.strip()
    lines = [line.rstrip() for line in head.split("\n") if line.strip()]
    if len(lines) > 1 and not head.startswith("["):
        return not any(line.startswith("{") and line.endswith("}") for line in lines)
    return head.startswith("[")


def _paths(record: dict[str, Any], above: JsonPath = ()) -> Iterator[JsonPath]:
    """The path of every value. Of a list of objects, only the first is looked into."""
    for key, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {"0": value[0]}
        if isinstance(value, dict):
            yield from _paths(value, (*above, key))
        else:
            yield (*above, key)
