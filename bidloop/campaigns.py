"""A campaign: its goal, budget and audience. Bidders and findings take the same description."""

from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, ConfigDict, Field, field_validator, model_validator

from streams.section import Section

MAX_CREATIVES = 64

_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Values = Annotated[tuple[str, ...], Field(min_length=1)]


class Campaign(Section):
    """Amounts are in the currency of the logs.

    >>> Campaign(name="shoes", target_cpa=20, daily_budget=500, targeting={"country": ["nzl"]}).goal
    'CPA'
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: _Name
    """As in the events' `campaign`. Write one `[[campaigns]]` for each."""
    advertiser: _Name | None = None
    """Whose it is. By default, an advertiser of its own."""
    target_cpa: _Amount | None = None
    """The goal, as the cost of a conversion."""
    target_roas: _Amount | None = None
    """Or the goal as revenue over cost: 4 is 400%."""
    daily_budget: _Amount | None = None
    """The most that it spends in a day, with fees, over all bidders."""
    first_day: date | None = None
    """When it begins to run, such as 2026-03-01."""
    last_day: date | None = None
    """The last day on which it runs."""
    timezone: str = "UTC"
    """Where its days begin at midnight."""
    max_bid_ratio: float = Field(default=1.0, ge=1, le=4)
    """The most that one impression may cost, over its value at the goal. Above 1, cheap wins pay
    for dear ones, and the goal holds over the day."""
    creatives: tuple[_Name, ...] = Field(default=(), max_length=MAX_CREATIVES)
    """Those to choose from. The choice is the feature `creative`."""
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
        return self

    @property
    def goal(self) -> str | None:
        return "CPA" if self.target_cpa else "ROAS" if self.target_roas else None

    @property
    def worth(self) -> float:
        """What it pays at its goal: for a conversion, or else for a unit of revenue."""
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
