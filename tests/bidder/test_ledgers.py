"""Bidders that share a ledger act as one."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from valkey import from_url

from bidloop.bidder import MemoryLedger, Request, Route, SqliteLedger, ValkeyLedger
from tests.support.bidding import DAY, NOON, ask, bidder_of, campaign
from tests.support.valkey import Valkey

WHOLE_VALUE = [Route(first_price=False)]


@pytest.fixture(params=["memory", "sqlite", "valkey"])
def ledger(request, tmp_path):
    if request.param == "valkey":
        return request.getfixturevalue("valkey").ledger()
    return SqliteLedger(tmp_path / "ledger") if request.param == "sqlite" else MemoryLedger()


def spent(bidder, at=NOON):
    bidder.sync(at + 61)
    return bidder.budgets.pacers[0].spent


def test_changes_from_many_threads_all_count(ledger):
    def count(_):
        for _ in range(50):
            changes = dict.fromkeys("abé", lambda account: {"n": account.get("n", 0) + 1})
            ledger.update_many(changes)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert ledger.update("é", dict) == {"n": 200}


def test_any_bidder_takes_any_notice_once_even_without_its_campaign(ledger):
    first, stranger = bidder_of(ledger=ledger), bidder_of(campaign("hats"), ledger=ledger)
    features = {"site": "é", "tags": ["a"], "floor": np.float32(0.1)}
    made = ask(first, user="ann", options={"note": {"line": 7}}, **features)
    assert ask(stranger) is None and stranger.outcomes == {"repeat": 1}
    assert stranger.lost("0") == made and first.lost("0") is None
    with ThreadPoolExecutor(4) as pool:
        told = list(pool.map(lambda bidder: bidder.won("0", 0.03), [stranger, first] * 4))
    assert [decision for decision in told if decision] == [made]
    assert first.lost("0") is None and first.won("0") is None
    assert spent(bidder_of(ledger=ledger)) == 0.03


def test_a_frequency_cap_holds_across_bidders_and_restarts(ledger):
    def shown(number, at=NOON):
        bidder = bidder_of(campaign(frequency_cap=2), campaign("hats", target_cpa=1), ledger=ledger)
        return ask(bidder, number, "ann", at=at).campaign

    assert [shown(number) for number in range(3)] == ["shoes", "shoes", "hats"]
    other = bidder_of(ledger=ledger)
    other.lost("0"), other.lost("1"), other.won("1")
    assert [shown(3), shown(4), shown(5, NOON + DAY)] == ["shoes", "hats", "shoes"]


def test_bidders_that_race_for_a_users_last_view_share_one(ledger):
    bidders = [bidder_of(campaign(frequency_cap=1), ledger=ledger) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        made = pool.map(lambda n: ask(bidders[n % 4], n, f"user-{n // 4}"), range(200))
    assert sorted(bid.user for bid in made if bid) == sorted(f"user-{n}" for n in range(50))


def test_a_notice_is_taken_for_six_hours_beyond_the_sellers_wait(tmp_path):
    for ledger in (MemoryLedger(), SqliteLedger(tmp_path / "ledger")):
        bidder = bidder_of(ledger=ledger)
        for auction, wait_s in (("a", 0), ("b", 0), ("c", 3600)):
            bidder.decide(Request(auction, {}, time=NOON, wait_s=wait_s))
        bidder.sync(NOON + 5 * 3600)
        assert bidder.won("a")
        bidder.sync(NOON + 6.5 * 3600)
        assert [bool(bidder.won(auction)) for auction in "bc"] == [False, True]


def test_no_file_of_a_ledger_names_a_user(tmp_path, valkey):
    for ledger in (SqliteLedger(tmp_path / "ledger"), valkey.ledger()):
        assert ask(
            bidder_of(campaign(frequency_cap=2), ledger=ledger), user="user-77", ip="10.9.8.7"
        )
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"shoes" in stored and b"user-77" not in stored and b"10.9.8.7" not in stored


def test_while_valkey_is_away_a_bidder_spends_its_lease_and_no_more(valkey):
    from_url(valkey.url).config_set("appendfsync", "always")  # or the kill may lose the first bid
    ledger = valkey.ledger()
    bidder, other = (bidder_of(campaign(daily_budget=110), ledger=ledger) for _ in range(2))
    ask(other, "theirs")
    bidder.sync(NOON)
    valkey.kill()
    made = [ask(bidder, n, at=NOON + n, routes=WHOLE_VALUE) for n in range(20)]
    assert list(map(bool, made)) == [True] * 5 + [False] * 15
    assert bidder.outcomes["no ledger"] == 15 and "ledger is away" in bidder.problem
    assert bidder.won("0") == made[0] and bidder.won("0") is None
    with pytest.raises(OSError, match="ledger"):
        bidder.won("theirs")

    valkey.start()
    bidder.sync(NOON + 30)
    assert bidder.problem is None and bidder.won("theirs", 0.05)
    assert other.won("0") is None and other.won("1") == made[1]
    assert spent(bidder) == pytest.approx(0.25)


def test_a_valkey_that_hangs_delays_one_bid_only(valkey):
    bidder = bidder_of(ledger=ValkeyLedger(valkey.url, timeout_s=0.2))
    bidder.sync(NOON)
    valkey.process.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    assert all(ask(bidder, number) for number in range(200))
    assert time.monotonic() - began < 200 * 0.2 / 2 and bidder.problem


def test_a_valkey_that_restarts_empty_does_not_hand_out_the_budget_again(tmp_path):
    with Valkey(tmp_path) as server:
        bidder = bidder_of(ledger=server.ledger())
        bidder.won(ask(bidder).id, 0.04)
        assert spent(bidder) == 0.04
        made = ask(bidder, 1, at=NOON + 100)
        server.kill()
        server.start()
        assert spent(bidder, NOON + 70) == 0.04
        assert bidder.won("1") == made


def test_a_ledger_of_ones_own_needs_only_update():
    class Own:
        update = MemoryLedger().update

    bidder = bidder_of(campaign(frequency_cap=1), ledger=Own())
    assert [bool(ask(bidder, number, "ann")) for number in range(2)] == [True, False]
    assert bidder.won("0", 0.04) and spent(bidder_of(ledger=Own())) == 0.04


@pytest.mark.parametrize("own", [True, False])
def test_a_win_that_a_stalled_valkey_takes_after_its_timeout_counts_once(valkey, own):
    bidder, other = (bidder_of(ledger=ValkeyLedger(valkey.url, timeout_s=0.5)) for _ in range(2))
    ask(bidder if own else other), bidder.sync(NOON), bidder.won("loads the script")
    valkey.process.send_signal(signal.SIGSTOP)
    told = []
    with suppress(OSError):
        told.append(bidder.won("0", 0.04))
    valkey.process.send_signal(signal.SIGCONT)
    bidder.sync(NOON + 2)
    told += [bidder.won("0", 0.04), bidder.won("0", 0.04)]
    assert (sum(map(bool, told)), spent(bidder)) == (1, 0.04)


def test_a_bid_made_in_an_outage_is_awaited_by_a_bidder_that_is_back_first(valkey):
    ledger = valkey.ledger()
    bidder, other = bidder_of(ledger=ledger), bidder_of(ledger=ledger)
    bidder.sync(NOON)
    valkey.kill()
    made, _ = ask(bidder), ask(other, 1)
    assert bidder.lost("0")
    valkey.start()
    other.sync(NOON + 2)
    with pytest.raises(OSError, match="just back"):
        other.won("0")
    bidder.sync(NOON + 3)
    assert other.won("0") == made
