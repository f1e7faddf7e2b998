"""Follows a log through the joiner, and says at its end what each campaign should change."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import starmap
from typing import Any

import polars as pl

from agents.plan import Plan
from bidloop.findings.checks import CHECKS, Case, off_goal, wasteful_publishers
from bidloop.findings.results import Habits, Leg
from bidloop.findings.settings import FindingsSettings
from bidloop.findings.tally import OTHER, Tally, offset_of
from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.durations import DAY, MINUTE, SECOND, format_duration
from streams.examples import Examples
from streams.frames import LogSlice
from streams.hashing import murmur3

MAX_UNLISTED = 500
"""Of the campaigns that the config does not list, only the largest are judged."""
_DAY_SLACK = 30 * MINUTE  # a log that lacks no more of a day holds all of it


class Watcher:
    def __init__(
        self, plan: Plan, campaigns: Sequence[Campaign], settings: FindingsSettings | None
    ) -> None:
        settings = settings or FindingsSettings()
        usable = tuple(n for n in plan.layout.categorical if n not in plan.features.personal)
        self._plan, self._days, self._fields = plan, settings.days, settings.fields(usable)
        codes = murmur3([campaign.name for campaign in campaigns]).tolist()
        self._listed: dict[int, Campaign] = dict(zip(codes, campaigns, strict=True))
        self._tally = Tally(plan, self._fields, campaigns, self._days)

    def add(self, logs: LogSlice, rows: Examples) -> None:
        if self._plan.timed:
            self._tally.add(logs, rows)

    def summary(self) -> dict[str, Any]:
        """`findings`, how many `campaigns` were judged, and `notes` on what could not be."""
        if self._tally.start is None:
            note = "The logs have no events." if self._plan.timed else "The logs have no times."
            return {"campaigns": 0, "findings": [], "notes": [note]}
        shown, closed = self._tally.tables()
        blind = () if closed["conversions"].sum() else (off_goal, wasteful_publishers)
        cases = list(self._cases(shown, closed))
        checks = [check for check in CHECKS if check not in blind]
        found = [finding for case in cases for check in checks for finding in check(case)]
        return {"campaigns": len(cases), "findings": found, "notes": [*self._notes(shown, closed)]}

    def _cases(self, shown: pl.DataFrame, closed: pl.DataFrame) -> Iterator[Case]:
        """The largest campaign first."""
        tally = self._tally

        @cache
        def common(number: int, buckets: int) -> Leg:
            rows = closed.filter(pl.col("head") == number, pl.col("bucket") < buckets)
            return Leg(number, self._plan.goals.heads[number].of_views, Habits.of(rows, buckets))

        sizes = shown.group_by("campaign").agg(pl.col("spend", "bought").sum())
        ranked = sizes.sort("spend", "bought", "campaign", descending=True)["campaign"].to_list()
        unlisted = set([code for code in ranked if code not in self._listed][:MAX_UNLISTED])
        parts = [table.partition_by("campaign", as_dict=True) for table in (shown, closed)]
        for code in dict.fromkeys([*ranked, *self._listed]):
            if code not in unlisted and code not in self._listed:
                continue
            name = "all traffic" if code == OTHER else tally.names.get(code, f"#{code}")
            campaign = self._listed.get(code) or Campaign(name=name)
            own_shown, own_closed = (
                parts[0].get((code,), shown[:0]),
                parts[1].get((code,), closed[:0]),
            )
            ahead = offset_of(campaign.timezone, tally.end)
            first = ((tally.start or 0) + ahead - _DAY_SLACK) // DAY + 1
            today = (tally.end + ahead + _DAY_SLACK) // DAY
            days = range(max(first, today - self._days), today)
            whole = [day for day in days if campaign.runs_at(((day + 0.5) * DAY - ahead) / SECOND)]
            funnel = [
                leg._replace(
                    habits=Habits.of(leg.rows(own_closed), len(leg.habits.shares), leg.habits)
                )
                for leg in starmap(common, self._funnel(name))
            ]
            yield Case(
                campaign, own_shown, own_closed, funnel, tally.names, today, self._days, whole
            )

    def _funnel(self, campaign: str) -> Iterator[tuple[int, int]]:
        """The number of each head on the way to its goal, and how many of its buckets count."""
        goals = self._plan.goals
        goal, window = goals.of_campaign(campaign)
        steps = {step.goal for step in goals.chain(goal)}
        for number, head in enumerate(goals.heads):
            if head.goal in steps:
                is_last = head is goals.steps[goal]
                yield number, head.edges.index(window) + 1 if is_last else len(head.edges)

    def _notes(self, shown: pl.DataFrame, closed: pl.DataFrame) -> Iterator[str]:
        listed, edges = self._listed.values(), self._plan.goals.heads[0].edges
        if not any(campaign.measure or campaign.daily_budget for campaign in listed):
            yield "Goals and delivery are not judged: no [[campaigns]] has a target or a budget."
        if shown["priced"].sum() < shown["bought"].sum() / 2:
            yield "Most impressions have no price, so goals and delivery are not judged."
        for part, name in self._fields.items():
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
