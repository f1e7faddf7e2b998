"""The parts of summary.json that a backtest and the live service have alike."""

from collections.abc import Mapping
from typing import Any

from agents.plan import Plan
from bidloop.config import Config
from bidloop.findings.watcher import Watcher
from bidloop.report.campaigns import LISTED, campaign_rows
from bidloop.report.measures import measure
from bidloop.report.outcomes import Selection
from bidloop.report.scorecard import Json
from bidloop_contract.config.goals import GoalHead
from bidloop_contract.durations import format_duration


def described(plan: Plan, learned: Mapping[str, Any]) -> Json:
    """`learned` is the learner's summary."""
    goals = [
        {"name": head.goal, "after": head.after, "of_views": head.of_views} | _buckets(plan, head)
        for head in plan.goals.heads
    ]
    return {
        "timed": plan.timed,
        **_buckets(plan, plan.goals.heads[0]),
        "goals": [] if plan.goals.is_plain else goals,
        "horizon": learned.get("horizon"),
        "model": {"kind": plan.model.river or plan.model.kind, "delay": plan.model.delay},
        "outages": learned.get("outages", []),
        "crosses": learned.get("crosses", []),
        "creatives": learned.get("creatives"),
        "values": learned.get("values"),
        "challengers": learned.get("challengers", {}),
    }


def watched(config: Config, plan: Plan, selection: Selection, end: int | None) -> Watcher:
    listed = [own for own in config.campaigns if selection.campaign in (None, own.name)]
    watcher = Watcher(plan, listed, config.findings)
    watcher.end = end or 0
    for table in watcher.tally.tables if plan.timed else ():
        for rows in selection.scans(table):
            watcher.tally.add(table, rows)
    return watcher


def from_outcomes(
    config: Config, plan: Plan, selection: Selection, summary: Mapping[str, Any]
) -> Json:
    watcher = watched(config, plan, selection, summary["end"])
    listed = campaign_rows(watcher, plan, watcher.ranked[:LISTED])
    found: Json = {"start": summary.get("start", watcher.tally.start)}
    found["campaigns"] = {"count": len(watcher.ranked), "listed": listed}
    if config.campaigns or config.findings:
        found["findings"] = watcher.summary()
    return found | {"metrics": measure(selection, summary)}


def _buckets(plan: Plan, head: GoalHead) -> Json:
    edges = [format_duration(edge) for edge in head.edges]
    return {"outcomes": plan.table_of(head), "edges": edges, "closes": list(head.closes)}
