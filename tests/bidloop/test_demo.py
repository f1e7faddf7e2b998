import json
from dataclasses import replace

import polars as pl
import pytest
from click.testing import CliRunner

from bidloop import demo
from bidloop.cli.commands.demo import command
from bidloop.simulator import WORLDS, simulate
from bidloop_contract.errors import InputError
from tests.support.stages import backtest, variant


@pytest.mark.slow
def test_the_demo_runs_the_whole_loop_and_sets_it_against_the_truth(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_IMPRESSIONS", 40_000)
    monkeypatch.setattr(demo, "_EVERY", "5d")
    result = CliRunner().invoke(command, ["--out", tmp_path], catch_exceptions=False)
    assert "figures are simulated" in result.stdout
    assert max(len(line) for line in result.stdout.splitlines() if line.startswith("─")) <= 80
    assert "simulated logs" in (tmp_path / "report.html").read_text("utf-8")
    assert list(tmp_path.glob("models/*/model.onnx"))

    summary = json.loads((tmp_path / "summary.json").read_text())
    truth = pl.read_parquet(tmp_path / "logs" / "truth.parquet")
    assert summary["events"]["impression"]["used"] == len(truth) == 40_000
    judged = summary["metrics"]["settled"]
    scored = truth.filter(pl.col("time").dt.epoch("us").is_between(judged["first"], judged["last"]))
    assert judged["actual"] == pytest.approx(scored["converted"].sum(), abs=2)
    policies = summary["market"]["policies"]
    assert policies["oracle"]["cpa"] < policies["bidloop"]["cpa"] < policies["click rate"]["cpa"]
    assert "daily LR" in result.stdout and summary["findings"]["campaigns"] > 0
    assert [goal["name"] for goal in summary["goals"]] == ["install"] * 2 + ["purchase", "revenue"]
    clicks, conversions, *_ = summary["truth"]
    assert clicks["online"] / clicks["true"] == pytest.approx(1, abs=0.05)
    assert conversions["online"] / conversions["true"] == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_the_reports_revenue_is_that_of_the_simulators_truth(tmp_path):
    world = replace(WORLDS["retail"], click_rate=0.12, conversion_rate=0.15)
    config = simulate(world, tmp_path, impressions=40_000, days=21)
    summary = backtest(variant(config, '[publish]\nevery = "never"', "never"), tmp_path / "out")
    judged, truth = summary["metrics"]["settled"], pl.read_parquet(tmp_path / "truth.parquet")
    scored = truth.filter(pl.col("time").dt.epoch("us").is_between(judged["first"], judged["last"]))
    assert judged["revenue"]["actual"] == pytest.approx(scored["revenue"].sum(), rel=0.03)


def test_the_demo_leaves_other_peoples_files_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="another folder"):
        demo.run_demo(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
