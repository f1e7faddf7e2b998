import json
import random
import tomllib

import pytest
from click.testing import CliRunner

from bidloop import backtest
from bidloop.cli import cli
from bidloop.config.inference import guess_config
from bidloop.simulator import simulate
from bidloop_contract.errors import InputError
from tests.support.examples import example_config
from tests.support.logs import as_csv, funnel_rows, write_files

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
