"""Profiles on real Kafka: through crashes, to bidders and servers, and out again."""

import json
import shutil
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from bidloop import Producer
from bidloop.bidder import Profiles, WrongShardError, shard_of
from bidloop.simulator import START, WORLDS, simulate
from bidloop_contract.durations import DAY
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE, Pseudonyms
from bidloop_contract.profiles.record import decode, record_type
from tests.support.history import (
    KEY,
    assert_profiles_are_those_of_the_logs,
    files_holding,
    published,
)
from tests.support.kafka import free_port, wait_for
from tests.support.live import BIDLOOP, SHORT_WINDOWS, Loop, event, outcome

pytestmark = [pytest.mark.kafka, pytest.mark.slow]

OWN_TOPICS = "examples journal rejected cuts models control status activity profiles"


@pytest.fixture(autouse=True)
def user_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    world = replace(WORLDS["people"], users=200, click_rate=0.2, campaigns=10)
    return simulate(world, tmp_path_factory.mktemp("people"), impressions=5000, days=2)


def key_of(user):
    return Pseudonyms(KEY).of(user).to_bytes(8)


def assert_no_user_is_named(loop, *more_topics):
    assert any(b"user-" in record.value for record in loop.read("impressions"))
    for name in (*OWN_TOPICS.split(), *more_topics):
        written = (part for record in loop.read(name) for part in (record.key, record.value))
        assert not any(b"user-" in part for part in written if part), name
    assert not files_holding(loop.folder, b"user-")


def test_profiles_survive_a_kill_and_a_lost_disk_and_a_forgotten_user_stays_away(
    broker, tmp_path, people
):
    tables = {"kafka": {"partitions": 2}, "publish": {"every": "1d"}}
    tables["state"] = {"checkpoints": "checkpoints", "checkpoint_every": "1h"}
    with Loop(broker, tmp_path, people, **tables) as loop:
        worker = loop.start()
        loop.replay(until=START + DAY)
        loop.wait_until(lambda status: status["clock"])
        user = next(f"user-{n}" for n in range(200) if key_of(f"user-{n}") in published(loop))
        shard = shard_of(user, 3)
        with Profiles.follow(broker, loop.kafka.prefix, shard=shard, shards=3) as held:
            at = (START + DAY) / 1e6
            assert held.get(user).features({"campaign": "c"}, {}, at)["history.views_7d"] > 0
            assert 0 < len(list(held.stored())) < len(published(loop)) / 2
            with pytest.raises(WrongShardError):
                held.get(next(f"user-{n}" for n in range(99) if shard_of(f"user-{n}", 3) != shard))
            loop.command("forget", user)
            wait_for(lambda: key_of(user) not in dict(held.stored()), "the bidder to forget")
        loop.wait_until()
        assert not [
            p for p in files_holding(tmp_path / "state-data", key_of(user)) if "profiler" in str(p)
        ]

        worker.kill()
        shutil.rmtree(tmp_path / "state-data")  # the checkpoints are from before any activity
        (tmp_path / "audiences").rename(tmp_path / "elsewhere")  # as on another machine
        loop.start()
        loop.replay()
        status = loop.wait_until()
        assert outcome(status) == outcome(loop.backtest())

        (tmp_path / "elsewhere").rename(tmp_path / "audiences")
        assert_profiles_are_those_of_the_logs(loop)
        values = published(loop)
        forgotten = values.pop(key_of(user))
        assert not any(forgotten[forgotten.index(None) :])
        for own in values.values():
            assert np.all(np.diff(decode(own, record_type(3))["updated"].astype(int)) >= 0)
        assert_no_user_is_named(loop)


@pytest.mark.long
def test_a_warm_service_serves_profiles_and_audiences_through_a_sharded_server(
    broker, tmp_path, people
):
    Loop(broker, tmp_path / "before", people, publish={"every": "1d"}).backtest()
    start = {"start_from": tmp_path / "before" / "backtest"}
    with Loop(broker, tmp_path / "live", people, state=start, kafka={"partitions": 2}) as loop:
        loop.start()
        loop.wait_until(lambda status: status["version"])
        assert_profiles_are_those_of_the_logs(loop)
        loop.set_watermark(START + 2 * DAY + 10**10)
        loop.wait_until()

        loop.command("audiences", "keen", "--rule", "clicks_7d > 3", "--publish")
        members = (loop.folder / "audiences" / "keen.csv").read_text().count("\nu")
        loop.wait_until()
        with Profiles.follow(broker, loop.kafka.prefix) as held:
            now = START / 1e6 + 2 * 86_400
            profiles = [held.get(f"user-{n}") for n in range(200)]
            for profile in profiles:
                profile.views_today("any", now)
            assert 0 < members == sum(profile.has("keen") for profile in profiles) < 200

        port, users = free_port(), [f"user-{n}" for n in range(200) if profiles[n].has("keen")]
        command = [*BIDLOOP, "serve", loop.path, "--port", str(port), "--shard", "1/2"]
        with subprocess.Popen([*command, "--cache", tmp_path / "cache"]) as server:
            try:
                own, other = (next(u for u in users if shard_of(u, 2) == n) for n in (1, 0))
                wait_for(lambda: score(port, {"user": own})[0] == 200, "the server")
                answer = score(port, {"user": own, "time": now})[1]
                assert answer["history"][0]["history.clicks_7d"] > 3
                refused = score(port, {"user": own, "time": now, "consent": False})[1]
                assert refused["history"] == [{"history.recent": [], "history.pairs": []}]
                assert refused["p_click"] != answer["p_click"]
                assert score(port, {"user": other}) == (
                    421,
                    {"error": "shard 0 of 2 has this user"},
                )
            finally:
                server.terminate()


