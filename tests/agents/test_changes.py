"""A change of the config on the way: what the joiner and the learner keep, and what is new."""

import tempfile
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from agents.joiner.stage import Joiner
from agents.learner.feedback import is_scored
from agents.learner.stage import Learner
from agents.learner.steps import prediction_columns
from agents.recorder.stage import Recorder
from bidloop.config import parse_config
from bidloop_contract.durations import HOUR
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind, feature_column
from bidloop_contract.store import Store
from tests.support.timeline import ORIGIN
from tests.support.traffic import Traffic

pytestmark = pytest.mark.slow

CHANGE, END = 30, 100
BASE = {
    "impressions": {"features": ["site", "device"]},
    "clicks": {},
    "conversions": {},
    "join": {"conversion_window": "12h"},
    "model": {"kind": "lr"},
    "publish": {"every": "never"},
}
GOALS = {"join": {}, "goals": {"buy": {"window": "12h"}}}


@pytest.fixture(scope="module")
def market():
    return Traffic.of(END, hourly=600, click_rate=0.25, conversion_rate=0.3, delay=8.0)


class Changed:
    """The stages over a market, with one config until `CHANGE` and another from then on."""

    def __init__(self, market, before, after, end=CHANGE + 1, *, promoted=None, reopen=False):
        self._made, self._tables, self._reopen = [], {}, reopen
        old, new = (
            parse_config(deepcopy(BASE | own), folder=Path()).plan() for own in (before, after)
        )
        with (
            tempfile.TemporaryDirectory() as folder,
            Store(Path(folder, "joiner")) as store,
            Store(Path(folder, "recorder")) as log,
        ):
            self.joiner = Joiner(old.joining, store, keep_ids=True)
            self.learner, self._recorder = Learner(old, 1), Recorder(old, log)
            self._work(market, old, -1, CHANGE)
            store.commit()
            self.joiner.hand_over(new.joining)
            store.commit()
            self.joiner = Joiner(new.joining, store, keep_ids=True)
            self.learner = self.learner.changed(new, [], promoted)
            self._recorder = self._recorder.changed(new)
            self._work(market, new, CHANGE, end)
        self.rows = market.truth.join(pl.concat(self._made, how="diagonal"), "id", suffix="_ours")

    def table(self, name):
        return pl.concat(self._tables[name], how="diagonal")

    def between(self, start, end):
        return self.rows.filter(pl.col("time").is_between(start, end)).sort("time")

    def _work(self, market, plan, start, end):
        if self._reopen:
            self.learner = Learner.from_bytes(plan, self.learner.to_bytes())
        for kind in Kind:
            events = getattr(market, f"{kind}s")
            events = events.filter(pl.col("received").is_between(start, end, "right"))
            stamps = (pl.col("time", "received") * HOUR).cast(pl.Int64) + ORIGIN
            names = {name: feature_column(name) for name in ("site", "device", "region")}
            events = events.with_columns(stamps).rename(names, strict=False)
            self.joiner.push(kind, events.sort("received"))
            self.joiner.set_watermark(kind, ORIGIN + end * HOUR)
        self.learner.push(self.joiner.advance())
        for work in (step.work for step in self.learner.advance() if step.work):
            made = pl.DataFrame(work.predictions, prediction_columns(plan), orient="row")
            ids = work.rows.id[is_scored(work.rows)].astype(str)
            self._made.append(made.with_columns(id=pl.Series(ids, dtype=pl.String)))
            for name, rows in self._recorder.take(work).items():
                self._tables.setdefault(name, []).append(rows)


@pytest.fixture(scope="module")
def unchanged(market):
    return Changed(market, {}, {}, CHANGE + 8)


def features(*names):
    return {"impressions": {"features": list(names)}}


def moved(run, unchanged, own="p_click_ours", theirs="p_click_ours"):
    """Each prediction of the first minutes, over what it would have been."""
    return (
        run.between(CHANGE, CHANGE + 0.2)[own] / unchanged.between(CHANGE, CHANGE + 0.2)[theirs]
    ).to_numpy()


def error(run, head):
    rows = run.between(CHANGE + 0.5, CHANGE + 8)
    return (rows[f"{head}_ours"] / rows[head]).log().std()


@pytest.mark.parametrize(
    "after",
    [
        features("region", "site", "device"),
        {"model": {"kind": "fm"}},
        {"features": {"crosses": [["site", "device"]]}},
        {"join": {"conversion_window": "2d"}},
        {"challengers": {"other": {"kind": "fm"}}},
    ],
)
def test_what_is_added_moves_no_prediction_at_first(market, unchanged, after):
    run = Changed(market, {}, after)
    for head in ("p_click_ours", "p_conversion_ours"):
        ratios = moved(run, unchanged, head, head)
        assert ratios.mean() == pytest.approx(1, abs=0.02), head
        assert np.abs(ratios[:10] - 1).max() < 0.03, head


