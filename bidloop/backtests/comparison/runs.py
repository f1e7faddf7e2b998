"""A backtest in which each other method is a challenger."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

from agents.recorder.stage import IMPRESSIONS
from bidloop.backtests import run_backtest
from bidloop.backtests.comparison.entries import paired
from bidloop.config import Config
from bidloop.report.goals import goal_parts
from bidloop.report.measures import buckets_of
from bidloop.report.outcomes import Outcomes, Rows, Selection, select
from bidloop.report.scorecard import Json
from bidloop_contract.durations import parse_duration
from bidloop_contract.errors import InputError
from online_models.settings import ModelSettings
from streams.files import open_logs

COMPARISON_FORMAT = 1
_DELAYS = get_args(ModelSettings.model_fields["delay"].annotation)


def compare(config: Config, progress: Callable[[float], None] | None = None) -> Json:
    """The config's own model beside its alternatives. docs/report.md describes the result."""
    with tempfile.TemporaryDirectory(prefix="bidloop-compare-") as name:
        logs, out = open_logs(config, Path(name, "logs")), Path(name, "run")
        plan, own = config.plan(timed=logs.timed), config.model
        rivals = dict(_rivals(own, plan.timed and bool(plan.converting) and plan.goals.is_plain))
        config = config.model_copy(update={"challengers": rivals | config.challengers})
        summary = run_backtest(config, logs, out, progress, report=False)
        window, view = summary["edges"][-1], goal_parts(summary)[0].judged
        if shortened := bool(view and not view["whole_window"]):
            # Baselines predict a whole window or nothing, so all get one that the logs can test.
            config = _with_window(config, parse_duration((view or {})["edge"]))
            summary = run_backtest(config, logs, out, progress, report=False)
            view = goal_parts(summary)[0].judged
            view = view if view and view["whole_window"] else summary["metrics"]["conversion"]
        entries: dict[str, Json] = {
            "": {"model": own.kind, "delay": own.delay},
            "served_": {"model": "served net", "delay": own.delay},
            "incumbent_": {"model": "present model", "delay": None},
        }
        for key, rival in config.plan().challengers.items():
            model = rival.model.kind if key in rivals else f"challenger {key}"
            entries[f"challenger_{key}_"] = {"model": model, "delay": rival.model.delay}
        clicks, conversions = {}, {}
        if summary["metrics"]["click"]:
            clicks = _judged(Outcomes(Selection(out / "outcomes"), IMPRESSIONS), None, [*entries])
        if view and view["whole_window"]:
            # The present model predicts the window that was configured.
            prefixes = [key for key in entries if not (shortened and key == "incumbent_")]
            labels = len(summary["edges"]) - 1, view["first"]
            conversions = _judged(
                buckets_of(Selection(out / "outcomes"), summary), labels, prefixes
            )
    if not (clicks or conversions):
        raise InputError(
            "No window closed before the logs ended, so there is nothing to compare. "
            "Give it longer logs, or shorter windows under [join]."
        )
    delays_matter = summary["timed"] and conversions
    return {
        "format": COMPARISON_FORMAT,
        "window": summary["edges"][-1] if delays_matter else None,
        "configured_window": window if delays_matter else None,
        "warnings": summary["warnings"],
        "entries": [
            entry | {"click": clicks.get(key), "conversion": conversions.get(key)}
            for key, entry in entries.items()
            if key in conversions or (key in clicks and entry["delay"] in (own.delay, None))
        ],
    }


def _judged(
    table: Outcomes, labels: tuple[int, int] | None, prefixes: list[str]
) -> dict[str, Json]:
    """By prefix. For conversions, `labels` are the bucket and the first time that are judged."""
    names = [prefix + ("p_conversion" if labels else "p_click") for prefix in prefixes]

    def read() -> Iterator[Rows]:
        if labels is None:
            yield from (
                rows | {"label": rows["clicked"]} for rows in table.read(["clicked", *names])
            )
            return
        for rows in table.read(["scored_at", "bucket", "converted", *names]):
            rows = select(rows, (rows["bucket"] == labels[0]) & (rows["scored_at"] >= labels[1]))
            yield rows | {"label": rows["converted"]}

    found = paired(read, names)
    return {
        prefix: found[name] for prefix, name in zip(prefixes, names, strict=True) if name in found
    }


def _with_window(config: Config, window: int) -> Config:
    config = config.model_copy(update={"campaigns": ()})
    first = config.goal_heads().heads[0]
    buckets = {"buckets": tuple(edge for edge in first.edges if edge < window)}
    if first.goal:
        goal = config.goals[first.goal].model_copy(update=buckets | {"window": window})
        return config.model_copy(update={"goals": config.goals | {first.goal: goal}})
    join = config.join.model_copy(update=buckets | {"conversion_window": window})
    return config.model_copy(update={"join": join})


def _rivals(own: ModelSettings, delays_matter: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each differs from the config's model in one setting. A River model has no baselines."""
    for kind in ("fm", "lr"):
        if kind != own.kind:
            yield f"{kind}-{own.delay}", {"kind": kind}
    kind = "fm" if own.kind == "river" else own.kind
    for delay in _DELAYS if delays_matter else ():
        if delay != own.delay:
            yield f"{kind}-{delay}", {"kind": kind, "delay": delay}
