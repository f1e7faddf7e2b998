"""What the learner does when the world is not steady: outages, drift, new campaigns, big orders."""

import numpy as np
import polars as pl
import pytest

from agents.plan import Plan
from agents.settings.features import FeatureSettings
from agents.settings.outage import OutageSettings
from agents.settings.publishing import PublishSettings
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.durations import DAY, HOUR, MINUTE
from bidloop_contract.events.kinds import FeatureNames, Kind
from online_models.settings import ModelSettings
from tests.support.stages import drive
from tests.support.timeline import ORIGIN

NAMES = FeatureNames(categorical=("advertiser",))
ADVERTISER = "features.advertiser"


class Market:
    """Clicks that stand alone, on four campaigns of two advertisers. A fifth of them convert."""

    def __init__(self, clicks=30_000, hours=24):
        self.rng = np.random.default_rng(0)
        self.time = np.sort(self.rng.integers(0, hours * HOUR, clicks))
        self.campaign = self.rng.integers(0, 4, clicks)
        self.rate, self.value = np.full(clicks, 0.2), self.rng.gamma(2, 25, clicks)
        self.delay = self.rng.exponential(20 * MINUTE, clicks).astype(int).clip(max=2 * HOUR)
        self.luck = self.rng.random(clicks)
        self.arrival = self.time + self.delay

    def hold_postbacks(self, start, end, chosen=True):
        self.arrival[chosen & (self.arrival >= start) & (self.arrival < end)] = end

    def learn(self, more_orders=None, model=None, **tables):
        ids = np.arange(len(self.time)).astype(str)
        features = {
            "campaign": self.campaign.astype(str),
            ADVERTISER: (self.campaign % 2).astype(str),
        }
        times = {"time": ORIGIN + self.time, "received": ORIGIN + self.time}
        clicks = pl.DataFrame({"id": ids, **times, **features, "has_features": True})
        times = {"time": ORIGIN + self.time + self.delay, "received": ORIGIN + self.arrival}
        orders = pl.DataFrame({"id": ids, **times, "value": self.value}).filter(
            self.luck < self.rate
        )
        orders = pl.concat([orders, more_orders(orders)]) if more_orders else orders
        tables = {
            "join": JoinSettings(conversion_window="2h", grace="4h", buckets=["15m", "1h"]),
            "features": FeatureSettings(calendar=False, hierarchy=[["campaign", "advertiser"]]),
            "publish": PublishSettings(every="never"),
            "model": ModelSettings(**model or {}),
        } | tables
        plan = Plan.of((Kind.CLICK, Kind.CONVERSION), NAMES, **tables)
        self.run = drive(plan, {Kind.CLICK: clicks, Kind.CONVERSION: orders.sort("received")})
        self.p, self.worth = self.run.predictions["predictions"][:, 1:3].T
        self.outages = self.run.learner.summary()["outages"]
        return self

    def slots_of_campaigns(self):
        known = self.run.learner.funnel.table.vocabulary()
        pairs = [(known["campaign"][str(c)], known["advertiser"][str(c % 2)]) for c in range(4)]
        return np.array(pairs)

    def hourly(self, since, chosen=True):
        hour = self.time // HOUR
        return np.array([self.p[chosen & (hour == h)].mean() for h in range(since, hour[-1] + 1)])


@pytest.fixture(scope="module")
def calm():
    return Market().learn()


def test_a_steady_market_is_calibrated_and_raises_no_alarm(calm):
    assert calm.hourly(8).mean() == pytest.approx(0.2, rel=0.04)
    assert calm.outages == []


@pytest.mark.slow
@pytest.mark.parametrize("advertiser", [None, "1"])
def test_an_outage_and_its_backlog_leave_the_rates_alone(calm, advertiser):
    market = Market()
    chosen = market.campaign % 2 == 1 if advertiser else True
    market.hold_postbacks(12 * HOUR, 15 * HOUR, chosen)
    [outage] = market.learn().outages
    assert outage["segment"] == advertiser
    assert outage["noticed"] - ORIGIN in (12 * HOUR + 15 * MINUTE, 12 * HOUR + 30 * MINUTE)
    assert 15 * HOUR < outage["end"] - ORIGIN <= 16 * HOUR
    np.testing.assert_allclose(market.hourly(12, chosen), calm.hourly(12, chosen), rtol=0.1)
    unguarded = market.learn(outage=OutageSettings(detect=False))
    assert (unguarded.hourly(12, chosen) / calm.hourly(12, chosen)).min() < 0.75


