"""Crosses that the learner finds, from the search to the version that a bidder scores with."""

import json

import numpy as np
import polars as pl
import pytest

from agents.learner.stage import Learner
from bidloop.bidder import Model
from bidloop.report import write_report
from bidloop_contract.durations import DAY
from online_models.metrics import log_loss
from tests.support.pairs import CONTEXTS, pair_config, pair_rows
from tests.support.stages import backtest, drive, read_logs, variant

SMALL = {"users": 300, "items": 500, "days": 2}
NEVER = '[publish]\nevery = "never"\n'


def names(summary):
    return [cross["name"] for cross in summary["crosses"]]


def run(rows, folder, tables=""):
    summary = backtest(variant(pair_config(rows, folder), tables), folder / "out")
    return summary, rows.join(pl.read_parquet(folder / "out" / "predictions.parquet"), "id")


def later_loss(rows, column="p_click"):
    rows = rows.sort("time").tail(len(rows) // 2)
    return log_loss(rows["clicked"].to_numpy(), rows[column].to_numpy())


@pytest.fixture(scope="module")
def rows():
    return pair_rows(30_000, strength=1.5, **SMALL)


@pytest.fixture(scope="module")
def found(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    return folder, *run(rows, folder)


def test_the_served_model_does_as_well_as_with_the_cross_named(rows, found, tmp_path):
    _, summary, ours = found
    assert names(summary) == ["viewer*item"]
    summary, named = run(rows, tmp_path, '[features]\ncrosses = [["item", "viewer"]]')
    assert names(summary) == []
    _, without = run(rows, tmp_path, "[features]\nfound_crosses = 0")
    losses = [later_loss(own, "served_p_click") for own in (ours, named, without)]
    assert losses[0] == pytest.approx(losses[1], rel=0.005) and losses[0] < 0.95 * losses[2]


def test_a_bidder_scores_as_the_backtest_says(found):
    folder, _, rows = found
    last = rows.filter(pl.col("served_version") == rows["served_version"].max()).head(200)
    model = Model.load(folder / "out" / "models" / str(last["served_version"][0]))
    asked = last.select("viewer", "item", *CONTEXTS, pl.col("time").dt.epoch("s"))
    scores = model.score(asked.to_dicts())["p_click"]
    np.testing.assert_allclose(scores, last["served_p_click"], rtol=1e-5)


def test_the_report_shows_it(found):
    out = found[0] / "out"
    write_report(out, json.loads((out / "summary.json").read_text()))
    section = (out / "report.html").read_text().partition('<section id="crosses">')[2]
    assert "viewer*item" in section and "p_click" in section


@pytest.mark.parametrize("rate", [0.02, 0.3])
def test_without_an_effect_it_changes_nothing(rate, tmp_path):
    rows = pair_rows(30_000, strength=0, rate=rate, **SMALL)
    searched, _ = run(rows, tmp_path, NEVER)
    plain, _ = run(rows, tmp_path, f"{NEVER}[features]\nfound_crosses = 0")
    assert searched["weights_sha256"] == plain["weights_sha256"]


def test_a_burst_of_like_rows_is_no_effect(tmp_path):
    rows = pair_rows(8000, strength=0, users=50_000, items=50_000, days=2)
    rows = rows[np.arange(len(rows)).repeat(4)].with_columns(id=pl.int_range(4 * len(rows)))
    assert names(run(rows.cast({"id": pl.String}), tmp_path, NEVER)[0]) == []


def test_one_that_stops_earning_is_dropped_and_the_rate_stays(rows, tmp_path):
    over = pair_rows(200_000, strength=0, **SMALL)
    over = over.with_columns(pl.col("time") + pl.duration(days=2), id="later-" + pl.col("id"))
    summary, made = run(pl.concat([rows, over]), tmp_path, NEVER)
    assert names(summary) == [] and "viewer*item" not in [f["name"] for f in summary["fields"]]
    hourly = made.filter(pl.col("id").str.starts_with("later")).sort("time").tail(180_000)
    hourly = hourly.group_by(pl.col("time").dt.truncate("1h")).agg(pl.mean("p_click", "true"))
    assert hourly["p_click"].to_numpy() == pytest.approx(hourly["true"].to_numpy(), rel=0.08)


def test_the_weights_do_not_depend_on_batches_partitions_or_restarts(found):
    plan, frames = read_logs(found[0] / "variant.toml")
    whole, pieces = drive(plan, frames), drive(plan, frames, partitions=3, batches=25, restarts=0.5)
    assert whole.learner.weights_sha256() == pieces.learner.weights_sha256()
    assert whole.learner.summary()["crosses"] == pieces.learner.summary()["crosses"] != []
    assert [own.to_bytes() for own in whole.snapshots] == [s.to_bytes() for s in pieces.snapshots]


@pytest.mark.parametrize(
    ("features", "still_found", "has_weights"),
    [
        ('ignore = ["plan"]', True, True),
        ('crosses = [["viewer", "item"]]', False, True),
        ('ignore = ["item"]', False, False),
        ("sizes = { item = 1000 }", False, False),
        ("found_crosses = 0", False, False),
    ],
)
def test_a_change_of_the_config_keeps_what_still_holds(found, features, still_found, has_weights):
    folder = found[0]
    plan, _ = read_logs(folder / "variant.toml")
    learner = Learner.from_bytes(plan, (folder / "out" / "state" / "learner.bin").read_bytes())
    other, _ = read_logs(variant(folder / "pairs.toml", f"[features]\n{features}", "other"))
    changed = learner.changed(other, [])
    assert bool(changed.summary()["crosses"]) == still_found
    in_use = {field["name"]: field["in_use"] for field in changed.funnel.table.usage()}
    assert (in_use.get("viewer*item", 0) > 3000) == has_weights


def test_a_restart_with_no_room_for_it_drops_it(found):
    plan, frames = read_logs(found[0] / "variant.toml")
    stored = drive(plan, frames).learner.to_bytes()
    learner = Learner.from_bytes(plan.tuned({"features": {"found_crosses": 0}}), stored)
    assert learner.summary()["crosses"]
    learner._trainer.upkeep(learner.clock)
    assert learner.summary()["crosses"] == [] and learner.funnel.table.layout == plan.layout


def test_a_cross_is_found_for_late_conversions(rows, tmp_path):
    delays = np.random.default_rng(0).exponential(DAY / 12, len(rows)).astype(np.int64)
    bought = pl.when("clicked").then(pl.col("time") + pl.duration(microseconds=pl.Series(delays)))
    config = pair_config(rows.with_columns(bought=bought), tmp_path)
    text = config.read_text().replace("[impressions]", "[clicks]")
    config.write_text(text.replace('clicked = "clicked"', 'converted_at = "bought"'))
    summary = backtest(variant(config, '[join]\nconversion_window = "12h"'), tmp_path / "out")
    assert [(own["name"], own["head"]) for own in summary["crosses"]] == [
        ("viewer*item", "p_conversion")
    ]
    assert np.mean([version["published"] for version in summary["versions"]]) > 0.8
