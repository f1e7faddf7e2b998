"""What users' own producers send: no ticks, bad records, transactions, other partitioners."""

import json
import shutil
import time
import zlib

import pytest
from kafka import KafkaAdminClient

from agents.learner.periods import on_grid
from bidloop_contract.durations import MINUTE, format_time
from bidloop_contract.kafka.cluster import client_options, open_producer
from bidloop_contract.kafka.topics import ensure_topics
from tests.support.live import SHORT_WINDOWS, Loop, event, outcome

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


@pytest.fixture
def loop(broker, tmp_path):
    with Loop(broker, tmp_path, SHORT_WINDOWS) as loop:
        ensure_topics(loop.kafka, loop.config.kinds())
        yield loop


def shown(id_, **fields):
    return event(id_, features={"site": id_[-1]}, **fields)


def has_read(**counts):
    return lambda status: all(status["events"][kind]["read"] == n for kind, n in counts.items())


def by_crc32(record, partitions):
    """As librdkafka places it by default."""
    key = record["id"].encode()
    return key, json.dumps(record).encode(), zlib.crc32(key) % partitions


def test_bad_records_are_noted_once_by_offset_and_the_partition_moves_on(loop):
    loop.configure(kafka={"partitions": 1, "prefix": f"{loop.kafka.prefix}-one"})
    ensure_topics(loop.kafka, loop.config.kinds())
    bad = {
        b'{"id": "secret-1", "time": ': ("invalid", "JSON"),
        b"\xff\xfe secret": ("invalid", ""),
        None: ("invalid", ""),
        json.dumps(shown("secret-2", note="x" * (1 << 20))).encode(): ("invalid", "longer"),
        b'{"id": "secret-3", "time": 1, "features": ' + b"[" * 200_000: ("invalid", ""),
        b'{"id": "secret-4", "time": 1700000000, "x": %s}' % (b"[" * 5000 + b"]" * 5000): (
            "invalid",
            "nested",
        ),
        b'{"id": "secret-5", "time": "2099-01-01T00:00:00Z"}': ("future", ""),
    }
    records = [
        shown("a"),
        *((b"k", value, 0) for value in bad),
        (b"\0bidloop", b"{}", 0),
        shown("b"),
    ]
    loop.send("impressions", records, max_request_size=4 << 20)
    worker = loop.start("--role", "joiner")
    counts = loop.wait_until(has_read(impression=10), caught_up=False)["events"]["impression"]
    worker.kill()
    shutil.rmtree(loop.config.state.dir)
    loop.send("impressions", [shown("c")])
    loop.start("--role", "joiner")
    loop.wait_until(has_read(impression=11), caught_up=False)

    assert (counts["used"], counts["dropped"]["invalid"], counts["dropped"]["future"]) == (2, 7, 1)
    notes = [json.loads(record.value) for record in loop.read("rejected")]
    assert [note["position"] for note in notes] == list(range(1, 9))
    for note, (reason, words) in zip(notes, bad.values(), strict=False):
        assert note["reason"] == reason and words in note["problem"]
        assert note["source"] == f"{loop.kafka.prefix}.impressions[0]"
    assert "secret" not in json.dumps(notes)


@pytest.mark.long
def test_idle_inputs_do_not_stop_the_clock_and_a_lost_disk_repeats_the_same_advances(loop):
    worker = loop.start()
    loop.wait_until()
    loop.send("impressions", [shown("a"), shown("b")])  # one partition and two inputs stay empty
    untrained = loop.status()["weights_sha256"]
    loop.wait_until(lambda status: status["weights_sha256"] != untrained)
    # It belongs inside the window, which the clock has closed without waiting for it.
    arrival = loop.read("impressions")[0].timestamp + 500
    loop.send("clicks", [event("a", time=arrival, received=arrival)])
    loop.wait_until(lambda status: status["events"]["click"]["used"])
    # Its buckets teach for 10 s more, and the priors then adapt at the next whole minute.
    settled = format_time(on_grid((arrival + 10_000) * 1000, MINUTE))
    before = loop.wait_until(lambda status: status["clock"] > settled)
    assert before["events"]["click"]["late"] == 1

    worker.kill()
    shutil.rmtree(loop.config.state.dir)  # with its checkpoints: all is read again
    pid = loop.start().process.pid
    loop.wait_until(lambda s: all(p["worker"].endswith(f":{pid}") for p in s["parts"]))
    after = loop.wait_until(lambda status: (status["clock"] or "") > settled)
    assert outcome(after) == outcome(before)


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.long), 50])
def test_impressions_from_the_future_cost_no_click_and_are_read_again_alike(loop, count):
    loop.configure(join={"click_window": "1m", "grace": "1m"}, state={"checkpoint_every": "1h"})
    roles, tomorrow = ("--role", "joiner", "--role", "learner"), -20 * 3600
    worker = loop.start(*roles)
    loop.send("impressions", [shown(f"before-{n}") for n in range(10)])
    early = event("", tomorrow)["time"]
    loop.send("impressions", [shown(f"early-{n}", received=early) for n in range(count)])
    loop.send("impressions", [shown(f"after-{n}") for n in range(10)])
    loop.send("clicks", [event(id_) for id_ in ("early-0", *(f"after-{n}" for n in range(10)))])
    all_read = has_read(impression=20 + count, click=11)
    status = loop.wait_until(all_read, seconds=120, caught_up=False)
    assert status["events"]["click"]["used"] == 11
    assert any("received in the future" in text for text in status["problems"]) == (count > 1)
    worker.kill()

    # The next fetch holds what has been judged and what has not.
    loop.send("impressions", [shown(f"earlier-{n}", received=early) for n in range(count)])
    shutil.rmtree(loop.config.state.dir)
    worker = loop.start(*roles)
    loop.wait_until(has_read(impression=20 + 2 * count), caught_up=False)
    loop.set_watermark(end := round((time.time() + 600) * 1e6))
    before = loop.wait_until(lambda status: status["clock"] == format_time(end))
    worker.kill()
    shutil.rmtree(loop.config.state.dir)
    pid = f":{loop.start(*roles).process.pid}"
    after = loop.wait_until(
        lambda s: all(p["worker"].endswith(pid) for p in s["parts"] if p["worker"])
    )
    assert outcome(after) == outcome(before) and after["events"]["click"]["used"] == 11


