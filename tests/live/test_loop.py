"""The backtest is the service."""

import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from bidloop.simulator import START
from bidloop_contract.durations import DAY
from tests.support.examples import example_config
from tests.support.live import Loop, outcome

pytestmark = [pytest.mark.kafka, pytest.mark.slow]

BIDDER = """
import json, sys
from bidloop.bidder import Model
with Model.follow(sys.argv[1], sys.argv[2], cache=False) as model:
    scores = model.score([{"app": "35", "os": "19", "device": "1"}, {"app": "never seen"}])
    print(json.dumps([scores.version, scores.outputs["p_conversion"].tolist()]))
"""


@pytest.mark.parametrize(
    ("logs", "partitions", "packed"),
    [("talkingdata", 1, True), ("funnel", 4, False)],
)
def test_replayed_logs_give_the_backtests_counts_and_weights(
    broker, tmp_path, request, logs, partitions, packed
):
    if logs == "funnel":
        config = request.getfixturevalue("funnel")
    else:
        config = example_config(logs, request.getfixturevalue("public_data"), tmp_path / "logs")
    with Loop(broker, tmp_path, config, kafka={"partitions": partitions}) as loop:
        worker = loop.start()
        loop.command("replay", *["--packed"] * packed)
        expected = loop.backtest()
        loop.wait_until()
        status = json.loads(loop.command("status", "--json").stdout)

        assert outcome(status) == outcome(expected)
        assert status["caught_up"] and status["events"]["conversion"]["used"] > 50
        rejected = [json.loads(record.value) for record in loop.read("rejected")]
        places = [(Path(note["source"]).name, note["position"]) for note in rejected]
        assert places == ([("clicks.csv", 7), ("clicks.csv", 502)] if logs == "funnel" else [])

        command = [sys.executable, "-c", BIDDER, broker, loop.kafka.prefix]
        version, chances = json.loads(subprocess.check_output(command))
        assert version == status["version"] and all(0 < chance < 1 for chance in chances)
        assert worker.stop() == 0


@pytest.mark.long
def test_a_service_that_starts_from_a_backtest_ends_where_one_long_backtest_does(
    broker, tmp_path, funnel
):
    first_days = tmp_path / "first-days"
    first_days.mkdir()
    (first_days / funnel.name).write_text(funnel.read_text())
    for log in ("impressions.csv", "clicks.csv", "conversions.csv"):
        rows = pl.read_csv(funnel.with_name(log), infer_schema=False)
        early = rows.filter(pl.col("received").cast(int) < (START + 2 * DAY) // 1000)
        assert 0 < len(early) < len(rows)
        early.write_csv(first_days / log)
    before = Loop(broker, first_days / "run", first_days / funnel.name).backtest()
    start = {"start_from": first_days / "run" / "backtest"}

    with Loop(broker, tmp_path, funnel, state=start, kafka={"partitions": 3}) as loop:
        loop.start()
        warm = loop.wait_until(lambda status: status["version"])
        assert outcome(warm) == outcome(before)
        assert warm["version"] == max(record["version"] or 0 for record in before["versions"])

        loop.replay(after=before["end"])
        status, expected = loop.wait_until(), loop.backtest()
        assert status["weights_sha256"] == expected["weights_sha256"]
        assert status["version"] > warm["version"]
        for kind, counts in expected["events"].items():
            assert status["events"][kind]["used"] == counts["used"]


@pytest.mark.long
def test_a_replay_that_is_cut_short_or_repeated_sends_each_event_once(broker, tmp_path, funnel):
    loop = Loop(broker, tmp_path, funnel)
    loop.command("replay", "--until", "2025-01-08")
    second, third = loop.replay(), loop.command("replay")

    events = [record for record in loop.read("impressions") if record.key != b"\0bidloop"]
    assert 0 < second.sent["impression"] < len(events)
    assert len(events) == len(funnel.with_name("impressions.csv").read_text().splitlines()) - 1
    assert sum(b"bad_row" in record.value for record in loop.read("clicks")) == 2
    assert "already had a replay" in third.stderr
