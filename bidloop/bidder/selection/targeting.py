"""Which campaigns may answer a request, found without a look at each of them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from bidloop.bidder.decisions import Profile, Request
from bidloop.bidder.scoring.rows import Array
from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.events.feature_text import text_of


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
        self._audiences = _by_value((c.audience,) if c.audience else () for c in campaigns)
        self._campaigns = campaigns
        self._advertisers = _by_value(with_parent_domains(c.advertiser or "") for c in campaigns)
        self._deals = _by_value(campaign.deals for campaign in campaigns)
        self._categories = _by_value(with_parents(campaign.categories) for campaign in campaigns)
        self._own_categories = _by_value(campaign.categories for campaign in campaigns)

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
        for advertiser in self._advertisers.keys() & map(str.lower, request.blocked):
            unmet[self._advertisers[advertiser]] = 1
        for category in self._categories.keys() & request.terms.blocked_categories:
            unmet[self._categories[category]] = 1
        if wanted := request.terms.allowed_categories:
            for category, positions in self._own_categories.items():
                if not is_among(category, wanted):
                    unmet[positions] = 1
        if all(route.deal for route in request.routes):
            invited = np.zeros(len(unmet), bool)
            for route in request.routes:
                for at in self._deals.get(route.deal or "", ()):
                    invited[at] |= route.admits(self._campaigns[at])
            unmet[~invited] = 1
        allowed: Array = unmet == 0
        return allowed


def with_parents(categories: Iterable[str]) -> tuple[str, ...]:
    """A seller that blocks IAB7 blocks IAB7-3 too."""
    return tuple({name for own in categories for name in (own, own.partition("-")[0])})


def is_among(category: str, allowed: Collection[str]) -> bool:
    return any(name in allowed for name in with_parents([category]))


def with_parent_domains(domain: str) -> tuple[str, ...]:
    """A seller that blocks a.example blocks shop.a.example too."""
    labels = domain.lower().split(".") if domain else []
    return tuple(".".join(labels[at:]) for at in range(len(labels)))


def _by_value(lists: Iterable[tuple[str, ...]]) -> dict[str, Array]:
    return _by_field({"": values} for values in lists).get("", {})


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