@pytest.mark.long
def test_an_open_transaction_is_lag_and_an_aborted_one_never_counts(loop):
    loop.configure(join={"click_window": "1m"})
    loop.start("--role", "joiner", "--role", "learner")
    loop.wait_until()
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        loop.send("impressions", [shown(f"{codec}-{n}") for n in range(5)], compression_type=codec)
    producer = open_producer(loop.kafka, transactional_id=loop.kafka.prefix)
    producer.init_transactions()
    for codec, end in (("gzip", producer.abort_transaction), ("lz4", producer.commit_transaction)):
        producer.begin_transaction()
        for record in (event(f"{codec}-{n}") for n in range(5 if codec == "gzip" else 4)):
            value = json.dumps(record).encode()
            producer.send(loop.kafka.topic("clicks"), value, record["id"].encode())
        producer.flush()
        time.sleep(4 if codec == "lz4" else 0)  # far longer than idle plus reorder
        end()
    producer.close()

    clicks = loop.wait_until(has_read(impression=20, click=4))["events"]["click"]
    assert (clicks["used"], clicks["late"]) == (4, 0)


@pytest.mark.long
def test_another_partitioner_is_refused_by_name_and_rekeying_loses_nothing(loop):
    loop.configure(join={"click_window": "10m", "reorder": "5s"})
    ids = [f"auction-{n}" for n in range(200)]
    loop.send("impressions", map(shown, ids))
    loop.send("clicks", [by_crc32(event(id_), 2) for id_ in ids] + [(None, b"junk", 1)])
    refused = loop.start()
    assert refused.exit_status() == 2
    assert refused.said(f'of "{loop.kafka.prefix}.clicks" belong in another partition')
    assert 'add "clicks" to rekey' in " ".join(loop.status()["problems"])

    loop.configure(kafka={"rekey": ["clicks"]})
    loop.start()
    clicks = loop.wait_until(has_read(click=201))["events"]["click"]
    assert (clicks["used"], clicks["late"]) == (200, 0)
    (note,) = (json.loads(record.value) for record in loop.read("rejected"))
    assert note["source"] == f"{loop.kafka.prefix}.clicks[1]"


@pytest.mark.long
def test_unequal_partition_counts_are_refused_or_rekeyed_in_order_of_time(broker, tmp_path):
    with Loop(broker, tmp_path, SHORT_WINDOWS) as loop:
        topic = loop.kafka.topic("impressions")
        admin = KafkaAdminClient(**client_options(loop.kafka))
        admin.create_topics({topic: {"num_partitions": 3}}, wait_for_metadata=True)
        admin.close()
        assert f'"{topic}" has 3 partitions' in loop.command("run", status=2).stderr

        # An hour's backlog without keys. One partition takes many fetches, and the others one.
        producer = open_producer(loop.kafka, linger_ms=50)
        for n in range(3000):
            partition = max(n % 10 - 7, 0)
            record = shown(f"auction-{n}", seconds_ago=3600 - n, pad="x" * 3000 * (not partition))
            value = json.dumps(record).encode()
            producer.send(topic, value, partition=partition, timestamp_ms=record["time"])
        producer.close()
        loop.configure(kafka={"rekey": ["impressions"]})
        loop.start("--role", "joiner")
        time.sleep(3)  # a rekeyer that is down is not an idle input
        loop.start("--role", "rekeyer")
        status = loop.wait_until(has_read(impression=3000), caught_up=False)
        assert (status["events"]["impression"]["used"], status["events"]["impression"]["late"]) == (
            3000,
            0,
        )


@pytest.mark.long
def test_a_log_that_ends_in_the_future_replays_as_it_backtests(broker, tmp_path):
    start = round(time.time() * 1000) + 3_600_000
    rows = [f"auction-{n},{start + 60_000 * n},site-{n % 3}" for n in range(200)]
    (tmp_path / "impressions.csv").write_text("\n".join(["id,time,site", *rows, ""]))
    (tmp_path / "clicks.csv").write_text("\n".join(["id,time,site", *rows[::7], ""]))
    tables = {
        "impressions": {"files": ["impressions.csv"], "features": ["site"]},
        "clicks": {"files": ["clicks.csv"]},
    }
    with Loop(broker, tmp_path, tables, kafka={"partitions": 1}) as loop:
        loop.start()
        loop.replay()
        assert outcome(loop.wait_until()) == outcome(loop.backtest())
