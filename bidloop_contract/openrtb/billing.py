"""Notice URLs. Exchanges and browsers see them, so they show nothing and cannot be altered."""

import time
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec

from bidloop_contract.events.json_values import to_json
from bidloop_contract.openrtb.requests import Feature
from bidloop_contract.sealing import Seal

NOTICE_S = 6 * 3600
"""For so long a notice is taken, beyond any wait that the seller has announced."""
BILLING = "billing"


class Billable(Protocol):
    """An `Opportunity`, or a bidder's `Decision`."""

    @property
    def id(self) -> str: ...
    @property
    def user(self) -> str | None: ...
    @property
    def features(self) -> Mapping[str, Any]: ...
    @property
    def consent(self) -> bool: ...
    @property
    def quantity(self) -> float: ...
    @property
    def wait_s(self) -> float: ...
    @property
    def test(self) -> bool: ...


def billing_url(
    collector: str,
    token: str,
    offer: Billable,
    campaign: str | None = None,
    **features: Feature,
) -> str:
    """A `burl` that makes `bidloop collect` record this impression once it is billed.

    `token` is the collector's, and stays secret. Further `features` join those of the offer.
    """
    known = {**offer.features, **features}
    event = {"id": offer.id, "campaign": campaign or known.get("campaign"), "features": known}
    event |= {"user": offer.user} if offer.consent else {"consent": False}
    content = {"event": event, "quantity": offer.quantity, "test": offer.test}
    notice = seal_notice(Seal(token, BILLING), content, offer.wait_s)
    macros = "price=${AUCTION_PRICE}&currency=${AUCTION_CURRENCY}"
    return f"{collector.rstrip('/')}/openrtb/billing?notice={notice}&{macros}"


def seal_notice(seal: Seal, content: dict[str, Any], wait_s: float) -> str:
    return seal.close_text(to_json(content | {"until": int(time.time() + wait_s + NOTICE_S)}))


def open_notice(seal: Seal, notice: str) -> dict[str, Any]:
    """Raises `PermissionError` for one that is forged, damaged or too old."""
    try:
        content: dict[str, Any] = msgspec.json.decode(seal.open_text(notice))
    except ValueError:
        raise PermissionError("the notice is missing, or was not made with this secret") from None
    if content["until"] < time.time():
        raise PermissionError("the notice has expired")
    return content
