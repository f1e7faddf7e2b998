"""What a bidder is asked, and what it answers. Amounts are per impression, never per thousand."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from bidloop.bidder.scoring.rows import LATEST_TIME, Row
from bidloop_contract.config.campaigns import Campaign, Format
from bidloop_contract.events.scalars import is_placeholder
from bidloop_contract.limits import LONGEST_WAIT_S


@dataclass(frozen=True)
class Route:
    """One way to buy an impression, such as an exchange or a reseller.

    Examples
    --------
    >>> Route("adx", fee=0.1, floor=0.0004).first_price
    True
    """

    name: str | None = None
    fee: float = 0.0
    """What the buyer pays on top of the price, as a share of it."""
    floor: float = 0.0
    first_price: bool = True
    """In a second-price auction the bid is not shaded."""
    deal: str | None = None
    """Then only the campaigns that list this deal take the route."""
    fixed: bool = False
    """The floor is the price."""
    advertisers: tuple[str, ...] = ()
    """If any are named, only these may take the route."""

    def __post_init__(self) -> None:
        if not (0 <= self.fee < math.inf and 0 <= self.floor < math.inf):
            raise ValueError("a route's fee and floor must be finite numbers from 0 up")

    @property
    def key(self) -> str:
        """By which its notices are watched."""
        return "" if self.name is None else str(self.name)

    def admits(self, campaign: Campaign) -> bool:
        listed = not self.advertisers or (campaign.advertiser or "").lower() in self.advertisers
        return listed and (self.deal is None or self.deal in campaign.deals)


@dataclass(frozen=True)
class Terms:
    """What a seller asks of an ad.

    Examples
    --------
    >>> banners = Terms(blocked_categories=["IAB7"], fits=lambda ad: ad.media == "banner")
    >>> banners.fits(Format(media="video"))
    False
    """

    blocked_categories: Collection[str] = ()
    allowed_categories: Collection[str] = ()
    """If any are named, an ad may have no other."""
    fits: Callable[[Format], bool] | None = None
    """Whether a creative of this format can be shown."""
    accepts: Callable[["Decision", Campaign], bool] | None = None
    """The last word, before any money is held. If it refuses, the next best ad is tried."""


@dataclass(frozen=True)
class Request:
    """One impression that is for sale.

    Examples
    --------
    >>> request = Request("a1", {"site": "news"}, user="u7", routes=[Route("adx")], consent=False)
    >>> request.user is None
    True
    """

    id: str
    """The auction's id, which its impression, click and conversions will carry."""
    features: Row
    user: str | None = None
    """None if unknown, and without consent."""
    routes: Sequence[Route] = (Route(),)
    time: float | None = None
    """In epoch seconds. By default, now."""
    blocked: Collection[str] = ()
    """Advertisers that the seller refuses."""
    consent: bool = True
    """If False, the user is dropped."""
    quantity: float = 1.0
    """How many impressions a win is billed as, such as the people in front of a screen."""
    wait_s: float = 0.0
    """How long the seller may take to show the ad."""
    test: bool = False
    """Nothing will be billed, so a bid holds nothing and its notice charges nothing."""
    terms: Terms = field(default=Terms(), compare=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.id, str) and self.id and isinstance(self.features, Mapping)):
            raise ValueError("a request needs an id as text, and its features as a dict")
        if not self.routes:
            raise ValueError("a request needs at least one route")
        if self.time is not None and not 0 <= self.time < LATEST_TIME:
            raise ValueError("a request's time is in epoch seconds, not milliseconds")
        if not (0 < self.quantity < math.inf and 0 <= self.wait_s <= LONGEST_WAIT_S):
            raise ValueError("a request's quantity is above 0, and its wait_s up to two days")
        if not self.consent or is_placeholder(self.user):
            object.__setattr__(self, "user", None)


@dataclass(frozen=True)
class Decision:
    """A bid, with all that should be logged about it."""

    id: str
    time: float
    user: str | None
    campaign: str
    creative: str | None
    propensity: float
    """The chance that this creative had. The bid is the same for each, so it holds among wins."""
    route: Route
    bid: float
    value: float
    """What the impression is worth at the campaign's goal, on average over the creatives."""
    version: int
    """Of the model that scored it."""
    scores: dict[str, float]
    """The model's outputs for this creative."""
    features: dict[str, Any]
    """What was scored. Log these with the impression."""
    context: dict[str, Any]
    """What the shader was told."""
    consent: bool = True
    quantity: float = 1.0
    wait_s: float = 0.0
    test: bool = False
    """These four are the request's."""
    learning: bool = False
    """The learning budget pays for it, and its bid may be above its value."""
    note: Any = None
    """What `decide` was given. With a notice it comes back as JSON would."""

    def cost(self, price: float | None = None) -> float:
        """With the route's fee, for the whole quantity. The price is by default the bid."""
        return (self.bid if price is None else price) * (1 + self.route.fee) * self.quantity


class Profile(Protocol):
    """What is known of one user."""

    def features(self, ad: Row, request: Row, now_s: float) -> Row: ...

    def has(self, label: str) -> bool: ...

    def views_today(self, campaign: str, now_s: float) -> int: ...


class Profiles(Protocol):
    def get(self, user: str | None) -> Profile:
        """An empty profile for None and for a stranger."""