def test_a_restart_around_a_change_alters_no_weight(market):
    after = features("region", "site") | {"model": {}, "join": {"conversion_window": "2d"}}
    straight, again = (Changed(market, {}, after, reopen=own) for own in (False, True))
    assert again.learner.weights_sha256() == straight.learner.weights_sha256()


def test_a_new_feature_is_learned(market, unchanged):
    run = Changed(market, {}, features("site", "device", "region"), CHANGE + 8)
    assert error(run, "p_click") < 0.8 * error(unchanged, "p_click")


def test_without_a_feature_the_level_and_the_other_features_stay(market, unchanged):
    run = Changed(market, {}, features("site"))
    for head in ("p_click_ours", "p_conversion_ours"):
        ours, theirs = (each.between(CHANGE, CHANGE + 0.5) for each in (run, unchanged))
        assert ours[head].mean() == pytest.approx(theirs[head].mean(), rel=0.03)
        spreads = theirs.select(ratio=ours[head] / theirs[head], device="device")
        assert spreads.group_by("device").agg(pl.col("ratio").std())["ratio"].max() < 0.08


@pytest.mark.parametrize(("window", "hours", "end"), [("2d", 48, END), ("3h", 3, 45)])
def test_open_windows_get_the_new_length_and_the_rate_follows(market, window, hours, end):
    run = Changed(market, {}, {"join": {"conversion_window": window}}, end)
    last = run.table("goal.conversion").filter(pl.col("edge").dt.total_hours() == hours)
    clicks = market.clicks.filter(pl.col("time").is_between(CHANGE - 2, CHANGE))
    orders = market.conversions.join(clicks, "id", suffix="_click")
    in_time = orders.filter(pl.col("time") - pl.col("time_click") <= hours)
    assert len(last.join(clicks, "id")) == len(clicks) > 200
    assert set(last.join(clicks, "id").filter("converted")["id"]) == set(in_time["id"])
    rows = run.between(end - 12, end)
    share = rows["p_conversion_ours"].sum() / rows["p_conversion"].sum()
    assert share == pytest.approx(1 - np.exp(-hours / 8), rel=0.08)
    assert run.learner.summary()["outages"] == []


def test_the_only_goal_gets_a_name_and_keeps_its_weights_and_windows(market, unchanged):
    market = replace(market, conversions=market.conversions.with_columns(event=pl.lit("buy")))
    run = Changed(market, {}, GOALS, CHANGE + 8)
    assert moved(run, unchanged, "p_conversion.buy", "p_conversion_ours") == pytest.approx(
        1, abs=0.02
    )
    assert run.joiner.counts.to_json() == unchanged.joiner.counts.to_json()


def test_a_new_goal_begins_with_the_auctions_that_follow(market):
    names = pl.when(pl.col("id").hash() % 3 == 0).then(pl.lit("join")).otherwise(pl.lit("buy"))
    market = replace(market, conversions=market.conversions.with_columns(event=names))
    buy, join = ({"window": "12h", "events": [name]} for name in ("buy", "join"))
    one, both = ({"join": {}, "goals": own} for own in ({"buy": buy}, {"buy": buy, "join": join}))
    run = Changed(market, one, both, 70)
    assert moved(run, Changed(market, one, one), *["p_conversion.buy"] * 2) == pytest.approx(
        1, abs=0.02
    )
    assert run.table("goal.join")["scored_at"].dt.epoch("us").min() > ORIGIN + (CHANGE - 1) * HOUR
    rows = run.between(55, 70)
    share = rows["p_conversion.join"].sum() / rows["p_conversion"].sum()
    assert share == pytest.approx((1 - np.exp(-1.5)) / 3, rel=0.12)
    gone = Changed(market, both, one)
    assert gone.table("goal.join")["closed_at"].dt.epoch("us").max() <= ORIGIN + CHANGE * HOUR


def test_a_useful_feature_is_called_better_and_brings_its_weights_when_promoted(market):
    market = replace(
        market,
        impressions=market.impressions.with_columns(
            (pl.col("id").hash(3) % 50).cast(pl.String).alias(feature_column("noise"))
        ),
    )
    listed = features("site", "device", "region", "noise")
    trial = listed | {
        "features": {"ignore": ["region", "noise"]},
        "challengers": {
            "useful": {"ignore": ["noise"]},
            "noisy": {"ignore": ["region"]},
            "blind": {"ignore": ["region", "noise", "site"]},
        },
    }
    results = Changed(market, trial, trial).learner.summary()["challengers"]
    assert (results["useful"]["verdict"], results["blind"]["verdict"]) == ("better", "worse")
    assert results["noisy"]["verdict"] != "better"
    useful = listed | {"features": {"ignore": ["noise"]}}
    promoted = Changed(market, trial, useful, promoted="useful")
    assert moved(promoted, Changed(market, useful, useful)) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "keys", [{"ignore": ["ctiy"]}, {"crosses": [["site", "ctiy"]]}, {"knd": 1}]
)
def test_a_mistake_in_a_challenger_names_it(keys):
    with pytest.raises(InputError, match=r"\[challengers.typo\]"):
        parse_config(BASE | {"challengers": {"typo": keys}}, folder=Path())
