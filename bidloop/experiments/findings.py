"""What both kinds of report hold."""

from dataclasses import dataclass, field
from typing import Any

from bidloop.experiments.sequential import Cells
from bidloop_contract.arrays import Array

Json = dict[str, Any]

_FEWEST_OUTCOMES = 10


@dataclass
class Findings:
    title: str
    control: str
    outcome: str
    alpha: float
    cells: dict[str, Json]
    """By name. docs/experiments.md has the keys."""
    warnings: list[str]
    more: Json = field(default_factory=dict)
    """From logs, what belongs to no one cell."""


def lift_of(cells: Cells, name: str, control: str, outcome: str, alpha: float) -> Json:
    """Each interval holds at `alpha`. Verdicts share it, so that all of them hold together."""
    found: Json = {"n": round(cells.moments[name].n), "mean": cells.mean(name, outcome).value}
    if name == control:
        return found | {"lift": 0.0, "low": 0.0, "high": 0.0, "verdict": "control"}
    estimate = cells.estimate(cells.lift(name, control, outcome), outcome)
    low, high = estimate.bounds(alpha)
    verdict = estimate.verdict(alpha / (len(cells.moments) - 1))
    return found | {"lift": estimate.value, "low": low, "high": high, "verdict": verdict}


def thin_data_warning(outcomes: Array, what: str) -> str | None:
    """The intervals rest on a variance, which a handful of users cannot give."""
    squares = (outcomes - outcomes.mean()) ** 2
    if outcomes.min() == outcomes.max():
        return f"Every user has the same {what}, so the intervals are only a guess."
    if len(outcomes) > 100 and squares.sum() ** 2 < _FEWEST_OUTCOMES * (squares**2).sum():
        return (
            f"Fewer than {_FEWEST_OUTCOMES} users account for most of the variance in {what}. "
            "Check that they are real; their chance can outweigh a true effect."
        )
    return None
