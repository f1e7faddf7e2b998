"""The same events give the same model, wherever and however a team keeps them."""

import time

import polars as pl
import pytest
from confluent_kafka import Producer

import bidloop
from bidloop_contract.kafka.topics import ensure_topics
from tests.support.forms import FILE_FORMS, write_form
from tests.support.live import Loop, events_read, outcome
from tests.support.logs import funnel_rows, micros
from tests.support.registry import FakeRegistry
from tests.support.s3 import local_s3

pytestmark = pytest.mark.slow

FRAMES = {
    name: pl.DataFrame(rows).with_columns(received="time").sort("time")
    for name, rows in funnel_rows(2000).items()
}
TABLES = {
    "impressions": {
        "features": ["site", "country"],
        "numeric": ["floor"],
        "multi_valued": ["tags"],
    },
    "clicks": {},
    "conversions": {},
    "join": {"conversion_window": "6h"},
    "publish": {"every": "never"},
}


def backtest(form, folder, s3=None):
    files = {name: write_form(form, frame, folder, name, s3) for name, frame in FRAMES.items()}
    tables = TABLES | {name: TABLES[name] | {"files": [path]} for name, path in files.items()}
    return outcome(bidloop.backtest(tables).summary)


@pytest.fixture(scope="module")
def from_csv(tmp_path_factory):
    events, weights = backtest("csv", tmp_path_factory.mktemp("csv"))
    assert [events[name[:-1]]["used"] for name in FRAMES] == list(map(len, FRAMES.values()))
    return events, weights


@pytest.mark.parametrize("form", FILE_FORMS[1:])
def test_files(form, from_csv, tmp_path):
    with local_s3() as s3:
        assert backtest(form, tmp_path, s3) == from_csv


def produce(loop, registry, *forms):
    ensure_topics(loop.kafka, loop.config.kinds())
    producer = Producer({"bootstrap.servers": loop.kafka.brokers[0], "partitioner": "murmur2"})
    for form, (name, frame) in zip(forms, FRAMES.items(), strict=True):
        topic = loop.kafka.topic(name)
        for key, value in zip(frame["id"], registry.encoded(form, frame, topic), strict=True):
            producer.produce(topic, value, key)
    assert producer.flush(30) == 0


@pytest.mark.kafka
def test_topics_and_a_registry_that_is_away_at_first(from_csv, broker, tmp_path):
    with FakeRegistry() as registry:
        kafka = {"registry": registry.url, "partitions": 2, "idle": "1s", "compression": "zstd"}
        with Loop(broker, tmp_path, TABLES, kafka=kafka) as loop:
            produce(loop, registry, "protobuf", "avro", "json")
            loop.set_watermark(max(micros(frame["time"].max()) for frame in FRAMES.values()))
            registry.failure = 503
            worker = loop.start()
            loop.wait_until(lambda s: "schema registry" in str(s["problems"]), caught_up=False)
            time.sleep(3)  # long enough for an input to count as idle
            status = loop.status()
            assert (events_read(status), status["caught_up"]) == (0, False)
            registry.failure = None
            status = loop.wait_until(
                lambda status: events_read(status) and status["weights_sha256"]
            )
            assert outcome(status) == from_csv
            assert "registry" not in str(status["problems"])
            assert (loop.read("rejected"), worker.stop()) == ([], 0)


@pytest.mark.kafka
def test_the_rekeyer_waits_for_the_registry_too(broker, tmp_path):
    with FakeRegistry() as registry:
        kafka = {"registry": registry.url, "partitions": 1, "rekey": list(FRAMES), "idle": "1s"}
        with Loop(broker, tmp_path, TABLES, kafka=kafka) as loop:
            produce(loop, registry, "avro", "json", "protobuf")
            registry.failure = 401
            loop.start()
            loop.wait_until(lambda s: "schema registry" in str(s["problems"]), caught_up=False)
            registry.failure = None
            total = sum(map(len, FRAMES.values()))
            loop.wait_until(lambda status: events_read(status) == total, caught_up=False)
            assert loop.read("rejected") == []
