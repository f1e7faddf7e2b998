"""Several goals, from the config to a bid, on a simulated app market."""

import json
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import onnx
import polars as pl
import pytest
from click.testing import CliRunner
from onnx.reference import ReferenceEvaluator

from bidloop import InputError
from bidloop.bidder import Bidder, Campaign, FirstGuess, MemoryLedger, Model, Request
from bidloop.cli import cli
from bidloop.config import load_config, parse_config
from bidloop.config.inference import guess_config
from bidloop.report import write_report
from bidloop.report.verdict import judge
from bidloop.simulator import START, TRUTH_FILE, WORLDS, simulate
from bidloop.simulator.truth import against_truth
from bidloop.versions.explanation import explain
from bidloop.versions.stored_versions import open_version
from bidloop_contract.durations import DAY
from bidloop_contract.events.kinds import Kind
from tests.support.apps import app_market
from tests.support.outcomes import read_table
from tests.support.server import ThreadedServer
from tests.support.stages import backtest, drive, read_logs, variant

ROW = {"device": "device-0", "country": "country-1", "time": START // 10**6}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return app_market(tmp_path_factory.mktemp("apps"), 150_000)


@pytest.fixture(scope="module")
def out(logs):
    backtest(logs, logs.parent / "out")
    return logs.parent / "out"


def run(*arguments):
    result = CliRunner().invoke(cli, [*map(str, arguments)], catch_exceptions=False)
    return result.output


def config_of(**tables):
    return parse_config(tables, folder=Path())


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"goals": {"a": {"after": "b"}}}, 'after is "b", and there is no such goal'),
        ({"goals": {"a": {"after": "b"}, "b": {"after": "a"}}}, "comes after itself"),
        ({"goals": {"a": {}, "b": {"after": "a", "view_window": "1d"}}}, "Give one to the first"),
        ({"goals": {"a": {}, "b": {"after": "a", "events": ["A"]}}}, 'both have the event "a"'),
        ({"goals": {"a.b": {}}}, "needs a name of up to 64 letters"),
        ({"goals": {"a": {"window": "1d", "buckets": ["2d"]}}}, "buckets must rise"),
        ({"goals": {"a": {}}, "join": {"conversion_window": "1d"}}, "Set window for each goal"),
        ({"goals": {"a": {}}, "model": {"delay": "fnw"}}, "a baseline for one goal"),
        ({"goals": {"a": {}}, "campaigns": [{"name": "x", "goal": "b"}]}, "There is: a"),
        ({"campaigns": [{"name": "x", "goal": "b"}], "join": {"goal": "a"}}, "There is: a"),
        ({"campaigns": [{"name": "x", "window": "8d"}]}, "longer than its goal's"),
    ],
)
def test_impossible_goals_are_refused_by_name(tables, message):
    with pytest.raises(InputError, match=message):
        config_of(**tables)


def test_a_campaigns_window_becomes_an_edge_and_a_step_may_be_listed_first():
    goals = {"buy": {"after": "install"}, "install": {}}
    found = config_of(goals=goals, campaigns=[{"name": "x", "window": "3d"}]).plan().goals
    assert (found.default, list(found.steps)) == ("buy", ["install", "buy"])
    assert 3 * DAY in found.steps["buy"].edges
    assert 3 * DAY not in found.steps["install"].edges


def test_the_mmp_presets_know_their_names_for_goals():
    table = {"preset": "appsflyer"}
    config = config_of(clicks={}, conversions=table, goals={"purchase": {}})
    assert config.goal_events() == ("purchase", "af_purchase")


def test_the_labels_are_those_of_an_independent_join(logs, out):
    shown, clicks, events = (
        pl.read_parquet(logs.parent / f"{kind}s.parquet").unique(key, keep="first")
        for kind, key in zip(Kind, ("id", "id", "event_id"), strict=True)
    )
    clicks = clicks.join(shown, on="id", suffix="_shown")
    clicks = clicks.filter(pl.col("time") - pl.col("time_shown") <= pl.duration(minutes=10))
    installs, day = events.filter(event="install"), pl.duration(days=1)
    early = shown.filter(pl.col("time").dt.epoch("us") < START + 2 * DAY).select("id")

    def within(children, parents, window):
        pairs = children.join(parents.select("id", start="time"), on="id").join(early, on="id")
        return pairs.filter(pl.col("time") - pl.col("start") <= window).unique("id")

    by_click = within(installs, clicks, day)
    by_view = within(installs.join(clicks, on="id", how="anti"), shown, day)
    for name, wanted in (("goal.install", by_click), ("views.install", by_view)):
        rows = read_table(out, name).filter("converted_now")
        rows = rows.filter(pl.col("scored_at").dt.epoch("us") < START + 2 * DAY)
        assert len(rows) == pytest.approx(len(wanted), abs=2)
        assert len(wanted) > 500


