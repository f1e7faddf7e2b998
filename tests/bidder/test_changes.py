"""Campaigns change on a running bidder, and new ones get their chance."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from bidloop.bidder import MemoryLedger, Request, Route
from tests.support.bidding import DAY, NOON, ask, bidder_of, campaign

WHOLE_VALUE = [Route(first_price=False)]


def spending(ledger):
    return {k.partition("@")[0]: a["spent"] for k, a in ledger.accounts.items() if "spent" in a}


def test_a_bid_in_flight_is_charged_though_its_campaign_is_gone():
    bidder = bidder_of(ledger=(ledger := MemoryLedger()))
    ask(bidder)
    bidder.update([campaign("hats")])
    assert ask(bidder, 1).campaign == "hats"
    bidder.update([])
    assert ask(bidder, 2) is None
    assert [bidder.won(auction, 0.02).campaign for auction in "01"] == ["shoes", "hats"]
    bidder.update([campaign()])
    assert ask(bidder, 3).campaign == "shoes"
    assert spending(ledger) == {"shoes": 0.02, "hats": 0.02}


def test_a_budget_changes_at_once_and_what_was_spent_still_counts():
    bidder = bidder_of(campaign(daily_budget=0.35), lease_share=1)

    def wins(name):
        made = [ask(bidder, (name, n), routes=WHOLE_VALUE) for n in range(20)]
        return sum(bool(bidder.won(bid.id, 0.1)) for bid in made if bid)

    assert wins("first") == 3
    bidder.update(
        [
            campaign(daily_budget=0.35, timezone="Asia/Tokyo"),
            campaign("hats", last_day="1970-01-01"),
        ]
    )
    bidder.budgets.multipliers[0] = 1
    assert wins("same") == 0
    bidder.update([campaign(daily_budget=0.55)])
    bidder.budgets.multipliers[0] = 1
    assert wins("raised") == 2
    bidder.update([campaign(daily_budget=100)])
    bidder.update([campaign(daily_budget=0.4)])
    assert wins("cut") == 0


def test_a_bad_change_leaves_the_campaigns_as_they_were():
    bidder = bidder_of()
    with pytest.raises(ValueError, match="Rename"):
        bidder.update([campaign("a"), campaign("a")])
    assert ask(bidder).campaign == "shoes"


def test_no_request_or_win_is_lost_while_campaigns_change_under_threads():
    many = [campaign(str(n), target_cpa=1 + n) for n in range(90)]
    ledger = MemoryLedger()
    with bidder_of(*many, ledger=ledger, sync_s=0.01, sample=[{}]) as bidder:
        bidder.reindex()

        def trade(name):
            made = [bidder.decide(Request(f"{name}-{n}", {})) for n in range(400)]
            return [bidder.won(bid.id).cost() for bid in made]

        with ThreadPoolExecutor(2) as pool:
            trades = [pool.submit(trade, name) for name in "ab"]
            for turn in range(30):
                bidder.update(many[turn % 7 : 90 - turn % 3])
    costs = [cost for each in trades for cost in each.result()]
    assert sum(spending(ledger).values()) == pytest.approx(sum(costs))


def test_a_campaign_with_half_of_its_neighbours_target_gets_some_bids():
    def bids(**own):
        bidder = bidder_of(campaign("a"), campaign("b"), campaign("new", target_cpa=5, **own))
        made = [ask(bidder, n, at=NOON + n) for n in range(1000)]
        return Counter(bid.campaign for bid in made)["new"]

    assert 20 <= bids() <= 150 and bids(learning_budget=0) == 0


@pytest.mark.parametrize("bidders", [1, 5])
def test_bids_above_a_campaigns_value_cost_no_more_than_its_learning_budget(bidders):
    ledger, own = MemoryLedger(), campaign(daily_budget=100, learning_budget=3)
    fleet, cost = [bidder_of(own, ledger=ledger) for _ in range(bidders)], 0
    for now in range(0, DAY, 20):
        if bid := ask(fleet[now // 20 % bidders], now, at=DAY + now, routes=[Route(floor=0.15)]):
            assert bid.learning and bid.bid > bid.value
            cost += fleet[0].won(bid.id).cost()
    assert 1.5 < cost <= 3
