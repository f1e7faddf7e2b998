"""Rates that move with time, and delays that differ, each beside a learner that lacks that part."""

from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

import bidloop
from agents.plan import Plan
from agents.publisher.stage import Publisher
from agents.settings.outage import OutageSettings
from agents.settings.publishing import PublishSettings
from bidloop.bidder import Model
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.durations import DAY, HOUR
from bidloop_contract.events.kinds import FeatureNames, Kind
from online_models.estimators import KalmanModel
from online_models.field_drift import FieldDrift
from online_models.field_priors import FieldPriors
from online_models.level import Level
from tests.support.stages import drive
from tests.support.timeline import ORIGIN

NAMES = FeatureNames(categorical=("site", "device"), numeric=("visits",))


class Clicks:
    """They come every four hours, which keeps the learner's steps few."""

    def __init__(self, count, days, seed=0):
        self.rng = rng = np.random.default_rng(seed)
        self.day = np.sort(rng.integers(0, 6 * days, count)) / 6
        self.site, self.device = rng.integers(0, 20, count), rng.integers(0, 2, count)
        self.visits, self.campaign = 2.0 ** rng.integers(0, 24, count), np.zeros(count, int)
        self.rate, self.delay = np.full(count, 0.1), rng.exponential(0.7, count).clip(max=2.9)
        self.luck = rng.random(count)

    def learn(self):
        """The predictions, in the clicks' order but for ties."""
        time = (
            ORIGIN + np.round(self.day * 6).astype(np.int64) * 4 * HOUR + np.arange(len(self.day))
        )
        ids = np.arange(len(time)).astype(str)
        features = {f"features.{n}": getattr(self, n).astype(str) for n in ("site", "device")}
        features |= {"features.visits": self.visits, "campaign": self.campaign.astype(str)}
        clicks = pl.DataFrame({"id": ids, "time": time, "received": time, **features})
        bought = time + np.ceil(self.delay * 6).astype(np.int64) * 4 * HOUR - HOUR
        orders = pl.DataFrame({"id": ids, "time": bought, "received": bought, "value": 1.0})
        orders = orders.filter((self.luck < self.rate) & (bought < time[-1])).sort("time")
        self.plan = Plan.of(
            (Kind.CLICK, Kind.CONVERSION),
            NAMES,
            join=JoinSettings(conversion_window="3d", buckets=["4h", "12h", "1d", "2d"]),
            outage=OutageSettings(detect=False),
            publish=PublishSettings(every="100d", on_drift=False),
        )
        frames = {Kind.CLICK: clicks.with_columns(has_features=True), Kind.CONVERSION: orders}
        self.run = drive(self.plan, frames)
        return self.run.predictions["predictions"][:, 1]

    def ratio(self, made, chosen):
        return made[chosen].sum() / self.rate[chosen].sum()

    def error(self, made, chosen):
        return np.mean(np.log(made / self.rate)[chosen] ** 2)


@pytest.mark.parametrize("growth", [0.04, -0.04])
def test_the_level_follows_a_trend_on_few_conversions(growth):
    clicks = Clicks(40_000, days=50)
    clicks.campaign = clicks.rng.integers(0, 40, 40_000)
    clicks.rate *= np.exp(growth * (clicks.day - 30).clip(0))
    late = clicks.day > 38
    with patch.object(Level, "fit", return_value=0.0):
        without = abs(clicks.ratio(clicks.learn(), late) - 1)
    assert abs(clicks.ratio(clicks.learn(), late) - 1) < 0.75 * without


