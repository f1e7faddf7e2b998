"""report.html: one file, with no scripts and nothing to fetch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from agents.learner.guard.alarms import feed_name
from bidloop.report import charts, figures, plots, tables
from bidloop.report.goals import capitalised, goal_parts
from bidloop.report.verdict import CROWDED, judge
from state.migrations import upgrade_outage

REPORT_FILE = "report.html"

# Browsers drop or act on control characters, so a log's are shown as replacement marks.
_VISIBLE = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)], "\ufffd")


def write_report(out: Path, summary: Mapping[str, Any]) -> Path:
    """Write the page for a summary that has its `metrics`, and return its path."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in (
        "count",
        "counted",
        "digits",
        "interval",
        "micros",
        "moment",
        "percent",
        "ratio",
        "size",
        "span",
    ):
        environment.filters[name] = getattr(figures, name)
    environment.filters |= {"upgrade_outage": upgrade_outage, "feed_name": feed_name}
    environment.filters["capitalised"] = capitalised
    page = environment.get_template("report.html").render(
        summary=summary,
        metrics=summary["metrics"],
        goals=goal_parts(summary),
        view_goals=goal_parts(summary, of_views=True),
        verdict=judge(summary),
        crowded=CROWDED,
        plots=plots,
        tables=tables,
        ratio_bar=charts.ratio_bar,
    )
    path = out / REPORT_FILE
    path.write_text(page.translate(_VISIBLE), "utf-8", errors="replace")
    return path
