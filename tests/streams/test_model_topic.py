"""Versions on a real model topic: what the writer leaves, and what a reader makes of it."""

import socket

import pytest
from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaError

from bidloop_contract.errors import InputError
from bidloop_contract.kafka.model_topic import CHUNK_BYTES, Catalog, ModelReader
from bidloop_contract.models.manifest import VersionError
from streams.kafka.model_writer import ModelWriter
from tests.support.versions import ModelTopic, altered, make_version

pytestmark = pytest.mark.kafka


@pytest.fixture
def topic(broker):
    return ModelTopic(broker)


@pytest.fixture
def writer(topic):
    writer = ModelWriter(topic.name, topic.client, keep=2, transactional_id=topic.prefix)
    yield writer
    writer.close()


def publish(writer, *numbers):
    for number in numbers:
        writer.publish(make_version(number))


def catalog_of(topic):
    with ModelReader(topic.name, topic.client) as reader:
        reader.catch_up()
        return reader.catalog


def records_of(topic):
    consumer, partition = KafkaConsumer(**topic.client), TopicPartition(topic.name, 0)
    consumer.assign([partition])
    consumer.seek_to_beginning()
    end, records = consumer.end_offsets([partition])[partition], []
    while consumer.position(partition) < end:
        records += consumer.poll(100).get(partition, [])
    consumer.close()
    return records


def test_a_version_travels_as_chunks_then_manifest_then_current(topic, writer):
    version = make_version(slots=60_000)
    writer.publish(version)
    records = [record for record in records_of(topic) if record.key != b"service"]
    assert [record.key.decode() for record in records] == [
        *("chunk/1/0", "chunk/1/1", "chunk/1/2", "chunk/1/3", "manifest/1", "current")
    ]
    assert [len(record.value) for record in records[1:3]] == [CHUNK_BYTES] * 2
    assert records[0].headers == [("following", b"3")]
    assert b"".join(record.value for record in records[:4]) == version.onnx
    assert records[-1].value == b'{"version": 1}'


def test_a_reader_fetches_any_version_and_then_goes_on_where_it_was(topic, writer):
    versions = {number: make_version(number, slots=60_000) for number in (1, 2, 3)}
    writer.publish(versions[1])
    writer.publish(versions[2])
    with ModelReader(topic.name, topic.client) as reader:
        reader.catch_up()
        assert [reader.fetch(n).onnx for n in (2, 1, 2)] == [versions[n].onnx for n in (2, 1, 2)]
        writer.publish(versions[3])
        reader.catch_up()
        assert reader.fetch(reader.catalog.current).onnx == versions[3].onnx
        with pytest.raises(VersionError, match="not whole"):
            reader.fetch(1)


def test_a_starting_reader_downloads_one_version(topic, monkeypatch):
    writer = ModelWriter(topic.name, topic.client, keep=20, transactional_id=topic.prefix)
    versions = [make_version(number, slots=200_000) for number in range(1, 7)]
    for version in versions:
        writer.publish(version)
    writer.close()
    received, recv = [], socket.socket.recv
    monkeypatch.setattr(
        socket.socket, "recv", lambda *given: received.append(data := recv(*given)) or data
    )
    with ModelReader(topic.name, topic.client) as reader:
        reader.catch_up()
        assert reader.fetch(reader.catalog.current).onnx == versions[-1].onnx
        assert 1 < sum(map(len, received)) / len(versions[-1].onnx) < 1.5
        assert reader.fetch(2).onnx == versions[1].onnx


def test_old_versions_go_but_never_the_pinned_or_the_previous_one(topic, writer):
    publish(writer, 1, 2, 3)
    assert catalog_of(topic).numbers() == {2, 3}
    writer.pin(3)
    publish(writer, 4, 5, 6)
    catalog = catalog_of(topic)
    assert (catalog.current, catalog.pinned, catalog.previous) == (3, 3, 2)
    assert catalog.numbers() == {2, 3, 5, 6}


def test_unpinning_never_brings_back_the_version_that_was_rolled_back(topic, writer):
    publish(writer, 1, 2)
    writer.pin(1)
    writer.unpin()
    publish(writer, 2)  # as a publisher does that restarts from its checkpoint
    assert (writer.catalog.current, writer.next_version) == (1, 3)
    publish(writer, 3)
    catalog = catalog_of(topic)
    assert (catalog.current, catalog.previous) == (3, 1)


def test_unpinning_serves_the_newest_version_that_came_meanwhile(writer):
    publish(writer, 1, 2)
    writer.pin(1)
    publish(writer, 3, 4)
    assert writer.catalog.current == 1
    writer.unpin()
    assert (writer.catalog.current, writer.catalog.pinned) == (4, None)


def test_a_number_never_stands_for_two_models(writer):
    publish(writer, 1, 2)
    writer.pin(1)
    for number in (1, 2):
        with pytest.raises(ValueError, match=f"version {number} is taken"):
            writer.publish(altered(make_version(9), version=number))
    with pytest.raises(ValueError, match="not on the model topic"):
        writer.pin(9)


def test_current_is_whole_wherever_a_crash_cuts_the_records_off(topic):
    writer = ModelWriter(topic.name, topic.client, keep=1)
    for number in (1, 2, 3):
        writer.publish(make_version(number, slots=30_000))
    writer.pin(2)
    publish(writer, 4, 5)
    writer.unpin()
    publish(writer, 6)
    writer.close()
    catalog, served = Catalog(), []
    for record in records_of(topic):
        catalog.apply(record.key.decode(), record.value, record.offset)
        assert catalog.current is None or catalog.is_whole(catalog.current)
        served += [catalog.current] * (record.key == b"current")
    assert served == [1, 2, 3, 2, 5, 6]


def test_a_new_writer_finishes_a_move_and_clears_stray_chunks(topic):
    topic.force(make_version(1))
    topic.force(make_version(2))
    topic.send({"service": b'{"served": [1], "pinned": 1, "rolled_back_below": 3}'})
    topic.send({"chunk/3/0": b"half", "chunk/3/7": b"written"})
    writer = ModelWriter(topic.name, topic.client)
    assert writer.catalog.current == 1
    publish(writer, writer.next_version)
    writer.close()
    assert list(catalog_of(topic).chunk_offsets[3]) == [0]


def test_a_second_writer_fences_the_first(topic, writer):
    publish(writer, 1)
    second = ModelWriter(topic.name, topic.client, transactional_id=topic.prefix)
    with pytest.raises(KafkaError):
        publish(writer, 7)
    publish(second, 2)
    second.close()
    catalog = catalog_of(topic)
    assert (catalog.current, catalog.numbers()) == (2, {1, 2})


def test_an_aborted_transaction_is_never_seen(topic, writer):
    publish(writer, 1)
    producer = KafkaProducer(**topic.client, transactional_id=f"{topic.prefix}-other")
    producer.init_transactions()
    producer.begin_transaction()
    producer.send(topic.name, b'{"version": 5}', b"current").get()
    producer.abort_transaction()
    producer.close()
    assert catalog_of(topic).current == 1


def test_held_candidates_are_noted_once_and_only_the_latest_stay(topic, writer):
    for cut in (*range(22), 21):
        writer.hold({"cut": cut})
    assert catalog_of(topic).held == [{"cut": cut} for cut in range(2, 22)]


def test_a_missing_topic_is_named(topic):
    with pytest.raises(InputError, match=r'no topic "absent\.models"'):
        ModelReader("absent.models", topic.client)
