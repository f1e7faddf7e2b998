"""A catalogue of creatives on a running service."""

import numpy as np
import pytest

from bidloop.bidder import Model
from bidloop.simulator import START
from bidloop_contract.durations import DAY
from tests.support.creatives import IMPRESSIONS, market_rows, write_vectors
from tests.support.live import Loop, events_read, outcome

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


def test_it_equals_the_backtest_and_takes_up_a_creative_that_is_added(broker, tmp_path):
    classes = np.arange(60) % 3
    rows = market_rows(classes, classes * 0, 24_000, days=4, rate=0.2, seed=1)
    rows.filter(rows["time"].dt.epoch() < START + 3 * DAY).write_parquet(tmp_path / "first.parquet")
    rows.filter(rows["time"].dt.epoch() > START + 3.1 * DAY).write_parquet(
        tmp_path / "next.parquet"
    )
    catalogue = write_vectors(tmp_path / "creatives.csv", classes)
    tables = {
        "impressions": IMPRESSIONS | {"files": ["first.parquet"]},
        "creatives": {"files": ["creatives.csv"]},
        "publish": {"every": "12h"},
        "kafka": {"partitions": 2},
    }
    with Loop(broker, tmp_path, tables) as loop:
        worker, expected = loop.start(), loop.backtest()
        loop.replay(until=START + DAY)
        loop.wait_until(lambda status: status["version"])
        worker.kill()
        loop.start()
        loop.replay()
        status = loop.wait_until(lambda status: events_read(status) == events_read(expected))
        assert outcome(status) == outcome(expected)

        lines = catalogue.read_text()
        catalogue.write_text("id,vector\ncut,")
        loop.wait_until(lambda status: "keeps the creatives that it had" in str(status["problems"]))
        twins = (line.replace("creative-", "twin-") for line in lines.splitlines(True)[1:4])
        catalogue.write_text(lines + "".join(twins))
        before = loop.wait_until(lambda status: "creatives" not in str(status["problems"]))
        loop.configure(impressions={"files": ["next.parquet"]})
        loop.replay()
        loop.wait_until(lambda status: status["version"] > before["version"])
        with Model.follow(broker, loop.kafka.prefix, cache=False) as model:
            shared = {"audience": "audience-0", "site": "site-0", "campaign": "campaign-0"}
            rows = [{"creative": name} for name in ("twin-0", "twin-1", "twin-2", "unknown")]
            *twins, unknown = model.score(rows, shared=shared).p_click
    assert max(twins) > 1.2 * min(twins) and unknown not in twins
