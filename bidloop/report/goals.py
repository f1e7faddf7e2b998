"""Each goal head's part of a summary, with the words for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bidloop.report.scorecard import Json


@dataclass(frozen=True)
class GoalPart:
    name: str
    """Empty in a config without [goals]."""
    after: str | None
    edges: Sequence[str]
    metrics: Json
    has_views: bool

    @property
    def judged(self) -> Json | None:
        """The fairest view of its head that the logs allow."""
        view: Json | None = self.metrics["settled"] or self.metrics["conversion"]
        return view

    @property
    def noun(self) -> str:
        return f"“{self.name}” conversion" if self.name else "conversion"

    @property
    def parent(self) -> str:
        """The event from which its window counts."""
        return f"“{self.after}” conversion" if self.after else "click"

    @property
    def has_delays(self) -> bool:
        delay = self.metrics["delay"]
        return bool(delay and delay["edges"] and delay["edges"][-1]["converted_by"] > 0)


def goal_parts(summary: Mapping[str, Any], *, of_views: bool = False) -> list[GoalPart]:
    goals = summary.get("goals") or [{"name": "", "after": None, "edges": summary["edges"]}]
    metrics = [summary["metrics"], *summary["metrics"].get("goals", [])]
    viewed = {goal["name"] for goal in goals if goal.get("of_views")}
    return [
        GoalPart(goal["name"], goal["after"], goal["edges"], own, goal["name"] in viewed)
        for goal, own in zip(goals, metrics, strict=True)
        if goal.get("of_views", False) == of_views
    ]


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
