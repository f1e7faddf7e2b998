from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pytest

from bidloop.bidder import (
    Campaign,
    MemoryLedger,
    Model,
    Request,
    Route,
    SqliteLedger,
)
from bidloop.bidder.budgeting.account import BudgetAccount
from bidloop.bidder.selection.creatives import propensities
from tests.support.bidding import DAY, NOON, Rates, ask, bidder_of, campaign
from tests.support.kafka import wait_for


def test_the_campaign_that_is_worth_most_at_its_goal_bids_and_not_the_most_clicked():
    bait = campaign("bait", features={"p_click": 0.3, "p_conversion": 0.01})
    by_cpa, by_roas = campaign("cpa", target_cpa=10), campaign("roas", target_roas=4)
    decision = ask(bidder_of(bait, by_cpa, by_roas))
    assert (decision.campaign, decision.value) == ("roas", pytest.approx(0.01 * 50 / 4))
    assert 0 < decision.bid < decision.value
    decision = ask(bidder_of(bait, by_cpa, by_roas), value=20, site="a")
    assert (decision.campaign, decision.value) == ("cpa", pytest.approx(0.1))
    assert decision.features == {"value": 20, "site": "a", "campaign": "cpa"}


@pytest.mark.parametrize("ratio", [1, 2])
def test_however_much_budget_is_left_no_bid_costs_more_than_its_value_allows(ratio):
    bidder, routes = bidder_of(campaign(max_bid_ratio=ratio, learning_budget=0)), [Route(fee=0.25)]
    costs = []
    for number in range(200):
        costs.append(ask(bidder, number, at=NOON + 60 * number, routes=routes).cost())
        bidder.lost(str(number))
    assert max(costs) == pytest.approx(0.1 * ratio)
    assert ask(bidder, "dear", at=NOON + 12_000, routes=[Route(floor=0.101 * ratio)]) is None
    assert bidder.outcomes == {"bid": 200, "under the floor": 1}


@pytest.mark.parametrize(
    ("features", "bids"),
    [
        ({"country": "nzl", "tags": ["news", "sport"], "size": 300}, True),
        ({"country": "aus", "tags": "sport", "size": 300.0}, True),
        ({"country": "usa", "tags": ["news", "sport"], "size": 300}, False),
        ({"tags": ["news", "sport"], "size": 300}, False),
        ({"country": "nzl", "tags": ["sport", "war"], "size": 300}, False),
    ],
)
def test_targeting_needs_a_match_in_each_field_and_no_excluded_value(features, bids):
    wanted = {"country": ["nzl", "aus"], "tags": ["news", "sport"], "size": [300]}
    bidder = bidder_of(campaign(targeting=wanted, exclude={"tags": ["war"]}))
    assert (ask(bidder, **features) is not None) == bids


def test_a_seller_can_block_an_advertiser():
    bidder = bidder_of(campaign(advertiser="a.example"), campaign("other", target_cpa=1))
    assert bidder.decide(Request("1", {}, time=NOON, blocked=["a.example"])).campaign == "other"


def test_the_frequency_cap_counts_open_bids_and_wins_but_not_losses():
    bidder = bidder_of(campaign(frequency_cap=2))
    assert [bool(ask(bidder, number, "ann")) for number in range(3)] == [True, True, False]
    bidder.won("0"), bidder.lost("1")
    assert [bool(ask(bidder, number, "ann")) for number in (3, 4)] == [True, False]
    assert ask(bidder, 5, "bob") and not ask(bidder, 6, None)
    assert ask(bidder, 7, "ann", at=NOON + 61), "bid 3 was never heard of again"
    assert [bool(ask(bidder, n, "ann", at=NOON + DAY)) for n in (8, 9, 10)] == [True, True, False]


