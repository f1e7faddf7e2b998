"""The live learner on parameter servers."""

import polars as pl
import pytest

from agents.cluster import DaskCluster
from bidloop_contract.durations import HOUR
from tests.support.dask_cluster import RunningCluster
from tests.support.live import Loop, outcome
from tests.support.many_values import START, many_values
from tests.support.stages import backtest, variant

pytestmark = [pytest.mark.kafka, pytest.mark.slow, pytest.mark.long]

TABLES = '[features]\nworking_set = 8000\n[publish]\nevery = "never"\n'


def test_from_a_sharded_backtest_through_lost_servers_to_the_backtests_weights(broker, tmp_path):
    config = variant(many_values(tmp_path / "all", days=0.5)[0], TABLES)
    (early := tmp_path / "early").mkdir()
    for file in config.parent.glob("*.parquet"):
        rows = pl.read_parquet(file).filter(pl.col("time").dt.epoch("us") < START + 5 * HOUR)
        rows.write_parquet(early / file.name)
    (early / "bidloop.toml").write_text(config.read_text())
    with RunningCluster(tmp_path, 2) as running:
        with DaskCluster(running.address) as cluster:
            first = backtest(early / "bidloop.toml", early / "out", cluster)
        assert first["values"]["evicted"]
        tables = {"cluster": {"scheduler": running.address}, "kafka": {"partitions": 1}}
        with Loop(
            broker, tmp_path, config, state={"start_from": str(early / "out")}, **tables
        ) as loop:
            worker = loop.start()
            loop.replay(after=first["end"], until=START + 7 * HOUR)
            loop.wait_until()
            running.kill_worker()
            loop.replay(after=START + 7 * HOUR, until=START + 9 * HOUR)
            loop.wait_until()
            running.stop()
            loop.replay(after=START + 9 * HOUR)
            status = loop.wait_until(
                lambda s: "keeps trying" in str(s["problems"]), caught_up=False
            )
            assert not status["caught_up"] and worker.process.poll() is None
            running.start(1)
            assert outcome(loop.wait_until()) == outcome(loop.backtest())
