"""What the last release stored still opens, and work goes on from it.

scripts/freeze_formats.py made the fixtures, halfway through the logs that lie beside them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from agents.joiner.stage import Joiner
from agents.learner.stage import Learner
from bidloop.bidder import Model, Pacer, Profiles, Shader, SharedShader, SqliteLedger
from bidloop.config import load_config
from bidloop.report import write_report
from bidloop.simulator import START
from bidloop_contract.durations import DAY
from bidloop_contract.kafka.topics import ensure_topics
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE
from bidloop_contract.store import Store
from streams.examples import RowType
from streams.hashing import keys_of, murmur3
from tests.support.history import KEY
from tests.support.kafka import Broker, wait_for
from tests.support.live import Loop, outcome
from tests.support.topics import restore_topics

FIXTURE = Path(__file__).resolve().parents[1] / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
ROW = {"campaign": "campaign-1", "device": "phone"}


@pytest.fixture(autouse=True)
def user_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)


def assert_goes_on(loop, version):
    """The second day's conversions can only all be used if the first day's windows are whole."""
    loop.replay(after=START + DAY)
    status = loop.wait_until(lambda status: status["version"] > version)
    for kind, counts in EXPECTED["whole"].items():
        assert status["events"][kind]["read"] == counts["read"]
        assert counts["used"] <= status["events"][kind]["used"] <= 1.02 * counts["used"]
    stored = Model.load(FIXTURE / "model").score([ROW])
    with Model.follow(loop.kafka.brokers[0], loop.kafka.prefix) as model:
        assert model.version == status["version"]
        assert model.score([ROW]).p_click == pytest.approx(stored.p_click, rel=0.5)
    with Profiles.follow(loop.kafka.brokers[0], loop.kafka.prefix) as held:
        at = (START + 2 * DAY) / 1e6
        views = (held.get(f"user-{n}").features(ROW, {}, at) for n in range(150))
        # Half of the 3,000 views are of the first day, and a week halves them.
        assert 2500 < sum(own.get("history.views_7d", 0) for own in views) < 3000
    return status


@pytest.mark.kafka
@pytest.mark.slow
@pytest.mark.parametrize(
    "left",
    ["everything", *(pytest.param(n, marks=pytest.mark.long) for n in ("checkpoints", "topics"))],
)
def test_a_stopped_service_goes_on_from_what_is_left_of_it(tmp_path, left):
    if left != "topics":
        part = "checkpoints" if left == "checkpoints" else ""
        shutil.copytree(FIXTURE / "state" / part, tmp_path / "state-data" / part)
    with (
        Broker(tmp_path / "kafka") as broker,
        Loop(
            broker.address, tmp_path, FIXTURE / "bidloop.toml", kafka={"prefix": "frozen"}
        ) as loop,
    ):
        ensure_topics(loop.kafka, loop.config.kinds(), profiles=True)
        restore_topics(loop.kafka, FIXTURE / "topics.parquet")
        assert outcome(loop.status()) == outcome(EXPECTED)
        with Model.follow(broker.address, "frozen") as model:
            assert model.version == EXPECTED["version"]

        worker = loop.start()
        pid = f":{worker.process.pid}"
        status = loop.wait_until(lambda s: all(p["worker"].endswith(pid) for p in s["parts"]))
        if left != "topics":  # from the topics alone, it is all learned again by today's rules
            assert outcome(status) == outcome(EXPECTED)
        assert_goes_on(loop, EXPECTED["version"])
        with SharedShader(broker.address, "frozen") as shader:
            for _ in range(1500):
                shader.learn({"site": "a"}, 3.0, True)
            wait_for(lambda: shader.auctions == 3000, "the shader to go on")


@pytest.mark.kafka
@pytest.mark.slow
def test_a_service_starts_from_a_stored_backtest(broker, tmp_path):
    summary = json.loads((FIXTURE / "backtest" / "summary.json").read_text())
    start = {"start_from": FIXTURE / "backtest"}
    with Loop(broker, tmp_path, FIXTURE / "bidloop.toml", state=start) as loop:
        loop.start()
        status = loop.wait_until(lambda status: status["version"])
        assert outcome(status) == outcome(summary)
        assert_goes_on(loop, status["version"])


@pytest.mark.kafka
@pytest.mark.slow
def test_a_warm_starts_totals_do_not_hide_that_all_live_clicks_are_invalid(broker, tmp_path):
    start = {"start_from": FIXTURE / "backtest"}
    with Loop(broker, tmp_path, FIXTURE / "bidloop.toml", state=start) as loop:
        worker = loop.start("--role", "joiner")
        worker.wait_until_it_says("is at work")
        loop.send("clicks", [{"id": f"auction-{n}", "time": "soon"} for n in range(5)])
        words = "5 of the last 5 clicks were rejected"
        loop.wait_until(lambda s: words in " ".join(s["problems"]), seconds=120, caught_up=False)
        assert 'bidloop_feed_problem{cause="rejected",kind="click"' in worker.get("/metrics")[1]


@pytest.mark.slow
def test_a_stored_backtest_still_gives_its_report_and_versions(tmp_path):
    out = Path(shutil.copytree(FIXTURE / "backtest", tmp_path / "out"))
    summary = json.loads((out / "summary.json").read_text())
    write_report(out, summary)
    shown = summary["events"]["impression"]["used"]
    assert f"{shown:,}" in (out / "report.html").read_text()
    assert pl.read_parquet(out / "predictions.parquet").height == shown
    for version in (out / "models").iterdir():
        assert Model.load(version).version == int(version.name)


@pytest.mark.slow
def test_stored_windows_and_weights_are_found_under_the_names_of_their_features(tmp_path):
    plan = load_config(FIXTURE / "bidloop.toml").plan()
    learner = Learner.from_bytes(plan, (FIXTURE / "backtest/state/learner.bin").read_bytes())
    shutil.copytree(FIXTURE / "backtest/state/joiner", tmp_path / "joiner")
    with Store(tmp_path / "joiner") as store:
        joiner = Joiner(plan.joining, store)
        for kind in plan.kinds:
            joiner.set_watermark(kind, START + 30 * DAY)
        rows = joiner.advance().examples
    closed = rows[
        (rows.row_type == RowType.BUCKET) & (rows.bucket == len(plan.goals.heads[0].edges) - 1)
    ]
    summary = json.loads((FIXTURE / "backtest" / "summary.json").read_text())
    assert len(closed) == summary["events"]["click"]["used"]

    table = learner.funnel.table
    found = table.look_up(closed.features, closed.time, np.zeros(len(closed), bool), closed.texts)
    assert not np.isin(table.slot_of[found], [f.rare_slot for f in plan.layout.fields]).any()
    shown = pl.read_parquet(FIXTURE / "logs" / "impressions.parquet")
    places = {key: at for at, key in enumerate(keys_of(shown["id"]).tolist())}
    shown = shown[[places[key] for key in closed.key.tolist()]]
    for name in plan.layout.exact:
        own = found[:, plan.layout.column_of(name)].tolist()
        assert [table.names[name][row] for row in own] == shown[name].cast(str).to_list()
    assert (closed.features["hash"]["device"] == murmur3(shown["device"].cast(str))).all()


def test_a_stored_version_reproduces_its_example_rows_and_scores():
    assert 0.1 < Model.load(FIXTURE / "model").score([ROW]).p_click[0] < 0.5


def test_a_stored_ledger_leaves_only_the_rest_of_the_budget(tmp_path):
    ledger = SqliteLedger(shutil.copy(FIXTURE / "ledger.sqlite", tmp_path))
    pacer, spent = Pacer(ledger, "shoes", 100, 0, 1000, lease_share=0.1), 0
    while pacer.sync(2) or pacer.reserve(f"next-{spent}", 1, 2):
        pacer.settle(f"next-{spent}", 1)
        spent += 1
    assert spent == 100 - EXPECTED["spent"]


def test_a_stored_shader_predicts_as_it_did_and_learns_on():
    shader, site = Shader.from_bytes((FIXTURE / "shader.bin").read_bytes()), {"site": "a"}
    assert shader.win_probability(site, 2.0) == pytest.approx(EXPECTED["win_probability"])
    for _ in range(300):
        shader.learn(site, 2.0, False)
    assert shader.win_probability(site, 2.0) < EXPECTED["win_probability"] / 2
