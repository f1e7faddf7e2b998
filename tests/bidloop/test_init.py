import itertools
import json
import os
import random
import subprocess
import sys
import tomllib
from datetime import timedelta

import pytest
from click.testing import CliRunner

from bidloop import backtest
from bidloop.cli import cli
from bidloop.config import parse_config
from bidloop.config.inference import guess_config
from bidloop.simulator import simulate
from bidloop_contract.errors import InputError
from streams.files import open_logs
from tests.support.examples import example_config
from tests.support.logs import START, as_csv, funnel_rows, write_files
from tests.support.s3 import local_s3

ROWS = funnel_rows()


def guessed(folder, files):
    write_files(folder, files)
    draft = guess_config([str(folder)], beside=folder)
    return tomllib.loads(draft.text), draft


def renamed(rows, **names):
    return [{names.get(key, key): value for key, value in row.items()} for row in rows]


def counts(config):
    tables = tomllib.loads(config.read_text())
    config.write_text(
        config.read_text() + ("" if "publish" in tables else '\n[publish]\nevery = "never"')
    )
    return backtest(config).summary["events"]


@pytest.mark.slow
def test_talkingdata_unedited_gives_the_counts_of_the_example(tmp_path, public_data):
    config = tmp_path / "guessed.toml"
    result = CliRunner().invoke(cli, ["init", str(public_data / "talkingdata"), "--out", config])
    assert result.exit_code == 0
    assert tomllib.loads(config.read_text())["clicks"]["features"] == [
        "app",
        "device",
        "os",
        "channel",
    ]
    assert 'Left out "is_attributed"' in config.read_text()
    events = counts(config)
    assert events["conversion"]["used"] == 227
    assert events == counts(example_config("talkingdata", public_data, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(("world", "format"), [("retail", "csv"), ("messy", "parquet")])
def test_the_simulators_files_unedited_give_the_counts_of_its_config(tmp_path, world, format):
    own = simulate(world, tmp_path / "logs", impressions=20_000, days=2, format=format)
    config = tmp_path / "guessed.toml"
    files = [str(path) for path in own.parent.iterdir()]
    assert CliRunner().invoke(cli, ["init", *files, "--out", config]).exit_code == 0
    assert counts(config) == counts(own)


def test_files_with_no_telling_names_and_a_column_name_each_for_the_id(tmp_path):
    tables, draft = guessed(
        tmp_path,
        {
            "x.csv": as_csv(renamed(ROWS["conversions"], id="ref", time="Paid At", value="Amount")),
            "y.csv": as_csv(renamed(ROWS["impressions"], id="Auction", time="ts"), delimiter=";"),
            "z.csv": as_csv(renamed(ROWS["clicks"], id="token", time="when")),
        },
    )
    assert tables["impressions"] == {
        "files": ["y.csv"],
        "id": "Auction",
        "time": "ts",
        "campaign": "campaign",
        "features": ["site", "country"],
        "numeric": ["floor"],
        "multi_valued": ["tags"],
    }
    assert tables["clicks"] == {"files": ["z.csv"], "id": "token", "time": "when"}
    assert tables["conversions"] == {
        "files": ["x.csv"],
        "id": "ref",
        "time": "Paid At",
        "value": "Amount",
    }
    assert draft.doubts == []


def test_leaks_and_unique_columns_are_left_out_with_the_reason(tmp_path):
    draw = random.Random(0)
    rows = []
    for row in ROWS["impressions"]:
        clicked = draw.random() < 0.3
        extra = {"click": int(clicked), "win_price": draw.random(), "trace": f"t{draw.random()}"}
        extra |= {name: f"a{draw.randrange(9)}" for name in ("AccountId", "email_sha256")}
        rows.append(row | extra | {"x7": f"s{draw.random()}" if clicked else None, "v": "1"})
    tables, draft = guessed(tmp_path, {"log.csv": as_csv(rows)})
    table = tables["impressions"]
    assert (table["clicked"], table["price"], table["features"]) == (
        "click",
        "win_price",
        ["site", "country"],
    )
    for reason in ('"trace": it is unique per row', '"x7": it predicts', '"v": it is the same'):
        assert f"# Left out {reason}" in draft.text
    assert draft.text.count("it names a person") == 2


def test_one_file_of_nested_json_that_mixes_the_kinds(tmp_path):
    lines = [
        {"type": name[:-1], "id": row["id"], "at": str(row["time"]), "value": row.get("value")}
        | ({"device": {"country": row["country"]}} if "country" in row else {})
        for name, rows in ROWS.items()
        for row in rows
    ]
    tables, draft = guessed(tmp_path, {"all.jsonl": "\n".join(map(json.dumps, lines))})
    assert [tables[name]["only"] for name in ROWS] == [{"type": [name[:-1]]} for name in ROWS]
    assert tables["impressions"]["features"] == ["device.country"]
    assert (tables["conversions"]["value"], draft.doubts) == ("value", [])


@pytest.mark.slow
def test_without_a_header_it_guesses_and_says_what_to_fill_in(public_data):
    criteo = guess_config([str(public_data / "criteo")])
    table = tomllib.loads(criteo.text)["impressions"]
    assert (len(table["columns"]), table["clicked"]) == (40, "c1")
    assert {f"c{n}" for n in range(15, 41)} <= set(table["features"])
    assert "no header" in criteo.doubts[0]
    assert "Fill in their names" in criteo.doubts[0]
    tables = tomllib.loads(guess_config([str(public_data / "ipinyou")]).text)
    assert [(tables[name]["id"], tables[name]["time"]) for name in ROWS] == [("c1", "c2")] * 3


@pytest.mark.parametrize(
    ("content", "doubt"),
    [
        ("time,site\n2024-03-20 10:00:00,a", "Set converted_at"),
        ("time,click\n03/04/2024 10:00:00,1", "Set time_format"),
    ],
)
def test_what_it_cannot_settle_is_a_comment_in_the_config(tmp_path, content, doubt):
    _, draft = guessed(tmp_path, {"log.csv": content})
    assert doubt in draft.doubts[0]
    assert "# TO DO:" in draft.text


def test_a_column_name_stays_text(tmp_path):
    name = 'x"]\n[kafka]\x7f\\ é'
    rows = [{"click": n % 2, name: "abc"[n % 3], name + "ip": n % 2} for n in range(60)]
    tables, _ = guessed(tmp_path, {"log.csv": as_csv(rows)})
    assert (list(tables), tables["impressions"]["features"]) == (["impressions"], [name])


def test_a_config_that_exists_is_kept(tmp_path):
    write_files(tmp_path, {"log.csv": "click,site\n1,a", "own.toml": "mine"})
    result = CliRunner().invoke(cli, ["init", str(tmp_path), "--out", tmp_path / "own.toml"])
    assert isinstance(result.exception, InputError)
    assert (tmp_path / "own.toml").read_text() == "mine"


def partitioned(name, rows):
    days = itertools.groupby(sorted(rows, key=lambda row: row["time"]), lambda r: r["time"].date())
    return {f"{name}/dt={day}/part-0.csv": as_csv(list(own)) for day, own in days}


@pytest.mark.parametrize("names", [list(ROWS), ["b", "c", "a"]])
def test_partitioned_folders_are_told_apart_and_named_as_folders(tmp_path, names):
    padded = [row | {"note": "x" * 999, "a": 1, "b": 2} for row in ROWS["conversions"]]
    logs = zip(names, (ROWS | {"conversions": padded}).values(), strict=True)
    tables, draft = guessed(tmp_path, {k: v for log in logs for k, v in partitioned(*log).items()})
    assert [tables[name]["files"] for name in ROWS] == [[name] for name in names]
    assert (tables["impressions"]["time"], draft.doubts) == ("time", [])


def test_dated_files_become_a_glob_that_finds_tomorrows(tmp_path):
    files = {
        f"{name}_2024-03-2{half}.csv": as_csv(rows[half::2])
        for name, rows in ROWS.items()
        for half in (0, 1)
    }
    tables, _ = guessed(tmp_path, files)
    assert [tables[name]["files"] for name in ROWS] == [[f"{name}_*.csv"] for name in ROWS]


def test_logs_on_s3(tmp_path):
    with local_s3() as s3:
        for name, rows in ROWS.items():
            s3.pipe({f"bucket/{k}": v.encode() for k, v in partitioned(name, rows).items()})
        tables = tomllib.loads(guess_config(["s3://bucket"], beside=tmp_path).text)
    assert [tables[name]["files"] for name in ROWS] == [[f"s3://bucket/{name}"] for name in ROWS]


def test_the_rows_overrule_the_names_and_the_draft_says_so(tmp_path):
    leads = [
        {"lead": r["id"], "first_contact": r["time"], "origin": r["site"]}
        for r in ROWS["impressions"]
    ]
    deals = [
        {"lead": row["id"], "won_date": row["time"] + timedelta(days=3)}
        | dict.fromkeys("abcdef", "x" * 99)
        for row in ROWS["conversions"]
    ]
    tables, draft = guessed(
        tmp_path, {"leads.csv": as_csv(leads), "closed_deals.csv": as_csv(deals)}
    )
    assert (tables["clicks"]["files"], tables["clicks"]["id"]) == (["leads.csv"], "lead")
    assert tables["conversions"]["files"] == ["closed_deals.csv"]
    assert "by its ids and times it holds the clicks" in draft.doubts[0]


def test_two_logs_with_one_header_are_steps_if_one_follows_the_other(tmp_path):
    bare = {name: [{"id": r["id"], "time": r["time"]} for r in rows] for name, rows in ROWS.items()}
    tables, _ = guessed(
        tmp_path, {"a.csv": as_csv(bare["conversions"]), "b.csv": as_csv(bare["clicks"])}
    )
    assert (tables["clicks"]["files"], tables["conversions"]["files"]) == (["b.csv"], ["a.csv"])


def test_logs_that_share_nothing_are_a_doubt(tmp_path):
    others = [row | {"id": f"z{row['id']}"} for row in ROWS["clicks"]]
    _, draft = guessed(tmp_path, {"a.csv": as_csv(ROWS["impressions"]), "b.csv": as_csv(others)})
    assert "but may hold" in draft.doubts[0]


def test_two_exports_with_one_header_the_order_and_the_price_paid(tmp_path):
    orders = [
        row
        | {
            "event": "install",
            "Order Number": f"o{n}",
            "loaded_at": START + timedelta(days=9, seconds=n),
        }
        for n, row in enumerate(ROWS["conversions"])
    ]
    later = [
        row | {"event": "buy", "time": row["time"] + timedelta(hours=1)} for row in orders[::2]
    ]
    shown = [
        row | {"win_price_cpm": n / 7, "media_cost": n / 9}
        for n, row in enumerate(ROWS["impressions"])
    ]
    logs = {
        "impressions": shown,
        "clicks": ROWS["clicks"],
        "installs": orders,
        "in_app_events": later,
    }
    tables, _ = guessed(tmp_path, {f"{name}.csv": as_csv(rows) for name, rows in logs.items()})
    table = tables["conversions"]
    assert table["files"] == ["in_app_events.csv", "installs.csv"]
    assert (table["event_id"], table["time"], table.get("received")) == (
        "Order Number",
        "time",
        None,
    )
    table = tables["impressions"]
    assert (table["price"], table["price_scale"], table["numeric"]) == (
        "win_price_cpm",
        0.001,
        ["floor"],
    )


def test_a_loaders_envelope(tmp_path):
    rows = [
        {
            "_airbyte_emitted_at": 1711700000000 + n,
            "_airbyte_data": row | {"time": str(row["time"])},
        }
        for n, row in enumerate(ROWS["conversions"])
    ]
    clicks = {"clicks.csv": as_csv(ROWS["clicks"])}
    tables, _ = guessed(tmp_path / "json", clicks | {"o.jsonl": "\n".join(map(json.dumps, rows))})
    assert tables["conversions"]["time"] == "_airbyte_data.time"
    text = as_csv([row | {"_airbyte_data": json.dumps(row["_airbyte_data"])} for row in rows])
    tables, draft = guessed(tmp_path / "csv", clicks | {"orders.csv": text})
    assert "that of a loader" in " ".join(draft.doubts)
    with pytest.raises(InputError, match="The file has: _airbyte_emitted_at, _airbyte_data"):
        open_logs(parse_config(tables, folder=tmp_path / "csv"), tmp_path)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("Clicked on Ad", [0, 1]),
        ("click", [-1, 1]),
        ("clicks", [0, 0, 1, 2]),
        ("is_click", ["No", "Yes"]),
    ],
)
def test_usual_click_labels(tmp_path, name, labels):
    rows = [{"site": "abc"[n % 3], name: labels[n % len(labels)]} for n in range(60)]
    tables, _ = guessed(tmp_path, {"log.csv": as_csv(rows)})
    assert tables["impressions"] == {"files": ["log.csv"], "clicked": name, "features": ["site"]}
    logs = open_logs(parse_config(tables, folder=tmp_path), tmp_path)
    assert sum(len(piece.frames.get("click", ())) for piece in logs) == 30


