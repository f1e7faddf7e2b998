import json
import time
from urllib.parse import parse_qsl, urlsplit

import pytest

from bidloop.bidder import Bidder, Campaign, FirstGuess, MemoryLedger, Model
from bidloop.bidder.openrtb import NoticeUrls, answer, read_request
from bidloop_contract.errors import InputError

SHOES = {"name": "shoes", "advertiser": "a.example", "target_cpa": 1, "daily_budget": 1e4}
FORMATS = {
    "box": {"media": "banner", "size": "300x250"},
    "loud": {"media": "banner", "size": "728x90", "attributes": [1]},
    "film": {"media": "video", "mime": "video/mp4", "seconds": 15},
}


def bidder_of(*changes):
    """An impression is worth 0.01, which is a CPM of 10."""
    campaigns = [Campaign(**{"creatives": ["red"], **SHOES, **own}) for own in changes or [{}]]
    return Bidder(FirstGuess(Model(), 0.1, 0.1, 5), campaigns, MemoryLedger())


@pytest.fixture
def bidder():
    return bidder_of()


def respond(bidder, *imps, options=None, markup=lambda bid: {"adm": bid.creative}, **request):
    imps = [{"id": str(number), **imp} for number, imp in enumerate(imps or [{}])]
    body = json.dumps({"id": "r", "at": 1, "imp": imps, **request}).encode()
    return answer(bidder.decide, body, markup, **options or {})


def bid_of(*arguments, **request):
    response = respond(*arguments, **request)
    return response["seatbid"][0]["bid"][0] if response else {}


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
    assert prices(respond(bidder, at=2, options={"fee": 0.25})) == {"0": pytest.approx(8, abs=1e-4)}


@pytest.mark.parametrize(
    ("imp", "request_"),
    [
        ({}, {"cur": ["EUR"]}),
        ({"bidfloor": 1, "bidfloorcur": "EUR"}, {}),
        ({"pmp": {"private_auction": 1}}, {}),
        ({}, {"badv": ["A.Example", 5]}),
        ({}, {"badv": ["example"]}),
        ({}, {"wseat": ["another"]}),
        ({"pmp": {"private_auction": 1, "deals": [{"id": "not ours"}]}}, {}),
    ],
)
def test_there_is_no_bid_on_terms_that_it_cannot_meet(bidder, imp, request_):
    assert respond(bidder, imp, **request_) is None
    assert not bidder.outcomes["bid"]


def test_a_malformed_request_is_refused_before_any_money_is_held(bidder):
    for floor in ("1.5", -1, [2]):
        with pytest.raises(InputError, match="bidfloor"):
            respond(bidder, {}, {"bidfloor": floor})
    no_text = {"id": "\ud800", "imp": [{"id": "1"}]}
    for body in (b"", b"[]", b'{"id": "r"}', b'{"id": "r", "imp": [3]}', no_text):
        with pytest.raises(InputError, match="Not an OpenRTB bid request"):
            answer(bidder.decide, body, dict)
    assert not bidder.outcomes


@pytest.mark.parametrize(
    ("imp", "creative"),
    [
        ({"banner": {"w": 300, "h": 250}}, "box"),
        ({"banner": {"format": [{"w": 1, "h": 1}, {"w": 728, "h": 90}]}, "video": None}, "loud"),
        ({"banner": {"format": [{"wratio": 6, "hratio": 5, "wmin": 200}]}}, "box"),
        ({"banner": {"battr": [1, 2]}}, "box"),
        ({"banner": {"w": 728, "h": 90, "battr": [1]}}, None),
        ({"banner": {"w": 160, "h": 600}, "video": {"mimes": ["video/mp4"]}}, "film"),
        ({"video": {"mimes": ["video/webm"]}}, None),
        ({"video": {"maxduration": 6}}, None),
        ({"video": {"rqddurs": [15, 30]}}, "film"),
        ({"video": {"mincpmpersec": 0.3}}, "film"),
        ({"video": {"mincpmpersec": 1}}, None),
        ({"video": {"durfloors": [{"maxdur": 10, "bidfloor": 99}]}}, "film"),
        ({"video": {"durfloors": [{"mindur": 11, "bidfloor": 99}]}}, None),
        ({"native": {"request": "{}"}}, None),
    ],
)
def test_only_a_creative_that_fits_the_slot_is_offered(imp, creative):
    bidder = bidder_of({"creatives": list(FORMATS), "formats": FORMATS})
    bid = bid_of(bidder, imp)
    assert bid.get("crid") == creative
    if creative:
        assert bid["mtype"] == (2 if creative == "film" else 1)
        assert bidder.won(bid["id"]).propensity == 1


