"""The tables that both the page and the terminal show, as text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from bidloop.report import figures
from bidloop.report.goals import goal_parts
from bidloop.report.scorecard import Json
from bidloop_contract.events.kinds import Kind
from bidloop_contract.models.outputs import P_CLICK, P_CONVERSION, P_VIEW_CONVERSION, VALUE, kind_of
from streams.frames import Reason


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    left: int = 1
    """How many columns are text. The others are figures."""


def events(summary: Mapping[str, Any]) -> Table:
    """A column for each reason that occurs."""
    counts = {kind: summary["events"][kind] for kind in Kind if kind in summary["events"]}
    reasons = [r for r in Reason if any(each["dropped"].get(r) for each in counts.values())]
    rows = [
        [f"{kind}s", *map(figures.count, [each["read"], each["used"], each["waiting"]])]
        + [figures.count(each["dropped"].get(reason, 0)) for reason in reasons]
        for kind, each in counts.items()
        if each["read"]
    ]
    names = [reason.replace("_", "\n").capitalize() for reason in reasons]
    return Table(["Events", "Read", "Used", "Waiting", *names], rows)


def heads(summary: Mapping[str, Any]) -> Iterator[tuple[str, Json]]:
    """Each distinct view in the metrics, with its name."""
    metrics = summary["metrics"]
    if metrics["click"]:
        yield "clicks", metrics["click"]
    for goal in goal_parts(summary):
        name = goal.name or "conversions"
        if whole := goal.metrics["conversion"]:
            yield (f"{name} in {whole['edge']}" if summary["timed"] else name), whole
        if (settled := goal.metrics["settled"]) and summary["timed"]:
            yield f"settled, in {settled['edge']}", settled
    for goal in goal_parts(summary, of_views=True):
        if views := goal.metrics["views"]:
            yield f"{goal.name} by view", views


def quality(summary: Mapping[str, Any]) -> Table:
    rows = [
        [
            name,
            figures.count(head["actual"]),
            figures.ratio(head["ratio"]),
            figures.interval(head["ratio_interval"]),
            *(figures.digits(head.get(key)) for key in ("log_loss", "auc")),
        ]
        for name, head in heads(summary)
    ]
    return Table(["Predictions", "Actual", "Ratio", "95% interval", "Log loss", "AUC"], rows)


def truth(checks: list[Json]) -> Table:
    rows = [
        [
            check["name"],
            *map(figures.count, (check["true"], check["online"])),
            *(figures.ratio(check[model] / check["true"]) for model in ("online", "served")),
        ]
        for check in checks
    ]
    return Table(["Truth, after the first window", "True", "Predicted", "Ratio", "Served"], rows)


def challengers(found: Mapping[str, Json]) -> Table:
    def cell(own: Json | None) -> str:
        if own is None:
            return figures.NONE
        return f"{own['difference']:+.2%} ±{100 * (own['high'] - own['difference']):.2f}"

    rows = [
        [name, own["verdict"], *(cell(own[key]) for key in ("click", "conversion", "value"))]
        for name, own in found.items()
    ]
    return Table(["Challenger", "Verdict", "Click loss", "Conversion loss", "Value loss"], rows, 2)


def gated_heads(records: list[Json]) -> dict[str, str]:
    """The heads that the gate can judge by labels, with their names."""
    names = {P_CLICK: "Clicks", P_CONVERSION: "Conversions"}
    heads = dict.fromkeys(head for each in records for head in each["heads"])
    kinds = {head: head.partition(".") for head in heads if kind_of(head) != VALUE}
    return {
        head: f"{goal} by view" if kind == P_VIEW_CONVERSION else goal or names[kind]
        for head, (kind, _, goal) in kinds.items()
    }


def contributions(summary: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Each field's mean absolute contribution, by head."""
    by_head: dict[str, dict[str, float]] = {}
    for entry in summary.get("contributions") or []:
        by_head.setdefault(entry["head"].removeprefix("p_"), {})[entry["field"]] = entry["mean_abs"]
    return by_head
