"""`bidloop experiment report CONFIG`, on logs in which the truth is known."""

import json
import shutil
import tomllib

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from bidloop.cli.commands.experiment import command
from bidloop.config import load_config
from bidloop.experiments.pending import Pending
from bidloop_contract.errors import InputError
from bidloop_contract.models.uplift import Uplift
from tests.support.live import Loop

START, DAY = 1_767_225_600, 86_400
LOGS = """
[impressions]
files = ["impressions.csv"]
[clicks]
files = ["clicks.csv"]
[conversions]
files = ["conversions.csv"]
[join]
conversion_window = "4d"
"""
DESIGN = """
[experiment]
name = "spring"
start = 2026-01-01T00:00:00Z
uplift = "uplift.json"
cells = [
    { name = "holdout", share = 0.2, holdout = true },
    { name = "plain", share = 0.2 },
    { name = "wise", share = 0.2, value = "incremental" },
    { name = "old", share = 0.2, version = 1 },
    { name = "old wise", share = 0.2, version = 1, value = "incremental" },
]
"""
BIDS = 'bids = ["bids.jsonl"]\nfeatures = ["kind"]\n'
TRUE_IRPM = {"plain": 1500, "wise": 3000, "old": 1500, "old wise": 3000}


def run(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def report(config):
    return json.loads(run("report", config, "--json").stdout)


def write_world(folder, users=24_000):
    """Half of the users are loyal, and buy anyway. An ad makes three in ten of the others spend 10,
    a day and a half later on average. Wise cells show none to the loyal. The logs end on day 5."""
    (config := folder / "bidloop.toml").write_text(LOGS + DESIGN + BIDS)
    random, names = np.random.default_rng(0), [f"secret-{n}" for n in range(users)]
    cells = [cell.name for cell in map(load_config(config).experiment.cell_of, names)]
    loyal, at = random.random(users) < 0.5, START + random.integers(5 * DAY, size=users)
    people = pl.DataFrame({"user": names, "cell": cells, "time": at, "loyal": loyal})
    people = people.with_columns(id=pl.format("a{}", pl.int_range(users)), price=1.0, bid=1.0)
    kind = pl.when("loyal").then(pl.lit("loyal")).otherwise(pl.lit("new"))
    people.with_columns(features=pl.struct(kind=kind)).write_ndjson(folder / "bids.jsonl")
    shown = (people["cell"] != "holdout") & ~(people["cell"].str.contains("wise") & people["loyal"])
    buys = np.where(loyal, 0.5, 0.3 * shown.to_numpy()) > random.random(users)
    people.filter(shown).drop("cell").write_csv(folder / "impressions.csv")
    people.filter(shown.to_numpy() & buys).select("id", "time").write_csv(folder / "clicks.csv")
    later = people.with_columns(
        id=pl.when(shown).then("id"), time=at + random.integers(3 * DAY, size=users), value=10.0
    )
    earlier = people.with_columns(id=None, time=at - 20 * DAY, value=10.0)
    orders = pl.concat([later.filter(buys), earlier.filter("loyal")], how="vertical_relaxed")
    orders = orders.filter(pl.col("time") < START + 5 * DAY)
    orders.select("id", "user", "time", "value").write_csv(folder / "conversions.csv")
    return config


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return write_world(tmp_path_factory.mktemp("world"))


@pytest.fixture(scope="module")
def found(world):
    return report(world)


def test_incremental_revenue_is_found_though_three_tenths_are_pending(found):
    assert found["arrived"] == pytest.approx(0.7, abs=0.02)
    assert found["warnings"] == []
    for name, truth in TRUE_IRPM.items():
        cell = found["cells"][name]
        assert 0 < cell["irpm"]["low"] < truth < cell["irpm"]["high"] < 2 * truth
        assert cell["roas"]["low"] < truth / 1000 < cell["roas"]["high"]
        assert cell["cpa"]["low"] < 10_000 / truth < cell["cpa"]["high"]
    assert found["variance_removed"] > 0.03
    assert found["cells"]["holdout"]["bids"] == found["cells"]["holdout"]["n"]


def test_with_several_goals_it_is_judged_by_the_one_that_it_names(world, found, tmp_path):
    shutil.copytree(world.parent, tmp_path, dirs_exist_ok=True)
    orders = pl.read_csv(tmp_path / "conversions.csv").with_columns(event=pl.lit("purchase"))
    installs = pl.read_csv(tmp_path / "clicks.csv").with_columns(event=pl.lit("install"))
    pl.concat([orders, installs], how="diagonal").write_csv(tmp_path / "conversions.csv")
    goals = '[goals.install]\nwindow = "1d"\n[goals.purchase]\nwindow = "4d"\n'
    text = LOGS[: LOGS.index("[join]")] + goals + DESIGN + BIDS
    (config := tmp_path / "bidloop.toml").write_text(text + 'goal = "purchase"')
    assert report(config)["cells"]["wise"]["irpm"] == pytest.approx(found["cells"]["wise"]["irpm"])
    config.write_text(text)
    assert report(config)["outcome"] == "conversions"


def test_attribution_prefers_the_cell_that_the_holdout_shows_to_be_worse(found):
    plain, wise = found["cells"]["plain"], found["cells"]["wise"]
    assert plain["attributed_roas"]["value"] > wise["attributed_roas"]["high"]
    assert wise["versus"]["irpm"]["verdict"] == "better"
    assert found["cells"]["old"]["versus"]["irpm"]["verdict"] == "undecided"
    assert found["uplift"]["verdict"] == "better"


def test_version_and_policy_come_apart(found):
    lift = {name: cell["lift"] for name, cell in found["cells"].items()}
    version, policy = found["effects"]
    assert (version["level"], policy["level"]) == ("1", "incremental")
    assert version["value"] == pytest.approx(
        (lift["old"] - lift["plain"] + lift["old wise"] - lift["wise"]) / 2
    )
    assert policy["value"] == pytest.approx(
        (lift["wise"] - lift["plain"] + lift["old wise"] - lift["old"]) / 2
    )


def test_without_the_bids_the_totals_still_give_the_truth(world):
    """The logs then mention every user of a plain cell, and only the buyers of the holdout."""
    (config := world.with_name("no-bids.toml")).write_text(LOGS + DESIGN)
    cells = report(config)["cells"]
    assert cells["holdout"]["seen"] < 0.6 * cells["plain"]["seen"]
    for name, truth in TRUE_IRPM.items():
        assert 0 < cells[name]["irpm"]["low"] < truth < cells[name]["irpm"]["high"]


def test_uplift_is_written_for_bidders_and_no_output_names_a_user(world):
    said = (
        run("uplift", world).output + run("report", world, "--html", world.parent / "page").output
    )
    model = Uplift.from_json(load_config(world).experiment.for_bidders().uplift)
    assert (
        model.incrementality({"kind": "loyal"}) < 0.2 < 0.8 < model.incrementality({"kind": "new"})
    )
    assert "iRPM" in said
    for text in (said, *(world.with_name(name).read_text() for name in ("page", "uplift.json"))):
        assert "secret" not in text


def test_it_warns_of_lost_users_other_cells_and_a_leaking_holdout(world, tmp_path):
    shutil.copytree(world.parent, tmp_path, dirs_exist_ok=True)
    bids = pl.read_ndjson(tmp_path / "bids.jsonl")
    held = bids.filter(cell="holdout")
    kept = pl.concat([bids.filter(pl.col("cell") != "holdout"), held[:3000]])
    kept.with_columns(pl.col("cell").replace("old", "plain")).write_ndjson(tmp_path / "bids.jsonl")
    with (tmp_path / "impressions.csv").open("a") as file:
        file.write(held[:7].drop("cell", "features").write_csv(include_header=False))
    warnings = " ".join(report(tmp_path / "bidloop.toml")["warnings"])
    assert 'not what was configured: "holdout" has 13.' in warnings
    assert "logged another cell" in warnings
    assert "the holdout saw 7 impressions" in warnings


def test_each_impression_and_order_counts_once_and_for_the_right_user(tmp_path):
    design = 'cells = [{name = "off", share = 0.5, holdout = true}, {name = "on", share = 0.5}]'
    dates = "start = 2026-01-01T00:00:00Z\nend = 2026-01-03T00:00:00Z"
    config = tmp_path / "bidloop.toml"
    config.write_text(f'{LOGS}[experiment]\nname = "spring"\n{dates}\n{design}')
    assert run("assign", config, "user-1", "user-2", "42").stdout.split() == ["off", "on", "on"]
    logs = {
        "impressions": """id,time,user,price,consent
            early,2025-12-31 12:00,user-2,64,
            a,2026-01-01 10:00,user-2,1,
            a,2026-01-01 10:01,user-2,1,
            b,2026-01-01 11:00,42,2,
            private,2026-01-01 11:00,42,4,false
            late,2026-01-03 00:00,42,8,""",
        "clicks": "id,time\na,2026-01-01 10:02\nb,2026-01-01 11:01",
        "conversions": """id,user,time,event_id,value
            ,user-2,2025-12-30 10:00,before,1000
            a,,2026-01-01 12:00,order,1
            ,user-2,2026-01-01 12:05,order,1
            ,42,2026-01-01 09:00,no ad yet,2
            ,42,2026-01-02 09:00,,4
            ,42,2026-01-02 09:00,,4
            ,user-1,2026-01-02 09:00,organic,8
            ,user-1,2026-01-02 10:00,no value,
            ,user-1,2026-01-08 09:00,too late,16
            unknown,,2026-01-02 09:00,nobody's,32""",
    }
    for name, text in logs.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(map(str.strip, text.splitlines())) + "\n")
    found = report(config)
    keys = "impressions", "spend", "revenue", "conversions", "credited_revenue"
    assert [found["cells"]["on"][key] for key in keys] == [2, 3, 7, 3, 5]
    assert [found["cells"]["off"][key] for key in keys] == [0, 0, 8, 2, 0]
    for words in ("1 of 3 impressions are left out", "have no user", "have no value"):
        assert words in " ".join(found["warnings"])