def score(port, shared):
    body = json.dumps({"rows": [{"campaign": "campaign-1"}], "shared": shared}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}/score", body, timeout=30) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)
    except OSError:
        return None, None


@pytest.mark.long
def test_live_conversions_without_an_id_are_attributed_once_and_copies_name_nobody(
    broker, tmp_path
):
    tables = {
        "impressions": {"features": ["site", "user"]},
        "history": {},
        "join": {"click_window": "1m", "conversion_window": "1h", "grace": "1m", "reorder": "5s"},
        "kafka": {"rekey": ["impressions", "conversions"]},
        "state": {"checkpoints": "checkpoints", "checkpoint_every": "1h"},
    }
    with Loop(broker, tmp_path, SHORT_WINDOWS, **tables) as loop:
        worker = loop.start()
        loop.wait_until()
        who = [{"user": f"user-{n}", "campaign": "shoes"} for n in range(12)]
        features = [{"site": "news", "user": own["user"]} for own in who]
        loop.send(
            "impressions", [event(f"a{n}", features=features[n], **who[n]) for n in range(12)]
        )
        loop.send("clicks", [event(f"a{n}") for n in range(8)])
        time.sleep(0.1)
        with Producer(loop.config) as plain, Producer(loop.config, packed=True) as packing:
            plain.conversion(value=5, user="user-organic")
            packing.conversion(value=5, **who[0])
        orders = [event(None, value=5, **own) for own in who[1:]]
        orders += [event(None), event(None, **who[0]) | {"time": "user-0"}]
        loop.send("conversions", [(None, json.dumps(o).encode(), None) for o in orders])

        def conversions(status):
            counts = status["events"]["conversion"]
            return counts["used"], {reason: n for reason, n in counts["dropped"].items() if n}

        expected = 9, {"unmatched": 4, "invalid": 2}
        loop.wait_until(lambda status: conversions(status) == expected, seconds=90)
        worker.kill()
        shutil.rmtree(tmp_path / "state-data")
        loop.start()
        loop.send("clicks", [event("a11")])
        status = loop.wait_until(lambda status: status["events"]["click"]["used"] == 9)
        assert conversions(status) == expected and not status["events"]["conversion"]["late"]
        with Profiles.follow(broker, loop.kafka.prefix) as held:
            for user in ("user-0", "user-10", "user-organic"):
                assert held.get(user).features({}, {})["history.spend_7d"] == pytest.approx(5, 0.01)
        assert_no_user_is_named(loop, "impressions.keyed", "conversions.keyed")


@pytest.mark.long
def test_a_forgotten_user_leaves_quiet_checkpoints_and_the_disk_of_a_former_owner(
    broker, tmp_path, people
):
    tables = {"kafka": {"partitions": 1}, "publish": {"every": "never"}}
    with Loop(broker, tmp_path, people, state={"checkpoints": "checkpoints"}, **tables) as loop:
        loop.start("--role", "joiner")
        former = loop.start("--role", "profiler", disk=tmp_path / "former")
        loop.replay(until=START + DAY // 2)
        loop.set_watermark(START + DAY // 2)  # so that no clock moves on
        loop.wait_until(
            lambda status: not any(p["lag"] or not p["clock"] for p in status["parts"][:2]),
            caught_up=False,
        )
        profiles = published(loop)
        user = next(f"user-{n}" for n in range(200) if key_of(f"user-{n}") in profiles)

        def copies(place):
            with suppress(FileNotFoundError):  # a worker is at work there
                return files_holding(tmp_path / place, profiles[key_of(user)][-1])
            return None

        wait_for(lambda: copies("checkpoints") and copies("former"), "a checkpoint")
        former.kill()
        loop.start("--role", "profiler").wait_until_it_says("is at work")
        loop.start("--role", "profiler", disk=tmp_path / "former")
        loop.command("forget", user)
        wait_for(lambda: copies("checkpoints") == [], "the checkpoints to forget", seconds=60)
        wait_for(lambda: copies("former") == [], "the former owner to forget", seconds=60)