def test_in_a_large_catalogue_the_few_campaigns_that_fit_are_found():
    others = [{"name": str(n), "formats": {"red": FORMATS["box"]}} for n in range(200)]
    own = {"target_cpa": 0.5, "creatives": list(FORMATS), "formats": FORMATS}
    assert bid_of(bidder_of(*others, own), {"video": {}})["crid"] == "film"


def test_a_blocked_category_blocks_those_below_it():
    health = {"name": "pills", "target_cpa": 2, "categories": ["IAB7-3"]}
    assert bid_of(bidder_of(health, {}), bcat=["IAB7-4"])["cat"] == ["IAB7-3"]
    assert bid_of(bidder_of(health, {}), bcat=["IAB7"])["cid"] == "shoes"


@pytest.mark.parametrize(
    "stated",
    [
        {"cat": ["IAB7-3"]},
        {"attr": [6]},
        {"w": 728, "h": 90},
        {"mtype": 2},
        {"adomain": ["shop.bad.example"]},
        {"bundle": "bad.app"},
    ],
)
def test_markup_that_breaks_the_terms_holds_no_money_and_the_next_ad_bids(stated):
    bidder = bidder_of({"name": "first", "target_cpa": 2}, {})
    terms = {"bcat": ["IAB7"], "badv": ["bad.example"], "bapp": ["bad.app"]}
    imp = {"banner": {"w": 300, "h": 250, "battr": [6]}}
    bid = bid_of(bidder, imp, markup=lambda own: stated if own.campaign == "first" else {}, **terms)
    assert bid["cid"] == bidder.won(bid["id"]).campaign == "shoes"


def test_a_seat_is_named_and_may_be_invited_or_blocked():
    seated = {"options": {"seat": "7"}}
    assert respond(bidder_of(), wseat=[7], **seated)["seatbid"][0]["seat"] == "7"
    assert respond(bidder_of(), bseat=["7"], **seated) is None


def test_a_floor_in_another_currency_is_converted():
    imps = ({"bidfloor": floor, "bidfloorcur": "EUR"} for floor in (4, 6))
    assert prices(respond(bidder_of(), *imps, options={"rates": {"EUR": 2}})) == {"0": 8}


@pytest.mark.parametrize(
    ("deal", "price"),
    [
        ({"bidfloor": 7}, 7),
        ({"bidfloor": 2, "at": 3}, 2),
        ({"bidfloor": 2, "at": 2}, 10),
        ({"bidfloor": 11}, None),
        ({"wadomain": ["A.example"]}, 5),
        ({"wadomain": ["b.example"]}, None),
        ({"wseat": ["another"]}, None),
    ],
)
def test_a_deal_is_taken_by_its_campaigns_on_its_own_terms(deal, price):
    bidder = bidder_of({"name": "outsider", "target_cpa": 9}, {"deals": ["d"]})
    bid = bid_of(bidder, {"pmp": {"private_auction": 1, "deals": [{"id": "d", **deal}]}})
    assert bid.get("price") == pytest.approx(price, abs=1e-4)
    assert not price or (bid["cid"], bid["dealid"]) == ("shoes", "d")


def test_a_test_request_is_answered_and_never_charged(bidder):
    assert bidder.won(bid_of(bidder, test=1)["id"]) is None


def test_a_screen_is_charged_for_all_who_see_it(bidder):
    bid = bid_of(bidder, {"qty": {"multiplier": 30.5}, "exp": 1800}, dooh={})
    assert (bid["price"], bid["exp"]) == (pytest.approx(5, abs=1e-4), 1800)
    assert bidder.won(bid["id"], 0.004).cost(0.004) == pytest.approx(0.122)
    bidder.sync()
    assert bidder.budgets.pacers[0].spent == pytest.approx(0.122)


