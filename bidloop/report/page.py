"""report.html: one file, with no scripts and nothing to fetch."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from agents.learner.guard.alarms import feed_name
from bidloop.report import charts, figures, plots, tables
from bidloop.report.goals import capitalised, goal_parts
from bidloop.report.verdict import CROWDED, judge
from state.migrations import upgrade_outage

REPORT_FILE = "report.html"
_FIGURES = "count counted digits interval micros moment percent ratio size span"

# Browsers drop or act on control characters, so a log's are shown as replacement marks.
_VISIBLE = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)], "\ufffd")


def write_report(out: Path, summary: Mapping[str, Any]) -> Path:
    """Write the page for a summary that has its `metrics`, and return its path."""
    path = out / REPORT_FILE
    path.write_text(render("report.html", summary), "utf-8", errors="replace")
    return path


def render(template: str, summary: Mapping[str, Any] | None, **more: Any) -> str:
    known: dict[str, Any] = {"summary": summary, "served": None, "trouble": None}
    if summary and "metrics" in summary:
        known |= {"metrics": summary["metrics"], "verdict": judge(summary)}
        known |= {"goals": goal_parts(summary), "view_goals": goal_parts(summary, of_views=True)}
    return _environment().get_template(template).render(known | more).translate(_VISIBLE)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {name: getattr(figures, name) for name in _FIGURES.split()}
    environment.filters |= {"upgrade_outage": upgrade_outage, "feed_name": feed_name}
    environment.filters["capitalised"] = capitalised
    environment.globals |= {"crowded": CROWDED, "plots": plots, "tables": tables}
    environment.globals["ratio_bar"] = charts.ratio_bar
    return environment
