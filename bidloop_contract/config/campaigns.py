"""A campaign: its goal, budget and audience. Bidders and findings take the same description."""

from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, ConfigDict, Field, field_validator, model_validator

from bidloop_contract.config.section import Section
from bidloop_contract.durations import Duration

MAX_CREATIVES = 64

_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Values = Annotated[tuple[str, ...], Field(min_length=1)]


class Format(Section):
    """What kind of ad a creative is, in the terms of OpenRTB. What is left out is not checked.

    Examples
    --------
    >>> Format(media="banner", size="300x250").size
    '300x250'
    """

    media: Literal["banner", "video", "audio", "native"]
    """The kind of slot that shows it."""
    size: Annotated[str, Field(pattern=r"^\d{1,5}x\d{1,5}$")] | None = None
    """A banner's, such as "300x250"."""
    attributes: tuple[int, ...] = ()
    """OpenRTB's creative attributes, which a seller can block."""
    mime: str | None = None
    """Such as "video/mp4"."""
    seconds: int | None = Field(default=None, gt=0)
    """How long a video or audio ad plays."""


class Campaign(Section):
    """Amounts are in the currency of the logs.

    >>> Campaign(name="shoes", target_cpa=20, daily_budget=500, goal="purchase").measure
    'CPA'
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: _Name
    """As in the events' `campaign`. Write one `[[campaigns]]` for each."""
    advertiser: _Name | None = None
    """Whose it is. By default, an advertiser of its own."""
    goal: _Name | None = None
    """What it buys: a name under [goals]. By default, the first there."""
    window: Annotated[Duration, Field(gt=0)] | None = None
    """A window that is shorter than its goal's, such as "3d"."""
    target_cpa: _Amount | None = None
    """The target, as the cost of a conversion."""
    target_roas: _Amount | None = None
    """Or the target as revenue over cost: 4 is 400%."""
    daily_budget: _Amount | None = None
    """The most that it spends in a day, with fees, over all bidders."""
    learning_budget: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """The most of that which a day's bids on its uncertainty may cost. By default a tenth."""
    first_day: date | None = None
    """When it begins to run, such as 2026-03-01."""
    last_day: date | None = None
    """The last day on which it runs."""
    timezone: str = "UTC"
    """Where its days begin at midnight."""
    max_bid_ratio: float = Field(default=1.0, ge=1, le=4)
    """The most that one impression may cost, over its value at the target. Above 1, cheap wins pay
    for dear ones, and the target holds over the day."""
    creatives: tuple[_Name, ...] = Field(default=(), max_length=MAX_CREATIVES)
    """Those to choose from. The choice is the feature `creative`."""
    formats: dict[str, Format] = {}
    """By creative, such as { red = { media = "banner", size = "300x250" } }."""
    categories: tuple[_Name, ...] = ()
    """What it advertises, such as ["IAB18"], for sellers that block categories."""
    deals: tuple[_Name, ...] = ()
    """The ids of the deals that it may bid on."""
    features: dict[str, str] = {}
    """More fields of its ads, such as { vertical = "fashion" }."""
    targeting: dict[str, _Values] = {}
    """A request must have one of these values in each field, such as { country = ["nzl"] }."""
    exclude: dict[str, _Values] = {}
    """And none of these."""
    audience: _Name | None = None
    """A label that the user's profile must have."""
    frequency_cap: int | None = Field(default=None, ge=1)
    """The most impressions for one user in a UTC day. A request without a user then gets no bid."""

    @field_validator("timezone")
    @classmethod
    def _exists(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f'"{name}" is no time zone. Write it like "Europe/Paris"') from None
        return name

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if self.target_cpa and self.target_roas:
            raise ValueError(f'"{self.name}" has target_cpa and target_roas. Keep one')
        if (self.first_day or date.min) > (self.last_day or date.max):
            raise ValueError(f'"{self.name}" has its last_day before its first_day')
        if len(set(self.creatives)) < len(self.creatives):
            raise ValueError(f'"{self.name}" lists a creative twice')
        if unlisted := sorted(self.formats.keys() - self.creatives):
            raise ValueError(
                f'"{self.name}" has a format for "{unlisted[0]}", but no such creative'
            )
        return self

    @property
    def daily_learning_budget(self) -> float:
        return (
            (self.daily_budget or 0) / 10 if self.learning_budget is None else self.learning_budget
        )

    @property
    def measure(self) -> str | None:
        """What its target is given in."""
        return "CPA" if self.target_cpa else "ROAS" if self.target_roas else None

    @property
    def worth(self) -> float:
        """What it pays at its target: for a conversion, or else for a unit of revenue."""
        return self.target_cpa or (1 / self.target_roas if self.target_roas else 0.0)

    def ads(self) -> list[dict[str, str]]:
        """The fields of each of its ads: one for each creative."""
        own = self.features | {"campaign": self.name}
        own |= {"advertiser": self.advertiser} if self.advertiser else {}
        return [own | {"creative": creative} for creative in self.creatives] or [own]

    def day_of(self, now: float) -> tuple[float, float]:
        """The start and end of the budget's day that holds this moment, in epoch seconds."""
        zone, today = ZoneInfo(self.timezone), self._date(now)
        start, end = (datetime.combine(today + timedelta(days), time(), zone) for days in (0, 1))
        return start.timestamp(), end.timestamp()

    def runs_at(self, now: float) -> bool:
        return (self.first_day or date.min) <= self._date(now) <= (self.last_day or date.max)

    def _date(self, now: float) -> date:
        return datetime.fromtimestamp(now, UTC).astimezone(ZoneInfo(self.timezone)).date()


def named_apart(campaigns: tuple[Campaign, ...]) -> tuple[Campaign, ...]:
    seen = set()
    for campaign in campaigns:
        if campaign.name in seen:
            raise ValueError(f'two campaigns are called "{campaign.name}". Rename one')
        seen.add(campaign.name)
    return campaigns


Campaigns = Annotated[tuple[Campaign, ...], AfterValidator(named_apart)]
