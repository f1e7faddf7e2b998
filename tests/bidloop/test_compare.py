import json

import polars as pl
import pytest
from click.testing import CliRunner
from scipy import stats
from sklearn.metrics import log_loss

from bidloop.backtests import run_backtest
from bidloop.backtests.comparison import compare, print_comparison
from bidloop.backtests.comparison.entries import paired
from bidloop.cli.commands.compare import command
from bidloop.config import load_config
from bidloop.simulator import World, simulate
from bidloop_contract.errors import InputError
from online_models.metrics import log_losses
from streams.files import open_logs
from tests.support.outcomes import auctions

ROWS = auctions(5000)
BUSY = World(click_rate=0.3, conversion_rate=0.3, campaigns=5, incumbent_noise=0.5)


def test_entries_are_paired_on_the_rows_that_all_predicted():
    rows = ROWS.select(
        label="clicked",
        first="p_click",
        late=pl.when(pl.col("key") >= 1000).then(pl.col("p_click") / 2),
        rare=pl.when(pl.col("key") < 100).then("p_click"),
    )

    def read():
        return ({own.name: own.to_numpy() for own in part} for part in rows.iter_slices(700))

    result = paired(read, ["first", "late", "rare"])
    labels, first = ROWS["clicked"][1000:].to_numpy(), ROWS["p_click"][1000:].to_numpy()
    gaps = log_losses(labels, first / 2) - log_losses(labels, first)
    assert list(result) == ["first", "late"]
    assert result["first"]["log_loss"] == pytest.approx(log_loss(labels, first))
    assert result["late"]["difference"] == pytest.approx(gaps.mean())
    assert result["late"]["margin"] == pytest.approx(1.96 * stats.sem(gaps))


@pytest.mark.slow
def test_every_method_is_judged_on_the_longest_window_that_the_logs_can_test(tmp_path, capsys):
    path = simulate(BUSY, tmp_path, impressions=12_000, days=3, fields=8)
    path.write_text(path.read_text() + '[publish]\nevery = "18h"\n')
    comparison = compare(load_config(path))
    found = {(each["model"], each["delay"]): each for each in comparison["entries"]}
    assert list(found) == [
        *[("fm", "buckets"), ("served net", "buckets"), ("present model", None), ("lr", "buckets")],
        *[("fm", delay) for delay in ("fnw", "es-dfm", "naive", "mature", "oracle")],
    ]
    assert (comparison["window"], comparison["configured_window"]) == ("1d", "7d")
    judged = [each["conversion"] for each in found.values() if each["conversion"]]
    assert len({(each["rows"], each["actual"]) for each in judged}) == 1
    assert len({each["log_loss"] for each in judged}) == len(judged)
    assert found["fm", "naive"]["conversion"]["ratio"] < 0.8 * judged[0]["ratio"]
    assert found["fm", "naive"]["click"]["difference"] == 0
    # The present model predicts a week's conversions, and would look bad on a day's.
    assert found["present model", None]["conversion"] is None

    print_comparison(comparison)
    printed = capsys.readouterr().out
    assert "given a window of 1d" in printed
    assert max(map(len, printed.splitlines())) <= 80


@pytest.mark.slow
def test_a_log_without_times_compares_the_kinds_of_model_as_a_backtest_measures_them(tmp_path):
    ROWS.select("campaign", "clicked", band=(pl.col("p_click") * 10).round()).write_csv(
        tmp_path / "a.csv"
    )
    path = tmp_path / "bidloop.toml"
    path.write_text('[impressions]\nfiles = ["a.csv"]\nclicked = "clicked"\nfeatures = ["band"]')
    fm, lr = json.loads(CliRunner().invoke(command, [str(path), "--json"]).stdout)["entries"]
    path.write_text(path.read_text() + '\n[model]\nkind = "lr"\n[publish]\nevery = "never"')
    config = load_config(path)
    alone = run_backtest(config, open_logs(config, tmp_path / "sorted"), tmp_path / "out")
    assert (fm["model"], lr["model"], lr["conversion"]) == ("fm", "lr", None)
    assert lr["click"]["log_loss"] == pytest.approx(alone["metrics"]["click"]["log_loss"])


@pytest.mark.slow
def test_logs_in_which_nothing_closes_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("id,time,campaign,clicked\na,2025-01-01T00:00:00Z,x,0\n")
    path = tmp_path / "bidloop.toml"
    path.write_text('[impressions]\nfiles = ["a.csv"]\nclicked = "clicked"')
    with pytest.raises(InputError, match="nothing to compare"):
        compare(load_config(path))
