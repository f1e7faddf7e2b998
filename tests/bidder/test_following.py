"""A bidder on a real model topic."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bidloop.bidder import Model, NoVersionError, following
from bidloop.bidder.scoring import follower
from bidloop.bidder.scoring.last_good import LastGood
from streams.kafka.model_writer import ModelWriter
from tests.support.kafka import Broker, wait_for
from tests.support.versions import ModelTopic, broken_versions, make_version

pytestmark = pytest.mark.kafka


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(follower, "_POLL_S", 0.1)
    monkeypatch.setattr(following, "_RETRY_S", 0.1)


@pytest.fixture
def topic(broker):
    return ModelTopic(broker)


def follow(topic, cache=False, **options):
    return Model.follow(topic.broker, topic.prefix, cache=cache, **options)


def reach(model, number):
    wait_for(lambda: model.ready and model.version == number, f"version {number}", 60)
    assert model.score([{}]).value.tolist() == [number]


def test_it_follows_current_up_and_down(topic, tmp_path):
    writer = ModelWriter(topic.name, topic.client, transactional_id=topic.prefix)
    writer.publish(make_version(1, slots=60_000))
    with follow(topic, tmp_path) as model:
        for number in (2, 3):
            writer.publish(make_version(number))
            reach(model, number)
        for number in (2, 1):  # the first is still in memory, the second is downloaded again
            writer.pin(number)
            reach(model, number)
        assert model.problem is None
    writer.close()
    assert LastGood(tmp_path, topic.name).read().manifest.version == 1
    assert model.score([{}]).version == 1
    assert "no longer followed" in model.problem


def test_swaps_under_load_give_no_error_and_mix_no_versions(topic):
    """Every other version has other fields, so rows encoded for one do not fit the next."""
    writer, done = ModelWriter(topic.name, topic.client), threading.Event()
    writer.publish(make_version(1))

    def bid(model):
        seen = set()
        while not done.wait(0.0002):
            scores = model.score([{"campaign": "a"}] * 3, shared={"site": "b"})
            assert scores.value.tolist() == [scores.version] * 3
            seen.add(scores.version)
        return seen

    with follow(topic) as model, ThreadPoolExecutor(3) as pool:
        bidders = [pool.submit(bid, model) for _ in range(3)]
        try:
            for number in range(2, 13):
                writer.publish(make_version(number, ("campaign", "site")[: 1 + number % 2]))
                reach(model, number)
        finally:
            done.set()
    writer.close()
    assert len(set.union(*(bidder.result() for bidder in bidders))) >= 10


def test_it_refuses_bad_versions_and_stays_on_the_old(topic, tmp_path):
    topic.force(make_version(1))
    with follow(topic, tmp_path) as model:
        for problem, version in broken_versions(2).items():
            topic.force(version)
            wait_for(lambda why=problem: why in (model.problem or ""), problem, 60)
            assert model.problem.startswith("version 2 was refused")
            reach(model, 1)
        with follow(topic, tmp_path) as restarted:
            reach(restarted, 1)
            assert "refused" in restarted.problem
        topic.force(make_version(2))
        reach(model, 2)
        assert model.problem is None


def test_the_topic_goes_before_what_is_on_disk(topic, tmp_path):
    LastGood(tmp_path, topic.name).save(make_version(5))  # rolled back while we were down
    topic.force(make_version(4))
    with follow(topic, tmp_path) as model:
        assert model.version == 4


def test_on_an_empty_topic_it_starts_from_disk_and_says_so(topic, tmp_path):
    LastGood(tmp_path, topic.name).save(make_version(5))
    with follow(topic, tmp_path) as model:
        assert (model.version, model.problem) == (5, "no version has been published")


def test_a_damaged_or_unwritable_cache_does_no_harm(topic, tmp_path, caplog):
    LastGood(tmp_path, topic.name).path.write_bytes(b"half a file")
    (tmp_path / "file").touch()
    with (
        follow(topic, tmp_path, wait_s=0) as first,
        follow(topic, tmp_path / "file", wait_s=0) as second,
    ):
        wait_for(lambda: "zip file" in caplog.text, "the damage to be noticed")
        with pytest.raises(NoVersionError, match="no version has been published"):
            first.score([{}])
        topic.force(make_version(1))
        reach(first, 1)
        reach(second, 1)
    assert "not kept on disk" in caplog.text


def test_waiting_in_vain_says_why(topic):
    with pytest.raises(NoVersionError, match=r'no topic "absent\.models"'):
        Model.follow(topic.broker, "absent", cache=False, wait_s=3)


def test_it_follows_a_topic_that_was_made_anew(topic):
    for number in (7, 8):
        topic.force(make_version(number))
    with follow(topic) as model:
        topic.delete()
        topic.create()
        topic.force(make_version(1))
        reach(model, 1)


@pytest.mark.slow
def test_it_bids_and_starts_while_kafka_is_away(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "_TIMEOUT_S", 2.0)
    monkeypatch.setattr(follower, "_PROBE_EVERY_S", 1.0)
    with Broker(tmp_path / "kafka") as broker:
        topic = ModelTopic(broker.address)
        topic.force(make_version(1))
        with follow(topic, tmp_path) as running:
            wait_for(LastGood(tmp_path, topic.name).path.exists, "the version on disk")
            broker.kill()
            with follow(topic, tmp_path) as started:
                for model in (running, started):
                    wait_for(lambda m=model: "cannot be followed" in (m.problem or ""), "notice")
                    reach(model, 1)
                broker.start()
                topic.force(make_version(2))
                for model in (running, started):
                    reach(model, 2)
                    wait_for(lambda m=model: m.problem is None, "all to be well")


def test_the_example_bidder_waits_for_a_version_and_stops_on_sigterm(topic, tmp_path):
    script = Path(__file__).parents[2] / "examples" / "follow.py"
    options = ["--brokers", topic.broker, "--prefix", topic.prefix, "--cache", tmp_path]
    command = [sys.executable, script, *options, "--every", "0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bidder:
        try:
            assert bidder.stdout.readline().startswith("waiting")
            topic.force(make_version(4))
            line = next(line for line in bidder.stdout if not line.startswith("waiting"))
        finally:
            bidder.terminate()
        assert bidder.wait() == 0
    assert line.startswith("version 4 chooses")