def test_each_head_is_near_the_truth(logs, out):
    def ratios(model, days):
        files = logs.parent / TRUTH_FILE, out / "predictions.parquet"
        totals = against_truth(*files, START + int(days * DAY))
        return {total["name"]: total[model] / total["true"] for total in totals}

    online, served = ratios("online", 2), ratios("served", 4.3)
    for name in ("install", "install by view"):  # a version is up to a day old
        assert online[name] == pytest.approx(1, abs=0.05), name
        assert served[name] == pytest.approx(1, abs=0.15), name
    for name in ("revenue", "revenue by view"):  # the end of its first window is still a guess
        assert online[name] == pytest.approx(1, abs=0.1), name
        assert served[name] == pytest.approx(1, abs=0.25), name


@pytest.mark.parametrize(("ratio", "tone"), [(0.8, "unsure"), (1.2, "bad")])
def test_revenue_after_clicks_may_exceed_a_mean_that_includes_views(out, ratio, tone):
    summary = json.loads((out / "summary.json").read_text())
    off = {"ratio": ratio, "ratio_interval": [ratio - 0.05, ratio + 0.05]}
    summary["metrics"]["settled"]["revenue"] |= off
    found = [own for own in judge(summary).findings if own.claim.startswith("Revenue of “install”")]
    assert [own.tone for own in found] == [tone]


def test_sampled_views_and_rare_large_amounts_leave_the_sums_right(tmp_path):
    world = replace(WORLDS["app-funnel"], click_rate=0.1, payers=0.2, campaigns=12, advertisers=8)
    config = simulate(world, tmp_path, impressions=200_000, days=20, format="parquet")
    backtest(variant(config, '[publish]\nevery = "never"', "never"), tmp_path / "out")
    made = pl.read_parquet(tmp_path / "out" / "predictions.parquet").drop("time")
    rows = pl.read_parquet(tmp_path / TRUTH_FILE).join(made, on="id", suffix="_online")
    rows = rows.filter(pl.col("time").dt.epoch("us") > START + 10 * DAY)

    def ratio(*names):
        true, online = (np.prod([rows[n + end] for n in names], 0) for end in ("", "_online"))
        return online.sum() / true.sum()

    assert ratio("p_view_conversion.install") == pytest.approx(1, abs=0.06)
    assert ratio("p_conversion.revenue", "value.revenue") == pytest.approx(1, abs=0.08)


def test_the_weights_do_not_depend_on_batches_partitions_or_restarts(logs, out):
    plan, frames = read_logs(logs)
    summary = json.loads((out / "summary.json").read_text())
    split = drive(plan, frames, partitions=3, batches=9, restarts=0.5)
    assert split.learner.weights_sha256() == summary["weights_sha256"]
    assert split.counts.to_json() == summary["events"]


def test_the_plain_outputs_follow_the_campaign_even_before_it_has_run(out):
    model = Model.load(out)
    scores = model.score([{"campaign": "not yet run"}, {"campaign": "unlisted"}], shared=ROW)
    assert 0.6 < scores.p_conversion[0] / scores["p_conversion.purchase"][0] < 1
    assert scores.p_conversion[1] == scores["p_conversion.install"][1]
    assert scores.p_view_conversion[1] == scores["p_view_conversion.install"][1]
    conversions = (
        scores.p_click * scores.p_conversion + (1 - scores.p_click) * scores.p_view_conversion
    )
    np.testing.assert_allclose(scores.expected_value, conversions * scores.value, rtol=1e-5)
    goal = model.manifest.goals["purchase"]
    assert (goal.after, goal.window, model.manifest.default_goal) == ("install", 4 * DAY, "install")
    assert goal.outputs == ["p_conversion.purchase", "p_view_conversion.purchase", "value.purchase"]


def test_the_table_of_predictions_has_each_output_online_and_served(logs, out):
    rows = pl.read_parquet(out / "predictions.parquet").drop_nulls()
    outputs = Model.load(out).manifest.outputs
    assert {*outputs, *(f"served_{name}" for name in outputs)} <= set(rows.columns)
    rows = rows.join(pl.read_parquet(logs.parent / TRUTH_FILE).select("id", "campaign"), on="id")
    for campaign in load_config(logs).campaigns:
        own = rows.filter(campaign=campaign.name)
        for prefix in ("", "served_") if not campaign.window else ():
            plain, named = (own[f"{prefix}p_conversion{end}"] for end in ("", f".{campaign.goal}"))
            np.testing.assert_allclose(plain, named, rtol=1e-5)


def decided(model, **campaign):
    campaign = Campaign(**{"name": "unlisted", "target_cpa": 40, "daily_budget": 500} | campaign)
    bidder = Bidder(model, [campaign], MemoryLedger(), explore=0)
    return bidder.decide(Request("a1", ROW, time=ROW["time"])), bidder


