"""Reads the outcomes, and says how each campaign is doing and what it should change."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import polars as pl

from agents.plan import Plan
from agents.settings.findings import FindingsSettings
from bidloop.findings.checks import CHECKS, Case, off_goal, wasteful_publishers
from bidloop.findings.results import Habits, Leg
from bidloop.findings.tally import Tally, offset_of
from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.durations import DAY, MINUTE, SECOND, format_duration

MAX_UNLISTED = 500
"""Of the campaigns that the config does not list, only the largest are judged."""
_DAY_SLACK = 30 * MINUTE  # a log that lacks no more of a day holds all of it


class Watcher:
    """Add all outcomes to `tally`, and set `end` to the clock. Then ask."""

    def __init__(
        self, plan: Plan, campaigns: Sequence[Campaign], settings: FindingsSettings | None
    ) -> None:
        self._plan, self._days = plan, (settings or FindingsSettings()).days
        self._listed = {campaign.name: campaign for campaign in campaigns}
        self.tally, self.end = Tally(plan, campaigns, self._days), 0
        self._common: dict[tuple[int, int], Leg] = {}

    @cached_property
    def ranked(self) -> list[str]:
        """The campaigns that have bought anything, by their spend."""
        sizes = self._sums[0].group_by("campaign").agg(pl.col("spend", "bought").sum())
        ranked = sizes.sort("spend", "bought", "campaign", descending=[True, True, False])
        return ranked["campaign"].to_list()

    def summary(self) -> dict[str, Any]:
        """`findings`, how many `campaigns` were judged, and `notes` on what could not be."""
        if self.tally.start is None or not self._plan.timed:
            note = "The logs have no events." if self._plan.timed else "The logs have no times."
            return {"campaigns": 0, "findings": [], "notes": [note]}
        shown, closed = self._sums
        blind = () if closed["conversions"].sum() else (off_goal, wasteful_publishers)
        small = set([name for name in self.ranked if name not in self._listed][MAX_UNLISTED:])
        names = dict.fromkeys([*self.ranked, *self._listed])
        cases = list(self.cases([name for name in names if name not in small]))
        checks = [check for check in CHECKS if check not in blind]
        found = [finding for case in cases for check in checks for finding in check(case)]
        return {"campaigns": len(cases), "findings": found, "notes": [*self._notes(shown, closed)]}

    def cases(self, names: Sequence[str]) -> Iterator[Case]:
        tables = [table.filter(pl.col("campaign").is_in(list(names))) for table in self._sums]
        parts = [table.partition_by("campaign", as_dict=True) for table in tables]
        for name in names:
            campaign = self._listed.get(name) or Campaign(name=name or "all traffic")
            shown, closed = (own.get((name,), t[:0]) for own, t in zip(parts, tables, strict=True))
            ahead = offset_of(campaign.timezone, self.end)
            first = ((self.tally.start or 0) + ahead - _DAY_SLACK) // DAY + 1
            today = (self.end + ahead + _DAY_SLACK) // DAY
            days = range(max(first, today - self._days), today)
            whole = [day for day in days if campaign.runs_at(((day + 0.5) * DAY - ahead) / SECOND)]
            funnel = [
                leg._replace(habits=Habits.of(leg.rows(closed), len(leg.habits.shares), leg.habits))
                for leg in self._funnel(name)
            ]
            yield Case(campaign, shown, closed, funnel, today, self._days, whole)

    @cached_property
    def _sums(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        return self.tally.sums()

    def _funnel(self, campaign: str) -> Iterator[Leg]:
        """Each head on the way to its goal, with the common habits in the buckets that count."""
        goals = self._plan.goals
        goal, window = goals.of_campaign(campaign)
        steps = {step.goal for step in goals.chain(goal)}
        for number, head in enumerate(goals.heads):
            if head.goal in steps:
                count = (
                    head.edges.index(window) + 1 if head is goals.steps[goal] else len(head.edges)
                )
                if (number, count) not in self._common:
                    rows = self._sums[1].filter(pl.col("bucket") < count, head=number)
                    self._common[number, count] = Leg(number, head.of_views, Habits.of(rows, count))
                yield self._common[number, count]

    def _notes(self, shown: pl.DataFrame, closed: pl.DataFrame) -> Iterator[str]:
        listed, edges = self._listed.values(), self._plan.goals.heads[0].edges
        if not any(campaign.measure or campaign.daily_budget for campaign in listed):
            yield "Goals and delivery are not judged: no [[campaigns]] has a target or a budget."
        if shown["priced"].sum() < shown["bought"].sum() / 2:
            yield "Most impressions have no price, so goals and delivery are not judged."
        for part, name in self._plan.described.items():
            if name is None:
                yield f"{part.capitalize()}s are not judged. Name their feature under [findings]."
        if not closed["conversions"].sum():
            yield "No conversion has been counted, so goals and publishers are not judged."
        elif (reached := closed.filter(head=0)["bucket"].n_unique()) < len(edges):
            yield (
                f"No click has been watched for more than {format_duration(edges[reached - 1])}. "
                "Each later delay bucket is taken to bring as much as the last one that closed."
            )
        for goal, head in self._plan.goals.steps.items() if closed["conversions"].sum() else ():
            if not closed.filter(head=self._plan.goals.heads.index(head))["conversions"].sum():
                yield (
                    f'No "{goal}" conversion has been counted, so the campaigns that buy it are '
                    "not judged. Check its events and postbacks."
                )
        if (more := len(set(shown["campaign"]) - self._listed.keys()) - MAX_UNLISTED) > 0:
            yield f"{more:,} small campaigns are not judged. List them under [[campaigns]]."
