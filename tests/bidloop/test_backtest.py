"""`bidloop backtest` from files to files."""

import csv
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from bidloop.bidder import Model
from bidloop.config import load_config
from bidloop.simulator import simulate
from bidloop_contract.errors import InputError
from tests.support.examples import example_config
from tests.support.stages import backtest, variant

NEVER = '[publish]\nevery = "never"'
CLICKS = '[clicks]\nfiles = ["clicks.csv"]\nconverted_at = "bought"\nfeatures = ["site"]\n'


def clicks_in(folder, rows, config=CLICKS + NEVER):
    (folder / "clicks.csv").write_text("\n".join(["time,site,bought", *rows]))
    (folder / "bidloop.toml").write_text(config)
    return folder / "bidloop.toml"


def good_rows(count):
    return [f"2025-03-01 10:{n // 60:02}:{n % 60:02},news," for n in range(count)]


@pytest.mark.slow
def test_talkingdata(public_data, tmp_path):
    events = backtest(example_config("talkingdata", public_data, tmp_path, NEVER), tmp_path)[
        "events"
    ]
    assert (events["click"]["used"], events["conversion"]["used"]) == (100_000, 227)


@pytest.mark.slow
def test_ipinyou(public_data, tmp_path):
    events = backtest(example_config("ipinyou", public_data, tmp_path, NEVER), tmp_path)["events"]
    fates = {kind: (e["read"], e["used"], e["dropped"]["duplicate"]) for kind, e in events.items()}
    assert (fates["click"], fates["conversion"]) == ((4999, 4513, 486), (177, 145, 32))


