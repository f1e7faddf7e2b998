"""Which ads one `imp` of a bid request takes."""

from typing import Any

from bidloop.bidder.selection.targeting import is_among, with_parent_domains, with_parents
from bidloop_contract.config.campaigns import Campaign, Format
from bidloop_contract.openrtb.requests import MEDIA, items, number

Json = dict[str, Any]

_MEDIA_TYPES = {name: at for at, name in enumerate(MEDIA, 1)}


class Slot:
    def __init__(self, request: Json, imp: Json) -> None:
        self.blocked_categories = frozenset(items(request, "bcat"))
        self.allowed_categories = frozenset(items(request, "acat"))
        self.blocked_advertisers = frozenset(map(str.lower, items(request, "badv")))
        self._blocked_apps = items(request, "bapp")
        self._media = {name: imp[name] for name in MEDIA if isinstance(imp.get(name), dict)}

    def fits(self, format: Format) -> bool:
        mime, mimes = format.mime, items(self._media.get(format.media), "mimes")
        return self._shows(describe(format)) and not (mime and mimes and mime not in mimes)

    def facts(self, campaign: Campaign, creative: str | None) -> Json:
        """What a bid states about its ad."""
        facts: Json = {"cat": list(campaign.categories)} if campaign.categories else {}
        if "." in (campaign.advertiser or ""):
            facts["adomain"] = [campaign.advertiser]
        if format := campaign.formats.get(creative or ""):
            return facts | describe(format)
        if len(self._media) == 1:
            facts["mtype"] = _MEDIA_TYPES[next(iter(self._media))]
        return facts

    def takes(self, bid: Json) -> bool:
        """By all that the finished bid states."""
        categories, allowed = items(bid, "cat"), self.allowed_categories
        domains = [name for own in items(bid, "adomain") for name in with_parent_domains(own)]
        return (
            self._shows(bid)
            and self.blocked_categories.isdisjoint(with_parents(categories))
            and (not allowed or all(is_among(own, allowed) for own in categories))
            and self.blocked_advertisers.isdisjoint(domains)
            and bid.get("bundle") not in self._blocked_apps
        )

    def duration_floor(self, bid: Json, terms: Json) -> float:
        """The CPM that an ad of this length must pay, in the currency of the `imp` or deal."""
        if not (seconds := number(bid, "dur")):
            return 0.0
        media = [own for name, own in self._media.items() if _MEDIA_TYPES[name] == bid.get("mtype")]
        floors = [0.0]
        for owner in [terms] if "dealid" in bid else media:
            floors.append(seconds * (number(owner, "mincpmpersec") or 0))
            for step in owner["durfloors"] if isinstance(owner.get("durfloors"), list) else []:
                if (number(step, "mindur") or 0) <= seconds <= (number(step, "maxdur") or seconds):
                    floors.append(number(step, "bidfloor") or 0)
        return max(floors)

    def _shows(self, bid: Json) -> bool:
        if (stated := bid.get("mtype")) is None:
            return all(_suits(bid, name, own) for name, own in self._media.items())
        return any(
            _MEDIA_TYPES[name] == stated and _suits(bid, name, own)
            for name, own in self._media.items()
        )


def describe(format: Format) -> Json:
    facts: Json = {"mtype": _MEDIA_TYPES[format.media]}
    if format.size:
        facts["w"], facts["h"] = map(int, format.size.split("x"))
    optional = {"attr": list(format.attributes), "dur": format.seconds}
    return facts | {key: value for key, value in optional.items() if value}


def _suits(bid: Json, name: str, media: Json) -> bool:
    if not set(items(bid, "attr")).isdisjoint(items(media, "battr")):
        return False
    if name == "banner" and (width := number(bid, "w")) and (height := number(bid, "h")):
        formats = media.get("format")
        sizes = [media, *(formats if isinstance(formats, list) else [])]
        verdicts = {_is_size(size, width, height) for size in sizes} - {None}
        return True in verdicts or not verdicts
    if seconds := number(bid, "dur"):
        shortest, longest = number(media, "minduration"), number(media, "maxduration")
        exact = items(media, "rqddurs")
        return (shortest or 0) <= seconds <= (longest or seconds) and (
            not exact or f"{seconds:g}" in exact
        )
    return True


def _is_size(size: Any, width: float, height: float) -> bool | None:
    """None if it names none."""
    if (w := number(size, "w")) and (h := number(size, "h")):
        return (w, h) == (width, height)
    if (w := number(size, "wratio")) and (h := number(size, "hratio")):
        return width * h == height * w and width >= (number(size, "wmin") or 0)
    return None
