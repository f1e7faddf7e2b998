"""The knobs of a simulated market, and the named settings of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from bidloop_contract.durations import parse_duration
from bidloop_contract.errors import InputError

START = 1_736_121_600_000_000
"""When every simulated log begins, in epoch microseconds: Monday 6 January 2025, UTC."""

DelayShape = Literal["retail", "installs", "slow", "overnight"]


@dataclass(frozen=True)
class Outage:
    """Postbacks that are due in this stretch all arrive at its end.

    Examples
    --------
    >>> World(outage=Outage(start="9d", length="6h")).outage.length
    '6h'
    """

    start: str
    """Time since the log began, such as "3d"."""
    length: str
    advertiser: str | None = None
    """A name from the log, such as "advertiser-0". None is all of them."""


@dataclass(frozen=True)
class World:
    """A market. An effect's strength is its standard deviation in the log-odds of a click.

    Examples
    --------
    >>> from bidloop.simulator import simulate
    >>> simulate(World(click_rate=0.1, delay="installs"), "market", impressions=2000, days=1).name
    'bidloop.toml'
    """

    click_rate: float = 0.05
    conversion_rate: float = 0.10
    """The share of clicks that convert within the window."""
    conversion_window: str = "7d"
    delay: DelayShape = "retail"
    delay_spread: float = 0.5
    """How much campaigns and contexts differ in the log-odds of converting by a given time."""
    delay_jump: float = 1.0
    """Delays are this many times as long for auctions in the log's second half."""

    campaigns: int = 40
    """How many run at any one time."""
    campaign_days: float = 14.0
    """Their mean life. A new one launches when one ends."""
    advertisers: int = 16
    verticals: int = 5

    drift: float = 0.15
    """How far a campaign's rates wander over days. The market and its sites wander half as far."""
    shocks: float = 0.02
    """Sudden lasting changes in a campaign's rates, per campaign and day."""
    two_way: float = 0.4
    three_way: float = 0.2

    users: int = 0
    """How many people see the ads. With 0, nobody is seen twice and no user is logged."""
    taste: float = 0.6
    """The strength of a user's lasting liking for each vertical, and for ads at all."""
    whim: float = 1.0
    """How much a passing interest adds, for the one vertical that holds it for a day or two."""
    fatigue: float = 0.3
    """What is lost for each doubling of a user's recent views of a campaign."""
    fans: float = 0.0
    """The share of users in a planted group, who all like the same two verticals."""

    order_value: float = 60.0
    """The mean net revenue of a converting click."""
    late_premium: float = 0.3
    """An order placed days after the click is larger than an immediate one by this share."""
    repeat_orders: float = 0.25
    """Further orders per first order, for a typical campaign."""
    refunds: float = 0.05
    huge_orders: float = 1e-6
    """The share of orders that are a thousand times their usual size."""
    named_events: bool = False
    """Log an "install" before each "purchase", and as many again that lead to none."""
    payers: float = 0.0
    """Above 0, a conversion is an app's install, and this share of them buy within 30 days."""
    view_through: float = 0.0
    """The share of an app's installs that follow a view with no click."""

    retries: float = 0.01
    """The share of events that are delivered twice."""
    stragglers: float = 0.02
    """The share of events that are held up on the way, often until after their click or order."""
    stray_clicks: float = 0.01
    """Clicks that come after the click window, per click inside it."""
    disorder: str = "0s"
    """How far the rows of a file stray from the order of arrival."""
    incumbent_noise: float | None = None
    """Log another model's predictions: the truth, with this much error in its log-odds."""
    outage: Outage | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (math.isfinite(value) and least <= value <= most):
                raise InputError(f"A world's {name} is from {least:g} to {most:g}, not {value}.")
        if self.delay not in get_args(DelayShape):
            raise InputError(f"A world's delay is one of {', '.join(get_args(DelayShape))}.")
        durations = [self.conversion_window, self.disorder]
        durations += [self.outage.start, self.outage.length] if self.outage else []
        try:
            window, *_ = [parse_duration(text) for text in durations]
        except ValueError as error:
            raise InputError(f"In a world, {error}.") from None
        if window < parse_duration("1h"):
            raise InputError("A world's conversion_window is at least 1h.")


_RANGES = {
    "click_rate": (1e-6, 0.9),
    "conversion_rate": (1e-6, 0.9),
    "delay_jump": (0.01, 100),
    "campaigns": (1, 20_000),
    "campaign_days": (0.25, 3650),
    "advertisers": (1, 20_000),
    "verticals": (1, 1000),
    "users": (0, 5_000_000),
    "fans": (0, 1),
    **dict.fromkeys(["payers", "view_through"], (0, 0.6)),
    **dict.fromkeys(["taste", "whim", "fatigue"], (0, 3)),
    "order_value": (1, 1e6),
    **dict.fromkeys(["delay_spread", "drift", "shocks", "two_way", "three_way"], (0, 3)),
    **dict.fromkeys(["late_premium", "repeat_orders", "incumbent_noise"], (0, 10)),
    **dict.fromkeys(["refunds", "huge_orders", "retries", "stragglers", "stray_clicks"], (0, 0.5)),
}

TUNING = ("retail", "apps", "travel")
"""The worlds on which default settings may be chosen."""
HELD_OUT = ("fashion", "games", "finance", "groceries")
"""The worlds that only judge them."""

WORLDS: Mapping[str, World] = {
    "retail": World(),
    "apps": World(
        click_rate=0.02, conversion_rate=0.25, delay="installs", drift=0.25, order_value=4
    ),
    "travel": World(
        click_rate=0.12, conversion_rate=0.03, delay="slow", drift=0.08, order_value=400
    ),
    "fashion": World(
        click_rate=0.08, conversion_rate=0.06, drift=0.3, shocks=0.06, campaign_days=7, refunds=0.25
    ),
    "games": World(
        click_rate=0.25,
        conversion_rate=0.01,
        delay="installs",
        drift=0.1,
        campaigns=80,
        order_value=12,
        repeat_orders=1.0,
        named_events=True,
    ),
    "finance": World(
        click_rate=0.03,
        conversion_rate=0.15,
        delay="slow",
        delay_spread=0.9,
        drift=0.2,
        campaigns=20,
        order_value=150,
        repeat_orders=0.0,
    ),
    "groceries": World(
        click_rate=0.01, conversion_rate=0.35, delay="overnight", drift=0.04, repeat_orders=0.6
    ),
    "app-funnel": World(
        click_rate=0.04,
        conversion_rate=0.25,
        conversion_window="1d",
        delay="installs",
        campaign_days=40,
        order_value=8,
        repeat_orders=1.0,
        refunds=0.03,
        payers=0.08,
        view_through=1 / 3,
    ),
    "additive": World(two_way=0.0, three_way=0.0),
    "two-way": World(two_way=0.8, three_way=0.0),
    "three-way": World(two_way=0.4, three_way=0.8),
    "people": World(click_rate=0.08, users=5000, verticals=8),
    "messy": World(
        named_events=True,
        retries=0.1,
        stragglers=0.2,
        stray_clicks=0.05,
        disorder="30s",
        huge_orders=2e-5,
        incumbent_noise=0.5,
    ),
}
