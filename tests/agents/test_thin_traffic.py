"""On thin traffic the learner works in long periods, which cost less and guard as well."""

from unittest.mock import patch

import numpy as np
import pytest

from agents.learner import periods
from agents.learner.stage import Learner
from bidloop_contract.durations import MINUTE
from tests.support.stages import drive
from tests.support.traffic import Traffic

NEVER = '[publish]\nevery = "never"\n'
HOURS, START = 24 * 20, 24 * 15 + 3.3


@pytest.fixture(scope="module")
def market():
    rates = {"click_rate": 0.025, "conversion_rate": 0.5}
    return Traffic.of(HOURS, hourly=100, swing=0.4, delay=10.0, window="3d", **rates)


@pytest.fixture(scope="module")
def calm(market):
    return market.backtest(NEVER)


def steps_and_run(market):
    with patch.object(Learner, "_handle", autospec=True, side_effect=Learner._handle) as handle:
        run = market.backtest(NEVER)
    return handle.call_count, run


def test_long_periods_save_steps_and_cost_no_accuracy(market):
    few, ours = steps_and_run(market)
    with patch.object(periods, "_LONGEST", 15 * MINUTE):
        many, theirs = steps_and_run(market)
    assert few < many / 4 and ours.alarms == []
    for head in ("click", "conversion"):
        losses = [run.summary["metrics"][head]["log_loss"] for run in (ours, theirs)]
        assert losses[0] < 1.001 * losses[1]


def test_ten_times_the_calendar_takes_less_than_twice_the_steps():
    steps = [
        steps_and_run(Traffic.of(24 * days, hourly=1000 / days, click_rate=0.02))[0]
        for days in (20, 200)
    ]
    assert steps[1] < 2 * steps[0]


@pytest.mark.parametrize(
    ("accident", "arguments", "alarm"),
    [
        ("lost", ("clicks", START, 24, 1), ("clicks", "went missing")),
        ("lost", ("conversions", START, 36, 1), ("conversions", "went missing")),
        ("stalled", ("conversions", START, 30), ("conversions", "came late")),
        ("flooded", (START, 2, 3000), ("clicks", "surged")),
        ("flooded", (START, 12, 600), ("clicks", "surged")),
    ],
)
def test_an_accident_is_still_kept_out(market, calm, accident, arguments, alarm):
    run = getattr(market, accident)(*arguments).backtest(NEVER)
    assert [(own["feed"], own["cause"], own["believed"]) for own in run.alarms] == [(*alarm, False)]
    for rate, most in (("p_click_online", 0.1), ("p_conversion_online", 0.1)):
        ratios = run.means(rate, START, HOURS, 12) / calm.means(rate, START, HOURS, 12)
        assert np.abs(ratios - 1).max() < most


def test_batches_and_restarts_within_long_periods_change_nothing(market):
    plan, frames = market.flooded(START, 2, 1000).lost("conversions", START - 99, 36, 1).staged()
    whole, cut = drive(plan, frames), drive(plan, frames, partitions=2, batches=50, restarts=0.4)
    assert len(whole.learner.summary()["outages"]) >= 2
    assert cut.learner.summary() == whole.learner.summary()
    assert cut.learner.weights_sha256() == whole.learner.weights_sha256()
    watches = [run.learner._guard._roster.watches for run in (whole, cut)]
    assert np.array_equal(*watches)
