"""`bidloop apply` and `bidloop models promote`, on a running service."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from bidloop.bidder import Model
from bidloop.changes import propose
from bidloop.simulator import START
from bidloop_contract.durations import DAY, HOUR
from bidloop_contract.kafka.cluster import Cluster
from streams.kafka.control import ChangeBegins, read_control, send_command
from tests.support.kafka import wait_for
from tests.support.live import Loop, events_read, outcome, simulated
from tests.support.outcomes import read_table

pytestmark = [pytest.mark.kafka, pytest.mark.slow]

KEPT = ["creative", "advertiser", "vertical", "device", "site"]
BEFORE = {
    "impressions": {"features": [*KEPT, "browser"], "numeric": [], "multi_valued": []},
    "join": {"conversion_window": "1d"},
    "kafka": {"partitions": 2},
    "publish": {"every": "12h"},
    "outcomes": {"path": "outcomes"},
}
AFTER = {"impressions": {"features": [*KEPT, "placement"]}, "join": {"conversion_window": "2d"}}


def changes(loop):
    with Cluster(loop.kafka) as cluster:
        return read_control(cluster).changes


def bid_until(stop, model):
    """The versions that answered. Any failure ends the test."""
    row, versions = {"site": "site-1", "browser": "browser-0", "placement": "placement-1"}, set()
    while not stop.wait(0.01):
        scores = model.score([row])
        assert 0 < scores.p_click[0] < 1 and model.problem is None
        versions.add(scores.version)
    return versions


def test_a_change_under_traffic_and_kills_loses_nothing_and_is_repeatable(broker, tmp_path):
    logs = simulated(tmp_path / "logs", 30_000)
    with Loop(broker, tmp_path / "first", logs, **BEFORE) as loop, ThreadPoolExecutor() as pool:
        sender = Loop(broker, tmp_path / "sender", logs, kafka=loop.tables["kafka"])
        unchanged, worker, stop = loop.backtest(), loop.start(), threading.Event()
        sender.replay(until=START + DAY)
        loop.wait_until(lambda status: status["version"])
        with Model.follow(broker, loop.kafka.prefix, cache=False) as model:
            bidding = pool.submit(bid_until, stop, model)
            try:
                traffic = pool.submit(sender.replay, until=START + 2 * DAY, rate=600)
                loop.configure(**AFTER)
                applying = pool.submit(loop.command, "apply")
                wait_for(lambda: changes(loop)[1:], "the change")
                worker.kill()
                worker = loop.start()
                said = applying.result().stdout
                worker.kill()
                loop.start()
                traffic.result()
                sender.replay()
                status = loop.wait_until(lambda status: status["config"] == 1)
                wait_for(lambda: model.manifest.version == status["version"], "the last version")
            finally:
                stop.set()
            assert len(bidding.result()) > 1
            row = {"site": "site-1", "time": START // 1_000_000}
            others = ({}, {"browser": "browser-1"}, {"placement": "placement-1"})
            plain, browser, placement = model.score([row | own for own in others]).p_click
            assert plain == browser != placement
        loop.command("report", "--out", tmp_path / "report")
        after = changes(loop)[1].after
    summary = json.loads((tmp_path / "report" / "summary.json").read_text())
    assert summary["start"] >= after and "so the figures begin then" in summary["warnings"][-1]
    for words in ('"placement" is added', '"browser" is removed', "from 1d to 2d"):
        assert words in said
    assert START + DAY < after < START + 2 * DAY
    assert events_read(status) == events_read(unchanged)
    assert status["events"]["click"] == unchanged["events"]["click"]
    assert status["events"]["conversion"]["used"] > unchanged["events"]["conversion"]["used"]
    ours, theirs = (
        read_table(own, "impressions") for own in (loop.folder, loop.folder / "backtest")
    )
    assert sorted(ours["id"]) == sorted(theirs["id"])
    since = pl.col("scored_at").dt.epoch("us") - after
    both = ours.join(theirs, "id")
    earlier, next_hour = both.filter(since <= 0), both.filter(since.is_between(1, HOUR))
    assert earlier["p_click"].equals(earlier["p_click_right"])
    assert next_hour["p_click"].sum() == pytest.approx(next_hour["p_click_right"].sum(), rel=0.1)

    with Loop(broker, tmp_path / "second", logs, **BEFORE) as again:
        sender = Loop(broker, tmp_path / "sender", logs, kafka=again.tables["kafka"])
        worker = again.start()
        again.wait_until(caught_up=False, condition=lambda status: changes(again))
        worker.kill()
        again.configure(**AFTER)
        with Cluster(again.kafka) as cluster:
            change = propose(cluster, again.config, again.config.applied_tables()).change
        send_command(again.kafka, change)
        send_command(again.kafka, ChangeBegins(number=1, after=after))
        worker = again.start()
        sender.replay(until=after + HOUR)
        worker.wait_until_it_says("moved to config 1")
        worker.kill()
        again.start(disk=tmp_path / "new disk")
        sender.replay()
        assert outcome(again.wait_until(lambda own: own["config"] == 1)) == outcome(status)


def test_a_dry_run_and_refusals_change_nothing_and_a_better_challenger_is_promoted(
    broker, tmp_path
):
    logs = simulated(tmp_path / "logs", 30_000)
    shown = pl.read_csv(logs.with_name("impressions.csv"))
    clicked = pl.col("id").is_in(pl.read_csv(logs.with_name("clicks.csv"))["id"].implode())
    draw = pl.col("id").hash(1) % 100
    shown.with_columns(
        planted=draw < pl.when(clicked).then(80).otherwise(20), noise=pl.col("id").hash(2) % 20
    ).write_csv(logs.with_name("impressions.csv"))
    listed = {"impressions": BEFORE["impressions"] | {"features": [*KEPT, "planted", "noise"]}}
    with Loop(
        broker, tmp_path, logs, **BEFORE | listed, features={"ignore": ["planted", "noise"]}
    ) as loop:
        worker = loop.start()
        loop.replay(until=START + DAY // 2)
        loop.wait_until()
        assert "The service has this config" in loop.command("apply").stdout
        for refused, words in [
            ({"kafka": {"partitions": 3}}, "kafka.partitions was 2, and is now 3"),
            ({"model": {"delay": "naive"}}, "model.delay"),
        ]:
            other = Loop(broker, tmp_path / "other", loop.path, kafka=loop.tables["kafka"])
            other.configure(**refused)
            refusal = other.command("apply", status=2).stderr
            assert words in refusal and len(refusal) < 300
        loop.configure(
            challengers={"useful": {"ignore": ["noise"]}, "noisy": {"ignore": ["planted"]}}
        )
        assert 'challenger "useful" begins' in loop.command("apply", "--dry-run").stdout
        assert len(changes(loop)) == 1
        loop.command("apply")
        loop.replay(until=START + 3 * DAY)
        results = loop.wait_until(lambda status: status["challengers"])["challengers"]
        assert results["useful"]["verdict"] == "better" != results["noisy"]["verdict"]
        assert "bidloop_challenger_loss_difference{" in worker.get("/metrics")[1]
        assert "has no challenger" in loop.command("models promote", "nobody", status=2).stderr
        assert '"useful" takes over' in loop.command("models promote", "useful").stdout
        worker.kill()
        loop.start()  # with a file that is now out of date
        loop.replay()
        loop.wait_until(lambda status: status["config"] == 2)
        assert list(json.loads(loop.command("status", "--json").stdout)["challengers"]) == ["noisy"]
        with Model.follow(broker, loop.kafka.prefix, cache=False) as model:
            likely, unlikely = model.score([{"planted": True}, {"planted": False}]).p_click
        assert likely > 5 * unlikely
