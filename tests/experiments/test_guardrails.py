"""The canary's tally, and what is ruled from it."""

import numpy as np
import pytest

from agents.learner.canary_tally import SUMS, CanaryTally
from agents.publisher.guardrails import rate_ratio, rule
from agents.settings.experiments import CanarySettings
from benchmarks.experiments import canary_endings
from bidloop_contract.durations import HOUR, MINUTE
from streams.columns import pack_tree, unpack_tree
from tests.support.timeline import at, click, conversion, impression, join, moment, plan_of


def arm(impressions, clicks, conversions, price=1.0, order=20.0):
    spend, revenue = impressions * price, conversions * order
    sums = impressions, impressions, spend, spend * price, clicks, conversions, conversions
    return dict(zip(SUMS, (*sums, revenue, revenue * order), strict=True))


def ruled(canary, ran_for=HOUR, converts=True, **settings):
    tally = canary and {"canary": canary, "control": arm(9e6, 90_000, 18_000)}
    settings = CanarySettings(share=0.1, **settings)
    return rule(tally, 0.1, settings, converts=converts, ran_for=ran_for)


@pytest.mark.parametrize(
    ("canary", "promote", "guardrail"),
    [
        (arm(1e6, 10_000, 2000), True, "revenue per cost is 1.00"),
        (arm(1e6, 8000, 2400), True, "revenue per cost is 1.20"),
        (arm(1e6, 10_000, 1800), None, "revenue per cost is 0.90"),
        (arm(1e6, 10_000, 2000, price=1.3), False, "revenue per cost is 0.77"),
        (arm(1e6, 10_000, 2000, order=15), False, "revenue per cost is 0.75"),
        (arm(1e6, 5000, 2000), False, "clicks per cost is 0.50"),
        (arm(5e5, 10_000, 2000), False, "delivery is 0.50"),
        (arm(0, 0, 0), False, "delivery is 0.00"),
    ],
)
def test_a_canary_is_ruled_by_what_it_earns_for_its_cost(canary, promote, guardrail):
    ruling = ruled(canary)
    assert (ruling.promote, ruling.reason[: len(guardrail)]) == (promote, guardrail)


def test_harm_ends_a_trial_at_once_and_success_only_after_the_shortest_time():
    assert ruled(arm(1e6, 10_000, 500), ran_for=0).promote is False
    assert ruled(arm(1e6, 10_000, 2000), ran_for=14 * MINUTE).promote is None


def test_at_the_end_a_doubtful_canary_goes_back_and_one_without_traffic_goes_as_configured():
    assert ruled(arm(1e6, 10_000, 1760)).promote is None
    assert ruled(arm(1e6, 10_000, 1760), ran_for=2 * HOUR).promote is False
    assert ruled(None).promote is None
    assert ruled(None, ran_for=2 * HOUR).promote is True
    assert ruled(None, ran_for=2 * HOUR, undecided="roll back").promote is False


def test_clicks_alone_promote_only_where_there_are_no_conversions_to_wait_for():
    tally = {"canary": arm(1e6, 10_000, 0), "control": arm(9e6, 90_000, 0)}
    rulings = [rule(tally, 0.1, CanarySettings(), converts=c, ran_for=HOUR) for c in (True, False)]
    assert [ruling.promote for ruling in rulings] == [None, True]


def test_the_bounds_hold_at_every_look():
    counts = np.random.default_rng(0).poisson([1.4, 20], (60, 30, 2)).cumsum(axis=1)
    bounds = [[rate_ratio(*look, 0.1) for look in trial] for trial in counts.tolist()]
    assert sum(any(not b.low < 0.7 < b.high for b in trial) for trial in bounds) <= 1
    assert np.median([trial[-1].high / trial[-1].low for trial in bounds]) < 4


def test_simulated_trials_keep_the_sound_and_stop_the_harmful():
    assert canary_endings(15, worth=1, conversions=50_000)[0] == 0
    assert canary_endings(15, worth=0.5, conversions=5000)[0] == 1


def test_outcomes_count_for_the_arm_of_their_impression_across_a_restart():
    rows, _ = join(
        at("0s", impression("a", canary=7, version=7, price=2.0)),
        at("1s", impression("b", canary=7, version=6, price=3.0)),
        at("2s", impression("c", canary=7, version=7)),
        at("3s", impression("unmarked", price=5.0)),
        at("20s", click("a")),
        at("21s", click("b")),
        at("22s", click("unmarked")),
        at("23s", click("alone", site="news", canary=7, version=6, price=1.0)),
        at("30h", conversion("a", value=12.5)),
        at("31h", conversion("alone")),
        at("32h", conversion("unmarked", value=99.0)),
        until="2d",
    )
    whole, stepwise = CanaryTally(plan_of()), CanaryTally(plan_of())
    whole.add(rows, moment("2d"))
    for row in range(len(rows)):
        state, stepwise = unpack_tree(pack_tree(stepwise.state())), CanaryTally(plan_of())
        stepwise.restore(state)
        stepwise.add(rows[row : row + 1], int(rows.due[row]))
    assert whole.summary() == stepwise.summary()
    assert whole.summary() == {
        "7": {
            "since": moment("0s"),
            "canary": dict(zip(SUMS, [2, 1, 2, 4, 1, 1, 1, 12.5, 156.25], strict=True)),
            "control": dict(zip(SUMS, [2, 2, 4, 10, 2, 1, 0, 0, 0], strict=True)),
        }
    }


def test_only_the_latest_trials_are_kept():
    tally = CanaryTally(plan_of())
    events = [at(f"{n}s", impression(str(n), canary=n, version=n)) for n in range(1, 10)]
    rows, _ = join(*events, until="1m")
    for row in range(len(rows)):
        tally.add(rows[row : row + 1], int(rows.due[row]))
    assert list(tally.summary()) == ["6", "7", "8", "9"]
