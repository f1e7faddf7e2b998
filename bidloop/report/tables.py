"""The tables that both the page and the terminal show, as text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from bidloop.report import figures
from bidloop.report.scorecard import Json
from bidloop_contract.events.kinds import Kind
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
    if whole := metrics["conversion"]:
        yield (f"conversions in {whole['edge']}" if summary["timed"] else "conversions"), whole
    if (settled := metrics["settled"]) and summary["timed"]:
        yield f"settled, in {settled['edge']}", settled


def quality(summary: Mapping[str, Any]) -> Table:
    rows = [
        [
            name,
            figures.count(head["actual"]),
            figures.ratio(head["ratio"]),
            figures.interval(head["ratio_interval"]),
            *(figures.digits(head[key]) for key in ("log_loss", "auc")),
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


def gated_heads(records: list[Json]) -> dict[str, str]:
    """The heads that the gate can judge by labels, with their names."""
    names = {"p_click": "Clicks", "p_conversion": "Conversions"}
    return {head: names[head] for head in names if any(head in each["heads"] for each in records)}


def contributions(summary: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Each field's mean absolute contribution, by head."""
    by_head: dict[str, dict[str, float]] = {}
    for entry in summary.get("contributions") or []:
        by_head.setdefault(entry["head"].removeprefix("p_"), {})[entry["field"]] = entry["mean_abs"]
    return by_head
