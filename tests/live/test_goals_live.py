"""Several goals on Kafka: the service is the backtest, through a kill and from a warm start."""

import json

import polars as pl
import pytest

from bidloop.bidder import Model
from bidloop.simulator import START
from bidloop_contract.durations import DAY
from tests.support.apps import app_market
from tests.support.live import Loop, outcome

pytestmark = [pytest.mark.kafka, pytest.mark.slow]

ROWS = [{"campaign": "not yet run", "time": 0}, {"campaign": "unlisted", "time": 0}]


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    return app_market(tmp_path_factory.mktemp("apps"), 20_000)


def test_the_service_gives_the_backtests_counts_and_weights(broker, tmp_path, apps):
    with Loop(broker, tmp_path, apps, kafka={"partitions": 2}) as loop:
        worker = loop.start()
        loop.replay(until=START + 2 * DAY)
        loop.wait_until()
        worker.kill()
        loop.start()
        loop.replay()
        expected, status = loop.backtest(), loop.wait_until()
        assert outcome(status) == outcome(expected)
        assert not json.loads(loop.command("status", "--json").stdout)["outages"]
        with Model.follow(broker, loop.kafka.prefix, cache=False) as model:
            live, manifest = model.score(ROWS), model.manifest
    assert list(manifest.goals) == ["install", "purchase", "revenue"]
    assert 0 < live.p_conversion[0] < live["p_conversion.purchase"][0] < live.p_conversion[1]


@pytest.mark.long
def test_open_views_and_steps_go_on_from_a_backtest(broker, tmp_path, apps):
    (first_days := tmp_path / "first-days").mkdir()
    (first_days / apps.name).write_text(apps.read_text())
    for log in ("impressions.parquet", "clicks.parquet", "conversions.parquet"):
        early = pl.col("received").dt.epoch("us") < START + 2 * DAY
        pl.read_parquet(apps.with_name(log)).filter(early).write_parquet(first_days / log)
    before = Loop(broker, first_days / "run", first_days / apps.name).backtest()
    start = {"start_from": first_days / "run" / "backtest"}

    with Loop(broker, tmp_path, apps, state=start, kafka={"partitions": 3}) as loop:
        loop.start()
        loop.wait_until(lambda status: status["version"])
        loop.replay(after=before["end"])
        status, expected = loop.wait_until(), loop.backtest()
        assert status["weights_sha256"] == expected["weights_sha256"]
        assert status["events"]["conversion"]["used"] == expected["events"]["conversion"]["used"]