def test_five_quiet_hours_on_a_thin_log_are_no_outage():
    market = Market(clicks=400, hours=72)
    market.hold_postbacks(50 * HOUR, 55 * HOUR)
    assert market.learn().outages == []


def test_postbacks_that_always_come_in_batches_stop_raising_alarms():
    market = Market()
    market.arrival = -(-market.arrival // (2 * HOUR)) * 2 * HOUR
    assert all(outage["noticed"] < ORIGIN + 10 * HOUR for outage in market.learn().outages)
    assert market.hourly(16).mean() == pytest.approx(0.2, rel=0.1)


def test_a_silence_that_lasts_is_believed_in_the_end():
    market = Market()
    market.rate[market.time > 8 * HOUR] = 0
    outages = market.learn(outage=OutageSettings(longest="3h")).outages
    assert ORIGIN + 11 * HOUR < max(outage["end"] for outage in outages) < ORIGIN + 14 * HOUR
    assert market.hourly(23)[0] < 0.06


@pytest.mark.slow
def test_drift_in_one_campaign_brings_a_cut_forward():
    def early_snapshots(market):
        snapshots = market.learn(publish=PublishSettings(every="8h")).run.snapshots
        return [
            (snapshot.time - ORIGIN) // HOUR for snapshot in snapshots if snapshot.cause == "drift"
        ]

    market = Market()
    assert [hour for hour in early_snapshots(market) if hour >= 8] == []
    market.rate[(market.campaign == 2) & (market.time > 18 * HOUR)] = 0.7
    assert min(hour for hour in early_snapshots(market) if hour >= 8) in (18, 19)


def test_a_new_campaign_starts_from_its_advertiser():
    market = Market()
    market.rate[market.campaign % 2 == 1] = 0.05
    launch = (market.time > 20 * HOUR) & (market.campaign >= 2)
    market.campaign[launch] += 2
    first = [market.learn().p[market.campaign == 4][0], market.p[market.campaign == 5][0]]
    assert 0.22 > first[0] > 0.15 > 0.08 > first[1] > 0.04  # the mean of all is 0.125


def test_a_tenth_of_the_negatives_gives_the_same_rate():
    assert Market().learn(model={"keep_negatives": 0.1}).hourly(8).mean() == pytest.approx(
        0.2, rel=0.05
    )


@pytest.mark.parametrize("delay", ["fnw", "es-dfm", "mature", "oracle"])
def test_the_baselines_that_correct_for_delay_find_the_rate(delay):
    assert Market().learn(model={"delay": delay}).hourly(14)[:6].mean() == pytest.approx(
        0.2, rel=0.05
    )


def test_the_naive_baseline_sees_only_quick_conversions():
    market = Market()
    market.arrival[::2] += HOUR
    assert market.learn(model={"delay": "naive"}).hourly(14).mean() == pytest.approx(0.095, rel=0.1)


def test_value_counts_slow_converters_repeat_orders_and_refunds():
    def repeats_and_refunds(orders):
        later = orders.with_columns(pl.col("time", "received") + 1)
        refunds = later[1::10].with_columns(-pl.col("value"))
        return pl.concat([later[::2], refunds])

    market = Market()
    market.value[market.delay > 15 * MINUTE] *= 3
    worth = market.learn(repeats_and_refunds).worth[market.time > 16 * HOUR].mean()
    assert worth == pytest.approx(market.value.mean() * (1 + 0.5 - 0.1), rel=0.05)


def test_one_huge_order_does_not_wreck_the_value(calm):
    market = Market()
    market.value[np.flatnonzero((market.luck < market.rate) & (market.time > DAY // 2))[0]] = 5e7
    np.testing.assert_allclose(market.learn().worth[-14_000:], calm.worth[-14_000:], rtol=0.25)
