import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from benchmarks.findings import (
    HEALTHY,
    faults_for,
    findings_of,
    named,
    on_their_goals,
    planted,
    traded,
)
from bidloop.backtests import run_backtest
from bidloop.cli.commands.findings import command
from bidloop.config import load_config
from bidloop.findings import tally
from bidloop.findings.results import Habits, Leg, Result
from bidloop_contract.errors import InputError
from streams.files import open_logs

DAY, MIDNIGHT = 86_400, 1_736_121_600
CONFIG = """
[impressions]
files = ["impressions.csv"]
features = ["creative", "site"]
[clicks]
files = ["clicks.csv"]
[conversions]
files = ["conversions.csv"]
[publish]
every = "never"
"""


def write_logs(folder, tables="", days=10, delay_days=0.0, rate=lambda rows: 0.2, **columns):
    """2,000 impressions a day at 0.10, half of them clicked: by default a CPA of 1, a ROAS of 5."""
    random, count = np.random.default_rng(0), 2000 * days
    rows = pl.DataFrame({"id": np.arange(count), "day": np.arange(count) / 2000}).with_columns(
        time=MIDNIGHT + (pl.col("day") * DAY).cast(int),
        campaign=pl.lit("shoes"),
        price=0.1,
        creative=pl.Series(random.choice(["red", "blue"], count)),
        site=pl.Series(random.choice(list("abcdefgh"), count)),
        p_click=0.5,
    )
    rows = rows.with_columns(**columns)
    clicks = rows.filter(random.random(count) < rows["p_click"].to_numpy())
    orders = clicks.filter(random.random(len(clicks)) < rate(clicks))
    delays = (random.random(len(orders)) * delay_days * DAY).astype(int) + 1
    orders = orders.select("id", pl.col("time") + delays, value=5.0).sort("time")
    rows.drop("day", "p_click").write_csv(folder / "impressions.csv")
    clicks.select("id", "time").write_csv(folder / "clicks.csv")
    orders.filter(pl.col("time") < MIDNIGHT + days * DAY).write_csv(folder / "conversions.csv")
    (folder / "bidloop.toml").write_text(CONFIG + tables)
    return folder / "bidloop.toml"


def shoes(**settings):
    lines = (f"{key} = {json.dumps(value)}" for key, value in {"name": "shoes", **settings}.items())
    return "\n".join(["[[campaigns]]", *lines, ""])


def run(config, *options):
    result = CliRunner().invoke(command, [str(config), *options], catch_exceptions=False)
    return json.loads(result.stdout) if options else result.stdout


@pytest.mark.parametrize("goal", [{"target_cpa": 1}, {"target_roas": 5}])
def test_conversions_that_are_still_to_come_raise_no_alarm(tmp_path, goal):
    """Of the last week's conversions, half have arrived."""
    config = write_logs(tmp_path, shoes(daily_budget=200, **goal), delay_days=7)
    assert run(config, "--json") == {"campaigns": 1, "findings": [], "notes": []}


@pytest.mark.parametrize(("goal", "truth"), [({"target_cpa": 0.6}, 1), ({"target_roas": 8}, 5)])
def test_a_missed_goal_is_named_with_what_the_campaign_will_come_to(tmp_path, goal, truth):
    (found,) = run(write_logs(tmp_path, shoes(**goal), delay_days=7), "--json")["findings"]
    figures = found["figures"]
    assert (found["kind"], figures["achieved"]) == ("off_goal", pytest.approx(truth, rel=0.12))
    assert figures["pending"] > figures["conversions"] and "lower its bids" in found["change"]


@pytest.mark.parametrize(
    ("campaign", "truth"),
    [
        ({"goal": "install", "target_cpa": 0.2}, 0.5),
        ({"goal": "purchase", "target_cpa": 1}, 2),
        ({"goal": "purchase", "window": "2d", "target_cpa": 1}, 4),
        ({"goal": "purchase", "target_roas": 5}, 2.5),
    ],
)
def test_a_campaign_is_judged_by_its_own_goal_with_views_and_pending_steps(
    tmp_path, campaign, truth
):
    """A fifth of all impressions install, clicked or not. A quarter of those buy within 4 days."""
    goals = '[goals.install]\nwindow = "1d"\nview_window = "1d"\n'
    goals += '[goals.purchase]\nafter = "install"\nwindow = "4d"\n'
    config, random = write_logs(tmp_path, goals + shoes(**campaign)), np.random.default_rng(1)
    shown = pl.read_csv(tmp_path / "impressions.csv")
    installs = shown.filter(random.random(len(shown)) < 0.2).select("id", pl.col("time") + 60)
    buyers = installs.filter(random.random(len(installs)) < 0.25)
    bought = buyers.with_columns(pl.col("time") + random.integers(1, 4 * DAY, len(buyers)))
    events = [installs.with_columns(event=pl.lit("install"))]
    events.append(bought.with_columns(event=pl.lit("purchase"), value=5.0))
    events = pl.concat(events, how="diagonal").filter(pl.col("time") < MIDNIGHT + 10 * DAY)
    events.sort("time").write_csv(tmp_path / "conversions.csv")
    (found,) = run(config, "--json")["findings"]
    assert found["figures"]["achieved"] == pytest.approx(truth, rel=0.12)


def test_logs_shorter_than_the_window_say_what_they_assume(tmp_path):
    summary = run(write_logs(tmp_path, shoes(target_cpa=1), days=5, delay_days=7), "--json")
    assert summary["findings"] == [] and "more than 4d" in summary["notes"][0]