class History:
    def __init__(self, user=None):
        self.user = user

    def get(self, user):
        return History(user)

    def features(self, ad, request, now_s):
        return {"p_click": 0.5} if (self.user, ad["campaign"]) == ("fan", "usual") else {}

    def has(self, label):
        return label == "buyers" and self.user in ("buyer", "weary", "fan")

    def views_today(self, campaign, now_s):
        return 3 * (self.user == "weary")


def test_profiles_give_audiences_features_and_views_from_other_bidders():
    buyers = campaign("buyers", target_cpa=20, audience="buyers", frequency_cap=3)
    bidder = bidder_of(buyers, campaign("usual"), profiles=History())
    chosen = {user: ask(bidder, user, user) for user in ("buyer", "weary", "fan", "stranger")}
    assert [d.campaign for d in chosen.values()] == ["buyers", "usual", "usual", "usual"]
    assert chosen["fan"].features["p_click"] == chosen["fan"].scores["p_click"] == 0.5


def test_creatives_are_shown_as_often_as_their_logged_propensity_at_one_bid():
    bidder = bidder_of(campaign(creatives=["a", "b", "c"]), model=Rates(b=0.7, c=0.4))
    decisions = [ask(bidder, number, options={"reserve": False}) for number in range(2000)]
    stated = {d.creative: d.propensity for d in decisions}
    assert sum(stated.values()) == pytest.approx(1) and stated["a"] > stated["b"] > stated["c"]
    for creative, count in Counter(d.creative for d in decisions).items():
        assert count == pytest.approx(2000 * stated[creative], abs=3.5 * np.sqrt(count))
    assert len({d.bid for d in decisions}) == 1


def test_propensities_are_the_chances_of_being_best():
    worth, evidence = np.array([1.0, 0.9, 0.6, 0.0]), np.array([200, 20, 0, 0])
    noise = np.random.default_rng(0).normal(size=(100_000, 4)) / np.sqrt(4 + evidence)
    sampled = np.bincount((worth * np.exp(noise)).argmax(axis=1), minlength=4) / 100_000
    assert propensities(worth, evidence) == pytest.approx(sampled, abs=0.035)
    assert propensities(worth, evidence)[3] == 0


def test_exploration_shrinks_with_evidence_which_outlives_the_bidder():
    ledger, own, model = MemoryLedger(), campaign(creatives=["a", "b"]), Rates(b=0.6)

    def chance_of_the_worse(bidder, number):
        decision = ask(bidder, number, at=NOON + 3 * number, p_click=0.9, p_conversion=0.9)
        bidder.won(decision.id)
        return decision.propensity if decision.creative == "b" else 1 - decision.propensity

    first = bidder_of(own, model=model, ledger=ledger)
    chances = [chance_of_the_worse(first, number) for number in range(400)]
    assert chances[0] > 0.2 and 0.01 <= chances[-1] < 0.06
    second = bidder_of(own, model=model, ledger=ledger)
    assert [chance_of_the_worse(second, number) for number in (400, 401)][1] < 0.06


def test_of_several_routes_it_learns_the_best_after_fees():
    routes = [Route("dear", fee=0.6), Route("skims"), Route("fair", fee=0.1), Route("x", floor=9)]
    bidder, taken = bidder_of(sync_s=1e6), []
    for number, price in enumerate(0.03 * np.random.default_rng(0).lognormal(0, 0.3, 1500)):
        decision = ask(bidder, number, routes=routes)
        reaching = decision.bid * (0.5 if decision.route.name == "skims" else 1)
        (bidder.won if reaching >= price else bidder.lost)(decision.id)
        taken.append(decision.route.name)
    assert taken[-500:].count("fair") > 450 and "x" not in taken


def test_a_second_price_auction_gets_the_whole_value():
    assert ask(bidder_of(), routes=[Route(first_price=False)]).bid == pytest.approx(0.1)


def test_the_guardrails_hold():
    dull = campaign("dull", target_cpa=900, features={"p_click": 0.01})
    big = [campaign(name, target_cpa=50, advertiser="big", learning_budget=0) for name in "ab"]
    bidder = bidder_of(dull, *big, campaign("small"), click_floor=0.02, advertiser_share=0.6)
    chosen = Counter(ask(bidder, number).campaign for number in range(1000))
    assert chosen == {"a": 600, "small": 400}


