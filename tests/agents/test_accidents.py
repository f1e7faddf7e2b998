"""Accidents upstream leave the predictions alone, and real changes do not."""

import numpy as np
import polars as pl
import pytest

from agents.learner import guard
from agents.learner.stage import Learner
from bidloop_contract.durations import HOUR
from streams.examples import ExampleBatch, Examples
from tests.support.stages import drive
from tests.support.traffic import SLOW, Traffic

NEVER = '[publish]\nevery = "never"\n'
UNGUARDED = f"{NEVER}[outage]\ndetect = false"
RATES = "p_click_online", "p_conversion_online"
START = 40.3


@pytest.fixture(scope="module")
def market():
    return Traffic.of(76, hourly=3000, click_rate=0.1, conversion_rate=0.2, swing=0.4)


@pytest.fixture(scope="module")
def calm(market):
    return market.backtest(NEVER)


def furthest(run, calm):
    ratios = [run.means(rate, START, 76, 3) / calm.means(rate, START, 76, 3) for rate in RATES]
    return np.abs(np.concatenate(ratios) - 1).max()


def told(run):
    return [(a["feed"], a["segment"], a["cause"], a["believed"]) for a in run.alarms]


def test_a_calm_market_raises_no_alarm(calm):
    assert calm.alarms == []


@pytest.mark.parametrize(
    ("accident", "arguments", "alarm"),
    [
        ("delayed", ("clicks", START, 8, 1.2), ("clicks", None, "came late")),
        ("stalled", ("clicks", START, 4), ("clicks", None, "came late")),
        ("lost", ("clicks", START, 4, 0.6), ("clicks", None, "went missing")),
        ("lost", ("conversions", START, 12, 0.85), ("conversions", None, "went missing")),
        ("stalled", ("conversions", START, 8), ("conversions", None, "came late")),
        ("resent", (START, 3, 9), ("clicks", None, "went missing")),
        ("flooded", (START, 3, 4000), ("clicks", "site-3", "surged")),
        ("flooded", (START, 1, 4000, "gone-again"), ("clicks", "gone-again", "surged")),
    ],
)
def test_an_accident_is_named_and_teaches_nothing(market, calm, accident, arguments, alarm):
    spoiled = getattr(market, accident)(*arguments)
    run = spoiled.backtest(NEVER)
    assert told(run) == [(*alarm, False)]
    assert run.alarms[0]["end"] is not None
    assert furthest(run, calm) < 0.1 < furthest(spoiled.backtest(UNGUARDED), calm)


@pytest.mark.parametrize(
    ("accident", "arguments"),
    [
        ("resent", (START, 6, 0.25)),
        ("skewed", ("clicks", START, 24, 2)),
        ("skewed", ("clicks", START, 24, -5)),
    ],
)
def test_the_join_puts_repeats_and_wrong_clocks_right(market, calm, accident, arguments):
    run = getattr(market, accident)(*arguments).backtest(NEVER)
    assert run.summary["weights_sha256"] == calm.summary["weights_sha256"]


def test_one_broken_advertiser_does_not_hide_an_outage_of_all(market):
    broken = market.lost("conversions", START, 50, 1, pl.col("campaign") == "campaign-2")
    run = broken.lost("conversions", 60, 5, 1).backtest(NEVER)
    assert [alarm["segment"] for alarm in run.alarms] == ["campaign-2", None]
    assert [alarm["end"] is None for alarm in run.alarms] == [True, False]


def test_bots_that_come_every_day_do_not_become_a_habit():
    market = Traffic.of(140, hourly=1500, click_rate=0.1)
    for day in range(1, 6):
        market = market.flooded(24 * day + 5, 1, 1000)
    assert told(market.backtest(NEVER)) == [("clicks", "site-3", "surged", False)] * 5


def test_a_sender_that_turns_to_nightly_uploads_soon_raises_no_more_alarms():
    market = Traffic.of(240, hourly=1000, click_rate=0.2, conversion_rate=0.2)
    run = market.batched(24, start=48).backtest(NEVER)
    assert told(run) == [("conversions", None, "came late", believed) for believed in (False, True)]
    np.testing.assert_allclose(run.means(RATES[1], 120, 240, 24), 0.2, rtol=0.15)


@pytest.mark.parametrize("head", ["p_click", "p_conversion"])
@pytest.mark.parametrize(("share", "hours"), [(0.3, 12), (0.5, 24)])
def test_a_fall_that_lasts_is_followed(market, head, share, hours):
    run, stretch = market.fallen(head, START, share).backtest(NEVER), (START + hours, 76, 3)
    assert run.means(f"{head}_online", *stretch)[0] == pytest.approx(
        run.means(head, *stretch)[0], rel=0.1 if head == "p_click" else 0.15
    )


