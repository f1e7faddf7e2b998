import json

import pytest

from bidloop.bidder import Bidder, Campaign, FirstGuess, MemoryLedger, Model
from bidloop.bidder.openrtb import answer
from streams.errors import InputError


@pytest.fixture
def bidder():
    """An impression is worth 0.01, which is a CPM of 10."""
    shoes = Campaign(
        name="shoes", advertiser="a.example", target_cpa=1, daily_budget=1e4, creatives=["red"]
    )
    return Bidder(FirstGuess(Model(), 0.1, 0.1, 5), [shoes], MemoryLedger())


def respond(bidder, *imps, fee=0, **request):
    imps = [{"id": str(number), **imp} for number, imp in enumerate(imps or [{}])]
    body = json.dumps({"id": "r", "at": 1, "imp": imps, **request}).encode()
    return answer(bidder.decide, body, lambda decision: {"adm": decision.creative}, fee=fee)


def prices(response):
    return {bid["impid"]: bid["price"] for bid in response["seatbid"][0]["bid"]}


def test_each_impression_gets_its_own_bid_in_cpm_from_its_floor_up(bidder):
    response = respond(bidder, {}, {"bidfloor": 7.13}, {"bidfloor": 10.1})
    assert prices(response) == {"0": pytest.approx(5, abs=1e-4), "1": 7.13}
    first = response["seatbid"][0]["bid"][0]
    assert (response["id"], first["cid"], first["crid"], first["adm"]) == (
        "r",
        "shoes",
        "red",
        "red",
    )
    assert bidder.won(first["id"]).bid >= first["price"] / 1000


def test_a_second_price_auction_gets_the_value_less_the_fee(bidder):
    assert prices(respond(bidder, at=2, fee=0.25)) == {"0": pytest.approx(8, abs=1e-4)}


@pytest.mark.parametrize(
    ("imp", "request_"),
    [
        ({}, {"cur": ["EUR"]}),
        ({"bidfloor": 1, "bidfloorcur": "EUR"}, {}),
        ({"pmp": {"private_auction": 1}}, {}),
        ({}, {"badv": ["a.example", 5]}),
    ],
)
def test_there_is_no_bid_on_terms_that_it_cannot_meet(bidder, imp, request_):
    assert respond(bidder, imp, **request_) is None


def test_a_malformed_request_is_refused_before_any_money_is_held(bidder):
    for floor in ("1.5", -1, [2]):
        with pytest.raises(InputError, match="bidfloor"):
            respond(bidder, {}, {"bidfloor": floor})
    for body in (b"", b"[]", b'{"id": "r"}', b'{"id": "r", "imp": [3]}'):
        with pytest.raises(InputError, match="Not an OpenRTB bid request"):
            answer(bidder.decide, body, dict)
    assert not bidder.outcomes