def test_it_stays_still_in_a_steady_market():
    clicks = Clicks(30_000, days=24)
    made = clicks.learn()
    daily = [clicks.ratio(made, clicks.day // 1 == day) for day in range(8, 24)]
    assert daily == pytest.approx(np.ones(16), abs=0.12) and abs(np.mean(daily) - 1) < 0.04


def test_the_first_labels_that_count_do_not_set_the_level_alone():
    def error(seed):
        clicks = Clicks(8000, days=4, seed=seed)
        made = clicks.learn()
        ratios = [clicks.ratio(made, np.round(clicks.day * 6) == step) for step in range(13, 20)]
        return np.mean(np.log(ratios) ** 2)

    with patch.object(Level, "fit", return_value=0.0):
        without = sum(map(error, range(8)))
    assert sum(map(error, range(8))) < 1.15 * without


def test_only_the_field_that_drifts_is_given_a_drift():
    clicks = Clicks(60_000, days=24)
    phases = clicks.rng.uniform(0, 2 * np.pi, 20)
    clicks.rate *= np.exp(0.7 * np.sin(clicks.day / 4 + phases[clicks.site]))
    late = clicks.day > 12
    with patch.object(FieldDrift, "advance"):
        without = clicks.error(clicks.learn(), late)
    assert clicks.error(clicks.learn(), late) < 0.85 * without
    drifts = clicks.run.learner.funnel.own_chances()["p_conversion"].drift.by_field
    by_name = {f.name: own for f, own in zip(clicks.plan.layout.fields, drifts, strict=True)}
    assert by_name["site"] >= 0.005 and by_name["device"] < 0.003


def test_a_feature_has_delays_of_its_own_and_the_version_knows():
    clicks = Clicks(60_000, days=12)
    clicks.rate[:] = 0.3
    clicks.delay = np.where(clicks.device, 3 - clicks.delay, clicks.delay).clip(0.01, 2.9)
    late = clicks.day > 8

    def gap():
        made = clicks.learn()
        return np.log(clicks.ratio(made, late & (clicks.device == 0))) - np.log(
            clicks.ratio(made, late & (clicks.device == 1))
        )

    with patch.object(KalmanModel, "lateness_variance", 1e-12):
        without = gap()
    assert abs(without) > 0.1 and abs(gap()) < 0.6 * abs(without)
    snapshot = clicks.run.learner.final_snapshot()
    model, traffic = Publisher(clicks.plan).consider(snapshot).model, snapshot.traffic[-300:]
    served = model.score(
        model.layout.translated(traffic.slots, clicks.plan.layout), ["p_conversion"]
    )
    assert served[:, 0] == pytest.approx(-np.expm1(-np.exp(traffic.scores[:, 1])), rel=0.05)


def test_a_new_campaign_is_not_thought_worse_than_the_old_ones():
    clicks = Clicks(60_000, days=12)
    clicks.campaign = (clicks.day // 1 * 10 + clicks.rng.integers(0, 40, len(clicks.day))).astype(
        int
    )
    young = (clicks.campaign >= clicks.day // 1 * 10 + 30) & (clicks.day > 5)
    made = clicks.learn()
    old = (clicks.campaign < clicks.day // 1 * 10 + 10) & (clicks.day > 5)
    assert clicks.ratio(made, young) == pytest.approx(clicks.ratio(made, old), abs=0.03)


def test_a_numbers_buckets_learn_from_each_other():
    def error(seed):
        clicks = Clicks(4000, days=8, seed=seed)
        clicks.rate *= (clicks.visits / 4096) ** 0.1
        return clicks.error(clicks.learn(), clicks.day > 4)

    with patch.object(FieldPriors, "_adapt_means"):
        without = sum(map(error, range(6)))
    assert sum(map(error, range(6))) < 0.8 * without


def test_conversions_that_go_on_past_the_last_click_do_not_skew_the_last_version(tmp_path):
    """One device converts at once and the other a day or two later, in the late buckets."""
    rng, count = np.random.default_rng(0), 12_000
    time = ORIGIN + np.sort(rng.integers(0, 6 * DAY, count))
    slow = rng.random(count) < 0.5
    clicks = pl.DataFrame({"id": range(count), "time": time, "device": np.where(slow, "a", "b")})
    delays = np.where(slow, rng.uniform(DAY, 2 * DAY, count), 60e6).astype(np.int64)
    orders = clicks.select("id", pl.col("time") + delays).filter(
        rng.random(count) < 0.2 + 0.2 * slow
    )
    config = {
        "clicks": {"features": ["device"]},
        "join": {"conversion_window": "3d"},
        "publish": {"every": "6h"},
    }
    ends, quick = [], []
    for own in (orders, orders.filter(pl.col("time") <= time[-1])):
        result = bidloop.backtest(config, clicks=clicks, conversions=own, out=tmp_path)
        row = {"device": "b", "time": time[-1] // 10**6}
        ends.append(result.summary["end"])
        quick.append(Model.load(tmp_path).score([row]).p_conversion[0])
    assert ends[0] > ends[1] + 1.9 * DAY
    assert quick[0] == pytest.approx(quick[1], rel=0.03)