def test_clicks_that_stay_late_are_learned_in_the_end(market, calm):
    run = market.delayed("clicks", 30, 50, 0.5).backtest(f'{NEVER}[outage]\nlongest = "10h"')
    assert told(run) == [("clicks", None, "came late", True)]
    late, in_time = (each.means(RATES[0], 60, 76, 16) for each in (run, calm))
    assert late == pytest.approx(in_time, rel=0.08)


def test_the_end_of_a_loss_that_was_believed_is_believed_at_once(market, calm):
    run = market.lost("clicks", 30, 20, 0.9).backtest(f'{NEVER}[outage]\nlongest = "12h"')
    assert told(run) == [("clicks", None, "went missing", True)]
    after, usual = (each.means(RATES[0], 52, 55, 3) for each in (run, calm))
    assert after == pytest.approx(usual, rel=0.1)


@pytest.mark.slow
def test_what_bidders_are_served_stays_right_through_bots(market):
    run = market.flooded(START, 1, 20_000).backtest()
    for head in ("p_click", "p_conversion"):
        np.testing.assert_allclose(run.over_truth(head, START, 76, 6), 1, atol=0.1)


@pytest.mark.slow
def test_accidents_end_alike_in_any_batches_and_through_restarts(monkeypatch):
    monkeypatch.setattr(guard, "MAX_HELD", 300)
    market = Traffic.of(48, hourly=600, click_rate=0.2, conversion_rate=0.3)
    market = market.flooded(8, 1, 500, "new").stalled("clicks", 12, 2).fallen("p_click", 20, 0.5)
    market = market.lost("conversions", 16, 3, 1)
    plan, frames = market.staged()
    whole, parts = drive(plan, frames), drive(plan, frames, partitions=2, batches=60, restarts=0.4)
    alarms = whole.learner.summary()["outages"]
    assert {alarm["cause"] for alarm in alarms} == {"surged", "came late", "went missing"}
    assert any(alarm["believed"] for alarm in alarms)
    assert parts.learner.summary()["outages"] == alarms
    assert parts.learner.weights_sha256() == whole.learner.weights_sha256()
    assert [snapshot.to_bytes() for snapshot in parts.snapshots] == [
        snapshot.to_bytes() for snapshot in whole.snapshots
    ]


def test_switching_the_guard_off_ends_its_alarm_and_learns_what_it_held():
    plan, frames = Traffic.of(12, hourly=600, click_rate=0.2).lost("clicks", 8, 9, 1).staged()
    guarded = drive(plan, frames).learner
    assert [alarm["end"] for alarm in guarded.summary()["outages"]] == [None]
    learner = Learner.from_bytes(plan.tuned({"outage": {"detect": False}}), guarded.to_bytes())
    blank = plan.joining.no_examples.arrays()
    row = Examples(**{name: np.zeros((1, *a.shape[1:]), a.dtype) for name, a in blank.items()})
    row.due[:] = guarded.clock + 1  # the learner's grid moves on only with events
    learner.repartition(1)
    learner.push(ExampleBatch(0, 0, guarded.clock + HOUR, row))
    list(learner.advance())
    assert [alarm["believed"] for alarm in learner.summary()["outages"]] == [True]
    before, after = (each.funnel.teacher().heads["p_click"].bias for each in (guarded, learner))
    assert after < before - 0.1


def test_an_empty_first_bucket_does_not_inflate_the_guesses():
    def delays(rng, count):
        return np.where(rng.random(count) < 0.35, 0.9, rng.weibull(0.6, count).clip(0, 3) * 50 + 1)

    market = Traffic.of(96, **SLOW | {"delay": delays, "conversion_rate": 0.33, "window": "30d"})
    run = market.backtest(NEVER)
    ratios = run.means(RATES[1], 24, 96, 6) / run.means("p_conversion", 24, 96, 6)
    assert ratios == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("delay", "low", "high"), [(40.0, 0.75, 1.25), (1.0, 0.85, 1.15)])
def test_a_new_service_guesses_at_the_buckets_that_are_open(delay, low, high):
    run = Traffic.of(96, **SLOW | {"delay": delay}).backtest(NEVER)
    ratios = run.means(RATES[1], 6, 96, 6) / run.means("p_conversion", 6, 96, 6)
    assert ratios.max() < high
    assert ratios[3:].min() > low
