"""OpenRTB 2.5 and 2.6: the features of a bid request, and the billing notice that returns them.

A bidder scores what `read_request` gives it, and bids with `billing_url` as its `burl`. A log or a
topic of requests goes through the same code, so that training and bidding cannot differ.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import msgspec

from streams.decoding.json_values import decode_object, follow
from streams.errors import InputError
from streams.feature_text import text_of

__all__ = ["Opportunity", "billing_url", "read_request"]

Feature = str | float | list[str]

_MEDIA = ("banner", "video", "audio", "native")
_CHANNELS = ("site", "app", "dooh")
# Each feature's paths, of which the first that a request has counts. `channel` is its site, app or
# dooh object, and `media` the impression's banner, video, audio or native object.
_CATEGORICAL = {
    "publisher": ("channel.publisher.id",),
    "property": ("app.bundle", "channel.domain", "channel.id"),
    "slot": ("imp.tagid",),
    "position": ("media.pos",),
    "interstitial": ("imp.instl",),
    "rewarded": ("imp.rwdd",),
    "video_placement": ("imp.video.plcmt",),
    "deal": ("imp.pmp.deals.0.id",),
    "auction_type": ("at",),
    "device_type": ("device.devicetype",),
    "make": ("device.make",),
    "os": ("device.os",),
    "os_version": ("device.osv",),
    "connection": ("device.connectiontype",),
    "language": ("device.language", "device.langb"),
    "country": ("device.geo.country", "user.geo.country"),
    "region": ("device.geo.region", "user.geo.region"),
}
_DEFAULTS = {"interstitial": "0", "rewarded": "0", "auction_type": "2"}
_NO_TRACKING = ("device.lmt", "device.dnt", "regs.coppa")
_ANY_CASE = ("make", "os", "language", "country")

CATEGORICAL = ("channel", "media", "size", *_CATEGORICAL)
NUMERIC = ("floor",)
MULTI_VALUED = ("categories",)


@dataclass(frozen=True)
class Opportunity:
    """One `imp` of a bid request."""

    id: str
    """The request's id and the impression's, joined by ":". Clicks and conversions carry it."""
    imp_id: str
    user: str | None
    """None also where the request says not to track: `device.lmt`, `device.dnt` or `regs.coppa`."""
    features: dict[str, Feature]


def read_request(request: bytes | str | Mapping[str, Any]) -> list[Opportunity]:
    """What a bid request offers, or an InputError that says what is wrong with it.

    >>> (offer,) = read_request('{"id": "r", "imp": [{"id": "1", "banner": {"w": 300, "h": 250}}]}')
    >>> offer.id, offer.features["size"]
    ('r:1', '300x250')
    """
    try:
        if isinstance(request, str):
            request = request.encode(errors="replace")
        return _offers(decode_object(request) if isinstance(request, bytes) else request)
    except ValueError as error:
        raise InputError(f"Not an OpenRTB bid request: {error}.") from None


def billing_url(
    collector: str,
    token: str,
    offer: Opportunity,
    campaign: str | None = None,
    **features: Feature,
) -> str:
    """A `burl` that makes `bidloop collect` record the impression once it is billed.

    Further `features`, such as the creative, join those of the request.
    """
    known = msgspec.json.encode(offer.features | features).decode()
    query = {"token": token, "id": offer.id, "campaign": campaign, "user": offer.user}
    given = urlencode({k: v for k, v in query.items() if v} | {"features": known}, quote_via=quote)
    macros = "price=${AUCTION_PRICE}&currency=${AUCTION_CURRENCY}"
    return f"{collector.rstrip('/')}/openrtb/billing?{given}&{macros}"


def as_impression(record: dict[str, Any]) -> dict[str, Any]:
    """A logged bid request as the impression that was billed, which `impid` names among several.

    The request is the record itself or its `request`. The record's other keys stay as they are.
    """
    offers = _offers(record.get("request", record))
    if (billed := record.get("impid")) is not None:
        offers = [offer for offer in offers if offer.imp_id == _text(billed)]
        if not offers:
            raise ValueError('"impid" names no "imp" of the request')
    if len(offers) > 1:
        raise ValueError('the request has several "imp", and no "impid" says which was billed')
    own = record.get("features")
    features = offers[0].features | (own if isinstance(own, dict) else {})
    user = record["user"] if isinstance(record.get("user"), str) else offers[0].user
    return record | {"id": offers[0].id, "user": user, "features": features}


def _offers(request: Any) -> list[Opportunity]:
    if not isinstance(request, Mapping) or not (request_id := _text(request.get("id"))):
        raise ValueError('the request has no "id"')
    imps = request.get("imp")
    if not isinstance(imps, list) or not imps:
        raise ValueError('the request has no list "imp"')
    whole = dict(request)
    refuses = any(_text(follow(whole, path)) in ("1", "true") for path in _NO_TRACKING)
    user = None if refuses else _text(follow(whole, "user.id"))
    offers = {}
    for imp in imps:
        imp_id = _text(follow(imp, "id"))
        if not imp_id or imp_id in offers:
            raise ValueError('each "imp" needs an "id" of its own')
        offers[imp_id] = Opportunity(f"{request_id}:{imp_id}", imp_id, user, _features(whole, imp))
    return list(offers.values())


def _features(request: dict[str, Any], imp: dict[str, Any]) -> dict[str, Feature]:
    channel = next((name for name in _CHANNELS if name in request), None)
    media = [name for name in _MEDIA if name in imp]
    scope = request | {"imp": imp, "channel": request.get(channel or "")}
    scope["media"] = imp[media[0]] if media else None

    def first(*paths: str) -> str | None:
        return next(filter(None, (_text(follow(scope, path)) for path in paths)), None)

    found: dict[str, Any] = {name: first(*paths) for name, paths in _CATEGORICAL.items()}
    found |= {name: found[name].lower() for name in _ANY_CASE if found[name]}
    found |= {name: found[name] or default for name, default in _DEFAULTS.items()}
    width, height = (first(f"media.{side}", f"media.format.0.{side}") for side in "wh")
    categories = follow(scope, "channel.cat")
    categories = categories if isinstance(categories, list) else [categories]  # as some send it
    floor = imp.get("bidfloor", 0)
    found |= {
        "channel": channel,
        "media": "+".join(media),
        "size": width and height and f"{width}x{height}",
        "floor": floor if type(floor) in (int, float) else None,
        "categories": list(filter(None, map(_text, categories))),
    }
    return {name: value for name, value in found.items() if value or value == 0}


def _text(value: Any) -> str | None:
    return text_of(value) if isinstance(value, str | int | float) else None