def test_the_header_that_pandas_writes(tmp_path):
    clicks = as_csv([{"": n} | row for n, row in enumerate(ROWS["clicks"])])
    tables, _ = guessed(
        tmp_path, {"impressions.csv": as_csv(ROWS["impressions"]), "clicks.csv": clicks}
    )
    assert tables["clicks"] == {"files": ["clicks.csv"], "id": "id", "time": "time"}


@pytest.mark.slow
def test_an_ascii_terminal(tmp_path):
    rows = [
        row | {"click": n % 2, "größe": n % 3, "campaign": "Été"}
        for n, row in enumerate(ROWS["impressions"])
    ]
    write_files(tmp_path, {"log.csv": as_csv(rows)})
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for words in (
        "init log.csv --out c.toml",
        "backtest c.toml --out out",
        "explain out site=news",
        "--help",
    ):
        command = [sys.executable, "-m", "bidloop", *words.split()]
        done = subprocess.run(command, cwd=tmp_path, env=ascii_only, capture_output=True)
        assert (done.returncode, done.stdout.isascii()) == (0, True), done.stderr


@pytest.mark.parametrize("name", ["log{n}.csv", "events/type={kind}/dt=1/part-0.csv"])
def test_steps_whose_files_are_named_alike(tmp_path, name):
    names = [name.format(n=n, kind=table[:-1]) for n, table in enumerate(ROWS)]
    tables, _ = guessed(tmp_path, dict(zip(names, map(as_csv, ROWS.values()), strict=True)))
    assert [tables[table]["files"] for table in ROWS] == [[n.partition("/dt")[0]] for n in names]