def test_delivery_is_judged_on_the_days_that_a_campaign_runs(tmp_path):
    tables = shoes(daily_budget=400, timezone="Asia/Tokyo") + shoes(name="absent", daily_budget=9)
    tables += shoes(name="over", daily_budget=9, last_day="2025-01-08")
    tables += shoes(name="coming", daily_budget=9, first_day="2025-02-01")
    half, none = run(write_logs(tmp_path, tables, days=6), "--json")["findings"]
    assert (half["campaign"], none["campaign"]) == ("shoes", "absent")
    assert half["figures"]["daily_spend"] == pytest.approx(200, abs=1)
    assert "no impressions" in none["change"]


def test_a_creative_that_fades_is_worn_out_and_one_that_moves_to_duller_sites_is_not(tmp_path):
    red, late = pl.col("creative") == "red", pl.col("day") > 5
    fading = pl.when(red).then(0.5 * 0.85 ** pl.col("day")).otherwise(0.5)
    found = run(write_logs(tmp_path, p_click=fading), "--json")["findings"]
    assert named(found) == {("worn_out_creative", "shoes", "red")}
    assert found[0]["figures"]["kept"] == pytest.approx(0.85**6, abs=0.05)
    dull = pl.col("id") % 10 < pl.when(red & late).then(9).otherwise(1)
    moved = {
        "site": pl.when(dull).then(pl.lit("dull")).otherwise("site"),
        "p_click": pl.when(dull).then(0.1).otherwise(0.5),
    }
    found = run(write_logs(tmp_path, **moved), "--json")["findings"]
    assert "worn_out_creative" not in [finding["kind"] for finding in found]


def poor_site(rows):
    return np.where(rows["site"] == "a", 0.02, 0.2)


def test_a_publisher_is_wasteful_unless_it_is_cheap_or_meets_the_goal(tmp_path):
    found = run(write_logs(tmp_path, rate=poor_site), "--json")["findings"]
    assert named(found) == {("wasteful_publisher", "shoes", "a")}
    cheap = pl.when(pl.col("site") == "a").then(0.01).otherwise(0.1)
    assert run(write_logs(tmp_path, rate=poor_site, price=cheap), "--json")["findings"] == []
    assert (
        run(write_logs(tmp_path, shoes(target_cpa=12), rate=poor_site), "--json")["findings"] == []
    )


def test_a_long_tail_of_publishers_is_merged_without_losing_any_spend(tmp_path, monkeypatch):
    site = pl.when(pl.col("site") < "e").then("site").otherwise(pl.col("id").cast(str))
    config = write_logs(tmp_path, shoes(daily_budget=400), rate=poor_site, site=site)
    spend = run(config, "--json")["findings"][0]["figures"]["daily_spend"]
    assert spend == pytest.approx(200, abs=0.5)  # the last click windows are still open
    monkeypatch.setattr(tally, "MAX_CELLS", 2000)
    delivery, waste = run(config, "--json")["findings"]
    assert (delivery["figures"]["daily_spend"], waste["subject"]) == (pytest.approx(spend), "a")


def test_what_cannot_be_judged_is_said(tmp_path):
    config = write_logs(tmp_path, shoes(target_cpa=0.1, daily_budget=900), days=4, price=None)
    text = run(config)
    assert "No findings in 1 campaign." in text and "have no price" in text
    assert "No conversion has" in run(write_logs(tmp_path, days=2, rate=lambda rows: 0))
    with pytest.raises(InputError, match='publisher names "app"'):
        load_config(write_logs(tmp_path, '[findings]\npublisher = "app"', days=1))
    with pytest.raises(InputError, match='Did you mean "target_cpa"'):
        load_config(write_logs(tmp_path, shoes(target_cap=1), days=1))


@pytest.mark.slow
def test_the_report_has_the_commands_findings_and_names_stay_text(tmp_path):
    name = "<script>\x1b[31m"
    path = write_logs(tmp_path, "[findings]", days=4, rate=poor_site, campaign=pl.lit(name))
    config = load_config(path)
    summary = run_backtest(config, open_logs(config, tmp_path), tmp_path / "out")
    assert named(summary["findings"]["findings"]) == named(run(path, "--json")["findings"]) != set()
    page = (tmp_path / "out" / "report.html").read_text()
    assert "is wasteful" in page and "<script>" not in page and "\x1b" not in run(path)


@pytest.mark.slow
def test_the_faults_of_a_simulated_market_are_named_and_a_healthy_one_has_none():
    settings = replace(HEALTHY, visits_a_day=400)
    market, trading, hours = traded(settings, seed=0)
    campaigns = on_their_goals(market, trading)
    assert findings_of(market, campaigns, hours) == []
    market, _, hours = traded(replace(settings, faults=faults_for(hours)), seed=0)
    found = named(findings_of(market, campaigns, hours))
    assert found >= planted(market) and "campaign-4-0" not in {name for _, name, _ in found}


def test_one_view_through_of_a_small_campaign_is_not_scaled_up_by_the_luck_of_the_sample():
    shown = pl.DataFrame({"impressions": 130.0, "clicks": 2.0, "bought": 130.0, "priced": 0.0})
    closed = pl.DataFrame({"head": [0, 1], "bucket": 0, "closed": [2.0, 16.0], "conversions": 1.0})
    habits = Habits(np.ones(1), None, 1, 1)
    result = Result.of(shown, closed, [Leg(0, False, habits), Leg(1, True, habits)])
    assert 2 <= result.conversions < 3