@pytest.mark.parametrize(
    ("said", "ruling", "known"),
    [
        ({}, None, True),
        ({"regs": None}, None, True),
        ({"regs": {"gdpr": 0, "us_privacy": "1YNN", "gpp_sid": [-1], "coppa": 0}}, None, True),
        ({"regs": {"gdpr": 1}}, None, False),
        ({"regs": {"ext": {"gdpr": "1"}}}, None, False),
        ({"regs": {"ext": {"us_privacy": "1YYN"}}}, None, False),
        ({"regs": {"gpp": "DBABLA~BVVqAAEABCA.QA", "gpp_sid": [7]}}, None, False),
        ({"regs": {"gdpr": 0, "ext": {"gdpr": 1}}}, None, False),
        ({"regs": {"ext": {"coppa": 1}}}, True, False),
        ({"regs": {"ext": {"gpc": "1"}}}, None, False),
        ({"user": {"id": "ann", "ext": {"consent": "CP"}}}, None, False),
        ({"regs": {"gdpr": 1}}, True, True),
        ({"regs": {"gdpr": 1}}, lambda request: request["regs"]["gdpr"] == 1, True),
        ({"regs": {"coppa": 1}}, True, False),
        ({"device": {"lmt": 1}}, True, False),
        ({}, False, False),
    ],
)
def test_there_is_no_user_without_consent(bidder, said, ruling, known):
    bid = bid_of(bidder, options={"consent": ruling}, **{"user": {"id": "ann"}, **said})
    decision = bidder.won(bid["id"])
    assert (decision.user, decision.consent) == (("ann", True) if known else (None, False))


def test_the_user_and_the_features_are_found_wherever_they_are():
    def offer(names=None, **request):
        return read_request({"id": "r", "imp": [{"id": "1"}], **request}, features=names)[0]

    assert offer(user={"buyeruid": "b"}, device={"ifa": "i"}).user == "b"
    assert offer(user=None, device={"ifa": "i"}).user == "i"
    assert offer(device={"ifa": "00000000-0000-0000-0000-000000000000"}).user is None
    names = {"site": "property", "city": "device.geo.city", "lacking": "user.yob"}
    found = offer(names, site=None, app={"bundle": "b"}, device={"geo": {"city": "Oslo"}}).features
    assert [found.get(name) for name in ("channel", *names)] == ["app", "b", "Oslo", None]


def test_a_notice_url_tells_one_outcome_of_one_auction(bidder, monkeypatch):
    urls = NoticeUrls("https://bid.example/notice", "a secret of some length")
    bid = bid_of(bidder, markup=urls.of, user={"id": "user-77"})

    def read(key, price, reader=urls):
        return reader.read(dict(parse_qsl(urlsplit(bid[key]).query)) | {"price": price})

    assert read("burl", "2") == ("r:0", True, 0.002, None)
    assert read("burl", "1e9").price == pytest.approx(0.005)
    assert (read("lurl", "2").won, read("burl", "AUDIT")) == (False, None)
    with pytest.raises(PermissionError, match="not made with this secret"):
        read("burl", "2", NoticeUrls("", "another secret, as long"))
    later = time.time() + 7 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(PermissionError, match="expired"):
        read("burl", "2")


@pytest.mark.parametrize(
    ("imp", "terms"),
    [
        ({}, {"badv": ["b.example"]}),
        ({}, {"acat": ["IAB2"]}),
        ({"pmp": {"private_auction": 1, "deals": [{"id": "d", "wadomain": ["a.example"]}]}}, {}),
    ],
)
def test_many_campaigns_that_are_ruled_out_do_not_hide_one_that_is_not(imp, terms):
    ruled_out = {"advertiser": "shop.b.example", "categories": ["IAB2", "IAB25"], "target_cpa": 9}
    others = [ruled_out | {"name": str(n), "deals": ["d"]} for n in range(6)]
    bidder = bidder_of(*others, {"categories": ["IAB2-1"], "deals": ["d"]})
    assert bid_of(bidder, imp, **terms)["cid"] == "shoes"
