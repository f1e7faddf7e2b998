"""A campaign's row in the report: its spend, what that will bring, and its predictions."""

from collections.abc import Sequence

import polars as pl

from agents.plan import Plan
from bidloop.findings.checks import Case
from bidloop.findings.watcher import Watcher
from bidloop.report.scorecard import Json, describe
from online_models.metrics import Calibration

LISTED = 50


def campaign_rows(watcher: Watcher, plan: Plan, names: Sequence[str]) -> list[Json]:
    cases = watcher.cases(names)
    return [_row(name, case, plan) for name, case in zip(names, cases, strict=True)]


def _row(name: str, case: Case, plan: Plan) -> Json:
    shown = case.shown.select(pl.col(pl.Float64).sum()).row(0, named=True)
    row: Json = {"name": name or None, "goal": plan.goals.of_campaign(name)[0] or None}
    row |= {"impressions": int(shown["impressions"]), "clicks": int(shown["clicks"])}
    result = case.result(pl.lit(True))
    spend, conversions = result.spend or None, result.conversions
    revenue = result.order and result.order * conversions
    clicks = Calibration(int(shown["impressions"]), shown["predicted"], int(shown["actual"]))
    return row | {
        "spend": spend,
        "conversions": result.arrived,
        "pending": conversions - result.arrived,
        "revenue": revenue,
        "cpa": spend / conversions if spend and conversions else None,
        "roas": revenue / spend if spend and revenue else None,
        "target_cpa": case.campaign.target_cpa,
        "target_roas": case.campaign.target_roas,
        "click": describe(clicks) if clicks.predicted else None,
        "conversion": _conversions(case),
    }


def _conversions(case: Case) -> Json | None:
    """Over every bucket that has closed. An earlier step's error carries into the later ones."""
    predicted, actual, rows = 0.0, 0.0, 0.0
    for leg in case.funnel:
        own = leg.rows(case.closed).select(pl.col("predicted", "actual", "closed").sum()).row(0)
        if leg.of_views:
            predicted, actual, rows = predicted + own[0], actual + own[1], rows + own[2]
        else:
            predicted, actual, rows = own[0] * (predicted / actual if actual else 1), *own[1:]
    return describe(Calibration(int(rows), predicted, int(actual))) if predicted else None