def test_a_goal_that_matches_no_event_is_refused_and_leaves_no_model(tmp_path):
    tables = '[clicks]\nfiles = "e.csv"\n[conversions]\nfiles = "o.csv"\n[join]\ngoal = "order"'
    (config := tmp_path / "bidloop.toml").write_text(tables)
    rows = [f"a{n},{row}" for n, row in enumerate(good_rows(20))]
    for name in ("e.csv", "o.csv"):
        (tmp_path / name).write_text("\n".join(["id,time,event,value", *rows]))
    with pytest.raises(InputError, match='goal is "order"'):
        backtest(config, tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.onnx"))


def test_criteo(public_data, tmp_path):
    summary = backtest(example_config("criteo", public_data, tmp_path), tmp_path)
    lines = (public_data / "criteo" / "sample.train").read_text().splitlines()
    clicked = np.array([line[0] == "1" for line in lines])
    p = pl.read_parquet(tmp_path / "predictions.parquet")["p_click"].to_numpy()
    loss = -np.log(np.where(clicked, p, 1 - p)).mean()
    assert loss < 0.467
    assert summary["metrics"]["click"]["log_loss"] == pytest.approx(loss)
    assert [folder.name for folder in (tmp_path / "models").iterdir()] == ["1"]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return simulate("retail", tmp_path_factory.mktemp("logs"), impressions=20_000, days=0.5, seed=1)


@pytest.mark.slow
def test_served_predictions_are_those_of_the_version_that_a_bidder_held(logs, tmp_path):
    summary = backtest(variant(logs, "[publish]\nkeep = 3\non_drift = false"), tmp_path)
    published = [record["version"] for record in summary["versions"] if record["published"]]
    assert sorted(int(folder.name) for folder in (tmp_path / "models").iterdir()) == published[-3:]

    made = pl.read_parquet(tmp_path / "predictions.parquet")
    assert len(made) == summary["events"]["impression"]["used"]
    unserved = made.filter(pl.col("served_version").is_null())
    assert unserved["time"].max().strftime("%H:%M") == "02:34"  # the cut, its gate, five minutes
    assert unserved["served_p_click"].is_null().all()

    served = made.filter(served_version=published[-2])
    shown = pl.read_csv(logs.with_name("impressions.csv")).unique("id")
    rows = served.select("id").join(shown, on="id", maintain_order="left")
    rows = rows.with_columns(pl.col("interests").str.split(","), pl.col("time") // 1000)
    scores = Model.load(tmp_path / "models" / str(published[-2])).score(rows.to_dicts())
    for head in ("p_click", "p_conversion", "value"):
        np.testing.assert_allclose(getattr(scores, head), served[f"served_{head}"], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        'river = "linear_model.LogisticRegression"',
        'river = "facto.FMClassifier"\nriver_arguments = { n_factors = 2 }',
    ],
)
def test_a_stock_river_classifier_learns_and_is_published(tmp_path, model):
    rng = np.random.default_rng(0)
    rows = []
    for second in range(0, 40_000, 20):
        site = rng.choice(["good", "poor"])
        bought = 1.7e9 + second + 30 if rng.random() < (0.6 if site == "good" else 0.1) else ""
        rows.append(f"{1.7e9 + second},{site},{bought}")
    tables = '[join]\nconversion_window = "1h"\nbuckets = ["15m"]\n[features]\ncalendar = false\n'
    tables += f'[model]\nkind = "river"\n{model}'
    summary = backtest(clicks_in(tmp_path, rows, CLICKS + tables), tmp_path / "out")
    assert summary["metrics"]["conversion"]["auc"] > 0.7
    last = [record["version"] for record in summary["versions"] if record["published"]][-1]
    served = Model.load(tmp_path / "out" / "models" / str(last))
    good, poor = served.score([{"site": "good"}, {"site": "poor"}]).p_conversion
    assert good > 0.45 > 0.3 > poor


def test_a_bad_row_is_counted_and_noted_and_the_run_goes_on(tmp_path):
    rows = [*good_rows(50), "secret,news,", "2099-01-01 00:00:00,news,", *good_rows(50)]
    backtest(clicks_in(tmp_path, rows), tmp_path / "out")
    clicks = json.loads((tmp_path / "out" / "summary.json").read_text())["events"]["click"]
    assert (clicks["read"], clicks["used"]) == (102, 100)
    assert (clicks["dropped"]["invalid"], clicks["dropped"]["future"]) == (1, 1)
    noted = (tmp_path / "out" / "rejected.csv").read_text()
    places = [(r["reason"], r["file"], r["line"]) for r in csv.DictReader(noted.splitlines())]
    assert sorted(places) == [("future", "clicks.csv", "53"), ("invalid", "clicks.csv", "52")]
    assert "secret" not in noted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "config", "cause"),
    [
        (good_rows(5), CLICKS.replace("clicks.csv", "other.csv"), "other.csv"),
        (good_rows(5), CLICKS.replace('"site"', '"city"'), '"city"'),
        (good_rows(5), CLICKS + "[join]\ngrase = 1", 'unknown key "grase" under [join]. Did you'),
        (good_rows(5) + ["soon,news,"] * 95, CLICKS, 'column "time"'),
    ],
    ids=["file", "column", "key", "mostly bad"],
)
def test_what_the_user_must_fix_stops_with_status_2(tmp_path, rows, config, cause):
    command = ["backtest", clicks_in(tmp_path, rows, config), "--out", tmp_path / "out"]
    done = subprocess.run(
        [sys.executable, "-m", "bidloop", *command], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ('[join]\ngrace = "soon"', "is not a duration"),
        ('[join]\nbuckets = ["2h", "1h"]', "buckets must rise"),
        ('[publish]\nevery = "0s"', "every"),
        ('[model]\nkind = "river"', "Set both or neither"),
        ('[model]\nkind = "river"\nriver = "os.system"', "is no classifier"),
        (
            '[model]\nkind = "river"\nriver = "facto.FMClassifier"\nriver_arguments = {x = 1}',
            "suit",
        ),
        ("[model\n", "not valid TOML"),
    ],
)
def test_settings_are_checked_before_anything_runs(tmp_path, tables, cause):
    with pytest.raises(InputError, match=cause):
        load_config(clicks_in(tmp_path, [], CLICKS + tables))


def test_conversions_that_mostly_miss_their_clicks_are_warned_of(tmp_path):
    (tmp_path / "clicks.csv").write_text("id,time,site\na,2025-03-01 10:00,x\nb,2025-03-02 10:00,x")
    (tmp_path / "orders.csv").write_text("id,time\nA,2025-03-01 11:00")
    tables = CLICKS.replace('converted_at = "bought"', "") + '[conversions]\nfiles = ["orders.csv"]'
    (tmp_path / "bidloop.toml").write_text(f"{tables}\n{NEVER}")
    warnings = backtest(tmp_path / "bidloop.toml", tmp_path / "out")["warnings"]
    assert any(warning.startswith("Most conversions found nothing") for warning in warnings)


def test_a_second_run_replaces_the_first_but_never_someone_elses_files(tmp_path):
    config = clicks_in(tmp_path, good_rows(20))
    assert backtest(config, tmp_path / "out") == backtest(config, tmp_path / "out")
    (tmp_path / "models").mkdir()
    with pytest.raises(InputError, match="holds models"):
        backtest(config, tmp_path)
