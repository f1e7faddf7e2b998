"""A budget holds whether or not the exchange's notices arrive."""

from dataclasses import replace

import numpy as np
import pytest

from bidloop.bidder import MemoryLedger, Request, Route, Shader
from bidloop.bidder.budgeting.backlog import add_to, take_until
from tests.support.bidding import DAY, NOON, ask, bidder_of, campaign
from tests.support.fleet import BROKEN, DEAR, HEALTHY, run_day


def check(name, day):
    assert (0.97 if name in HEALTHY else 0.05) <= day.billed <= 1.03
    assert day.logged == dict.fromkeys(day.told, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*HEALTHY, *BROKEN])
def test_the_exchange_bills_no_more_than_the_budget(name):
    check(name, run_day((HEALTHY | BROKEN)[name]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["Each an hour late", "An hour late from noon", "Lost for 4 hours, the last one retried"],
)
def test_the_same_where_higher_bids_win_far_more_often(name):
    check(name, run_day(replace(BROKEN[name], **DEAR)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Each comes twice", "They stop at noon"])
def test_the_same_for_processes_on_valkey_while_both_are_killed(name, valkey):
    accidents = {"kills": (2, 7, 13, 20), "ledger_away": (9, 10), "requests": 3000, "price": 0.01}
    check(name, run_day(replace((HEALTHY | BROKEN)[name], **accidents), valkey=valkey))


def test_a_backlog_stays_small_and_lets_no_bid_go_early():
    backlog, taken = {}, 0
    for second in range(1, 3601):
        add_to(backlog, second, 1.0)
    assert len(backlog) <= 16
    for until in range(0, 3601, 60):
        taken += take_until(backlog, until)
        assert until - 600 < taken <= until
    assert taken == 3600


def test_without_notices_it_slows_down_and_says_why(caplog):
    day = run_day(BROKEN["They stop at noon"])
    assert day.bids_by_hour[13] < day.bids_by_hour[11] / 4
    assert sum(day.bids_by_hour[hour] for hour in range(20, 24)) < day.bids_by_hour[11] / 4
    for bidder in day.bidders:
        assert bidder.outcomes["no notices"] > 500 and 'route "x"' in bidder.problem
    assert "Win notices do not come" in caplog.text


class Lessons(Shader):
    def __init__(self):
        super().__init__()
        self.told = []

    def learn(self, context, bid, won, minimum_to_win=None):
        self.told.append(won)


def test_the_shader_learns_late_wins_at_other_bidders_as_wins_and_silence_as_loss():
    ledger, shader = MemoryLedger(), Lessons()
    bidder, other = bidder_of(ledger=ledger, shader=shader), bidder_of(ledger=ledger)
    for number in range(1000):
        assert ask(bidder, number, at=NOON + 10 * number)
        other.sync(NOON + 10 * number)
        if number >= 90 and number % 3 == 0:
            assert other.won(str(number - 90))
    told = shader.told[shader.told.index(True) :]
    assert len(told) > 600 and len(shader.told) - len(told) < 3
    assert told == [number % 3 == 0 for number in range(len(told))]


@pytest.mark.slow
def test_it_needs_no_loss_notices_however_many_bids_are_open():
    bidder = bidder_of(campaign(daily_budget=1e9))
    assert all(ask(bidder, n, at=NOON + n / 5000) for n in range(110_000))
    assert bidder.won("0")


def day_with_reports(report):
    """One notice in five never comes, which only the exchange's report can show."""
    bidder, rng, bills = bidder_of(campaign(daily_budget=20)), np.random.default_rng(0), []
    for now in range(0, DAY, 30):
        if report and now > 3600 and now % 3600 == 600:
            until = now - 1500
            bidder.correct("shoes", sum(cost for at, cost in bills if at < until), DAY + until)
        bid = ask(bidder, now, at=DAY + now)
        if bid and bid.bid > rng.lognormal(np.log(0.02), 0.5):
            bills.append((now, bid.bid))
            if rng.random() > 0.2:
                bidder.won(bid.id)
    return sum(cost for _, cost in bills) / 20


def test_the_exchanges_report_corrects_what_no_notice_told():
    assert day_with_reports(False) > 1.15
    assert day_with_reports(True) == pytest.approx(1, abs=0.03)


def test_a_report_counts_once_frees_what_was_set_aside_and_names_its_route():
    bidder = bidder_of(campaign(daily_budget=100))
    for number, name in enumerate("aab"):
        ask(bidder, number, routes=[Route(name, first_price=False)])
    bidder.sync(NOON + 100)
    lease = bidder.budgets.pacers[0]
    assert lease.unheard == pytest.approx(0.3)
    with pytest.raises(ValueError, match=r"one of \['a', 'b'\]"):
        bidder.correct("shoes", 0.1)
    for _ in range(2):
        bidder.correct("shoes", 0.1, route="a")
    bidder.sync(NOON + 102)
    assert (lease.spent, lease.unheard) == pytest.approx((0.1, 0.1))
    assert bidder.won("0")
    bidder.sync(NOON + 200)
    assert lease.spent == pytest.approx(0.1)


def test_a_report_that_ends_within_an_hour_hands_nothing_back_on_a_guess():
    bidder = bidder_of()
    bidder.sync(NOON)
    bidder.correct("shoes", 0)
    for number, second in enumerate([10, *range(3000, 3009)]):
        bidder.won(ask(bidder, number, at=NOON + second, routes=[Route("adx")]).id, 0.01)
    for _ in range(2):
        bidder.correct("shoes", 0.01, until=NOON + 1800)
    bidder.sync(NOON + 3600)
    assert bidder.budgets.pacers[0].spent == pytest.approx(0.1)


def test_a_bid_that_may_take_an_hour_holds_up_no_other_lesson():
    bidder = bidder_of(shader=(shader := Lessons()))
    bidder.decide(Request("slow", {}, time=NOON, wait_s=3600))
    for number in range(50):
        bidder.won(ask(bidder, number, at=NOON + 5 * number).id)
    assert shader.told == [True] * 50


def test_silence_frees_a_view_only_once_a_later_notice_has_come():
    bidder = bidder_of(campaign(frequency_cap=1))
    bidder.won(ask(bidder, "first", "bob").id)
    made = [ask(bidder, n, "ann", at=NOON + 100 * n) for n in (1, 2, 3)]
    assert list(map(bool, made)) == [True, False, False]
    bidder.won(ask(bidder, "later", "cyd", at=NOON + 300).id)
    assert ask(bidder, 4, "ann", at=NOON + 400)


def test_an_earlier_bids_late_notice_frees_no_view():
    bidder = bidder_of(campaign(frequency_cap=1))
    for n in range(300):  # the route is known to be prompt
        bidder.won(ask(bidder, f"prompt-{n}", f"user-{n}", at=NOON + n / 100).id)
    early = ask(bidder, "early", "bob", at=NOON + 50)
    assert ask(bidder, 1, "ann", at=NOON + 100) and not ask(bidder, 2, "ann", at=NOON + 300)
    bidder.won(early.id)
    assert not ask(bidder, 3, "ann", at=NOON + 400)


def test_one_unaffordable_request_takes_no_money_from_the_other_bidders():
    ledger = MemoryLedger()
    bidder, other = (bidder_of(campaign(daily_budget=500), ledger=ledger) for _ in range(2))
    assert bidder.decide(Request("crowd", {}, time=NOON, quantity=1e300)) is None
    for second in range(2, 14, 2):
        bidder.sync(NOON + second)
    assert ask(other, 1, at=NOON + 12) and ask(bidder, 2, at=NOON + 12)


def test_a_win_is_charged_whatever_types_its_request_had():
    bidder = bidder_of()
    made = bidder.decide(Request("a", {}, 123, [Route(7, first_price=1)], NOON, consent=1, test=0))
    assert bidder.won("a") == made
