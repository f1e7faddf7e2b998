"""What a conversion is worth, with whales, absurd prices, free installs and several currencies."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from agents.plan import Plan
from agents.settings.publishing import PublishSettings
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.durations import HOUR, MINUTE
from bidloop_contract.events.kinds import FeatureNames, Kind
from tests.support.stages import drive
from tests.support.timeline import ORIGIN
from tests.support.traffic import Traffic

NEVER = '[publish]\nevery = "never"'
VALUE, NUMBER = pl.col("value"), pl.int_range(pl.len())
RICH = {"hourly": 3000, "click_rate": 0.4, "conversion_rate": 0.4}


def worth(market, start, step=None, where=True):
    run = market.backtest(NEVER)
    return run.means("value_online", start, market.hours, step or market.hours, where)


def with_orders(market, *changes):
    return replace(market, conversions=market.conversions.with_columns(*changes))


def test_whales_count():
    market = Traffic.of(120, **RICH, spread=2.326)
    assert worth(market, 24)[0] == pytest.approx(market.conversions["value"].mean(), rel=0.1)


def test_one_campaigns_whales_do_not_raise_the_others():
    market = Traffic.of(96, **RICH)
    games = pl.col("campaign").is_in(["campaign-0", "campaign-1"])
    whale = pl.col("id").is_in(market.truth.filter(games)["id"].implode()) & (NUMBER % 50 == 0)
    run = with_orders(market, pl.when(whale).then(1500).otherwise(VALUE).alias("value"))
    run = run.backtest(NEVER)
    assert run.means("value_online", 48, 96, 48, ~games) == pytest.approx(30, rel=0.1)
    assert run.means("value_online", 48, 96, 48, games) == pytest.approx(59.4, rel=0.2)


@pytest.mark.parametrize("place", [0, 900])
def test_one_absurd_order_does_little(place):
    market = Traffic.of(72, hourly=2500, click_rate=0.1)
    market = replace(market, conversions=market.conversions.sort("received"))
    absurd = with_orders(market, VALUE * pl.when(place == NUMBER).then(1e6).otherwise(1))
    np.testing.assert_allclose(worth(absurd, 36, 3), worth(market, 36, 3), rtol=0.05)


def test_prices_that_change_their_unit_for_good_are_no_whales():
    market = Traffic.of(96, hourly=2500, click_rate=0.2, conversion_rate=0.3)
    shop = pl.col("campaign") == "campaign-0"
    own = pl.col("id").is_in(market.truth.filter(shop)["id"].implode()) & (pl.col("time") > 30)
    changed = with_orders(market, VALUE * pl.when(own).then(100).otherwise(1))
    assert worth(changed, 72, where=shop) == pytest.approx(3000, rel=0.25)
    assert worth(changed, 72, where=~shop) == pytest.approx(30, rel=0.1)


@pytest.mark.parametrize("install", [None, 0.0])
def test_installs_that_pay_later_have_a_value(install):
    market = Traffic.of(96, **RICH)
    installs = market.conversions.with_columns(value=pl.lit(install, pl.Float64), event=pl.lit("a"))
    purchases = market.conversions[::10].with_columns(
        pl.col("time", "received") + 1, event=pl.lit("purchase")
    )
    run = replace(market, conversions=pl.concat([installs, purchases])).backtest(NEVER)
    values = run.means("value_online", 6, 96, 6)
    assert values.max() < 3.5
    np.testing.assert_allclose(values[4:], 3, rtol=0.1)
    assert run.summary["metrics"]["settled"]["revenue"]["ratio"] == pytest.approx(1, abs=0.1)


def test_orders_whose_value_is_missing_are_not_free():
    market = Traffic.of(48, **RICH)
    blanks = with_orders(market, pl.when(NUMBER % 3 > 0).then(VALUE))
    assert worth(blanks, 12) == pytest.approx(30, rel=0.04)


def test_amounts_in_a_second_currency_are_not_used_and_that_is_said():
    times = ORIGIN + np.arange(3000) * HOUR // 500
    clicks = pl.DataFrame({"id": times.astype(str), "time": times, "received": times})
    orders = clicks.with_columns(
        pl.col("time", "received") + MINUTE,
        value=pl.when(NUMBER % 3 == 2).then(3000.0).otherwise(20.0),
        currency=pl.when(NUMBER % 3 == 2).then(pl.lit("JPY")).otherwise(pl.lit("EUR")),
    )
    tables = {
        "join": JoinSettings(conversion_window="1h"),
        "publish": PublishSettings(every="never"),
    }
    plan = Plan.of((Kind.CLICK, Kind.CONVERSION), FeatureNames(), **tables)
    frames = {Kind.CLICK: clicks.with_columns(has_features=True), Kind.CONVERSION: orders}
    run = drive(plan, frames, partitions=2, batches=5, restarts=0.5)
    assert run.predictions["predictions"][-1, 2] == pytest.approx(20, rel=0.01)
    [problem] = run.learner.summary()["problems"]
    assert "in JPY, and only those in EUR" in problem