def test_older_days_with_fewer_columns_and_a_table_that_is_no_log(tmp_path):
    older = [{key: row[key] for key in ("id", "time", "site")} for row in ROWS["impressions"][:150]]
    files = {"shown/1.csv": as_csv(older), "shown/2.csv": as_csv(ROWS["impressions"][150:])}
    files |= {"clicks.csv": as_csv(ROWS["clicks"]), "names.csv": "campaign,name\n1,a\n2,b"}
    tables, draft = guessed(tmp_path, files)
    assert (tables["impressions"]["files"], "conversions" in tables) == (["shown"], False)
    assert tables["impressions"]["features"] == ["site", "country"]
    assert "names.csv is no log" in draft.doubts[0]


def test_the_revenue_among_other_amounts_its_unit_and_deleted_orders(tmp_path):
    orders = [
        {
            "id": row["id"],
            "time": row["time"],
            "tax_amount": n,
            "total_cents": 100 + n,
            "_fivetran_deleted": n < 5,
        }
        for n, row in enumerate(ROWS["conversions"])
    ]
    tables, _ = guessed(
        tmp_path, {"clicks.csv": as_csv(ROWS["clicks"]), "orders.csv": as_csv(orders)}
    )
    logs = open_logs(parse_config(tables, folder=tmp_path), tmp_path)
    values = [
        v
        for piece in logs
        if "conversion" in piece.frames
        for v in piece.frames["conversion"]["value"]
    ]
    assert sorted(values) == pytest.approx([1 + n / 100 for n in range(5, len(orders))])