def test_what_converts_is_decided_as_for_the_models(tmp_path):
    design = 'cells = [{name = "off", share = 0.5, holdout = true}, {name = "on", share = 0.5}]'
    day = "2026-01-01 12:00"
    (tmp_path / "impressions.csv").write_text(f"id,time,user\na,{day},42")
    (tmp_path / "clicks.csv").write_text(f"id,time\na,{day}")
    events = ["Purchase,o,10", "Purchase,o,10", "refund,o,4", "add_to_cart,,99", "install,,"]
    rows = [f"{who},{day},{event}" for who in ("a,", ",user-1") for event in events]
    (tmp_path / "conversions.csv").write_text(
        "\n".join(["id,user,time,event,event_id,value", *rows])
    )

    def totals(goal):
        config = tmp_path / "bidloop.toml"
        config.write_text(f'{LOGS}{goal}\n[experiment]\nname = "spring"\n{design}')
        return [report(config)["cells"]["on"][key] for key in ("conversions", "revenue")]

    assert totals("") == [2, 6]
    assert totals('goal = "purchase"') == [1, 6]
    assert totals('goal = "install"') == [1, 0]
    with pytest.raises(InputError, match='goal is "signup"'):
        totals('goal = "signup"')


def test_a_short_log_says_that_later_conversions_are_unknown():
    pending, times = Pending(window=7000, last=1000), np.arange(1000)
    pending.add_ads(times, times >= 0)
    pending.add_delays(np.arange(100))
    assert pending.arrived() == pytest.approx(0.95, abs=0.01)
    assert "Later ones are not allowed for" in pending.warning()


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (LOGS, ["report"], r"no \[experiment\]"),
        (LOGS + DESIGN, ["report", "--outcome", "x"], "--outcome is for a plain table"),
        (LOGS + DESIGN + 'bids = ["none"]', ["report"], r"\[experiment\] bids: no file matches"),
        (LOGS + DESIGN, ["uplift"], "needs a cell with holdout = true, and bids"),
    ],
)
def test_what_is_lacking_is_named(world, text, arguments, message):
    (config := world.with_name("lacking.toml")).write_text(text)
    with pytest.raises(InputError, match=message):
        run(*arguments, config)


@pytest.mark.kafka
@pytest.mark.slow
def test_the_live_outcomes_give_the_report_of_the_files(broker, tmp_path):
    config = write_world(tmp_path, users=4000)
    tables = tomllib.loads(LOGS) | {"publish": {"every": "never"}, "kafka": {"partitions": 1}}
    with Loop(broker, tmp_path, tables) as loop:
        loop.start()
        loop.replay()
        loop.wait_until()
        config.write_text(config.read_text() + DESIGN + BIDS)
        files, live = report(config), json.loads(run("report", config, "--live", "--json").stdout)
    for name, cell in files["cells"].items():
        for key in ("n", "mean"):
            assert live["cells"][name][key] == pytest.approx(cell[key])
    assert live["cells"]["wise"]["irpm"] == pytest.approx(files["cells"]["wise"]["irpm"], rel=0.02)