def test_a_bid_is_for_the_campaigns_own_goal_and_counts_views(out):
    model = Model.load(out)
    decision, bidder = decided(model, goal="purchase")
    own = {
        name: found[0]
        for name, found in model.score([{"campaign": "unlisted"}], shared=ROW).outputs.items()
    }
    by_click = own["p_click"] * own["p_conversion.purchase"]
    by_view = (1 - own["p_click"]) * own["p_view_conversion.purchase"]
    assert decision.value == pytest.approx(40 * (by_click + by_view), rel=1e-4)
    assert decision.value < decided(model)[0].value / 2
    assert bidder.problem is None
    assert (
        decided(model, name="not yet run", goal="purchase", window="3d")[0].value < decision.value
    )


@pytest.mark.parametrize(
    ("campaign", "problem"),
    [
        ({"goal": "signup"}, 'does not predict "signup", but only "install"'),
        ({"goal": "purchase", "window": "2d"}, 'does not predict "purchase" within 2d'),
    ],
)
def test_a_campaign_whose_goal_the_version_lacks_gets_no_bid(out, campaign, problem):
    decision, bidder = decided(Model.load(out), **campaign)
    assert (decision, bidder.outcomes) == (None, {"no goal": 1})
    assert problem in bidder.problem


def test_a_version_with_one_goal_says_which(logs):
    text = logs.read_text()
    config = logs.with_name("installs.toml")
    config.write_text(
        text[: text.index("[goals.")] + '[join]\ngoal = "install"\n[publish]\nevery = "5d"'
    )
    summary = backtest(config, logs.parent / "installs")
    model = Model.load(logs.parent / "installs")
    assert model.manifest.outputs == ["p_click", "p_conversion", "value", "expected_value"]
    assert decided(model, goal="purchase")[0] is None
    assert decided(model, goal="install")[0].value == decided(model)[0].value

    assert "are view-through" in write_report(logs.parent / "installs", summary).read_text()
    checked = run("check", config)
    assert "conversions are view-through" in checked
    assert "id names the same thing" not in checked


def test_a_first_guess_serves_a_goal_only_by_its_name():
    guess = {"p_click": 0.1, "p_conversion": 0.5, "value": 1}
    assert decided(FirstGuess(Model(), **guess), goal="purchase")[0] is None
    named = FirstGuess(Model(), **guess, goals={"purchase": (0.01, 20)})
    assert decided(named, goal="purchase")[0].value == pytest.approx(0.04)


def test_the_server_answers_for_a_goal_or_says_that_it_lacks_it(out):
    model, request = Model.load(out), {"rows": [{"campaign": "unlisted"}], "shared": ROW}
    scores = model.score(request["rows"], shared=ROW)
    with ThreadedServer(model) as server:
        _, answer = server.ask("/score", request | {"goal": "purchase"})
        status, refusal = server.ask("/score", request | {"goal": "signup"})
    for kind in ("p_conversion", "p_view_conversion", "value"):
        assert answer[kind] == pytest.approx(scores[f"{kind}.purchase"])
    assert status == 404 and "install, purchase, revenue" in refusal["error"]


def test_the_export_for_other_runtimes_has_every_output(out, tmp_path):
    run("export", out, "--out", tmp_path)
    model, recipe = onnx.load(tmp_path / "integer.onnx"), (tmp_path / "slots.json").read_text()
    assert [opset.domain for opset in model.opset_import] == [""]
    for example in (recipe := json.loads(recipe))["examples"]:
        found = ReferenceEvaluator(model).run(None, {"slots": np.array([example["slots"]])})
        found = {name: own[0] for name, own in zip(recipe["outputs"], found, strict=True)}
        assert found == pytest.approx(example["outputs"], rel=1e-4)
    assert "value.revenue" in found


def test_a_stock_model_learns_every_goal(tmp_path):
    stock = '[model]\nkind = "river"\nriver = "linear_model.LogisticRegression"'
    backtest(variant(app_market(tmp_path, 6000), stock), tmp_path / "out")
    scores = Model.load(tmp_path / "out").score([{"campaign": "not yet run"}], shared=ROW)
    assert 0 < scores.p_conversion < scores["p_conversion.install"] < 1


def test_an_explanation_adds_up_for_every_output(out):
    found = explain(*open_version(out, None), ROW | {"campaign": "not yet run"})
    assert "p_view_conversion.purchase" in found["prediction"]
    for name, prediction in found["prediction"].items():
        added = sum(field["adds"][name] for field in found["fields"])
        assert found["average"][name] + added == pytest.approx(prediction, rel=1e-3)


