import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.pacing import run_day
from bidloop.bidder import MemoryLedger, Pacer, SqliteLedger


def pacer_on(ledger, budget=100, **options):
    pacer = Pacer(ledger, "shoes", budget, 0, 1000, **{"lease_share": 0.1, **options})
    pacer.sync(0)
    return pacer


def spend_all(pacer, name, now=1):
    """Win at a price of 1 for as long as the pacer allows."""
    spent = 0
    while pacer.sync(now) or pacer.reserve(f"{name}-{spent}", 1, now):
        pacer.settle(f"{name}-{spent}", 1)
        spent += 1
    return spent


@pytest.mark.parametrize("budget_share", [0.05, 0.3])
def test_a_budget_is_spent_evenly_through_a_swing_in_traffic(budget_share):
    day = run_day(seed=1, budget_share=budget_share, auctions=20_000, sync_s=120)
    assert 0.99 <= day.spent <= 1.005, "two crashes lose a minute of wins each"
    assert day.by_quarter == pytest.approx([0.25] * 4, abs=0.04)
    assert day.cpa < 1


@pytest.mark.parametrize("peak_hour", [2, 8, 20])
def test_a_budget_near_the_supply_is_spent_near_the_target_whenever_the_peak_comes(peak_hour):
    day = run_day(seed=1, budget_share=0.85, auctions=6000, peak_hour=peak_hour, sync_s=200)
    assert 0.97 <= day.spent <= 1.005 and 0.9 <= day.cpa <= 1


@pytest.mark.parametrize("bid_ratio", [1, 4])
def test_with_too_little_supply_it_bids_up_to_the_target_and_no_further(bid_ratio):
    day = run_day(seed=1, budget_share=2, auctions=10_000, sync_s=120, bid_ratio=bid_ratio)
    assert day.spent == pytest.approx(0.5, abs=0.03) and 0.97 <= day.cpa <= 1.001


def test_spending_follows_the_traffic_that_it_is_told_of():
    pacer, spent = pacer_on(MemoryLedger(), traffic=[3, 1]), {}
    for now in range(1000):
        pacer.sync(now)
        spent[now] = pacer.spent
        if pacer.reserve(str(now), bid := 0.2 * pacer.multiplier, now):
            pacer.settle(str(now), bid)
    assert spent[500] == pytest.approx(75, abs=2)


class FlakyLedger(MemoryLedger):
    """It fails now and then, before or after it has stored a change."""

    def __init__(self, chance):
        super().__init__()
        self.chance = chance

    def update(self, key, change):
        if self.chance.random() > 0.05:
            account = super().update(key, change)
            if self.chance.random() > 0.05:
                return account
        raise OSError("the ledger is away")


@pytest.mark.parametrize("seed", range(20))
def test_no_mix_of_crashes_and_ledger_faults_overspends(seed):
    chance = random.Random(seed)
    ledger, spent, open_bids = FlakyLedger(chance), 0, []

    def start():
        return Pacer(ledger, "shoes", 100, 0, 1000, lease_share=0.02, hold_s=2000)

    pacers = [start() for _ in range(4)]
    for turn in range(2000):
        which, bid = chance.randrange(4), chance.choice([0.25, 1, 3])
        if chance.random() < 0.003:
            pacers[which] = start()
        if chance.random() < 0.3:
            try:
                chance.choice([pacers[which].sync] * 9 + [pacers[which].close])(turn / 2)
            except OSError:
                continue
        if pacers[which].reserve(str(turn), bid, turn / 2):
            open_bids.append((pacers[which], str(turn), bid * chance.choice([0, 1, 1])))
        if open_bids and chance.random() < 0.3:
            pacer, auction, cost = open_bids.pop(chance.randrange(len(open_bids)))
            pacer.settle(auction, cost)
            spent += cost
    assert 50 < spent <= 100


def test_bidders_that_share_a_file_spend_the_budget_once(tmp_path):
    def bidder(name):
        return spend_all(pacer_on(SqliteLedger(tmp_path / "ledger"), budget=40), name)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(bidder, "abcd")) == 40
    assert bidder("restarted") == 0


def test_a_lease_comes_back_at_once_after_a_stop_and_in_minutes_after_a_crash():
    ledger = MemoryLedger()
    stalled = pacer_on(ledger)
    pacer_on(ledger).close(0)
    assert spend_all(pacer_on(ledger), "a") == 90
    assert not stalled.reserve("too late", 1, now=300)
    assert spend_all(pacer_on(ledger), "b", now=400) == 0
    assert spend_all(pacer_on(ledger), "c", now=430) == 10


def test_a_bid_stays_set_aside_beyond_its_hold_until_notices_are_known_to_come():
    pacer = pacer_on(MemoryLedger(), budget=10, lease_share=1, hold_s=5)
    assert pacer.reserve("slow", 6, now=0)
    pacer.sync(200)
    assert not pacer.reserve("later", 6, now=200)
    assert (pacer.spent, pacer.unheard) == (0, 6)
    pacer.settle("slow", 2)
    pacer.settle("slow", 2)
    pacer.sync(201)
    assert pacer.spent == 2


def test_a_bid_larger_than_the_lease_is_allowed_after_the_next_sync():
    pacer = pacer_on(MemoryLedger())
    assert not pacer.reserve("a", 30, 1)
    pacer.sync(2)
    assert pacer.reserve("b", 30, 2)


def test_each_period_has_its_own_budget_and_none_is_spent_outside_it():
    ledger = MemoryLedger()
    assert spend_all(pacer_on(ledger), "a") == 100
    tomorrow = Pacer(ledger, "shoes", 100, 1000, 2000, lease_share=0.1)
    assert [spend_all(tomorrow, "b", now) for now in (999, 2000, 1000)] == [0, 0, 100]


def test_impossible_settings_and_amounts_are_refused():
    for wrong in ({"budget": 0}, {"budget": float("nan")}, {"traffic": [1, 0]}, {"hold_s": 0}):
        with pytest.raises(ValueError, match="above 0"):
            pacer_on(MemoryLedger(), **wrong)
    with pytest.raises(ValueError, match="finite"):
        pacer_on(MemoryLedger()).settle("a", float("nan"))
