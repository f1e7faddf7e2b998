import json
from datetime import timedelta

import polars as pl
import pytest
from click.testing import CliRunner

from bidloop import backtest
from bidloop.checks import survey
from bidloop.cli import cli
from bidloop_contract.errors import InputError
from tests.support.examples import example_config
from tests.support.logs import FUNNEL, funnel_rows, write_files, write_funnel

ROWS = funnel_rows(600)


def check(config):
    result = CliRunner().invoke(cli, ["check", str(config), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def changed(table, **changes):
    rows = [row | {key: change(row) for key, change in changes.items()} for row in ROWS[table]]
    return ROWS | {table: rows}


def shifted(table, **delta):
    return changed(table, time=lambda row: row["time"] + timedelta(**delta))


def with_ids(spell):
    return {
        table: changed(table, id=lambda row: spell(int(row["id"], 16)))[table] for table in ROWS
    }


def test_sound_logs_give_their_rates_and_no_mistake(tmp_path):
    clicks = ROWS["clicks"]
    config = write_funnel(tmp_path, ROWS | {"clicks": clicks + clicks[:10]})
    found = check(config)
    assert found["mistakes"] == []
    assert found["events"][1]["repeats"] == pytest.approx(10 / (len(clicks) + 10))
    rates = [len(clicks) / 600, len(ROWS["conversions"]) / len(clicks)]
    assert [(j["matched"], j["rate"], j["within"]) for j in found["joins"]] == [
        (1, r, 1) for r in rates
    ]
    assert 80e6 < found["joins"][0]["delays"][1] < 120e6  # uniform from 1 to 200 seconds
    assert (
        "Nothing looks wrong" in CliRunner().invoke(cli, ["check", str(config), "--strict"]).stdout
    )


@pytest.mark.parametrize(
    ("every", "advised"), [("2h", True), ("2d", False), ("never", False)], ids=str
)
def test_a_thin_log_of_months_is_advised_to_have_fewer_versions(tmp_path, every, advised):
    start = ROWS["impressions"][0]["time"]
    shown = [
        row | {"time": start + timedelta(hours=at)}
        for at, row in enumerate(funnel_rows(2000)["impressions"])
    ]
    config = write_funnel(
        tmp_path, ROWS | {"impressions": shown}, f'{FUNNEL}\n[publish]\nevery = "{every}"'
    )
    said = CliRunner().invoke(cli, ["check", str(config)]).stdout
    assert ("1,000 versions, one for every 2 auctions" in said) is advised
    assert ('such as "1d"' in said) is advised
    assert len(check(config)["advice"]) == advised


CLICKED = {row["id"] for row in ROWS["clicks"]}
BOUGHT = {row["id"] for row in ROWS["conversions"]}
MISTAKES = {
    "time zone may be off by 8h": shifted("conversions", hours=-8),
    "time zone may be off by 330m": shifted("conversions", hours=5.5),
    "raise conversion_window": shifted("conversions", days=9),
    "differ only in case": changed("clicks", id=lambda row: row["id"].upper()),
    "differ only in leading zeros": changed("clicks", id=lambda row: "00" + row["id"]),
    'ids that end in ".0"': with_ids(str) | {"clicks": with_ids("{}.0".format)["clicks"]},
    "a spreadsheet has rounded": with_ids(lambda n: f"{10**14 + n}0000"),
    "0.0% of the conversions have their click": changed("conversions", id=lambda r: "x" + r["id"]),
    '"site" predicts clicks too well': changed("impressions", site=lambda r: r["id"] in CLICKED),
    '"floor" predicts conversions too well': changed(
        "impressions", floor=lambda row: row["time"].timestamp() if row["id"] in BOUGHT else None
    ),
    '"site" is nearly unique': changed("impressions", site=lambda row: row["id"]),
    '"country" is empty': changed("impressions", country=lambda row: None),
    "of the clicks repeat another": ROWS | {"clicks": ROWS["clicks"] * 2},
    "Raise grace": changed("conversions", received=lambda row: row["time"] + timedelta(days=8)),
    "received well before": changed(
        "clicks", received=lambda row: row["time"] - timedelta(hours=2)
    ),
    "first is clicks.csv, line 2": ROWS | {"clicks": [{"id": "a", "time": "?"}, *ROWS["clicks"]]},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_likely_mistake_is_named(tmp_path, message):
    mistakes = check(write_funnel(tmp_path, MISTAKES[message], FUNNEL))["mistakes"]
    assert any(message in mistake for mistake in mistakes), mistakes


STEPS = '[goals.install]\nwindow = "2d"\n[goals.purchase]\nafter = "install"\nwindow = "2d"\n'
INSTALLS = {
    "arrives later": lambda row: {"received": row["time"] + timedelta(hours=5)},
    "is dated only by its day": lambda row: dict.fromkeys(["time", "received"], row["time"].date()),
}


@pytest.mark.parametrize("cause", INSTALLS)
def test_steps_that_overtake_the_one_before_are_kept_by_the_grace_that_it_names(tmp_path, cause):
    orders = [row | {"received": row["time"], "event": "purchase"} for row in ROWS["conversions"]]
    installs = [row | INSTALLS[cause](row) | {"event": "install", "value": None} for row in orders]
    text = f'{FUNNEL}timezone = "UTC"\n{STEPS}' + '[publish]\nevery = "never"\n'
    config = write_funnel(tmp_path, ROWS | {"conversions": installs + orders}, text)
    (mistake,) = check(config)["mistakes"]
    assert f'"purchase" conversions are lost because their "install" {cause}' in mistake
    config.write_text(f'{text}[join]\ngrace = "{mistake.split()[-1].rstrip(".")}"')
    assert check(config)["mistakes"] == []
    assert backtest(config).summary["events"]["conversion"]["dropped"]["unmatched"] == 0


@pytest.mark.parametrize(("setting", "warns"), [("", True), ('event_id = ""', False)])
def test_equal_orders_of_one_date_are_not_merged_in_silence(tmp_path, setting, warns):
    orders = changed("conversions", time=lambda row: row["time"].date())["conversions"]
    config = write_funnel(tmp_path, ROWS | {"conversions": orders + orders[:3]}, FUNNEL + setting)
    assert any("same auction, date and value" in own for own in check(config)["mistakes"]) == warns


def test_strict_fails_on_a_mistake(tmp_path):
    config = write_funnel(tmp_path, MISTAKES["differ only in case"])
    result = CliRunner().invoke(cli, ["check", str(config), "--strict"])
    assert isinstance(result.exception, InputError)
    assert "differ only in case" in result.stdout


def test_a_goal_that_matches_no_event_is_refused(tmp_path):
    rows = changed("conversions", event=lambda row: "af_purchase")
    config = write_funnel(tmp_path, rows, FUNNEL + '[join]\ngoal = "purchase"')
    with pytest.raises(InputError, match=r'goal is "purchase".*They have: "af_purchase"'):
        check(config)
    config.write_text(FUNNEL + '[join]\ngoal = "AF Purchase"')
    assert check(config)["mistakes"] == []


@pytest.mark.parametrize(("goal", "bought"), [("", BOUGHT), ('goal = "page_view"', CLICKED)])
def test_browsing_and_refunds_are_neither_conversions_nor_repeats(tmp_path, goal, bought):
    orders = [row | {"event": "purchase", "event_id": "o"} for row in ROWS["conversions"]]
    refunds = [row | {"event": "refund"} for row in orders]
    refunds += [row | {"value": -1.0} for row in orders]
    views = [orders[0] | row | {"event": "page_view", "event_id": ""} for row in ROWS["clicks"]]
    rows = ROWS | {"conversions": orders + refunds + views}
    found = check(write_funnel(tmp_path, rows, f"{FUNNEL}[join]\n{goal}"))
    assert found["events"][2]["repeats"] == 0
    assert found["joins"][1]["rate"] == len(bought) / len(CLICKED)


def test_conversions_dated_by_their_day_are_no_sign_of_a_wrong_zone(tmp_path):
    by_day = (row for row in ROWS["conversions"] if 6 < row["time"].hour < 20)
    rows = ROWS | {"conversions": [row | {"time": row["time"].date()} for row in by_day]}
    found = check(write_funnel(tmp_path, rows))
    assert found["joins"][1]["within"] == 1
    assert not any("may be off" in mistake for mistake in found["mistakes"])


def test_a_long_log_is_sampled_by_whole_auctions(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_ROWS", 200)
    found = check(write_funnel(tmp_path, ROWS))
    assert (found["sampled"], found["events"][0]["read"]) == (True, 600)
    assert [join["matched"] for join in found["joins"]] == [1, 1]


def test_talkingdatas_strong_features_are_no_leak(tmp_path, public_data):
    found = check(example_config("talkingdata", public_data, tmp_path))
    assert (found["mistakes"], found["joins"][0]["delays"][1]) == ([], 198e6)


def test_airbnbs_bookings_happen_at_the_end_of_their_day(public_data, tmp_path):
    rows = pl.read_csv(public_data / "airbnb" / "signups.csv", try_parse_dates=True)
    delays = rows["booked_on"].cast(pl.Datetime) + timedelta(days=1) - rows["time"]
    in_time = delays.is_between(timedelta(0), timedelta(days=30)).sum()
    found = check(example_config("airbnb", public_data, tmp_path))
    assert round(found["events"][1]["read"] * found["joins"][0]["within"]) == in_time > 24_000


@pytest.mark.parametrize("with_delay", [False, True])
def test_days_and_given_delays_say_nothing_of_a_time_zone(tmp_path, with_delay):
    leads = "id,time,delay\n" + "".join(
        f"a{n},2024-03-01,{(11 + 40 * n) * 3600}\n" for n in range(20)
    )
    deals = "id,time\n" + "".join(f"a{n},2024-03-{1 + n:02} 11:00:07\n" for n in range(20))
    more = 'converted_after = "delay"' if with_delay else '[conversions]\nfiles = "deals"'
    leads = leads.replace("03-01", "03-01 00:00:07") if with_delay else leads
    write_files(
        tmp_path, {"leads": leads, "deals": deals, "c.toml": f'[clicks]\nfiles = "leads"\n{more}'}
    )
    mistakes = " ".join(check(tmp_path / "c.toml")["mistakes"])
    assert "after the 7d window" in mistakes and "may be off" not in mistakes
