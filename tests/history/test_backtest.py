"""The promises, with history: no skew, no look-ahead, and no user's id in what is written."""

import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from agents.joiner.stage import Joiner
from agents.profiler import enrichment
from agents.profiler.stage import Profiler
from bidloop.backtests.user_logs import UserLogs
from bidloop.bidder import Model, Profiles
from bidloop.config import load_config
from bidloop.simulator import START, WORLDS, simulate
from bidloop_contract.durations import DAY, MINUTE
from bidloop_contract.events.kinds import Kind
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE
from bidloop_contract.profiles.topic import ABOUT_KEY, SHARED_SETTINGS, About
from bidloop_contract.store import Store
from state.profiles import ProfileStore
from streams.files import open_logs, timeline
from streams.hashing import murmur3
from tests.support.history import files_holding
from tests.support.stages import backtest

pytestmark = pytest.mark.slow

HISTORY = 'cohort = ["country", "device"]\nlabels = { keen = "clicks_7d > 1" }\n'


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """The user is a feature too, and one of their rows is bad."""
    world = replace(WORLDS["people"], users=300, click_rate=0.2)
    path = simulate(world, tmp_path_factory.mktemp("people"), impressions=6000, days=2)
    text = path.read_text().replace('features = ["', 'features = ["user", "')
    path.write_text(f'{text}{HISTORY}\n[publish]\nevery = "1d"\n')
    rows = pl.read_csv(path.with_name("impressions.csv"), infer_schema=False)
    rows[5, "time"] = "user-5 at noon"
    rows.write_csv(path.with_name("impressions.csv"))
    return path


def enriched(path, scratch):
    config = load_config(path)
    pieces = UserLogs(config, open_logs(config, scratch))
    return pl.concat([p.frames[Kind.IMPRESSION] for p in pieces if Kind.IMPRESSION in p.frames])


def test_a_bidder_that_is_a_lag_behind_has_the_backtests_features_and_scores(logs, tmp_path):
    backtest(logs, tmp_path / "out")
    config, expected = load_config(logs), enriched(logs, tmp_path).unique("id", keep="first")
    plan, model = config.plan(), Model.load(tmp_path / "out")
    with (
        Store(tmp_path / "joiner") as windows,
        Store(tmp_path / "profiles") as store,
        Profiles() as held,
    ):
        joiner, parts = Joiner(plan.joining, windows), []
        for piece in open_logs(config, tmp_path):
            joiner.take(piece)
            parts.append(joiner.activity)
        coming, profiler = parts[0].concat(parts), Profiler(plan.history, ProfileStore(store))
        shared = plan.history.model_dump(mode="json", include=SHARED_SETTINGS)
        about = About(key=plan.pseudonyms.check, history=shared).model_dump_json().encode()
        held.take([(0, ABOUT_KEY, about)])
        kinds = set()
        for row in expected.sort("time").gather_every(25).iter_rows(named=True):
            due = coming.due <= row["time"] - 2 * MINUTE
            held.take((0, *pair) for pair in profiler.add(coming[due]).items())
            coming = coming[~due]
            logged = {k.removeprefix("features."): v for k, v in row.items() if v is not None}
            history = {name: value for name, value in logged.items() if "history." in name}
            assert held.get(row["user"]).features(logged, {}, row["time"] / 1e6) == history
            kinds |= {token.split("-")[0] for token in history["history.recent"]}
            kinds |= set(history["history.labels"])
    assert kinds == {"new", "view", "click", "conversion", "keen"}
    assert model.manifest.categorical.count("history.recent") == 8
    stranger = {name: value for name, value in logged.items() if name not in history}
    scores = model.score([logged | {"time": 0}, stranger | {"time": 0}]).p_click
    assert scores[0] != scores[1]


def test_features_depend_neither_on_batches_nor_on_what_comes_later(logs, tmp_path, monkeypatch):
    whole = enriched(logs, tmp_path)
    snapshot = START + DAY
    for name in ("impressions.csv", "clicks.csv", "conversions.csv"):
        rows = pl.read_csv(logs.with_name(name), infer_schema=False)
        rows.filter(pl.col("received").cast(int) <= snapshot // 1000).write_csv(tmp_path / name)
    monkeypatch.setattr(timeline, "SLICE_ROWS", 500)
    monkeypatch.setattr(enrichment, "_ROWS_AT_ONCE", 170)
    early = enriched(type(logs)(shutil.copy(logs, tmp_path)), tmp_path)
    assert 1000 < len(early) < len(whole) and early.equals(
        whole.filter(pl.col("received") <= snapshot)
    )


def test_a_throwaway_key_changes_no_result_and_no_file_holds_a_user(logs, tmp_path, monkeypatch):
    keyed = backtest(logs, tmp_path / "keyed")
    monkeypatch.delenv(KEY_VARIABLE)
    throwaway = backtest(logs, tmp_path / "throwaway")
    assert json.dumps(keyed) == json.dumps(throwaway)
    assert keyed["events"]["impression"]["dropped"]["invalid"] == 1

    assert files_holding(logs.parent, b"user-") and not files_holding(tmp_path, b"user-")
    users = pl.read_csv(logs.with_name("impressions.csv"), infer_schema=False)["user"]
    hashes = murmur3(users.tail(50).to_list()).astype("<u4")
    found = [bool(files_holding(tmp_path / "keyed" / "state", h.tobytes())) for h in hashes]
    assert np.mean(found) < 0.2, "the whole hash of a personal feature is stored"


def test_logged_features_are_taken_as_they_are(logs, tmp_path):
    rebuilt = backtest(logs, tmp_path / "rebuilt")
    frame = enriched(logs, tmp_path).with_columns(
        pl.col("time", "received").cast(pl.Datetime("us", "UTC"))
    )
    frame.drop("features.user").write_parquet(tmp_path / "impressions.parquet")
    text = logs.read_text().replace("impressions.csv", "impressions.parquet")
    for name in ("clicks.csv", "conversions.csv"):
        shutil.copy(logs.with_name(name), tmp_path)
    path = tmp_path / "logged.toml"
    path.write_text(text.replace("[history]", '[history]\nlogged = true\nlag = "1h"'))
    assert backtest(path, tmp_path / "logged")["weights_sha256"] == rebuilt["weights_sha256"]