def test_check_and_the_report_tell_of_each_goal(logs, out):
    checked = run("check", logs)
    assert "purchase to install" in checked
    assert "Nothing looks wrong" in checked
    page = write_report(out, json.loads((out / "summary.json").read_text())).read_text()
    for words in ("“purchase” conversions within", "View-through “install” conversions"):
        assert words in page


def test_init_writes_an_apps_funnel(logs):
    text = guess_config([str(logs.parent / f"{kind}s.parquet") for kind in Kind]).text
    (path := logs.with_name("drafted.toml")).write_text(text)
    steps = load_config(path).plan().goals.steps
    assert {goal: head.after for goal, head in steps.items()} == {
        "install": None,
        "purchase": "install",
    }


def test_a_later_step_goes_by_user_to_the_auction_of_the_step_before(tmp_path):
    files = {
        "impressions": "id,time,user,campaign\nseen,{0}T08:00,u,c\nlater,{1}T08:00,u,c\n"
        "z,{2}T08:00,x,c",
        "clicks": "id,time\nlater,{1}T08:01",
        "conversions": "user,campaign,time,event,value\nu,c,{0}T20:00,install,\n"
        "u,c,{1}T09:00,buy,5",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text(text.format("2025-03-01", "2025-03-03", "2025-03-20"))
    tables = "".join(f'[{name}]\nfiles = ["{name}.csv"]\n' for name in files)
    goals = '[goals.install]\nwindow = "1d"\nview_window = "1d"\n[goals.buy]\nafter = "install"'
    (tmp_path / "users.toml").write_text(tables + goals)
    summary = backtest(tmp_path / "users.toml", tmp_path / "out")
    assert summary["events"]["conversion"]["used"] == 2
    for name, converted in (("views.install", 1), ("goal.buy", 1), ("goal.install", 0)):
        assert read_table(tmp_path / "out", name)["converted_now"].sum() == converted


def test_the_guard_names_the_goal_whose_postbacks_stop(logs):
    plan, frames = read_logs(logs)
    silent = pl.col("received").is_between(START + 4 * DAY, START + 5 * DAY)
    assert not drive(plan, frames).learner.summary()["outages"]
    frames[Kind.CONVERSION] = frames[Kind.CONVERSION].filter(
        ~silent | (pl.col("event") != "purchase")
    )
    alarms = drive(plan, frames).learner.summary()["outages"]
    assert ("purchase", "went missing") in {(alarm["goal"], alarm["cause"]) for alarm in alarms}
    assert "install" not in {alarm["goal"] for alarm in alarms}


def small_logs(folder, tables, **files):
    for name, rows in files.items():
        (folder / f"{name}.csv").write_text("\n".join(rows))
    (folder / "small.toml").write_text(f'[clicks]\nfiles = ["clicks.csv"]\n{tables}')
    return folder / "small.toml"


def test_adjusts_other_activities_count_where_a_goal_names_them(tmp_path):
    header = "{click_id},{created_at},{activity_kind},{revenue_float},{currency}"
    rows = [f"a,1740816100,{kind},2,USD" for kind in ("install", "ad_revenue", "session")]
    tables = '[conversions]\nfiles = ["adjust.csv"]\npreset = "adjust"\n'
    tables += '[goals.install]\n[goals.ads]\nevents = "ad_revenue"\nafter = "install"'
    config = small_logs(
        tmp_path, tables, clicks=["id,time", "a,1740816000"], adjust=[header, *rows]
    )
    assert json.loads(run("check", config, "--json"))["events"][1]["read"] == 2


def test_check_names_a_misspelt_event_campaign_or_user(tmp_path):
    clicks = ["id,time,campaign,user", *(f"a{n},1740816000,rpg,u{n}" for n in range(20))]
    orders = ["user,time,campaign,event", *(f"U{n},1740816100,rpg,buy" for n in range(20))]
    tables = '[conversions]\nfiles = ["orders.csv"]\n[goals.revenue]\nevents = ["buy", "add"]\n'
    config = small_logs(
        tmp_path, tables + '[[campaigns]]\nname = "RPG"', clicks=clicks, orders=orders
    )
    checked = run("check", config)
    for words in ('lists "add", which no', 'spell it "rpg"', "none of their users"):
        assert words in checked


def test_the_manuals_query_reads_the_outcomes(out):
    page = (Path(__file__).parents[2] / "docs" / "outcomes.md").read_text()
    query = page.partition("```sql")[2].partition("```")[0].replace("7 DAY", "1 DAY")
    found = duckdb.sql(query.replace("outcomes/goal.conversion", f"{out}/outcomes/goal.install"))
    closed = read_table(out, "goal.install").filter(pl.col("edge").dt.total_days() == 1)
    assert sum(actual for *_, actual in found.fetchall()) == closed["converted"].sum() > 500
