import gc
import subprocess
import sys
import tomllib

import pandas as pd
import polars as pl
import pytest

import bidloop
from bidloop_contract.errors import InputError
from tests.support.logs import FUNNEL, funnel_rows, write_funnel

ROWS = funnel_rows()
CONFIG = FUNNEL + '[publish]\nevery = "never"'


@pytest.mark.slow
def test_frames_and_paths_give_what_the_files_give(tmp_path):
    on_files = bidloop.backtest(write_funnel(tmp_path, config=CONFIG), out=tmp_path / "out")
    shown = pd.DataFrame(ROWS["impressions"]).astype({"site": "category"}).set_index("id")
    shown["campaign"] = [c if n % 2 else str(c) for n, c in enumerate(shown["campaign"])]
    on_frames = bidloop.backtest(
        tomllib.loads(CONFIG),
        impressions=shown,
        clicks=pl.LazyFrame(ROWS["clicks"]),
        conversions=tmp_path / "conversions.csv",
    )
    for key in ("events", "weights_sha256"):
        assert on_frames.summary[key] == on_files.summary[key]
    assert on_frames.predictions["id"].to_list() == [row["id"] for row in ROWS["impressions"]]
    folder = on_frames.out
    assert on_frames.report.is_file()
    del on_frames, on_files
    gc.collect()
    assert (folder.exists(), (tmp_path / "out").exists()) == (False, True)


@pytest.mark.slow
def test_without_a_config_it_is_guessed():
    result = bidloop.backtest(
        **{name: pd.DataFrame(rows) for name, rows in funnel_rows(60).items()}
    )
    assert result.config["impressions"]["numeric"] == ["floor"]
    assert result.summary["events"]["click"]["used"] == len(funnel_rows(60)["clicks"])


def test_what_cannot_be_used_says_why():
    with pytest.raises(InputError, match="a pandas or polars frame"):
        bidloop.backtest(clicks=[{"id": 1}])
    with pytest.raises(InputError, match='the impressions frame: there is no column "site"'):
        bidloop.backtest(tomllib.loads(CONFIG), impressions=pl.DataFrame({"id": [1]}))


def test_importing_the_package_imports_nothing_heavy():
    code = "import bidloop, sys; assert not {'polars', 'numpy', 'kafka'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
