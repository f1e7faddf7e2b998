"""`bidloop experiment report` on a plain table."""

import json

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from bidloop.cli.commands.experiment import command
from bidloop_contract.errors import InputError

ASK = ("--cell", "arm", "--control", "off", "--outcome", "spend")


def report(path, *options, ask=ASK):
    arguments = ["report", *map(str, (path, *ask, *options))]
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


def found(path, *options, **ask):
    return json.loads(report(path, "--json", *options, **ask).stdout)


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "table.csv").write_text(text, encoding)
        return tmp_path / "table.csv"

    return write


@pytest.fixture
def users():
    random, n = np.random.default_rng(0), 8000
    on, keen, before = random.random(n) < 0.5, random.random(n) < 0.4, random.gamma(2, 5, n)
    spend = before + 5 * on * keen + random.normal(0, 2, n)
    arm, kind = np.where(on, "on", "off"), np.where(keen, "keen", "idle")
    return pl.DataFrame({"arm": arm, "spend": spend, "before": before, "kind": kind})


def test_it_gives_each_cells_size_mean_and_lift(write):
    cells = found(write("arm,spend\non,4\noff,1\noff,3\non,8\nNA,0\n"))
    figures = {name: [cell[key] for key in ("n", "mean", "lift")] for name, cell in cells.items()}
    assert figures == {"off": [2, 2, 0], "on": [2, 6, 4], "NA": [1, 0, -2]}
    assert cells["off"]["low"] == cells["off"]["high"] == 0
    assert all(cells[name]["low"] < 0 < cells[name]["high"] for name in ("on", "NA"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Spring test\n\nArm;Spend\noff;1.234,50\non;0,5\n", "utf-8-sig"),
        ('arm\tspend\r\noff\t"$1,234.50"\r\non\t$0.50\r\n', "utf-16"),
        ('{"arm": "off", "spend": 1234.5}\n{"arm": "on", "spend": 0.5}\n', "utf-8"),
    ],
)
def test_tables_are_read_as_people_save_them(write, text, encoding):
    assert found(write(text, encoding))["on"]["lift"] == -1234


def test_an_outcome_can_be_yes_or_no(write):
    assert found(write("arm,spend\noff,no\noff,FALSE\non,yes\non,no\n"))["on"]["lift"] == 0.5


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("off,1\non,lots", [], 'line 3, column "spend": the value is not a number'),
        ("off,1\non,inf", [], "line 3.*infinite"),
        ("off,1\non,1e200", [], "line 3.*too large"),
        ("off,1\non,", [], "line 3.*no value.*--missing zero"),
        ("off,1\non,1\n,2", ["--missing", "zero"], 'line 4, column "arm"'),
        ("off,1\non,2\non,2\non,1,3", [], "line 5: the row has more than 2 cells"),
        ('off,"1,234"\non,1', [], "decimals or thousands. Set --decimal to"),
        ("Off,1\non,1", [], 'no row has "off". Set --control to one of: Off, on'),
        ("off,1\noff,2", [], "nothing to compare"),
        ("\n".join(f"c{n},1" for n in range(51)), [], "at most 50 cells"),
        ("", [], "no rows"),
        ("off,1\non,1", ["--covariate", "spent"], 'no column "spent". Did you mean "spend"'),
        ("off,1\non,1", ["--covariate", "spend"], "named by two options"),
        ("off,1\non,1", ["--split", "off=1"], "no share for: on"),
        ("off,1\non,1", ["--split", "off=nan"], "write a cell and its share"),
        ("off,1\non,1", ["--encoding", "klingon"], "--encoding: .* is no encoding"),
    ],
)
def test_what_cannot_be_read_is_named(write, rows, options, message):
    with pytest.raises(InputError, match=message):
        report(write(f"arm,spend\n{rows}\n"), *options)


def test_an_empty_outcome_is_skipped_or_zero_as_asked(write):
    path = write("arm,spend\noff,1\non,\non,4\n")
    assert found(path, "--missing", "zero")["on"]["mean"] == 2
    assert found(path, "--missing", "skip")["on"]["mean"] == 4
    assert "left out: 1" in report(path, "--missing", "skip").stderr


def test_stray_cells_are_pointed_out(write):
    said = report(write("arm,spend\n" + "off,1\non,2\nOn,3\n" * 2 + "Total,12\n")).stderr
    assert "kept apart: On, on" in said
    assert "a total or a slip: Total." in said


def test_without_any_variation_nothing_is_certain(write):
    path = write("arm,spend\n" + "off,0\non,0\n" * 200)
    assert found(path)["on"]["low"] < 0 < found(path)["on"]["high"]
    assert "only a guess" in report(path).stderr


def test_a_users_rows_count_as_one_and_a_user_stays_in_one_cell(write):
    rows = "who,arm,spend\nann,off,1\nbob,on,2\nbob,on,3\n"
    assert [found(write(rows), "--user", "who")["on"][key] for key in ("n", "mean")] == [1, 5]
    with pytest.raises(InputError, match=r"line 5.*another cell") as error:
        report(write(rows + "bob,off,1\n"), "--user", "who")
    assert "bob" not in str(error.value)


def test_a_covariate_narrows_and_one_that_the_ad_moved_is_doubted(users, tmp_path):
    users.with_columns(after=pl.col("spend") * 2).write_parquet(path := tmp_path / "users")
    wide, narrow = found(path)["on"], found(path, "--covariate", "before")["on"]
    assert wide["low"] < narrow["low"] < 2 < narrow["high"] < wide["high"]
    assert not report(path, "--covariate", "before").stderr
    assert "more than chance" in report(path, "--covariate", "after").stderr


def test_it_warns_of_a_split_other_than_the_one_given(users, tmp_path):
    users.write_csv(path := tmp_path / "users.csv")
    assert not report(path, "--split", "on=1", "--split", "off=1").stderr
    assert "not what was" in report(path, "--split", "on=55%", "--split", "off=45%").stderr


def test_the_page_has_a_qini_curve_and_shows_names_as_text(users, tmp_path):
    name, page = "<script>\x1b[2J", tmp_path / "out" / "page.html"
    users.with_columns(pl.col("arm").replace("on", name)).write_csv(path := tmp_path / "users.csv")
    options = "--feature", "kind", "--numeric", "before", "--html", page
    uplift = found(path, *options)[name]["uplift"]
    assert uplift["verdict"] == "better"
    assert uplift["qini"]["low"] < 5 * 0.4 * 0.6 / 2 < uplift["qini"]["high"]
    assert next(iter(uplift["drivers"])) == "kind"
    assert "Qini curve: &lt;script&gt;" in page.read_text()
    assert "<script" not in page.read_text()
    assert "\x1b" not in page.read_text()
    assert "\x1b" not in report(path).stdout
    with pytest.raises(InputError, match="the input"):
        report(path, "--html", path)


@pytest.mark.slow
def test_the_hillstrom_e_mails(public_data):
    path = public_data / "hillstrom" / "hillstrom.csv"
    ask = "--cell", "segment", "--control", "No E-Mail", "--outcome"
    features = "--feature", "womens", "--feature", "zip_code", "--numeric", "history"
    spend, visits = found(path, ask=(*ask, "spend")), found(path, *features, ask=(*ask, "visit"))
    names = "No E-Mail", "Womens E-Mail", "Mens E-Mail"
    assert [round(spend[name]["mean"], 3) for name in names] == [0.653, 1.077, 1.423]
    assert [round(visits[name]["mean"], 4) for name in names] == [0.1062, 0.1514, 0.1828]
    assert visits["Womens E-Mail"]["uplift"]["qini"]["low"] > 0