def test_bidders_in_threads_and_after_restarts_never_pass_the_budget_with_fees(tmp_path):
    def spend(name):
        ledger, spent = SqliteLedger(tmp_path / "ledger"), 0.0
        for life in range(2):
            bidder = bidder_of(campaign(daily_budget=5), ledger=ledger, lease_share=0.03)
            for turn in range(60):
                at = NOON + DAY // 2 - 400 + 180 * life + 3 * turn
                if decision := ask(bidder, (name, life, turn), at=at, routes=[Route(fee=0.2)]):
                    spent += bidder.won(decision.id).cost()
        return spent

    with ThreadPoolExecutor(3) as pool:
        assert 4 < sum(pool.map(spend, "abc")) <= 5


def test_campaigns_that_are_out_of_money_do_not_crowd_out_the_others():
    spent = [campaign(str(number), target_cpa=100, daily_budget=0.01) for number in range(9)]
    bidder = bidder_of(*spent, campaign())
    assert [bool(ask(bidder, number)) for number in range(5)] == [False, False, True, True, True]


def test_a_lease_that_open_bids_have_used_up_is_renewed_at_the_next_sync():
    bidder = bidder_of(campaign(daily_budget=24))
    assert [bool(ask(bidder, number)) for number in range(3)] == [True, True, False]
    assert ask(bidder, 3, at=NOON + 2) and not ask(bidder, 3, at=NOON + 2)
    assert bidder.outcomes == {"bid": 3, "no budget": 1, "repeat": 1}


def test_a_win_is_charged_once_even_if_it_is_told_late_or_after_midnight():
    ledger = MemoryLedger()
    bidder = bidder_of(ledger=ledger)
    ask(bidder, at=101 * DAY - 1)
    bidder.sync(101 * DAY + 300)
    assert bidder.won("0", price=0.04) and not bidder.won("0") and not bidder.won("unknown")
    bidder.sync(101 * DAY + 310)
    spent = [account["spent"] for account in ledger.accounts.values() if "spent" in account]
    assert spent == [0.04, 0]


