from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from bidloop.config import load_config
from bidloop.simulator.auctions import POLICIES, Market, MarketSettings, Policy, run_policy
from bidloop.simulator.auctions.events import write_logs
from bidloop.simulator.auctions.visits import visits_by_hour
from bidloop_contract.events.kinds import Kind
from streams.files import open_logs

SMALL = MarketSettings(days=3, visits_a_day=400, lot=100, slots=2, conversion_days=1, target_cpa=8)


@pytest.fixture(scope="module")
def traded():
    market, hours = Market(replace(SMALL, anyway=(0, 0, 0.5, 1)), seed=3), []
    return market, run_policy(market, POLICIES["oracle"], hours.append), hours


def whole(hours, kind):
    return pl.concat([hour.frames[kind] for hour in hours])


@pytest.mark.slow
def test_the_logs_bear_out_the_true_totals_and_arrive_in_their_hour(traded):
    _, trading, hours = traded
    shown = whole(hours, Kind.IMPRESSION)
    assert shown["price"].sum() == pytest.approx(trading.spend.sum(), rel=0.01)
    early = shown.filter(pl.col("time") <= hours[47].until)
    orders, expected = (
        whole(hours, Kind.CONVERSION).join(early, "id"),
        trading.conversions[:2].sum(),
    )
    assert len(orders) == pytest.approx(expected, abs=3.5 * np.sqrt(expected))
    assert orders["value"].sum() == pytest.approx(trading.revenue[:2].sum(), rel=0.25)
    for hour in hours:
        for frame in hour.frames.values():
            assert frame["received"].is_between(hour.until - 3600e6, hour.until).all()


@pytest.mark.slow
def test_in_an_app_market_each_campaign_is_paid_in_its_own_goal(tmp_path):
    settings = replace(SMALL, slots=3, payers=0.2, view_through=1 / 3)
    market, hours = Market(settings, seed=3), []
    trading = run_policy(market, POLICIES["oracle"], hours.append)
    early = whole(hours, Kind.IMPRESSION).filter(pl.col("time") <= hours[23].until)
    events = whole(hours, Kind.CONVERSION).join(early, "id")
    assert [c.goal for c in market.campaigns[:3]] == ["install", "purchase", "purchase"]
    for campaign, expected in zip(market.campaigns[:3], trading.conversions[0], strict=False):
        came = len(events.filter(campaign=campaign.name, event=campaign.goal))
        assert came == pytest.approx(expected, abs=3.5 * np.sqrt(expected)) and came > 0
    installs = events.filter(event="install")
    unclicked = installs.join(whole(hours, Kind.CLICK), "id", how="anti")
    assert 0.1 < len(unclicked) / len(installs) < 0.6
    assert list(load_config(write_logs(market, hours, tmp_path)).goals) == ["install", "purchase"]


def test_budgets_and_frequency_caps_hold(traded):
    market, trading, hours = traded
    spent = trading.spend.sum(axis=1) / market.campaigns[0].daily_budget / SMALL.slots
    assert ((spent > 0.95) & (spent <= 1)).all()
    visits = whole(hours, Kind.IMPRESSION).filter(pl.col("id").str.ends_with("-0"))
    assert visits.group_by("user", "campaign", pl.col("time") // 86_400e6).len()["len"].max() == 2


def test_some_orders_come_anyway_and_the_logs_can_be_read_back(traded, tmp_path):
    market, trading, hours = traded
    assert whole(hours, Kind.CONVERSION)["id"].null_count() > 0
    assert 0 < sum(trading.incremental.values()) < 0.95 * trading.revenue.sum()
    config = load_config(write_logs(market, hours, tmp_path / "logs"))
    assert [c.name for c in config.campaigns] == [c.name for c in market.campaigns]
    read = sum(len(piece.frames.get(Kind.IMPRESSION, ())) for piece in open_logs(config, tmp_path))
    assert read == len(whole(hours, Kind.IMPRESSION))


def test_traffic_swings_threefold_and_a_seed_decides_it():
    market = Market(replace(SMALL, days=1, visits_a_day=6000), seed=0)
    counts = [len(visits) for visits in visits_by_hour(market)]
    assert sum(counts[19:22]) / sum(counts[7:10]) == pytest.approx(3, rel=0.2)
    assert next(visits_by_hour(market)) == next(visits_by_hour(Market(market.settings, seed=0)))


@pytest.mark.slow
@pytest.mark.long
def test_learning_from_its_own_wins_beats_bidding_on_clicks_and_trails_the_oracle():
    market = Market(replace(SMALL, lot=400), seed=1)

    def cpa(forecast):
        trading = run_policy(market, Policy(forecast, crosses=True, every="8h"))
        return trading.spend[1:].sum() / trading.conversions[1:].sum()

    by_clicks = cpa("click rate")
    assert cpa("oracle") < cpa("bidloop") < 0.9 * by_clicks
    assert cpa("daily LR") < by_clicks
