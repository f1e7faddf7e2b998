"""Links on real Kafka."""

import shutil
import time

import polars as pl
import pytest

from bidloop import Producer
from bidloop.audiences.people import read_people
from bidloop.bidder import Profiles, shard_of
from bidloop.simulator import START
from bidloop_contract.durations import DAY
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE, Pseudonyms
from tests.support.history import KEY, assert_profiles_are_those_of_the_logs, files_holding
from tests.support.households import IDENTITY, TABLES, market
from tests.support.kafka import wait_for
from tests.support.live import SHORT_WINDOWS, Loop, outcome

pytestmark = [pytest.mark.kafka, pytest.mark.slow]

TOPICS = "impressions clicks conversions examples journal rejected control status activity profiles"
SERVICE = {"identity": IDENTITY, "history": {}, "publish": {"every": "never"}}


@pytest.fixture(autouse=True)
def user_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)


def assert_no_signal_is_written(loop):
    for name in TOPICS.split():
        written = b"".join(record.value or b"" for record in loop.read(name))
        assert b"address-" not in written and b"account-" not in written, name
    assert not files_holding(loop.folder, b"address-") + files_holding(loop.folder, b"account-")


def test_links_and_profiles_are_the_backtests_through_a_warm_start_and_kills(broker, tmp_path):
    world, tables, early = (
        market(120, days=6, visits=4, logins=0.5, seed=1),
        dict(TABLES),
        dict(TABLES),
    )
    for name, frame in world.logs().items():
        first = frame.filter(pl.col("time").dt.epoch() < START + 2 * DAY)
        for own, rows, file in (
            (tables, frame, f"{name}.csv"),
            (early, first, f"early-{name}.csv"),
        ):
            rows.write_csv(tmp_path / file)
            own[name] = own[name] | {"files": [str(tmp_path / file)]}
    settings = SERVICE | {"kafka": {"partitions": 2}}
    end = Loop(broker, tmp_path / "early", early, **settings).backtest()["end"]
    settings["state"] = {"checkpoints": "checkpoints", "start_from": "../early/backtest"}
    with Loop(broker, tmp_path / "live", tables, **settings) as loop:
        for day in (3, 4.5):
            worker = loop.start()
            loop.replay(after=end, until=int(START + day * DAY))
            loop.wait_until(lambda status: status["clock"], caught_up=day == 3)
            worker.kill()
        shutil.rmtree(loop.folder / "state-data")
        loop.start()
        loop.replay(after=end)
        status = loop.wait_until()
        assert outcome(status) == outcome(loop.backtest())
        (live, checked), expected = (read_people(loop.config, live=own) for own in (True, False))
        assert live.equals(expected[0]) and checked == expected[1]
        assert (live["confidence"] < 1).sum() > 5
        assert_profiles_are_those_of_the_logs(loop)
        assert_no_signal_is_written(loop)


def test_an_order_and_a_cap_follow_the_person_until_they_are_forgotten(broker, tmp_path):
    tables = SHORT_WINDOWS | SERVICE
    tables["join"] = tables["join"] | {"conversion_window": "1h"}
    kafka = {"partitions": 2, "rekey": ["conversions"]}
    phone = "phone"
    laptop = next(own for n in range(99) if shard_of(own := f"laptop-{n}", 2) != shard_of(phone, 2))
    with Loop(broker, tmp_path, tables, kafka=kafka) as loop, Producer(loop.path) as producer:
        loop.start()
        signals = {"account": "account-1", "ip": "address-1"}
        producer.impression("a", {"site": "news"}, campaign="shoes", user=phone, signals=signals)
        producer.click("a")
        producer.flush()
        loop.wait_until(lambda status: status["events"]["click"]["used"], caught_up=False)
        producer.conversion(user=laptop, campaign="shoes", value=5, signals=signals)
        producer.flush()
        loop.wait_until(lambda status: status["events"]["conversion"]["read"], caught_up=False)
        assert loop.status()["events"]["conversion"]["used"] == 1
        with Profiles.follow(
            broker, loop.kafka.prefix, shard=shard_of(laptop, 2), shards=2
        ) as held:
            shown_at = time.time() - 60
            assert (
                max(held.get(laptop).views_today("shoes", t) for t in (shown_at, time.time())) == 1
            )
            assert_no_signal_is_written(loop)
            assert "forgotten: 3" in loop.command("forget", phone).stdout
            wait_for(lambda: not list(held.stored()), "the bidder to forget")
        loop.wait_until()
        assert read_people(loop.config, live=True)[0].is_empty()
        for user in (phone, laptop, "account-1"):
            found = files_holding(tmp_path / "state-data", Pseudonyms(KEY).of(user).to_bytes(8))
            assert not [path for path in found if "/profiler/" in str(path)]
