"""JSON Lines, and JSON documents: a list of records, or records one after the other."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from bidloop_contract.events.json_values import JsonPath, decode_object, explain_json, paths_of
from bidloop_contract.limits import MAX_COLUMNS, MAX_DOCUMENT_BYTES, TOO_DEEP
from streams.decoding.fields import Rows
from streams.decoding.json_paths import as_parameters
from streams.decoding.json_rows import JsonRows
from streams.decoding.layout import ColumnMapping
from streams.decoding.names import plain
from streams.files.log_file import LogFile
from streams.files.text import TextFile, blame_garbled

_SAMPLE = 1000
BATCH = 16_384
_VALUES = msgspec.json.Decoder(msgspec.Raw)
"""Its `decode_lines` takes values with any white space between them, or none."""


class RecordFile(LogFile):
    """Records that are read as JSON."""

    has_true_numbers = True

    def __init__(self, name: str, layout: ColumnMapping) -> None:
        self.name, self._layout, self._reshape = name, layout, layout.preset.reshape
        records = next(self._records(), ([], None))[0][:_SAMPLE]
        seen = list(
            dict.fromkeys(path for found in self._decoded(records) for path in _paths(found))
        )
        self.header = [".".join(path) for path in seen[:MAX_COLUMNS]]
        features = set(layout.features.values())
        self._paths = {column: paths_of(column, column in features) for column in layout.wanted()}
        self._present = {column for column, paths in self._paths.items() if set(paths) & set(seen)}
        plainly = [plain(name) for name in self.header]
        for column, paths in self._paths.items():
            similar = {plain(".".join(path)) for path in paths}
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

    @abstractmethod
    def _records(self) -> Iterator[tuple[list[bytes], Array]]:
        """Batches of records, with the position of each."""


class JsonFile(RecordFile):
    """A position is a line, or in a document the record's number."""

    def __init__(self, text: TextFile, head: str, layout: ColumnMapping) -> None:
        self._text, self._is_document = text, _is_document(head)
        super().__init__(text.name, layout)

    def _records(self) -> Iterator[tuple[list[bytes], Array]]:
        if self._is_document:
            records = self._document()
            for start in range(0, len(records), BATCH):
                batch = [bytes(record) for record in records[start : start + BATCH]]
                yield batch, np.arange(len(batch)) + start + 1
            return
        for block in self._text.blocks(BATCH):
            lines = block.lines()
            filled = [at for at, line in enumerate(lines) if line and not line.isspace()]
            if b"}{" in block.data:  # where a file without a last line end was joined to another
                glued = [(record, at) for at in filled for record in _records_in(lines[at])]
                yield (
                    [record for record, _ in glued],
                    np.array([at for _, at in glued]) + block.first_line,
                )
            elif filled:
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
            records: list[msgspec.Raw] = []
            for value in _VALUES.decode_lines(document):
                is_list = bytes(memoryview(value)[:1]) == b"["
                records += (
                    msgspec.json.decode(value, type=list[msgspec.Raw]) if is_list else [value]
                )
            return records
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
    return head.startswith("[") or bool(re.search(r"\}\s*\{", head))


def _records_in(line: bytes) -> list[bytes]:
    with suppress(ValueError, RecursionError):
        return list(map(bytes, _VALUES.decode_lines(line))) if b"}{" in line else [line]
    return [line]


def _paths(record: dict[str, Any], above: JsonPath = ()) -> Iterator[JsonPath]:
    """The path of every value. Of a list of objects, only the first is looked into."""
    for key, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = as_parameters(value) or {"0": value[0]}
        if isinstance(value, dict):
            yield from _paths(value, (*above, key))
        else:
            yield (*above, key)
