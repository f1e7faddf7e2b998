"""Avro's object container files."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import fastavro
import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from streams.decoding.avro import AvroReader
from streams.decoding.layout import ColumnMapping
from streams.files.json_file import BATCH, RecordFile
from streams.files.paths import LogPath, cause_of


class AvroFile(RecordFile):
    """A position is the record's number."""

    def __init__(self, path: LogPath, name: str, layout: ColumnMapping) -> None:
        self._path = path
        super().__init__(name, layout)

    def _records(self) -> Iterator[tuple[list[bytes], Array]]:
        records, start = self._one_by_one(), 1
        while batch := list(islice(records, BATCH)):
            yield batch, np.arange(len(batch)) + start
            start += len(batch)

    def _one_by_one(self) -> Iterator[bytes]:
        try:
            with self._path.open() as file:
                blocks: Any = fastavro.block_reader(file)
                reader = AvroReader(json.loads(blocks.metadata["avro.schema"]))
                for block in blocks:
                    yield from (reader.read(block.bytes_) for _ in range(block.num_records))
        except Exception as error:  # fastavro has no one class for damage
            raise InputError(f"{self.name}: it is damaged or cut off: {cause_of(error)}.") from None
