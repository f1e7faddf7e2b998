"""Our reader of a broker's answer, on batches that aiokafka and kafka-python have built."""

import struct

import pytest
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from crc32c import crc32c
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.record.legacy_records import LegacyRecordBatchBuilder

from agents.live.consuming.record_batches import Fetched
from streams.kafka.records import Record

PARTS = st.none() | st.binary(max_size=200)
RECORDS = st.lists(st.tuples(st.integers(0, 2**42), PARTS, PARTS), min_size=1, max_size=6)
ABORT, COMMIT = b"\0\0\0\0", b"\0\0\0\1"


def batch(first, records, codec=0, producer=-1, attributes=0, headers=()):
    builder = DefaultRecordBatchBuilder(2, codec, producer >= 0, producer, 0, 0, 1 << 20)
    for delta, (time, key, value) in enumerate(records):
        builder.append(delta, time, key, value, list(headers))
    data = bytearray(builder.build())
    struct.pack_into(">q", data, 0, first)
    data[22] |= attributes
    return sealed(data)


def sealed(data):
    struct.pack_into(">I", data, 17, crc32c(data[21:]))
    return bytes(data)


def marker(offset, producer, key):
    return batch(offset, [(1, key, bytes(6))], producer=producer, attributes=32)


def read(data, position=0, aborted=(), most=1000):
    fetched, found = Fetched(data, position, aborted), []
    while fetched.has_more():
        records = fetched.take(most)
        assert len(records) <= most
        values = records.values
        assert list(values) == [record.value or b"" for record in records]
        assert not values.data[values.starts + values.sizes].any()
        found += records
    return found, fetched.position


@settings(deadline=None, max_examples=60)
@given(st.lists(st.tuples(RECORDS, st.integers(0, 4)), min_size=1, max_size=4), st.data())
def test_it_reads_what_was_written_from_any_offset_in_any_portions(batches, data):
    written, answer = [], b""
    for records, codec in batches:
        first = written[-1].offset + 3 if written else 0
        written += [Record(first + at, *record) for at, record in enumerate(records)]
        answer += batch(first, records, codec, headers=[("trace", b"\1\2")] * (codec % 2))
    cut_off = batch(99, [(1, b"k", b"v")])[: data.draw(st.integers(0, 69))]
    position, most = data.draw(st.sampled_from(written)).offset, data.draw(st.integers(1, 8))
    expected = [record for record in written if record.offset >= position]
    assert read(answer + cut_off, position, most=most) == (expected, written[-1].offset + 1)


def test_an_aborted_transaction_and_the_markers_are_passed_over():
    answer = b"".join(
        [
            batch(0, [(1, None, b"aborted")], producer=7),
            batch(1, [(1, None, b"another's")], producer=8),
            marker(2, 8, COMMIT),
            batch(3, [(1, None, b"aborted too")], producer=7),
            marker(4, 7, ABORT),
            batch(5, [(1, None, b"its next")], producer=7),
            marker(6, 7, COMMIT),
        ]
    )
    for most in (1, 10):
        records, position = read(answer, aborted=[(7, 0)], most=most)
        assert ([r.value for r in records], position) == ([b"another's", b"its next"], 7)


def test_a_topic_that_stamps_its_records_gives_the_brokers_time():
    records, _ = read(batch(0, [(5, None, b"a"), (9, None, b"b")], attributes=8))
    assert [record.timestamp for record in records] == [9, 9]


def test_an_old_format_is_read_too():
    builder = LegacyRecordBatchBuilder(magic=1, compression_type=0, batch_size=1000)
    builder.append(0, 5, b"k", b"old")
    records, position = read(bytes(builder.build()) + batch(1, [(6, None, b"new")]))
    assert (records, position) == ([(0, 5, b"k", b"old"), (1, 6, None, b"new")], 2)


@pytest.mark.parametrize(("at", "seal"), [(75, False), (60, True), (61, True), (65, True)])
def test_damage_is_noticed_even_under_a_true_checksum(at, seal):
    data = bytearray(batch(0, [(1, b"key", b"value" * 9)] * 2))
    data[at] = 126
    with pytest.raises(CorruptRecordException):
        read(sealed(data) if seal else bytes(data))