def test_the_second_day_follows_the_first_days_traffic():
    bidder, spent = bidder_of(campaign(daily_budget=6), lease_share=0.1), np.zeros((2, 2))
    routes = [Route(first_price=False)]
    for number, at in enumerate(range(0, 2 * DAY, 150)):
        half = at % DAY // (DAY // 2)
        if (half or number % 3 == 0) and (decision := ask(bidder, number, at=at, routes=routes)):
            spent[at // DAY, half] += bidder.won(decision.id, decision.bid / 3).bid / 3
    assert spent.sum(axis=1) == pytest.approx([6, 6], rel=0.03)
    assert spent[:, 0] / 6 == pytest.approx([0.5, 0.27], abs=0.07)


def test_a_budget_that_ran_out_early_starts_the_next_day_lower():
    bidder = bidder_of(campaign(daily_budget=1), lease_share=0.2)
    for at in range(0, DAY + 1, 600):
        if decision := ask(bidder, at, at=at, routes=[Route(first_price=False)]):
            bidder.won(decision.id)
    assert bidder.budgets.pacers[0].need < 0.5


def test_a_campaign_bids_from_its_first_day_to_its_last():
    bidder = bidder_of(campaign(first_day="1970-01-02", last_day="1970-01-03"))
    bids = [bool(ask(bidder, at, at=at)) for at in (DAY - 9, DAY, 3 * DAY - 9, 3 * DAY, 4 * DAY)]
    assert bids == [False, True, True, False, False]


def test_a_budgets_day_follows_its_time_zone_through_a_change_of_clocks():
    noon = datetime(2026, 3, 29, 12, tzinfo=UTC).timestamp()
    start, end = campaign(timezone="Europe/Paris").day_of(noon)
    assert (noon - start, end - start) == (13 * 3600, 23 * 3600)


def test_cells_factors_other_versions_and_bids_that_hold_nothing():
    ledger, own = MemoryLedger(), campaign(daily_budget=0.22, frequency_cap=1)
    cell = bidder_of(own, ledger=ledger, cell="b", budget_share=0.5, lease_share=1)
    options = {"reserve": False, "factor": lambda _: 0.5, "model": Rates(version=7)}
    ghosts = [ask(cell, number, "ann", options=options) for number in range(5)]
    assert [(ghost.version, ghost.value) for ghost in ghosts] == [(7, pytest.approx(0.05))] * 5
    assert [bool(ask(cell, user, user)) for user in ("ann", "bob", "cyd")] == [True, True, False]
    assert cell.withdraw("ann") and ask(cell, "again", "ann", at=NOON + 2)
    assert ask(bidder_of(own, ledger=ledger, cell="a", budget_share=0.5, lease_share=1), 0, "dan")


def test_without_the_predictions_that_a_goal_needs_it_does_not_bid():
    for model, own in (
        (Model(), campaign()),
        (Rates(outputs=["p_click"]), campaign()),
        (Rates(outputs=["p_conversion", "value"]), campaign(target_roas=2)),
        (Rates(outputs=["p_click"]), campaign(target_roas=2)),
        (Rates(outputs=["p_click", "p_conversion"]), campaign(target_roas=2)),
    ):
        assert ask(bidder_of(own, model=model)) is None


def test_a_large_catalogue_is_shortlisted_under_its_targeting_and_embedded_anew():
    rates = np.random.default_rng(0).uniform(0.01, 0.2, 150)
    campaigns = [
        campaign(str(n), creatives=["a", "b"], features={"p_click": p}, targeting={"g": [n % 50]})
        for n, p in enumerate(rates.tolist())
    ]
    model = Rates(b=0.5)
    bidder = bidder_of(*campaigns, model=model, shortlist=4)
    for group in range(10):
        assert int(ask(bidder, group, g=group).campaign) == group + 50 * rates[group::50].argmax()
    model.version = 2
    bidder.reindex()
    assert bidder.index.version == 2 and not bidder.index.exhaustive


def test_its_threads_outlast_a_ledger_that_fails_and_hand_the_lease_back():
    class Failing(MemoryLedger):
        failures = 0

        def update(self, key, change):
            if self.failures:
                self.failures -= 1
                raise OSError("away")
            return super().update(key, change)

    ledger = Failing()
    with bidder_of(ledger=ledger, sync_s=0.01) as bidder:
        ledger.failures = 3
        decision = bidder.decide(Request("a", {}))
        bidder.won(decision.id)
        wait_for(lambda: bidder.budgets.pacers[0].spent, "the win to be reported", 20)
    (account,) = (BudgetAccount.of(own) for own in ledger.accounts.values() if "spent" in own)
    assert (account.spent, account.leases) == (decision.bid, {})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: campaign(target_cpa=5, target_roas=2), "Keep one"),
        (lambda: campaign(daily_budget=float("nan")), "daily_budget"),
        (lambda: campaign(creatives=["a", "a"]), "twice"),
        (lambda: campaign(timezone="Mars"), "no time zone"),
        (lambda: campaign(targeting={"country": "nzl"}), "targeting"),
        (lambda: bidder_of(campaign(), campaign()), "Rename"),
        (lambda: bidder_of(Campaign(name="a")), "needs daily_budget"),
        (lambda: bidder_of(campaign(audience="buyers")), "needs profiles"),
        (lambda: ask(bidder_of(), at=NOON * 1e6), "not milliseconds"),
        (lambda: Route(floor=-1), "from 0 up"),
        (lambda: bidder_of().won("a", float("nan")), "finite"),
    ],
)
def test_what_cannot_be_meant_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()
