"""Reads what a broker answered for one partition, with no Python object for each record.

A batch is a header and then its records, which may be compressed. Each record is its size, its
time and offset less the batch's, its key, its value and its headers.
"""

import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import lz4.frame  # type: ignore[import-untyped]
import numpy as np
from aiokafka import codec
from aiokafka.errors import CorruptRecordException, UnsupportedCodecError
from aiokafka.record.memory_records import MemoryRecords
from crc32c import crc32c

from bidloop_contract.arrays import Array
from streams.kafka.records import KEY, OFFSET, PADDING, TIMESTAMP, VALUE, Records
from streams.kernels import kernel, step

_FRAME = struct.Struct(">qi4xb")  # what batches of every format start with
_HEADER = struct.Struct(">qi4xbIhiqqq6xi")
_FRAME_BYTES, _CHECKED_FROM = 12, 21
_CODEC, _BROKERS_TIME, _TRANSACTIONAL, _CONTROL = 7, 8, 16, 32
_DECOMPRESS: dict[int, Callable[[bytes], bytes]] = {
    1: codec.gzip_decode,
    2: codec.snappy_decode,
    3: lz4.frame.decompress,  # quicker than aiokafka's
    4: codec.zstd_decode,
}
_BYTES_AT_ONCE = 16 << 20
_LEAST_RECORD_BYTES = 7


class _Header(NamedTuple):
    offset: int
    size: int
    magic: int
    crc: int
    attributes: int
    last_delta: int
    first_time: int
    last_time: int
    producer: int
    records: int


class Fetched:
    """The committed records from `position` on. A batch that is cut off is left for next time."""

    def __init__(self, data: bytes, position: int, aborted: Iterable[tuple[int, int]]) -> None:
        """`aborted` has the producer and the first offset of each aborted transaction."""
        self.position = position
        self._data, self._at = memoryview(data), 0
        self._aborts = sorted(aborted, key=lambda abort: -abort[1])
        self._aborting: set[int] = set()

    def has_more(self) -> bool:
        left = len(self._data) - self._at
        return left >= _FRAME.size and left >= self._end_of_batch() - self._at

    def take(self, most: int) -> Records:
        """At most so many records, and some megabytes. There may be none, and yet more."""
        if self.has_more() and self._magic() < 2:
            return self._take_old(most)
        bodies: list[Any] = []
        batches, size, count, reached, last = [], 0, 0, self.position, self._at
        while self.has_more() and self._magic() >= 2 and count < most and size < _BYTES_AT_ONCE:
            last = self._at
            header, body = self._next_batch()
            reached = max(reached, header.offset + header.last_delta + 1)
            if self._counts(header, body) and header.records:
                body = _decompressed(body, header.attributes & _CODEC)
                if not 0 < header.records <= len(body) // _LEAST_RECORD_BYTES:
                    raise CorruptRecordException("a batch has fewer records than it says")
                own_times = not header.attributes & _BROKERS_TIME
                time = header.first_time if own_times else header.last_time
                size, count = size + len(body), count + header.records
                bodies.append(body)
                batches.append((size, header.records, header.offset, time, own_times))
        data = np.frombuffer(bytearray().join([*bodies, bytes(PADDING)]), np.uint8)
        table = np.empty((count, 6), np.int64)
        if count and not _find_records(data, np.array(batches, np.int64), table):
            raise CorruptRecordException("a batch's records do not fit its size")
        data.flags.writeable = False
        return self._hand_over(Records(data, table), most, reached, last)

    def _hand_over(self, records: Records, most: int, reached: int, last: int) -> Records:
        """If there are too many, the `last` batch is read again next time."""
        records = records[int(records.offsets.searchsorted(self.position)) :]
        if len(records) > most:
            records, self._at, reached = records[:most], last, int(records.offsets[most])
        self.position = reached
        return records

    def _next_batch(self) -> tuple[_Header, memoryview]:
        batch = self._data[self._at : self._end_of_batch()]
        if len(batch) < _HEADER.size:
            raise CorruptRecordException("a batch is shorter than its header")
        header = _Header._make(_HEADER.unpack_from(batch))
        if crc32c(batch[_CHECKED_FROM:]) != header.crc:
            raise CorruptRecordException("a batch fails its checksum")
        self._at += len(batch)
        return header, batch[_HEADER.size :]

    def _counts(self, header: _Header, body: memoryview) -> bool:
        """Whether a batch holds records that were committed."""
        while self._aborts and self._aborts[-1][1] <= header.offset:
            self._aborting.add(self._aborts.pop()[0])
        if header.attributes & _CONTROL:
            if header.records and _is_abort(body):
                self._aborting.discard(header.producer)
            return False
        return not (header.attributes & _TRANSACTIONAL and header.producer in self._aborting)

    def _take_old(self, most: int) -> Records:
        """Formats from before Kafka 0.11, which an old topic may still hold."""
        found: list[Any] = []
        last = self._at
        while self.has_more() and self._magic() < 2 and len(found) < most:
            last, self._at = self._at, self._end_of_batch()
            batch = MemoryRecords(bytes(self._data[last : self._at])).next_batch()
            if not batch.validate_crc():
                raise CorruptRecordException("a batch fails its checksum")
            found += batch
        reached = max(found[-1].offset + 1 if found else 0, self.position)
        return self._hand_over(Records.of(found), most, reached, last)

    def _magic(self) -> int:
        return self._data[self._at + _FRAME.size - 1]

    def _end_of_batch(self) -> int:
        size: int = _FRAME.unpack_from(self._data, self._at)[1]
        return self._at + _FRAME_BYTES + max(size, 0)


def _decompressed(body: memoryview, number: int) -> Any:
    if number and number not in _DECOMPRESS:
        raise UnsupportedCodecError(f"a batch has the unknown compression {number}")
    return _DECOMPRESS[number](bytes(body)) if number else body


def _is_abort(body: memoryview) -> bool:
    """A marker's key, after four numbers and a byte, is a version and then 0 for an abort."""
    at = 0
    for _ in range(5):
        while body[at] > 127:
            at += 1
        at += 1
    return bytes(body[at + 2 : at + 4]) == b"\0\0"


@kernel
def _find_records(data: Array, batches: Array, table: Array) -> bool:
    """Fill the table, and put a zero after each value, over the count of its headers.

    No number is longer than 10 bytes, so the reads between two checks stay within the padding.
    """
    at = row = 0
    for batch in range(len(batches)):
        for _ in range(batches[batch, 1]):
            size, at = _number(data, at)
            if not 0 < size <= batches[batch, 0] - at:
                return False
            end = at + size
            elapsed, at = _number(data, at + 1)
            delta, at = _number(data, at)
            table[row, OFFSET] = batches[batch, 2] + delta
            table[row, TIMESTAMP] = batches[batch, 3] + elapsed * batches[batch, 4]
            for column in (KEY, VALUE):
                size, at = _number(data, at)
                if max(size, 0) >= end - at:
                    return False
                table[row, column], table[row, column + 1] = at, max(size, -1)
                at += max(size, 0)
            data[at] = 0
            at, row = end, row + 1
        if at != batches[batch, 0]:
            return False
    return True


@step
def _number(data: Array, at: int) -> tuple[int, int]:
    """A zigzag varint, and where it ends."""
    bits = np.uint64(0)
    for shift in range(0, 70, 7):
        byte, at = data[np.uint64(at)], at + 1
        bits |= np.uint64(byte & 127) << np.uint64(shift)
        if byte < 128:
            break
    return np.int64(bits >> np.uint64(1)) ^ -np.int64(bits & np.uint64(1)), at  # type: ignore[return-value]
