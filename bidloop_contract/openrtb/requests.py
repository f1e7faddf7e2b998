"""What a bid request offers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bidloop_contract.errors import InputError
from bidloop_contract.events.feature_text import text_of
from bidloop_contract.events.json_values import decode_object, follow, to_json
from bidloop_contract.events.scalars import is_placeholder
from bidloop_contract.limits import LONGEST_WAIT_S
from bidloop_contract.openrtb.consent import has_consent

Feature = str | float | list[str]

MEDIA = ("banner", "video", "audio", "native")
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
_USER = ("user.id", "user.buyeruid", "device.ifa")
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
    """None also without consent."""
    features: dict[str, Feature]
    consent: bool = True
    quantity: float = 1.0
    """How many impressions it is billed as."""
    wait_s: float = 0.0
    """How long the seller may take to show the ad."""
    test: bool = False
    """Nothing will be billed."""


def read_request(
    request: bytes | str | Mapping[str, Any],
    *,
    consent: bool | None = None,
    features: Mapping[str, str] | None = None,
) -> list[Opportunity]:
    """What a bid request offers, or an InputError that says what is wrong with it.

    `consent` is your own ruling on the user. `features` adds features under your model's names,
    each from one of the usual features or from a path, in which `imp` is the impression at hand.

    >>> body = '{"id": "r", "imp": [{"id": "1", "banner": {"w": 300, "h": 250}}]}'
    >>> (offer,) = read_request(body, features={"format": "size", "width": "imp.banner.w"})
    >>> offer.id, offer.features["format"], offer.features["width"]
    ('r:1', '300x250', 300)
    """
    return offers_of(decode_request(request), consent, features or {})


def offers_of(
    request: dict[str, Any], ruling: bool | None, own: Mapping[str, str]
) -> list[Opportunity]:
    try:
        return _offers(request, ruling, own)
    except ValueError as error:
        raise InputError(f"Not an OpenRTB bid request: {error}.") from None


def decode_request(request: bytes | str | Mapping[str, Any]) -> dict[str, Any]:
    try:
        if isinstance(request, str):
            request = request.encode(errors="replace")
        return decode_object(request if isinstance(request, bytes) else to_json(dict(request)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Not an OpenRTB bid request: {error}.") from None


def as_impression(record: dict[str, Any]) -> dict[str, Any]:
    """A logged bid request as the impression that was billed, which `impid` names among several.

    The request is the record itself or its `request`. The record's other keys stay as they are.
    """
    ruling = (_text(record.get("consent")) or "").lower()
    consent = ruling in ("1", "true", "yes") if ruling else None
    offers = _offers(record.get("request", record), consent, {})
    if (billed := record.get("impid")) is not None:
        offers = [offer for offer in offers if offer.imp_id == _text(billed)]
        if not offers:
            raise ValueError('"impid" names no "imp" of the request')
    if len(offers) > 1:
        raise ValueError('the request has several "imp", and no "impid" says which was billed')
    (offer,), own, user = offers, record.get("features"), record.get("user")
    features = offer.features | (own if isinstance(own, dict) else {})
    user = user if offer.consent and isinstance(user, str) else offer.user
    read = record | {"id": offer.id, "user": user, "features": features}
    read |= {"price": "AUDIT"} if offer.test else {}
    return read if offer.consent else read | {"consent": False}


def items(owner: Any, key: str) -> list[str]:
    """A list as texts. Some send a single value in its place."""
    given = owner.get(key) if isinstance(owner, dict) else None
    return list(filter(None, map(_text, given if isinstance(given, list) else [given])))


def number(owner: Any, key: str) -> float | None:
    """None unless it is a finite number from 0 up. Some send it as text."""
    try:
        found = float(owner[key])
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    return found if 0 <= found < math.inf else None


def _offers(request: Any, ruling: bool | None, own: Mapping[str, str]) -> list[Opportunity]:
    if not isinstance(request, dict) or not (request_id := _text(request.get("id"))):
        raise ValueError('the request has no "id"')
    imps = request.get("imp")
    if not isinstance(imps, list) or not imps:
        raise ValueError('the request has no list "imp"')
    consent, test = has_consent(request, ruling), bool(number(request, "test"))
    users = (_text(follow(request, path)) for path in _USER)
    user = next((u for u in users if consent and not is_placeholder(u)), None)
    offers = {}
    for imp in imps:
        imp_id = _text(follow(imp, "id"))
        if not imp_id or imp_id in offers:
            raise ValueError('each "imp" needs an "id" of its own')
        quantity = 1 if follow(imp, "qty.multiplier") is None else number(imp["qty"], "multiplier")
        if not quantity:
            raise ValueError('"qty.multiplier" is no number above 0')
        features = _features(request, imp)
        features |= _renamed(own, features, request | {"imp": imp})
        wait_s = min(number(imp, "exp") or 0, LONGEST_WAIT_S)
        offers[imp_id] = Opportunity(
            f"{request_id}:{imp_id}", imp_id, user, features, consent, quantity, wait_s, test
        )
    return list(offers.values())


def _renamed(names: Mapping[str, str], usual: Mapping[str, Any], scope: Any) -> dict[str, Feature]:
    found = {name: usual.get(source, follow(scope, source)) for name, source in names.items()}
    return {
        name: items(found, name) if isinstance(value, list) else value
        for name, value in found.items()
        if isinstance(value, str | int | float | list)
    }


def _features(request: dict[str, Any], imp: dict[str, Any]) -> dict[str, Feature]:
    channel = next((name for name in _CHANNELS if request.get(name) is not None), None)
    media = [name for name in MEDIA if imp.get(name) is not None]
    scope = request | {"imp": imp, "channel": request.get(channel or "")}
    scope["media"] = imp[media[0]] if media else None

    def first(*paths: str) -> str | None:
        return next(filter(None, (_text(follow(scope, path)) for path in paths)), None)

    found: dict[str, Any] = {name: first(*paths) for name, paths in _CATEGORICAL.items()}
    found |= {name: found[name].lower() for name in _ANY_CASE if found[name]}
    found |= {name: found[name] or default for name, default in _DEFAULTS.items()}
    width, height = (first(f"media.{side}", f"media.format.0.{side}") for side in "wh")
    floor = imp.get("bidfloor") or 0
    found |= {
        "channel": channel,
        "media": "+".join(media),
        "size": width and height and f"{width}x{height}",
        "floor": floor if type(floor) in (int, float) else None,
        "categories": items(scope["channel"], "cat"),
    }
    return {name: value for name, value in found.items() if value or value == 0}


def _text(value: Any) -> str | None:
    return text_of(value) if isinstance(value, str | int | float) else None
