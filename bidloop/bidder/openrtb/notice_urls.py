"""The URLs by which an exchange tells a bidder of wins and losses."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from bidloop.bidder.decisions import Decision
from bidloop_contract.openrtb.billing import open_notice, seal_notice
from bidloop_contract.sealing import Seal

_SHORTEST_SECRET = 16


class Notice(NamedTuple):
    """What an exchange has told of one bid, for `Bidder.won` or `Bidder.lost`."""

    auction: str
    won: bool
    price: float | None
    """Per impression, and never above the bid. None if the exchange did not say."""
    minimum_to_win: float | None


class NoticeUrls:
    """Each URL reports one outcome of one auction, and expires.

    Parameters
    ----------
    address
        Where exchanges reach any bidder of the fleet.
    secret
        At least 16 characters, which all of those bidders share.

    Examples
    --------
    >>> urls = NoticeUrls("https://bid.example/notice", "a secret of some length")
    >>> urls.read({"notice": "made up", "price": "2.5"})
    Traceback (most recent call last):
    PermissionError: the notice is missing, or was not made with this secret
    """

    def __init__(self, address: str, secret: str) -> None:
        if len(secret) < _SHORTEST_SECRET:
            raise ValueError(f"the secret needs at least {_SHORTEST_SECRET} characters")
        self._address, self._seal = address, Seal(secret, "outcome")

    def of(self, decision: Decision) -> dict[str, str]:
        """`burl` and `lurl`, for the markup."""
        urls, own = {}, {"id": decision.id, "bid": decision.bid}
        macros = "price=${AUCTION_PRICE}&minimum=${AUCTION_MIN_TO_WIN}"
        start = self._address + ("&" if "?" in self._address else "?")
        for key, won in (("burl", True), ("lurl", False)):
            notice = seal_notice(self._seal, own | {"won": won}, decision.wait_s)
            urls[key] = f"{start}notice={notice}&{macros}"
        return urls

    def read(self, query: Mapping[str, str]) -> Notice | None:
        """None where the exchange is only checking the ad.

        Raises `PermissionError` for a URL that is forged, damaged or too old.
        """
        told = open_notice(self._seal, query.get("notice", ""))
        if query.get("price", "").upper() == "AUDIT":
            return None
        price, minimum = (notice_price(query.get(key)) for key in ("price", "minimum"))
        return Notice(told["id"], told["won"], price and min(price, told["bid"]), minimum)


def notice_price(text: str | None) -> float | None:
    """Per impression, from ${AUCTION_PRICE} or ${AUCTION_MIN_TO_WIN}. None if it was not filled in.

    >>> notice_price("2.5"), notice_price("${AUCTION_PRICE}"), notice_price("AUDIT")
    (0.0025, None, None)
    """
    try:
        price = float(text or "")
    except ValueError:
        return None
    return price / 1000 if 0 <= price < math.inf else None