def test_kinds_that_are_partitioned_below_the_day(tmp_path):
    files = {
        f"x/{path.split('/')[1]}/type={name[:-1]}/p.csv": text
        for name, rows in ROWS.items()
        for path, text in partitioned(name, rows).items()
    }
    tables, _ = guessed(tmp_path, files)
    assert [tables[name]["files"] for name in ROWS] == [
        [f"x/dt=*/type={name[:-1]}"] for name in ROWS
    ]


def test_a_status_that_marks_refunds_is_the_event_and_a_postback_is_the_arrival(tmp_path):
    orders = [
        row
        | {"order_id": f"o{n}", "status": "paid", "postback_time": row["time"] + timedelta(hours=1)}
        for n, row in enumerate(ROWS["conversions"])
    ]
    later = timedelta(minutes=5)
    refunds = [row | {"status": "refunded", "time": row["time"] + later} for row in orders[:8]]
    rows = ROWS | {"conversions": orders + refunds}
    config, draft = guessed(tmp_path, {f"{name}.csv": as_csv(part) for name, part in rows.items()})
    assert (config["conversions"]["event"], config["conversions"]["received"]) == (
        "status",
        "postback_time",
    )
    (tmp_path / "guessed.toml").write_text(draft.text)
    assert counts(tmp_path / "guessed.toml")["conversion"]["used"] == len(orders) + len(refunds)
