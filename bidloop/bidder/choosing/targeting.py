"""Which campaigns may answer a request, found without a look at each of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bidloop.bidder.decisions import Profile, Request
from bidloop.bidder.scoring.rows import Array
from bidloop.campaigns import Campaign
from streams.feature_text import text_of


class Targeting:
    """An inverted index from a field's value to the campaigns that name it.

    >>> north = Campaign(name="north", targeting={"country": ["nor", "swe"]})
    >>> Targeting([north, Campaign(name="all")]).allowed(Request("a", {"country": "nzl"})).tolist()
    [False, True]
    """

    def __init__(self, campaigns: Sequence[Campaign]) -> None:
        self._conditions = np.array([len(c.targeting) + bool(c.audience) for c in campaigns])
        self._wanted = _by_field(campaign.targeting for campaign in campaigns)
        self._unwanted = _by_field(campaign.exclude for campaign in campaigns)
        self._audiences = _positions(campaign.audience for campaign in campaigns)
        self._advertisers = _positions(campaign.advertiser for campaign in campaigns)

    def allowed(self, request: Request, profile: Profile | None = None) -> Array:
        """True or False for each campaign. Of a field with several values, one match counts."""
        unmet = self._conditions.copy()
        for field, by_value in self._wanted.items():
            if found := [by_value[v] for v in _texts(request.features.get(field)) if v in by_value]:
                unmet[np.concatenate(found)] -= 1  # once, however often a position repeats
        for label, positions in self._audiences.items():
            if profile is not None and profile.has(label):
                unmet[positions] -= 1
        for field, by_value in self._unwanted.items():
            for value in by_value.keys() & _texts(request.features.get(field)):
                unmet[by_value[value]] = 1
        for advertiser in request.blocked:
            if advertiser in self._advertisers:
                unmet[self._advertisers[advertiser]] = 1
        allowed: Array = unmet == 0
        return allowed


def _positions(names: Iterable[str | None]) -> dict[str, Array]:
    return _by_field({"": (name,)} if name else {} for name in names).get("", {})


def _by_field(rules: Iterable[dict[str, tuple[str, ...]]]) -> dict[str, dict[str, Array]]:
    found: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, rule in enumerate(rules):
        for field, values in rule.items():
            for value in values:
                found[field][value].append(position)
    return {field: {v: np.array(at) for v, at in own.items()} for field, own in found.items()}


def _texts(given: Any) -> list[str]:
    values = given if isinstance(given, list | tuple | set | frozenset) else [given]
    return [text_of(value) for value in values if value is not None]
